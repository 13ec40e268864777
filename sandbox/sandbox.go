package sandbox

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/api/types/runc/options"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"github.com/containerd/typeurl/v2"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

const createTimeout = 2 * time.Minute

// Sandbox is a container whose first process is the guest.
type Sandbox struct {
	State
	runtime *Runtime
	cgroup  cgroup

	cpuTime, oomKills *counter
}

// State is what the next Runtime needs to adopt a sandbox. It does not change once the sandbox has started.
type State struct {
	ID string `json:"id"`
	// PID is the guest's, on the host.
	PID    int   `json:"pid"`
	Memory int64 `json:"memory"`
	PIDs   int   `json:"pids"`
	// Home is the user's home directory, inside.
	Home string `json:"home"`

	IDs  idRange  `json:"ids"`
	Shim string   `json:"shim"`
	Uses []string `json:"uses"` // directories in the state directory that must stay
}

// Create makes a sandbox whose guest waits for Start. On failure nothing is left but the disk file.
func (r *Runtime) Create(ctx context.Context, spec Spec) (_ *Sandbox, err error) {
	binary, err := exec.LookPath(spec.Runtime)
	if err != nil {
		return nil, fmt.Errorf("the OCI runtime %q is not on the PATH: install it, or set sandbox.runtime", spec.Runtime)
	}
	select {
	case r.creating <- struct{}{}:
		defer func() { <-r.creating }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	s := r.sandbox(State{ID: strings.ToLower(rand.Text()[:16]), Memory: spec.Memory, PIDs: spec.PIDs, Home: spec.Image.home,
		Uses: []string{r.bin, spec.Image.top}})
	var created func()
	s.Shim, created = r.shims.join(s.ID)
	defer func() {
		created()
		if err != nil {
			err = errors.Join(err, s.Destroy(ctx))
		}
	}()
	// A request that is cut short can still take effect, after the clean-up has looked. So each runs to its end.
	steps, cancel := context.WithTimeout(context.WithoutCancel(ctx), createTimeout)
	defer cancel()
	if err := s.makeDirs(); err != nil {
		return nil, err
	}
	var both errgroup.Group
	both.Go(func() error { return s.createContainer(steps, spec, binary) })
	both.Go(func() error {
		if isBlank(spec.DiskFile) {
			if err := r.disks.create(steps, spec.DiskFile, spec.DiskSize); err != nil {
				return fmt.Errorf("make the sandbox's disk: %w", err)
			}
		}
		return s.staging().assemble(steps, spec, s.IDs, filepath.Join(r.bin, guestBinary))
	})
	if err := errors.Join(both.Wait(), context.Cause(ctx)); err != nil {
		return nil, err
	}
	task, err := r.client.TaskService().Create(steps, &tasksapi.CreateTaskRequest{ContainerID: s.ID})
	if err != nil {
		return nil, fmt.Errorf("create the container: %w", errgrpc.ToNative(err))
	}
	s.PID = int(task.Pid)
	if err := errors.Join(s.cgroup.checkLimits(spec), context.Cause(ctx)); err != nil {
		return nil, err
	}
	return s, nil
}

// Interrupted reports whether an error came of the death of containerd or a shim, so that another try may well work.
func Interrupted(err error) bool {
	// A shim's death comes through containerd as text alone.
	return errdefs.IsUnavailable(err) || err != nil && strings.Contains(err.Error(), "ttrpc: closed")
}

func (r *Runtime) sandbox(state State) *Sandbox {
	group := r.cgroup.child(state.ID)
	return &Sandbox{State: state, runtime: r, cgroup: group, cpuTime: group.cpuTime(), oomKills: group.oomKills()}
}

func (s *Sandbox) dir() string      { return s.runtime.sandboxDir(s.ID) }
func (s *Sandbox) staging() staging { return staging(filepath.Join(s.dir(), "mnt")) }

// SharedDir is the host directory that the sandbox sees, read-only, at SharedPath.
func (s *Sandbox) SharedDir() string { return filepath.Join(s.dir(), "shared") }

// makeDirs makes the sandbox's directory, which only the host's root and its own can enter.
func (s *Sandbox) makeDirs() (err error) {
	if s.IDs, err = leaseIDs(s.dir()); err != nil {
		return err
	}
	return errors.Join(mkdir(s.dir(), 0o710), os.Chown(s.dir(), 0, int(s.IDs)), mkdir(s.SharedDir(), 0o755),
		os.WriteFile(filepath.Join(s.SharedDir(), "guest"), nil, 0o600))
}

func (s *Sandbox) createContainer(ctx context.Context, spec Spec, binary string) error {
	ociSpec, err := s.ociSpec(ctx, spec)
	if err != nil {
		return err
	}
	shim := "io.containerd.runc.v2" // an existing daemon's own
	if s.runtime.daemon != nil {
		shim = filepath.Join(s.runtime.bin, shimBinary)
	}
	// The client's NewContainer would also take a lease, which is two more synced writes and has nothing to protect.
	container := containers.Container{ID: s.ID, Runtime: containers.RuntimeInfo{Name: shim}}
	if container.Spec, err = typeurl.MarshalAny(ociSpec); err != nil {
		return err
	}
	if container.Runtime.Options, err = typeurl.MarshalAny(&options.Options{BinaryName: binary, Root: filepath.Join(s.runtime.run, "runc")}); err != nil {
		return err
	}
	_, err = s.runtime.client.ContainerService().Create(ctx, container)
	return err
}

// Start lets the guest run.
func (s *Sandbox) Start(ctx context.Context) error {
	ctx, cancel := detached(ctx)
	defer cancel()
	var both errgroup.Group
	both.Go(func() error {
		if err := s.divertNetwork(); err != nil { // first, so that a sandbox without it is never adopted
			return err
		}
		state, err := json.Marshal(s.State)
		return errors.Join(err, s.staging().remove(), os.WriteFile(filepath.Join(s.dir(), "state.json"), state, 0o600))
	})
	if _, err := s.runtime.client.TaskService().Start(ctx, &tasksapi.StartRequest{ContainerID: s.ID}); err != nil {
		return errors.Join(fmt.Errorf("start the guest: %w", errgrpc.ToNative(err)), both.Wait())
	}
	return both.Wait()
}

// Alive reports whether the guest's process exists.
func (s *Sandbox) Alive() bool { return slices.Contains(s.cgroup.processes(), s.PID) }

// Freeze suspends every process, and keeps their memory.
func (s *Sandbox) Freeze() error { return s.cgroup.setFrozen(true) }

// Thaw undoes Freeze.
func (s *Sandbox) Thaw() error { return s.cgroup.setFrozen(false) }

// Frozen reports whether the sandbox is frozen.
func (s *Sandbox) Frozen() bool { return s.cgroup.frozen() }

// CPUTime is how long its processes have run.
func (s *Sandbox) CPUTime() time.Duration { return time.Duration(s.cpuTime.read()) }

// Runnable reports whether one of its threads runs, or waits for a CPU or a disk.
func (s *Sandbox) Runnable() bool { return s.cgroup.runnable() }

// MemoryUsed leaves out the page cache.
func (s *Sandbox) MemoryUsed() int64 { return s.cgroup.memory() }

// OOMKills counts the processes that were killed for memory.
func (s *Sandbox) OOMKills() int64 { return s.oomKills.read() }

// Processes counts its processes.
func (s *Sandbox) Processes() int { return len(s.cgroup.processes()) }

// Tasks counts its processes and threads.
func (s *Sandbox) Tasks() int { return int(s.cgroup.tasks()) }

// Disk returns the bytes used on the sandbox's disk, those not yet written out included, and whether it is full.
func (s *Sandbox) Disk() (used int64, full bool) {
	var stat unix.Statfs_t
	if unix.Statfs("/proc/"+strconv.Itoa(s.PID)+"/root", &stat) != nil {
		return 0, false
	}
	return int64(stat.Blocks-stat.Bfree) * stat.Bsize, int64(stat.Bavail)*stat.Bsize < 4<<20 || stat.Ffree == 0
}

// Destroy ends the processes and removes all but the disk file. It goes on when ctx is cancelled, and past any piece
// that is missing. Call it once.
func (s *Sandbox) Destroy(ctx context.Context) error {
	ctx, cancel := detached(ctx)
	defer cancel()
	s.cpuTime.close()
	s.oomKills.close()
	if err := s.cgroup.kill(ctx); err != nil {
		return fmt.Errorf("end the processes of sandbox %s: %w", s.ID, err)
	}
	err := s.runtime.shims.leave(s.Shim, func() error { return s.deleteContainer(ctx) })
	if err := errors.Join(err, s.staging().remove(), s.cgroup.remove(ctx)); err != nil {
		return fmt.Errorf("remove sandbox %s: %w", s.ID, err)
	}
	if s.runtime.shims.drop(s.ID) {
		err = s.runtime.endShim(ctx, s.Shim)
	}
	// containerd hides a bundle before it deletes it, and does not look at it again if it dies between the two.
	hidden := filepath.Join(s.runtime.run, "containerd", "io.containerd.runtime.v2.task", s.runtime.name, "."+s.ID)
	return errors.Join(err, os.RemoveAll(hidden), os.RemoveAll(s.dir()), os.RemoveAll(filepath.Join(s.runtime.run, "runc", s.runtime.name, s.ID)), s.IDs.release(s.dir()))
}

// deleteContainer tries until the shim has seen the exit, and through a restart of the daemon.
func (s *Sandbox) deleteContainer(ctx context.Context) (err error) {
	client := s.runtime.client
	if client == nil { // a purge, which deletes the embedded daemon's files
		return nil
	}
	_ = await(ctx, func() bool {
		_, err = client.TaskService().Delete(ctx, &tasksapi.DeleteTaskRequest{ContainerID: s.ID})
		if err = errgrpc.ToNative(err); err == nil || errdefs.IsNotFound(err) {
			err = client.ContainerService().Delete(ctx, s.ID)
		}
		if errdefs.IsNotFound(err) {
			err = nil
		}
		return err == nil
	})
	return err
}
