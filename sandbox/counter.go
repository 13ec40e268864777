package sandbox

import (
	"math"
	"os"
	"strconv"
	"strings"
	"sync"
)

// counter is a number in one of the kernel's files. The file stays open, since opening it costs more than reading it,
// and some are read for every call, or for every idle sandbox.
type counter struct {
	path string
	key  string // comes before the number; with none, it is the first in the file
	unit int64

	mu     sync.Mutex
	file   *os.File
	closed bool
}

// number reads a counter once.
func number(path, key string) int64 {
	c := counter{path: path, key: key, unit: 1}
	defer c.close()
	return c.read()
}

// read returns 0 if the number is missing.
func (c *counter) read() int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.file == nil && !c.closed {
		c.file, _ = os.Open(c.path) // the next read tries again
	}
	var buffer [4096]byte
	n, _ := c.file.ReadAt(buffer[:], 0)
	previous := ""
	for field := range strings.FieldsSeq(string(buffer[:n])) {
		if previous == c.key {
			if field == "max" {
				return math.MaxInt64
			}
			value, _ := strconv.ParseInt(field, 10, 64)
			return value * c.unit
		}
		previous = field
	}
	return 0
}

func (c *counter) close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	_ = c.file.Close() // it may never have been opened
	c.closed = true
}
