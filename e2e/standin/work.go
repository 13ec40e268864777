package standin

import (
	"encoding/base64"
	"encoding/json"
	"net/http"
	"slices"
	"strconv"
	"time"
)

// State is the state of a work item.
type State string

// The states, in the order that an item passes through them. One that was never queued counts as Stopped.
const (
	Queued   State = "queued"
	Starting State = "starting"
	Active   State = "active"
	Stopping State = "stopping"
	Stopped  State = "stopped"
)

// Work describes a work item as it is now.
type Work struct {
	State      State
	Deliveries int    // how often a poll has returned it
	Heartbeats int    // accepted, in all deliveries
	Stops      int    // requests from workers to stop it, those that did nothing included
	Worker     string // the Anthropic-Worker-ID of its last poll
}

// item is a work item. It has the ID of its session, and is used again for each delivery.
type item struct {
	Work
	service *Service
	id      string
	session *Session // nil for a health check
	beats   []string // the heartbeat values of this delivery
	timer   int      // tells the timer in force from those that were replaced
	changed signal
}

func (s *Service) newItemLocked(id string, session *Session) *item {
	s.items[id] = &item{State: Stopped, service: s, id: id, session: session}
	return s.items[id]
}

// HealthCheck queues an item that is not for a session, and returns a function that describes it.
func (s *Service) HealthCheck() func() Work {
	s.mu.Lock()
	defer s.mu.Unlock()
	it := s.newItemLocked(s.newIDLocked("work"), nil)
	it.enqueue()
	return it.describe
}

func (it *item) describe() Work {
	it.service.mu.Lock()
	defer it.service.mu.Unlock()
	return it.Work
}

// Every method of item from here on needs Service.mu.

func (it *item) set(state State) {
	it.State = state
	it.changed.fire()
}

// after replaces the item's one timer.
func (it *item) after(d time.Duration, do func()) {
	it.timer++
	timer := it.timer
	time.AfterFunc(d, func() {
		it.service.mu.Lock()
		defer it.service.mu.Unlock()
		if it.timer == timer {
			do()
		}
	})
}

func (it *item) enqueue() {
	it.timer++
	it.beats = nil
	it.set(Queued)
	if !slices.Contains(it.service.queue, it) {
		it.service.queue = append(it.service.queue, it)
	}
	it.service.queued.fire()
}

func (it *item) extend() {
	it.after(time.Duration(it.service.options.LeaseSeconds)*time.Second, it.end)
}

// end stops the item, and queues it again if the service does that for a session with open calls.
func (it *item) end() {
	it.timer++
	it.set(Stopped)
	it.service.queue = slices.DeleteFunc(it.service.queue, func(other *item) bool { return other == it })
	if it.session != nil && len(it.session.open) > 0 && !it.session.ended() && !it.service.options.NeverRequeue {
		it.enqueue()
	}
}

func (it *item) json() object {
	kind := "healthcheck"
	if it.session != nil {
		kind = "session"
	}
	return object{
		"type": "work", "id": it.id, "environment_id": EnvironmentID, "state": it.State, "metadata": object{},
		"created_at": it.service.nowLocked(), "data": object{"type": kind, "id": it.id}, "secret": nil,
	}
}

func (it *item) deliver(worker string) object {
	s := it.service
	it.Deliveries++
	it.Worker = worker
	it.after(s.options.ReclaimAfter, it.enqueue)
	if s.options.PollStartsLease {
		it.beats = append(it.beats, s.nowLocked())
		it.extend()
	}
	body := it.json()
	if !s.options.NoSecret {
		bearer := s.newIDLocked(TokenPrefix)
		s.tokens[bearer] = &token{item: it, delivery: it.Deliveries}
		secret, _ := json.Marshal(object{"version": 1, "sessions_token": bearer})
		body["secret"] = base64.URLEncoding.EncodeToString(secret)
	}
	return body
}

func (it *item) ack(*request) reply {
	if it.State != Queued {
		return refuse(http.StatusConflict, "Work item is not queued")
	}
	it.service.queue = slices.DeleteFunc(it.service.queue, func(other *item) bool { return other == it })
	if it.service.options.PollStartsLease {
		it.set(Active)
	} else {
		it.set(Starting)
		it.extend()
	}
	return ok(it.json())
}

func (it *item) fences(r *request) bool {
	options := it.service.options
	return (options.FenceTokens || options.PollStartsLease) && r.token != nil && r.token.delivery != it.Deliveries
}

func (it *item) lastBeat() string {
	if len(it.beats) == 0 {
		return "NO_HEARTBEAT"
	}
	return it.beats[len(it.beats)-1]
}

func (it *item) heartbeat(r *request) reply {
	options := it.service.options
	expected := r.URL.Query().Get("expected_last_heartbeat")
	matches := expected == "" || expected == it.lastBeat() || options.PollStartsLease && r.token != nil ||
		options.AcceptOldHeartbeat && slices.Contains(it.beats, expected)
	over := it.State == Stopping || it.State == Stopped
	if it.fences(r) || !over && (!matches || it.State == Queued) {
		return refuseAs(http.StatusPreconditionFailed, object{
			"type": "invalid_request_error", "message": "The last heartbeat is not the expected one",
			"details": object{"error_code": "heartbeat_precondition_failed"},
		})
	}
	if !over {
		it.Heartbeats++
		it.beats = append(it.beats, it.service.nowLocked())
		it.set(Active)
		it.extend()
	}
	return ok(object{
		"type": "work_heartbeat", "state": it.State, "lease_extended": !over, "last_heartbeat": it.lastBeat(),
		"ttl_seconds": options.LeaseSeconds,
	})
}

func (it *item) stop(r *request) reply {
	var body struct{ Force bool }
	_ = json.Unmarshal(r.body, &body) // the body is optional
	it.Stops++
	switch {
	case it.fences(r) || it.State == Stopped:
	case body.Force:
		it.end()
	default:
		it.set(Stopping)
	}
	return ok(it.json())
}

func (s *Service) withItem(handle func(*item, *request) reply) handler {
	return func(r *request) reply {
		it := s.items[r.PathValue("id")]
		if it == nil || r.token != nil && r.token.item != it {
			return refuse(http.StatusNotFound, "Work item not found")
		}
		return handle(it, r)
	}
}

func (s *Service) poll(r *request) reply {
	if r.token != nil {
		return refuse(http.StatusUnauthorized, "Polling needs the environment key")
	}
	text := r.URL.Query().Get("block_ms")
	block, _ := strconv.Atoi(text)
	if text != "" && (block < 1 || block > 999) {
		return refuse(http.StatusBadRequest, "block_ms: must be from 1 to 999")
	}
	if s.options.EarlyEmptyPoll {
		block = 0
	}
	worker := r.Header.Get("Anthropic-Worker-ID")
	if worker != "" {
		s.pollers[worker] = time.Now()
	}
	return reply{write: func(w http.ResponseWriter) {
		timeout := time.After(time.Duration(block) * time.Millisecond)
		for r.Context().Err() == nil {
			body, queued := s.take(worker)
			if body != nil {
				ok(body).send(w)
				return
			}
			select {
			case <-queued:
			case <-r.Context().Done():
			case <-timeout:
				ok(nil).send(w)
				return
			}
		}
	}}
}

// take delivers the oldest queued item, or returns a channel that closes when there may be one.
func (s *Service) take(worker string) (object, <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.queue) == 0 {
		return nil, s.queued.next()
	}
	it := s.queue[0]
	s.queue = s.queue[1:]
	return it.deliver(worker), nil
}

func (s *Service) stats(*request) reply {
	pending, polling := -len(s.queue), 0
	for _, it := range s.items {
		if it.State == Queued {
			pending++
		}
	}
	for _, at := range s.pollers {
		if time.Since(at) < 30*time.Second {
			polling++
		}
	}
	return ok(object{"type": "work_queue_stats", "depth": len(s.queue), "pending": pending, "oldest_queued_at": nil, "workers_polling": polling})
}
