//go:build linux

package main

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/mark3labs/mcp-go/client"
	"github.com/mark3labs/mcp-go/client/transport"
	"github.com/mark3labs/mcp-go/mcp"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/e2e/standin"
	"github.com/envworker/envworker/link"
	"github.com/envworker/envworker/tools"
)

const callTimeout = 5 * time.Minute

// A use is a call of a tool, with text that its result must have. A block that is not text reads as its type.
type use struct {
	tool  string
	input rig.Input
	want  string
}

func bash(command, want string) use { return use{"bash", rig.Input{"command": command}, want} }

var trivial = bash("echo hi", "hi")

// agent is one session, as its control plane sees it.
type agent struct {
	id   string
	ctx  context.Context
	call func(context.Context, use) (tools.Result, error)
	end  func()
}

// try returns the result's text, and how long it took to come.
func (a *agent) try(u use) (text string, took time.Duration, err error) {
	ctx, cancel := context.WithTimeout(a.ctx, callTimeout)
	defer cancel()
	var result tools.Result
	took = timed(func() { result, err = a.call(ctx, u) })
	text = result.Text()
	for _, block := range result.Content {
		if block.Type != "text" {
			text += "<" + block.Type + ">"
		}
	}
	if err == nil && (result.IsError || !strings.Contains(text, u.want)) {
		err = fmt.Errorf("%s %.200s should give %q, and gave %.1000q", u.tool, u.input.JSON(), u.want, text)
	}
	return text, took, err
}

func (a *agent) do(u use) time.Duration {
	_, took, err := a.try(u)
	return must(took, err)
}

func (a *agent) timer(u use) timer { return func() time.Duration { return a.do(u) } }

// A way makes sessions. Its name is a column of the wide table.
type way struct {
	name string
	open func() (*agent, error)
}

// The ways to a worker.
const (
	viaManaged  = "Managed Agents"
	viaHub      = "Hub"
	viaHubMCP   = "Hub's MCP"
	viaHost     = "On the host"
	viaOfficial = "Official"
)

// once times a new session from its creation to its first result, and ends it.
func (w way) once(u use) (time.Duration, error) {
	start := time.Now()
	a, err := w.open()
	if err != nil {
		return 0, err
	}
	defer a.end()
	_, _, err = a.try(u)
	return time.Since(start), err
}

// prepared returns a session that has run a script.
func (w way) prepared(script string) *agent {
	a := must(w.open())
	a.do(bash("bash -e <<'END' && sync -f . && echo prepared\n"+script+"\nEND", "prepared"))
	return a
}

func (b *bench) managedAgent(session *standin.Session) *agent {
	return &agent{id: session.ID, ctx: b.ctx, end: session.Terminate, call: func(ctx context.Context, u use) (tools.Result, error) {
		return session.Call(ctx, u.tool, u.input)
	}}
}

func (b *bench) managedWay(name string, service *standin.Service, spec standin.Spec) way {
	return way{name, func() (*agent, error) { return b.managedAgent(service.NewSession(spec)), nil }}
}

func (b *bench) hubWay(hub *rig.Hub, spec link.SessionSpec) way {
	return way{viaHub, func() (*agent, error) {
		session, err := hub.Client.Create(b.ctx, link.CreateRequest{SessionSpec: spec})
		if err != nil {
			return nil, err
		}
		return &agent{
			id: session.ID, ctx: b.ctx,
			end: func() { _ = session.Delete(b.ctx) }, // or else the purge does
			call: func(ctx context.Context, u use) (tools.Result, error) {
				return session.Call(ctx, tools.Call{Name: u.tool, Input: u.input.JSON()})
			},
		}, nil
	}}
}

// hubMCPWay makes sessions at the hub, and calls their tools as an MCP client.
func (b *bench) hubMCPWay(hub *rig.Hub, spec link.SessionSpec) way {
	return way{viaHubMCP, func() (*agent, error) {
		a, err := b.hubWay(hub, spec).open()
		if err != nil {
			return nil, err
		}
		peer, err := client.NewStreamableHttpClient(hub.Client.Session(a.id).URL()+"/mcp",
			transport.WithHTTPHeaders(map[string]string{"Authorization": "Bearer " + hub.APIToken}))
		if err != nil {
			return nil, err
		}
		b.Cleanup(func() { peer.Close() })
		a.call = func(ctx context.Context, u use) (result tools.Result, err error) {
			reply, err := peer.CallTool(ctx, mcp.CallToolRequest{Params: mcp.CallToolParams{Name: u.tool, Arguments: u.input}})
			if err != nil {
				return result, err
			}
			result.IsError = reply.IsError
			for _, content := range reply.Content {
				switch content := content.(type) {
				case mcp.TextContent:
					result.Content = append(result.Content, tools.Block{Type: "text", Text: content.Text})
				case mcp.ImageContent:
					result.Content = append(result.Content, tools.Block{Type: "image"})
				}
			}
			return result, nil
		}
		if err = peer.Start(b.ctx); err == nil {
			_, err = peer.Initialize(b.ctx, mcp.InitializeRequest{})
		}
		return a, err
	}}
}
