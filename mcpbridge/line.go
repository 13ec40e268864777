package mcpbridge

import (
	"context"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v7"
)

const (
	firstRetry = 250 * time.Millisecond
	lastRetry  = 20 * time.Second
	// stableAfter is the age at which a connection counts as a success, and resets the backoff.
	stableAfter = 10 * time.Second
)

// patience is how long a call waits for a server whose last start failed.
var patience = 2 * time.Second

// A line is one connection to a server, made again when it is needed and has been lost.
type line struct {
	server *server
	header http.Header  // for a session's own line, on every request
	used   time.Time    // under the server's lock
	served atomic.Int64 // the serial number of the connection that took the last call

	mu      sync.Mutex
	conn    *conn
	dialing chan struct{} // closed when the attempt under way ends
	err     error         // of the last attempt
	retryAt time.Time
	backoff backoff.ExponentialBackOff
	closed  error
}

func newLine(s *server, header http.Header) *line {
	return &line{server: s, header: header, backoff: backoff.ExponentialBackOff{
		InitialInterval: firstRetry, MaxInterval: lastRetry, Multiplier: 2, RandomizationFactor: 0.3,
	}}
}

// acquire returns a connection for the caller to release. For a call, it is quick to report a server that is down.
func (l *line) acquire(ctx context.Context, forCall bool) (*conn, error) {
	l.mu.Lock()
	if c := l.conn; c != nil && c.hold() {
		l.mu.Unlock()
		return c, nil
	}
	if err := l.refusal(forCall); err != nil {
		l.mu.Unlock()
		return nil, err
	}
	failed := l.err
	start := l.dialing == nil
	if start {
		l.dialing = make(chan struct{})
	}
	dialing := l.dialing
	l.mu.Unlock()
	if start && !l.server.bridge.spawn(l.connect) {
		l.settle(nil, errStopped)
	}

	var impatient <-chan time.Time
	if forCall && failed != nil {
		impatient = time.After(patience)
	}
	select {
	case <-dialing:
	case <-impatient:
		return nil, failed
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err != nil {
		return nil, l.err
	} else if !l.conn.hold() {
		return nil, l.conn.reason()
	}
	return l.conn, nil
}

// refusal says why no connection may be made now. A call sits out the backoff only for a command that failed to start:
// an attempt over HTTP costs no more than the call would.
func (l *line) refusal(forCall bool) error {
	switch {
	case l.closed != nil:
		return l.closed
	case l.dialing != nil || time.Now().After(l.retryAt) || forCall && (l.err == nil || l.server.config.URL != ""):
		return nil
	case l.err != nil:
		return l.err
	}
	return l.conn.reason()
}

// connect makes a connection, and stays to clear it away.
func (l *line) connect() {
	c := newConn(l.server)
	defer c.close()
	err := c.open(l.header)
	if l.settle(c, err); err != nil {
		return
	}
	if l == l.server.shared {
		l.server.markStale()
	}
	<-c.ctx.Done()
}

func (l *line) settle(c *conn, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.conn != nil && l.conn.lifetime() > stableAfter {
		l.backoff.Reset()
	}
	// A success sets the time too, which slows a server that dies soon after each start.
	l.conn, l.err, l.retryAt = nil, err, time.Now().Add(l.backoff.NextBackOff())
	if err == nil {
		if l.conn = c; l.closed != nil {
			c.retire(l.closed)
		}
	}
	close(l.dialing)
	l.dialing = nil
}

// lostState notes that c takes a session's call, and reports whether another connection took the one before.
func (l *line) lostState(c *conn, caller Caller) bool {
	if before := l.served.Swap(c.serial); before != 0 {
		return before != c.serial
	}
	return caller.Connected != nil && caller.Connected(l.server.name)
}

// untilRetry is how long to wait after a failure or a loss.
func (l *line) untilRetry() time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	return time.Until(l.retryAt)
}

// live returns the connection, or nil if there is none now.
func (l *line) live() *conn {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.conn == nil || isClosed(l.conn.retired) {
		return nil
	}
	return l.conn
}

// hangUp closes the connection once its calls have finished.
func (l *line) hangUp(reason error) {
	if c := l.live(); c != nil {
		c.retire(reason)
	}
}

// close hangs up for good.
func (l *line) close(reason error) {
	l.mu.Lock()
	l.closed = reason
	l.mu.Unlock()
	l.hangUp(reason)
}
