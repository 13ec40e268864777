package worker

import (
	"context"
	"errors"
	"time"

	"github.com/envworker/envworker/internal/guestwire"
)

// whatIsKept follows the reason for which a sandbox's processes have gone.
const whatIsKept = " Files are kept, but running processes, the shell's variables and its directory are gone."

// residence is where a session stands with its sandbox. The worker's mu guards it.
type residence struct {
	box      *box        // nil unless it is running or frozen
	unwatch  func() bool // keeps the end of the box's guest from counting as a loss
	awake    bool        // it has one of the MaxSessions places
	ready    bool        // this process has seen the box connected and set up
	paused   bool        // it was frozen because the host's disk is low
	changing *change     // nil unless the box is being started, frozen, thawed or stopped
	users    int         // who need it awake
	holds    int
	counted  bool      // in the worker's busy
	used     time.Time // when a user or a hold last came or went
	activity
}

// change gives its owner the sole right to start, freeze, thaw or stop a session's sandbox.
type change struct {
	done chan struct{}
	err  error // why it did not wake
}

func (s *Session) beginLocked() { s.changing = &change{done: make(chan struct{})} }

// begin waits for the right to change the sandbox.
func (s *Session) begin() {
	s.w.mu.Lock()
	defer s.w.mu.Unlock()
	for s.changing != nil {
		done := s.changing.done
		s.w.mu.Unlock()
		<-done
		s.w.mu.Lock()
	}
	s.beginLocked()
}

func (s *Session) finish(err error) {
	s.w.mu.Lock()
	defer s.w.mu.Unlock()
	s.changing.err = err
	close(s.changing.done)
	s.changing = nil
	nudge(s.w.freed)
}

func (s *Session) currentBox() *box {
	s.w.mu.Lock()
	defer s.w.mu.Unlock()
	return s.box
}

// use calls do with the session's sandbox, which is woken first and stays awake meanwhile.
func (s *Session) use(ctx context.Context, do func(*box) error) error {
	s.count(&s.users, 1)
	defer s.count(&s.users, -1)
	for {
		s.w.mu.Lock()
		if b := s.box; s.changing == nil && s.awake && s.ready && b.guest.Err() == nil {
			s.w.mu.Unlock()
			return do(b)
		}
		if s.changing == nil && s.life.Err() == nil {
			s.beginLocked()
			go func() { s.finish(s.wake()) }() // others may wait for it, so it does not end with ctx
		}
		c := s.changing
		s.w.mu.Unlock()
		if err := context.Cause(s.life); err != nil {
			return err
		}
		if err := s.awaitChange(ctx, c); err != nil {
			return err
		}
	}
}

// awaitChange returns how a change ended, or why it is held up: a set-up command can be paused like any other.
func (s *Session) awaitChange(ctx context.Context, c *change) error {
	for {
		s.w.mu.Lock()
		paused, low, changed := s.paused, s.w.diskLow, s.w.changed
		s.w.mu.Unlock()
		if paused && low != nil {
			return low
		}
		select {
		case <-c.done:
			return c.err
		case <-changed:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// Guest calls do with the guest of the session's sandbox, which is woken first and stays awake meanwhile.
func (s *Session) Guest(ctx context.Context, do func(*guestwire.Client) error) error {
	return s.use(ctx, func(b *box) error { return do(b.guest) })
}

// Prepare wakes the sandbox ahead of need, and returns at once.
func (s *Session) Prepare() {
	go s.use(s.life, func(*box) error { return nil }) //nolint:errcheck // the next call tries again, and reports
}

// moveIn makes b the session's sandbox.
func (s *Session) moveIn(b *box, awake bool) {
	b.network.claim(s)
	s.w.mu.Lock()
	defer s.w.mu.Unlock()
	s.box, s.w.boxes[b], s.activity = b, s, activity{active: time.Now()}
	s.setAwakeLocked(awake)
	s.unwatch = context.AfterFunc(b.guest.Context(), func() { s.stop(b, lossOf(b)) })
}

// lossOf says why a sandbox's guest has gone.
func lossOf(b *box) string {
	if b.OOMKills() > b.oomKills.Load() {
		return "The sandbox ran out of memory and had to be restarted."
	}
	if err := b.guest.Err(); err != guestwire.ErrGone { //nolint:errorlint // bare, it has nothing to add
		return "A new sandbox is needed: " + err.Error() + "."
	}
	return "The sandbox ended unexpectedly and had to be restarted."
}

// freeze needs the right to change the sandbox.
func (s *Session) freeze(why string) {
	if err := s.currentBox().Freeze(); err != nil {
		s.log.Error("cannot freeze the sandbox", "error", err)
		s.moveOut("The sandbox could not be frozen, and was stopped.")
		return
	}
	s.w.mu.Lock()
	s.setAwakeLocked(false)
	s.w.mu.Unlock()
	s.announce("frozen", why)
}

// stop ends the sandbox, whoever uses it. If only is not nil, it ends no other.
func (s *Session) stop(only *box, why string) {
	s.begin()
	defer s.finish(nil)
	if b := s.currentBox(); b != nil && (only == nil || only == b) && !errors.Is(context.Cause(s.life), ErrDraining) {
		s.moveOut(why)
	}
}

// moveOut needs the right to change the sandbox.
func (s *Session) moveOut(why string) {
	b := s.currentBox()
	s.unwatch()
	s.noteLoss(why)
	if err := s.w.destroy(b); err != nil {
		s.log.Error("cannot remove all of the sandbox; the next start tries again", "error", err)
	}
	s.w.mu.Lock()
	s.box, s.ready, s.paused = nil, false, false
	s.setAwakeLocked(false)
	s.w.mu.Unlock()
	s.flush()
}

func (s *Session) noteLoss(why string) {
	if s.deleted() {
		return
	}
	s.update(func(r *record) {
		r.Sandbox = ""
		r.note(why + whatIsKept)
	})
	s.announce("stopped", why)
}

// detach leaves the sandbox for the next worker.
func (s *Session) detach() {
	s.begin()
	defer s.finish(nil)
	if b := s.currentBox(); b != nil {
		s.unwatch()
		b.guest.Close()
	}
	s.flush()
}
