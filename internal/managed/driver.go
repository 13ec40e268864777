// Package managed serves Claude Managed Agents. It takes items from an environment's work queue, keeps their leases,
// and translates each session's events to and from the worker's call path.
package managed

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/envworker/envworker/internal/worker"
)

const checkTimeout = 5 * time.Second

// Config says which environment to serve, and how.
type Config struct {
	BaseURL       string // empty for Anthropic's API
	EnvironmentID string
	Key           string // the environment key
	WorkerID      string // empty for one made from the host's name and the state directory's key

	// MaxIdle is how long an item is kept after its turn has ended. Zero keeps it until the service takes it back.
	MaxIdle time.Duration
	// MemorySync is the least time between two looks at a memory store for the changes of others.
	MemorySync time.Duration
	// RecheckAfter is how long an event stream may be silent before the session is read afresh.
	RecheckAfter time.Duration
}

// Check fails if the service refuses the key or does not know the environment. Any other trouble may pass.
func (c Config) Check(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	client := newClient(c)
	defer client.http.CloseIdleConnections()
	if _, err := client.queueDepth(ctx, c.EnvironmentID); isAuthStatus(statusOf(err)) || notFound(err) != "" {
		return c.explain(err)
	}
	return nil
}

// explain adds what to do about the service's refusal of a request for the queue.
func (c Config) explain(err error) error {
	switch {
	case isAuthStatus(statusOf(err)):
		return fmt.Errorf("the environment key was refused for %s; it must be that environment's key, not an API key (%s)", c.EnvironmentID, reason(err))
	case isRefusal(err):
		return fmt.Errorf("cannot poll environment %s; check its ID, the base URL, and that it is self-hosted (%s)", c.EnvironmentID, reason(err))
	}
	return err
}

// Driver connects a worker to one environment.
type Driver struct {
	config  Config
	worker  *worker.Worker
	log     *slog.Logger
	client  *client
	skills  *skillCache
	claims  string // directory with a file for each item that we hold
	reboots string // directory with a file for each session that we were serving when the host went down
	items   sync.WaitGroup
	pollErr atomic.Pointer[error] // of the last poll

	mu      sync.Mutex       // guards serving
	serving map[string]*item // by session ID: the item that may use the session
}

// New checks the config and makes the driver's directories. It sends no request.
func New(config Config, w *worker.Worker, log *slog.Logger) (*Driver, error) {
	if config.EnvironmentID == "" || config.Key == "" || config.MemorySync <= 0 || config.RecheckAfter <= 0 {
		return nil, errors.New("the Managed Agents driver needs an environment, its key, and intervals above zero")
	}
	host, _ := os.Hostname() // the key alone is distinct enough
	config.WorkerID = cmp.Or(config.WorkerID, fmt.Sprintf("%s-%.4x", host, w.Key().Public()))
	d := &Driver{config: config, worker: w, log: log, client: newClient(config), serving: map[string]*item{}}
	d.skills = &skillCache{client: d.client}
	for name, dir := range map[string]*string{"managed-claims": &d.claims, "managed-reboots": &d.reboots, "managed-skills": &d.skills.dir} {
		var err error
		if *dir, err = w.Dir(name); err != nil {
			return nil, err
		}
	}
	return d, nil
}

// Run resumes the items that an earlier process held, and serves the queue until ctx ends. It then takes up to
// shutdownGrace to deliver results and save memory. It fails only if the service refuses the first poll.
func (d *Driver) Run(ctx context.Context) error {
	defer d.client.http.CloseIdleConnections()
	defer d.items.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	if err := d.resume(ctx); err != nil {
		return fmt.Errorf("resume work items: %w", err)
	}
	d.items.Go(func() { d.sweep(ctx) })
	return d.poll(ctx)
}

// SetKey has every request use a new environment key.
func (d *Driver) SetKey(key string) { d.client.key.Store(&key) }

func (d *Driver) resume(ctx context.Context) error {
	claims, err := loadClaims(d.claims, d.log)
	if err != nil {
		return err
	}
	var ours []*claim
	for _, c := range claims {
		if c.Environment != d.config.EnvironmentID {
			d.log.Warn("leaving a work item of another environment alone", "environment", c.Environment, "session", c.Session)
			continue
		}
		if c.Boot != d.worker.BootID() {
			if err := d.markReboot(c.Session); err != nil {
				return err
			}
			c.Boot, c.Unsure = d.worker.BootID(), true // the file may be a heartbeat behind
		}
		ours = append(ours, c)
	}
	for _, c := range ours {
		d.start(ctx, c)
	}
	return nil
}

// takeOver makes it the item that serves its session, and returns once the one before it has let go. The service
// delivers a session again only when the earlier lease is over, which we may not have noticed yet.
func (d *Driver) takeOver(it *item) {
	d.mu.Lock()
	earlier := d.serving[it.id]
	d.serving[it.id] = it
	d.mu.Unlock()
	if earlier != nil && earlier != it {
		earlier.end(errSuperseded)
		<-earlier.done
	}
}

// standIn is takeOver for an item without a lease. It reports false, and does nothing, if another serves the session.
func (d *Driver) standIn(it *item) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.serving[it.id] != nil {
		return false
	}
	d.serving[it.id] = it
	return true
}

func (d *Driver) forget(it *item) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.serving[it.id] == it {
		delete(d.serving, it.id)
	}
}

func (d *Driver) isServing(id string) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.serving[id] != nil
}
