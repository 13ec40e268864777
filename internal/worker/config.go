package worker

import (
	"time"

	"github.com/envworker/envworker/internal/audit"
	"github.com/envworker/envworker/internal/egress"
	"github.com/envworker/envworker/internal/store"
	"github.com/envworker/envworker/mcpbridge"
	"github.com/envworker/envworker/sandbox"
	"github.com/envworker/envworker/tools/web"
)

const (
	// DefaultProfile is for the sessions that name none.
	DefaultProfile = "default"
	// ProfileKey is the metadata key that names a session's profile.
	ProfileKey = "envworker.profile"
)

// Config describes a worker. Reload changes all of it but Runtime's directory and address, Audit and Store.
type Config struct {
	Runtime sandbox.Config
	Pull    sandbox.PullOptions
	Audit   audit.Config
	// Store is nil where there is no workspace store.
	Store *store.Config

	// MaxSessions is how many sessions can be awake at once.
	MaxSessions int
	// DiskReserve is the free space to keep on the state directory's disk.
	DiskReserve int64
	Lifecycle   Lifecycle
	// Profiles must have DefaultProfile.
	Profiles map[string]Profile

	// DisabledTools are names or patterns that no session may call.
	DisabledTools []string
	MCPServers    map[string]mcpbridge.Server
	// Search is nil where web_search is not offered.
	Search *web.Searcher
	// Secrets are masked in what comes from outside a sandbox.
	Secrets []string
}

// Lifecycle holds the times since a session's last use at which it moves on.
type Lifecycle struct {
	// FreezeAfter counts from when its processes were last at work, too.
	FreezeAfter      time.Duration
	MaxBackground    time.Duration
	StopAfter        time.Duration
	DeleteAfter      time.Duration
	DeleteEndedAfter time.Duration
}

// Profile describes a kind of sandbox.
type Profile struct {
	Image string
	// Spec lacks its Image and DiskFile.
	Spec sandbox.Spec
	// Warm is how many sandboxes are started ahead of need.
	Warm int
	// Setup is a script that runs before a session's first call.
	Setup string
	// MCPTools narrows the MCP tools, by server name or tool name pattern. Nil means all of them.
	MCPTools []string
	Gate     *egress.Gate
}
