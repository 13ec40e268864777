package worker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/envworker/envworker/internal/declaration"
	"github.com/envworker/envworker/internal/durable"
	"github.com/envworker/envworker/internal/toolset"
	"github.com/envworker/envworker/tools"
	"github.com/envworker/envworker/tools/web"
)

// outsideTool runs a call in the worker. Its result is masked and whole.
type outsideTool func(context.Context) tools.Result

// permit decides whether a call may run, and where: a nil tool is the sandbox. It may wait until ctx ends.
func (s *Session) permit(ctx context.Context, call tools.Call) (outsideTool, error) {
	tool, ask, err := s.decide(call)
	if err != nil || !ask {
		return tool, err
	}
	if err := s.awaitAnswer(ctx, call); err != nil {
		return nil, err
	}
	tool, _, err = s.decide(call) // the operator's config may have changed meanwhile
	return tool, err
}

// decide holds a call against the operator's config and the session's tool list, as they are now.
func (s *Session) decide(call tools.Call) (tool outsideTool, ask bool, err error) {
	if s.w.isDisabled(call.Name) {
		return nil, false, fmt.Errorf("the operator has switched off the tool %.140s, in disabled_tools", call.Name)
	}
	grant, err := s.grant(call)
	switch {
	case err != nil || tools.IsSandboxed(call.Name):
	case web.IsTool(call.Name):
		tool, err = s.webTool(call, grant)
	default:
		tool, err = s.mcpTool(call)
	}
	return tool, grant.Permission == toolset.Ask, err
}

// grant fails unless the worker serves the call's tool and its agent has it.
func (s *Session) grant(call tools.Call) (grant toolset.Grant, err error) {
	agent, err := s.agent(call.Thread)
	onLink := err == nil
	switch {
	case !onLink && !errors.Is(err, errNoList):
		return grant, err
	case s.w.Serves(call.Name) || onLink && web.IsTool(call.Name):
	case onLink && agent.Declares(call.Name):
		return grant, fmt.Errorf("this worker does not serve the custom tool %s, so it is the caller's to run", call.Name)
	default:
		return grant, fmt.Errorf("there is no tool %.140q", call.Name)
	}
	if !onLink {
		return toolset.Grant{Permission: toolset.Allow}, nil // the driver has obeyed its control plane
	}
	if grant = agent.Grant(call.Name); grant.Permission == toolset.Off {
		return grant, fmt.Errorf("this agent's tool list does not enable %.140s", call.Name)
	}
	return grant, nil
}

var errNoList = errors.New("this session's tool list is applied by its control plane")

func (s *Session) agent(thread string) (toolset.Agent, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.record.Tools == nil {
		return toolset.Agent{}, errNoList
	}
	return s.record.Tools.Agent(thread)
}

func (w *Worker) isDisabled(name string) bool {
	return declaration.Matches(w.settings.Load().DisabledTools, name)
}

// Tools returns every tool that a link session can be given.
func (w *Worker) Tools() []tools.Definition {
	served := slices.Concat(tools.Sandboxed(), w.webTools(), w.CustomTools())
	return slices.DeleteFunc(served, func(tool tools.Definition) bool { return w.isDisabled(tool.Name) })
}

// Tools returns the tools that a thread of a link session has.
func (s *Session) Tools(thread string) ([]tools.Definition, error) {
	agent, err := s.agent(thread)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	served := slices.Concat(tools.Sandboxed(), s.webTools(), s.mcpTools())
	return agent.Offer(slices.DeleteFunc(served, func(tool tools.Definition) bool { return s.w.isDisabled(tool.Name) })), nil
}

// UpdateTools replaces the main agent's tool list. It fails with ErrBusy while any call is running or held.
func (s *Session) UpdateTools(list json.RawMessage) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.running) > 0 || len(s.held) > 0 {
		return fmt.Errorf("%w: its tools can change only while no call is running or held", ErrBusy)
	}
	return s.changeToolsLocked(func(old *toolset.Session) (*toolset.Session, error) { return old.Update(list) })
}

// AddThread adds an agent that the thread parent has called.
func (s *Session) AddThread(id, parent string, list json.RawMessage) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.changeToolsLocked(func(old *toolset.Session) (*toolset.Session, error) { return old.AddThread(id, parent, list) })
}

func (s *Session) changeToolsLocked(change func(*toolset.Session) (*toolset.Session, error)) error {
	old := s.record.Tools
	if old == nil {
		return fmt.Errorf("%w: %w", ErrInvalid, errNoList)
	}
	fresh, err := change(old)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	s.record.Tools = fresh
	if err = s.saveLocked(); err == nil {
		err = durable.Sync(filepath.Join(s.dir, recordFile)) // a crash of the host must not bring a wider list back
	}
	if err != nil {
		s.record.Tools, s.stale = old, true
	}
	return err
}
