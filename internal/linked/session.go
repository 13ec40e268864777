package linked

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"
	"strings"
	"syscall"
	"time"

	"github.com/envworker/envworker/internal/audit"
	"github.com/envworker/envworker/internal/guestwire"
	"github.com/envworker/envworker/internal/worker"
	"github.com/envworker/envworker/link"
	"github.com/envworker/envworker/tools"
)

// toolsWait bounds how long a tool list waits for MCP servers that have only just been started.
const toolsWait = 10 * time.Second

// session has Cancel and Held as they are, and classifies the errors of the rest.
type session struct {
	*worker.Session
	w *worker.Worker
}

func (s session) Call(ctx context.Context, call tools.Call) (tools.Result, error) {
	result, err := s.Session.Call(ctx, call)
	return result, classify(err)
}

func (s session) Recall(ctx context.Context, call tools.Call) (tools.Result, error) {
	result, err := s.Session.Recall(ctx, call)
	return result, classify(err)
}

func (s session) Confirm(callID string, allow bool, message string) error {
	return classify(s.Session.Confirm(callID, allow, message))
}

func (s session) Tools(ctx context.Context, thread string) ([]tools.Definition, error) {
	// An agent asks once, so it would never learn of a tool that came a moment later.
	ctx, cancel := context.WithTimeout(ctx, toolsWait)
	defer cancel()
	s.w.AwaitTools(ctx)
	definitions, err := s.Session.Tools(thread)
	return definitions, classify(err)
}

func (s session) UpdateTools(list json.RawMessage) error {
	return classify(s.Session.UpdateTools(list))
}

func (s session) AddThread(id, parent string, list json.RawMessage) error {
	return classify(s.Session.AddThread(id, parent, list))
}

func (s session) Delete(ctx context.Context) error {
	return classify(s.Session.Delete(context.WithoutCancel(ctx))) // a cut link must not leave half a session
}

func (s session) Pack(ctx context.Context, w io.Writer, dir, name string) error {
	return s.copy(ctx, "download", path.Join(dir, name), func(guest *guestwire.Client) error { return guest.Pack(ctx, w, dir, name) })
}

func (s session) Unpack(ctx context.Context, r io.Reader, dir string) error {
	return s.copy(ctx, "upload", dir, func(guest *guestwire.Client) error { return guest.Unpack(ctx, r, dir) })
}

// copy records a copy, and then has the guest make it.
func (s session) copy(ctx context.Context, action, target string, do func(*guestwire.Client) error) error {
	event := s.Event(audit.Operator)
	event.Action, event.Target, event.Detail = action, target, "through the link"
	if err := s.w.Audit().Record(event); err != nil {
		return fmt.Errorf("the worker cannot write its audit log: %w", err)
	}
	err := s.Guest(ctx, do)
	refusal, refused := errors.AsType[guestwire.PeerError](err)
	switch {
	case !refused:
		return classify(err)
	case strings.HasSuffix(string(refusal), syscall.ENOENT.Error()): // the guest sends only text
		return link.Errorf(link.NotFound, "%v", refusal)
	}
	return link.Errorf(link.Invalid, "%v", refusal)
}
