package link_test

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/envworker/envworker/link"
)

func archiveOf(t *testing.T, content []byte) []byte {
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	err := w.WriteHeader(&tar.Header{Name: "file", Size: int64(len(content)), Mode: 0o644})
	_, _ = w.Write(content) // Close reports it
	if err = errors.Join(err, w.Close()); err != nil {
		t.Fatal(err)
	}
	return out.Bytes()
}

func TestCopyBothWays(t *testing.T) {
	t.Parallel()
	f := newFixture(t, link.ServerConfig{})
	for _, size := range []int{0, 128<<10 - 512, 1 << 20, 5<<20 + 1} {
		content := make([]byte, size)
		_, _ = rand.NewChaCha8([32]byte{}).Read(content)
		// GNU tar pads its archives, so an upload can be over before its stream is.
		padded := append(archiveOf(t, content), make([]byte, size)...)
		if err := f.session.Unpack(t.Context(), bytes.NewReader(padded), "/d"); err != nil {
			t.Fatal(err)
		}
		var back bytes.Buffer
		if err := f.session.Pack(t.Context(), &back, "/d", "file"); err != nil {
			t.Fatal(err)
		}
		entries := tar.NewReader(&back)
		_, err := entries.Next()
		if got, _ := io.ReadAll(entries); err != nil || !bytes.Equal(got, content) {
			t.Errorf("%d bytes came back as %d: %v", size, len(got), err)
		}
	}
	wantError(t, f.session.Pack(t.Context(), io.Discard, "/d", "missing"), link.NotFound, "missing")
	wantError(t, f.session.Unpack(t.Context(), strings.NewReader(strings.Repeat("junk", 1<<20)), "/d"), link.Invalid, "tar")
	wantError(t, f.session.Unpack(t.Context(), bytes.NewReader(archiveOf(t, make([]byte, 9000))[:5000]), "/d"), link.Invalid, "cut short")
}

func TestAStalledCopyHoldsLittleAndStarvesNoCall(t *testing.T) {
	t.Parallel()
	f := newFixture(t, link.ServerConfig{})
	if err := f.session.Unpack(t.Context(), bytes.NewReader(archiveOf(t, make([]byte, 16<<20))), "/d"); err != nil {
		t.Fatal(err)
	}
	stall := func(ctx context.Context) (*io.PipeReader, <-chan error) {
		reader, writer := io.Pipe()
		done := make(chan error, 1)
		go func() { done <- f.session.Pack(ctx, writer, "/d", ".") }()
		if _, err := reader.Read(make([]byte, 1)); err != nil {
			t.Fatal(err)
		}
		return reader, done
	}
	before := f.relay.Bytes.Load()
	reader, done := stall(t.Context())
	for id := range strings.SplitSeq("abcdefghijklmnopqrst", "") {
		wantText(t, <-f.start(id, "echo", "1"), "1")
	}
	if sent := f.relay.Bytes.Load() - before; sent > 2<<20 {
		t.Errorf("%d bytes were sent to a reader that took one", sent)
	}
	reader.Close()
	if err := <-done; !errors.Is(err, io.ErrClosedPipe) {
		t.Errorf("got %v", err)
	}

	reader, done = stall(t.Context())
	defer reader.Close()
	f.relay.Cut()
	go func() { _, _ = io.Copy(io.Discard, reader) }()
	wantError(t, <-done, link.Unavailable, "the copy was cut short")
}
