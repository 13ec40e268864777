package managed

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/anthropics/anthropic-sdk-go/v2"
	"github.com/anthropics/anthropic-sdk-go/v2/option"

	"github.com/envworker/envworker/internal/durable"
)

const (
	defaultLease    = 5 * time.Minute
	maxBeatInterval = 30 * time.Second
	beatsPerLease   = 3
	claimSyncDelay  = 50 * time.Millisecond // lets a new session's first call have the disk
	maxCheckWait    = 5 * time.Second       // after which calls go by the lease's clock alone
)

var errLeaseLost = errors.New("the lease is lost")

// lease is our hold on a work item. One goroutine calls keep, and then release. Any may use the rest.
type lease struct {
	client *client
	auth   option.RequestOption
	log    *slog.Logger
	claim  *claim
	// onStop is called when the service asks for the item back.
	onStop func()

	held     chan struct{}             // closed once a heartbeat has shown that the item is ours
	expires  atomic.Pointer[time.Time] // nil until then
	interval time.Duration

	checks  chan context.CancelFunc // has room for one, which is called after a heartbeat sent for it
	checked atomic.Pointer[context.Context]
}

// check asks for a heartbeat now, which awaitCheck waits for. Only one goroutine at a time may call it.
func (l *lease) check() {
	checked, done := context.WithTimeout(context.Background(), maxCheckWait)
	select {
	case l.checks <- done:
		l.checked.Store(&checked)
	default: // the last one has yet to be sent
		done()
	}
}

func (l *lease) awaitCheck(ctx context.Context) {
	if checked := l.checked.Load(); checked != nil {
		select {
		case <-(*checked).Done():
		case <-ctx.Done():
		}
	}
}

// live reports whether the item is still ours, as far as we can know.
func (l *lease) live() bool {
	expires := l.expires.Load()
	return expires != nil && time.Now().Before(*expires)
}

// keep acks the item and sends heartbeats until ctx ends. Any earlier return is an errLeaseLost.
func (l *lease) keep(ctx context.Context) error {
	l.interval = maxBeatInterval
	if !l.claim.resumed {
		l.record()
		// A slow disk must not hold up heartbeats. Later changes need no sync, since a claim that lags can be resumed.
		defer time.AfterFunc(claimSyncDelay, func() { _ = durable.Sync(l.claim.path) }).Stop() // record reports a failing disk
		if err := l.ack(ctx); err != nil {
			return fmt.Errorf("%w: ack: %w", errLeaseLost, err)
		}
	}
	// A resumed claim may look expired, but that is for the service to say.
	deadline := time.Now().Add(defaultLease)
	wait := newPause(maxBeatInterval)
	for checked := context.CancelFunc(func() {}); ; {
		began, checks := time.Now(), l.checks
		limited, cancel := context.WithTimeout(ctx, min(l.interval, time.Until(deadline)))
		err := l.beat(limited)
		cancel()
		next := l.interval - time.Since(began)
		switch {
		case ctx.Err() != nil:
			return nil
		case err == nil:
			deadline = l.claim.Expires
			wait.Reset()
		case errors.Is(err, errLeaseLost):
			return err
		case time.Until(deadline) <= 0:
			return fmt.Errorf("%w: no heartbeat got through in time: %w", errLeaseLost, err)
		default:
			l.log.Warn("heartbeat failed; trying again", "error", err)
			next, checks = min(wait.after(err), max(time.Until(deadline)/2, firstRetryWait)), nil
		}
		checked()
		select {
		case checked = <-checks:
		case <-time.After(next):
		case <-ctx.Done():
			return nil
		}
	}
}

// ack fails only if the item is certainly not ours. A conflict may come from our own earlier attempt, and a failed
// attempt may have arrived; the first heartbeat settles both.
func (l *lease) ack(ctx context.Context) error {
	_, err := retry(ctx, func(ctx context.Context) (*anthropic.BetaSelfHostedWork, error) {
		return l.client.Beta.Environments.Work.Ack(ctx, l.claim.Work, anthropic.BetaEnvironmentWorkAckParams{EnvironmentID: l.claim.Environment})
	})
	if isRefusal(err) && statusOf(err) != http.StatusConflict {
		return err
	}
	return nil
}

// beat sends a heartbeat. Its error is worth another try unless it is an errLeaseLost.
func (l *lease) beat(ctx context.Context) error {
	c := l.claim
	wasUnsure, sent := c.Unsure, time.Now()
	c.Unsure = true
	l.record()
	defer l.record()

	params := anthropic.BetaEnvironmentWorkHeartbeatParams{EnvironmentID: c.Environment, ExpectedLastHeartbeat: anthropic.String(c.Heartbeat)}
	answer, err := l.client.Beta.Environments.Work.Heartbeat(ctx, c.Work, params, l.auth)
	if statusOf(err) == http.StatusPreconditionFailed && wasUnsure && sent.Before(c.Expires) {
		// The lease cannot have run out yet, so the value that we lack is that of our own heartbeat whose reply was lost.
		params = anthropic.BetaEnvironmentWorkHeartbeatParams{EnvironmentID: c.Environment}
		answer, err = l.client.Beta.Environments.Work.Heartbeat(ctx, c.Work, params, l.auth)
	}
	switch status := statusOf(err); {
	case isAuthStatus(status) || status == http.StatusConflict || status == http.StatusTooManyRequests:
		c.Unsure = wasUnsure
		return err
	case status == http.StatusPreconditionFailed || isRefusal(err) && isServices(err):
		return fmt.Errorf("%w: %w", errLeaseLost, err)
	case isRefusal(err):
		c.Unsure = wasUnsure
		return err
	case err != nil:
		return err
	case answer == nil:
		return errors.New("the reply is empty")
	case !answer.LeaseExtended && answer.State != "stopping":
		return fmt.Errorf("%w: the item is %s", errLeaseLost, answer.State)
	}

	ttl := cmp.Or(time.Duration(max(answer.TTLSeconds, 0))*time.Second, defaultLease)
	c.Heartbeat, c.Expires, c.Unsure = answer.LastHeartbeat, sent.Add(ttl), false
	l.interval = min(ttl/beatsPerLease, maxBeatInterval)
	if answer.State == "stopping" {
		l.onStop()
	}
	if l.expires.Swap(new(c.Expires)) == nil {
		close(l.held)
	}
	return nil
}

func (l *lease) record() {
	if err := l.claim.save(); err != nil {
		l.log.Warn("cannot record the work item; it will not be resumed after a crash", "error", err)
	}
}

// release stops the item. If that fails, the lease runs out by itself.
func (l *lease) release(ctx context.Context) {
	params := anthropic.BetaEnvironmentWorkStopParams{
		EnvironmentID:                 l.claim.Environment,
		BetaSelfHostedWorkStopRequest: anthropic.BetaSelfHostedWorkStopRequestParam{Force: anthropic.Bool(true)},
	}
	attempted := false
	_, err := retry(ctx, func(ctx context.Context) (*anthropic.BetaSelfHostedWork, error) {
		// If an earlier attempt arrived, the work ID may by now mean the next delivery.
		if attempted {
			if err := l.beat(ctx); errors.Is(err, errLeaseLost) {
				return nil, nil
			} else if err != nil {
				return nil, err
			}
		}
		attempted = true
		return l.client.Beta.Environments.Work.Stop(ctx, l.claim.Work, params, l.auth)
	})
	if err != nil {
		l.log.Warn("cannot stop the work item; its lease will run out", "error", err)
	}
}
