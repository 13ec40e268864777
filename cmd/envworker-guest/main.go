//go:build linux

// The runtime would wake every second to look at the CPU limit, which never changes.
//go:debug updatemaxprocs=0

// Command envworker-guest is process 1 of every sandbox.
package main

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/envworker/envworker/internal/guest"
	"github.com/envworker/envworker/internal/guestwire"
)

// maxProcs keeps the guest's threads within the room that the sandbox's process limit leaves for them.
const maxProcs = 8

func main() {
	fmt.Fprintln(os.Stderr, "envworker-guest:", run())
	os.Exit(1)
}

func run() error {
	if os.Getpid() != 1 || len(os.Args) != 3 {
		return errors.New("envworker starts this program in each sandbox; it is not run by hand")
	}
	processes, _ := strconv.Atoi(os.Args[1])
	memory, _ := strconv.ParseInt(os.Args[2], 10, 64)

	// The workload has the same user, and must not read or steer this process.
	if err := unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0); err != nil {
		return err
	}
	// Signals are caught and dropped. Ignoring them would pass to the children.
	signal.Notify(make(chan os.Signal, 1), unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGILL, unix.SIGTRAP, unix.SIGABRT,
		unix.SIGBUS, unix.SIGFPE, unix.SIGSEGV, unix.SIGPIPE, unix.SIGTERM, unix.SIGSTKFLT, unix.SIGSYS)
	if runtime.GOMAXPROCS(0) > maxProcs {
		runtime.GOMAXPROCS(maxProcs)
	}
	debug.SetMemoryLimit(memory / 2)

	socket := filepath.Join(filepath.Dir(os.Args[0]), guestwire.SocketName)
	return guest.Run(guest.Config{Socket: socket, MaxProcesses: processes, Memory: memory})
}
