// Package rig runs the built binaries as users do, for the end-to-end tests and the benchmarks. It needs root.
package rig

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"
)

// Patience is how long to wait for what should take moments, on a machine that may be busy.
const Patience = 2 * time.Minute

// T is the part of testing.TB that the rig needs.
type T interface {
	Helper()
	Cleanup(func())
	Logf(format string, args ...any)
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
	Failed() bool
}

// Scope is a T for what outlasts one test, or runs outside any. Its Fatalf panics.
type Scope struct {
	mu       sync.Mutex
	cleanups []func()
	failed   bool
}

// Helper does nothing.
func (*Scope) Helper() {}

// Cleanup adds a function for Close to call.
func (s *Scope) Cleanup(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cleanups = append(s.cleanups, f)
}

// Logf writes to standard error.
func (*Scope) Logf(format string, args ...any) { fmt.Fprintf(os.Stderr, format+"\n", args...) }

// Errorf marks the scope as failed.
func (s *Scope) Errorf(format string, args ...any) {
	s.Logf(format, args...)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failed = true
}

// Fatalf marks the scope as failed, and panics.
func (s *Scope) Fatalf(format string, args ...any) {
	s.Errorf(format, args...)
	panic(fmt.Sprintf(format, args...))
}

// Failed reports whether Errorf or Fatalf has been called.
func (s *Scope) Failed() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.failed
}

// Close calls the cleanups, last first.
func (s *Scope) Close() {
	s.mu.Lock()
	cleanups := s.cleanups
	s.cleanups = nil
	s.mu.Unlock()
	for _, f := range slices.Backward(cleanups) {
		f()
	}
}

// Root returns the path of something in the repository.
func Root(names ...string) string {
	dir, _ := os.Getwd()
	for ; dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			break
		}
	}
	return filepath.Join(dir, filepath.Join(names...))
}

var build = sync.OnceValues(func() (string, error) {
	if dir := os.Getenv("ENVWORKER_BIN"); dir != "" {
		return dir, nil
	}
	if out, err := exec.Command("make", "-C", Root(), "build").CombinedOutput(); err != nil {
		return "", fmt.Errorf("%w: %s", err, out)
	}
	return Root("bin"), nil
})

// Binary returns the path of envworker: the one in $ENVWORKER_BIN, or else one that it builds.
func Binary(t T) string {
	t.Helper()
	dir, err := build()
	if err != nil {
		t.Fatalf("make build: %v", err)
	}
	return filepath.Join(dir, "envworker")
}

// TempDir returns a directory on a real disk that anyone may enter, and removes it afterwards.
func TempDir(t T) string {
	t.Helper()
	dir, err := os.MkdirTemp("/var/tmp", "envworker-test-")
	Check(t, err)
	t.Cleanup(func() {
		if err := os.RemoveAll(dir); err != nil {
			t.Errorf("%v", err)
		}
	})
	Check(t, os.Chmod(dir, 0o755))
	return dir
}

// Check ends the test on an error.
func Check(t T, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// Eventually waits until done reports true.
func Eventually(t T, what string, done func() bool) {
	t.Helper()
	deadline := time.Now().Add(Patience)
	for pause := time.Millisecond; !done(); pause = min(pause*3/2, 50*time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
		time.Sleep(pause)
	}
}

// Contains fails the test unless text has each of the parts.
func Contains(t T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%.4000s", part, text)
		}
	}
}
