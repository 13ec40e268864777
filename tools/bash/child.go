//go:build linux

package bash

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// children are the processes that we started and have not yet collected. A process has one set of children, so this is
// not part of a Shells. The lock is held around fork, wait and kill, so that a process ID cannot change hands meanwhile.
var children struct {
	sync.Mutex
	byPID map[int]*child
}

type child struct {
	pid    int
	onEnd  func()
	ended  chan struct{}   // closed once status is set
	status unix.WaitStatus // how it ended
}

// spawn starts a program. The reaper calls onEnd, which must not block, after the process has ended.
func spawn(program string, args []string, attr *syscall.ProcAttr, onEnd func()) (*child, error) {
	children.Lock()
	defer children.Unlock()
	pid, err := syscall.ForkExec(program, args, attr)
	if err != nil {
		return nil, err
	}
	if children.byPID == nil {
		children.byPID = map[int]*child{}
	}
	c := &child{pid: pid, onEnd: onEnd, ended: make(chan struct{})}
	children.byPID[pid] = c
	return c, nil
}

// onlyFiles numbers files from 0 for a child, and closes whatever else we inherited in the range that a shell uses.
func onlyFiles(files ...*os.File) []uintptr {
	fds := slices.Repeat([]uintptr{^uintptr(0)}, 256)
	for i, f := range files {
		fds[i] = f.Fd()
	}
	return fds
}

// startReaping collects children, and the orphans among their descendants, until stop is called.
func startReaping() (stop func(), err error) {
	if os.Getpid() != 1 {
		if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
			return nil, fmt.Errorf("adopt orphans: %w", err)
		}
	}
	deaths := make(chan os.Signal, 1)
	signal.Notify(deaths, unix.SIGCHLD)
	var reaper sync.WaitGroup
	reaper.Go(func() {
		for open := true; open; _, open = <-deaths {
			for more := true; more; {
				more = reapOne()
			}
		}
	})
	return func() {
		signal.Stop(deaths)
		close(deaths)
		reaper.Wait()
	}, nil
}

// reapOne reports whether it is worth calling again at once.
func reapOne() bool {
	children.Lock()
	defer children.Unlock()
	var status unix.WaitStatus
	pid, err := unix.Wait4(-1, &status, unix.WNOHANG|unix.WALL, nil)
	if c := children.byPID[pid]; c != nil {
		delete(children.byPID, pid)
		c.status = status
		close(c.ended)
		c.onEnd()
	}
	return pid > 0 || errors.Is(err, unix.EINTR)
}

func (c *child) hasEnded() bool {
	select {
	case <-c.ended:
		return true
	default:
		return false
	}
}

func (c *child) signal(sig unix.Signal) {
	children.Lock()
	defer children.Unlock()
	if !c.hasEnded() {
		_ = unix.Kill(c.pid, sig) // it is ours, and not yet collected
	}
}

// exitCode is what a shell would put in $? for a child that has ended.
func (c *child) exitCode() int {
	if c.status.Signaled() {
		return 128 + int(c.status.Signal())
	}
	return c.status.ExitStatus()
}

func (c *child) howItEnded() string {
	if c.status.Signaled() {
		return fmt.Sprintf("was ended by signal %d (%v)", c.status.Signal(), c.status.Signal())
	}
	return "exited"
}
