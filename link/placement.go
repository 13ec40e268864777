package link

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"
)

// listTimeout is how long Sessions waits for a worker's answer.
const listTimeout = 5 * time.Second

// CreateRequest asks for a new session.
type CreateRequest struct {
	SessionSpec
	// WorkerLabels must all be among the worker's labels.
	WorkerLabels map[string]string `json:"worker_labels,omitempty"`
	// Key, if set, makes a repeat of the request find the same session. The ID is as hard to guess as the key.
	Key string `json:"-"`
}

// Create places a session on the matching worker that has the most room, and waits for one if need be.
func (s *Server) Create(ctx context.Context, request CreateRequest) (*RemoteSession, error) {
	own := digest([]byte(cmp.Or(request.Key, rand.Text())))
	body, err := encode(request.SessionSpec)
	if err != nil {
		return nil, Errorf(Invalid, "the tool list is not JSON")
	}
	for {
		var worker string
		err := s.await(ctx, func() (err error) {
			worker, err = s.placeLocked(own, request.WorkerLabels)
			return err
		})
		if err != nil {
			return nil, err
		}
		session := &RemoteSession{server: s, id: sessionID(worker, own), worker: worker}
		err = session.persist(ctx, func(p *peer) error {
			err := p.request(ctx, frame{Type: typeOpen, Session: session.id, body: body}, nil)
			if TypeOf(err) == Draining {
				s.mu.Lock()
				defer s.mu.Unlock()
				p.info.Draining = true // its status may still be on the way
				if p.sessions[session.id] {
					return nil
				}
				return errPlaceAgain
			}
			return err
		})
		s.mu.Lock()
		switch {
		case err == nil:
			s.opened.set(own, worker)
		case ctx.Err() != nil: // the worker may still open it, and a repeat should find that
		case TypeOf(err) == Unavailable: // the worker is full or may never return, and another can serve a repeat
			s.placed.delete(own)
		default: // the worker has said no, so the session is not there
			s.placed.delete(own)
			s.opened.delete(own)
		}
		s.mu.Unlock()
		if err == nil {
			return session, nil
		}
		if !errors.Is(err, errPlaceAgain) {
			return nil, err
		}
	}
}

var errPlaceAgain = errors.New("the worker is draining")

// placeLocked returns the worker that has the session with this own part, or else picks one.
func (s *Server) placeLocked(own string, labels map[string]string) (string, error) {
	if worker, ok := s.opened.get(own); ok {
		return worker, nil
	}
	if worker, ok := s.placed.get(own); ok {
		return worker, nil
	}
	var best *peer
	refusal := ""
	for id, p := range s.peers {
		switch {
		case p.sessions[sessionID(id, own)]:
			return id, nil
		case !hasLabels(p.info.Labels, labels) || p.conn.ctx.Err() != nil:
		case p.info.Draining:
			refusal = cmp.Or(refusal, p.info.Name+" is stopping")
		case p.info.Room <= 0:
			refusal = p.info.Name + ": " + cmp.Or(p.info.Reason, "it is at capacity")
		case best == nil || p.roomierThan(best):
			best = p
		}
	}
	switch {
	case best != nil:
		best.promised++
		s.placed.set(own, best.info.ID)
		return best.info.ID, nil
	case refusal != "":
		return "", Errorf(Unavailable, "no worker has room for a new session (%s); try again later, or add a worker", refusal)
	case len(s.peers) > 0 && len(labels) > 0:
		return "", Errorf(Unavailable, "no connected worker has the labels %s; see link.labels in the workers' config", formatLabels(labels))
	}
	return "", Errorf(Unavailable, "no worker is connected; start one with `envworker run` and link.url")
}

func (p *peer) roomierThan(other *peer) bool {
	return cmp.Or(
		cmp.Compare(p.info.Room-p.promised, other.info.Room-other.promised),
		cmp.Compare(len(other.sessions), len(p.sessions)),
	) > 0
}

func hasLabels(has, wanted map[string]string) bool {
	for name, value := range wanted {
		if got, ok := has[name]; !ok || got != value {
			return false
		}
	}
	return true
}

func formatLabels(labels map[string]string) string {
	var pairs []string
	for _, name := range slices.Sorted(maps.Keys(labels)) {
		pairs = append(pairs, fmt.Sprintf("%s=%q", name, labels[name]))
	}
	return strings.Join(pairs, ", ")
}

// await calls try, with the lock held, at each change of the workers until it succeeds. When the configured wait is
// over, it returns try's error.
func (s *Server) await(ctx context.Context, try func() error) error {
	var expired <-chan time.Time
	for {
		s.mu.Lock()
		err, closed, changed, wait := try(), s.closed, s.changed, s.config.Wait
		s.mu.Unlock()
		if closed {
			return Errorf(Unavailable, "the control plane is stopping")
		}
		if err == nil {
			return nil
		}
		if expired == nil {
			expired = time.After(wait)
		}
		select {
		case <-changed:
		case <-expired:
			return err
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// Sessions asks every connected worker about its sessions, and returns them oldest first. Those of a worker that does
// not answer in time have only an ID and the state "unknown".
func (s *Server) Sessions(ctx context.Context) []SessionInfo {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	s.mu.Lock()
	peers := slices.Collect(maps.Values(s.peers))
	s.mu.Unlock()

	lists := make([][]SessionInfo, len(peers))
	var asking sync.WaitGroup
	for i, p := range peers {
		asking.Go(func() {
			if err := p.request(ctx, frame{Type: typeSessions}, &lists[i]); err == nil {
				lists[i] = slices.DeleteFunc(lists[i], func(info SessionInfo) bool { return !p.owns(info.ID) })
				return
			}
			s.mu.Lock()
			defer s.mu.Unlock()
			lists[i] = nil
			for id := range p.sessions {
				lists[i] = append(lists[i], SessionInfo{ID: id, State: "unknown"})
			}
		})
	}
	asking.Wait()
	all := list(slices.Concat(lists...))
	slices.SortFunc(all, func(a, b SessionInfo) int { return cmp.Or(a.Created.Compare(b.Created), cmp.Compare(a.ID, b.ID)) })
	return all
}
