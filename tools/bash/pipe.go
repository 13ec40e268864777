//go:build linux

package bash

import (
	"os"

	"golang.org/x/sys/unix"
)

const (
	readEnd  = 0
	writeEnd = 1
)

// pipe returns our end, which uses the runtime's poller and so holds no thread, and an ordinary end for a child.
func pipe(ourEnd int) (ours, theirs *os.File, err error) {
	var fds [2]int
	if err := unix.Pipe2(fds[:], unix.O_CLOEXEC); err != nil {
		return nil, nil, os.NewSyscallError("pipe", err)
	}
	_ = unix.SetNonblock(fds[ourEnd], true) // cannot fail on a new pipe
	return os.NewFile(uintptr(fds[ourEnd]), "pipe"), os.NewFile(uintptr(fds[1-ourEnd]), "pipe"), nil
}

// withFD calls do with the descriptor, unless the file is closed.
func withFD(f *os.File, do func(fd int)) {
	if conn, err := f.SyscallConn(); err == nil {
		_ = conn.Control(func(fd uintptr) { do(int(fd)) })
	}
}

// whenReadable calls try now, and again whenever f has news, until try returns true. It returns false if the file is
// closed or its deadline passes first.
func whenReadable(f *os.File, try func(fd int) bool) bool {
	conn, err := f.SyscallConn()
	return err == nil && conn.Read(func(fd uintptr) bool { return try(int(fd)) }) == nil
}

// readNow reads from a descriptor that does not block, and returns 0 if there is nothing.
func readNow(fd int, buffer []byte) int {
	n, _ := unix.Read(fd, buffer)
	return max(n, 0)
}

// queued returns how many bytes are in a pipe, given either end.
func queued(f *os.File) (n int) {
	withFD(f, func(fd int) { n, _ = unix.IoctlGetInt(fd, unix.TIOCINQ) }) // also called FIONREAD
	return n
}
