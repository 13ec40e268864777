package toolset

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/envworker/envworker/tools"
	"github.com/envworker/envworker/tools/web"
)

const (
	maxThreads = 1000
	// maxCallers bounds the agents above a thread.
	maxCallers = 16
)

// Session holds the lists of a session's coordinator and of its threads. It does not change: each change returns a new one,
// which the caller stores before it takes effect.
type Session struct {
	coordinator member
	threads     map[string]member
}

// member is one agent. With no list of its own, it follows the coordinator's.
type member struct {
	parent string // "" is the coordinator
	source json.RawMessage
	list   *toolList
	grader bool
	err    error // why a stored list cannot be used
}

// New checks the coordinator's list. Without one, the session has the sandbox tools and every MCP tool.
func New(list json.RawMessage) (*Session, error) {
	if isAbsent(list) {
		return &Session{coordinator: member{list: defaultList()}}, nil
	}
	return new(Session).Update(list)
}

func isAbsent(list json.RawMessage) bool {
	list = bytes.TrimSpace(list)
	return len(list) == 0 || string(list) == "null"
}

// Update replaces the coordinator's list. The threads keep their own.
func (s *Session) Update(list json.RawMessage) (*Session, error) {
	if isAbsent(list) { // the default could be wider than the list that it replaces
		return nil, errors.New("tools: this is required; an empty list leaves no tools")
	}
	parsed, err := parseList(list)
	if err != nil {
		return nil, err
	}
	return &Session{coordinator: member{source: list, list: parsed}, threads: s.threads}, nil
}

// AddThread adds a thread that parent has called, or the coordinator if parent is empty. Its list is an agent's tools,
// {"type": "self"} or nothing for a copy of the coordinator, or {"type": "grader"} for one without the web tools.
// Adding the same thread again changes nothing, and returns s.
func (s *Session) AddThread(id, parent string, list json.RawMessage) (*Session, error) {
	if err := tools.CheckID("thread ID", id); err != nil {
		return nil, err
	}
	added, err := parseMember(parent, list)
	if err != nil {
		return nil, err
	}
	if known, ok := s.threads[id]; ok {
		if known.parent != parent || known.grader != added.grader || !reflect.DeepEqual(known.list, added.list) {
			return nil, fmt.Errorf("thread %s exists, with another parent or other tools; a thread cannot change, so add a new one", id)
		}
		return s, nil
	}
	switch _, ok := s.threads[parent]; {
	case !ok && parent != "":
		return nil, fmt.Errorf("the parent %.140q is not a thread of this session; add it first, or leave it out for the coordinator", parent)
	case len(s.threads) >= maxThreads:
		return nil, fmt.Errorf("a session has at most %d threads", maxThreads)
	case len(s.chain(parent)) > maxCallers:
		return nil, fmt.Errorf("threads nest at most %d deep", maxCallers)
	}
	threads, size := map[string]member{id: added}, len(list)
	for id, m := range s.threads {
		threads[id], size = m, size+len(m.source)
	}
	if size > MaxBytes {
		return nil, fmt.Errorf("the lists of a session's threads take at most %d MiB together", MaxBytes>>20)
	}
	return &Session{coordinator: s.coordinator, threads: threads}, nil
}

func parseMember(parent string, list json.RawMessage) (member, error) {
	m := member{parent: parent, source: list}
	if isAbsent(list) {
		return m, nil
	}
	if bytes.TrimSpace(list)[0] != '{' {
		var err error
		m.list, err = parseList(list)
		return m, err
	}
	root, err := readJSON(list)
	if err != nil {
		return m, fmt.Errorf("tools: %w", err)
	}
	c, f := checker{link: true}, field{root, "tools"}
	c.only(f, "type")
	m.grader = c.choice(c.need(f, "type"), "self", "grader") == "grader"
	return m, c.err()
}

// chain returns a thread and those that called it, ending with the coordinator. A thread that was never added is a
// "self" member that the coordinator called.
func (s *Session) chain(thread string) []member {
	var chain []member
	for m, ok := s.threads[thread]; ok && len(chain) <= maxCallers; m, ok = s.threads[m.parent] {
		chain = append(chain, m)
	}
	return append(chain, s.coordinator)
}

// Permission is what a list says of a call. The zero Permission refuses.
type Permission int

// The permissions.
const (
	Off Permission = iota // the agent does not have the tool
	Ask                   // each call waits for a confirmation
	Allow
)

// Grant is what a thread may do with one tool.
type Grant struct {
	Permission Permission
	// The rest is for the web tools.
	Reach            Reach
	MaxContentTokens int
	Location         web.Location
}

// Agent is one thread's view of a session.
type Agent struct {
	list  *toolList
	chain []member
}

// Agent returns a thread's view, or the coordinator's for "". It fails if a stored list that binds it is not valid.
func (s *Session) Agent(thread string) (Agent, error) {
	chain := s.chain(thread)
	for _, m := range chain {
		if m.err != nil {
			return Agent{}, m.err
		}
	}
	return Agent{list: cmp.Or(chain[0].list, s.coordinator.list), chain: chain}, nil
}

// Declares reports whether the agent's list has a custom entry of that name.
func (a Agent) Declares(name string) bool {
	_, ok := a.list.custom[name]
	return ok
}

// Grant decides about a built-in tool, or a custom tool that the worker serves.
func (a Agent) Grant(name string) Grant {
	if !slices.Contains(builtins, name) {
		if a.list.custom[name].ask {
			return Grant{Permission: Ask}
		} else if a.list.everyCustom || a.Declares(name) {
			return Grant{Permission: Allow}
		}
		return Grant{}
	}
	var grant Grant
	if own := a.list.builtin[name]; own.enabled && own.ask {
		grant.Permission = Ask
	} else if own.enabled {
		grant.Permission = Allow
	}
	if tools.IsSandboxed(name) || grant.Permission == Off {
		return grant
	}
	grant.Reach.anywhere = true
	for _, m := range slices.Backward(a.chain) { // so that the nearest setting is the one that stays
		if m.grader {
			return Grant{}
		}
		if m.list == nil {
			continue
		}
		tool := m.list.builtin[name]
		grant.Reach = grant.Reach.narrow(tool)
		grant.MaxContentTokens = cmp.Or(tool.maxContentTokens, grant.MaxContentTokens)
		if tool.location != nil {
			grant.Location = *tool.location
		}
	}
	return grant
}

// Offer returns those of the worker's tools that the agent has, described for it.
func (a Agent) Offer(served []tools.Definition) []tools.Definition {
	offered := []tools.Definition{}
	for _, tool := range served {
		grant := a.Grant(tool.Name)
		if grant.Permission == Off {
			continue
		}
		tool.Description = cmp.Or(a.list.custom[tool.Name].description, tool.Description)
		if web.IsTool(tool.Name) {
			tool.Description += grant.Reach.describe()
		}
		offered = append(offered, tool)
	}
	return offered
}
