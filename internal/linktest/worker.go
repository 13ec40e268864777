// Package linktest has what tests of the link and the hub share: a worker without sandboxes, a relay that misbehaves on
// request, a proxy, a certificate authority, and an MCP client.
package linktest

import (
	"context"
	"crypto/ed25519"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"log/slog"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/envworker/envworker/internal/archive"
	"github.com/envworker/envworker/link"
	"github.com/envworker/envworker/tools"
)

// Worker is a link.Worker that keeps its journal in memory. Its tools are:
//
//	echo   returns its input as text
//	big    returns as many bytes as its input, a number, says
//	media  returns an image and a PDF
//	wait   returns when Finish or Cancel is called
//	ask    is held until Confirm is called
type Worker struct {
	Identity link.Identity
	root     string

	mu       sync.Mutex
	changed  chan struct{}
	status   link.Status
	sessions map[string]link.SessionSpec
	journal  map[string]*entry // by call ID, which tests keep unique
	runs     map[string]int
	refused  int
}

type entry struct {
	call   tools.Call
	done   chan struct{}
	result tools.Result
}

// NewWorker returns a worker with a new key and room for four sessions.
func NewWorker(t testing.TB, name string) *Worker {
	_, key, _ := ed25519.GenerateKey(nil)
	return &Worker{
		Identity: link.Identity{Key: key, BootID: "first boot", Name: name}, root: t.TempDir(),
		changed: make(chan struct{}), status: link.Status{Capacity: 4, Room: 4},
		sessions: map[string]link.SessionSpec{}, journal: map[string]*entry{}, runs: map[string]int{},
	}
}

// ID returns the worker's ID.
func (w *Worker) ID() string { return link.WorkerID(w.Identity.Key.Public().(ed25519.PublicKey)) }

// Connect runs a client until stop is called or the test ends.
func (w *Worker) Connect(t testing.TB, config link.ClientConfig) (client *link.Client, stop func()) {
	t.Helper()
	client, err := link.NewClient(w, w.Identity, config, slog.New(slog.DiscardHandler))
	if err != nil {
		t.Fatal(err)
	}
	return client, Background(t, client.Run)
}

// Background calls run until stop is called or the test ends.
func Background(t testing.TB, run func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() {
		if err := run(ctx); err != nil {
			t.Error(err)
		}
	})
	stop = func() { cancel(); running.Wait() }
	t.Cleanup(stop)
	return stop
}

// Eventually waits until done reports true.
func Eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("timed out waiting until " + what)
		}
	}
}

func (w *Worker) change(apply func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	apply()
	close(w.changed)
	w.changed = make(chan struct{})
}

// SetStatus changes the status. While it says Draining, new calls and sessions are refused.
func (w *Worker) SetStatus(status link.Status) { w.change(func() { w.status = status }) }

// Reboot loses the journal. The worker must not be connected.
func (w *Worker) Reboot() {
	w.change(func() { w.journal, w.Identity.BootID = map[string]*entry{}, w.Identity.BootID+", again" })
}

// Runs returns how often a call has been started.
func (w *Worker) Runs(callID string) int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.runs[callID]
}

// Refused returns how many calls have been refused while draining.
func (w *Worker) Refused() int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.refused
}

// open returns the calls of a tool that have no result yet.
func (w *Worker) open(name string) (calls []tools.Call) {
	for _, e := range w.journal {
		if e.result.Content == nil && e.call.Name == name {
			calls = append(calls, e.call)
		}
	}
	return calls
}

// Waiting returns the open calls of the tool wait.
func (w *Worker) Waiting() []tools.Call {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.open("wait")
}

// Finish gives an open call its result, and reports whether there was one.
func (w *Worker) Finish(callID string, result tools.Result) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	e := w.journal[callID]
	if e == nil || e.result.Content != nil {
		return false
	}
	e.result = result
	close(e.done)
	return true
}

// State implements link.Worker.
func (w *Worker) State() (link.State, <-chan struct{}) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return link.State{Status: w.status, Tools: definitions("echo"), Sessions: slices.Collect(maps.Keys(w.sessions))}, w.changed
}

func definitions(names ...string) (list []tools.Definition) {
	for _, name := range names {
		list = append(list, tools.Definition{Name: name, Description: "Does " + name, InputSchema: json.RawMessage(`{"type":"object","additionalProperties":true}`)})
	}
	return list
}

// Sessions implements link.Worker.
func (w *Worker) Sessions() (list []link.SessionInfo) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for id, spec := range w.sessions {
		list = append(list, link.SessionInfo{ID: id, State: "running", Metadata: spec.Metadata})
	}
	return list
}

// Open implements link.Worker. A tool list is a JSON array of names.
func (w *Worker) Open(_ context.Context, id string, spec link.SessionSpec) (err error) {
	if spec.Tools != nil && json.Unmarshal(spec.Tools, new([]string)) != nil {
		return link.Errorf(link.Invalid, "tools: not a list of names")
	}
	w.change(func() {
		if w.status.Draining {
			err = link.Errorf(link.Draining, "draining")
		} else {
			w.sessions[id] = spec
		}
	})
	return err
}

// Session implements link.Worker.
func (w *Worker) Session(id string) (link.Session, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	spec, ok := w.sessions[id]
	if !ok {
		return nil, link.Errorf(link.NotFound, "no session %s", id)
	}
	return session{w, id, spec}, nil
}

type session struct {
	w    *Worker
	id   string
	spec link.SessionSpec
}

func (s session) Call(ctx context.Context, call tools.Call) (tools.Result, error) {
	e, isNew, err := s.w.start(call)
	if err != nil {
		return tools.Result{}, err
	}
	switch size := 0; {
	case !isNew:
	case call.Name == "echo":
		s.w.Finish(call.ID, tools.Text(string(call.Input)))
	case call.Name == "big" && json.Unmarshal(call.Input, &size) == nil:
		s.w.Finish(call.ID, tools.Text(strings.Repeat("<", size)))
	case call.Name == "media":
		s.w.Finish(call.ID, tools.Result{Content: []tools.Block{tools.MediaBlock("image/png", []byte("png")), tools.MediaBlock("application/pdf", []byte("pdf"))}})
	}
	select {
	case <-e.done:
		return e.result, nil
	case <-ctx.Done():
		return tools.Result{}, ctx.Err()
	}
}

func (w *Worker) start(call tools.Call) (e *entry, isNew bool, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch e = w.journal[call.ID]; {
	case e != nil:
		return e, false, nil
	case w.status.Draining:
		w.refused++
		return nil, false, link.Errorf(link.Draining, "draining")
	case !slices.Contains([]string{"echo", "big", "media", "wait", "ask"}, call.Name):
		return nil, false, link.Errorf(link.Invalid, "unknown tool %q", call.Name)
	}
	w.runs[call.ID]++
	w.journal[call.ID] = &entry{call: call, done: make(chan struct{})}
	return w.journal[call.ID], true, nil
}

func (s session) Recall(ctx context.Context, call tools.Call) (tools.Result, error) {
	s.w.mu.Lock()
	known := s.w.journal[call.ID] != nil
	s.w.mu.Unlock()
	if !known {
		return tools.Errorf("may have run"), nil
	}
	return s.Call(ctx, call)
}

func (s session) Cancel(callID string) bool { return s.w.Finish(callID, tools.Errorf("cancelled")) }

func (s session) Held() []tools.Call {
	s.w.mu.Lock()
	defer s.w.mu.Unlock()
	return s.w.open("ask")
}

func (s session) Confirm(callID string, allow bool, message string) error {
	result := tools.Errorf("denied: %s", message)
	if allow {
		result = tools.Text("allowed")
	}
	if !s.w.Finish(callID, result) {
		return link.Errorf(link.NotFound, "%s is not held", callID)
	}
	return nil
}

func (s session) Tools(context.Context, string) ([]tools.Definition, error) {
	names := []string{"echo", "media", "wait"}
	if s.spec.Tools == nil {
		return definitions(names...), nil
	}
	err := json.Unmarshal(s.spec.Tools, &names)
	return definitions(names...), err
}

func (s session) UpdateTools(list json.RawMessage) error {
	if len(s.w.Waiting()) > 0 {
		return link.Errorf(link.Conflict, "busy")
	}
	return s.w.Open(context.Background(), s.id, link.SessionSpec{Tools: list})
}

func (s session) AddThread(id, parent string, list json.RawMessage) error {
	return link.Errorf(link.Invalid, "no threads here: id %s, parent %s, list %s", id, parent, list)
}

func (s session) Pack(ctx context.Context, w io.Writer, dir, name string) error {
	err := archive.Pack(ctx, w, filepath.Join(s.w.root, s.id)+dir, name)
	if errors.Is(err, fs.ErrNotExist) {
		return link.Errorf(link.NotFound, "%v", err)
	}
	return err
}

func (s session) Unpack(ctx context.Context, r io.Reader, dir string) error {
	if err := archive.Unpack(ctx, r, filepath.Join(s.w.root, s.id, dir)); err != nil {
		return link.Errorf(link.Invalid, "%v", err)
	}
	return nil
}

func (s session) Delete(context.Context) error {
	s.w.change(func() { delete(s.w.sessions, s.id) })
	return nil
}
