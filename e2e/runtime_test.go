package e2e

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/sandbox"
)

// openRuntime uses the sandbox package in this process, so its tests are not parallel: they count what the process has.
func openRuntime(t *testing.T) (r *sandbox.Runtime, spec sandbox.Spec, stateDir string) {
	t.Helper()
	dir := rig.TempDir(t)
	config := sandbox.Config{StateDir: filepath.Join(dir, "state"), BinDir: filepath.Dir(rig.Binary(t)), Log: slog.New(slog.DiscardHandler)}
	r, err := sandbox.Open(t.Context(), config)
	rig.Check(t, err)
	t.Cleanup(func() {
		r.Close()
		rig.Check(t, sandbox.Purge(context.Background(), config, func() error { return nil }))
		rig.CheckClean(t, config.StateDir)
	})
	image, err := r.Image(t.Context(), sandbox.HostImage, sandbox.PullOptions{})
	rig.Check(t, err)
	return r, sandbox.Spec{Image: image, Runtime: "runc", Memory: 64 << 20, CPUs: 1, PIDs: 64, DiskSize: 32 << 20,
		DiskFile: filepath.Join(config.StateDir, "disk.img")}, config.StateDir
}

// awaitNoSandbox waits until all that the state directory has is its daemon, its own cgroup and its run directory.
func awaitNoSandbox(t *testing.T, stateDir string) {
	t.Helper()
	var left []string
	defer func() {
		if t.Failed() {
			t.Log(left)
		}
	}()
	rig.Eventually(t, "the last trace of a sandbox to go", func() bool {
		left = slices.DeleteFunc(rig.Traces(stateDir), func(trace string) bool {
			return strings.Contains(filepath.Base(trace), "envworker-conta") || strings.HasPrefix(trace, "run ") ||
				strings.HasPrefix(trace, "cgroup ") && strings.HasPrefix(filepath.Base(trace), "envworker-")
		})
		for _, pattern := range []string{"sandboxes/*", "runc/*/*", "containerd/*task/*/*"} {
			dirs, _ := filepath.Glob(filepath.Join(sandbox.RunDirOf(stateDir), pattern))
			left = append(left, dirs...)
		}
		return len(left) == 0
	})
}

func TestCreationThatIsCancelledLeavesNothing(t *testing.T) {
	r, spec, stateDir := openRuntime(t)
	cancelled := 0
	for wait := time.Duration(0); ; wait = wait*3/2 + time.Millisecond {
		ctx, cancel := context.WithTimeout(t.Context(), wait)
		s, err := r.Create(ctx, spec)
		if cancel(); err == nil {
			rig.Check(t, s.Destroy(ctx))
		} else if cancelled++; wait > rig.Patience {
			t.Fatal(err)
		}
		awaitNoSandbox(t, stateDir)
		if err == nil {
			break
		}
	}
	if cancelled < 3 {
		t.Errorf("only %d attempts were cut short", cancelled)
	}
}

func TestRecoverRemovesAllButTheWantedSandboxes(t *testing.T) {
	r, spec, stateDir := openRuntime(t)
	var ids []string
	for i, start := range []bool{true, true, false} {
		spec.DiskFile = filepath.Join(stateDir, fmt.Sprint(i, ".img"))
		s, err := r.Create(t.Context(), spec)
		if rig.Check(t, err); start {
			rig.Check(t, s.Start(t.Context()))
		}
		ids = append(ids, s.ID)
	}
	adopted, err := r.Recover(t.Context(), map[string]bool{ids[0]: true, ids[2]: true})
	if err != nil || len(adopted) != 1 || adopted[ids[0]] == nil || !adopted[ids[0]].Alive() {
		t.Fatalf("adopted %v of %v: %v", adopted, ids, err)
	}
	rig.Check(t, adopted[ids[0]].Destroy(t.Context()))
	awaitNoSandbox(t, stateDir)
}

func TestFiftySandboxesComeAndGoWithoutALeak(t *testing.T) {
	r, spec, stateDir := openRuntime(t)
	cycle := func(n int) {
		var group errgroup.Group
		group.SetLimit(4)
		for i := range n {
			group.Go(func() error {
				own := spec
				own.DiskFile = filepath.Join(stateDir, fmt.Sprint(i, ".img"))
				s, err := r.Create(t.Context(), own)
				if err != nil {
					return err
				}
				if err := s.Start(t.Context()); err != nil {
					return err
				}
				return s.Destroy(t.Context())
			})
		}
		rig.Check(t, group.Wait())
		awaitNoSandbox(t, stateDir)
	}
	held := func() (goroutines, descriptors int) {
		open, err := os.ReadDir("/proc/self/fd")
		rig.Check(t, err)
		return runtime.NumGoroutine(), len(open)
	}
	cycle(1)
	goroutines, descriptors := held()
	cycle(50)
	rig.Eventually(t, "goroutines and descriptors to be as before", func() bool {
		g, d := held()
		return g <= goroutines && d <= descriptors
	})
}
