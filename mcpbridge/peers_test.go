package mcpbridge

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/envworker/envworker/internal/declaration"
)

// npmServer keeps the test's user, since the checkout may be closed to others.
func npmServer(t *testing.T, name string, args ...string) Server {
	path, _ := filepath.Abs("../e2e/npm/node_modules/.bin/mcp-server-" + name)
	if _, err := os.Stat(path); err != nil {
		t.Fatalf("%v; run make e2e/npm/node_modules", err)
	}
	return Server{Command: append([]string{path}, args...), User: "root"}
}

// listenOnLoopback makes a Node server take a free port on loopback, and print it.
const listenOnLoopback = `data:text/javascript,import net from "node:net"; const listen = net.Server.prototype.listen;
net.Server.prototype.listen = function() { return listen.call(this, 0, "127.0.0.1", () => console.log("port", this.address().port)) }`

func everythingOverHTTP(t *testing.T, transport, path string) Server {
	cmd := exec.Command("node", append([]string{"--import", listenOnLoopback}, npmServer(t, "everything", transport).Command...)...)
	stdout, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	for lines := bufio.NewScanner(stdout); lines.Scan(); {
		if port, ok := strings.CutPrefix(lines.Text(), "port "); ok {
			go func() { _, _ = io.Copy(io.Discard, stdout) }()
			return Server{URL: "http://127.0.0.1:" + port + path}
		}
	}
	t.Fatal("server-everything did not start")
	return Server{}
}

func TestServerEverything(t *testing.T) {
	t.Parallel()
	for name, server := range map[string]func(*testing.T) Server{
		"stdio": func(t *testing.T) Server { return npmServer(t, "everything", "stdio") },
		"http":  func(t *testing.T) Server { return everythingOverHTTP(t, "streamableHttp", "/mcp") },
		"sse":   func(t *testing.T) Server { return everythingOverHTTP(t, "sse", "/sse") },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := start(t, server(t))
			h.gives("s_get-sum", `{"a":2,"b":3}`, "is 5")
			h.fails("s_get-sum", `{"a":"x"}`, "Invalid")
			equal(t, strings.Count(h.gives("s_echo", fmt.Sprintf(`{"message":%q}`, strings.Repeat("y", 300_000))), "y"), 300_000)
			equal(t, h.call("s_get-tiny-image", "").Content[1].Type, "image")
			h.gives("s_get-resource-links", `{"count":2}`, "demo://resource/dynamic/text/2")
			h.gives("s_get-resource-reference", `{"resourceType":"Blob"}`, "This is a base64 blob")
			equal(t, strings.Count(h.gives("s_get-structured-content", `{"location":"Chicago"}`), "temperature"), 1)
			h.gives("s_trigger-long-running-operation", `{"duration":0.1,"steps":2}`, "completed")
			for _, tool := range h.Tools() {
				equal(t, fmt.Sprint(declaration.Check(tool)), "[]")
			}
		})
	}
}

func TestServerFilesystem(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	h := start(t, npmServer(t, "filesystem", dir))
	h.gives("s_write_file", fmt.Sprintf(`{"path":"%s/a.txt","content":"héllo\n\"world\"\n"}`, dir))
	h.gives("s_edit_file", fmt.Sprintf(`{"path":"%s/a.txt","edits":[{"oldText":"world","newText":"there"}]}`, dir))
	equal(t, h.gives("s_read_text_file", fmt.Sprintf(`{"path":"%s/a.txt"}`, dir)), "héllo\n\"there\"\n")
	h.fails("s_read_text_file", fmt.Sprintf(`{"path":"%s/absent"}`, dir), "ENOENT")
	equal(t, strings.Contains(h.log(), "level=WARN"), false)
}

// statelessServer is on the official SDK, and refuses the handshake as a server of only the newest protocol does.
func statelessServer() *sdk.Server {
	server := sdk.NewServer(&sdk.Implementation{Name: "modern", Version: "1"}, nil)
	add := func(name string, run func(*sdk.CallToolRequest) string) {
		schema := json.RawMessage(`{"type":"object","properties":{"region":{"type":"string","x-mcp-header":"Region"}}}`)
		server.AddTool(&sdk.Tool{Name: name, InputSchema: schema}, func(_ context.Context, r *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
			return &sdk.CallToolResult{Content: []sdk.Content{&sdk.TextContent{Text: run(r)}}}, nil
		})
	}
	add("echo", func(r *sdk.CallToolRequest) string { return fmt.Sprint(string(r.Params.Arguments), r.Params.Meta) })
	add("grow", func(*sdk.CallToolRequest) string {
		add("grown", func(*sdk.CallToolRequest) string { return "" })
		return "done"
	})
	server.AddReceivingMiddleware(func(next sdk.MethodHandler) sdk.MethodHandler {
		return func(ctx context.Context, method string, r sdk.Request) (sdk.Result, error) {
			if method == "initialize" {
				return nil, fmt.Errorf("this server has no %s", method)
			}
			return next(ctx, method, r)
		}
	})
	return server
}

func serveStatelessStdio() { _ = statelessServer().Run(context.Background(), &sdk.StdioTransport{}) }

func TestTheStatelessProtocol(t *testing.T) {
	t.Parallel()
	overHTTP := func(t *testing.T) Server {
		modern := statelessServer()
		handler := sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server { return modern }, &sdk.StreamableHTTPOptions{Stateless: true})
		return Server{URL: serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			if r.Body = io.NopCloser(bytes.NewReader(body)); bytes.Contains(body, []byte(`"initialize"`)) {
				http.Error(w, "unsupported protocol version", http.StatusBadRequest)
				return
			}
			handler.ServeHTTP(w, r)
		}))}
	}
	for name, server := range map[string]func(*testing.T) Server{"http": overHTTP, "stdio": func(*testing.T) Server { return stdioServer("stateless") }} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := start(t, server(t))
			h.gives("s_echo", `{"region":"é","id":1234567890123456789}`, "1234567890123456789", "envworker/session:one", "protocolVersion:2026-07-28")
			h.gives("s_grow", "")
			h.awaitTool("s_grown")
		})
	}
}
