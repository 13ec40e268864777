package mcpbridge

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/mark3labs/mcp-go/mcp"

	"github.com/envworker/envworker/internal/declaration"
	"github.com/envworker/envworker/tools"
)

// maxRounds bounds how often a stateless server may ask to be called again with its state.
const maxRounds = 8

// Caller is the session behind a call.
type Caller struct {
	Session  string
	Metadata map[string]string
	// Save, if set, keeps content that a model cannot take, such as audio, in a file, and returns its path.
	Save func(name string, data []byte) (path string, err error)
	// Connected, if set, is told when the session first gets a connection of its own to a server from this Bridge. It
	// reports whether the session had one before, as from an earlier process.
	Connected func(server string) (before bool)
}

var errTimedOut = errors.New("timed out")

func (s *server) call(ctx context.Context, call tools.Call, caller Caller) tools.Result {
	ctx, cancel := context.WithTimeoutCause(ctx, s.config.Timeout, errTimedOut)
	defer cancel()
	t, err := s.find(ctx, call.Name)
	if err != nil && s.superseded() {
		return s.bridge.Call(ctx, call, caller)
	} else if err != nil {
		return tools.Errorf("%s did not run: %v.", call.Name, err)
	}
	arguments, err := t.schema.Restore(call.Input)
	if err != nil {
		return tools.Errorf("%s did not run: %v.", call.Name, err)
	}
	select {
	case s.turns <- struct{}{}:
		defer func() { <-s.turns }()
	case <-ctx.Done():
		return tools.Errorf("%s did not run: it %s while waiting for a turn, as the MCP server %s takes %d at once. Try again.",
			call.Name, s.ending(ctx), s.name, s.config.Concurrency)
	}

	header, meta := s.identify(caller, call.ID)
	line := s.lineFor(caller)
	var notes []string
	var answer reply
	for attempt := 0; ; attempt++ {
		var c *conn
		if c, err = line.acquire(ctx, true); err != nil {
			err = notRun{err}
			break
		}
		if s.config.PerSession && line.lostState(c, caller) {
			notes = []string{"The connection to the MCP server " + s.name + " is new: what it kept from earlier calls is lost."}
		}
		answer, err = c.call(ctx, t, params{Name: t.original.Name, Arguments: arguments, Meta: meta}, header)
		c.release()
		if _, again := errors.AsType[notRun](err); !again || attempt == 1 || !isClosed(c.retired) {
			break
		}
	}
	if _, unsent := errors.AsType[notRun](err); unsent && s.superseded() {
		return s.bridge.Call(ctx, call, caller)
	} else if err != nil {
		return s.failure(ctx, call.Name, err).WithNotes(notes...)
	}
	return answer.result(call.ID, caller).WithNotes(notes...)
}

// find waits for the first listing. If there has been none, the call itself prompts one.
func (s *server) find(ctx context.Context, name string) (*tool, error) {
	if t := s.catalog.Load().offered[name]; t != nil {
		return t, nil
	}
	select {
	case <-s.tried:
	case <-ctx.Done():
	}
	if s.fault() != nil && s.catalog.Load().listing == nil {
		c, err := s.shared.acquire(ctx, true)
		if err == nil {
			_, err = s.refresh(ctx, c)
			c.release()
		}
		if err != nil {
			return nil, fmt.Errorf("the MCP server %s is not available: %s", s.name, s.bridge.explain(err))
		}
	}
	known := s.catalog.Load()
	if t := known.offered[name]; t != nil {
		return t, nil
	} else if why := known.withheld[name]; why != nil {
		return nil, fmt.Errorf("%w. Carry on without it", why)
	}
	return nil, fmt.Errorf("the MCP server %s does not offer it now. Carry on without it", s.name)
}

func (c *conn) call(ctx context.Context, t *tool, p params, header http.Header) (reply, error) {
	if c.stateless() && c.server.config.URL != "" {
		encoded, _ := json.Marshal(p) // the arguments are valid JSON
		for name, value := range mcp.GenerateParamHeaders(&t.original, encoded) {
			header.Set(name, value)
		}
	}
	for round := range maxRounds {
		raw, err := c.request(ctx, mcp.MethodToolsCall, p, header)
		if err != nil {
			if err = c.diagnose(ctx, err); round > 0 {
				err = errors.New(c.server.bridge.explain(err)) // an earlier round has run
			}
			return reply{}, err
		}
		answer := parseReply(raw)
		if answer.ResultType != "input_required" {
			return answer, nil
		} else if len(answer.InputRequests) > 0 {
			return reply{}, errors.New("it asked for input from a person or a model, which this worker cannot give")
		}
		p.RequestState = answer.RequestState
	}
	return reply{}, fmt.Errorf("it asked %d times to be called again", maxRounds)
}

// diagnose retires a connection that a failed call shows to be lost, and tells whether the call can have run.
func (c *conn) diagnose(ctx context.Context, err error) error {
	if refusal, ok := errors.AsType[*statusError](err); ok {
		return c.diagnoseStatus(ctx, refusal)
	} else if _, answered := errors.AsType[*rpcError](err); answered {
		return err
	}
	if _, unsent := errors.AsType[notRun](err); unsent && ctx.Err() == nil && c.wire.GetSessionId() == "" {
		c.retire(err) // an HTTP session may outlive a failure to reach it
	} else if errors.Is(err, errTimedOut) {
		if c.silent.Swap(true) && c.server.config.PerSession { // no listing probes this one
			c.retire(errors.New("it stopped answering"))
		}
	}
	c.server.markStale()
	return err
}

func (s *server) ending(ctx context.Context) string {
	if errors.Is(context.Cause(ctx), errTimedOut) {
		return fmt.Sprintf("timed out after %v", s.config.Timeout)
	}
	return "was cancelled"
}

func (s *server) failure(ctx context.Context, name string, err error) tools.Result {
	const unknown = "It may have run: check its effect before you repeat it."
	_, unsent := errors.AsType[notRun](err)
	answer, answered := errors.AsType[*rpcError](err)
	switch {
	case answered && !unsent:
		return tools.Errorf("%v", answer)
	case unsent && ctx.Err() != nil:
		return tools.Errorf("%s did not run: it %s while waiting for the MCP server %s.", name, s.ending(ctx), s.name)
	case unsent:
		return tools.Errorf("%s did not run: the MCP server %s is not available: %s.\nTry again later.", name, s.name, s.bridge.explain(err))
	case ctx.Err() != nil:
		return tools.Errorf("%s %s. %s", name, s.ending(ctx), unknown)
	}
	return tools.Errorf("%s got no result from the MCP server %s: %s.\n%s", name, s.name, s.bridge.explain(err), unknown)
}

// identify says who calls, in headers and in _meta. Neither is within reach of the model's arguments.
func (s *server) identify(caller Caller, callID string) (http.Header, map[string]any) {
	header := http.Header{"Envworker-Session": {headerValue(caller.Session)}}
	if callID != "" {
		header.Set("Envworker-Call", headerValue(callID))
	}
	metadata := map[string]string{}
	for _, key := range s.config.Metadata {
		if value, ok := caller.Metadata[key]; ok {
			metadata[key] = value
			header.Set(metadataHeader(key), headerValue(value))
		}
	}
	return header, map[string]any{"envworker/session": caller.Session, "envworker/call": callID, "envworker/metadata": metadata}
}

// metadataHeader uses no underscore, since proxies drop headers that have one.
func metadataHeader(key string) string {
	return http.CanonicalHeaderKey("Envworker-Metadata-" + strings.ReplaceAll(declaration.Sanitise(key, len(key)), "_", "-"))
}

// headerValue is the text itself, or =?base64?…?= if a header cannot hold it.
func headerValue(text string) string {
	value, _ := mcp.EncodeHeaderValue(text) // a string always has a form
	return value
}
