package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"

	"github.com/envworker/envworker/internal/audit"
	"github.com/envworker/envworker/internal/egress"
	"github.com/envworker/envworker/internal/toolset"
	"github.com/envworker/envworker/tools"
	"github.com/envworker/envworker/tools/web"
)

const noNetwork = "the operator's sandbox.network.allow lists no host"

// webTools returns those that the worker has, before any tool list.
func (s *Session) webTools() []tools.Definition {
	offered := s.w.webTools()
	if p, err := s.profile(); err != nil || !p.Gate.AllowsAny() {
		for i := range offered {
			offered[i].Description += " No domain is permitted, because " + noNetwork + ", so every call fails."
		}
	}
	return offered
}

func (w *Worker) webTools() []tools.Definition {
	if w.settings.Load().Search == nil {
		return []tools.Definition{web.FetchDefinition()}
	}
	return []tools.Definition{web.FetchDefinition(), web.SearchDefinition()}
}

// webCall is one call of a web tool. It reaches only what both the profile's gate and the agent's lists permit.
type webCall struct {
	tools.Call
	s     *Session
	gate  *egress.Gate
	grant toolset.Grant
	mask  web.Mask
}

func (s *Session) webTool(call tools.Call, grant toolset.Grant) (outsideTool, error) {
	p, err := s.profile()
	if err != nil {
		return nil, err
	}
	settings := s.w.settings.Load()
	if call.Name == web.SearchName && settings.Search == nil {
		return nil, errors.New("this worker does not offer web_search, because its config has no web_search.url")
	}
	c := webCall{Call: call, s: s, gate: p.Gate, grant: grant, mask: s.w.mask}
	return func(ctx context.Context) tools.Result {
		if call.Name == web.SearchName {
			return s.w.masked(c.search(ctx, settings.Search))
		}
		return s.w.masked(c.fetch(ctx))
	}, nil
}

func (c webCall) fetch(ctx context.Context) tools.Result {
	permit := func(target *url.URL) error {
		err := c.permit(target)
		if err != nil {
			c.refuse(target, err)
		}
		return err
	}
	fetcher := web.Fetcher{Dial: c.dial, TLS: c.gate.TLSConfig(), Permit: permit, Mask: c.mask, MaxContentTokens: c.grant.MaxContentTokens}
	return fetcher.Fetch(ctx, c.Input)
}

func (c webCall) search(ctx context.Context, searcher *web.Searcher) tools.Result {
	// A query would leave the network, though none of its results could be shown.
	if err := c.nowhere(); err != nil {
		c.refuse(searcher.Address(), err)
		return tools.Errorf("%v: %v", web.ErrNotAllowed, err)
	}
	if err := c.record(addressOf(searcher.Address()), egress.Event{Rule: "web_search.url"}); err != nil {
		return tools.Errorf("unavailable: %v", err)
	}
	return searcher.Search(ctx, c.Input, web.SearchOptions{Permit: c.permit, Mask: c.mask, Location: c.grant.Location})
}

func (c webCall) nowhere() error {
	if !c.gate.AllowsAny() {
		return errors.New("no domain is permitted: " + noNetwork)
	} else if c.grant.Reach.Nowhere() {
		return toolset.ErrNoDomain
	}
	return nil
}

// permit goes by names alone, and sends nothing.
func (c webCall) permit(target *url.URL) error {
	return cmp.Or(c.grant.Reach.Permit(target), c.gate.Admit(addressOf(target)))
}

func addressOf(target *url.URL) string {
	return net.JoinHostPort(target.Hostname(), cmp.Or(target.Port(), map[string]string{"http": "80", "https": "443"}[target.Scheme]))
}

// dial records the gate's decision before any byte is sent.
func (c webCall) dial(ctx context.Context, _, address string) (net.Conn, error) {
	conn, event := c.gate.Dial(ctx, address)
	err := c.record(address, event)
	switch _, refused := errors.AsType[*egress.Refusal](event.Err); {
	case refused:
		return nil, fmt.Errorf("%w: %w", web.ErrNotAllowed, event.Err)
	case event.Err != nil:
		return nil, fmt.Errorf("%s is allowed, but the connection failed: %w", address, event.Err)
	case err != nil:
		conn.Close()
		return nil, err
	}
	return conn, nil
}

// refuse records why a URL is not reached. If that fails, nothing goes out all the same.
func (c webCall) refuse(target *url.URL, why error) {
	if _, ok := errors.AsType[*egress.Refusal](why); !ok {
		why = &egress.Refusal{Reason: c.mask(why.Error())}
	}
	_ = c.record(addressOf(target), egress.Event{Err: why})
}

func (c webCall) record(address string, event egress.Event) error {
	event.Host, event.Port = c.mask(address), 0 // a page chooses where it redirects
	return c.s.recordEgress(c.s.callEvent(audit.Network, c.Call), event)
}
