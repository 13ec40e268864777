//go:build linux

package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/e2e/standin"
	"github.com/envworker/envworker/link"
	"github.com/envworker/envworker/tools"
)

// lineup is every way to both workers, whose sessions can reach a site, and see some source code at $SOURCE.
type lineup struct {
	*site
	ours *ours
	ways []way
}

const (
	secret = "c2b7f0e15a9d4e6b8f3a71d0"
	// The site's addresses, for a shell. $VAULT is the host that gets $TOKEN.
	plainURL, secureURL, secretURL = "http://$HOST:$HTTP", "https://$HOST:$HTTPS", "https://$VAULT:$HTTPS"
	lineupConfig                   = `
sandbox:
  mounts: {/source: "$SOURCE"}
  env: {SOURCE: /source, HOST: site.example.com, VAULT: vault.example.com, HTTP: "$HTTP", HTTPS: "$HTTPS", GREETER: "$GREETER"}
  network:
    allow: ["site.example.com:$HTTP", "site.example.com:$HTTPS", "site.example.com:$GREETER", "vault.example.com:$HTTPS"]
    hosts: {site.example.com: 127.0.0.1, vault.example.com: 127.0.0.1}
    ca_file: $CURL_CA_BUNDLE
  secrets: {TOKEN: {value: {env: BENCH_SECRET}, hosts: ["vault.example.com:$HTTPS"]}}
mcp_servers:
  http: {url: "http://127.0.0.1:$HTTP/mcp"}
  stdio: {command: ["$SELF", ` + asMCPServer + `], user: root}
web_search: {url: "http://127.0.0.1:$HTTP/search"}
`
)

func (b *bench) startLineup() *lineup {
	l := &lineup{site: b.startSite()}
	vars := map[string]string{
		"SOURCE": goSource("runtime"), "SELF": must(os.Executable()), "HOST": "127.0.0.1", "VAULT": "127.0.0.1", "TOKEN": secret,
		"HTTP": port(l.plain.Listener), "HTTPS": port(l.secure.Listener), "GREETER": port(l.greeter),
		"CURL_CA_BUNDLE": b.caFile(l.secure),
	}
	l.ours = b.startOurs(os.Expand(lineupConfig, func(name string) string { return vars[name] }))
	var env []string
	for name, value := range vars {
		env = append(env, name+"="+value)
	}
	_, official := b.startOfficial(env...)

	var custom []tools.Definition
	listed := []rig.Input{{"type": "agent_toolset_20260401"}} // which has the web tools
	for _, name := range []string{"http_text", "stdio_text"} {
		custom = append(custom, tools.Definition{Name: name, Description: "Returns text.", InputSchema: json.RawMessage(`{"type": "object"}`)})
		listed = append(listed, rig.Input{"type": "custom", "name": name, "description": "Returns text.", "input_schema": rig.Input{"type": "object"}})
	}
	spec := link.SessionSpec{Tools: must(json.Marshal(listed))}
	l.ways = []way{b.managedWay(viaManaged, l.ours.service, standin.Spec{CustomTools: custom}),
		b.hubWay(l.ours.Hub, spec), b.hubMCPWay(l.ours.Hub, spec), official}
	return l
}

func (l *lineup) only(names ...string) []way {
	return slices.DeleteFunc(slices.Clone(l.ways), func(w way) bool { return len(names) > 0 && !slices.Contains(names, w.name) })
}

func download(url string, size int) use {
	return bash(fmt.Sprintf(`curl -fsS -o /dev/null -w '%%{size_download} bytes' -H "Authorization: Bearer $TOKEN" %s/bytes/%d`, url, size),
		fmt.Sprint(size, " bytes"))
}

func connect(times int) use {
	return bash(fmt.Sprintf(`n=0; while ((n < %d)) && read -r </dev/tcp/$HOST/$GREETER; do ((++n)); done; echo $n greetings`, times),
		fmt.Sprint(times, " greetings"))
}

// A toolJob is one call, at a usual size and at ten times that.
type toolJob struct {
	name, what string
	usual      int
	unit       func(int) string
	// script runs first, in the directory that the size names, with the size in $N.
	script string
	use    func(c turn) use
	// ways is empty for all of them.
	ways []string
}

// turn is what a call can depend on.
type turn struct {
	*lineup
	size, round int
}

func (t turn) path(name string) string { return filepath.Join(fmt.Sprint(t.size), name) }

func toolJobs() (jobs []job) {
	const (
		fill    = `yes 'The quick brown fox jumps over the lazy dog.' | head -c $N >text; echo mark-0 >>text`
		foreign = `yes 'Größenwahn, 速い茶色の狐, быстрая лиса 🦊' | head -c $N >text`
		sources = `for i in $(seq $N); do cp -R "$SOURCE/." $i; done`
		tiny    = `for ((i = 0; i < N; i++)); do ((i % 20)) || mkdir $((i / 20)); echo "item $i" >$((i / 20))/$i.txt; done`
	)
	copies := func(n int) string { return fmt.Sprint(n, "x Go's runtime/") }
	cat := func(want string) func(turn) use { return func(t turn) use { return bash("cat "+t.path("text"), want) } }
	search := func(tool, pattern, want string) func(turn) use {
		return func(t turn) use { return use{tool, rig.Input{"pattern": pattern, "path": t.path("")}, want} }
	}
	grep := func(name, pattern string) toolJob {
		return toolJob{"grep-" + name, "grep `" + pattern + "`", 1, copies, sources, search("grep", pattern, ".go:"), nil}
	}
	mcpText := func(name, what, server string, usual int) toolJob {
		return toolJob{name, what, usual, byteCount, "", func(t turn) use { return use{server + "_text", rig.Input{"size": t.size}, "The quick"} },
			[]string{viaManaged, viaHub, viaHubMCP}}
	}
	network := func(name, what string, usual int, unit func(int) string, call func(int) use) toolJob {
		return toolJob{name, what, usual, unit, "", func(t turn) use { return call(t.size) }, []string{viaManaged, viaOfficial}}
	}
	for _, t := range []toolJob{
		{"bash-output", "bash, with output", 2500, byteCount, fill, cat("mark-0"), nil},
		{"bash-unicode", "bash, with output that is not ASCII", 2500, byteCount, foreign, cat("лиса"), nil},
		{"bash-spill", "bash, with output that spills", 3e6, byteCount, fill, cat("saved to: "), nil},
		{"bash-spill-unicode", "The same, not ASCII", 3e6, byteCount, foreign, cat("saved to: "), nil},
		{"bash-script", "bash, with a long command", 10_000, byteCount, "", func(t turn) use {
			return bash("wc -c <<'END'\n"+prose(t.size-1)+"\nEND", fmt.Sprint(t.size))
		}, nil},
		{"bash-programs", "bash, starting programs", 20, count, "", func(t turn) use {
			return bash(fmt.Sprintf("for i in {1..%d}; do /bin/true; done; echo ran", t.size), "ran")
		}, nil},
		{"read-whole", "read a whole file", 8000, byteCount, fill, func(t turn) use {
			return use{"read", rig.Input{"file_path": t.path("text")}, "mark-0"}
		}, nil},
		{"read-range", "read the last ten lines", 300_000, func(n int) string { return count(n) + " lines" }, "seq $N >text", func(t turn) use {
			return use{"read", rig.Input{"file_path": t.path("text"), "view_range": []int{t.size - 9, t.size}}, fmt.Sprint(t.size)}
		}, nil},
		{"read-image", "read a PNG", 200_000, func(n int) string { return count(n) + " pixels" }, "curl -fsSo image.png " + plainURL + "/image/$N",
			func(t turn) use { return use{"read", rig.Input{"file_path": t.path("image.png")}, "<image>"} }, nil},
		{"write", "write", 20_000, byteCount, "", func(t turn) use {
			return use{"write", rig.Input{"file_path": t.path("text"), "content": prose(t.size)}, fmt.Sprint(t.size)}
		}, nil},
		{"edit", "edit", 20_000, byteCount, fill, func(t turn) use {
			return use{"edit", rig.Input{"file_path": t.path("text"), "old_string": fmt.Sprint("mark-", t.round), "new_string": fmt.Sprint("mark-", t.round+1)}, "text"}
		}, nil},
		{"glob-source", "glob `**/*_test.go`", 1, copies, sources, search("glob", "**/*_test.go", "_test.go"), nil},
		{"glob-tiny", "glob `**/*7.txt` over tiny files", 4000, fileCount, tiny, search("glob", "**/*7.txt", "7.txt"), nil},
		grep("literal", "func gcStart"),
		grep("no-literal", `[A-Z]{5}[0-9]{3}\b`),
		grep("any-case", "(?i)write barrier buffer"),
		grep("alternation", "deadlock|starvation|livelock"),
		grep("many-matches", "return"),
		{"grep-tiny", "grep `item 77$` over tiny files", 4000, fileCount, tiny, search("grep", "item 77$", "77.txt"), nil},
		{"web-fetch", "web_fetch a page", 30_000, byteCount, "", func(t turn) use {
			return use{"web_fetch", rig.Input{"url": fmt.Sprintf("http://site.example.com:%s/page/%d", port(t.plain.Listener), t.size)}, "The quick"}
		}, []string{viaHub, viaHubMCP}},
		{"web-search", "web_search", 20, func(n int) string { return count(n) + " hits" }, "", func(t turn) use {
			return use{"web_search", rig.Input{"query": fmt.Sprint(t.size)}, "/hit/0"}
		}, []string{viaHub, viaHubMCP}},
		mcpText("mcp-http", "An MCP tool over HTTP", "http", 5000),
		mcpText("mcp-stdio", "An MCP tool over stdio", "stdio", 5000),
		mcpText("mcp-spill", "An MCP tool whose result spills", "http", 300_000),
		network("egress-plain", "Download", 50e6, byteCount, func(n int) use { return download(plainURL, n) }),
		network("egress-tls", "Download over TLS", 50e6, byteCount, func(n int) use { return download(secureURL, n) }),
		network("egress-secret", "Download from a secret's host, masked", 50e6, byteCount, func(n int) use { return download(secretURL, n) }),
		network("egress-connect", "New connections, one by one", 100, count, connect),
	} {
		jobs = append(jobs, job{t.name, t.run})
	}
	return jobs
}

func (t toolJob) run(b *bench) {
	l, usual := b.startLineup(), t.usual
	ways := l.only(t.ways...)
	var agents []*agent
	for _, w := range ways {
		agents = append(agents, w.prepared(fmt.Sprintf("for N in %d %d; do mkdir $N; cd $N\n%s\ncd ..; done", usual, 10*usual, t.script)))
	}
	l.ours.settle()
	b.grow(t.what, usual, t.unit, func(size int) map[string]timer {
		timers := map[string]timer{}
		for i, a := range agents {
			next := turn{l, size, 0}
			timers[ways[i].name] = func() time.Duration {
				defer func() { next.round++ }()
				return a.do(t.use(next))
			}
		}
		return timers
	})
}
