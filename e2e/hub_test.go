package e2e

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/internal/linktest"
	"github.com/envworker/envworker/link"
	"github.com/envworker/envworker/tools"
)

// hubAsk returns the status and the body of the answer to a request.
func hubAsk(t *testing.T, h *rig.Hub, method, url, body string) string {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), method, url, strings.NewReader(body))
	rig.Check(t, err)
	request.Header.Set("Authorization", "Bearer "+h.APIToken)
	response, err := http.DefaultClient.Do(request)
	rig.Check(t, err)
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	rig.Check(t, err)
	return response.Status + " " + string(answer)
}

func TestHubBadInputHarmsNoOtherCall(t *testing.T) {
	t.Parallel()
	stack := rig.Shared()
	s, bystander, gone := stack.Session(t), stack.Session(t), stack.Session(t)
	rig.Check(t, gone.Delete(t.Context()))
	bystander.Must("KEPT=kept")
	calls, sessions := s.URL()+"/calls", stack.Hub.URL+"/v1/sessions"
	linkMidCall(t, bystander, "bystander", func() {
		for _, step := range [][]string{
			{calls, `{"name": "bash", "input": {`, "400", "not valid JSON"},
			{calls, `{"name": "dance"}`, `"is_error":true`, "dance"},
			{calls, `{"name": "bash", "input": ["ls"]}`, `"is_error":true`, "JSON object"},
			{calls, `{"name": "bash", "input": {"command": 7}}`, `"is_error":true`, "command"},
			{calls, `{"name": "bash", "id": "../../x"}`, "400", "call ID"},
			{calls, `{"name": "bash", "thread": "../x"}`, "400", "thread ID"},
			{calls, `{"name": "write", "input": "` + strings.Repeat("x", tools.MaxMessageBytes) + `"}`, "413", "32 MiB"},
			{gone.URL() + "/calls", `{"name": "bash"}`, "404", "no session " + gone.ID},
			{sessions + "/..%2F..%2Fetc/calls", `{"name": "bash"}`, "400", "not valid"},
			{sessions, `{"metadata": {"envworker.profile": "none"}}`, "400", `profile \"none\"`},
			{sessions, `{"tools": [{"type": "dance"}]}`, "400", "invalid_request_error", "dance"},
		} {
			rig.Contains(t, hubAsk(t, stack.Hub, http.MethodPost, step[0], step[1]), step[2:]...)
		}
	})
	s.Expect("echo fine", "fine")
}

func TestHubExecAndCall(t *testing.T) {
	t.Parallel()
	stack := rig.Shared()
	s := stack.Session(t)
	envworker := func(args ...string) *rig.Process {
		cmd := rig.Command(t, stack.Hub.Env(), args...)
		cmd.Stdin = strings.NewReader("\ufeff{\"command\": \"echo piped\"}\r\n")
		return rig.Start(t, cmd)
	}
	for _, step := range []struct {
		args   []string
		output string // a final * stands for anything
		code   int
	}{
		{[]string{"exec", "--", "true"}, "", 0},
		{[]string{"exec", "--", "false"}, "", 1},
		{[]string{"exec", "bash", "-c", "echo out; echo err >&2; exit 42"}, "out\nerr\n", 42},
		{[]string{"exec", "bash", "-c", "printf '[exit code 3]'"}, "[exit code 3]", 0},
		{[]string{"exec", "bash", "-c", "echo '[exit code 3]'; exit 255"}, "[exit code 3]\n", 255},
		{[]string{"exec", "printf", "%s|", "$HOME *", "it's", "", "--session", "a\nb"}, "$HOME *|it's||--session|a\nb|", 0},
		{[]string{"exec", "bash", "-c", `printf %s "$0" | od -An -tx1`, "\xff'"}, " ff 27\n", 0},
		{[]string{"exec", "no-such-program"}, "*", 127},
		{[]string{"exec", "--timeout", "50ms", "sleep", "60"}, "*", 1},
		{[]string{"call", "bash", "-"}, "piped\n", 0},
		{[]string{"call", "--json", "bash", `{"command": "false"}`}, `{"content":[{"type":"text","text":"[exit code 1]"}],"is_error":true}` + "\n", 1},
		{[]string{"call", "bash", "ls"}, "envworker: the input must be a JSON object*", 1},
		{[]string{"call", "--session", "../x", "bash"}, `envworker: session ID "../x" is not valid*`, 1},
	} {
		p := envworker(slices.Insert(step.args, 1, "--session", s.ID)...)
		start, open := strings.CutSuffix(step.output, "*")
		if code, got := p.Wait(), p.Output(); code != step.code || got != step.output && (!open || got == "" || !strings.HasPrefix(got, start)) {
			t.Errorf("%q printed %q, and its exit code is %d", step.args, got, code)
		}
	}

	p := envworker("exec", "--session", s.ID, "bash", "-c", "touch started; sleep 600")
	s.AwaitFile("started")
	if p.Signal(syscall.SIGINT); p.Wait() != 130 {
		t.Errorf("after Ctrl-C the exit code is %d", p.Wait())
	}
	rig.Contains(t, s.Must("echo the shell is free"), "the shell is free")

	if code := envworker("exec", "--metadata", "made-by=exec", "bash", "-c", "exit 7").Wait(); code != 7 {
		t.Errorf("the exit code is %d", code)
	}
	if list := hubAsk(t, stack.Hub, http.MethodGet, stack.Hub.URL+"/v1/sessions", ""); strings.Contains(list, "made-by") {
		t.Errorf("exec left its session: %s", list)
	}
}

func TestHubServesTheOfficialMCPClient(t *testing.T) {
	t.Parallel()
	stack := rig.Shared()
	s := stack.Session(t)
	client, err := linktest.DialMCP(t, s.URL()+"/mcp", stack.Hub.APIToken, "")
	rig.Check(t, err)
	asJSON := func(value any, err error) string {
		rig.Check(t, err)
		data, _ := json.Marshal(value)
		return string(data)
	}
	call := func(name string, input rig.Input) string {
		return asJSON(client.CallTool(t.Context(), &mcp.CallToolParams{Name: name, Arguments: input}))
	}
	rig.Contains(t, asJSON(client.ListTools(t.Context(), nil)), `"name":"bash"`, `"name":"grep"`, `"required":["file_path","content"]`)
	call("write", rig.Input{"file_path": "sum.sh", "content": "echo $((6 * 7)); exit 3"})
	rig.Contains(t, call("bash", rig.Input{"command": "bash sum.sh"}), `42\n[exit code 3]`, `"isError":true`)
}

func TestHubConfirmationsThreadsAndUpdates(t *testing.T) {
	t.Parallel()
	h, ctx := rig.Shared().Hub, t.Context()
	list := func(config string) json.RawMessage {
		return json.RawMessage(`[{"type": "agent_toolset_20260401", "configs": [` + config + `]}]`)
	}
	s := h.Create(t, link.CreateRequest{Tools: list(`{"name": "bash", "permission_policy": {"type": "always_ask"}}`)})
	hold := func(id string) func() tools.Result {
		result := s.Begin(rig.BashCall(id, "touch "+id))
		rig.Eventually(t, "the hold", func() bool { return strings.Contains(hubAsk(t, h, http.MethodGet, s.URL()+"/held", ""), "touch "+id) })
		return result
	}
	allowed, denied, cancelled := hold("allowed"), hold("denied"), hold("cancelled")
	rig.Contains(t, hubAsk(t, h, http.MethodPut, s.URL()+"/tools", `{"tools": []}`), "409", "conflict_error")
	rig.Contains(t, hubAsk(t, h, http.MethodPost, s.URL()+"/calls/other/confirm", `{"allow": true}`), "404")
	rig.Contains(t, hubAsk(t, h, http.MethodPost, s.URL()+"/calls/cancelled/cancel", ""), `"cancelled":true`)
	rig.Check(t, s.Confirm(ctx, "denied", false, "not today"))
	rig.Check(t, s.Confirm(ctx, "allowed", true, ""))
	rig.Contains(t, denied().Text(), "not today")
	if allowed().IsError || !cancelled().IsError {
		t.Error("the allowed call failed, or the cancelled one did not")
	}

	rig.Check(t, s.AddThread(ctx, "reader", "", list(`{"name": "bash", "enabled": false}`)))
	rig.Check(t, s.UpdateTools(ctx, list("")))
	s.Expect("ls", "allowed")
	offered := hubAsk(t, h, http.MethodGet, s.URL()+"/tools?thread=reader", "")
	refused := s.Begin(tools.Call{Thread: "reader", Name: "bash", Input: rig.Input{"command": "true"}.JSON()})()
	if strings.Contains(offered, `"name":"bash"`) || !strings.Contains(offered, `"name":"read"`) || !refused.IsError {
		t.Errorf("the thread got %+v, and has %s", refused, offered)
	}
	rig.Check(t, s.Delete(ctx))
}

func TestHubCopiesFilesAndSurvivesAnImageWithoutBash(t *testing.T) {
	t.Parallel()
	var layer bytes.Buffer
	files := tar.NewWriter(&layer)
	rig.Check(t, files.WriteHeader(&tar.Header{Name: "nothing", Mode: 0o644}))
	rig.Check(t, files.Close())
	const config = "sandbox: {warm: 0, disk: 128MiB}\n"
	stack, ctx := rig.NewStack(t, config+"lifecycle: {freeze_after: 100ms, stop_after: 200ms}\n"+
		"profiles: {bare: {image: "+rig.Image(t, ocispec.ImageConfig{}, layer.Bytes())+"}}"), t.Context()
	if result := stack.Session(t, "envworker.profile", "bare").Bash("true"); !result.IsError || !strings.Contains(result.Text(), "/bin/bash") {
		t.Errorf("an image without bash gave %+v", result)
	}

	s, other := stack.Session(t), stack.Session(t)
	const size = 40 << 20 // more than a call can carry
	content := func(size int64) io.Reader { return io.LimitReader(rand.NewChaCha8([32]byte{}), size) }
	sent, back := sha256.New(), sha256.New()
	rig.Check(t, s.PutFile(ctx, io.TeeReader(content(size), sent), size, "in/é data"))
	rig.Contains(t, s.Must("sha256sum in/*; ln -s /etc/hostname link; cp /bin/true in/run"), fmt.Sprintf("%x", sent.Sum(nil)))
	awaitState(t, stack, s, "stopped")
	reload(t, stack, config) // a later stop would add its note to a result
	if rig.Check(t, s.GetFile(ctx, back, "/workspace/in/é data")); !bytes.Equal(sent.Sum(nil), back.Sum(nil)) {
		t.Error("the file came back changed")
	}

	reader, writer := io.Pipe()
	go func() { writer.CloseWithError(s.GetArchive(ctx, writer, "in")) }()
	rig.Check(t, other.PutArchive(ctx, reader, "copy"))
	rig.Contains(t, other.Must("copy/run && sha256sum copy/*data"), fmt.Sprintf("%x", sent.Sum(nil)))

	// Paths and links mean what they do in the sandbox, which cannot see the host's files.
	rig.Contains(t, hubAsk(t, stack.Hub, http.MethodGet, s.URL()+"/file?path="+stack.Worker.ConfigFile, ""), "404")
	s.Must("ln -sf " + stack.Worker.ConfigFile + " link")
	rig.Contains(t, hubAsk(t, stack.Hub, http.MethodGet, s.URL()+"/file?path=link", ""), "404")
	rig.Contains(t, hubAsk(t, stack.Hub, http.MethodPut, s.URL()+"/file?path=/usr/x", "x"), "400", "read-only")
	rig.Contains(t, fmt.Sprint(s.PutFile(ctx, content(4*size), 4*size, "too-large")), "no space")
	s.Expect("ls", "in\nlink")
	log, err := os.ReadFile(filepath.Join(stack.Worker.StateDir, "audit.jsonl"))
	rig.Check(t, err)
	rig.Contains(t, string(log), `"action":"download","target":"/workspace/in/é data"`, `"action":"upload","target":"/workspace/copy"`)
}
