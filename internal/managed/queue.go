package managed

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/anthropics/anthropic-sdk-go/v2"
)

const (
	pollBlock = 999 * time.Millisecond // the most that the service allows
	// minPollSpacing matters only when the service answers an empty poll early.
	minPollSpacing = 250 * time.Millisecond
	maxPollSpacing = 30 * time.Second
	// slowdownLasts is how long polls must go without a 429 before their spacing halves again.
	slowdownLasts = 10 * time.Minute
)

// poll takes work for as long as ctx lasts.
func (d *Driver) poll(ctx context.Context) error {
	var pace pace
	wait, accepted := newPause(maxPollSpacing), false
	for d.awaitRoom(ctx) {
		began := time.Now()
		work, err := d.pollOnce(ctx)
		d.pollErr.Store(&err)
		switch status := statusOf(err); {
		case ctx.Err() != nil:
		case err == nil:
			if !accepted {
				d.log.Info("polling Managed Agents", "environment", d.config.EnvironmentID, "worker_id", d.config.WorkerID)
			}
			accepted = true
			wait.Reset()
			if work == nil || work.ID == "" {
				sleep(ctx, pace.spacing(began)-time.Since(began))
			} else if !d.worker.Status().Draining { // without an ack, the item is offered again
				d.start(ctx, d.newClaim(work))
			}
		case status == http.StatusTooManyRequests:
			pace.slowDown(began)
			d.log.Warn("rate limited; polling less often", "every", pace.spacing(began))
			sleep(ctx, max(retryAfter(err), pace.spacing(began)))
		case isRefusal(err) && status != http.StatusConflict && !accepted:
			return d.config.explain(err)
		default:
			d.log.Warn("poll failed; trying again", "error", d.config.explain(err))
			sleep(ctx, wait.after(err))
		}
	}
	return nil
}

func (d *Driver) pollOnce(ctx context.Context) (*anthropic.BetaSelfHostedWork, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return d.client.Beta.Environments.Work.Poll(ctx, d.config.EnvironmentID, anthropic.BetaEnvironmentWorkPollParams{
		BlockMs:           anthropic.Int(pollBlock.Milliseconds()),
		AnthropicWorkerID: anthropic.String(d.config.WorkerID),
	})
}

// awaitRoom reports whether ctx is still live once the worker can take another session.
func (d *Driver) awaitRoom(ctx context.Context) bool {
	for ctx.Err() == nil {
		changed := d.worker.Changed()
		if status := d.worker.Status(); status.Room > 0 && !status.Draining {
			return true
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
	return false
}

// pace is the time from the start of an empty poll to the start of the next. Rate limits are shared by a whole
// organization, so it stays long for a while after a 429.
type pace struct {
	slow  time.Duration
	since time.Time
}

func (p *pace) slowDown(now time.Time) {
	p.slow, p.since = min(2*max(p.spacing(now), pollBlock), maxPollSpacing), now
}

func (p *pace) spacing(now time.Time) time.Duration {
	return max(p.slow>>max(now.Sub(p.since)/slowdownLasts, 0), minPollSpacing)
}

// Ready returns why the last poll failed, unless it was only for a rate limit.
func (d *Driver) Ready() error {
	if err := d.pollErr.Load(); err != nil && *err != nil && statusOf(*err) != http.StatusTooManyRequests {
		return errors.New("cannot poll Managed Agents: " + reason(*err))
	}
	return nil
}

// QueueDepth asks how many items of the environment wait for a worker.
func (d *Driver) QueueDepth(ctx context.Context) (int, error) {
	return d.client.queueDepth(ctx, d.config.EnvironmentID)
}

func (c *client) queueDepth(ctx context.Context, environment string) (int, error) {
	stats, err := c.Beta.Environments.Work.Stats(ctx, environment, anthropic.BetaEnvironmentWorkStatsParams{})
	if err != nil || stats == nil {
		return 0, err
	}
	return int(stats.Depth), nil
}
