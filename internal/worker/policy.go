package worker

import (
	"context"
	"encoding/json"
	"fmt"
	"path"
	"slices"

	"github.com/envworker/envworker/internal/toolset"
	"github.com/envworker/envworker/tools"
)

// outsideTool runs a call in the worker. Its result is masked and whole.
type outsideTool func(context.Context) tools.Result

// permit decides whether a call may run, and where: a nil tool is the sandbox. It may wait until ctx ends.
func (s *Session) permit(_ context.Context, call tools.Call) (outsideTool, error) {
	if s.w.isDisabled(call.Name) {
		return nil, fmt.Errorf("the operator has switched off the tool %s", call.Name)
	}
	if !s.w.Serves(call.Name) {
		return nil, fmt.Errorf("there is no tool %.140q", call.Name)
	}
	if list := s.toolList(); list != nil {
		agent, err := list.Agent(call.Thread)
		if err != nil {
			return nil, err
		}
		if agent.Grant(call.Name).Permission != toolset.Allow {
			return nil, fmt.Errorf("this agent's tool list does not allow %s", call.Name)
		}
	}
	if tools.IsSandboxed(call.Name) {
		return nil, nil
	}
	return s.mcpTool(call)
}

func (w *Worker) isDisabled(name string) bool {
	return matchesAny(w.settings.Load().DisabledTools, name)
}

func matchesAny(patterns []string, name string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		matched, _ := path.Match(pattern, name) // the config has checked the pattern
		return matched
	})
}

func (s *Session) toolList() *toolset.Session {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.record.Tools
}

// Tools returns the tools that a thread of a link session has.
func (s *Session) Tools(thread string) ([]tools.Definition, error) {
	agent, err := s.toolList().Agent(thread)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	served := slices.Concat(tools.Sandboxed(), s.mcpTools())
	return agent.Offer(slices.DeleteFunc(served, func(tool tools.Definition) bool { return s.w.isDisabled(tool.Name) })), nil
}

// UpdateTools replaces the main agent's tool list.
func (s *Session) UpdateTools(list json.RawMessage) error {
	return s.changeTools(func(old *toolset.Session) (*toolset.Session, error) { return old.Update(list) })
}

// AddThread adds an agent that the thread parent has called.
func (s *Session) AddThread(id, parent string, list json.RawMessage) error {
	return s.changeTools(func(old *toolset.Session) (*toolset.Session, error) { return old.AddThread(id, parent, list) })
}

func (s *Session) changeTools(change func(*toolset.Session) (*toolset.Session, error)) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	old := s.record.Tools
	fresh, err := change(old)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	s.record.Tools = fresh
	if err = s.saveLocked(); err != nil {
		s.record.Tools = old
	}
	return err
}

// Held returns the calls that wait for Confirm.
func (s *Session) Held() []tools.Call { return nil }

// Confirm allows or denies a held call.
func (s *Session) Confirm(callID string, _ bool, _ string) error {
	return fmt.Errorf("%w: %.140q", ErrUnknownCall, callID)
}
