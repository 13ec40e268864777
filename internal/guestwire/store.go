package guestwire

import (
	"context"
	"io"
)

// The jobs that move a session's own files: the workspace, HOME and spilled output.
const (
	SnapshotJob = "snapshot"
	RestoreJob  = "restore"
)

// Snapshot writes a tar stream of the session's own files, with names that start at the root.
func (c *Client) Snapshot(ctx context.Context, w io.Writer) error {
	return c.exchange(ctx, Job{Name: SnapshotJob}, nil, w)
}

// Restore replaces the session's own files with a snapshot, and returns once they are on disk.
func (c *Client) Restore(ctx context.Context, r io.Reader) error {
	return c.exchange(ctx, Job{Name: RestoreJob}, r, io.Discard)
}
