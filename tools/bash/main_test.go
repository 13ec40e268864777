//go:build linux

package bash

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"syscall"
	"testing"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
)

const isolatedVariable = "ENVWORKER_TEST_ISOLATED"

// TestMain runs the tests as process 1 of a PID namespace, as in a sandbox. The code under test searches /proc and
// sends signals, and there a fault in it can reach nothing else on the machine.
func TestMain(m *testing.M) {
	var err error
	switch {
	case os.Getenv(isolatedVariable) == "":
		if err = runIsolated(); err == nil {
			return
		}
	case os.Getpid() == 1:
		// As in the guest: under nohup or in the background these are ignored, which would pass to the children.
		signal.Notify(make(chan os.Signal, 1), unix.SIGHUP, unix.SIGINT)
		err = unix.Mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "")
	case os.Getppid() != 1: // process 1 starts the fuzzer's workers
		err = errors.New(isolatedVariable + " is set outside it")
	}
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		os.Exit(max(exit.ExitCode(), 1))
	} else if err != nil {
		fmt.Fprintln(os.Stderr, "enter a PID namespace:", err)
		os.Exit(1)
	}
	goleak.VerifyTestMain(m)
}

func runIsolated() error {
	runtime.LockOSThread() // Pdeathsig follows the thread
	cmd := exec.Command("/proc/self/exe")
	cmd.Args, cmd.Env = os.Args, append(os.Environ(), isolatedVariable+"=1")
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	// With Unshareflags, Go also makes the mounts private, so the new /proc stays inside.
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWPID, Unshareflags: unix.CLONE_NEWNS, Pdeathsig: unix.SIGKILL}
	if os.Geteuid() != 0 {
		cmd.SysProcAttr.Cloneflags |= unix.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	return cmd.Run()
}

func TestOtherProcessesAreOutOfSight(t *testing.T) {
	if self, _ := os.Readlink("/proc/self"); self != "1" {
		t.Fatalf("/proc says that the tests are process %s", self)
	}
}
