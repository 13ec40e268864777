package worker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/envworker/envworker/internal/guestwire"
	"github.com/envworker/envworker/internal/store"
)

const (
	// A save that fails is tried again soon, which keeps the session's next worker waiting. Once it has failed
	// quickSaves times although the bucket answered, it is tried rarely, so that the session can go on elsewhere.
	quickSaves = 10
	quickPause = store.Silence / 10
	slowPause  = 10 * time.Minute
	// handedCalls is how many call IDs the next owner gets. All the calls of a subagent that is still at work can look
	// open to it. At their longest, the IDs fill half of an owner record.
	handedCalls = 4096
)

// saver is the goroutine that saves a parked session.
type saver struct {
	stop   context.CancelFunc
	failed chan error // has room for one
	done   chan struct{}
}

// Park says that the driver is done with the session for now, and waits for its files to be in the workspace store, if
// there is one. After an error the worker goes on trying, through its own restarts, until the session is opened again.
func (s *Session) Park(ctx context.Context) error {
	defer s.flush()
	if s.w.store == nil || !s.replica().Unsaved {
		return nil
	}
	s.update(func(r *record) { r.Replica.Parking = true })
	return s.awaitSave(ctx, s.startSaving())
}

// Visit is Guest for an operator. It refuses a stale copy, and if do writes between turns it saves the files again.
func (s *Session) Visit(ctx context.Context, writes bool, do func(*guestwire.Client) error) error {
	have := s.replica()
	if s.w.store == nil || have.Copy == "" {
		return s.Guest(ctx, do)
	}
	if !have.Unsaved { // files that are only here can always be rescued, and so can any while the bucket is down
		if err := s.w.store.CheckOwner(ctx, s.id, have.Copy); errors.Is(err, store.ErrTaken) {
			return err
		}
	}
	err := s.Guest(ctx, do)
	if !writes {
		return err
	}
	s.claiming.Lock()
	s.stopSaving()
	s.update(func(r *record) {
		r.Replica.Parking = r.Replica.Parking || !r.Replica.Unsaved // or else the turn's end saves them
		r.Replica.Unsaved, r.Replica.Amended = true, true
	})
	saving := s.startSaving()
	s.claiming.Unlock()
	return errors.Join(err, s.awaitSave(ctx, saving))
}

func (s *Session) awaitSave(ctx context.Context, saving *saver) (err error) {
	for saving != nil {
		select {
		case <-saving.done:
			saving = nil
		case err = <-saving.failed:
			if !s.w.Status().Draining { // else there may be no later time
				return fmt.Errorf("%w; the worker will try again", err)
			}
		case <-ctx.Done():
			return errors.Join(context.Cause(ctx), err)
		}
	}
	return nil
}

// startSaving returns nil if there is nothing to save.
func (s *Session) startSaving() *saver {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.saver == nil && s.record.Replica.Parking && s.life.Err() == nil {
		ctx, stop := context.WithCancel(s.life)
		saving := &saver{stop: stop, failed: make(chan error, 1), done: make(chan struct{})}
		s.saver = saving
		go func() {
			defer close(saving.done)
			defer stop()
			s.keepSaving(ctx, saving.failed)
			s.mu.Lock()
			defer s.mu.Unlock()
			s.saver = nil
		}()
	}
	return s.saver
}

func (s *Session) stopSaving() {
	s.mu.Lock()
	saving := s.saver
	s.mu.Unlock()
	if saving != nil {
		saving.stop()
		<-saving.done
	}
}

func (s *Session) keepSaving(ctx context.Context, failed chan<- error) {
	defer s.flush()
	for tries, packs := 1, 0; ; tries++ {
		began := time.Now()
		calls, pack, err := s.contents()
		if have := s.replica(); err == nil && pack == nil {
			err = s.w.store.Save(ctx, s.id, have.Copy, calls, have.Crashed, nil)
		} else if err == nil {
			err = s.w.store.Save(ctx, s.id, have.Copy, calls, have.Crashed, func(ctx context.Context, w io.Writer) error {
				packs++
				return pack(ctx, w)
			})
		}
		switch {
		case err == nil:
			s.log.Info("saved the session's files", "took", time.Since(began))
			s.update(func(r *record) { r.Replica.Unsaved, r.Replica.Parking = false, false })
			s.announce("saved", "")
			return
		case errors.Is(err, store.ErrTaken):
			s.setAside(ctx)
			s.stop(nil, "The sandbox was stopped, because another worker had taken the session over.")
			return
		case errors.Is(err, store.ErrGone):
			s.log.Warn("the session has been deleted from the workspace store, so its files stay on this worker only")
			s.update(func(r *record) { r.Replica.Parking = false })
			return
		case ctx.Err() != nil:
			return
		case tries&(tries-1) == 0: // ever more rarely
			s.log.Error("cannot save the session's files; they are kept here, and the worker will try again", "tries", tries, "error", err)
		}
		select {
		case failed <- err:
		default:
		}
		pause := quickPause
		if packs >= quickSaves {
			pause = slowPause
		}
		if !sleep(ctx, pause) {
			return
		}
	}
}

// contents gives what the next owner needs: the calls whose results may not have been delivered, and the files. pack
// is nil if nothing has been done to those here.
func (s *Session) contents() (calls []string, pack store.Pack, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.openJournalLocked(); err != nil {
		return nil, nil, err
	}
	if r := &s.record; r.Image != "" && r.Replica.Pending.Name == "" && (s.journal.Len() > r.Replica.Inherited || r.Replica.Amended) {
		pack = func(ctx context.Context, w io.Writer) error {
			return s.use(ctx, func(b *box) error { return b.guest.Snapshot(ctx, w) })
		}
	}
	return s.journal.Latest(handedCalls), pack, nil
}

// setAside keeps the unsaved files of a copy that another worker has overtaken, where an operator can get them.
func (s *Session) setAside(ctx context.Context) {
	err := s.setAsideOnce(ctx)
	for tries := 1; err != nil && !errors.Is(err, store.ErrGone) && tries < quickSaves && sleep(ctx, quickPause); tries++ {
		err = s.setAsideOnce(ctx)
	}
	s.update(func(r *record) { r.Replica.Unsaved, r.Replica.Parking = err != nil, false })
}

func (s *Session) setAsideOnce(ctx context.Context) error {
	_, pack, err := s.contents()
	if have := s.replica(); err == nil && have.Unsaved && pack != nil {
		var key string
		if key, err = s.w.store.SetAside(ctx, s.id, have.Copy, pack); err == nil {
			s.log.Warn("another worker took the session over before its files were saved; they are set aside in the bucket", "object", key)
			s.announce("set aside", key)
		}
	}
	if err != nil {
		s.log.Error("another worker took the session over before its files were saved, and they cannot be set aside", "error", err)
	}
	return err
}
