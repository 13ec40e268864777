package audit

import (
	"errors"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const stallTimeout = 5 * time.Second

var errStalled = errors.New("nothing is reading the worker's standard output")

// stream writes to standard output, whose reader may stall or go away. Either must fail a call, and neither hang it
// nor end the process. A deadline is no use: it needs non-blocking mode, which other writers to the pipe would share.
type stream struct {
	lines   chan []byte
	results chan error
	timeout time.Duration
	stalled bool // an earlier write is still under way
}

func newStream(to *os.File) (*stream, error) {
	// Go dies of SIGPIPE only on descriptors 1 and 2.
	fd, err := unix.FcntlInt(to.Fd(), syscall.F_DUPFD_CLOEXEC, 3)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), "standard output")
	s := &stream{lines: make(chan []byte), results: make(chan error, 1), timeout: stallTimeout}
	go func() {
		defer file.Close()
		for line := range s.lines {
			_, err := file.Write(line)
			s.results <- err
		}
	}()
	return s, nil
}

func (s *stream) write(line []byte) error {
	if s.stalled {
		select {
		case <-s.results: //nolint:errcheck // that write has been reported as failed
			s.stalled = false
		default:
			return errStalled
		}
	}
	s.lines <- line
	timer := time.NewTimer(s.timeout)
	defer timer.Stop()
	select {
	case err := <-s.results:
		return err
	case <-timer.C:
		s.stalled = true
		return errStalled
	}
}

func (s *stream) close() { close(s.lines) }
