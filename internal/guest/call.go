//go:build linux

package guest

import (
	"context"
	"runtime/debug"
	"runtime/metrics"
	"sync"
	"time"

	"github.com/envworker/envworker/internal/guestwire"
	"github.com/envworker/envworker/tools"
)

const (
	quietAfter = 3 * time.Second
	// idleHeapBytes is the heap that is not worth a collection, which itself takes memory.
	idleHeapBytes = 1 << 20
)

type call struct {
	result func() tools.Result // runs the call the first time
	cancel context.CancelCauseFunc
}

// join returns a function that waits for a call's result. However often an ID is joined, it runs once.
func (g *guest) join(request tools.Call) func() tools.Result {
	g.mu.Lock()
	defer g.mu.Unlock()
	c := g.calls[request.ID]
	if c == nil {
		ctx, cancel := context.WithCancelCause(context.Background())
		c = &call{cancel: cancel, result: sync.OnceValue(func() tools.Result {
			defer g.tidy.Reset(quietAfter)
			return g.run(ctx, request)
		})}
		g.calls[request.ID] = c
	}
	return c.result
}

func (g *guest) run(ctx context.Context, request tools.Call) (result tools.Result) {
	// A decoder's fault on some odd file must not cost the session its processes.
	defer func() {
		if fault := recover(); fault != nil {
			result = tools.Errorf("%s failed: %v", request.Name, fault)
		}
	}()
	switch request.Name {
	case "bash":
		return g.shells.Call(ctx, request)
	case guestwire.SetupTool:
		setup, err := tools.Decode[guestwire.Setup](request.Input)
		if err != nil {
			return tools.Errorf("%v", err)
		}
		return g.shells.Script(ctx, request.ID, setup.Script, setup.Env)
	}
	select {
	case g.fileTurns <- struct{}{}:
		defer func() { <-g.fileTurns }()
	case <-ctx.Done(): // which the tool reports
	}
	return g.files.Call(ctx, request)
}

func (g *guest) cancel(id string, why error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if c := g.calls[id]; c != nil {
		c.cancel(why)
	}
}

func (g *guest) forget(ids []string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, id := range ids {
		delete(g.calls, id)
	}
}

// releaseMemory returns what earlier calls took. The runtime would take minutes, and by then the sandbox is frozen.
func releaseMemory() {
	heap := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}, {Name: "/memory/classes/heap/free:bytes"}}
	if metrics.Read(heap); heap[0].Value.Uint64()+heap[1].Value.Uint64() > idleHeapBytes {
		debug.FreeOSMemory()
	}
}
