package worker

import (
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"github.com/envworker/envworker/internal/egress"
)

// bundleFile holds the certificate authorities of a profile. The run directory is memory, so sandboxes get links to it.
type bundleFile struct {
	mu   sync.Mutex
	path string // empty until it is written
}

// shareBundle puts a profile's authorities in a sandbox's shared directory, in place of any that are there.
func (w *Worker) shareBundle(p *profile, sharedDir string) error {
	source, err := w.writeBundle(p)
	if err != nil {
		return err
	}
	path := filepath.Join(sharedDir, filepath.Base(egress.BundlePath))
	draft := path + "." + rand.Text()
	defer os.Remove(draft) // a rename onto a link to the same file leaves it
	if err := os.Link(source, draft); err != nil {
		return err
	}
	return os.Rename(draft, path)
}

func (w *Worker) writeBundle(p *profile) (string, error) {
	p.bundle.mu.Lock()
	defer p.bundle.mu.Unlock()
	if p.bundle.path != "" {
		return p.bundle.path, nil
	}
	bundle, err := p.Gate.Bundle(w.authority)
	if err != nil {
		return "", err
	}
	path := filepath.Join(w.runtime.RunDir(), fmt.Sprintf("ca-%.8x.pem", sha256.Sum256(bundle)))
	draft := path + "." + rand.Text()
	defer os.Remove(draft)
	if err := errors.Join(os.WriteFile(draft, bundle, 0o600), os.Chmod(draft, 0o644)); err != nil {
		return "", err
	}
	if err := os.Link(draft, path); err != nil && !errors.Is(err, fs.ErrExist) {
		return "", err
	}
	p.bundle.path = path
	return path, nil
}

// removeBundleDrafts removes what writeBundle left when a worker was killed.
func (w *Worker) removeBundleDrafts() (err error) {
	drafts, _ := filepath.Glob(filepath.Join(w.runtime.RunDir(), "ca-*.pem.*")) // the pattern is well formed
	for _, draft := range drafts {
		err = errors.Join(err, os.Remove(draft))
	}
	return err
}
