// Package sandbox runs containers on containerd, each with its own user namespace, limits and disk file.
//
// A program that uses the embedded daemon must call RunDaemonIfAsked first in main.
package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"runtime"
	"sync"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"golang.org/x/sys/unix"
)

const cleanupTimeout = time.Minute

// Config describes a Runtime.
type Config struct {
	// StateDir holds images and binaries. One Runtime at a time can have it.
	StateDir string
	// Reserved names the caller's own files there. A directory that has one before its first use is refused.
	Reserved []string
	// Address is the socket of an existing containerd. Empty starts the embedded one.
	Address string
	// BinDir has envworker-guest and envworker-shim. Empty is the directory of this program.
	BinDir string
	// MaxMemory caps all sandboxes together. Zero is 80% of the host's memory.
	MaxMemory int64
	Log       *slog.Logger
}

// Runtime makes sandboxes. They outlive it: Close leaves them running, and the next Runtime can adopt them.
type Runtime struct {
	*stateDir
	log      *slog.Logger
	bin      string // this version's copy of the guest and the shim
	cgroup   cgroup // the parent of all sandboxes
	daemon   *daemon
	client   *containerd.Client
	shims    shimGroups
	disks    diskTemplates
	creating chan struct{} // bounds how many sandboxes are made at once

	// images is held while an image is prepared or pruned.
	images sync.Mutex
}

// Open locks the state directory, checks the host, and starts or connects to containerd.
func Open(ctx context.Context, config Config) (_ *Runtime, err error) {
	if err := checkHost(); err != nil {
		return nil, err
	}
	r := &Runtime{log: config.Log, creating: make(chan struct{}, 2*runtime.NumCPU())}
	if r.stateDir, err = lockStateDir(config); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			r.Close()
		}
	}()
	if r.bin, err = installBinaries(config.BinDir, r.path("bin")); err != nil {
		return nil, err
	}
	if r.cgroup, err = parentCgroup(r.name); err != nil {
		return nil, err
	}
	if err := r.cgroup.prepare(); err != nil {
		return nil, err
	}
	if err := r.LimitMemory(config.MaxMemory); err != nil {
		return nil, err
	}
	address := config.Address
	if address == "" {
		if r.daemon, err = startDaemon(ctx, r.stateDir, r.log); err != nil {
			return nil, err
		}
		address = r.daemon.address
	} else if err := checkShared(address, r.run); err != nil {
		return nil, err
	}
	if r.client, err = connect(ctx, address, r.name); err != nil {
		return nil, err
	}
	return r, nil
}

// Close stops the embedded daemon and unlocks the state directory.
func (r *Runtime) Close() {
	if r.client != nil {
		_ = r.client.Close()
	}
	if r.daemon != nil {
		r.daemon.stop()
	}
	r.unlock()
}

// MemoryCap is what a MaxMemory comes to. Zero is 80% of what the host, or the container that this process is in, has.
func MemoryCap(maxMemory int64) int64 {
	if maxMemory != 0 {
		return maxMemory
	}
	sibling, _ := parentCgroup("envworker") // without cgroups there is only the host's
	return cmp.Or(sibling, "/").hostMemory() / 5 * 4
}

// LimitMemory caps the memory of all sandboxes together, as MaxMemory does.
func (r *Runtime) LimitMemory(bytes int64) error {
	bytes = MemoryCap(bytes)
	if err := r.cgroup.limitMemory(bytes); err != nil {
		return fmt.Errorf("limit the memory of all sandboxes to %d bytes: %w", bytes, err)
	}
	return nil
}

// Memory returns how much memory all sandboxes hold, not counting what the kernel can drop, and the most they can.
func (r *Runtime) Memory() (used, limit int64) { return r.cgroup.memory(), r.cgroup.memoryLimit() }

// RunDir is a directory with a short path, for sockets. It is not private, and lasts until the host restarts.
func (r *Runtime) RunDir() string { return r.run }

func checkHost() error {
	if os.Geteuid() != 0 {
		return errors.New("sandboxes need root: run this with sudo")
	}
	var host unix.Utsname
	if err := unix.Uname(&host); err != nil {
		return err
	}
	var major, minor int
	release := unix.ByteSliceToString(host.Release[:])
	if _, err := fmt.Sscanf(release, "%d.%d", &major, &minor); err == nil && major*1000+minor < 5019 {
		return fmt.Errorf("sandboxes need Linux 5.19 or later for ID-mapped overlays, and this is %s: upgrade the kernel", release)
	}
	if _, err := exec.LookPath("mkfs.ext4"); err != nil {
		return errors.New("mkfs.ext4 is not on the PATH: install e2fsprogs")
	}
	fd, err := unix.Fsopen("tmpfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return fmt.Errorf("this process may not mount file systems (%w): in a container, run it with --privileged", err)
	}
	return unix.Close(fd)
}

// detached returns a context for undoing work, which outlasts the one that was cancelled.
func detached(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), cleanupTimeout)
}

// await calls done, more and more slowly, until it reports true or ctx ends.
func await(ctx context.Context, done func() bool) error {
	for pause := 500 * time.Microsecond; !done(); pause = min(pause*3/2, 50*time.Millisecond) {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(pause):
		}
	}
	return nil
}
