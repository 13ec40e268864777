//go:build linux

package bash

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/envworker/envworker/tools"
)

// patience is how long a test waits for what should take milliseconds.
const patience = time.Minute

// A session is a running Shells in a temporary directory. TEST_BASH names another bash to test with.
type session struct {
	*Shells
	t     testing.TB
	calls atomic.Int32
	close func()
}

func newSession(t testing.TB, change ...func(*Config)) *session {
	root := t.TempDir()
	config := Config{
		Dir:      filepath.Join(root, "workspace"),
		SpillDir: filepath.Join(root, "spill"),
		Env:      []string{"PATH=/usr/bin:/bin", "LANG=C.UTF-8", "HOME=" + root, "GIVEN=1"},
	}
	for _, change := range change {
		change(&config)
	}
	s := &session{Shells: New(config), t: t}
	s.program = cmp.Or(os.Getenv("TEST_BASH"), s.program)
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := s.Run(ctx); err != nil {
			t.Error(err)
		}
	}()
	s.close = func() { cancel(); <-done }
	t.Cleanup(s.close)
	return s
}

func (s *session) call(ctx context.Context, thread string, in input) tools.Result {
	in.TimeoutMS = cmp.Or(in.TimeoutMS, float64(patience.Milliseconds()))
	raw, _ := json.Marshal(in)
	return s.Call(ctx, tools.Call{ID: fmt.Sprint("call", s.calls.Add(1)), Thread: thread, Name: "bash", Input: raw})
}

// ok runs a command that must succeed, and returns its output without the last newline.
func (s *session) ok(command string) string {
	s.t.Helper()
	result := s.call(s.t.Context(), "", input{Command: command})
	if result.IsError {
		s.t.Fatalf("%.200s failed: %.2000s", command, result.Text())
	}
	return strings.TrimSuffix(result.Text(), "\n")
}

// interrupt runs a command until it has made the file "ready", and then cancels it.
func (s *session) interrupt(command string) tools.Result {
	s.t.Helper()
	ctx, cancel := context.WithCancelCause(s.t.Context())
	defer cancel(nil)
	result := make(chan tools.Result, 1)
	go func() { result <- s.call(ctx, "", input{Command: command}) }()
	s.awaitFile("ready")
	cancel(fmt.Errorf("the user said so"))
	return <-result
}

func (s *session) path(name string) string { return filepath.Join(s.config.Dir, name) }

func (s *session) exists(name string) bool {
	_, err := os.Stat(s.path(name))
	return err == nil
}

func (s *session) awaitFile(name string) {
	s.t.Helper()
	eventually(s.t, "the file "+name, func() bool { return s.exists(name) })
}

// pids reads the process IDs that a command wrote to a file.
func (s *session) pids(name string) (pids []int) {
	s.t.Helper()
	data, err := os.ReadFile(s.path(name))
	for field := range strings.FieldsSeq(string(data)) {
		pid, _ := strconv.Atoi(field)
		pids = append(pids, pid)
	}
	if err != nil || len(pids) == 0 {
		s.t.Fatalf("no process IDs in %s: %v", name, err)
	}
	return pids
}

func (s *session) awaitGone(name string) {
	s.t.Helper()
	for _, pid := range s.pids(name) {
		eventually(s.t, "the end of a process in "+name, func() bool { return unix.Kill(pid, 0) != nil })
	}
}

func (s *session) wantRunning(name string) {
	s.t.Helper()
	for _, pid := range s.pids(name) {
		if p, ok := inspect(pid); !ok || p.stopped {
			s.t.Errorf("a process in %s: alive %v, stopped %v", name, ok, p.stopped)
		}
	}
}

func eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// want checks a result against a pattern for all of its text, less the last newline.
func want(t testing.TB, result tools.Result, isError bool, pattern string) {
	t.Helper()
	text := strings.TrimSuffix(result.Text(), "\n")
	if result.IsError != isError || !regexp.MustCompile(`(?s)^(?:`+pattern+`)$`).MatchString(text) {
		t.Errorf("got error=%v %.1500q\nwant error=%v %s", result.IsError, text, isError, pattern)
	}
}
