package link

import (
	"testing"
	"time"
)

// BePatient lets a test that is not parallel ping often, on however busy a host.
func BePatient(t *testing.T) {
	usual := minSilence
	minSilence = time.Minute
	t.Cleanup(func() { minSilence = usual })
}

// Unheard reports whether a call has been sent, and has neither a result nor a refusal.
func (s *Server) Unheard(session *RemoteSession, callID string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, sent := s.unheard.get(session.id + "/" + callID)
	return sent
}
