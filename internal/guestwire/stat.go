package guestwire

import (
	"context"

	"github.com/envworker/envworker/internal/transfer"
)

// StatJob sends one frame, headed by a transfer.Info.
const StatJob = "stat"

// Stat describes what a path in the sandbox leads to.
func (c *Client) Stat(ctx context.Context, path string) (info transfer.Info, err error) {
	err = c.Do(ctx, Job{Name: StatJob, Path: path}, func(s *Stream) (err error) {
		info, _, err = ReadFrame[transfer.Info](s)
		return err
	})
	return info, err
}
