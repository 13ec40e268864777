package managed

import (
	"context"
	"encoding/json"
	"slices"
	"sync"
	"time"

	"github.com/envworker/envworker/tools"
)

// event is what we read of a session event.
type event struct {
	ID         string          `json:"id"`
	Type       string          `json:"type"`
	At         time.Time       `json:"processed_at"` // zero for a user's event that still waits
	Name       string          `json:"name"`
	Input      json.RawMessage `json:"input"`
	Permission string          `json:"evaluated_permission"`
	Thread     string          `json:"session_thread_id"`
	ToolUse    string          `json:"tool_use_id"`
	CustomUse  string          `json:"custom_tool_use_id"`
	Result     string          `json:"result"` // of a confirmation
	Agent      *agent          `json:"agent"`
	StopReason struct {
		Type  string   `json:"type"`
		Calls []string `json:"event_ids"`
	} `json:"stop_reason"`
}

func (e *event) isCall() bool { return e.Type == "agent.tool_use" || e.isCustomCall() }

func (e *event) isCustomCall() bool { return e.Type == "agent.custom_tool_use" }

// use is a call to one of our tools that has no result yet.
type use struct {
	tools.Call
	custom      bool
	at          time.Time
	unconfirmed bool
	listed      time.Time // when its thread last said that it waits for it

	interrupted context.Context // ends when the user interrupts the call
	interrupt   context.CancelFunc

	begun sync.Once
	stop  context.CancelCauseFunc // ends the work on it
	done  chan struct{}
	notes []string // in its result; only the goroutine that answers it uses them
}

// history is what the SDK's runner does not tell us about a session's events. Events come again after each
// reconnect, so applying one twice changes nothing.
type history struct {
	open   map[string]*use // by ID; a subagent's results are not among the events, so its calls may linger here
	voided map[string]bool // the calls that the service or the user has ended
	latest time.Time       // of the newest call, interrupt or status event

	status   time.Time // of the newest status event
	inTurn   bool      // what that event says
	blocked  bool      // the turn waits only for the user or the application
	turnEnd  time.Time // when the last turn ended
	answered time.Time // when the newest of our calls that a worker answered was made
	touched  time.Time // the same, for sandbox tools alone
}

// apply notes an event. For a call, ours says whether it is for one of our tools.
func (h *history) apply(e *event, ours bool) {
	switch e.Type {
	case "agent.tool_use", "agent.custom_tool_use":
		h.latest = later(h.latest, e.At)
		if ours && h.open[e.ID] == nil {
			u := &use{
				Call:   tools.Call{ID: e.ID, Thread: e.Thread, Name: e.Name, Input: e.Input},
				custom: e.isCustomCall(), at: e.At, unconfirmed: e.Permission != "" && e.Permission != "allow",
			}
			u.interrupted, u.interrupt = context.WithCancel(context.Background())
			h.open[e.ID] = u
			h.blocked = h.blocked && u.unconfirmed
		}
	case "user.tool_confirmation":
		if u := h.open[e.ToolUse]; u != nil {
			u.unconfirmed, h.blocked = u.unconfirmed && e.Result != "allow", false
		}
	case "user.tool_result", "user.custom_tool_result":
		if u := h.open[e.CustomUse]; u != nil {
			u.interrupt() // if it still runs, the service has closed it
		}
		h.answer(e.ToolUse + e.CustomUse)
	case "agent.tool_result":
		if u := h.open[e.ToolUse]; u != nil {
			u.interrupt()
			delete(h.open, e.ToolUse)
			h.voided[e.ToolUse] = true
		}
	case "user.interrupt":
		h.latest = later(h.latest, e.At)
		for _, u := range h.open {
			if u.at.Before(e.At) && (e.Thread == "" || e.Thread == u.Thread) {
				u.interrupt()
				h.voided[u.ID] = true
			}
		}
	case "session.status_idle", "session.status_running", "session.status_rescheduled", "session.status_terminated":
		h.latest = later(h.latest, e.At)
		over := e.Type == "session.status_terminated" || e.Type == "session.status_idle" && e.StopReason.Type != "requires_action"
		if !e.At.Before(h.status) {
			h.status, h.inTurn = e.At, !over
			h.blocked = e.StopReason.Type == "requires_action" &&
				!slices.ContainsFunc(e.StopReason.Calls, func(id string) bool { return h.open[id] != nil && !h.open[id].unconfirmed })
		}
		if over {
			h.turnEnd = later(h.turnEnd, e.At)
			h.infer(func(u *use) bool { return u.at.Before(e.At) })
		}
	case "session.thread_status_idle", "session.thread_status_running", "session.thread_status_terminated":
		for _, id := range e.StopReason.Calls {
			if u := h.open[id]; u != nil {
				u.listed = later(u.listed, e.At)
			}
		}
		over := e.Type != "session.thread_status_running" && e.StopReason.Type != "requires_action"
		h.infer(func(u *use) bool {
			return u.Thread == e.Thread && u.at.Before(e.At) && (over || !u.listed.IsZero() && u.listed.Before(e.At))
		})
	}
}

// infer counts as answered the subagents' calls that their threads have gone past. Their results are not among the
// events, so that is no proof, and they stay open.
func (h *history) infer(passed func(*use) bool) {
	for _, u := range h.open {
		if u.Thread != "" && !u.unconfirmed && !h.voided[u.ID] && passed(u) {
			h.count(u)
		}
	}
}

// isPlainlyDue reports whether none of the runner's rules could hold back a call that has not been applied yet: it is
// the newest event, is allowed, and is the main agent's only open call.
func (h *history) isPlainlyDue(e *event) bool {
	for _, u := range h.open {
		if u.Thread == "" && u.at.After(h.turnEnd) {
			return false
		}
	}
	return e.isCall() && e.Permission == "allow" && e.Thread == "" && e.At.After(h.latest)
}

// answer notes a call's result. It is a worker's, this one's or another's, unless the call was never allowed: the service
// closes a custom call with the same event.
func (h *history) answer(id string) {
	if u := h.open[id]; u != nil {
		if delete(h.open, id); !u.unconfirmed {
			h.count(u)
		}
	}
}

func (h *history) count(answered *use) {
	h.answered = later(h.answered, answered.at)
	if !answered.custom {
		h.touched = later(h.touched, answered.at)
	}
}

// runnable returns the time of each open call that a worker could have started, by ID.
func (h *history) runnable() map[string]time.Time {
	calls := map[string]time.Time{}
	for id, u := range h.open {
		if !u.unconfirmed {
			calls[id] = u.at
		}
	}
	return calls
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
