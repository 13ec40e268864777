package worker

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/envworker/envworker/internal/audit"
	"github.com/envworker/envworker/internal/journal"
	"github.com/envworker/envworker/internal/store"
	"github.com/envworker/envworker/internal/toolset"
	"github.com/envworker/envworker/tools"
)

const (
	maxKeptSessions  = 100_000
	maxMetadataKeys  = 64
	maxMetadataBytes = 64 << 10
)

// Driver names the control plane that a session belongs to.
type Driver string

// The drivers.
const (
	Link    Driver = "link"
	Managed Driver = "managed"
)

// Origin says where Open found a session.
type Origin int

// The origins.
const (
	Kept      Origin = iota // it was here already
	Created                 // it is new
	Moved                   // its files come from the workspace store
	Abandoned               // as Moved, but its last worker vanished in mid-turn
)

// State says what a session has beside its files.
type State string

// The states.
const (
	Fresh   State = "new" // it has not needed a sandbox yet
	Running State = "running"
	Frozen  State = "frozen"
	Stopped State = "stopped"
)

// SessionSpec is what a session is made from. Only ReadOnly counts for one that exists.
type SessionSpec struct {
	ID       string
	Driver   Driver
	Metadata map[string]string
	// Tools is the agent's tool list, on a link.
	Tools json.RawMessage
	// ReadOnly lists paths in the sandbox that the driver fills through ReadOnlyDir.
	ReadOnly []string
}

// SessionInfo describes a session.
type SessionInfo struct {
	ID                string
	Driver            Driver
	State             State
	Profile, Image    string
	Created, LastCall time.Time
	Calls             int
	Ended             bool
	Metadata          map[string]string
}

// Session is one agent's files, sandbox and calls. It is safe for concurrent use.
type Session struct {
	w           *Worker
	id, dir     string
	profileName string
	log         *slog.Logger
	life        context.Context // ends when it is deleted, with ErrUnknownSession, or when the worker is closed
	end         context.CancelCauseFunc

	claiming sync.Mutex // keeps a save from starting while the store is asked for the session; it comes first
	removing sync.Mutex // guards removed, and comes before the locks below
	removed  bool

	residence // guarded by the worker's mu

	mu        sync.Mutex // guards the rest, and is held while they are written to disk
	record    record
	stale     bool             // the saved record lags
	journal   *journal.Journal // nil until it is needed
	unwritten bool             // the journal has a result that its file lacks
	running   map[string]*run  // by call ID
	saver     *saver           // nil unless it is being saved to the workspace store
	confirmations
}

func (w *Worker) newSession(id string, r record) *Session {
	s := &Session{w: w, id: id, dir: filepath.Join(w.dirs.sessions(), id), profileName: r.Profile,
		log: w.log.With("session", id), record: r, running: map[string]*run{}}
	s.life, s.end = context.WithCancelCause(w.life)
	s.held = map[string]*heldCall{}
	s.used, s.active = r.Used, time.Now()
	return s
}

// Open finds a session or makes it. With a workspace store, it may wait for the session's last worker.
func (w *Worker) Open(ctx context.Context, spec SessionSpec) (*Session, Origin, error) {
	if err := tools.CheckID("session ID", spec.ID); err != nil {
		return nil, 0, fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	if w.stores(spec.Driver) {
		return w.take(ctx, spec)
	}
	return w.open(spec, nil)
}

// open is Open on this host. A new session starts from claim, unless that is nil.
func (w *Worker) open(spec SessionSpec, claim *store.Claim) (*Session, Origin, error) {
	if s, err := w.Session(spec.ID); err == nil {
		return s, Kept, s.reopen(spec)
	}
	profile := spec.profile()
	if claim != nil {
		profile = claim.Profile
	}
	r, err := w.newRecord(spec, profile)
	if err != nil {
		return nil, 0, err
	}
	s := w.newSession(spec.ID, r)
	s.mu.Lock() // so that nobody uses it before it is saved
	if known, err := w.admit(s); known != nil || err != nil {
		s.end(ErrUnknownSession)
		s.mu.Unlock()
		if err != nil {
			return nil, 0, err
		}
		return known, Kept, known.reopen(spec)
	}
	if err = os.MkdirAll(s.dir, 0o700); err == nil {
		err = s.inheritLocked(claim)
	}
	if err == nil {
		err = s.saveLocked()
	}
	s.mu.Unlock()
	if err != nil {
		s.end(ErrUnknownSession)
		w.forget(s)
		return nil, 0, fmt.Errorf("save the session: %w", err)
	}
	s.announce("created", "")
	return s, Created, nil
}

func (spec SessionSpec) profile() string { return cmp.Or(spec.Metadata[ProfileKey], DefaultProfile) }

func (w *Worker) newRecord(spec SessionSpec, profile string) (r record, err error) {
	now := time.Now()
	r = record{Version: recordVersion, Driver: spec.Driver, Profile: profile,
		Metadata: maps.Clone(spec.Metadata), ReadOnly: spec.ReadOnly, Created: now, Used: now}
	size := 0
	for key, value := range spec.Metadata {
		size += len(key) + len(value)
	}
	if len(spec.Metadata) > maxMetadataKeys || size > maxMetadataBytes {
		return r, fmt.Errorf("%w: metadata is limited to %d keys and %d KiB", ErrInvalid, maxMetadataKeys, maxMetadataBytes>>10)
	}
	if profiles := w.settings.Load().profiles; profiles[r.Profile] == nil {
		return r, fmt.Errorf("%w: the metadata %s names the profile %.140q, and this worker has only: %s",
			ErrInvalid, ProfileKey, r.Profile, strings.Join(slices.Sorted(maps.Keys(profiles)), ", "))
	}
	if spec.Driver == Link {
		if r.Tools, err = toolset.New(spec.Tools); err != nil {
			return r, fmt.Errorf("%w: %w", ErrInvalid, err)
		}
	}
	return r, nil
}

// admit adds a new session, unless another with its ID has just come first.
func (w *Worker) admit(s *Session) (known *Session, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case w.sessions[s.id] != nil:
		return w.sessions[s.id], nil
	case w.draining:
		return nil, ErrDraining
	case w.diskLow != nil:
		return nil, fmt.Errorf("%w: %w", ErrNoCapacity, w.diskLow)
	case len(w.sessions) >= maxKeptSessions:
		return nil, fmt.Errorf("%w: it keeps %d sessions; delete some, or shorten lifecycle.delete_after", ErrNoCapacity, maxKeptSessions)
	}
	w.sessions[s.id], w.unsynced = s, append(w.unsynced, s)
	w.changeLocked()
	return nil, nil
}

func (w *Worker) forget(s *Session) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.sessions[s.id] == s {
		delete(w.sessions, s.id)
		w.changeLocked()
	}
}

func (s *Session) reopen(spec SessionSpec) error {
	s.Hold()() // which counts as a use
	s.mu.Lock()
	if s.deleted() {
		s.mu.Unlock()
		return fmt.Errorf("%w: session %s is being deleted", ErrBusy, s.id)
	}
	if s.record.Driver != spec.Driver {
		s.mu.Unlock()
		return fmt.Errorf("%w: session %s belongs to another control plane", ErrInvalid, s.id)
	}
	remount := !slices.Equal(s.record.ReadOnly, spec.ReadOnly)
	if remount || !s.record.Ended.IsZero() {
		s.record.ReadOnly, s.record.Ended = spec.ReadOnly, time.Time{}
		s.keepLocked()
	}
	s.mu.Unlock()
	if remount {
		s.stop(nil, "The sandbox was restarted, because its read-only directories changed.")
	}
	return nil
}

// Session finds a session.
func (w *Worker) Session(id string) (*Session, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if s := w.sessions[id]; s != nil && !s.deleted() {
		return s, nil
	}
	return nil, fmt.Errorf("%w: %.140q", ErrUnknownSession, id)
}

// Sessions describes all sessions, oldest first.
func (w *Worker) Sessions() []SessionInfo {
	var infos []SessionInfo
	for _, s := range w.allSessions() {
		if !s.deleted() {
			infos = append(infos, s.Info())
		}
	}
	slices.SortFunc(infos, func(a, b SessionInfo) int { return a.Created.Compare(b.Created) })
	return infos
}

func (w *Worker) allSessions() []*Session {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Collect(maps.Values(w.sessions))
}

// Info describes the session. Its Metadata must not be changed.
func (s *Session) Info() SessionInfo {
	s.mu.Lock()
	defer s.mu.Unlock()
	r := &s.record
	info := SessionInfo{ID: s.id, Driver: r.Driver, State: Stopped, Profile: r.Profile, Image: r.Image,
		Created: r.Created, Calls: r.Calls, Ended: !r.Ended.IsZero(), Metadata: r.Metadata}
	if r.Calls > 0 {
		info.LastCall = r.Used
	}
	s.w.mu.Lock()
	defer s.w.mu.Unlock()
	switch {
	case s.awake:
		info.State = Running
	case s.box != nil:
		info.State = Frozen
	case r.Image == "":
		info.State = Fresh
	}
	return info
}

// Usage returns the memory that the session's processes hold, and the space that its files take on the host.
func (s *Session) Usage() (memory, disk int64) {
	disk = allocated(s.diskPath())
	if b := s.currentBox(); b != nil {
		inside, _ := b.Disk()
		return b.MemoryUsed(), max(disk, inside)
	}
	return 0, disk
}

// Dir is a directory on the host for the driver's own files, which go with the session.
func (s *Session) Dir() string { return s.dir }

// ReadOnlyDir is the host directory that the sandbox sees at a path in SessionSpec.ReadOnly. Its files must be readable
// by all, and it must never be replaced.
func (s *Session) ReadOnlyDir(path string) string {
	return filepath.Join(s.dir, fmt.Sprintf("read-only-%.8x", sha256.Sum256([]byte(path))))
}

func (s *Session) diskPath() string { return filepath.Join(s.dir, diskFile) }

func (s *Session) deleted() bool { return context.Cause(s.life) == ErrUnknownSession } //nolint:errorlint // set bare, by Delete

// End notes that the control plane has ended the session, so its files are kept for a shorter time.
func (s *Session) End() {
	s.update(func(r *record) { r.Ended = cmp.Or(r.Ended, time.Now()) })
	s.w.bridge.EndSession(s.id)
	s.stop(nil, "The sandbox was stopped, because the session had ended.")
}

// Delete stops the session's calls and its sandbox, and removes its files, from the workspace store too.
func (s *Session) Delete(ctx context.Context) error {
	if err := s.deleteStored(ctx); err != nil {
		return err
	}
	return s.drop(ctx)
}

// drop is Delete on this host.
func (s *Session) drop(ctx context.Context) error {
	s.mu.Lock()
	s.end(ErrUnknownSession)
	s.mu.Unlock()
	return s.remove(ctx)
}

// remove takes a session that is marked as deleted off this host.
func (s *Session) remove(ctx context.Context) error {
	s.removing.Lock()
	defer s.removing.Unlock()
	if s.removed { // its ID, and so its directory, may be a new session's by now
		return nil
	}
	s.w.bridge.EndSession(s.id)
	s.stop(nil, "")
	if err := removeWithDisks(ctx, s.dir); err != nil {
		return fmt.Errorf("delete session %s: %w", s.id, err)
	}
	s.removed = true
	s.w.forget(s)
	s.announce("deleted", "")
	return nil
}

// Event returns an audit event with the session's identity filled in.
func (s *Session) Event(kind audit.Type) audit.Event {
	s.mu.Lock()
	defer s.mu.Unlock()
	event := audit.Event{Type: kind, Session: s.id, Profile: s.profileName, Image: s.record.Image}
	if p, err := s.profile(); event.Image == "" && err == nil {
		event.Image = p.imageID()
	}
	return event
}

// announce records a step in the session's life.
func (s *Session) announce(action, detail string) {
	s.log.Debug("session "+action, "detail", detail)
	event := s.Event(audit.Lifecycle)
	event.Action, event.Detail = action, detail
	if err := s.w.audit.Record(event); err != nil {
		s.log.Error("cannot write the audit log", "error", err)
	}
}

func (s *Session) profile() (*profile, error) {
	if p := s.w.settings.Load().profiles[s.profileName]; p != nil {
		return p, nil
	}
	return nil, fmt.Errorf("this session's profile %q is no longer in the worker's config", s.profileName)
}
