package rig

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"slices"
	"strings"
	"sync"

	"github.com/envworker/envworker/internal/hub"
	"github.com/envworker/envworker/link"
	"github.com/envworker/envworker/tools"
)

// Hub is `envworker hub` on a loopback port.
type Hub struct {
	*Process                 // the latest
	URL, APIToken, LinkToken string
	Client                   *hub.Client

	t T
}

// NewHub starts a hub.
func NewHub(t T) *Hub {
	t.Helper()
	h := &Hub{URL: "http://" + FreeAddress(t), APIToken: rand.Text(), LinkToken: rand.Text(), t: t}
	h.Start()
	var err error
	h.Client, err = hub.NewClient(hub.ClientConfig{URL: h.URL, Token: h.APIToken})
	Check(t, err)
	t.Cleanup(h.Client.Close)
	return h
}

// Start runs a hub that has ended again, on the same port.
func (h *Hub) Start() {
	h.t.Helper()
	env := []string{"ENVWORKER_API_TOKEN=" + h.APIToken, "ENVWORKER_LINK_TOKEN=" + h.LinkToken}
	h.Process = Start(h.t, Command(h.t, env, "hub", "--listen", strings.TrimPrefix(h.URL, "http://")))
	h.Await("hub listening")
}

// Env has the variables with which a worker or a client finds the hub.
func (h *Hub) Env() []string {
	return []string{"ENVWORKER_HUB_URL=" + h.URL, "ENVWORKER_API_TOKEN=" + h.APIToken,
		"ENVWORKER_LINK_URL=" + h.URL, "ENVWORKER_LINK_TOKEN=" + h.LinkToken}
}

// Stack is a hub with one worker.
type Stack struct {
	Hub    *Hub
	Worker *Worker
}

// NewStack starts a hub and a worker, and waits until they are linked.
func NewStack(t T, config string, env ...string) *Stack {
	t.Helper()
	h := NewHub(t)
	s := &Stack{Hub: h, Worker: NewWorker(t, config, slices.Concat(h.Env(), env)...).Start()}
	Eventually(t, "the link", func() bool {
		workers, _ := h.Client.Workers(context.Background())
		return len(workers) > 0
	})
	return s
}

// SharedScope holds the shared stacks. TestMain must close it.
var SharedScope Scope

// SharedLimits are small, so that tests can meet them quickly.
const SharedLimits = "memory: 256MiB, disk: 512MiB, pids: 128, cpus: 1, warm: 1"

// The stacks for tests that change nothing but their own sessions. Each is started when it is first asked for.
var (
	// Shared has the host's image.
	Shared = sync.OnceValue(func() *Stack { return NewStack(&SharedScope, "sandbox: {"+SharedLimits+"}") })
	// SharedNonRoot has a Debian image whose USER is builder.
	SharedNonRoot = sync.OnceValue(func() *Stack {
		return NewStack(&SharedScope, "sandbox: {image: "+DebianImage(&SharedScope, "builder")+", "+SharedLimits+"}")
	})
)

// Session is a session at a hub, with helpers that end the test on an error of the API.
type Session struct {
	*hub.Session
	t T
}

// Session makes a session with the given metadata, as keys and values in turn.
func (s *Stack) Session(t T, metadata ...string) *Session {
	t.Helper()
	spec := link.SessionSpec{Metadata: map[string]string{}}
	for pair := range slices.Chunk(metadata, 2) {
		spec.Metadata[pair[0]] = pair[1]
	}
	session := s.Hub.Create(t, link.CreateRequest{SessionSpec: spec})
	if s.Hub.t == T(&SharedScope) {
		t.Cleanup(func() { _ = session.Delete(context.Background()) }) // the test may have done so
	}
	return session
}

// Create makes a session.
func (h *Hub) Create(t T, request link.CreateRequest) *Session {
	t.Helper()
	session, err := h.Client.Create(context.Background(), request)
	Check(t, err)
	return &Session{Session: session, t: t}
}

// Input is a tool's input.
type Input map[string]any

// JSON encodes the input.
func (in Input) JSON() json.RawMessage {
	data, err := json.Marshal(in)
	if err != nil {
		panic(err)
	}
	return data
}

// Tool calls a tool.
func (s *Session) Tool(name string, input Input) tools.Result {
	s.t.Helper()
	return s.Begin(tools.Call{Name: name, Input: input.JSON()})()
}

// Begin sends a call, and returns a function that waits for its result.
func (s *Session) Begin(call tools.Call) (wait func() tools.Result) {
	var result tools.Result
	done := make(chan error, 1)
	go func() {
		ctx, cancel := context.WithTimeout(context.Background(), 2*Patience)
		defer cancel()
		var err error
		result, err = s.Call(ctx, call)
		done <- err
	}()
	return func() tools.Result {
		s.t.Helper()
		Check(s.t, <-done)
		return result
	}
}

// BashCall is a call of bash. The ID may be empty.
func BashCall(id, command string) tools.Call {
	return tools.Call{ID: id, Name: "bash", Input: Input{"command": command}.JSON()}
}

// Bash runs a command.
func (s *Session) Bash(command string) tools.Result {
	s.t.Helper()
	return s.Begin(BashCall("", command))()
}

// Must runs a command that must succeed, and returns its output without the last newline.
func (s *Session) Must(command string) string {
	s.t.Helper()
	result := s.Bash(command)
	if result.IsError {
		s.t.Fatalf("%.300s failed:\n%.4000s", command, result.Text())
	}
	return strings.TrimSuffix(result.Text(), "\n")
}

// Expect fails the test unless a command succeeds with that output, less the last newline.
func (s *Session) Expect(command, want string) {
	s.t.Helper()
	if got := s.Must(command); got != want {
		s.t.Errorf("%.300s gave:\n%.4000s\nwant:\n%.4000s", command, got, want)
	}
}

// AwaitFile waits until a path exists in the sandbox. It uses no shell, so a command may be running.
func (s *Session) AwaitFile(path string) {
	s.t.Helper()
	Eventually(s.t, "the file "+path, func() bool { return !s.Tool("read", Input{"file_path": path}).IsError })
}
