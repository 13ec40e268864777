package link

import (
	"context"
	"testing"
	"time"

	"github.com/gorilla/websocket"
)

// BePatient lets a test that is not parallel ping often, on however busy a host.
func BePatient(t *testing.T) {
	usual := minSilence
	minSilence = time.Minute
	t.Cleanup(func() { minSilence = usual })
}

// ServeOn is one round of Run, on a websocket that the test has dialled.
func (c *Client) ServeOn(ctx context.Context, ws *websocket.Conn) error {
	link := newResponder(newConn(ws, DefaultPing), c.worker, c.log)
	if err := c.greet(link, nil); err != nil {
		return err
	}
	return c.serve(ctx, link, c.config.Load())
}

// Unheard reports whether a call has been sent, and has neither a result nor a refusal.
func (s *Server) Unheard(session *RemoteSession, callID string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, sent := s.unheard.get(session.id + "/" + callID)
	return sent
}
