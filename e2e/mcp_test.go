package e2e

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/internal/mcptest"
	"github.com/envworker/envworker/tools"
)

const (
	mcpSecret = "key-of-the-desk-server"
	mcpToken  = "token-from-the-login-server"
)

func mcpServe(t *testing.T, handler http.Handler) string {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

func mcpNames(definitions []tools.Definition) (names []string) {
	for _, tool := range definitions {
		if strings.Contains(tool.Name, "_") && !strings.HasPrefix(tool.Name, "web_") {
			names = append(names, tool.Name)
		}
	}
	return names
}

func mcpExpect(t *testing.T, result tools.Result, isError bool, parts ...string) string {
	t.Helper()
	if result.IsError != isError {
		t.Errorf("is_error is %v for: %.2000s", result.IsError, result.Text())
	}
	rig.Contains(t, result.Text(), parts...)
	return result.Text()
}

func mcpSavedTo(t *testing.T, result tools.Result) string {
	t.Helper()
	match := regexp.MustCompile(`saved to: (/\S+) `).FindStringSubmatch(mcpExpect(t, result, false))
	if match == nil || len(result.Text()) > 12_000 {
		t.Fatalf("it was not saved: %.2000s", result.Text())
	}
	return match[1]
}

func TestMCP(t *testing.T) {
	t.Parallel()
	desk, legacy, pidFile := new(mcptest.Server), new(mcptest.Server), filepath.Join(t.TempDir(), "pid")
	login := mcpServe(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"access_token":%q}`, mcpToken)
	}))
	// The user is root because the checkout may be closed to others.
	config := fmt.Sprintf(`sandbox: {%s}
profiles:
  narrow: {warm: 0, mcp_tools: [demo, desk_e*]}
mcp_servers:
  demo: {command: [sh, -c, 'echo $$ > %s; exec "$0" stdio', %q], user: root, allow: [echo, get-*]}
  down: {command: [sh, -c, 'echo missing token >&2; exit 2']}
  desk: {url: %s, headers: {X-Key: {env: DESK_KEY}}, metadata: [user_id], deny: [noisy]}
  old: {url: %s/sse, per_session: true, oauth: {token_url: %s, client_id: me}}
`, rig.SharedLimits, pidFile, rig.Root("e2e/npm/node_modules/.bin/mcp-server-everything"), mcpServe(t, desk.Streamable()), mcpServe(t, legacy.Legacy()), login)
	stack := rig.NewStack(t, config, "DESK_KEY="+mcpSecret)
	listed := func(s *rig.Session) []string {
		definitions, err := s.Tools(context.Background(), "")
		rig.Check(t, err)
		return mcpNames(definitions)
	}
	announced := func(name string) bool {
		workers, _ := stack.Hub.Client.Workers(context.Background())
		return len(workers) == 1 && slices.Contains(mcpNames(workers[0].Tools), name)
	}

	t.Run("server-everything answers", func(t *testing.T) {
		s := stack.Session(t)
		mcpExpect(t, s.Tool("demo_get-sum", rig.Input{"a": 2, "b": 3}), false, "is 5")
		mcpExpect(t, s.Tool("demo_get-sum", rig.Input{"a": "x"}), true)
		if result := s.Tool("demo_get-tiny-image", nil); !slices.ContainsFunc(result.Content, func(b tools.Block) bool { return b.Type == "image" }) {
			t.Errorf("no image: %s", result.Text())
		}
		if env := mcpExpect(t, s.Tool("demo_get-env", nil), false, "PATH"); strings.Contains(env, "TOKEN") || strings.Contains(env, "DESK_KEY") {
			t.Errorf("it has the worker's variables: %s", env)
		}
		mcpExpect(t, s.Tool("down_x", nil), true, "missing token")
	})

	t.Run("long results spill into the caller's sandbox", func(t *testing.T) {
		s, other := stack.Session(t), stack.Session(t)
		if text := s.Tool("desk_big", rig.Input{"text": "é", "n": 100_000}).Text(); text != strings.Repeat("é", 100_000) {
			t.Errorf("100,000 characters became %d bytes", len(text))
		}
		for name, input := range map[string]rig.Input{
			"demo_echo": {"message": strings.Repeat("y", 3_000_000)}, "desk_big": {"text": "y", "n": 3_000_000}, "old_big": {"text": "y", "n": 3_000_000},
		} {
			path := mcpSavedTo(t, s.Tool(name, input))
			s.Expect("tr -cd y < "+path+" | wc -c", "3000000")
			other.Must("test ! -e " + path)
		}
		audio := json.RawMessage(`{"content":[{"type":"audio","mimeType":"audio/wav","data":"UklGRgA="}]}`)
		s.Expect("head -c 4 "+mcpSavedTo(t, s.Tool("desk_reply", rig.Input{"result": audio})), "RIFF")
	})

	t.Run("secrets are masked before they spill", func(t *testing.T) {
		s := stack.Session(t)
		path := mcpSavedTo(t, s.Tool("old_big", rig.Input{"text": mcpSecret + " " + mcpToken + "\n", "n": 10_000}))
		s.Expect("sort -u "+path, "[secret] [secret]")
		mcpExpect(t, s.Tool("old_whoami", nil), false, "Bearer [secret]")
		file := rig.Input{"content": []rig.Input{{"type": "audio", "data": []byte("\x00" + mcpToken)}}}
		mcpExpect(t, s.Tool("desk_reply", rig.Input{"result": file}), false, "could not be saved")
	})

	t.Run("the server learns who calls, and digits survive", func(t *testing.T) {
		s := stack.Session(t, "user_id", "42", "private", "unlisted")
		text := mcpExpect(t, s.Begin(tools.Call{ID: "call_7", Name: "desk_whoami"})(), false, `"X-Key":["[secret]"]`,
			`"envworker/session":"`+s.ID, `"envworker/call":"call_7"`, `"Envworker-Session":["`+s.ID, `"Envworker-Metadata-User-Id":["42"]`)
		if strings.Contains(text, "unlisted") {
			t.Errorf("it got a key that is not listed: %s", text)
		}
		mcpExpect(t, s.Tool("desk_echo", rig.Input{"id": 1234567890123456789}), false, `{"id":1234567890123456789}`)
	})

	t.Run("lists and profiles bind calls too", func(t *testing.T) {
		all, narrow := stack.Session(t), stack.Session(t, "envworker.profile", "narrow")
		if names := listed(narrow); !slices.Contains(names, "demo_echo") || names[len(names)-1] != "desk_echo" || slices.Contains(names, "desk_big") {
			t.Errorf("the profile has %v", names)
		}
		mcpExpect(t, narrow.Tool("desk_echo", nil), false)
		mcpExpect(t, narrow.Tool("desk_grow", nil), true, "profile")
		mcpExpect(t, all.Tool("desk_noisy", nil), true, "does not allow")
		if desk.Count("grow")+desk.Count("noisy") > 0 || slices.Contains(listed(all), "desk_noisy") {
			t.Error("a tool that is not allowed was run or listed")
		}
	})

	t.Run("a call is cancelled at the server, and never runs twice", func(t *testing.T) {
		s, call := stack.Session(t), tools.Call{ID: "once", Name: "desk_wait"}
		wait := s.Begin(call)
		rig.Eventually(t, "the call", func() bool { return desk.Count("wait") == 1 })
		_, err := s.Cancel(context.Background(), call.ID)
		rig.Check(t, err)
		mcpExpect(t, wait(), true, "cancelled")
		mcpExpect(t, s.Begin(call)(), true, "cancelled")
		rig.Eventually(t, "the cancellation", func() bool { return desk.Count("notifications/cancelled") == 1 && desk.Count("wait") == 1 })
	})

	t.Run("a changed list reaches the hub", func(t *testing.T) {
		s := stack.Session(t)
		desk.Offer("fresh")
		rig.Eventually(t, "the new tool", func() bool { return announced("desk_fresh") && slices.Contains(listed(s), "desk_fresh") })
		mcpExpect(t, s.Tool("desk_fresh", nil), false, "ran fresh")
		desk.Offer()
		rig.Eventually(t, "its going", func() bool { return announced("desk_echo") && !announced("desk_fresh") })
		mcpExpect(t, s.Tool("desk_fresh", nil), true, "does not offer it now")
	})

	t.Run("a reload changes only what changed, and a killed worker leaves no server and tells of lost state", func(t *testing.T) {
		pid, err := os.ReadFile(pidFile)
		rig.Check(t, err)
		proc := "/proc/" + strings.TrimSpace(string(pid))
		if !stack.Worker.Reload(strings.Replace(config, "deny: [noisy]", "deny: [echo]", 1)) {
			t.Fatal("the reload failed")
		}
		rig.Eventually(t, "the new lists", func() bool { return announced("desk_noisy") && !announced("desk_echo") })
		scratch, err := os.Readlink(proc + "/cwd")
		rig.Check(t, err)
		s := stack.Session(t)
		s.Tool("old_echo", nil)
		stack.Worker.Kill()
		rig.Eventually(t, "the server's end", func() bool {
			_, err := os.Readlink(proc + "/cwd")
			return err != nil
		})
		stack.Worker.Start()
		rig.Eventually(t, "the removal of its directory", func() bool {
			_, err := os.Stat(scratch)
			return err != nil
		})
		mcpExpect(t, s.Tool("old_echo", nil), false, "what it kept from earlier calls is lost")
		for _, told := range []*rig.Session{s, stack.Session(t)} {
			if text := told.Tool("old_echo", nil).Text(); text != "{}" {
				t.Errorf("nothing was lost, but the result is %s", text)
			}
		}
	})
}

// The API is a stand-in that stores one agent.
func TestMCPToolsCommand(t *testing.T) {
	t.Parallel()
	var mu sync.Mutex
	agent := []byte(`{"version":1,"tools":[{"type":"agent_toolset_20260401"},{"type":"custom","name":"theirs"},{"type":"custom","name":"desk_gone"}]}`)
	api := mcpServe(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		if r.URL.Path != "/v1/agents/agent_1" || r.Header.Get("Authorization") != "Bearer api-key" {
			http.NotFound(w, r)
			return
		} else if r.Method == http.MethodPost {
			agent, _ = io.ReadAll(r.Body)
		}
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write(agent)
	}))
	dir := rig.TempDir(t)
	rig.Check(t, exec.Command("install", rig.Binary(t), dir).Run())
	config := "disabled_tools: [desk_big]\nprofiles: {narrow: {mcp_tools: [desk_echo]}}\nmcp_servers:\n  desk: {url: " + mcpServe(t, new(mcptest.Server).Streamable()) + "}\n"
	run := func(config string, wantCode int, args ...string) (stdout, stderr string) {
		t.Helper()
		var out bytes.Buffer
		file := filepath.Join(dir, "config.yaml")
		rig.Check(t, os.WriteFile(file, []byte(config), 0o644))
		rig.Check(t, os.Chmod(file, 0o644))
		cmd := rig.Command(t, []string{"ANTHROPIC_BASE_URL=" + api, "ANTHROPIC_API_KEY=api-key"}, append([]string{"tools", "--config", file}, args...)...)
		cmd.Path, cmd.Dir, cmd.Stdout = filepath.Join(dir, "envworker"), dir, &out
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
		stderr, code := rig.Run(t, cmd)
		if code != wantCode {
			t.Errorf("tools %s exited with %d:\n%s%s", args, code, &out, stderr)
		}
		return out.String(), stderr
	}

	list, _ := run(config, 0)
	check := rig.Command(t, nil, "check", "-")
	check.Stdin = strings.NewReader(list)
	verdict, _ := rig.Run(t, check)
	rig.Contains(t, verdict, "a valid agent file (entries in tools: 12)")
	var narrow struct{ Tools []tools.Definition }
	list, _ = run(config, 0, "--json", "--profile", "narrow")
	if rig.Check(t, json.Unmarshal([]byte(list), &narrow)); !slices.Equal(mcpNames(narrow.Tools), []string{"desk_echo"}) {
		t.Errorf("the profile has %s", list)
	}

	_, why := run(config+"  down: {command: [sh, -c, 'echo missing token >&2']}\n", 1, "--sync", "agent_1")
	rig.Contains(t, why, "envworker: MCP server down", "missing token")
	drift, _ := run(config, 1, "--check", "agent_1")
	rig.Contains(t, drift, "desk_gone: ", "desk_echo: ")
	run(config, 0, "--sync", "agent_1")
	run(config, 0, "--sync", "agent_1", "--check")
	mu.Lock()
	defer mu.Unlock()
	rig.Contains(t, string(agent), `{"type":"agent_toolset_20260401"},{"type":"custom","name":"theirs"},{"type":"custom","name":"desk_count"`)
}
