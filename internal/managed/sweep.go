package managed

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/anthropics/anthropic-sdk-go/v2"
	"github.com/anthropics/anthropic-sdk-go/v2/option"

	"github.com/envworker/envworker/internal/worker"
)

const (
	sweepEvery = time.Hour
	// sweepSpacing keeps a sweep to a small share of the organization's reads.
	sweepSpacing = 2 * time.Second
	// unusedFor is how long a cached skill or the mark of a reboot is kept without being used.
	unusedFor = 30 * 24 * time.Hour
)

// sweep finds the kept sessions that have ended while no item was open, which nothing tells us of.
func (d *Driver) sweep(ctx context.Context) {
	for ok := true; ok; ok = sleep(ctx, sweepEvery) {
		d.prune(d.skills.dir)
		d.prune(d.reboots)
		for _, info := range d.worker.Sessions() {
			if info.Driver != worker.Managed || info.Ended || d.isServing(info.ID) {
				continue
			}
			session, err := d.worker.Session(info.ID)
			// To our key, a session of another environment would look deleted.
			if err != nil || loadRecord(session, d.log).Environment != d.config.EnvironmentID {
				continue
			}
			ended, err := d.client.hasEnded(ctx, info.ID)
			if ended {
				d.log.Info("a kept session has ended", "session", info.ID)
				session.End()
			}
			wait := sweepSpacing
			if err != nil {
				d.log.Debug("cannot check a kept session", "session", info.ID, "error", err)
				wait = max(retryAfter(err), 5*sweepSpacing)
			}
			if !sleep(ctx, wait) {
				return
			}
		}
	}
}

// hasEnded asks whether a session is terminated, archived or deleted. Only the service's exact words count as deleted.
func (c *client) hasEnded(ctx context.Context, id string, options ...option.RequestOption) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	session, err := c.Beta.Sessions.Get(ctx, id, anthropic.BetaSessionGetParams{}, options...)
	if notFound(err) == "Session not found: "+id {
		return true, nil
	}
	return err == nil && session != nil && session.Status == "terminated", err
}

// prune removes the entries of dir that have not changed for long.
func (d *Driver) prune(dir string) {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if info, _ := entry.Info(); info != nil && time.Since(info.ModTime()) > unusedFor {
			err = errors.Join(err, os.RemoveAll(filepath.Join(dir, entry.Name())))
		}
	}
	if err != nil {
		d.log.Warn("cannot remove unused files", "error", err)
	}
}
