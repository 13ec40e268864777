package store

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync"
	"time"
)

const (
	// Silence is how long an open record must stay unchanged before its owner counts as vanished. An owner that is
	// saving renews it four times as often, and one whose save has failed must try again well within it. It is longer
	// than a worker can take to learn, from a heartbeat, that its work item has gone to another.
	Silence = 40 * time.Second
	// maxWait is how long Take waits for an owner that is still saving.
	maxWait = 10 * time.Minute
)

var errStillOpen = errors.New("the record is open")

// Claim is the outcome of Take.
type Claim struct {
	// Copy is the ID for the caller's copy from now on.
	Copy string
	// Moved is set if the session was last with another copy. The caller must drop its own, and load the archive.
	Moved bool
	Contents
}

// Take makes the caller the session's owner. have is the ID of its copy, if any, and profile is for a session that the
// bucket does not know. If another owner has the session open, Take waits for it to save or to fall silent.
func (s *Store) Take(ctx context.Context, session, have, profile string) (Claim, error) {
	var moved bool
	var seen string // the ETag of an open record, and since when
	var since time.Time
	take := func(r *record) error {
		moved = false
		switch {
		case r.ownedBy(have) == nil:
			r.Phase = open
			return nil
		case r.etag != "" && r.Phase != parked && r.etag != seen:
			seen, since = r.etag, time.Now()
			return errStillOpen
		case r.etag != "" && r.Phase != parked && time.Since(since) < s.silence:
			return errStillOpen
		case r.etag == "" || r.Phase == deleting:
			r.Contents = Contents{Profile: profile}
		default:
			moved, r.Abandoned = true, r.Abandoned || r.Phase == open
		}
		// The ID is new, or a crash before the caller drops its stale copy would make that one the session's own.
		r.Phase, r.Copy = open, rand.Text()
		return nil
	}
	for start := time.Now(); ; {
		r, err := s.update(ctx, session, take)
		if !errors.Is(err, errStillOpen) {
			return Claim{Copy: r.Copy, Moved: moved, Contents: r.Contents}, err
		}
		if time.Since(start) > maxWait {
			return Claim{}, fmt.Errorf("the worker %s is still saving the session's files; try again", r.Worker)
		}
		select {
		case <-time.After(s.silence / 40):
		case <-ctx.Done():
			return Claim{}, context.Cause(ctx)
		}
	}
}

// CheckOwner returns an ErrTaken that names the worker, if another copy has become the session's own.
func (s *Store) CheckOwner(ctx context.Context, session, copyID string) error {
	r, err := s.read(ctx, session)
	if err == nil && errors.Is(r.ownedBy(copyID), ErrTaken) {
		return fmt.Errorf("%w: its files are now on %q", ErrTaken, r.Worker)
	}
	return err
}

// Pack writes a session's files as a tar stream.
type Pack func(ctx context.Context, w io.Writer) error

// Save uploads a copy's files and the IDs of its latest calls, and lets another worker take the session at once. With
// a nil pack the last archive stands. partial says that the copy may lack calls and writes, so the session counts as
// abandoned. Whatever goes wrong, the record names a whole archive.
func (s *Store) Save(ctx context.Context, session, copyID string, calls []string, partial bool, pack Pack) error {
	var saved Archive
	if pack != nil {
		var err error
		if saved, err = s.uploadNext(ctx, session, copyID, pack); err != nil {
			return err
		}
	}
	_, err := s.update(ctx, session, func(r *record) error {
		err := r.ownedBy(copyID)
		if r.Phase, r.Calls = parked, calls; pack != nil {
			r.Archive, r.Abandoned = saved, false
		}
		r.Abandoned = r.Abandoned || partial
		return err
	})
	// After other errors the upload stays, since the record may name it all the same. The next save removes it.
	if pack != nil && (err == nil || errors.Is(err, ErrGone)) {
		_ = s.removeWhere(ctx, session, func(name string) bool { // or else the next save or Delete does
			number, notArchive := strconv.Atoi(strings.Split(name, "-")[0])
			if name == saved.Name {
				return err != nil
			}
			return err == nil && notArchive == nil && number <= saved.Number // later owners use higher numbers
		})
	}
	return err
}

// uploadNext renews the record meanwhile, which keeps another worker waiting.
func (s *Store) uploadNext(ctx context.Context, session, copyID string, pack Pack) (Archive, error) {
	renew := func(r *record) error {
		err := r.ownedBy(copyID)
		r.Phase = open
		return err
	}
	r, err := s.update(ctx, session, renew)
	if err != nil {
		return Archive{}, err
	}
	var renewing sync.WaitGroup
	defer renewing.Wait()
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	renewing.Go(func() {
		for {
			select {
			case <-time.After(s.silence / 4):
			case <-ctx.Done():
				return
			}
			if _, err := s.update(ctx, session, renew); errors.Is(err, ErrTaken) || errors.Is(err, ErrGone) {
				stop(err)
			}
		}
	})
	next := Archive{Number: r.Archive.Number + 1, Saved: time.Now().UTC().Truncate(time.Second)}
	next.Name = fmt.Sprintf("%d-%s%s", next.Number, rand.Text()[:8], extension)
	return next, s.upload(ctx, s.key(session, next.Name), pack)
}

// SetAside uploads the files of a copy that was taken over before it could be saved, and returns the object's key.
// No worker ever loads it: it is for an operator, and is deleted with the session.
func (s *Store) SetAside(ctx context.Context, session, copyID string, pack Pack) (string, error) {
	name := "unsaved-" + copyID + extension
	if err := s.upload(ctx, s.key(session, name), pack); err != nil {
		return "", err
	}
	if r, err := s.read(ctx, session); err == nil && errors.Is(r.ownedBy(copyID), ErrGone) {
		return "", errors.Join(ErrGone, s.remove(ctx, session, name))
	}
	return s.key(session, name), nil
}

// Delete removes all that the bucket has of a session, whoever owns it.
func (s *Store) Delete(ctx context.Context, session string) error {
	// A record that cannot be read must not keep its session from being deleted.
	_ = s.markDeleting(ctx, session, func(*record) bool { return true })
	return s.removeAll(ctx, session)
}

// Expire is Delete if the copy is still the session's own, and otherwise does nothing.
func (s *Store) Expire(ctx context.Context, session, copyID string) error {
	err := s.markDeleting(ctx, session, func(r *record) bool { return r.Copy == copyID })
	if errors.Is(err, ErrTaken) {
		return nil
	} else if err != nil {
		return err
	}
	return s.removeAll(ctx, session)
}

// markDeleting stands in for a conditional delete, which few servers have. Take waits for such a record to go.
func (s *Store) markDeleting(ctx context.Context, session string, may func(*record) bool) error {
	_, err := s.update(ctx, session, func(r *record) error {
		if r.etag == "" || !may(r) {
			return ErrTaken
		}
		r.Phase = deleting
		return nil
	})
	return err
}
