// Package link is the websocket protocol between a worker and its control plane, with both ends.
//
// A worker runs a [Client], which dials out and serves a [Worker]. A control plane mounts a [Server], which accepts
// workers, places sessions on them and sends them calls. docs/link-protocol.md describes the wire.
package link

import (
	"context"
	"encoding/json"
	"io"
	"time"

	"github.com/envworker/envworker/tools"
)

// Worker is what a Client serves. Its methods are called concurrently. An error that is an *Error keeps its type on
// the wire, and any other is Internal.
type Worker interface {
	// State returns what the worker announces, and a channel that is closed when that may have changed.
	State() (State, <-chan struct{})
	// Sessions describes the sessions that belong to the link.
	Sessions() []SessionInfo
	// Open creates a session, or does nothing if it exists.
	Open(ctx context.Context, id string, spec SessionSpec) error
	// Session finds a session, or fails with NotFound.
	Session(id string) (Session, error)
}

// Session is a worker's side of one session. The methods of [RemoteSession] say what each does.
type Session interface {
	Call(ctx context.Context, call tools.Call) (tools.Result, error)
	// Recall is Call for a call that was first sent before the host restarted. It must not start the call.
	Recall(ctx context.Context, call tools.Call) (tools.Result, error)
	Cancel(callID string) bool
	Held() []tools.Call
	Confirm(callID string, allow bool, message string) error
	Tools(ctx context.Context, thread string) ([]tools.Definition, error)
	UpdateTools(list json.RawMessage) error
	AddThread(id, parent string, list json.RawMessage) error
	Pack(ctx context.Context, w io.Writer, dir, name string) error
	Unpack(ctx context.Context, r io.Reader, dir string) error
	Delete(ctx context.Context) error
}

// State is what a worker announces.
type State struct {
	Status
	Tools    []tools.Definition
	Sessions []string // IDs
}

// Status says whether a worker can take more work.
type Status struct {
	// Capacity is how many sessions can be awake at once.
	Capacity int `json:"capacity"`
	Awake    int `json:"awake"`
	// Room is how many more sessions could work now. Idle ones leave room.
	Room int `json:"room"`
	// Reason says why Room is 0.
	Reason   string `json:"reason,omitempty"`
	Draining bool   `json:"draining"`
}

// SessionSpec is what a session is made from.
type SessionSpec struct {
	// Tools is an agent's tool list. Nil means the sandbox tools and every MCP tool.
	Tools    json.RawMessage   `json:"tools,omitempty"`
	Metadata map[string]string `json:"metadata,omitempty"`
}

// SessionInfo describes a session.
type SessionInfo struct {
	ID       string            `json:"id"`
	State    string            `json:"state"`
	Profile  string            `json:"profile,omitempty"`
	Created  time.Time         `json:"created,omitzero"`
	LastCall time.Time         `json:"last_call,omitzero"`
	Calls    int               `json:"calls"`
	Metadata map[string]string `json:"metadata,omitempty"`
}
