package config

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestMCPServersThatCannotWork(t *testing.T) {
	for server, want := range map[string]string{
		`s:`:                                                    "either a command",
		`s: {}`:                                                 "either a command",
		`s: {command: [a], url: "http://h"}`:                    "either a command",
		`s: {command: "a b"}`:                                   "expected a list",
		`s: {command: [""]}`:                                    "name a program",
		`a.b: {command: [a]}`:                                   "cannot begin the names of tools",
		`mcp_: {command: [a]}`:                                  "reserves",
		`s: {url: "ws://h"}`:                                    "url must be like",
		`s: {url: "https://me:pw@h"}`:                           "url must be like",
		`s: {url: "http://h", env: {A: b}}`:                     "for a server with a command",
		`s: {command: [a], headers: {A: b}}`:                    "for a server with a url",
		`s: {url: "http://h", headers: {"A B": c}}`:             "not the name of a header",
		`s: {url: "http://h", headers: {A: "b\nc"}}`:            "line break",
		`s: {url: "http://h", headers: {A: b, a: c}}`:           "set twice",
		`s: {url: "http://h", headers: {envworker-session: b}}`: "sets the header",
		`s: {url: "http://h", headers: {Idempotency-Key: b}}`:   "every call a repeat",
		`s: {url: "http://h", bearer_token: text}`:              "{env: NAME}",
		`s: {url: "http://h", bearer_token: {env: A}, headers: {authorization: b}}`: "keep one",
		`s: {url: "http://h", oauth: {client_id: a}}`:                               "token_url",
		`s: {url: "http://h", metadata: [a_b, a.b]}`:                                "share the header",
		`s: {url: "http://h", descriptions: {a: " "}}`:                              "is empty",
	} {
		_, err := Parse("c.yaml", []byte("mcp_servers:\n  "+server))
		if err == nil || !strings.Contains(err.Error(), want) || !strings.HasPrefix(err.Error(), "c.yaml:2:") {
			t.Errorf("%s gave %v; want %q", server, err, want)
		}
	}
}

func TestMCPSecretsAreReadAsTheyAreNow(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("TEAM", "agents")
	config, err := Parse(filepath.Join(dir, "c.yaml"), []byte(`mcp_servers:
  a: {url: "http://h", bearer_token: {file: token}, headers: {X-Team: {env: TEAM}}}
  b: {command: [bin/server, ./arg], env: {PORT: 80}}`))
	if err != nil {
		t.Fatal(err)
	}
	if _, err := config.MCP(); err == nil || !strings.Contains(err.Error(), "c.yaml:2:") {
		t.Errorf("a missing file gave %v", err)
	}
	_ = os.WriteFile(filepath.Join(dir, "token"), []byte("\ufeffone\r\n"), 0o600)
	servers, err := config.MCP()
	if a := servers["a"]; err != nil || a.Headers["Authorization"] != "Bearer one" || a.Headers["X-Team"] != "agents" {
		t.Fatalf("got %v, %v", a.Headers, err)
	}
	if b := servers["b"]; strings.Join(b.Command, " ") != dir+"/bin/server ./arg" || b.Env["PORT"] != "80" {
		t.Errorf("got %q, %v", b.Command, b.Env)
	}
	_ = os.WriteFile(filepath.Join(dir, "token"), []byte("Bearer two"), 0o600)
	if a, err := servers["a"].Reread(); err != nil || a.Headers["Authorization"] != "Bearer two" || strings.Join(a.Secrets, " ") != "Bearer two agents" {
		t.Errorf("got %v, %q, %v", a.Headers, a.Secrets, err)
	}
}
