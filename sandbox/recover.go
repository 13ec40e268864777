package sandbox

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"

	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/api/types/task"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/mount"
	"golang.org/x/sync/errgroup"
)

// Recover takes back those of the wanted sandboxes that are still alive, by ID. It destroys every other sandbox of
// this state directory, and whatever a crash left of one. Call it once, before Create.
func (r *Runtime) Recover(ctx context.Context, wanted map[string]bool) (map[string]*Sandbox, error) {
	adopted, leased := map[string]*Sandbox{}, r.leasedIDs()
	traces := slices.Concat(names(r.sandboxDir("")), r.cgroup.children())
	for id := range leased {
		traces = append(traces, id)
	}
	if r.client != nil {
		containers, err := r.client.ContainerService().List(ctx)
		if err != nil {
			return nil, fmt.Errorf("list containers: %w", err)
		}
		for _, container := range containers {
			traces = append(traces, container.ID)
		}
	}
	slices.Sort(traces)

	var destroying errgroup.Group
	destroying.SetLimit(cap(r.creating))
	for _, id := range slices.Compact(traces) {
		s := r.sandbox(State{ID: id, IDs: leased[id]})
		if wanted[id] && s.load(ctx) {
			adopted[id] = s
			r.shims.kept.Store(id, s.Shim)
		} else {
			destroying.Go(func() error { return s.Destroy(ctx) })
		}
	}
	return adopted, errors.Join(destroying.Wait(), r.endOtherShims(ctx, adopted))
}

// load reports whether the sandbox was started and still runs.
func (s *Sandbox) load(ctx context.Context) bool {
	data, err := os.ReadFile(filepath.Join(s.dir(), "state.json"))
	if err != nil || json.Unmarshal(data, &s.State) != nil || !s.Alive() {
		return false
	}
	found, err := s.runtime.client.TaskService().Get(ctx, &tasksapi.GetRequest{ContainerID: s.ID})
	return err == nil && found.Process.Status != task.Status_CREATED
}

// Prune removes the images other than those given or pinned by ID, and the layers and binaries that neither they nor
// the live sandboxes use.
func (r *Runtime) Prune(ctx context.Context, keep []*Image, pinned []string, live []*Sandbox) error {
	r.images.Lock()
	defer r.images.Unlock()
	used := []string{r.bin}
	for _, image := range keep {
		used, pinned = append(used, image.top), append(pinned, image.ID)
	}
	for _, s := range live {
		used = append(used, s.Uses...)
	}
	var errs []error
	for _, parent := range []string{"bin", "layers"} {
		for _, name := range names(r.path(parent)) {
			if dir := r.path(parent, name); !slices.Contains(used, dir) {
				errs = append(errs, os.RemoveAll(dir))
			}
		}
	}
	if r.client == nil {
		return errors.Join(errs...)
	}
	stored, err := r.client.ImageService().List(ctx)
	for _, image := range stored {
		if !slices.Contains(pinned, image.Target.Digest.String()) {
			errs = append(errs, r.client.ImageService().Delete(ctx, image.Name, images.SynchronousDelete()))
		}
	}
	return errors.Join(append(errs, err)...)
}

// Halt ends every sandbox of a state directory, as a restart of the host would. Disks and images stay.
func Halt(ctx context.Context, config Config) error {
	return halt(ctx, config, func(*Runtime) error { return nil })
}

// Purge removes every sandbox, mount, cgroup, shim and image of a state directory. While it still has the lock, it
// calls also, which removes the caller's own files. The directory itself goes only if nothing else is in it.
func Purge(ctx context.Context, config Config, also func() error) error {
	return halt(ctx, config, func(r *Runtime) error {
		if err := errors.Join(r.Prune(ctx, nil, nil, nil), also()); err != nil {
			return err
		}
		if r.client != nil {
			_ = r.client.NamespaceService().Delete(ctx, r.name) // it may never have been used
		}
		for _, name := range slices.Concat(ownNames, []string{"version", "lock"}) {
			if err := os.RemoveAll(r.path(name)); err != nil {
				return err
			}
		}
		_ = os.Remove(r.root)
		return nil
	})
}

// halt removes all that a state directory has outside itself, and then calls locked.
func halt(ctx context.Context, config Config, locked func(*Runtime) error) (err error) {
	if err := checkHost(); err != nil {
		return err
	}
	r := &Runtime{log: slog.Default(), creating: make(chan struct{}, 8)}
	if r.stateDir, err = lockStateDir(config); err != nil {
		return err
	}
	defer r.Close()
	if r.cgroup, err = parentCgroup(r.name); err != nil {
		return err
	}
	if config.Address != "" {
		if err := checkShared(config.Address, r.run); err != nil {
			return err
		}
		if r.client, err = connect(ctx, config.Address, r.name); err != nil {
			return err
		}
	}
	if _, err := r.Recover(ctx, nil); err != nil {
		return err
	}
	if err := errors.Join(r.cgroup.remove(ctx), mount.UnmountRecursive(r.run, 0)); err != nil {
		return err
	}
	if err := os.RemoveAll(r.run); err != nil {
		return err
	}
	return locked(r)
}

// RemoveDisk deletes a disk file, once the kernel has let go of it.
func RemoveDisk(ctx context.Context, path string) error {
	ctx, cancel := detached(ctx)
	defer cancel()
	file, err := lockDisk(ctx, path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	return errors.Join(os.Remove(path), file.Close())
}
