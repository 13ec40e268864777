package standin

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strconv"
)

type event struct {
	kind string
	json json.RawMessage
}

// stream is an open event stream. Service.mu guards it.
type stream struct {
	sent           int
	dropped, muted bool
}

// emitLocked appends an event and returns its ID.
func (s *Session) emitLocked(kind string, fields object) string {
	id := s.service.newIDLocked("sevt")
	body := object{"id": id, "type": kind, "processed_at": s.service.nowLocked()}
	maps.Copy(body, fields)
	encoded, err := json.Marshal(body)
	if err != nil {
		panic(fmt.Sprintf("standin: the fields of a %s event are not JSON: %v", kind, err))
	}
	s.events = append(s.events, event{kind, encoded})
	s.changed.fire()
	return id
}

func (s *Session) setStatusLocked(status string, stopReason object) {
	if s.ended() {
		return
	}
	s.status = status
	fields := object{}
	if stopReason != nil {
		fields["stop_reason"] = stopReason
	}
	s.emitLocked("session.status_"+status, fields)
}

// DropStreams cuts the session's open event streams.
func (s *Session) DropStreams() {
	s.locked(func() {
		for _, open := range s.streams {
			open.dropped = true
		}
		s.changed.fire()
	})
}

// MuteStreams leaves the session's open event streams open, but they carry nothing more.
func (s *Session) MuteStreams() {
	s.locked(func() {
		for _, open := range s.streams {
			open.muted = true
		}
	})
}

// Together holds back the events of do, so that each stream sends them in one write.
func (s *Session) Together(do func()) {
	s.locked(func() { s.holding = true })
	defer s.locked(func() {
		s.holding = false
		s.changed.fire()
	})
	do()
}

// RepeatEvents has the open streams send all of the session's events again.
func (s *Session) RepeatEvents() {
	s.locked(func() {
		for _, open := range s.streams {
			open.sent = 0
		}
		s.changed.fire()
	})
}

// Streams returns how many event streams are open and working.
func (s *Session) Streams() (n int) {
	s.locked(func() {
		for _, open := range s.streams {
			if !open.dropped && !open.muted {
				n++
			}
		}
	})
	return n
}

func (s *Service) withSession(handle func(*Session, *request) reply) handler {
	return func(r *request) reply {
		id := r.PathValue("id")
		session := s.sessions[id]
		if r.token != nil && r.token.item.id != id {
			return refuse(http.StatusForbidden, "The token is for another session")
		}
		if session == nil || session.deleted {
			return refuse(http.StatusNotFound, "Session not found: "+id)
		}
		return handle(session, r)
	}
}

func (s *Session) list(r *request) reply {
	query := r.URL.Query()
	kinds := query["types[]"]
	var events []json.RawMessage
	for _, e := range s.events {
		if len(kinds) == 0 || slices.Contains(kinds, e.kind) {
			events = append(events, e.json)
		}
	}
	if query.Get("order") == "desc" {
		slices.Reverse(events)
	}
	return page(r, events, 1000)
}

// page returns the part of all that the request's limit and page select.
func page[T any](r *request, all []T, most int) reply {
	query := r.URL.Query()
	limit, err := strconv.Atoi(query.Get("limit"))
	if err != nil {
		limit = 20
	}
	if limit < 1 || limit > most {
		return refuse(http.StatusBadRequest, fmt.Sprintf("limit: must be from 1 to %d", most))
	}
	from, _ := strconv.Atoi(query.Get("page"))
	from = min(max(from, 0), len(all))
	to := min(from+limit, len(all))
	body := object{"data": append([]T{}, all[from:to]...), "next_page": nil}
	if to < len(all) {
		body["next_page"] = strconv.Itoa(to)
	}
	return ok(body)
}

// stream sends only what happens after it opens.
func (s *Session) stream(r *request) reply {
	open := &stream{sent: len(s.events)}
	s.streams = append(s.streams, open)
	return reply{write: func(w http.ResponseWriter) {
		defer s.locked(func() { s.streams = slices.DeleteFunc(s.streams, func(other *stream) bool { return other == open }) })
		w.Header().Set("Content-Type", "text/event-stream")
		fmt.Fprint(w, ": connected\n\nevent: ping\ndata: {}\n\n")
		for {
			var fresh []event
			var changed <-chan struct{}
			var dropped bool
			s.locked(func() {
				if !open.muted && !s.holding {
					fresh, open.sent = s.events[open.sent:], len(s.events)
				}
				dropped, changed = open.dropped, s.changed.next()
			})
			if dropped {
				panic(http.ErrAbortHandler)
			}
			for _, e := range fresh {
				fmt.Fprintf(w, "event: %s\ndata: %s\n\n", e.kind, e.json)
			}
			if http.NewResponseController(w).Flush() != nil {
				return
			}
			select {
			case <-changed:
			case <-r.Context().Done():
				return
			}
		}
	}}
}
