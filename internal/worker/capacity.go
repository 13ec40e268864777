package worker

import (
	"context"
	"fmt"
	"sync"
	"time"
)

const (
	// maxPlaceWait bounds how long a call waits for another session to go idle.
	maxPlaceWait = 10 * time.Minute
	// placeLook is how often the first in line looks whether background work has ended.
	placeLook = 200 * time.Millisecond
)

// Status says whether a worker can take more work.
type Status struct {
	// Capacity is how many sessions can be awake at once.
	Capacity, Awake int
	// Room is how many more sessions could work now. Idle ones leave room, since they can be frozen.
	Room int
	// Reason says why Room is 0.
	Reason   string
	Draining bool
}

// Status returns the worker's room as it is now.
func (w *Worker) Status() Status {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.statusLocked()
}

func (w *Worker) statusLocked() Status {
	status := Status{Capacity: w.settings.Load().MaxSessions, Awake: w.awake, Draining: w.draining}
	switch {
	case w.draining:
		status.Reason = ErrDraining.Error()
	case w.diskLow != nil:
		status.Reason = w.diskLow.Error()
	case w.busy >= status.Capacity:
		status.Reason = "as many sessions are at work as max_sessions allows"
	default:
		status.Room = status.Capacity - w.busy
	}
	return status
}

// Changed returns a channel that is closed when the sessions, the custom tools or Status may have changed. Room moves
// with every call, so unless it meets or leaves zero that is told a little later.
func (w *Worker) Changed() <-chan struct{} {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.changed
}

func (w *Worker) changeLocked() {
	close(w.changed)
	w.changed, w.told = make(chan struct{}), w.statusLocked()
}

func (w *Worker) addBusyLocked(n int) {
	if w.busy += n; (w.statusLocked().Room == 0) != (w.told.Room == 0) {
		w.changeLocked()
	}
}

// Hold takes one of Room for a session that is not open yet, until release is first called.
func (w *Worker) Hold() (release func()) {
	add := func(n int) {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.addBusyLocked(n)
	}
	add(1)
	return sync.OnceFunc(func() { add(-1) })
}

// Hold counts the session as at work, until release is first called. It may still be frozen meanwhile, but not deleted.
func (s *Session) Hold() (release func()) {
	s.count(&s.holds, 1)
	return sync.OnceFunc(func() { s.count(&s.holds, -1) })
}

// count changes the session's users or holds.
func (s *Session) count(counter *int, n int) {
	s.w.mu.Lock()
	defer s.w.mu.Unlock()
	*counter += n
	s.used = time.Now()
	if counter == &s.users {
		s.disturbLocked(s.used)
		nudge(s.w.freed)
	}
	s.recountLocked()
}

func (s *Session) recountLocked() {
	switch busy := s.users+s.holds > 0 || s.awake && s.working; {
	case busy && !s.counted:
		s.counted = true
		s.w.addBusyLocked(1)
	case !busy && s.counted:
		s.counted = false
		s.w.addBusyLocked(-1)
	}
}

func (s *Session) setAwakeLocked(awake bool) {
	if s.awake == awake {
		return
	}
	if s.awake = awake; awake {
		s.w.awake++
	} else {
		s.w.awake--
	}
	s.recountLocked()
	s.w.changeLocked()
}

// takePlace makes the session one of those that are awake, first come first served. It freezes an idle one if it must.
func (s *Session) takePlace() error {
	w := s.w
	ctx, cancel := context.WithTimeoutCause(s.life, maxPlaceWait,
		fmt.Errorf("%w: other sessions have kept it busy for %v; try again later", ErrNoCapacity, maxPlaceWait))
	defer cancel()
	w.mu.Lock()
	awake, paused := s.awake, w.diskLow
	if s.paused = s.paused && paused != nil; !s.paused {
		paused = nil
	}
	w.mu.Unlock()
	if awake || paused != nil {
		return paused
	}
	select {
	case w.turnstile <- struct{}{}:
		defer func() { <-w.turnstile }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	for {
		w.mu.Lock()
		if w.awake < w.settings.Load().MaxSessions {
			s.setAwakeLocked(true)
			w.mu.Unlock()
			return nil
		}
		idle, draining := w.longestIdleLocked(), w.draining
		if idle != nil {
			idle.beginLocked()
		}
		w.mu.Unlock()
		switch {
		case idle != nil:
			idle.freeze("to make room")
			idle.finish(nil)
		case draining:
			return ErrDraining
		default:
			select {
			case <-w.freed:
			case <-time.After(placeLook):
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		}
	}
}

// longestIdleLocked returns nil if every session that is awake is at work, or may be.
func (w *Worker) longestIdleLocked() (longest *Session) {
	now := time.Now()
	for _, s := range w.boxes {
		if s != nil && s.unusedLocked() && s.awake && (longest == nil || s.used.Before(longest.used)) && s.idleLocked(now) {
			longest = s
		}
	}
	return longest
}

// unusedLocked reports whether the session has a sandbox that may be frozen or stopped.
func (s *Session) unusedLocked() bool { return s.box != nil && s.users == 0 && s.changing == nil }

// Drain refuses the calls that have not started, and returns once the others have their results. Those that still run
// when ctx ends are cancelled.
func (w *Worker) Drain(ctx context.Context) {
	w.mu.Lock()
	w.draining = true
	w.changeLocked()
	w.mu.Unlock()
	for _, s := range w.allSessions() {
		s.cancelAll(ErrDraining, func(r *run) bool { return !r.started })
	}
	w.log.Info("draining") // only now, so that no call starts after this line
	for cancelled := false; ; time.Sleep(5 * time.Millisecond) {
		w.mu.Lock()
		calls := w.calls
		w.mu.Unlock()
		if calls == 0 {
			return
		}
		if !cancelled && ctx.Err() != nil {
			cancelled = true
			for _, s := range w.allSessions() {
				s.cancelAll(ErrDraining, func(*run) bool { return true })
			}
		}
	}
}
