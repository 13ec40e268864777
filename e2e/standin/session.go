package standin

import (
	"context"
	"fmt"
	"slices"

	"github.com/envworker/envworker/tools"
)

// Spec describes a session. The zero value is an agent with the built-in toolset.
type Spec struct {
	Metadata       map[string]string
	CustomTools    []tools.Definition
	Skills         []*Skill
	SubagentSkills []*Skill
	Stores         []*Store
	ReadOnlyStores []*Store
	// AsyncTools lets the agent go on while its calls run.
	AsyncTools bool
}

// Session is one agent session. The test plays the agent and its user.
type Session struct {
	// ID is also the ID of the session's work item.
	ID string

	service *Service
	item    *item

	// Guarded by Service.mu.
	spec     Spec
	status   string
	inTurn   bool
	archived bool
	deleted  bool
	calls    map[string]*Call
	open     []*Call
	events   []event
	streams  []*stream
	holding  bool   // streams send nothing for now
	changed  signal // fires for each event and each change of a stream
}

// NewSession makes an idle session. Its first call, or Queue, queues its work item.
func (s *Service) NewSession(spec Spec) *Session {
	s.mu.Lock()
	defer s.mu.Unlock()
	session := &Session{ID: s.newIDLocked("sesn"), service: s, spec: spec, status: "idle", calls: map[string]*Call{}}
	session.item = s.newItemLocked(session.ID, session)
	s.sessions[session.ID] = session
	return session
}

func (s *Session) locked(do func()) {
	s.service.mu.Lock()
	defer s.service.mu.Unlock()
	do()
}

func (s *Session) ended() bool { return s.status == "terminated" || s.deleted }

// EndTurn makes the session idle, as when the agent has finished its answer.
func (s *Session) EndTurn() { s.locked(s.endTurnLocked) }

func (s *Session) endTurnLocked() {
	s.inTurn = false
	s.setStatusLocked("idle", object{"type": "end_turn"})
}

// Interrupt plays the user interrupting: open calls get the service's own error result, and the turn ends.
func (s *Session) Interrupt() {
	s.locked(func() {
		s.emitLocked("user.interrupt", object{})
		for _, call := range slices.Clone(s.open) {
			call.closeLocked("Interrupted by the user")
		}
		s.endTurnLocked()
		if s.item.State == Stopped {
			s.item.enqueue()
		}
	})
}

// Emit adds an event of any type, with no other effect.
func (s *Session) Emit(kind string, fields map[string]any) {
	s.locked(func() { s.emitLocked(kind, fields) })
}

// UpdateTools replaces the session's custom tools.
func (s *Session) UpdateTools(custom []tools.Definition) {
	s.locked(func() {
		s.spec.CustomTools = custom
		s.emitLocked("session.updated", object{"agent": s.agentLocked()})
	})
}

// Terminate ends the session, with an event.
func (s *Session) Terminate() { s.locked(func() { s.setStatusLocked("terminated", nil) }) }

// Archive ends the session. Only its status shows that, and open streams fall silent.
func (s *Session) Archive() { s.locked(func() { s.status, s.archived = "terminated", true }) }

// Delete removes the session. Open streams are told.
func (s *Session) Delete() {
	s.locked(func() {
		s.deleted = true
		s.emitLocked("session.deleted", object{})
	})
}

// Work describes the session's work item.
func (s *Session) Work() Work { return s.item.describe() }

// AwaitWork waits until the work item is in a state.
func (s *Session) AwaitWork(ctx context.Context, want State) error {
	for {
		var state State
		var changed <-chan struct{}
		s.locked(func() { state, changed = s.item.State, s.item.changed.next() })
		if state == want {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return fmt.Errorf("the work item of %s is %s, not %s: %w", s.ID, state, want, ctx.Err())
		}
	}
}

// Queue queues the work item afresh, whatever its state. Whoever held it has lost the lease.
func (s *Session) Queue() { s.locked(s.item.enqueue) }

// RequestStop asks the worker, at its next heartbeat, to give the item up. The service does this for an operator,
// and shortly before a token expires.
func (s *Session) RequestStop() {
	s.locked(func() {
		if s.item.State == Starting || s.item.State == Active {
			s.item.set(Stopping)
		}
	})
}

// EndItem ends the turn, asks the worker to stop the work item, and waits until it has. The next call makes a new
// delivery, which may go to any worker.
func (s *Session) EndItem(ctx context.Context) error {
	s.EndTurn()
	s.RequestStop()
	return s.AwaitWork(ctx, Stopped)
}

// StealLease gives the lease to a worker that does nothing with it, until Queue is called.
func (s *Session) StealLease() {
	s.locked(func() {
		s.item.timer++
		s.item.Deliveries++
		s.item.beats = []string{s.service.nowLocked()}
		s.item.set(Active)
	})
}

// HoldLease keeps the lease from running out before its next heartbeat.
func (s *Session) HoldLease() { s.locked(func() { s.item.timer++ }) }

// ExpireLease ends the lease now, as if heartbeats had stayed away.
func (s *Session) ExpireLease() { s.locked(s.item.end) }

// ExpireTokens makes the tokens that the session has had so far get 401.
func (s *Session) ExpireTokens() {
	s.locked(func() {
		for _, token := range s.service.tokens {
			token.expired = token.expired || token.item == s.item
		}
	})
}

func (s *Session) agentLocked() object {
	declared := []object{{
		"type": "agent_toolset_20260401", "configs": []object{},
		"default_config": object{"enabled": true, "permission_policy": object{"type": "always_allow"}},
	}}
	for _, tool := range s.spec.CustomTools {
		declared = append(declared, object{"type": "custom", "name": tool.Name, "description": tool.Description, "input_schema": tool.InputSchema})
	}
	agent := object{"type": "agent", "id": "agent_standin", "version": 1, "tools": declared, "skills": skillReferences(s.spec.Skills)}
	if len(s.spec.SubagentSkills) > 0 {
		agent["multiagent"] = object{"type": "coordinator", "agents": []object{
			{"type": "agent", "id": "agent_member", "version": 1, "tools": declared, "skills": skillReferences(s.spec.SubagentSkills)},
		}}
	}
	return agent
}

func (s *Session) get(*request) reply {
	resources := []object{}
	for _, store := range s.spec.Stores {
		resources = append(resources, store.resource("read_write"))
	}
	for _, store := range s.spec.ReadOnlyStores {
		resources = append(resources, store.resource("read_only"))
	}
	body := object{
		"type": "session", "id": s.ID, "status": s.status, "environment_id": EnvironmentID, "archived_at": nil,
		"metadata": s.spec.Metadata, "resources": resources, "agent": s.agentLocked(),
	}
	if s.spec.AsyncTools {
		body["async_tools"] = object{"type": "enabled"}
	}
	if s.archived {
		body["archived_at"] = s.service.nowLocked()
	}
	return ok(body)
}
