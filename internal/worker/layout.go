package worker

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/envworker/envworker/internal/durable"
	"github.com/envworker/envworker/sandbox"
)

// layout names what the worker keeps in the state directory, beside the sandbox package's own.
type layout string

func (l layout) sessions() string          { return filepath.Join(string(l), "sessions") }
func (l layout) warm() string              { return filepath.Join(string(l), "warm") }
func (l layout) driver(name string) string { return filepath.Join(string(l), "drivers", name) }
func (l layout) key() string               { return filepath.Join(string(l), "key.pem") }
func (l layout) authority() string         { return filepath.Join(string(l), "authority.pem") }

// names lists all of them.
func (layout) names() []string {
	var here layout
	return []string{here.sessions(), here.warm(), here.driver(""), here.key(), here.authority()}
}

// A session's directory holds these.
const (
	recordFile  = "session.json"
	journalFile = "journal.jsonl"
	diskFile    = "disk.img"
)

func (l layout) make() error {
	return errors.Join(os.MkdirAll(l.sessions(), 0o700), os.MkdirAll(l.warm(), 0o700))
}

// loadKey makes the key first if there is none.
func (l layout) loadKey() (ed25519.PrivateKey, error) {
	data, err := os.ReadFile(l.key())
	if errors.Is(err, fs.ErrNotExist) {
		_, key, _ := ed25519.GenerateKey(rand.Reader) // neither of these can fail
		der, _ := x509.MarshalPKCS8PrivateKey(key)
		return key, durable.Write(l.key(), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}))
	} else if err != nil {
		return nil, err
	}
	if block, _ := pem.Decode(data); block != nil {
		parsed, _ := x509.ParsePKCS8PrivateKey(block.Bytes)
		if key, ok := parsed.(ed25519.PrivateKey); ok {
			return key, nil
		}
	}
	return nil, fmt.Errorf("%s is not an Ed25519 key: restore it, or remove it, after which a hub no longer finds this worker's sessions", l.key())
}

// removeWithDisks deletes a directory, once the kernel has let go of the disk files in it.
func removeWithDisks(ctx context.Context, dir string) error {
	disks, _ := fs.Glob(os.DirFS(dir), "*.img") // the pattern is well formed
	for _, name := range disks {
		if err := sandbox.RemoveDisk(ctx, filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	return os.RemoveAll(dir)
}

// Purge removes every session, sandbox, image and key of a state directory that no worker has. It keeps the audit log.
func Purge(ctx context.Context, config sandbox.Config) error {
	l := layout(config.StateDir)
	return sandbox.Purge(ctx, config, func() error {
		errs := []error{removeWithDisks(ctx, l.warm())}
		sessions, _ := os.ReadDir(l.sessions()) // there may be none
		for _, session := range sessions {
			errs = append(errs, removeWithDisks(ctx, filepath.Join(l.sessions(), session.Name())))
		}
		for _, name := range l.names() {
			errs = append(errs, os.RemoveAll(filepath.Join(string(l), name)))
		}
		return errors.Join(errs...)
	})
}
