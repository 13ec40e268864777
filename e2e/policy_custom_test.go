package e2e

import (
	"context"
	"fmt"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/e2e/standin"
	"github.com/envworker/envworker/tools"
)

func TestPolicyReachesCustomToolsOnBothDrivers(t *testing.T) {
	t.Parallel()
	var runs atomic.Int32
	tickets := server.NewMCPServer("tickets", "1")
	for _, name := range []string{"find", "close", "delete"} {
		tickets.AddTool(mcp.NewTool(name, mcp.WithDescription("A tool.")), func(context.Context, mcp.CallToolRequest) (*mcp.CallToolResult, error) {
			runs.Add(1)
			return mcp.NewToolResultText("ran " + name), nil
		})
	}
	site := httptest.NewServer(server.NewStreamableHTTPServer(tickets))
	t.Cleanup(site.Close)
	hub := rig.NewHub(t)
	m := newManagedRig(t, standin.Options{},
		fmt.Sprintf("sandbox: {warm: 0}\nmcp_servers: {tickets: {url: %q}}\ndisabled_tools: [tickets_del*, bash]", site.URL), hub.Env()...).start()
	stack := &rig.Stack{Hub: hub, Worker: m.worker}

	const entry = "{type: custom, name: tickets_%s, description: d, input_schema: {type: object}}"
	s := policySession(t, stack, policyJSON(t, fmt.Sprintf("["+entry+", "+entry+"]", "find", "delete")), nil)
	policyWantOffer(t, s, "", "tickets_find")
	policyWantResult(t, s.Tool("tickets_find", rig.Input{}), false, "ran find")
	policyWantResult(t, s.Tool("tickets_close", rig.Input{}), true, "does not enable tickets_close")
	policyWantResult(t, s.Tool("tickets_delete", rig.Input{}), true, "disabled_tools")

	s = policySession(t, stack, policyJSON(t, "["+fmt.Sprintf(entry, "close, permission_policy: {type: always_ask}")+"]"), nil)
	held := s.Begin(tools.Call{ID: "held", Name: "tickets_close"})
	rig.Eventually(t, "the call to be held", func() bool { return s.Confirm(t.Context(), "held", false, "not today") == nil })
	policyWantResult(t, held(), true, "not today")

	managed := m.session(t, standin.Spec{})
	managed.Start(standin.Use{Name: "tickets_close", Permission: "deny"})
	refused, allowed := managed.Start(standin.Use{Name: "tickets_close", Permission: "ask"}), managed.Start(standin.Use{Name: "tickets_find", Permission: "ask"})
	managed.fails(managed.beside("true"), "disabled_tools") // by which time the worker has seen them
	if !allowed.Open() {
		t.Error("a call was answered before it was allowed")
	}
	refused.Confirm(false)
	allowed.Confirm(true)
	managed.gives(allowed, "ran find")
	managed.gives(managed.Start(standin.Use{Name: "tickets_close"}), "ran close")
	managed.fails(managed.Start(standin.Use{Name: "tickets_delete"}), "disabled_tools")
	if runs.Load() != 3 {
		t.Errorf("the server ran %d calls", runs.Load())
	}
}
