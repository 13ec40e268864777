package fs

import (
	"encoding/binary"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	direntBytes = 32 << 10
	maxWorkers  = 8
)

func workers() int { return min(runtime.GOMAXPROCS(0), maxWorkers) }

type entry struct {
	name string
	kind uint8 // unix.DT_REG and the like
}

func openAt(dir int, name string, flag int) (int, error) {
	for {
		fd, err := unix.Openat(dir, name, flag|unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		if !errors.Is(err, unix.EINTR) {
			return fd, err
		}
	}
}

func openDir(path string) (int, error) { return openAt(unix.AT_FDCWD, path, unix.O_DIRECTORY) }

// readDir lists an open directory, in no order. Unlike os.ReadDir it allocates nothing for each entry.
func readDir(dir int, buf []byte) (entries []entry, err error) {
	const (
		lengthAt = unsafe.Offsetof(unix.Dirent{}.Reclen)
		kindAt   = unsafe.Offsetof(unix.Dirent{}.Type)
		nameAt   = unsafe.Offsetof(unix.Dirent{}.Name)
	)
	for {
		n, err := unix.Getdents(dir, buf)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if n <= 0 {
			return entries, err
		}
		for records := string(buf[:n]); records != ""; {
			length := binary.NativeEndian.Uint16([]byte(records[lengthAt:kindAt]))
			name, _, _ := strings.Cut(records[nameAt:length], "\x00")
			e := entry{name, records[kindAt]}
			records = records[length:]
			var stat unix.Stat_t
			if e.kind == unix.DT_UNKNOWN && unix.Fstatat(dir, name, &stat, unix.AT_SYMLINK_NOFOLLOW) == nil {
				e.kind = uint8(stat.Mode >> 12)
			}
			if name != "." && name != ".." {
				entries = append(entries, e)
			}
		}
	}
}

// unreadable counts what a search could not look into. It is safe for concurrent use.
type unreadable struct {
	mu    sync.Mutex
	count int
	path  string // the first in byte order, so that results do not vary
	err   error
}

func (u *unreadable) add(path string, err error) {
	if errors.Is(err, unix.ENOENT) {
		return // it has gone since it was listed
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.count++; u.count == 1 || path < u.path {
		u.path, u.err = path, err
	}
}

// notes is for when the search has ended.
func (u *unreadable) notes() []string {
	if u.count == 0 {
		return nil
	}
	return []string{fmt.Sprintf("%s could not be read, such as %.300s (%v)", count(u.count, "path"), u.path, u.err)}
}
