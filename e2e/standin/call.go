package standin

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"reflect"
	"slices"

	"github.com/envworker/envworker/tools"
)

// Use is the agent's request for a tool. A name that is not built in makes a custom call.
type Use struct {
	Name string
	// Input is encoded as JSON. A json.RawMessage keeps its digits.
	Input any
	// Thread is a subagent's thread ID.
	Thread string
	// Permission is "allow", "ask" or "deny". Without one a built-in call is allowed, and a custom call's event has none.
	Permission string
}

// Bash is the use of the bash tool for a command.
func Bash(command string) Use { return Use{Name: "bash", Input: object{"command": command}} }

// Call is a Use that the agent has made.
type Call struct {
	// ID is the ID of its event.
	ID string

	session *Session
	use     Use
	custom  bool
	done    chan struct{}

	// Guarded by Service.mu.
	allowed bool
	posted  bool
	result  tools.Result
}

// Call asks for a tool and waits for the result.
func (s *Session) Call(ctx context.Context, name string, input any) (tools.Result, error) {
	return s.Start(Use{Name: name, Input: input}).Wait(ctx)
}

// Bash runs a command and waits for the result.
func (s *Session) Bash(ctx context.Context, command string) (tools.Result, error) {
	return s.Start(Bash(command)).Wait(ctx)
}

// Start makes a call, starting a turn if need be, and does not wait.
func (s *Session) Start(use Use) *Call {
	s.service.mu.Lock()
	defer s.service.mu.Unlock()
	if s.item.State == Stopped && (!s.inTurn || !s.service.options.NeverRequeue) {
		s.item.enqueue()
	}
	return s.startLocked(use)
}

// Elsewhere adds a call and its result, as if a worker that the test does not run had served them.
func (s *Session) Elsewhere(use Use, result tools.Result) {
	s.locked(func() { s.startLocked(use).acceptLocked(result) })
}

func (s *Session) startLocked(use Use) *Call {
	if !s.inTurn {
		s.inTurn = true
		s.emitLocked("user.message", object{"content": []object{{"type": "text", "text": "Go on."}}})
		s.setStatusLocked("running", nil)
	}

	evaluated := use.Permission != ""
	use.Permission = cmp.Or(use.Permission, "allow")
	builtIn := tools.IsSandboxed(use.Name) || use.Name == "web_search" || use.Name == "web_fetch" || use.Name == "repl"
	call := &Call{session: s, use: use, custom: !builtIn, allowed: use.Permission == "allow", done: make(chan struct{})}
	kind, fields := "agent.custom_tool_use", object{"name": use.Name, "input": use.Input}
	if use.Input == nil {
		fields["input"] = object{}
	}
	if builtIn {
		kind, evaluated = "agent.tool_use", true
	}
	if evaluated {
		fields["evaluated_permission"] = use.Permission
	}
	if use.Thread != "" {
		fields["session_thread_id"] = use.Thread
	}
	call.ID = s.emitLocked(kind, fields)
	s.calls[call.ID], s.open = call, append(s.open, call)
	if use.Permission == "deny" {
		call.closeLocked("Permission denied")
	} else if !evaluated || !call.allowed || !s.service.options.QuietCalls {
		s.reportLocked(use.Thread)
	}
	return call
}

// reportLocked says whether a thread waits for calls or runs.
func (s *Session) reportLocked(thread string) {
	var waiting []string
	for _, call := range s.open {
		if call.use.Thread == thread {
			waiting = append(waiting, call.ID)
		}
	}
	status, reason := "running", object(nil)
	if len(waiting) > 0 {
		status, reason = "idle", object{"type": "requires_action", "event_ids": waiting}
	}
	if thread != "" {
		s.emitLocked("session.thread_status_"+status, object{"session_thread_id": thread, "agent_name": "member", "stop_reason": reason})
	} else if status != s.status || reason != nil {
		s.setStatusLocked(status, reason)
	}
}

// InterruptThread ends a subagent's open calls. The session's events show that only by the thread's status.
func (s *Session) InterruptThread(thread string) {
	s.locked(func() {
		for _, call := range slices.Clone(s.open) {
			if call.use.Thread == thread {
				call.finishLocked(tools.Errorf("Interrupted by the user"))
			}
		}
		s.emitLocked("session.thread_status_idle", object{"session_thread_id": thread, "stop_reason": object{"type": "end_turn"}})
	})
}

// Wait returns the call's result, which may be the service's own after a denial or an interrupt.
func (c *Call) Wait(ctx context.Context) (tools.Result, error) {
	select {
	case <-c.done:
		return c.result, nil
	case <-ctx.Done():
		return tools.Result{}, fmt.Errorf("no result for %s call %s of %s: %w", c.use.Name, c.ID, c.session.ID, ctx.Err())
	}
}

// Open reports whether the call still has no result.
func (c *Call) Open() bool {
	select {
	case <-c.done:
		return false
	default:
		return true
	}
}

// Confirm plays the user allowing or denying a call whose permission is "ask".
func (c *Call) Confirm(allow bool) {
	c.session.locked(func() {
		c.allowed = allow
		c.session.emitLocked("user.tool_confirmation", object{"tool_use_id": c.ID, "result": map[bool]string{true: "allow", false: "deny"}[allow]})
		if !allow {
			c.closeLocked("Denied by the user")
			c.session.reportLocked(c.use.Thread)
		}
	})
}

// Answer plays someone else, such as another worker or the customer's application, posting the result.
func (c *Call) Answer(result tools.Result) { c.session.locked(func() { c.acceptLocked(result) }) }

func (c *Call) finishLocked(result tools.Result) {
	c.result = result
	c.session.open = slices.DeleteFunc(c.session.open, func(other *Call) bool { return other == c })
	close(c.done)
}

// closeLocked gives the call the service's own error result.
func (c *Call) closeLocked(reason string) {
	c.finishLocked(tools.Errorf("%s", reason))
	kind, key := "agent.tool_result", "tool_use_id"
	if c.custom {
		kind, key = "user.custom_tool_result", "custom_tool_use_id"
	}
	c.session.emitLocked(kind, object{key: c.ID, "is_error": true, "content": c.result.Content})
}

func (c *Call) acceptLocked(result tools.Result) {
	c.finishLocked(result)
	kind, key := "user.tool_result", "tool_use_id"
	if c.custom {
		kind, key = "user.custom_tool_result", "custom_tool_use_id"
	}
	if c.use.Thread == "" { // a subagent's results stay on its own thread
		c.session.emitLocked(kind, object{key: c.ID, "is_error": result.IsError, "content": result.Content})
	}
	c.session.reportLocked(c.use.Thread)
}

type postedResult struct {
	tools.Result
	Type      string `json:"type"`
	ToolUse   string `json:"tool_use_id"`
	CustomUse string `json:"custom_tool_use_id"`
	Thread    string `json:"session_thread_id"`
}

func (s *Session) receive(r *request) reply {
	if len(r.body) > s.service.options.MaxBodyBytes {
		return refuse(http.StatusRequestEntityTooLarge, "Request exceeds the maximum size")
	}
	var body struct{ Events []postedResult }
	if err := json.Unmarshal(r.body, &body); err != nil || len(body.Events) == 0 {
		return refuse(http.StatusBadRequest, "events: a list of events is required")
	}
	for _, posted := range body.Events {
		if why := s.objection(posted); why != "" {
			return refuse(http.StatusBadRequest, why)
		}
	}
	taken := []object{}
	for _, posted := range body.Events {
		switch call := s.calls[posted.ToolUse+posted.CustomUse]; {
		case call.Open():
			if state := s.item.State; state != Active && state != Stopping {
				s.service.problems = append(s.service.problems, fmt.Sprintf("%s: the result of %s came while the item was %s", s.ID, call.ID, state))
			}
			call.posted = true
			call.acceptLocked(posted.Result)
			taken = append(taken, object{"id": s.service.newIDLocked("sevt"), "type": posted.Type})
		case call.posted && !reflect.DeepEqual(call.result, posted.Result):
			s.service.problems = append(s.service.problems,
				fmt.Sprintf("%s: %s got %.200q and then %.200q", s.ID, call.ID, call.result.Text(), posted.Text()))
		}
	}
	return ok(object{"data": taken})
}

// objection says why a result is refused, or returns "".
func (s *Session) objection(posted postedResult) string {
	call := s.calls[posted.ToolUse+posted.CustomUse]
	switch {
	case s.ended():
		return "Cannot send events to an archived or terminated session"
	case call == nil:
		return "The ID does not match any tool use"
	case call.custom && (posted.Type != "user.custom_tool_result" || posted.ToolUse != ""),
		!call.custom && (posted.Type != "user.tool_result" || posted.CustomUse != ""):
		return "The result is of the wrong type for this tool use"
	case posted.Thread != "":
		return "session_thread_id: not allowed on a result"
	case !call.custom && !tools.IsSandboxed(call.use.Name):
		return "This tool runs on the server"
	case !call.allowed:
		return "This tool use has not been allowed"
	}
	for _, block := range posted.Content {
		if block.Type == "text" && block.Text == "" || block.Type != "text" && (block.Source == nil || len(block.Source.Data) == 0) {
			return "content: a block must not be empty"
		}
	}
	return ""
}
