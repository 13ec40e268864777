package worker

import "context"

// Park says that the driver is done with the session for now.
func (s *Session) Park(context.Context) error {
	s.flush()
	return nil
}
