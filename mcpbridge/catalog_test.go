package mcpbridge

import (
	"fmt"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/envworker/envworker/internal/declaration"
	"github.com/envworker/envworker/internal/mcptest"
)

func listing(t *testing.T, list func(cursor string) string) Server {
	return Server{URL: serve(t, (&mcptest.Server{List: list}).Streamable())}
}

func offering(t *testing.T, items ...string) Server {
	return listing(t, func(string) string { return mcptest.Listing(items...) })
}

func named(names ...string) (items []string) {
	for _, name := range names {
		items = append(items, mcptest.Tool(name))
	}
	return items
}

func TestPages(t *testing.T) {
	t.Parallel()
	page := func(next string, names ...string) string {
		return fmt.Sprintf(`{"tools":[%s],"nextCursor":%q}`, strings.Join(named(names...), ","), next)
	}
	h := startAll(t, map[string]Server{
		"paged": listing(t, func(cursor string) string {
			return map[string]string{"": page("2", "a", "b"), "2": page("3", "c", "d"), "3": page("", "e")}[cursor]
		}),
		"stuck": listing(t, func(string) string { return page("same", "a", "b") }),
		"endless": listing(t, func(cursor string) string {
			n, _ := strconv.Atoi(cursor)
			return page(strconv.Itoa(n+1), slices.Repeat([]string{"a"}, 500)...)
		}),
	})
	equal(t, strings.Join(h.names(), " "), "endless_a paged_a paged_b paged_c paged_d paged_e stuck_a stuck_b")
	contains(t, h.log(), `repeats a cursor, so it may be incomplete" mcp_server=stuck`, `only the first 2000 are read" mcp_server=endless`)
}

func TestAChangeAnnouncedInMidCall(t *testing.T) {
	eachTransport(t, func(t *testing.T, server Server) {
		h := start(t, server)
		h.gives("s_grow", "")
		h.awaitTool("s_grown")
		h.gives("s_grown", "", "ran grown")
	})
}

func TestEndlessAnnouncementsAreRateLimited(t *testing.T) {
	t.Parallel()
	mock := &mcptest.Server{Chatty: true}
	began := time.Now()
	start(t, Server{URL: serve(t, mock.Legacy()) + "/sse"})
	eventually(t, "six listings", func() bool { return mock.Count("tools/list") >= 6 })
	if took := time.Since(began); took < time.Second {
		t.Errorf("six listings took only %v", took)
	}
}

func TestOneBadToolSpoilsNoOther(t *testing.T) {
	t.Parallel()
	with := func(name, schema string) string { return fmt.Sprintf(`{"name":%q,"inputSchema":%s}`, name, schema) }
	h := start(t, offering(t, mcptest.Tool("plain"),
		with("union", `{"type":"object","properties":{"a":{"type":"string"},"b":{"type":"string"}},"oneOf":[{"required":["a"]},{"required":["b"]}]}`),
		with("echo", `{"type":"object","properties":{"ids[]":{"type":"array","maximum":1234567890123456789}}}`),
		with("dialect", `{"$schema":"http://json-schema.org/draft-07/schema#","type":"object"}`),
		with("remote", `{"properties":{"a":{"$ref":"https://schemas.invalid/a.json"}}}`), with("scalar", `{"type":"string"}`), with("number", `7`),
		`{"name":"odd","description":7,"title":"Odd one"}`, `{"name":"task","execution":{"taskSupport":"required"}}`, `null`, `{"name":3}`))
	equal(t, strings.Join(h.names(), " "), "s_dialect s_echo s_odd s_plain s_union")
	for _, tool := range h.Tools() {
		equal(t, fmt.Sprint(declaration.Check(tool)), "[]")
	}
	contains(t, h.log(), `tool \"remote\"`, `tool \"scalar\"`, `tool \"number\"`, `tool \"task\"`, "has no name")
	contains(t, string(h.Tools()[1].InputSchema), `"ids":{"type":"array","maximum":1234567890123456789}`)
	equal(t, h.Tools()[2].Description, "Odd one")
	contains(t, h.Tools()[4].Description, "Give a; or b.")
	equal(t, h.gives("s_echo", `{"ids":[1234567890123456789]}`), `{"ids[]":[1234567890123456789]}`)
	h.fails("s_scalar", "", "does not describe an object")
}

func TestNamesAreValidDistinctStableAndRouteBack(t *testing.T) {
	t.Parallel()
	long := strings.Repeat("n", 129)
	originals := []string{"docs.get", "docs_get", "bash", "fetch", long + "1", long + "2", "api_get", "日本語", "_x"}
	servers := map[string]Server{}
	for _, name := range []string{"web", "web_api", "mcp"} {
		servers[name] = offering(t, named(append(originals, "get")...)...)
	}
	h := startAll(t, servers)
	reached := map[string]bool{}
	for _, name := range h.names() {
		equal(t, declaration.ValidName(name), true)
		server, _ := h.ServerOf(name)
		reached[server+" "+h.gives(name, "")] = true
	}
	equal(t, len(reached), len(servers)*(len(originals)+1))
	// Agents store these names, so they must stay as they are.
	contains(t, fmt.Sprint(h.names())+" ", " web_docs_get ", " web_docs_get_d709c9f6 ", " web_bash ", " web_fetch_e7d3799e ", " web_api_get ")
	_, ours := h.ServerOf("web_fetch")
	equal(t, ours, false)
}

func TestAnyToolGetsAValidNameOfItsServer(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(t *rapid.T) {
		name := rapid.OneOf(rapid.SampledFrom([]string{"web", "mcp", "ant"}), rapid.StringMatching(`[b-z-][a-z0-9-]{0,39}`)).Draw(t, "server")
		original := rapid.OneOf(rapid.StringN(1, 200, -1), rapid.StringMatching(`(_|x_|fetch|\.){1,3}`)).Draw(t, "tool")
		servers := map[string]Server{name: {URL: "http://127.0.0.1"}}
		if len(name) < 30 {
			servers[name+"_x"] = servers[name]
		}
		b, err := New(servers, slog.Default())
		if err != nil {
			t.Fatal(err)
		}
		declared := b.servers[name].toolName(original)
		if owner, _ := b.ServerOf(declared); !declaration.ValidName(declared) || owner != name {
			t.Fatalf("%q belongs to %q", declared, owner)
		}
	})
}

func TestAllowDenyAndDescriptions(t *testing.T) {
	t.Parallel()
	mock := &mcptest.Server{List: func(string) string {
		return mcptest.Listing(named("get_a", "get_salary", "get_b", "get_x/delete", "put", "search")...)
	}}
	url := serve(t, mock.Streamable())
	h := startAll(t, map[string]Server{
		"s":    {URL: url, Allow: []string{"get_*", "search", "serach"}, Deny: []string{"get_salary", "*delete", "s_get_b"}, Descriptions: map[string]string{"search": "Ours."}},
		"none": {URL: url, Allow: []string{}},
	})
	equal(t, strings.Join(h.names(), " "), "s_get_a s_search")
	equal(t, h.Tools()[1].Description, "Ours.")
	for _, name := range []string{"s_get_salary", "s_put", "s_get_b", "s_get_x_delete_" + declaration.Digest("get_x/delete"), "none_search"} {
		h.fails(name, "", "does not allow it")
	}
	equal(t, mock.Count("tools/call"), 0)
	contains(t, h.log(), `names \"serach\"`)
	equal(t, strings.Count(h.log(), "level=WARN"), 1)
}

func TestCallsGoOnThroughReloads(t *testing.T) {
	t.Parallel()
	mock := new(mcptest.Server)
	server := Server{URL: serve(t, mock.Streamable()), Concurrency: 1}
	h := start(t, server)
	var calls sync.WaitGroup
	for range 4 {
		calls.Go(func() {
			for range 25 {
				h.gives("s_echo", "")
			}
		})
	}
	for i := range 10 {
		eventually(t, "more calls", func() bool { return mock.Count("echo") >= 5*i })
		server.Timeout += time.Minute
		must(t, h.Reload(map[string]Server{"s": server}))
	}
	calls.Wait()
	equal(t, mock.Count("echo"), 100)
}

func TestReload(t *testing.T) {
	t.Parallel()
	kept, changed := new(mcptest.Server), new(mcptest.Server)
	servers := map[string]Server{"kept": {URL: serve(t, kept.Streamable())}, "s": {URL: serve(t, changed.Streamable())}, "old": stdioServer("plain")}
	h := startAll(t, servers)
	waiting := h.begin("s_wait", "")
	h.awaitCount("wait", 1)
	if h.Reload(map[string]Server{"bad name": servers["kept"]}) == nil {
		t.Error("a bad name is taken")
	}
	h.gives("old_echo", "")

	must(t, h.Reload(map[string]Server{"kept": servers["kept"], "s": {URL: servers["s"].URL, Deny: []string{"echo"}}, "new": stdioServer("plain")}))
	contains(t, fmt.Sprint(h.names()), "s_big")
	lacks(t, fmt.Sprint(h.names()), "old_")
	h.fails("s_echo", "", "does not allow it")
	h.fails("old_echo", "", "No MCP server")
	_, ours := h.ServerOf("old_echo")
	equal(t, ours, true)
	h.gives("new_echo", "")
	changed.Release()
	expect(t, <-waiting, false, "ran wait")
	eventually(t, "the end of the old session", func() bool { return changed.Count("DELETE") == 1 })
	equal(t, kept.Count("initialize"), 1)
}
