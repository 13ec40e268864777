package worker

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

// recover loads the sessions, takes back their sandboxes, and removes what a crash left behind.
func (w *Worker) recover(ctx context.Context) error {
	entries, err := os.ReadDir(w.dirs.sessions())
	if err != nil {
		return err
	}
	wanted := map[string]bool{}
	for _, entry := range entries {
		dir := filepath.Join(w.dirs.sessions(), entry.Name())
		r, err := readRecord(dir)
		switch {
		case errors.Is(err, errNewerFormat):
			return err
		case err == nil:
			w.sessions[entry.Name()], wanted[r.Sandbox] = w.newSession(entry.Name(), r), true
		case allocated(filepath.Join(dir, diskFile)) > 0:
			w.log.Error("a session's record is damaged; its files stay for when the session is next opened", "dir", dir, "error", err)
		default:
			_ = os.RemoveAll(dir) // it was half made or half deleted; the next start tries again
		}
	}
	adopted, err := w.runtime.Recover(ctx, wanted)
	if err = errors.Join(err, removeWithDisks(ctx, w.dirs.warm()), w.dirs.make(), w.removeBundleDrafts()); err != nil {
		return fmt.Errorf("clean up after the last run: %w", err)
	}
	for _, s := range w.allSessions() {
		switch found := adopted[s.record.Sandbox]; {
		case found != nil:
			p, _ := s.profile() // without one it has no network
			b, err := w.connect(found, p)
			if err != nil {
				return fmt.Errorf("take back the sandbox of session %s: %w", s.id, err)
			}
			s.moveIn(b, !found.Frozen())
		case s.record.Sandbox == "":
		case s.record.Boot != w.bootID:
			s.noteLoss("The worker's host restarted. If it crashed, writes from its last half minute may be missing.")
		default:
			s.noteLoss("The sandbox ended while the worker was down.")
		}
	}
	if len(w.sessions) > 0 {
		w.log.Info("resumed", "sessions", len(w.sessions), "sandboxes", len(adopted))
	}
	return nil
}
