package managed

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/anthropics/anthropic-sdk-go/v2"
	"github.com/anthropics/anthropic-sdk-go/v2/option"

	"github.com/envworker/envworker/internal/worker"
)

const (
	// shutdownGrace is how long items have to finish once Run's context has ended.
	shutdownGrace = 25 * time.Second
	flushTimeout  = 2 * time.Minute
	parkTimeout   = 30 * time.Minute
)

// Why an item stops being served, beside errLeaseLost and the SDK's ErrIdleTimeout and ErrSessionTerminated.
var (
	errShutdown      = errors.New("the worker is shutting down")
	errStopRequested = errors.New("the service asked for it back")
	errSuperseded    = errors.New("the session was delivered again")
	errNoSession     = errors.New("it is not a session")
)

// item is one delivery of a work item, from the poll until we let go of it.
type item struct {
	*Driver
	id      string // of the session; empty if there is none
	token   string
	resumed bool
	log     *slog.Logger
	auth    option.RequestOption
	lease   *lease
	feed    *feed

	// Each context is inside the one before it.
	grace       context.Context // ends shutdownGrace after Run's context
	life        context.Context // ends with the lease
	serving     context.Context // ends when no further call may start
	end         context.CancelCauseFunc
	stopServing context.CancelCauseFunc

	ours    chan struct{} // closed once we hold the lease and no earlier item uses the session
	done    chan struct{}
	owing   atomic.Bool    // a call was due and its result has not been delivered
	working sync.WaitGroup // calls, and the preparation of the sandbox

	opening sync.Mutex // held while the session is opened
	mu      sync.Mutex // guards the fields below
	space   *workspace // nil until the session is first needed
	busy    bool       // whether a turn is under way, and does not wait for others
	unhold  func()     // gives back the worker's room that the item holds while busy
}

// start takes one of the worker's room at once, and serves the claim in the background.
func (d *Driver) start(ctx context.Context, c *claim) {
	it := &item{
		Driver: d, id: c.Session, token: c.Token, resumed: c.resumed, log: d.log.With("session", c.Session),
		auth: preferToken(c.Token), ours: make(chan struct{}), done: make(chan struct{}),
		busy: true, unhold: d.worker.Hold(),
	}
	it.feed = newFeed(it)
	it.lease = &lease{
		client: d.client, auth: it.auth, log: it.log, claim: c, held: make(chan struct{}), checks: make(chan context.CancelFunc, 1),
		onStop: func() { it.stopServing(errStopRequested) },
	}
	d.items.Go(func() { it.run(ctx) })
}

func (it *item) run(ctx context.Context) {
	grace, expire := context.WithCancelCause(context.WithoutCancel(ctx))
	defer expire(nil)
	it.grace = grace
	it.life, it.end = context.WithCancelCause(grace)
	it.serving, it.stopServing = context.WithCancelCause(it.life)
	defer context.AfterFunc(ctx, func() {
		it.stopServing(errShutdown)
		time.AfterFunc(shutdownGrace, func() { expire(errShutdown) })
	})()
	defer close(it.done)
	defer it.forget(it)

	var leasing sync.WaitGroup
	beating, stopBeating := context.WithCancel(it.life)
	leasing.Go(func() {
		if err := it.lease.keep(beating); err != nil && beating.Err() == nil {
			it.end(err)
		}
	})
	leasing.Go(func() {
		select {
		case <-it.lease.held:
			if it.id != "" {
				it.takeOver(it)
			}
			close(it.ours)
		case <-beating.Done():
		}
	})
	finished, why := it.serve(ctx)
	stopBeating()
	leasing.Wait()

	switch cause := context.Cause(it.life); {
	case errors.Is(cause, errLeaseLost):
		it.log.Warn("gave up a work item", "reason", cause)
	case errors.Is(cause, errSuperseded):
		it.log.Info("gave up a work item", "reason", cause)
	case !finished || cause != nil:
		// A stop would strand the session. The next start resumes the claim, or else the lease runs out.
		it.log.Info("keeping a work item for the next start")
		return
	default:
		it.lease.release(it.life)
		it.log.Info("stopped a work item", "reason", why)
	}
	if err := os.Remove(it.lease.claim.path); err != nil {
		it.log.Warn("cannot remove the record of a work item", "error", err)
	}
}

// serve answers the session's calls until there is a reason to stop. It reports whether the item may then be stopped
// without leaving a call that nobody would answer.
func (it *item) serve(shutdown context.Context) (finished bool, why error) {
	for {
		why = errNoSession
		if it.id != "" {
			why = it.attend()
		}
		it.working.Wait()
		it.setBusy(false)
		select {
		case <-it.ours:
		case <-it.life.Done():
		case <-shutdown.Done():
		}
		if !isClosed(it.ours) {
			// If the lease ran out while the worker was down, the files are still here alone.
			if session, err := it.worker.Session(it.id); err == nil && it.resumed && it.standIn(it) {
				it.park(session)
			}
			return false, why
		}
		if it.id == "" {
			return true, why
		}
		it.leave(errors.Is(why, anthropic.ErrSessionTerminated))

		// A message that comes while the item is live queues nothing, so the last step is to look for one.
		switch {
		case errors.Is(why, errShutdown):
			return !it.owing.Load() && it.feed.isQuiet(it.life), why
		case !errors.Is(why, anthropic.ErrIdleTimeout) || it.feed.isQuiet(it.life):
			return true, why
		}
	}
}

// attend has the SDK's runner decide which calls are due, until the session is idle or over, or serving ends.
func (it *item) attend() error {
	runner := it.client.Beta.Sessions.Events.NewToolRunner(it.serving, it.id, anthropic.SessionToolRunnerOptions{
		Tools:              it.dispatchers(),
		MaxIdle:            &it.config.MaxIdle,
		MaxConcurrentCalls: -1,
		ToolTimeout:        365 * 24 * time.Hour, // each tool has its own
		Logger:             slog.New(slog.DiscardHandler),
		// The retries are there for Retry-After, which the runner's own do not read.
		RequestOptions: []option.RequestOption{option.WithMiddleware(it.feed.intercept), it.auth, option.WithMaxRetries(2)},
	})
	for runner.Next() { // the dispatcher has dealt with each call
	}
	_ = runner.Close() // never fails
	why := runner.Err()
	if why == nil {
		return context.Cause(it.serving)
	}
	if !errors.Is(why, anthropic.ErrIdleTimeout) {
		it.stopServing(why)
	}
	return why
}

// leave saves what the item has done, and tells the worker that we are done with the session.
func (it *item) leave(ended bool) {
	it.mu.Lock()
	space := it.space
	it.space = nil
	it.mu.Unlock()
	if errors.Is(context.Cause(it.life), errSuperseded) {
		return
	}
	session, err := it.worker.Session(it.id)
	if err != nil {
		return
	}
	if space == nil && it.resumed && it.life.Err() == nil && isClosed(it.feed.attached) {
		// The earlier process may have died before it got to this.
		if space, err = it.openWorkspace(it.life); err != nil {
			it.log.Warn("cannot open the session to save its work", "error", err)
		}
	}
	if space != nil {
		space.close(it.grace)
	}
	it.park(session) // an earlier item may have left that to this one
	if ended {
		session.End()
	}
}

func (it *item) park(session *worker.Session) {
	ctx, cancel := context.WithTimeout(it.grace, parkTimeout)
	defer cancel()
	if err := session.Park(ctx); err != nil {
		it.log.Error("cannot hand over the session's files; they stay on this worker", "error", err)
	}
}

// setBusy holds one of the worker's room while a turn is under way, and gets the sandbox ready for it.
func (it *item) setBusy(busy bool) {
	it.mu.Lock()
	defer it.mu.Unlock()
	it.busy = busy
	it.holdLocked()
	if busy {
		it.working.Go(it.warm)
	}
}

func (it *item) holdLocked() {
	defer it.unhold()
	switch {
	case !it.busy:
		it.unhold = func() {}
	case it.space == nil:
		it.unhold = it.worker.Hold()
	default:
		it.unhold = it.space.session.Hold()
	}
}

func (it *item) warm() {
	if space, err := it.workspace(it.serving); err == nil { // the first call reports a failure
		space.session.Prepare()
		space.provide(it.serving, true)
	}
}

// refresh fetches what others have changed in the memory stores, while the model reads a result.
func (it *item) refresh() {
	it.mu.Lock()
	defer it.mu.Unlock()
	if space := it.space; space != nil && len(space.stores) > 0 {
		it.working.Go(func() { space.provide(it.serving, true) })
	}
}

// workspace opens the session if need be, once the item is ours.
func (it *item) workspace(ctx context.Context) (*workspace, error) {
	select {
	case <-it.ours:
	case <-ctx.Done():
	}
	it.opening.Lock()
	defer it.opening.Unlock()
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	it.mu.Lock()
	space := it.space
	it.mu.Unlock()
	if session, _ := it.worker.Session(it.id); space != nil && space.session == session {
		return space, nil // else it is new, or an operator has removed it
	}
	space, err := it.openWorkspace(ctx)
	if err != nil {
		return nil, err
	}
	it.mu.Lock()
	defer it.mu.Unlock()
	it.space = space
	it.holdLocked()
	return space, nil
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
