//go:build linux

package bash

import (
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
	"time"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"
)

// lastWords is how long a terminal may stay quiet after its program has ended, before it counts as finished. A job left
// in the background can keep it open for ever.
const lastWords = 100 * time.Millisecond

// Size is a terminal's size in characters.
type Size struct{ Rows, Columns uint16 }

// A Terminal is a program on a pseudo-terminal, apart from the shells that serve calls.
type Terminal struct {
	pty   *os.File
	child *child
}

// Terminal starts command, or an interactive bash if there is none, with TERM set to term. The caller must Close it.
func (s *Shells) Terminal(term string, size Size, command ...string) (*Terminal, error) {
	control, tty, err := pty.Open()
	if err != nil {
		return nil, fmt.Errorf("open a terminal: %w", err)
	}
	defer control.Close()
	defer tty.Close()
	// The library's file blocks. A copy that uses the poller holds no thread, and can be closed during a read.
	fd, err := unix.FcntlInt(control.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open a terminal: %w", err)
	}
	_ = unix.SetNonblock(fd, true) // cannot fail on a new descriptor
	t := &Terminal{pty: os.NewFile(uintptr(fd), "terminal")}

	if len(command) == 0 {
		command = []string{s.program}
	}
	script := confine(s.config.MaxProcesses) + changeDir(s.config.Dir) + `exec -- "$@"`
	if err = t.Resize(size); err == nil {
		t.child, err = spawn(s.program, append([]string{"bash", "-c", script, "bash"}, command...), &syscall.ProcAttr{
			Env:   withVariable(s.config.Env, "TERM", term),
			Files: onlyFiles(tty, tty, tty),
			Sys:   &syscall.SysProcAttr{Setsid: true, Setctty: true},
		}, t.expectEnd)
	}
	if err != nil {
		t.pty.Close()
		return nil, fmt.Errorf("start %s: %w", s.program, err)
	}
	return t, nil
}

func (t *Terminal) expectEnd() { _ = t.pty.SetReadDeadline(time.Now().Add(lastWords)) } // fails only once closed

// Read gives what the terminal shows, and io.EOF after the program's last output.
func (t *Terminal) Read(p []byte) (int, error) {
	if t.child.hasEnded() {
		t.expectEnd()
	}
	n, err := t.pty.Read(p)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		withFD(t.pty, func(fd int) { n = readNow(fd, p) }) // we may have been the slow one
		if n > 0 {
			return n, nil
		}
		return 0, io.EOF
	}
	if errors.Is(err, unix.EIO) {
		return n, io.EOF
	}
	return n, err
}

// Write types on the terminal.
func (t *Terminal) Write(p []byte) (int, error) { return t.pty.Write(p) }

// Resize tells the program of a new size.
func (t *Terminal) Resize(size Size) error {
	return pty.Setsize(t.pty, &pty.Winsize{Rows: size.Rows, Cols: size.Columns})
}

// Close hangs up, and returns the program's exit code. A program that outstays the hang-up is killed. It may be called
// again, and during a Read or Write.
func (t *Terminal) Close() (exitCode int) {
	// A program closes its terminal just before it exits, and a hang-up in between would change its exit code.
	t.waitForEnd(lastWords)
	t.pty.Close()
	t.waitForEnd(deathWait)
	t.child.signal(unix.SIGKILL)
	<-t.child.ended
	return t.child.exitCode()
}

func (t *Terminal) waitForEnd(limit time.Duration) {
	select {
	case <-t.child.ended:
	case <-time.After(limit):
	}
}
