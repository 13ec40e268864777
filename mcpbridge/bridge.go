// Package mcpbridge offers the tools of MCP servers as custom tools: tool T of server S is S_T. It keeps each server
// connected, makes its declarations acceptable to the API, and never sends a call again that may have run.
package mcpbridge

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"reflect"
	"slices"
	"strings"
	"sync"

	"github.com/envworker/envworker/internal/declaration"
	"github.com/envworker/envworker/tools"
)

var (
	errStopped      = errors.New("the worker is stopping")
	errReconfigured = errors.New("its config changed")
	errSessionEnded = errors.New("the session ended")
)

// Bridge serves a set of MCP servers. Its methods may be called from any goroutine.
type Bridge struct {
	log     *slog.Logger
	ctx     context.Context // bounds every connection
	stop    context.CancelCauseFunc
	started chan struct{}
	tasks   sync.WaitGroup
	secrets secrets

	mu      sync.Mutex
	servers map[string]*server // nil for one that a reload removed, whose names are still ours to answer
	tools   []tools.Definition
	changed chan struct{}
}

// New checks the servers. Run connects to them.
func New(servers map[string]Server, log *slog.Logger) (*Bridge, error) {
	b := &Bridge{log: log, started: make(chan struct{}), servers: map[string]*server{}, changed: make(chan struct{})}
	b.ctx, b.stop = context.WithCancelCause(context.Background())
	if err := b.Reload(servers); err != nil {
		return nil, err
	}
	return b, nil
}

// Run keeps the servers connected until ctx ends, and returns once their processes have gone. Call it once.
func (b *Bridge) Run(ctx context.Context) error {
	b.mu.Lock()
	close(b.started)
	b.tasks.Go(sweepScratch)
	for _, s := range b.current() {
		b.tasks.Go(s.supervise)
	}
	b.mu.Unlock()
	<-ctx.Done()
	b.mu.Lock()
	b.stop(errStopped)
	b.mu.Unlock()
	b.tasks.Wait()
	return nil
}

// spawn runs a task that Run waits for. It reports false if the bridge has stopped.
func (b *Bridge) spawn(task func()) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ctx.Err() == nil {
		b.tasks.Go(task)
	}
	return b.ctx.Err() == nil
}

// Reload replaces the set of servers. Those that are unchanged keep their connections, and running calls finish.
// After an error, nothing has changed.
func (b *Bridge) Reload(servers map[string]Server) error {
	names := slices.Sorted(maps.Keys(servers))
	for _, name := range names {
		if err := errors.Join(CheckName(name), servers[name].Check()); err != nil {
			return fmt.Errorf("MCP server %s: %w", name, err)
		}
	}
	b.mu.Lock()
	replaced := b.current()
	for _, s := range replaced {
		b.servers[s.name] = nil
	}
	for _, name := range names {
		config := servers[name].withDefaults()
		longer := slices.DeleteFunc(slices.Clone(names), func(other string) bool { return !strings.HasPrefix(other, name+"_") })
		var old *server
		if i := slices.IndexFunc(replaced, func(s *server) bool { return s.name == name }); i >= 0 {
			if old = replaced[i]; old.config.equal(config) && slices.Equal(old.longer, longer) {
				b.servers[name], replaced = old, slices.Delete(replaced, i, i+1)
				continue
			}
		}
		b.servers[name] = newServer(b, name, config, longer, old)
		if isClosed(b.started) && b.ctx.Err() == nil {
			b.tasks.Go(b.servers[name].supervise)
		}
	}
	b.mu.Unlock()
	for _, s := range replaced {
		s.retire()
	}
	b.publish()
	return nil
}

// current needs b.mu.
func (b *Bridge) current() []*server {
	servers := slices.DeleteFunc(slices.Collect(maps.Values(b.servers)), func(s *server) bool { return s == nil })
	slices.SortFunc(servers, func(a, b *server) int { return strings.Compare(a.name, b.name) })
	return servers
}

func (b *Bridge) snapshot() []*server {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.current()
}

// Ready waits until each server has listed its tools or failed once, or ctx ends.
func (b *Bridge) Ready(ctx context.Context) {
	for _, s := range b.snapshot() {
		select {
		case <-s.tried:
		case <-ctx.Done():
		}
	}
}

// List is for a bridge that is not to be Run. It connects, returns the tools and disconnects, or says which servers
// failed to list theirs.
func (b *Bridge) List(ctx context.Context) ([]tools.Definition, error) {
	ctx, stop := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() { _ = b.Run(ctx) })
	b.Ready(ctx)
	defer running.Wait()
	defer stop()
	var problems []error
	for _, s := range b.snapshot() {
		if err := s.fault(); err != nil {
			problems = append(problems, fmt.Errorf("MCP server %s: %s", s.name, b.explain(err)))
		}
	}
	return b.Tools(), errors.Join(problems...)
}

// Tools returns the declarations, sorted by name. A server that is down keeps those that it last listed.
func (b *Bridge) Tools() []tools.Definition {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.tools)
}

// Changed returns a channel that is closed when Tools next changes.
func (b *Bridge) Changed() <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.changed
}

func (b *Bridge) publish() {
	b.mu.Lock()
	defer b.mu.Unlock()
	var all []tools.Definition
	for _, s := range b.current() {
		for _, tool := range s.catalog.Load().offered {
			all = append(all, tool.Definition)
		}
	}
	slices.SortFunc(all, func(a, b tools.Definition) int { return strings.Compare(a.Name, b.Name) })
	if !reflect.DeepEqual(all, b.tools) {
		close(b.changed)
		b.tools, b.changed = all, make(chan struct{})
	}
}

// ServerOf goes by a name's prefix, so it also knows a tool that has gone, or whose server has never answered.
func (b *Bridge) ServerOf(tool string) (server string, ok bool) {
	server, _ = b.owner(tool)
	return server, server != ""
}

// Selects reports whether a list of servers' names and patterns, such as tickets_get_*, has a tool. A nil list has all.
func (b *Bridge) Selects(list []string, tool string) bool {
	server, _ := b.ServerOf(tool)
	return list == nil || slices.Contains(list, server) || declaration.Matches(list, tool)
}

// owner prefers a server that is still configured, and then the longest name.
func (b *Bridge) owner(tool string) (name string, s *server) {
	if declaration.IsBuiltin(tool) {
		return "", nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	for end := strings.LastIndexByte(tool, '_'); end > 0; end = strings.LastIndexByte(tool[:end], '_') {
		if s, known := b.servers[tool[:end]]; s != nil {
			return s.name, s
		} else if known && name == "" {
			name = tool[:end]
		}
	}
	return name, nil
}

// Call runs a tool until it answers, its server's timeout passes or ctx ends. The result is whole, and not masked.
func (b *Bridge) Call(ctx context.Context, call tools.Call, caller Caller) tools.Result {
	_, s := b.owner(call.Name)
	if s == nil {
		return tools.Errorf("No MCP server on this worker offers %.140s. Carry on without it.", call.Name)
	}
	return s.call(ctx, call, caller)
}

// EndSession closes the session's own connections, once their calls have finished. It does not block.
func (b *Bridge) EndSession(id string) {
	for _, s := range b.snapshot() {
		s.endSession(id)
	}
}

// Mask hides the servers' credentials in text, those learnt at run time too: OAuth tokens, and rotated files.
func (b *Bridge) Mask(text string) string { return b.secrets.mask(text) }

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
