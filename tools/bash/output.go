//go:build linux

package bash

import (
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/envworker/envworker/tools"
)

const (
	// The kernel bounds the pipe memory of each user, so the pipe is large only during a flood of output.
	usualPipeBytes = 64 << 10
	floodPipeBytes = 1 << 20
	// In a flood, a read of less than trickleBytes is followed by a pause, so that one wake-up takes many writes.
	trickleBytes = 16 << 10
	tricklePause = 500 * time.Microsecond
)

type floodBuffer [256 << 10]byte

var floodBuffers = sync.Pool{New: func() any { return new(floodBuffer) }}

// output is the pipe on which a thread's commands and jobs print. It is read all the time, so no job ever blocks on it.
type output struct {
	reader   *os.File
	writer   *os.File // for each new shell
	idlePath string   // the spill file until a call claims the output

	mu       sync.Mutex // guards the rest, and is held from a read until its bytes are in text
	text     *tools.Output
	plain    uncolourer // writes to text
	size     int        // read since the last result, counted until there is a flood
	dropping bool
}

func newOutput(idlePath string) (*output, error) {
	reader, writer, err := pipe(readEnd)
	if err != nil {
		return nil, err
	}
	_ = writer.Chmod(0o666) // without it, a command that changes user cannot open /dev/stderr
	o := &output{reader: reader, writer: writer, idlePath: idlePath}
	o.renewLocked()
	return o, nil
}

// drain reads until close.
func (o *output) drain() {
	var trickle bool
	read := func(fd int) bool {
		o.mu.Lock()
		defer o.mu.Unlock()
		n := o.readLocked(fd)
		trickle = o.floodedLocked() && n < trickleBytes
		return n > 0
	}
	for whenReadable(o.reader, read) {
		if trickle {
			time.Sleep(tricklePause)
		}
	}
}

func (o *output) floodedLocked() bool { return o.size >= usualPipeBytes }

func (o *output) readLocked(fd int) int {
	if o.floodedLocked() {
		buffer := floodBuffers.Get().(*floodBuffer)
		defer floodBuffers.Put(buffer)
		return o.keepLocked(buffer[:readNow(fd, buffer[:])])
	}
	// Most output is short, and an idle sandbox should hold no buffer.
	waiting, _ := unix.IoctlGetInt(fd, unix.TIOCINQ)
	if waiting == 0 {
		return 0
	}
	buffer := make([]byte, min(waiting, usualPipeBytes))
	n := o.keepLocked(buffer[:readNow(fd, buffer)])
	if o.size += n; o.floodedLocked() {
		resizePipe(fd, floodPipeBytes)
	}
	return n
}

func (o *output) keepLocked(data []byte) int {
	if !o.dropping {
		o.plain.write(data)
	}
	return len(data)
}

// begin gives a call the output that has come since the last result, and all that follows.
func (o *output) begin(spillPath string) {
	// Some programs leave their stdout non-blocking, which would make the next one fail when the pipe is full.
	withFD(o.writer, func(fd int) { _, _ = unix.FcntlInt(uintptr(fd), unix.F_SETFL, 0) })
	o.mu.Lock()
	defer o.mu.Unlock()
	o.text.MoveTo(spillPath)
}

// take returns everything that was printed up to now, or its preview.
func (o *output) take() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.takeLocked()
}

func (o *output) takeLocked() string {
	left := queued(o.reader)
	withFD(o.reader, func(fd int) {
		for n := 1; left > 0 && n > 0; left -= n {
			n = o.readLocked(fd)
		}
		if o.floodedLocked() {
			resizePipe(fd, usualPipeBytes)
		}
	})
	o.plain.flush()
	defer o.renewLocked()
	return o.text.Text()
}

// discard drops the output that no call has claimed.
func (o *output) discard() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.text.MoveTo(o.idlePath)
	o.takeLocked()
	_ = os.Remove(o.idlePath) // there is seldom one
}

func (o *output) setDropping(dropping bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.dropping = dropping
}

func (o *output) renewLocked() {
	o.text = tools.NewOutput(o.idlePath)
	o.plain, o.size = uncolourer{to: o.text}, 0
}

func (o *output) close() {
	o.reader.Close()
	o.writer.Close()
}

// resizePipe is only for speed, so it does not matter that the kernel may refuse.
func resizePipe(fd, size int) { _, _ = unix.FcntlInt(uintptr(fd), unix.F_SETPIPE_SZ, size) }
