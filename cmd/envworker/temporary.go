//go:build linux

package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/envworker/envworker/internal/config"
	"github.com/envworker/envworker/internal/worker"
)

const temporaryPrefix = "envworker-temporary-"

// useTemporaryState points cfg at a new state directory. Call remove once its worker is closed. It first removes those
// whose process was killed.
func useTemporaryState(ctx context.Context, g *globals, cfg *config.Config) (remove func() error, err error) {
	parent, err := filepath.Abs(cmp.Or(os.Getenv("TMPDIR"), "/var/tmp")) // /tmp is often memory
	if err != nil {
		return nil, err
	}
	runtime := runtimeSettings(cfg)
	discard := func(held *os.File) error {
		defer held.Close()
		runtime.StateDir = held.Name()
		if holdsState(held.Name()) {
			if err := worker.Purge(context.WithoutCancel(ctx), runtime); err != nil {
				return fmt.Errorf("remove %s: %w", held.Name(), err)
			}
		}
		return os.RemoveAll(held.Name())
	}
	entries, _ := os.ReadDir(parent) // MkdirTemp says what is wrong with it
	for _, entry := range entries {
		// One without state may be new, and not yet held.
		if dir := filepath.Join(parent, entry.Name()); strings.HasPrefix(entry.Name(), temporaryPrefix) && holdsState(dir) {
			if held, err := holdOwnDir(dir); err == nil {
				if err := discard(held); err != nil {
					g.log.Warn("cannot clean up after an earlier run", "error", err)
				}
			}
		}
	}

	dir, err := os.MkdirTemp(parent, temporaryPrefix)
	if err != nil {
		return nil, fmt.Errorf("make a temporary state directory (TMPDIR says where): %w", err)
	}
	held, err := holdOwnDir(dir)
	if err != nil {
		return nil, err
	}
	cfg.StateDir, cfg.Audit.File, cfg.Metrics = config.Path(dir), "", config.Metrics{} // the real worker may have these
	return func() error { return discard(held) }, nil
}

func holdsState(dir string) bool {
	_, err := os.Stat(filepath.Join(dir, "version"))
	return err == nil
}

// holdOwnDir locks a directory until it is closed. It refuses a link, and another user's directory.
func holdOwnDir(path string) (*os.File, error) {
	dir, err := os.OpenFile(path, os.O_RDONLY|syscall.O_DIRECTORY|syscall.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	var stat syscall.Stat_t
	if err = syscall.Fstat(int(dir.Fd()), &stat); err == nil && int(stat.Uid) != os.Geteuid() {
		err = os.ErrPermission
	}
	if err == nil {
		err = syscall.Flock(int(dir.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
	}
	if err != nil {
		dir.Close()
		return nil, fmt.Errorf("lock %s: %w", path, err)
	}
	return dir, nil
}
