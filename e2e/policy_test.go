package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"go.yaml.in/yaml/v4"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/internal/audit"
	"github.com/envworker/envworker/link"
	"github.com/envworker/envworker/tools"
)

const policyAskBash = "{name: bash, permission_policy: {type: always_ask}}"

// policyJSON turns YAML into what the hub takes.
func policyJSON(t *testing.T, source string) json.RawMessage {
	t.Helper()
	var value any
	rig.Check(t, yaml.Unmarshal([]byte(source), &value))
	data, err := json.Marshal(value)
	rig.Check(t, err)
	return data
}

// policyList is a tool list with the toolset and these configs.
func policyList(t *testing.T, configs string) json.RawMessage {
	t.Helper()
	return policyJSON(t, "[{type: agent_toolset_20260401, configs: ["+configs+"]}]")
}

func policySession(t *testing.T, stack *rig.Stack, list json.RawMessage, metadata map[string]string) *rig.Session {
	t.Helper()
	s := stack.Hub.Create(t, link.CreateRequest{Tools: list, Metadata: metadata})
	t.Cleanup(func() { _ = s.Delete(context.Background()) }) // the test may have done so
	return s
}

func policyWantOffer(t *testing.T, s *rig.Session, thread, want string) []tools.Definition {
	t.Helper()
	offered, err := s.Tools(t.Context(), thread)
	rig.Check(t, err)
	var names []string
	for _, tool := range offered {
		names = append(names, tool.Name)
	}
	if got := strings.Join(names, " "); got != want {
		t.Fatalf("thread %q is offered %q, want %q", thread, got, want)
	}
	return offered
}

func policyWantResult(t *testing.T, result tools.Result, isError bool, parts ...string) {
	t.Helper()
	if rig.Contains(t, result.Text(), parts...); result.IsError != isError {
		t.Errorf("is_error is %v: %.2000s", result.IsError, result.Text())
	}
}

func policyWantError(t *testing.T, err error, class link.ErrorType, parts ...string) {
	t.Helper()
	if rig.Contains(t, fmt.Sprint(err), parts...); link.TypeOf(err) != class {
		t.Errorf("got %q (%v), want %q", link.TypeOf(err), err, class)
	}
}

// policyHold sends a call, and returns once it is held.
func policyHold(t *testing.T, s *rig.Session, call tools.Call) (wait func() tools.Result) {
	t.Helper()
	wait = s.Begin(call)
	policyAwaitHeld(t, s, call.ID)
	return wait
}

func policyAwaitHeld(t *testing.T, s *rig.Session, id string) {
	t.Helper()
	rig.Eventually(t, id+" to be held", func() bool {
		return slices.ContainsFunc(policyHeld(t, s), func(call tools.Call) bool { return call.ID == id })
	})
}

func policyHeld(t *testing.T, s *rig.Session) []tools.Call {
	t.Helper()
	calls, err := s.Held(t.Context())
	rig.Check(t, err)
	return calls
}

// policyAudit returns a call's entries in the audit log, one a line.
func policyAudit(t *testing.T, stack *rig.Stack, s *rig.Session, callID string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(stack.Worker.StateDir, "audit.jsonl"))
	rig.Check(t, err)
	var lines []string
	for line := range strings.Lines(string(data)) {
		var e audit.Entry
		if json.Unmarshal([]byte(line), &e) == nil && e.Session == s.ID && e.Call == callID {
			lines = append(lines, strings.Join(strings.Fields(fmt.Sprintln(e.Type, e.Action, e.Target, e.Rule, e.Address, e.Detail, string(e.Input))), " "))
		}
	}
	return strings.Join(lines, "\n")
}

func TestPolicyAListDecidesWhatIsOfferedAndWhatRuns(t *testing.T) {
	t.Parallel()
	s := policySession(t, rig.Shared(), policyJSON(t, `
- type: agent_toolset_20260401
  default_config: {enabled: false}
  configs: [{name: read, enabled: true}, {name: write, enabled: true}, {name: web_search, enabled: true}]
- {type: custom, name: get_weather, description: The caller's own., input_schema: {type: object}}`), nil)
	policyWantOffer(t, s, "", "read write")
	policyWantResult(t, s.Bash("touch ran"), true, "did not run", "does not enable bash")
	policyWantResult(t, s.Tool("write", rig.Input{"file_path": "a", "content": "b"}), false)
	policyWantResult(t, s.Tool("read", rig.Input{"file_path": "ran"}), true)
	policyWantResult(t, s.Tool("get_weather", nil), true, "the caller's to run")
	policyWantResult(t, s.Tool("web_search", rig.Input{"query": "x"}), true, "web_search.url")
	policyWantResult(t, s.Tool("repl", nil), true, `no tool "repl"`)

	plain := rig.Shared().Session(t)
	policyWantOffer(t, plain, "", "bash read write edit glob grep")
	policyWantResult(t, plain.Tool("web_fetch", rig.Input{"url": "https://example.com"}), true, "does not enable web_fetch")
}

func TestPolicyABadListIsRefusedWhereverItIsGiven(t *testing.T) {
	t.Parallel()
	bad := policyList(t, "{name: web_fetch, allowed_domains: [192.0.2.1]}")
	const message = `allowed_domains.0: IP addresses are not supported; provide a plain hostname like "example.com"`
	_, err := rig.Shared().Hub.Client.Create(t.Context(), link.CreateRequest{Tools: bad})
	policyWantError(t, err, link.Invalid, message)
	s := rig.Shared().Session(t)
	policyWantError(t, s.UpdateTools(t.Context(), bad), link.Invalid, message)
	policyWantError(t, s.AddThread(t.Context(), "t", "", bad), link.Invalid, message)
	policyWantOffer(t, s, "t", "bash read write edit glob grep")
}

func TestPolicyACallWaitsForItsAnswer(t *testing.T) {
	t.Parallel()
	ctx, stack := t.Context(), rig.Shared()
	s := policySession(t, stack, policyList(t, policyAskBash+", {name: write, permission_policy: {type: auto}}"), nil)
	allowed := policyHold(t, s, rig.BashCall("allowed", "echo allowed >> log"))
	denied := policyHold(t, s, rig.BashCall("denied", "echo denied >> log"))
	cancelled := policyHold(t, s, tools.Call{ID: "cancelled", Thread: "aide", Name: "write", Input: rig.Input{"file_path": "log", "content": "x"}.JSON()})
	if held := policyHeld(t, s); len(held) != 3 || held[0].ID != "allowed" || held[2].Thread != "aide" || !strings.Contains(string(held[1].Input), "echo denied") {
		t.Errorf("held: %s", held)
	}
	policyWantResult(t, s.Tool("read", rig.Input{"file_path": "log"}), true) // which also shows that other calls go on
	policyWantError(t, s.UpdateTools(ctx, policyList(t, "")), link.Conflict, "running or held")

	for range 2 { // a hub sends an answer again if its link is cut
		rig.Check(t, s.Confirm(ctx, "allowed", true, ""))
		rig.Check(t, s.Confirm(ctx, "denied", false, "Use the staging database."))
	}
	if stopped, err := s.Cancel(ctx, "cancelled"); !stopped || err != nil {
		t.Errorf("cancel: %v, %v", stopped, err)
	}
	policyWantResult(t, allowed(), false)
	policyWantResult(t, denied(), true, "did not run", "Use the staging database.")
	policyWantResult(t, cancelled(), true, "did not run", "cancelled")
	for id, allow := range map[string]bool{"allowed": false, "denied": true, "cancelled": true, "unknown": true} {
		policyWantError(t, s.Confirm(ctx, id, allow, ""), link.NotFound, id)
	}
	policyWantResult(t, s.Begin(rig.BashCall("denied", "echo denied >> log"))(), true, "Use the staging database.")
	if got := s.Tool("read", rig.Input{"file_path": "log"}).Text(); got != "allowed\n" || len(policyHeld(t, s)) > 0 {
		t.Errorf("the log is %q", got)
	}
	rig.Contains(t, policyAudit(t, stack, s, "allowed"), `confirmation hold {"command":"echo allowed`, "}\nconfirmation allow\ncall ", "\nresult")
	rig.Contains(t, policyAudit(t, stack, s, "denied"), "}\nconfirmation deny it was denied: Use the staging database.\nresult")
	policyWantResult(t, s.Tool("write", rig.Input{"file_path": "big", "content": strings.Repeat("x", 16<<20)}), true, "16 MiB")
}

func TestPolicyOnlyAnIdleSessionsToolsChange(t *testing.T) {
	t.Parallel()
	s := rig.Shared().Session(t)
	rig.Check(t, s.AddThread(t.Context(), "member", "", policyList(t, "{name: edit, enabled: false}, {name: web_fetch, enabled: false}")))
	running := s.Begin(rig.BashCall("", "touch began; until [ -e go ]; do sleep 0.02; done"))
	s.AwaitFile("began")
	list := policyList(t, "{name: bash, enabled: false}, {name: web_fetch, enabled: false}")
	policyWantError(t, s.UpdateTools(t.Context(), list), link.Conflict)
	s.Tool("write", rig.Input{"file_path": "go", "content": ""})
	policyWantResult(t, running(), false)

	rig.Check(t, s.UpdateTools(t.Context(), list))
	for thread, want := range map[string]string{"": "read write edit glob grep", "self": "read write edit glob grep", "member": "bash read write glob grep"} {
		policyWantOffer(t, s, thread, want)
		call := rig.BashCall("", "true")
		call.Thread = thread
		policyWantResult(t, s.Begin(call)(), thread != "member")
	}
}

func TestPolicyHeldCallsOutlastTheWorker(t *testing.T) {
	t.Parallel()
	const config = "sandbox: {" + rig.SharedLimits + "}\n"
	ctx, stack := t.Context(), rig.NewStack(t, config)
	s := stack.Session(t)
	rig.Check(t, s.UpdateTools(ctx, policyList(t, policyAskBash)))
	rig.Check(t, s.AddThread(ctx, "trusted", "", policyList(t, "{name: grep, enabled: false}")))
	reload := func(more string) {
		if !stack.Worker.Reload(config + more) {
			t.Fatal("the reload failed")
		}
	}
	logging := func(id string) tools.Call { return rig.BashCall(id, "echo "+id+" >> log") }

	// Nobody waits for these any more, so only the worker can remember them.
	for _, id := range []string{"kept", "in-drain", "crashed", "switched-off"} {
		waiting, hangUp := context.WithCancel(ctx)
		go s.Call(waiting, logging(id)) //nolint:errcheck // it is hung up on
		policyAwaitHeld(t, s, id)
		hangUp()
	}
	awaited, denied := policyHold(t, s, logging("awaited")), policyHold(t, s, logging("denied"))
	rig.Check(t, s.Confirm(ctx, "denied", false, "no"))
	stack.Worker.Kill()
	stack.Worker.Start()
	if held := policyHeld(t, s); len(held) != 5 || held[0].ID != "kept" {
		t.Fatalf("held: %s", held)
	}
	policyWantOffer(t, s, "trusted", "bash read write edit glob web_fetch")
	policyWantResult(t, denied(), true, "denied: no")
	swapped := s.Begin(rig.BashCall("kept", "echo swapped >> log")) // what runs is what was shown
	rig.Check(t, s.Confirm(ctx, "kept", true, ""))
	policyWantResult(t, swapped(), false)

	// A worker that drains takes answers, and the next one acts on them.
	slow := rig.BashCall("", "touch began; until [ -e go ]; do sleep 0.02; done")
	slow.Thread = "trusted"
	running := s.Begin(slow)
	s.AwaitFile("began")
	stack.Worker.Signal(syscall.SIGTERM)
	rig.Eventually(t, "the drain", func() bool {
		workers, err := stack.Hub.Client.Workers(ctx)
		return err == nil && len(workers) == 1 && workers[0].Draining
	})
	rig.Check(t, s.Confirm(ctx, "in-drain", true, ""))
	rig.Check(t, s.Confirm(ctx, "crashed", true, ""))
	stack.Worker.Kill()
	policyMoveToAnotherBoot(t, filepath.Join(stack.Worker.StateDir, "sessions", s.ID, "held", "crashed.json"))
	stack.Worker.Start()
	s.Tool("write", rig.Input{"file_path": "go", "content": ""})
	policyWantResult(t, running(), false)
	policyWantResult(t, s.Begin(logging("in-drain"))(), false)
	policyWantResult(t, s.Begin(logging("crashed"))(), true, "may have run")
	rig.Check(t, s.Confirm(ctx, "awaited", true, ""))
	policyWantResult(t, awaited(), false)

	// The operator's switch comes before a list and a confirmation.
	reload("disabled_tools: [bash, g*]")
	rig.Check(t, s.Confirm(ctx, "switched-off", true, ""))
	policyWantResult(t, s.Begin(logging("switched-off"))(), true, "disabled_tools")
	policyWantOffer(t, s, "", "read write edit web_fetch")
	if got := s.Tool("read", rig.Input{"file_path": "log"}).Text(); got != "kept\nin-drain\nawaited\n" {
		t.Errorf("the log is %q", got)
	}
	if left, _ := os.ReadDir(filepath.Join(stack.Worker.StateDir, "sessions", s.ID, "held")); len(left) > 0 {
		t.Errorf("still on disk: %v", left)
	}

	// A call that everybody has forgotten does not keep its session for ever.
	reload("")
	earlier := policyHold(t, s, logging("earlier")) // which keeps the session meanwhile
	reload("lifecycle: {freeze_after: 1s, stop_after: 1s, delete_after: 1s, delete_ended_after: 1s}")
	policyWantResult(t, s.Bash("true"), true, "nobody confirmed it within 1s")
	rig.Check(t, s.Confirm(ctx, "earlier", false, ""))
	policyWantResult(t, earlier(), true, "denied")
}

// policyMoveToAnotherBoot stands in for a restart of the host, after which the journal may lack a call that ran.
func policyMoveToAnotherBoot(t *testing.T, heldFile string) {
	t.Helper()
	data, err := os.ReadFile(heldFile)
	rig.Check(t, err)
	rig.Check(t, os.WriteFile(heldFile, []byte(strings.Replace(string(data), `"boot":"`, `"boot":"earlier`, 1)), 0o600))
}

func TestPolicyCheck(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	for name, c := range map[string]struct {
		source string
		code   int
		want   []string
	}{
		"good.yaml": {"name: a\r\ntools: [{type: agent_toolset_20260401}]\r\n", 0, []string{"a valid agent file"}},
		"bad.json": {`{"tools": [{"type": "agent_toolset_20260401", "configs": [{"name": "web_fetch", "blocked_domains": []}]},` + "\n" +
			`{"type": "custom", "name": "bash", "description": "d", "input_schema": {"type": "object"}}]}`, 1,
			[]string{"bad.json:1:100: tools.0.configs.0.blocked_domains: Empty list", "bad.json:2:28: tools.1.name: "}},
		"config.yaml": {"max_sessions: 3\nweb_search: {url: 'https://search.example.com'}", 0, []string{"a valid config"}},
		"mixed.yaml":  {"name: a\ndisabled_tools: [bsah]", 1, []string{"mixed.yaml:1:1: name: unknown key", "mixed.yaml:2:18: disabled_tools[0]"}},
		"empty.yaml":  {"", 0, []string{"an empty file"}},
	} {
		rig.Check(t, os.WriteFile(filepath.Join(dir, name), []byte(c.source), 0o600))
		output, code := rig.Run(t, rig.Command(t, nil, "check", filepath.Join(dir, name)))
		if rig.Contains(t, output, c.want...); code != c.code {
			t.Errorf("%s: exit code %d", name, code)
		}
	}
}
