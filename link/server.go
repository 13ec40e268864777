package link

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"maps"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gorilla/websocket"

	"github.com/envworker/envworker/tools"
)

// DefaultWait is long enough for a worker's process to restart.
const DefaultWait = 30 * time.Second

// ServerConfig configures a control plane's end.
type ServerConfig struct {
	// Tokens are those that workers may present.
	Tokens Tokens
	// Wait is how long a request waits for a worker that is away, or for one with room. Zero means DefaultWait.
	Wait time.Duration
	// Ping is the time between pings. Zero means DefaultPing.
	Ping time.Duration
}

// Server is a control plane's end of the link: an http.Handler that workers dial. It needs no storage, since a
// session's ID names its worker.
type Server struct {
	log     *slog.Logger
	serving sync.WaitGroup // ServeHTTP calls that have a connection

	mu      sync.Mutex
	config  ServerConfig
	closed  bool
	conns   map[*conn]string // every connection, those in the handshake too, and its token
	peers   map[string]*peer // by worker ID
	changed chan struct{}    // closed and replaced when a peer comes or its status changes
	placed  recent           // the own part of a session's ID, to the ID of the worker that was picked for it
	opened  recent           // the same, once that worker has opened it
	unheard recent           // a call that has no result, to the boot ID that it was sent to, or noBoot
	asking  map[string]int   // a call, to the number of callers that wait for it
}

// peer is one connection of a worker.
type peer struct {
	conn   *conn
	bootID string
	lastID atomic.Uint64 // of a request

	// Guarded by Server.mu.
	info     WorkerInfo
	sessions map[string]bool
	promised int // sessions placed here since its last status
}

// WorkerInfo describes a connected worker. Its maps and slices must not be changed.
type WorkerInfo struct {
	ID        string            `json:"id"`
	Name      string            `json:"name"`
	Version   string            `json:"version"`
	Labels    map[string]string `json:"labels,omitempty"`
	Connected time.Time         `json:"connected"`
	Status
	Sessions int                `json:"sessions"`
	Tools    []tools.Definition `json:"tools"`
}

// NewServer returns a Server with no workers. Close it when the HTTP server has stopped.
func NewServer(config ServerConfig, log *slog.Logger) *Server {
	s := &Server{log: log, conns: map[*conn]string{}, peers: map[string]*peer{}, asking: map[string]int{}, changed: make(chan struct{})}
	s.Reload(config)
	return s
}

// Reload takes a new config, and disconnects the workers whose token it lacks.
func (s *Server) Reload(config ServerConfig) {
	config.Wait, config.Ping = cmp.Or(config.Wait, DefaultWait), cmp.Or(config.Ping, DefaultPing)
	s.mu.Lock()
	s.config = config
	revoked := maps.Clone(s.conns)
	s.mu.Unlock()
	maps.DeleteFunc(revoked, func(_ *conn, token string) bool { return config.Tokens.Has(token) })
	hangUpAll(revoked, "the link token is no longer accepted")
}

// Close disconnects every worker and fails the requests that are open. Calls carry on at their workers.
func (s *Server) Close() {
	s.mu.Lock()
	s.closed = true
	s.notifyLocked()
	all := maps.Clone(s.conns)
	s.mu.Unlock()
	hangUpAll(all, "the control plane is stopping")
	s.serving.Wait()
}

func hangUpAll(conns map[*conn]string, reason string) {
	var all sync.WaitGroup
	for c := range conns {
		all.Go(func() { c.hangUp(reason) })
	}
	all.Wait()
}

func (s *Server) notifyLocked() {
	close(s.changed)
	s.changed = make(chan struct{})
}

// Workers describes the workers that are connected, in the order of their IDs.
func (s *Server) Workers() []WorkerInfo {
	s.mu.Lock()
	defer s.mu.Unlock()
	workers := make([]WorkerInfo, 0, len(s.peers))
	for _, id := range slices.Sorted(maps.Keys(s.peers)) {
		info := s.peers[id].info
		info.Sessions = len(s.peers[id].sessions)
		workers = append(workers, info)
	}
	return workers
}

// ServeHTTP accepts a worker, and returns when its connection ends.
func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	token := Bearer(r)
	s.mu.Lock()
	config := s.config
	s.mu.Unlock()
	if !config.Tokens.Has(token) {
		WriteError(w, Errorf(Unauthorized, "the link token is missing or wrong; give the worker the hub's ENVWORKER_LINK_TOKEN"))
		return
	}
	if !slices.Contains(websocket.Subprotocols(r), Subprotocol) {
		WriteError(w, Errorf(Invalid, "this is a websocket with the subprotocol %s; a proxy must pass the upgrade on", Subprotocol))
		return
	}
	upgrader := websocket.Upgrader{
		Subprotocols: []string{Subprotocol}, WriteBufferSize: pieceBytes,
		Error: func(w http.ResponseWriter, _ *http.Request, _ int, reason error) {
			WriteError(w, Errorf(Invalid, "%v", reason))
		},
	}
	ws, err := upgrader.Upgrade(w, r, nil)
	if err != nil {
		return
	}
	c := newConn(ws, config.Ping)
	if !s.admit(c, token) {
		c.hangUp("the control plane has changed; connect again")
		return
	}
	defer s.release(c)

	p, err := greet(c)
	if err != nil {
		s.log.Warn("refused a worker", "address", r.RemoteAddr, "error", err)
		_ = c.send(failure(0, err)) // it may have gone
		return
	}
	s.log.Info("worker connected", "worker", p.info.ID, "name", p.info.Name, "address", r.RemoteAddr)
	err = s.serve(p)
	s.log.Info("worker disconnected", "worker", p.info.ID, "name", p.info.Name, "reason", err)
}

// admit records a connection, unless a Close or a Reload has come since its token was checked.
func (s *Server) admit(c *conn, token string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed || !s.config.Tokens.Has(token) {
		return false
	}
	s.conns[c] = token
	s.serving.Add(1)
	return true
}

func (s *Server) release(c *conn) {
	c.close(errors.New("the handshake failed")) // an earlier reason stays
	s.mu.Lock()
	delete(s.conns, c)
	s.mu.Unlock()
	s.serving.Done()
}

// greet has the worker prove its key.
func greet(c *conn) (*peer, error) {
	defer time.AfterFunc(handshakeTimeout, func() { c.close(context.DeadlineExceeded) }).Stop()
	nonce := make([]byte, nonceBytes)
	rand.Read(nonce)
	if err := c.sendJSON(frame{Type: typeChallenge}, challenge{Nonce: nonce}); err != nil {
		return nil, err
	}
	first, err := c.expect(typeHello)
	if err != nil {
		return nil, err
	}
	var h hello
	if err := first.decode(&h); err != nil {
		return nil, err
	}
	id, err := h.verify(nonce)
	if err != nil {
		return nil, err
	}
	p := &peer{conn: c, bootID: h.BootID, sessions: map[string]bool{}, info: WorkerInfo{
		ID: id, Name: h.Name, Version: h.Version, Labels: h.Labels, Connected: time.Now().UTC(), Tools: []tools.Definition{},
	}}
	p.apply(h.update)
	return p, c.send(frame{Type: typeWelcome})
}

// maxSessions bounds what is remembered of one worker's sessions. Any beyond it still work.
const maxSessions = 1 << 20

func (p *peer) apply(change update) {
	p.info.Status, p.promised = change.Status, 0
	if change.Tools != nil {
		p.info.Tools = change.Tools
	}
	for _, id := range change.Removed {
		delete(p.sessions, id)
	}
	for _, id := range change.Added {
		if p.owns(id) && len(p.sessions) < maxSessions {
			p.sessions[id] = true
		}
	}
}

func (p *peer) owns(session string) bool {
	worker, _ := WorkerOf(session)
	return worker == p.info.ID
}

// serve makes p its worker's connection, and reads from it until it ends.
func (s *Server) serve(p *peer) error {
	s.mu.Lock()
	old := s.peers[p.info.ID]
	s.peers[p.info.ID] = p
	s.notifyLocked()
	s.mu.Unlock()

	var running sync.WaitGroup
	defer running.Wait()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.peers[p.info.ID] == p { // or else a newer connection has taken its place
			delete(s.peers, p.info.ID)
		}
	}()
	running.Go(p.conn.keepAlive)
	if old != nil {
		running.Go(func() { old.conn.hangUp("another connection has proved this worker's key") })
	}
	complaining := make(chan struct{}, window) // bounds the complaints that wait to be written
	for {
		f, err := p.conn.receive()
		if errors.Is(err, errLost) {
			return err
		}
		if err = s.dispatch(p, f, err); err == nil {
			continue
		}
		s.log.Warn("a worker sent a bad frame", "worker", p.info.ID, "error", err)
		select {
		case complaining <- struct{}{}:
			running.Go(func() {
				_ = p.conn.send(failure(0, err)) // the reader will see a lost link
				<-complaining
			})
		default:
		}
	}
}

// dispatch acts on a frame, whose error from parsing is bad. It returns what the worker should be told.
func (s *Server) dispatch(p *peer, f frame, bad error) error {
	switch {
	case f.Type == typeReply && f.ID == 0:
		s.log.Warn("a worker refused a frame", "worker", p.info.ID, "error", f.Error)
	case bad != nil:
		p.conn.route(failure(f.ID, Errorf(Internal, "the worker's answer was refused: %v", bad)))
		return bad
	case f.Type == typeReply || f.Type == typeData || f.Type == typeCredit:
		p.conn.route(f)
	case f.Type == typeStatus:
		var change update
		if err := f.decode(&change); err != nil {
			return err
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		p.apply(change)
		s.notifyLocked()
	default:
		return Errorf(Invalid, "this control plane knows no frame of type %.40q", f.Type)
	}
	return nil
}
