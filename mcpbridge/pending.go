// Package mcpbridge has no servers yet. Delete this file, and internal/config/mcp_pending.go, when the bridge lands.
package mcpbridge

import (
	"context"
	"github.com/envworker/envworker/tools"
	"log/slog"
)

type Server struct{}
type Bridge struct{}
type Caller struct {
	Session  string
	Metadata map[string]string
}

func New(map[string]Server, *slog.Logger) (*Bridge, error)              { return &Bridge{}, nil }
func (b *Bridge) Run(ctx context.Context) error                         { <-ctx.Done(); return nil }
func (b *Bridge) Ready(context.Context)                                 {}
func (b *Bridge) Reload(map[string]Server) error                        { return nil }
func (b *Bridge) Tools() []tools.Definition                             { return nil }
func (b *Bridge) Changed() <-chan struct{}                              { return nil }
func (b *Bridge) ServerOf(string) (string, bool)                        { return "", false }
func (b *Bridge) Call(context.Context, tools.Call, Caller) tools.Result { return tools.Result{} }
func (b *Bridge) EndSession(string)                                     {}
