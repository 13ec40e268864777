package mcpbridge

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mark3labs/mcp-go/mcp"

	"github.com/envworker/envworker/tools"
)

const (
	// A listing is also the probe that a server is alive, and finds changes that it did not announce.
	listEvery  = 30 * time.Second
	listRetry  = 3 * time.Second
	minListGap = 100 * time.Millisecond
	maxListed  = 2000
	// maxSessionConnections is for each server. Past it, the one that has been idle longest is closed.
	maxSessionConnections = 128
	maxSessionIdle        = time.Hour
)

// server supervises one MCP server, under one config.
type server struct {
	bridge *Bridge
	name   string
	config Server
	longer []string // servers whose names begin with this one's prefix
	log    *slog.Logger

	ctx    context.Context // ends supervision
	cancel context.CancelFunc
	turns  chan struct{} // holds a token for each running call
	stale  chan struct{} // asks for a listing
	tried  chan struct{} // closed after the first attempt at one

	declaring   sync.Mutex // held to replace the catalog
	catalog     atomic.Pointer[catalog]
	credentials credentials
	shared      *line

	mu       sync.Mutex
	err      error            // of the last attempt to list
	sessions map[string]*line // with PerSession
}

// newServer takes over the listing of the server that it replaces, if any, so that tools do not vanish for a moment.
func newServer(b *Bridge, name string, config Server, longer []string, old *server) *server {
	s := &server{
		bridge: b, name: name, config: config, longer: longer, log: b.log.With("mcp_server", name),
		turns: make(chan struct{}, config.Concurrency), stale: make(chan struct{}, 1), tried: make(chan struct{}),
		err: errors.New("it has not answered yet"), sessions: map[string]*line{},
	}
	s.ctx, s.cancel = context.WithCancel(b.ctx)
	s.credentials.server = s
	s.shared = newLine(s, nil)
	b.secrets.add(name, config.Secrets...)
	var listing []json.RawMessage
	if old != nil {
		listing = old.catalog.Load().listing
		old.mu.Lock()
		for id, previous := range old.sessions {
			s.sessions[id] = newLine(s, previous.header)
			s.sessions[id].served.Store(previous.served.Load())
		}
		old.mu.Unlock()
	}
	first := s.declare(listing)
	first.warnings = nil // they are given when the server confirms them
	s.catalog.Store(first)
	return s
}

func (s *server) supervise() {
	markTried := sync.OnceFunc(func() { close(s.tried) })
	defer markTried()
	for gap := minListGap; s.ctx.Err() == nil; {
		changed, wait := false, listEvery
		var lost <-chan struct{}
		c, err := s.shared.acquire(s.ctx, false)
		if err == nil {
			s.takeStale()
			changed, err = s.refresh(s.ctx, c)
			lost = c.retired
			c.release()
		}
		if s.ctx.Err() != nil {
			return
		}
		s.report(err)
		markTried()
		s.closeIdle()

		// Some servers announce a change after every listing. They are listed less and less often.
		s.pause(gap, lost, nil)
		if len(s.stale) > 0 && !changed && !isClosed(lost) {
			gap = min(2*gap, listEvery)
		} else {
			gap = minListGap
		}
		if err != nil {
			wait = listRetry
		}
		if c != nil {
			s.pause(wait, lost, s.stale)
		}
		if c == nil || isClosed(lost) {
			if c != nil && s.ctx.Err() == nil {
				s.report(c.reason())
			}
			s.pause(s.shared.untilRetry(), nil, s.stale)
		}
	}
}

func (s *server) pause(d time.Duration, lost, stale <-chan struct{}) {
	select {
	case <-time.After(d):
	case <-lost:
	case <-stale:
	case <-s.ctx.Done():
	}
}

// markStale never blocks, so a connection's reader may call it.
func (s *server) markStale() {
	select {
	case s.stale <- struct{}{}:
	default:
	}
}

func (s *server) takeStale() {
	select {
	case <-s.stale:
	default:
	}
}

// report logs a change of health once.
func (s *server) report(err error) {
	s.mu.Lock()
	before := s.err
	s.err = err
	s.mu.Unlock()
	if err == nil && before != nil {
		s.log.Info("MCP server is ready", "tools", len(s.catalog.Load().offered))
	} else if err != nil && (before == nil || before.Error() != err.Error()) {
		s.log.Warn("MCP server is not available", "error", s.bridge.explain(err))
	}
}

func (s *server) fault() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.err
}

// refresh lists the tools, and gives up a connection that cannot.
func (s *server) refresh(ctx context.Context, c *conn) (changed bool, err error) {
	late := fmt.Errorf("it did not list its tools within %v", s.config.ConnectTimeout)
	ctx, cancel := context.WithTimeoutCause(ctx, s.config.ConnectTimeout, late)
	defer cancel()
	listing, cut, err := list(ctx, c)
	if errors.Is(err, late) && c.busy() {
		return false, s.fault() // it does one thing at a time
	} else if err != nil {
		if _, answered := errors.AsType[*rpcError](err); !answered && (ctx.Err() == nil || errors.Is(err, late)) {
			c.retire(err)
		}
		return false, err
	}
	s.declaring.Lock()
	defer s.declaring.Unlock()
	old := s.catalog.Load()
	if changed = !reflect.DeepEqual(listing, old.listing); !changed && isClosed(s.tried) {
		return false, nil
	}
	fresh := s.declare(listing)
	if cut != "" {
		fresh.warnings = append(fresh.warnings, cut)
	}
	for _, warning := range fresh.warnings {
		if !slices.Contains(old.warnings, warning) {
			s.log.Warn(warning)
		}
	}
	s.catalog.Store(fresh)
	s.bridge.publish()
	return changed, nil
}

// list reads every page. If it has to stop early, cut says why.
func list(ctx context.Context, c *conn) (listing []json.RawMessage, cut string, err error) {
	seen, size := map[string]bool{}, 0
	for cursor := ""; ; {
		raw, err := c.request(ctx, mcp.MethodToolsList, params{Cursor: cursor}, nil)
		if err != nil {
			return nil, "", err
		}
		var page struct {
			Tools      []json.RawMessage `json:"tools"`
			NextCursor string            `json:"nextCursor"`
		}
		if err := json.Unmarshal(raw, &page); err != nil {
			return nil, "", fmt.Errorf("its list of tools is malformed: %w", err)
		}
		listing, size, cursor = append(listing, page.Tools...), size+len(raw), page.NextCursor
		switch {
		case len(listing) > maxListed || len(seen) > maxListed || size > tools.MaxMessageBytes:
			listing = listing[:min(len(listing), maxListed)]
			return listing, fmt.Sprintf("the list of tools is too long; only the first %d are read", len(listing)), nil
		case cursor == "":
			return listing, "", nil
		case seen[cursor]:
			return listing, "the list of tools repeats a cursor, so it may be incomplete", nil
		}
		seen[cursor] = true
	}
}

// lineFor returns the line that carries a session's calls.
func (s *server) lineFor(caller Caller) *line {
	if !s.config.PerSession {
		return s.shared
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	own := s.sessions[caller.Session]
	if own == nil {
		header, _ := s.identify(caller, "")
		own = newLine(s, header)
		s.sessions[caller.Session] = own
	}
	if s.ctx.Err() != nil {
		own.close(errReconfigured)
	}
	own.used = time.Now()
	var oldest *line
	connected := 0
	for _, other := range s.sessions {
		if other != own && other.live() != nil {
			if connected++; oldest == nil || other.used.Before(oldest.used) {
				oldest = other
			}
		}
	}
	if connected >= maxSessionConnections {
		oldest.hangUp(errors.New("other sessions needed its place"))
	}
	return own
}

func (s *server) closeIdle() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, own := range s.sessions {
		if time.Since(own.used) > maxSessionIdle {
			own.hangUp(errors.New("it was idle"))
		}
	}
}

func (s *server) endSession(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if own := s.sessions[id]; own != nil {
		own.close(errSessionEnded)
		delete(s.sessions, id)
	}
}

// superseded reports whether a reload has replaced or removed the server.
func (s *server) superseded() bool { return s.ctx.Err() != nil && s.bridge.ctx.Err() == nil }

// retire lets running calls finish, and then closes every connection.
func (s *server) retire() {
	s.cancel()
	s.shared.close(errReconfigured)
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, own := range s.sessions {
		own.close(errReconfigured)
	}
}
