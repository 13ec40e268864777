package worker

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/envworker/envworker/internal/store"
	"github.com/envworker/envworker/tools"
)

const whatMoved = "Files in " + tools.Workspace + ", HOME and " + tools.SpillDir + " came along%s. Running processes, the shell's " +
	"variables and directory, later writes by background jobs, and all other files (such as /tmp and system packages) stayed behind."

// replica is where this worker's copy of a session stands with the workspace store. It is part of the record.
type replica struct {
	Copy string `json:"copy"`
	// Pending is the archive that must be loaded before the sandbox is used.
	Pending store.Archive `json:"pending,omitzero"`
	// Inherited counts the calls at the start of the journal that are from earlier owners.
	Inherited int  `json:"inherited,omitempty"`
	Unsaved   bool `json:"unsaved,omitempty"` // it has been opened since it was last saved
	Parking   bool `json:"parking,omitempty"` // and the driver is done with it
	Amended   bool `json:"amended,omitempty"` // an operator has written to it
	Crashed   bool `json:"crashed,omitempty"` // the host went down while it was open, so the journal may lack calls
}

// openStore connects to the workspace store, if there is one, and takes up what the last worker left half done.
func (w *Worker) openStore(ctx context.Context, config *store.Config) (err error) {
	if config == nil {
		return nil
	}
	if w.store, err = store.New(ctx, *config); err != nil {
		return err
	}
	for _, s := range w.allSessions() {
		if have := s.replica(); have.Unsaved && !have.Parking {
			s.update(func(r *record) { r.Replica.Crashed = r.Replica.Crashed || r.Boot != w.bootID })
		}
		s.startSaving()
	}
	return nil
}

func sameStore(a, b *store.Config) bool {
	return a == b || a != nil && b != nil && *a.Endpoint == *b.Endpoint && a.Bucket == b.Bucket && a.Prefix == b.Prefix && a.Region == b.Region
}

// stores reports whether a driver's sessions use the store. A hub always sends a session to the same worker.
func (w *Worker) stores(driver Driver) bool { return w.store != nil && driver == Managed }

func (s *Session) replica() replica {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.record.Replica
}

// take is Open with the store, which alone knows whether a copy here is the latest. Without its answer nothing opens.
func (w *Worker) take(ctx context.Context, spec SessionSpec) (*Session, Origin, error) {
	var have replica
	local, _ := w.Session(spec.ID)
	if local != nil {
		if local.Info().Driver != spec.Driver {
			return w.open(spec, nil) // which refuses
		}
		defer local.Hold()()
		local.claiming.Lock()
		defer local.claiming.Unlock()
		local.stopSaving()
		defer local.startSaving() // if the claim fails
		have = local.replica()
	}
	claim, err := w.store.Take(ctx, spec.ID, have.Copy, spec.profile())
	if err != nil {
		return nil, 0, fmt.Errorf("the workspace store: %w", err)
	}
	ctx = context.WithoutCancel(ctx) // the claim must end up with a session, or be given back
	if local != nil && !claim.Moved {
		local.update(func(r *record) {
			if r.Replica.Copy != claim.Copy { // the bucket has nothing, so all that is here must go there
				r.Replica.Inherited = 0
			}
			r.Replica.Copy, r.Replica.Unsaved, r.Replica.Parking, r.Replica.Crashed = claim.Copy, true, false, false
		})
		return w.open(spec, nil)
	}
	s, err := w.replace(ctx, local, spec, claim)
	switch {
	case err != nil && claim.Moved:
		return nil, 0, errors.Join(err, w.store.Save(ctx, spec.ID, claim.Copy, claim.Calls, false, nil))
	case err != nil:
		return nil, 0, errors.Join(err, w.store.Expire(ctx, spec.ID, claim.Copy))
	case claim.Abandoned:
		s.announce("taken over", claim.Archive.Name)
		return s, Abandoned, nil
	case claim.Moved:
		s.announce("moved here", claim.Archive.Name)
		return s, Moved, nil
	}
	return s, Created, nil
}

// replace makes the session that a claim describes, in place of the stale one, if there is one.
func (w *Worker) replace(ctx context.Context, stale *Session, spec SessionSpec, claim store.Claim) (*Session, error) {
	if stale != nil {
		stale.setAside(ctx)
		if err := stale.drop(ctx); err != nil {
			return nil, err
		}
	}
	s, origin, err := w.open(spec, &claim)
	if err == nil && origin != Created {
		err = fmt.Errorf("%w: session %s is being opened", ErrBusy, spec.ID)
	}
	return s, err
}

// inheritLocked starts a new session from a claim. The earlier owners' calls enter the journal as started, so one whose
// result was never delivered does not run again.
func (s *Session) inheritLocked(claim *store.Claim) error {
	if claim == nil {
		return nil
	}
	if err := s.openJournalLocked(); err != nil {
		return err
	}
	for _, id := range claim.Calls {
		if err := s.journal.Start(id, ""); err != nil {
			return err
		}
	}
	s.record.Replica = replica{Copy: claim.Copy, Pending: claim.Archive, Inherited: s.journal.Len(), Unsaved: true}
	const vanished = "This session has moved to another worker, because the last one stopped before it could save. "
	switch saved := claim.Archive.Name != ""; {
	case claim.Abandoned && saved:
		s.record.note(vanished + fmt.Sprintf(whatMoved, ", but only as they were at "+claim.Archive.Saved.Format(time.RFC3339)+
			", so check what is missing"))
	case claim.Abandoned:
		s.record.note(vanished + "This is a new sandbox: earlier files, processes and shell state stayed behind.")
	case saved:
		s.record.note("This session has moved to another worker. " + fmt.Sprintf(whatMoved, ""))
	}
	return nil
}

// restore loads the files of a session that has moved here. It follows the set-up command, so that what that does
// outside them is there again. It needs the right to change the sandbox.
func (s *Session) restore() error {
	archive := s.replica().Pending
	if archive.Name == "" {
		return nil
	}
	began, err := time.Now(), errors.New("this worker's config no longer has workspace_store")
	if s.w.store != nil {
		err = s.w.store.Load(s.life, s.id, archive, s.currentBox().guest.Restore)
	}
	switch {
	case errors.Is(err, store.ErrGone):
		s.log.Error("the session's archive is missing, so it starts without its files", "error", err)
		s.Note("The session's saved files have been deleted from the workspace store, so none came along after all.")
	case s.life.Err() != nil:
		return context.Cause(s.life)
	case err != nil:
		s.log.Error("cannot load the session's files", "error", err)
		s.moveOut("The sandbox was stopped, because the session's files could not be loaded. The next call tries again.")
		return fmt.Errorf("the workspace store: %w", err)
	default:
		s.log.Info("loaded the session's files", "took", time.Since(began))
	}
	s.update(func(r *record) { r.Replica.Pending = store.Archive{} })
	return nil
}

// deleteStored removes the session from the bucket, whichever worker has it.
func (s *Session) deleteStored(ctx context.Context) error {
	if !s.w.stores(s.Info().Driver) {
		return nil
	}
	s.stopSaving()
	if err := s.w.store.Delete(ctx, s.id); err != nil {
		s.startSaving()
		return fmt.Errorf("delete session %s from the workspace store: %w", s.id, err)
	}
	return nil
}

// expireStored removes the session from the bucket, unless another worker has taken it since.
func (s *Session) expireStored(ctx context.Context) error {
	if id := s.replica().Copy; s.w.store != nil && id != "" {
		return s.w.store.Expire(ctx, s.id, id)
	}
	return nil
}
