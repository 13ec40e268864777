package worker

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/envworker/envworker/sandbox"
)

const (
	// maxBoxes bounds the sandboxes that exist at once, each of which takes a loop device and a range of user IDs.
	maxBoxes = 4096
	// Frozen sessions are stopped while all sandboxes together hold more than this many tenths of their memory.
	pressureTenths = 9
	pruneEvery     = time.Hour
)

// pace is how often to look, for a time limit to be met to within a quarter.
func pace(limit, most time.Duration) time.Duration {
	return min(max(limit/4, 50*time.Millisecond), most)
}

// tend freezes and stops idle sandboxes, and watches over the guests.
func (w *Worker) tend(ctx context.Context) {
	for {
		times := w.settings.Load().Lifecycle
		interval := pace(min(times.FreezeAfter, times.StopAfter, times.MaxBackground), 2*time.Second)
		if !sleep(ctx, interval) {
			return
		}
		w.mu.Lock()
		boxes := maps.Clone(w.boxes)
		if w.statusLocked() != w.told {
			w.changeLocked()
		}
		w.mu.Unlock()
		for b, s := range boxes {
			if s != nil {
				s.tend(b, times, interval)
			}
		}
		for stopped := true; stopped && ctx.Err() == nil; {
			stopped = w.relieve()
		}
		w.syncRecords()
	}
}

func (s *Session) tend(b *box, times Lifecycle, interval time.Duration) {
	s.w.mu.Lock()
	defer s.w.mu.Unlock()
	if s.awake {
		b.guest.Check(interval)
	}
	if s.box != b || !s.unusedLocked() {
		return
	}
	now := time.Now()
	idle, unusedFor := !s.awake || s.idleLocked(now), now.Sub(s.used)
	var step func()
	switch {
	case idle && s.holds == 0 && unusedFor >= times.StopAfter:
		step = func() { s.moveOut(fmt.Sprintf("The sandbox was stopped after %v without a call.", times.StopAfter)) }
	case !s.awake:
		return
	case idle && now.Sub(s.active) >= times.FreezeAfter:
		step = func() { s.freeze("idle") }
	case s.judged && s.working && unusedFor >= times.MaxBackground:
		step = func() {
			s.Note(fmt.Sprintf("The sandbox's processes were paused after %v without a call. They carry on now.", times.MaxBackground))
			s.freeze("at work for too long without a call")
		}
	default:
		return
	}
	s.beginLocked()
	go func() {
		step()
		s.finish(nil)
		s.flush()
	}()
}

// relieve stops the longest frozen sandbox if memory or sandboxes are running out, and reports whether it did.
func (w *Worker) relieve() bool {
	used, limit := w.runtime.Memory()
	w.mu.Lock()
	var longest *Session
	if used/pressureTenths > limit/10 || len(w.boxes) > maxBoxes {
		for _, s := range w.boxes {
			if s != nil && s.unusedLocked() && !s.awake && (longest == nil || s.used.Before(longest.used)) {
				longest = s
			}
		}
	}
	if longest == nil {
		w.mu.Unlock()
		return false
	}
	longest.beginLocked()
	w.mu.Unlock()
	longest.moveOut("The sandbox was idle, and was stopped to free memory for other sessions.")
	longest.finish(nil)
	return true
}

// expire deletes the sessions whose retention has run out, and then the images that nothing needs.
func (w *Worker) expire(ctx context.Context) {
	var pruned time.Time
	for {
		settings := w.settings.Load()
		times := settings.Lifecycle
		select {
		case <-time.After(pace(min(times.DeleteAfter, times.DeleteEndedAfter), time.Minute)):
		case <-settings.replaced:
			continue
		case <-ctx.Done():
			return
		}
		for _, s := range w.allSessions() {
			if ctx.Err() == nil && s.condemn(times) {
				err := s.expireStored(ctx)
				if err == nil {
					err = s.remove(ctx)
				}
				if err != nil {
					s.log.Error("cannot delete an expired session", "error", err)
				}
			}
		}
		if time.Since(pruned) >= pruneEvery && w.prune(ctx) {
			pruned = time.Now()
		}
	}
}

// condemn marks the session as deleted if it has expired. It also reports one whose removal failed earlier.
func (s *Session) condemn(times Lifecycle) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.w.mu.Lock()
	defer s.w.mu.Unlock()
	unusedFor, ended := time.Since(s.used), s.record.Ended
	expired := unusedFor >= times.DeleteAfter || !ended.IsZero() && min(unusedFor, time.Since(ended)) >= times.DeleteEndedAfter
	if expired && !s.counted && len(s.running) == 0 {
		s.end(ErrUnknownSession)
	}
	return s.deleted()
}

// prune reports false if now is not the time: it cannot know what a sandbox that is starting, or an image that is not
// prepared yet, will need.
func (w *Worker) prune(ctx context.Context) bool {
	if !w.starting.TryLock() {
		return false
	}
	defer w.starting.Unlock()
	var images []*sandbox.Image
	for _, p := range w.settings.Load().profiles {
		images = append(images, p.image.Load())
	}
	if slices.Contains(images, nil) {
		return false
	}
	pinned := map[string]bool{}
	for _, info := range w.Sessions() {
		pinned[info.Image] = true
	}
	var live []*sandbox.Sandbox
	w.mu.Lock()
	for b := range w.boxes {
		live, pinned[b.image] = append(live, b.Sandbox), true
	}
	w.mu.Unlock()
	if err := w.runtime.Prune(ctx, images, slices.Collect(maps.Keys(pinned)), live); err != nil {
		w.log.Warn("cannot remove unused images", "error", err)
	}
	return true
}
