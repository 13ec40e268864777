// Package store keeps sessions' files in an S3-compatible bucket, so that they can follow a session between workers.
//
// A session has a directory in the bucket, with an owner record and the archive that the record names. Each worker may
// hold a copy of the files, and each copy has an ID. Only the copy that the record names can be saved. The record
// changes by conditional writes alone, and an archive is never overwritten, so a write that fails or comes late does
// no harm. No decision depends on two machines' clocks.
package store

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
)

const (
	// requestTimeout bounds a request that carries no archive, with its retries.
	requestTimeout = 15 * time.Second
	// maxTransfers bounds the memory for compression and upload buffers, at about 45 MiB each.
	maxTransfers = 4
)

// Config names a bucket.
type Config struct {
	Endpoint               *url.URL
	Bucket, Prefix, Region string
	TLS                    *tls.Config
	// Keys is asked before each request, so they can be rotated. Nil means the IAM role of the pod, task or instance.
	Keys func() (access, secret string, err error)
}

// Store is safe for concurrent use, but a worker's operations on one session must take turns.
type Store struct {
	client         *minio.Client
	bucket, prefix string
	worker         string // for people who read a record
	transfers      chan struct{}
	silence        time.Duration // see Take
}

// New connects, and proves that the bucket can be written and that it enforces conditional writes.
func New(ctx context.Context, config Config) (*Store, error) {
	secure := config.Endpoint.Scheme == "https"
	transport, err := minio.DefaultTransport(secure)
	if err != nil {
		return nil, err
	}
	transport.TLSClientConfig = config.TLS
	creds := credentials.New(keyProvider(config.Keys))
	if config.Keys == nil {
		creds = credentials.NewIAM("")
	}
	client, err := minio.New(config.Endpoint.Host, &minio.Options{
		Creds: creds, Secure: secure, Transport: transport, Region: config.Region, MaxRetries: 4,
	})
	if err != nil {
		return nil, fmt.Errorf("workspace_store: %w", err)
	}
	s := &Store{
		client: client, bucket: config.Bucket, prefix: config.Prefix,
		transfers: make(chan struct{}, maxTransfers), silence: Silence,
	}
	s.worker, _ = os.Hostname() // it is only a label
	if err := s.probe(ctx); err != nil {
		return nil, fmt.Errorf("workspace_store: bucket %s at %s: %w", config.Bucket, config.Endpoint, err)
	}
	return s, nil
}

// probe does to a scratch record what is done to real ones. Some servers accept conditions and ignore them.
func (s *Store) probe(ctx context.Context) (err error) {
	session := ".probe-" + rand.Text() // no session's ID has a dot
	if err := s.write(ctx, session, &record{}); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.removeAll(context.WithoutCancel(ctx), session)) }()
	first, err := s.read(ctx, session)
	if err != nil {
		return err
	}
	if err := s.write(ctx, session, &first); err != nil {
		return err
	}
	for _, late := range []*record{{}, &first} {
		if err := s.write(ctx, session, late); err == nil {
			return errors.New("the server ignores conditional writes (If-Match and If-None-Match), so a stale copy " +
				"could replace a newer one; upgrade it, or use another")
		} else if !errors.Is(err, errConflict) {
			return err
		}
	}
	return nil
}

func (s *Store) key(session, name string) string { return path.Join(s.prefix, session) + "/" + name }

func (s *Store) remove(ctx context.Context, session, name string) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return s.client.RemoveObject(ctx, s.bucket, s.key(session, name), minio.RemoveObjectOptions{})
}

// removeWhere removes the objects of a session whose names are chosen.
func (s *Store) removeWhere(ctx context.Context, session string, chosen func(name string) bool) error {
	listing, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	for object := range s.client.ListObjectsIter(listing, s.bucket, minio.ListObjectsOptions{Prefix: s.key(session, ""), Recursive: true}) {
		if object.Err != nil {
			return object.Err
		}
		if name := path.Base(object.Key); chosen(name) {
			if err := s.remove(ctx, session, name); err != nil {
				return err
			}
		}
	}
	return listing.Err() // the listing ends silently with its context
}

// removeAll removes the record last, so that a removal that fails can be done again.
func (s *Store) removeAll(ctx context.Context, session string) error {
	if err := s.removeWhere(ctx, session, func(name string) bool { return name != recordName }); err != nil {
		return err
	}
	return s.remove(ctx, session, recordName)
}

func isMissing(err error) bool { return minio.ToErrorResponse(err).Code == minio.NoSuchKey }

// isConflict covers S3's three answers: the object differs, it has gone, or another write to it is under way.
func isConflict(err error) bool {
	reply := minio.ToErrorResponse(err)
	return reply.StatusCode == http.StatusPreconditionFailed || isMissing(err) || reply.Code == "ConditionalRequestConflict"
}

type keyProvider func() (access, secret string, err error)

func (p keyProvider) IsExpired() bool { return true }

func (p keyProvider) Retrieve() (credentials.Value, error) {
	access, secret, err := p()
	return credentials.Value{AccessKeyID: access, SecretAccessKey: secret, SignerType: credentials.SignatureV4}, err
}

func (p keyProvider) RetrieveWithCredContext(*credentials.CredContext) (credentials.Value, error) {
	return p.Retrieve()
}
