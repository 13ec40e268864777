//go:build linux

// Package admin lets root look after the sessions on this host, through a Unix socket.
//
// A connection carries one request, as a guestwire frame, and is then a guestwire.Stream whose end says how it went.
package admin

import (
	"path/filepath"
	"time"

	"github.com/envworker/envworker/internal/guestwire"
	"github.com/envworker/envworker/sandbox"
)

// version is that of the protocol. After an upgrade, a new command can meet an old worker.
const version = 1

func socketPath(stateDir string) string {
	return filepath.Join(sandbox.RunDirOf(stateDir), "admin.sock")
}

type operation string

const (
	listOp   operation = "ps"
	idsOp    operation = "ids"
	logsOp   operation = "logs"
	removeOp operation = "rm"
	shellOp  operation = "shell"
	statOp   operation = "stat"
	packOp   operation = "cp out"
	unpackOp operation = "cp in"
)

type request struct {
	Version  int                 `json:"version"`
	Op       operation           `json:"op"`
	Session  string              `json:"session,omitempty"`
	Follow   bool                `json:"follow,omitempty"`
	Path     string              `json:"path,omitempty"`
	Name     string              `json:"name,omitempty"` // within Path
	Terminal *guestwire.Terminal `json:"terminal,omitempty"`
	Detail   string              `json:"detail,omitempty"` // for the audit log
}

// Session is a line of ps, and the format of ps --json.
type Session struct {
	ID          string            `json:"id"`
	Driver      string            `json:"driver"`
	State       string            `json:"state"`
	Ended       bool              `json:"ended"`
	Profile     string            `json:"profile"`
	Image       string            `json:"image,omitempty"`
	Created     time.Time         `json:"created"`
	LastCall    time.Time         `json:"last_call,omitzero"`
	Calls       int               `json:"calls"`
	MemoryBytes int64             `json:"memory_bytes"`
	DiskBytes   int64             `json:"disk_bytes"`
	Metadata    map[string]string `json:"metadata,omitempty"`
}
