// Package worker keeps sessions and their sandboxes, and holds the one call path that every driver feeds.
//
// Locks are taken in this order: a Session's mu, then the Worker's mu.
package worker

import (
	"context"
	"crypto/ed25519"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"reflect"
	"sync"
	"sync/atomic"

	"github.com/envworker/envworker/internal/audit"
	"github.com/envworker/envworker/internal/egress"
	"github.com/envworker/envworker/internal/mask"
	"github.com/envworker/envworker/internal/store"
	"github.com/envworker/envworker/mcpbridge"
	"github.com/envworker/envworker/sandbox"
)

// The classes of error that drivers tell apart.
var (
	ErrUnknownSession = errors.New("there is no such session")
	ErrUnknownCall    = errors.New("there is no such call")
	ErrInvalid        = errors.New("invalid request")
	ErrNoCapacity     = errors.New("the worker has no room")
	ErrBusy           = errors.New("the session is busy")
	// ErrDraining means that a call has not started, and can be sent again after the restart.
	ErrDraining = errors.New("the worker is shutting down")
)

// Worker serves sessions. It is safe for concurrent use.
type Worker struct {
	log       *slog.Logger
	dirs      layout
	runtime   *sandbox.Runtime
	audit     *audit.Log
	bridge    *mcpbridge.Bridge
	authority *egress.Authority
	store     *store.Store // nil if there is none
	key       ed25519.PrivateKey
	bootID    string
	settings  atomic.Pointer[settings]

	life context.Context // ends at Close
	end  context.CancelCauseFunc
	// starting is read-locked from when an image is looked up until its sandbox is in boxes, so nothing is pruned.
	starting  sync.RWMutex
	turnstile chan struct{} // held by the first of those who wait to wake
	freed     chan struct{} // tells that one to look again
	refill    chan struct{} // tells the pool to look again

	mu       sync.Mutex // guards the rest, and each Session's residence
	sessions map[string]*Session
	boxes    map[*box]*Session // every sandbox, with its session unless it is warm or starting
	warm     []*box
	unsynced []*Session // whose first record may not be on disk yet
	awake    int
	busy     int // sessions that are at work, and holds on room
	calls    int // that have no result yet
	diskLow  error
	draining bool
	changed  chan struct{}
	told     Status // at the last change
}

// settings is what Reload replaces.
type settings struct {
	Config
	profiles map[string]*profile
	masker   *mask.Masker
	replaced chan struct{} // closed by the next Reload
}

// New locks the state directory, takes back the sandboxes that an earlier worker left, and proves that it can start one.
// The caller must Close it.
func New(ctx context.Context, config Config, log *slog.Logger) (_ *Worker, err error) {
	w := &Worker{
		log: log, dirs: layout(config.Runtime.StateDir), bootID: sandbox.BootID(),
		turnstile: make(chan struct{}, 1), freed: make(chan struct{}, 1), refill: make(chan struct{}, 1),
		sessions: map[string]*Session{}, boxes: map[*box]*Session{}, changed: make(chan struct{}),
	}
	w.life, w.end = context.WithCancelCause(context.WithoutCancel(ctx))
	w.settings.Store(newSettings(config))
	if w.bridge, err = mcpbridge.New(config.MCPServers, log); err != nil {
		return nil, err
	}
	config.Runtime.Log, config.Runtime.Reserved = log, w.dirs.names()
	if w.runtime, err = sandbox.Open(ctx, config.Runtime); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			w.Close()
		}
	}()
	if err := w.dirs.make(); err != nil {
		return nil, err
	}
	if w.key, err = w.dirs.loadKey(); err != nil {
		return nil, err
	}
	if w.authority, err = egress.OpenAuthority(w.dirs.authority()); err != nil {
		return nil, err
	}
	if w.audit, err = audit.Open(config.Audit); err != nil {
		return nil, err
	}
	if err := w.recover(ctx); err != nil {
		return nil, err
	}
	if err := w.openStore(ctx, config.Store); err != nil {
		return nil, err
	}
	if w.checkDisk(); w.diskLow == nil {
		if err := w.addWarm(ctx, w.settings.Load().profiles[DefaultProfile]); err != nil {
			return nil, fmt.Errorf("start a sandbox: %w", err)
		}
	}
	for _, s := range w.allSessions() {
		if err := s.resumeHeld(); err != nil {
			return nil, err
		}
	}
	return w, nil
}

func newSettings(config Config) *settings {
	s := &settings{Config: config, profiles: map[string]*profile{}, masker: mask.New(config.Secrets), replaced: make(chan struct{})}
	for name, p := range config.Profiles {
		s.profiles[name] = &profile{Profile: p, name: name, preparing: make(chan struct{}, 1)}
	}
	return s
}

// Run looks after sessions, the warm pool and the MCP servers until ctx ends.
func (w *Worker) Run(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	var loops sync.WaitGroup
	defer loops.Wait()
	defer cancel()
	for _, loop := range []func(context.Context){w.keepWarm, w.tend, w.watchDisk, w.expire, w.followTools} {
		loops.Go(func() { loop(ctx) })
	}
	return w.bridge.Run(ctx)
}

// Close lets go of the sessions' sandboxes, which stay for the next worker, and of the state directory. Call it once
// Run has returned.
func (w *Worker) Close() {
	w.end(ErrDraining)
	var closing sync.WaitGroup
	closing.Go(func() { w.dropWarm(func(*box, int) bool { return true }) })
	for _, s := range w.allSessions() {
		s.detach()
	}
	w.syncRecords()
	closing.Wait()
	if w.audit != nil {
		_ = w.audit.Close() // every line was written when it was recorded
	}
	w.runtime.Close()
}

// Reload takes a new config, or else changes nothing. A sandbox keeps its limits and variables until it is stopped, but
// has the new network policy at once.
func (w *Worker) Reload(ctx context.Context, config Config) error {
	old, fresh := w.settings.Load(), newSettings(config)
	if config.Runtime.StateDir != old.Runtime.StateDir || config.Runtime.Address != old.Runtime.Address || config.Audit != old.Audit ||
		!sameStore(config.Store, old.Store) {
		return errors.New("a change to state_dir, containerd, audit or workspace_store needs a restart")
	}
	w.starting.RLock()
	defer w.starting.RUnlock()
	proofs, err := w.prove(ctx, old, fresh)
	if err == nil {
		err = w.runtime.LimitMemory(config.Runtime.MaxMemory)
	}
	if err == nil {
		err = w.bridge.Reload(config.MCPServers)
	}
	if err != nil {
		for _, proof := range proofs {
			err = errors.Join(err, w.discard(proof))
		}
		return errors.Join(err, w.runtime.LimitMemory(old.Runtime.MaxMemory))
	}
	close(w.settings.Swap(fresh).replaced)
	w.mu.Lock()
	w.warm = append(w.warm, proofs...)
	w.changeLocked()
	w.mu.Unlock()
	w.reloadNetworks()
	nudge(w.refill)
	nudge(w.freed)
	return nil
}

// prove starts a sandbox of the default profile, and of each whose sandbox would differ from before. So a mistake never
// replaces a profile that works, and one that did not work does not hold up a change of keys.
func (w *Worker) prove(ctx context.Context, old, fresh *settings) (proofs []*box, _ error) {
	for name, p := range fresh.profiles {
		if was := old.profiles[name]; name != DefaultProfile && was != nil && was.Image == p.Image && reflect.DeepEqual(was.Spec, p.Spec) {
			continue
		}
		proof, err := w.startWarm(ctx, p, fresh.Pull)
		if err != nil {
			return proofs, fmt.Errorf("start a sandbox of the profile %s: %w", name, err)
		}
		proofs = append(proofs, proof)
	}
	return proofs, nil
}

// Key is the worker's identity, which lasts as long as its state directory.
func (w *Worker) Key() ed25519.PrivateKey { return w.key }

// BootID changes when the host restarts, after which the journal may lack calls that ran.
func (w *Worker) BootID() string { return w.bootID }

// Audit is the worker's audit log.
func (w *Worker) Audit() *audit.Log { return w.audit }

// Dir makes a private directory for a driver, which a purge removes.
func (w *Worker) Dir(name string) (string, error) {
	dir := w.dirs.driver(name)
	return dir, os.MkdirAll(dir, 0o700)
}

// nudge wakes the loop that waits on c, which has room for one.
func nudge(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
