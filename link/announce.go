package link

import (
	"bytes"
	"slices"
	"time"

	"github.com/envworker/envworker/tools"
)

// statusGap is the least time between status frames. A busy worker's state changes with every call.
const statusGap = 100 * time.Millisecond

// announced is what the control plane has been told on one connection.
type announced struct {
	status   Status
	tools    []tools.Definition
	sessions map[string]bool
}

// advance records state, and returns how it differs from the last.
func (a *announced) advance(state State) update {
	change := update{Status: state.Status}
	same := func(x, y tools.Definition) bool {
		return x.Name == y.Name && x.Description == y.Description && bytes.Equal(x.InputSchema, y.InputSchema)
	}
	if !slices.EqualFunc(a.tools, state.Tools, same) {
		change.Tools = append([]tools.Definition{}, state.Tools...) // not nil, which would mean no change
	}
	sessions := make(map[string]bool, len(state.Sessions))
	for _, id := range state.Sessions {
		sessions[id] = true
		if !a.sessions[id] {
			change.Added = append(change.Added, id)
		}
	}
	for id := range a.sessions {
		if !sessions[id] {
			change.Removed = append(change.Removed, id)
		}
	}
	*a = announced{status: state.Status, tools: state.Tools, sessions: sessions}
	return change
}

// announce sends each change of the worker's state, until the connection ends.
func (r *responder) announce() {
	for {
		state, changed := r.worker.State()
		before := r.announced.status
		change := r.announced.advance(state)
		if change.Status != before || change.Tools != nil || len(change.Added)+len(change.Removed) > 0 {
			if err := r.conn.sendJSON(frame{Type: typeStatus}, change); err != nil {
				r.conn.close(err)
			}
		}
		gap := time.After(statusGap)
		select {
		case <-changed:
		case <-r.conn.ctx.Done():
			return
		}
		select {
		case <-gap:
		case <-r.conn.ctx.Done():
			return
		}
	}
}
