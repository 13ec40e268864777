package mcpbridge

import (
	"bytes"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"os/signal"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/envworker/envworker/internal/mcptest"
	"github.com/envworker/envworker/tools"
)

// TestMain is also the stdio server.
func TestMain(m *testing.M) {
	switch os.Getenv("TEST_MCP_SERVER") {
	case "":
		_ = flag.Set("test.parallel", "8") // most of these tests wait

		deleteTimeout, patience = time.Minute, time.Minute // a busy host must not pass for a server that does not answer
		goleak.VerifyTestMain(m)
	case "plain":
		new(mcptest.Server).ServeStdio()
	case "stubborn":
		signal.Ignore(syscall.SIGTERM)
		new(mcptest.Server).ServeStdio()
		time.Sleep(10 * time.Minute)
	case "stateless":
		serveStatelessStdio()
	}
}

// stdioServer keeps the test's user, since no other can reach the test's binary.
func stdioServer(kind string) Server {
	self, _ := os.Executable()
	return Server{Command: []string{self}, Env: map[string]string{"TEST_MCP_SERVER": kind}, User: "root"}
}

func serve(t testing.TB, handler http.Handler) string {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

var transports = map[string]func(testing.TB) Server{
	"stdio": func(testing.TB) Server { return stdioServer("plain") },
	"http":  func(t testing.TB) Server { return Server{URL: serve(t, new(mcptest.Server).Streamable())} },
	"sse":   func(t testing.TB) Server { return Server{URL: serve(t, new(mcptest.Server).Legacy()) + "/sse"} },
}

func eachTransport(t *testing.T, test func(*testing.T, Server)) {
	t.Parallel()
	for name, server := range transports {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, server(t))
		})
	}
}

// harness is a running bridge and its log.
type harness struct {
	*Bridge
	t    testing.TB
	stop func()

	logMu  sync.Mutex
	logged bytes.Buffer
}

// start runs one server, named s.
func start(t testing.TB, server Server) *harness { return startAll(t, map[string]Server{"s": server}) }

func startAll(t testing.TB, servers map[string]Server) *harness {
	h := launch(t, servers)
	h.Ready(t.Context())
	return h
}

func launch(t testing.TB, servers map[string]Server) *harness {
	t.Helper()
	h := &harness{t: t}
	var err error
	h.Bridge, err = New(servers, slog.New(slog.NewTextHandler(h, &slog.HandlerOptions{Level: slog.LevelDebug})))
	must(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { _ = h.Run(ctx) })
	h.stop = func() { cancel(); running.Wait() }
	t.Cleanup(func() {
		if h.stop(); t.Failed() {
			t.Logf("the log:\n%.5000s", h.log())
		}
	})
	return h
}

func (h *harness) Write(p []byte) (int, error) {
	h.logMu.Lock()
	defer h.logMu.Unlock()
	return h.logged.Write(p)
}

func (h *harness) log() string {
	h.logMu.Lock()
	defer h.logMu.Unlock()
	return h.logged.String()
}

// awaitLog is for what the supervisor reports, which no call waits for.
func (h *harness) awaitLog(part string) {
	h.t.Helper()
	eventually(h.t, part, func() bool { return strings.Contains(h.log(), part) })
}

func (h *harness) callAs(caller Caller, name, input string) tools.Result {
	return h.Call(context.Background(), tools.Call{ID: "call_1", Name: name, Input: json.RawMessage(input)}, caller)
}

func (h *harness) call(name, input string) tools.Result {
	return h.callAs(Caller{Session: "one"}, name, input)
}

func (h *harness) begin(name, input string) <-chan tools.Result {
	done := make(chan tools.Result, 1)
	go func() { done <- h.call(name, input) }()
	return done
}

// gives expects success, and returns the text.
func (h *harness) gives(name, input string, parts ...string) string {
	h.t.Helper()
	return expect(h.t, h.call(name, input), false, parts...)
}

func (h *harness) fails(name, input string, parts ...string) string {
	h.t.Helper()
	return expect(h.t, h.call(name, input), true, parts...)
}

func (h *harness) whoami(caller Caller) (identity mcptest.Identity) {
	h.t.Helper()
	text := expect(h.t, h.callAs(caller, "s_whoami", `{"_meta":{"envworker/session":"forged"}}`), false)
	must(h.t, json.Unmarshal([]byte(text[max(0, strings.Index(text, "{")):]), &identity))
	return identity
}

// awaitCount waits until the server has had n of something.
func (h *harness) awaitCount(what string, n int) {
	h.t.Helper()
	eventually(h.t, what, func() bool { return h.call("s_count", fmt.Sprintf(`{"of":%q}`, what)).Text() == fmt.Sprint(n) })
}

func (h *harness) names() (names []string) {
	for _, tool := range h.Tools() {
		names = append(names, tool.Name)
	}
	return names
}

func (h *harness) awaitTool(name string) {
	h.t.Helper()
	for changed := h.Changed(); !slices.Contains(h.names(), name); changed = h.Changed() {
		select {
		case <-changed:
		case <-time.After(listEvery - 5*time.Second): // after that, a regular listing would hide a missed notification
			h.t.Fatalf("%s is not among %v", name, h.names())
		}
	}
}

func expect(t testing.TB, result tools.Result, isError bool, parts ...string) string {
	t.Helper()
	if result.IsError != isError {
		t.Errorf("is_error is %v for: %.2000s", result.IsError, result.Text())
	}
	contains(t, result.Text(), parts...)
	return result.Text()
}

func contains(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from: %.2000s", part, text)
		}
	}
}

func lacks(t testing.TB, text, part string) {
	t.Helper()
	if strings.Contains(text, part) {
		t.Errorf("%q is in: %.2000s", part, text)
	}
}

func equal[T comparable](t testing.TB, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("got %.2000s, want %.2000s", fmt.Sprint(got), fmt.Sprint(want))
	}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// alive counts a zombie as gone.
func alive(pid int) bool {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	return err == nil && !bytes.Contains(stat, []byte(") Z "))
}
