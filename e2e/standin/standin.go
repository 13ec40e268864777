// Package standin is a stateful stand-in for the parts of Claude Managed Agents that a self-hosted worker talks to:
// the work queue, session events, skills and memory stores. A test plays the agent and injects faults.
//
//	service := standin.New(standin.Options{})
//	defer service.Close()
//	// Start a worker with service.Env().
//	session := service.NewSession(standin.Spec{})
//	result, err := session.Bash(ctx, "echo hi")
//	session.EndTurn()
//
// It follows the public documentation and the official SDK. It has not been compared with the live service.
package standin

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"time"
)

const (
	// EnvironmentID names the one environment.
	EnvironmentID = "env_standin"
	// Key is the environment key until SetKey changes it.
	Key = "standin-environment-key"
	// TokenPrefix starts every session token.
	TokenPrefix = "standin-session-token-"
)

// Options choose among the behaviours that the service's documentation leaves open. The zero value is the usual one.
type Options struct {
	// LeaseSeconds is how long a lease lasts without a heartbeat. Zero means 30.
	LeaseSeconds int
	// ReclaimAfter is how long a polled item may go without an ack before it is offered again. Zero means 5 s.
	ReclaimAfter time.Duration
	// MaxBodyBytes is the largest post of events that does not get a 413. Zero means 32 MiB.
	MaxBodyBytes int

	NeverRequeue       bool // only a new turn or an interrupt queues a stopped item, not an unanswered call
	NoSecret           bool // items carry no secret
	EarlyEmptyPoll     bool // a poll of an empty queue does not wait
	AcceptOldHeartbeat bool // any heartbeat value of the current delivery passes the comparison
	FenceTokens        bool // an earlier delivery's token gets 412 for a heartbeat, and its stop does nothing
	PollStartsLease    bool // the lease runs from the poll, and heartbeats are fenced by token and not compared
	QuietCalls         bool // an allowed built-in call causes no requires_action event
}

// Service is a running stand-in. Its methods, and those of everything that it returns, are safe for concurrent use.
type Service struct {
	// URL is the base URL, on loopback.
	URL string

	options Options
	server  *httptest.Server
	prefix  string // makes IDs differ between services

	mu       sync.Mutex // guards the fields below, and all state of sessions, calls and stores
	key      string
	ids      int
	clock    time.Time
	sessions map[string]*Session
	tokens   map[string]*token
	items    map[string]*item
	queue    []*item
	queued   signal
	pollers  map[string]time.Time
	skills   map[string]*Skill
	stores   map[string]*Store
	faults   []*Fault
	counts   map[Route]int
	problems []string
}

// New starts a stand-in. The caller closes it.
func New(options Options) *Service {
	options.LeaseSeconds = cmp.Or(options.LeaseSeconds, 30)
	options.ReclaimAfter = cmp.Or(options.ReclaimAfter, 5*time.Second)
	options.MaxBodyBytes = cmp.Or(options.MaxBodyBytes, 32<<20)
	s := &Service{
		options: options, key: Key, prefix: rand.Text()[:6],
		sessions: map[string]*Session{}, tokens: map[string]*token{}, items: map[string]*item{},
		pollers: map[string]time.Time{}, skills: map[string]*Skill{}, stores: map[string]*Store{},
		counts: map[Route]int{},
	}
	mux := http.NewServeMux()
	for route, handle := range map[Route]handler{
		Poll: s.poll, Stats: s.stats, Ack: s.withItem((*item).ack), Heartbeat: s.withItem((*item).heartbeat),
		Stop:       s.withItem((*item).stop),
		GetSession: s.withSession((*Session).get), ListEvents: s.withSession((*Session).list),
		StreamEvents: s.withSession((*Session).stream), SendEvents: s.withSession((*Session).receive),
		GetSkill: s.getSkill, DownloadSkill: s.downloadSkill,
		ListMemories: s.withStore((*Store).list), CreateMemory: s.withStore((*Store).create),
		GetMemory: s.withStore((*Store).get), UpdateMemory: s.withStore((*Store).update),
		DeleteMemory: s.withStore((*Store).remove),
	} {
		mux.HandleFunc(string(route), func(w http.ResponseWriter, r *http.Request) { s.serve(route, handle, w, r) })
	}
	s.server = httptest.NewServer(mux)
	s.URL = s.server.URL
	return s
}

// Close cuts every connection and stops the server.
func (s *Service) Close() {
	_ = s.server.Config.Close() // streams and long polls would keep the test server's Close waiting
	s.server.Close()
}

// Env returns the variables that point a worker at this service, as NAME=value.
func (s *Service) Env() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return []string{"ANTHROPIC_BASE_URL=" + s.URL, "ANTHROPIC_ENVIRONMENT_ID=" + EnvironmentID, "ANTHROPIC_ENVIRONMENT_KEY=" + s.key}
}

// SetKey replaces the environment key. The old one stops working.
func (s *Service) SetKey(key string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.key = key
}

// Problems lists what workers did wrong: a result posted without a live lease, or two different results for a call.
func (s *Service) Problems() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.problems)
}

func (s *Service) newIDLocked(kind string) string {
	s.ids++
	return fmt.Sprintf("%s_%s%06d", kind, s.prefix, s.ids)
}

// nowLocked returns a time that is later than any that it returned before.
func (s *Service) nowLocked() string {
	now := time.Now().Truncate(time.Microsecond)
	if !now.After(s.clock) {
		now = s.clock.Add(time.Microsecond)
	}
	s.clock = now
	return now.UTC().Format("2006-01-02T15:04:05.000000Z")
}

// token is the credential of one delivery of a work item.
type token struct {
	item     *item
	delivery int
	expired  bool
}

// request is an authenticated request whose body has been read.
type request struct {
	*http.Request
	body  []byte
	token *token // nil for the environment key
}

// handler runs with Service.mu held. Its reply is written once the lock is released.
type handler func(*request) reply

// reply is a JSON body, or a function that takes over the connection.
type reply struct {
	status int
	body   any
	write  func(http.ResponseWriter)
}

type object = map[string]any

func ok(body any) reply { return reply{status: http.StatusOK, body: body} }

func refuse(status int, message string) reply {
	kind := map[int]string{
		http.StatusUnauthorized: "authentication_error", http.StatusForbidden: "permission_error",
		http.StatusNotFound: "not_found_error", http.StatusRequestEntityTooLarge: "request_too_large",
		http.StatusTooManyRequests: "rate_limit_error",
	}[status]
	if status >= http.StatusInternalServerError {
		kind = "api_error"
	}
	return refuseAs(status, object{"type": cmp.Or(kind, "invalid_request_error"), "message": message})
}

func refuseAs(status int, detail object) reply {
	return reply{status: status, body: object{"type": "error", "error": detail, "request_id": "req_standin"}}
}

func (r reply) send(w http.ResponseWriter) {
	if r.write != nil {
		r.write(w)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(r.status)
	_ = json.NewEncoder(w).Encode(r.body)
}

func (s *Service) handle(handle handler, r *request) reply {
	s.mu.Lock()
	defer s.mu.Unlock()
	if r.Header.Get("Anthropic-Version") == "" {
		return refuse(http.StatusBadRequest, "anthropic-version: header is required")
	}
	if bearer := strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "); bearer != s.key {
		if r.token = s.tokens[bearer]; r.token == nil || r.token.expired {
			return refuse(http.StatusUnauthorized, "Invalid bearer token")
		}
	}
	if id := r.PathValue("environment"); id != "" && id != EnvironmentID {
		return refuse(http.StatusNotFound, "Environment not found: "+id)
	}
	return handle(r)
}

// signal wakes those who wait for a change. Service.mu guards it.
type signal struct{ waiters chan struct{} }

func (s *signal) next() <-chan struct{} {
	if s.waiters == nil {
		s.waiters = make(chan struct{})
	}
	return s.waiters
}

func (s *signal) fire() {
	if s.waiters != nil {
		close(s.waiters)
		s.waiters = nil
	}
}
