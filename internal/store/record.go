package store

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/minio/minio-go/v7"
)

const (
	// formatVersion covers the record, and the layout of the archive that it names.
	formatVersion  = 1
	recordName     = "owner.json"
	maxRecordBytes = 1 << 20
	// maxConflicts is how often a change is tried against other writers.
	maxConflicts = 20
)

var (
	// ErrTaken means that another copy has become the session's own.
	ErrTaken = errors.New("another worker has taken the session over")
	// ErrGone means that the bucket no longer has a session's record or archive.
	ErrGone = errors.New("it has been deleted from the bucket")

	errConflict = errors.New("the owner record keeps changing")
)

type phase string

const (
	open     phase = "open"   // the owner may have changes that the archive lacks
	parked   phase = "parked" // the owner is done for now
	deleting phase = "deleting"
)

type record struct {
	Version int `json:"version"`
	// Write differs in each write. So the ETag does too, and a writer can tell its own work after a lost reply.
	Write  string `json:"write"`
	Phase  phase  `json:"phase"`
	Copy   string `json:"copy"`
	Worker string `json:"worker"`
	Contents

	etag string // empty if there is no record
}

// Contents is what passes from one owner to the next.
type Contents struct {
	// Profile is the one that the session first got.
	Profile string  `json:"profile"`
	Archive Archive `json:"archive,omitzero"`
	// Calls are the IDs of the latest calls that earlier owners started.
	Calls []string `json:"calls,omitempty"`
	// Abandoned is set if an owner has vanished since the archive was saved, or saved it after its host crashed. Some
	// of its changes and calls are unknown.
	Abandoned bool `json:"abandoned,omitempty"`
}

// Archive names one saved version of a session's files. The zero value is for none.
type Archive struct {
	Number int       `json:"number"` // counts the session's saves
	Name   string    `json:"name"`
	Saved  time.Time `json:"saved"`
}

// read returns the zero record if there is none.
func (s *Store) read(ctx context.Context, session string) (record, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	key := s.key(session, recordName)
	body, info, _, err := minio.Core{Client: s.client}.GetObject(ctx, s.bucket, key, minio.GetObjectOptions{})
	if isMissing(err) {
		return record{}, nil
	} else if err != nil {
		return record{}, fmt.Errorf("read %s: %w", key, err)
	}
	defer body.Close()
	r := record{etag: info.ETag}
	err = json.NewDecoder(io.LimitReader(body, maxRecordBytes)).Decode(&r)
	switch {
	case r.Version > formatVersion:
		return record{}, fmt.Errorf("%s has format %d, and this worker reads %d: upgrade it", key, r.Version, formatVersion)
	case err != nil:
		return record{}, fmt.Errorf("read %s: %w", key, err)
	case r.Version < 1 || r.etag == "":
		return record{}, fmt.Errorf("%s has no version or no ETag, so it is not an owner record", key)
	}
	return r, nil
}

// write replaces the record that r was read from, or fails with errConflict. It is not cut short by ctx, since a claim
// that nobody knows of would look like that of a vanished worker.
func (s *Store) write(ctx context.Context, session string, r *record) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), requestTimeout)
	defer cancel()
	r.Version, r.Write, r.Worker = formatVersion, rand.Text(), s.worker
	data, err := json.Marshal(r)
	if err != nil {
		return err
	}
	options := minio.PutObjectOptions{ContentType: "application/json"}
	if r.etag == "" {
		options.SetMatchETagExcept("*")
	} else {
		options.SetMatchETag(r.etag)
	}
	key := s.key(session, recordName)
	if _, err = s.client.PutObject(ctx, s.bucket, key, bytes.NewReader(data), int64(len(data)), options); err == nil {
		return nil
	}
	if now, _ := s.read(ctx, session); now.Write == r.Write {
		return nil
	}
	if isConflict(err) {
		return errConflict
	}
	return fmt.Errorf("write %s: %w", key, err)
}

// update applies change to the record as it is now, and again if another writer comes between.
func (s *Store) update(ctx context.Context, session string, change func(*record) error) (record, error) {
	for range maxConflicts {
		r, err := s.read(ctx, session)
		if err == nil {
			err = change(&r)
		}
		if err == nil {
			err = s.write(ctx, session, &r)
		}
		if !errors.Is(err, errConflict) {
			return r, err
		}
	}
	return record{}, errConflict
}

// ownedBy returns nil, ErrGone or ErrTaken.
func (r *record) ownedBy(copyID string) error {
	switch {
	case r.etag == "" || r.Phase == deleting:
		return ErrGone
	case r.Copy != copyID:
		return ErrTaken
	}
	return nil
}
