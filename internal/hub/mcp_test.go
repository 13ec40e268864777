package hub_test

import (
	"context"
	"encoding/json"
	"net/http"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/envworker/envworker/internal/linktest"
)

func TestTheOfficialMCPClient(t *testing.T) {
	t.Parallel()
	for _, version := range []string{"2026-07-28", "2025-11-25", "2025-06-18", "2025-03-26"} {
		t.Run(version, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, newConfig())
			client, err := linktest.DialMCP(t, f.session.URL()+"/mcp", apiToken, version)
			must(t, err)
			want(t, client.InitializeResult().ProtocolVersion, version)
			asJSON := func(value any, err error) string {
				t.Helper()
				must(t, err)
				data, _ := json.Marshal(value)
				return string(data)
			}
			call := func(name, input string) string {
				t.Helper()
				return asJSON(client.CallTool(t.Context(), &mcp.CallToolParams{Name: name, Arguments: json.RawMessage(input)}))
			}
			want(t, asJSON(client.ListTools(t.Context(), nil)), `"name":"echo"`, `"description":"Does echo"`, `"additionalProperties":true`)
			want(t, call("echo", `{"n":9007199254740993123}`), `{\"n\":9007199254740993123}`)
			want(t, call("media", "{}"), `{"type":"image","mimeType":"image/png","data":"cG5n"}`, `"mimeType":"application/pdf","blob":"cGRm"`)
			want(t, call("nothing", "{}"), "unknown tool", `"isError":true`)

			ctx, giveUp := context.WithCancel(t.Context())
			go func() { _, _ = client.CallTool(ctx, &mcp.CallToolParams{Name: "wait"}) }()
			linktest.Eventually(t, "the call has started", func() bool { return len(f.worker.Waiting()) == 1 })
			giveUp()
			linktest.Eventually(t, "the call is cancelled", func() bool { return len(f.worker.Waiting()) == 0 })

			f.stopHub()
			f.startHub()
			must(t, f.session.UpdateTools(t.Context(), json.RawMessage(`["big"]`)))
			want(t, asJSON(client.ListTools(t.Context(), nil)), `"name":"big"`)
			want(t, call("big", "3"), `\u003c\u003c\u003c`)

			must(t, f.session.Delete(t.Context()))
			if _, err := linktest.DialMCP(t, f.session.URL()+"/mcp", apiToken, version); err == nil {
				t.Error("connected to a session that has gone")
			}
		})
	}
}

func TestMalformedMCP(t *testing.T) {
	t.Parallel()
	f := newFixture(t, newConfig())
	header := http.Header{"Authorization": {"Bearer " + apiToken}, "Content-Type": {"application/json"}}
	for _, body := range []string{
		"", "{", `{"jsonrpc":"2.0","id":1,"method":"dance"}`, `{"jsonrpc":"2.0","id":1,"method":"tools/call"}`,
		`{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":7}}`,
	} {
		want(t, f.askWith(header, "POST $S/mcp", body), "rror")
	}
	want(t, f.askWith(header, "GET $S/mcp", ""), "405")
}
