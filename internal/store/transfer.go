package store

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/klauspost/compress/zstd"
	"github.com/minio/minio-go/v7"
)

const (
	extension = ".tar.zst"
	// S3 takes 10,000 parts, so an archive can have 78 GiB.
	partBytes   = 8 << 20
	partsAtOnce = 3
	windowBytes = 4 << 20

	transferTimeout = time.Hour
	// stallTimeout ends a download that has stopped moving. A call is waiting for it.
	stallTimeout = time.Minute
)

var (
	errTooSlow = errors.New("it took more than an hour")
	errStalled = errors.New("the bucket sent nothing for a minute")
)

// transfer runs do when there is room for it, and prefers the reason why its context ended to what came of that.
func (s *Store) transfer(ctx context.Context, do func(context.Context) error) error {
	ctx, cancel := context.WithTimeoutCause(ctx, transferTimeout, errTooSlow)
	defer cancel()
	select {
	case s.transfers <- struct{}{}:
		defer func() { <-s.transfers }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if err := do(ctx); err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	return nil
}

// upload streams what pack writes, compressed. It touches no local disk.
func (s *Store) upload(ctx context.Context, key string, pack Pack) error {
	err := s.transfer(ctx, func(ctx context.Context) error {
		ctx, stop := context.WithCancelCause(ctx)
		defer stop(nil)
		r, w := io.Pipe()
		packed := make(chan error, 1)
		go func() {
			err := compress(ctx, w, pack)
			if err != nil {
				stop(err)
				// The client would take some errors, such as an unexpected EOF, for the end of the data.
				w.CloseWithError(context.Canceled)
			}
			w.Close()
			packed <- err
		}()
		err := s.put(ctx, key, r)
		stop(err)
		r.Close()
		if packErr := <-packed; err != nil || packErr != nil {
			return context.Cause(ctx) // whichever failed first
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("upload %s: %w", key, err)
	}
	return nil
}

func compress(ctx context.Context, w io.Writer, pack Pack) error {
	z, err := zstd.NewWriter(w, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithWindowSize(windowBytes), zstd.WithZeroFrames(true))
	if err != nil {
		return err
	}
	return cmp.Or(pack(ctx, z), z.Close())
}

// put sends a small archive in one request, and a large one in parts.
func (s *Store) put(ctx context.Context, key string, r io.Reader) error {
	options := minio.PutObjectOptions{
		ContentType: "application/zstd", PartSize: partBytes, NumThreads: partsAtOnce, ConcurrentStreamParts: true,
	}
	start, err := io.ReadAll(io.LimitReader(r, partBytes))
	if err != nil {
		return err
	}
	if len(start) < partBytes {
		_, err = s.client.PutObject(ctx, s.bucket, key, bytes.NewReader(start), int64(len(start)), options)
		return err
	}
	if _, err = s.client.PutObject(ctx, s.bucket, key, io.MultiReader(bytes.NewReader(start), r), -1, options); err != nil {
		// The client's own attempt uses ctx, which may have ended.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), requestTimeout)
		defer cancel()
		_ = s.client.RemoveIncompleteUpload(ctx, s.bucket, key)
	}
	return err
}

// Load gives unpack the tar stream of an archive. If it succeeds, the stream matched its checksum.
func (s *Store) Load(ctx context.Context, session string, archive Archive, unpack func(context.Context, io.Reader) error) error {
	key := s.key(session, archive.Name)
	err := s.transfer(ctx, func(ctx context.Context) error {
		ctx, stop := context.WithCancelCause(ctx)
		defer stop(nil)
		body, _, _, err := minio.Core{Client: s.client}.GetObject(ctx, s.bucket, key, minio.GetObjectOptions{})
		if isMissing(err) {
			return ErrGone
		} else if err != nil {
			return err
		}
		defer body.Close()
		z, err := zstd.NewReader(watched{body, stop}, zstd.WithDecoderMaxWindow(4*windowBytes))
		if err != nil {
			return err
		}
		defer z.Close()
		if err = unpack(ctx, z); err == nil {
			_, err = io.Copy(io.Discard, z) // the checksum comes after the end of the tar stream
		}
		if err != nil {
			return cmp.Or(context.Cause(ctx), err)
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("download %s: %w", key, err)
	}
	return nil
}

// watched calls stop if a read stalls.
type watched struct {
	r    io.Reader
	stop context.CancelCauseFunc
}

func (w watched) Read(p []byte) (int, error) {
	defer time.AfterFunc(stallTimeout, func() { w.stop(errStalled) }).Stop()
	return w.r.Read(p)
}
