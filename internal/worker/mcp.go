package worker

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"time"

	"github.com/envworker/envworker/mcpbridge"
	"github.com/envworker/envworker/tools"
)

// Serves reports whether a tool is one of the sandbox's, or has a name that belongs to one of the MCP servers.
func (w *Worker) Serves(name string) bool {
	if tools.IsSandboxed(name) {
		return true
	}
	_, ours := w.bridge.ServerOf(name)
	return ours
}

// CustomTools returns the MCP servers' tools.
func (w *Worker) CustomTools() []tools.Definition {
	return slices.DeleteFunc(w.bridge.Tools(), func(tool tools.Definition) bool { return w.isDisabled(tool.Name) })
}

// AwaitTools returns once each MCP server has listed its tools or has failed, or when ctx ends. It needs Run.
func (w *Worker) AwaitTools(ctx context.Context) { w.bridge.Ready(ctx) }

// followTools passes on the changes in the MCP servers' lists.
func (w *Worker) followTools(ctx context.Context) {
	for ctx.Err() == nil {
		changed := w.bridge.Changed()
		w.mu.Lock()
		w.changeLocked()
		w.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}

// mcpTools returns those that the session's profile has.
func (s *Session) mcpTools() []tools.Definition {
	return slices.DeleteFunc(s.w.CustomTools(), func(tool tools.Definition) bool { return !s.hasMCPTool(tool.Name) })
}

func (s *Session) hasMCPTool(name string) bool {
	p, err := s.profile()
	return err == nil && s.w.bridge.Selects(p.MCPTools, name)
}

func (s *Session) mcpTool(call tools.Call) (outsideTool, error) {
	if !s.hasMCPTool(call.Name) {
		return nil, fmt.Errorf("this session's profile does not have the tool %.140s", call.Name)
	}
	return func(ctx context.Context) tools.Result {
		save := func(name string, data []byte) (string, error) { return s.saveOutput(ctx, name, data) }
		caller := mcpbridge.Caller{Session: s.id, Metadata: s.Info().Metadata, Save: save, Connected: s.connected}
		return s.w.masked(s.w.bridge.Call(ctx, call, caller))
	}, nil
}

// connected records that the session has its own connection to a server, and reports whether it had one before.
func (s *Session) connected(server string) (before bool) {
	s.update(func(r *record) {
		if before = slices.Contains(r.MCPServers, server); !before {
			r.MCPServers = append(r.MCPServers, server)
		}
	})
	return before
}

// saveOutput puts a file from an MCP result beside the spilled outputs.
func (s *Session) saveOutput(ctx context.Context, name string, data []byte) (string, error) {
	if text := string(data); s.w.mask(text) != text {
		return "", errors.New("it holds one of the worker's secrets")
	}
	var archive bytes.Buffer
	entries := tar.NewWriter(&archive)
	err := entries.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: int64(len(data)), ModTime: time.Now()})
	if err == nil {
		_, err = entries.Write(data)
	}
	if err := cmp.Or(err, entries.Close()); err != nil {
		return "", err
	}
	ctx, cancel := context.WithTimeout(ctx, spillLimit)
	defer cancel()
	return path.Join(tools.SpillDir, name), s.use(ctx, func(b *box) error { return b.guest.Unpack(ctx, &archive, tools.SpillDir) })
}
