package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/envworker/envworker/e2e/rig"
)

func TestExampleAgentAgainstAScriptedModel(t *testing.T) {
	t.Parallel()
	const pixel = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
	use := func(id, name string, input rig.Input) string {
		return fmt.Sprintf(`{"type":"tool_use","id":%q,"name":%q,"input":%s}`, id, name, input.JSON())
	}
	script := []struct {
		expects        []string // in the request, with its keys sorted
		content, stops string
	}{
		{
			[]string{`"text":"Do sums"`, `"name":"bash"`, `"required":["file_path","content"],"type":"object"},"name":"write"`},
			`{"type":"text","text":"Writing."},` + use("toolu_1", "write", rig.Input{"file_path": "sum.sh", "content": "echo $((6 * 7)); exit 3"}) +
				"," + use("toolu_2", "bash", rig.Input{"command": "base64 -d <<<" + pixel + " >a.png; bash sum.sh"}), "tool_use",
		},
		{
			[]string{`"is_error":false,"tool_use_id":"toolu_1"`, `{"content":[{"text":"42\n[exit code 3]","type":"text"}],"is_error":true,"tool_use_id":"toolu_2","type":"tool_result"}`},
			use("toolu_3", "read", rig.Input{"file_path": "a.png"}), "tool_use",
		},
		{
			[]string{`"id":"toolu_1"`, `{"source":{"data":"` + pixel + `","media_type":"image/png","type":"base64"},"type":"image"}`},
			`{"type":"text","text":"It is 42."}`, "end_turn",
		},
	}
	var turns atomic.Int32
	model := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var request map[string]any
		turn := int(turns.Add(1)) - 1
		if json.NewDecoder(r.Body).Decode(&request) != nil || r.URL.Path != "/v1/messages" || turn >= len(script) {
			http.Error(w, "not in the script", http.StatusBadRequest)
			return
		}
		rig.Contains(t, string(rig.Input(request).JSON()), script[turn].expects...)
		w.Header().Set("Content-Type", "application/json")
		_, _ = io.WriteString(w, `{"id":"msg","type":"message","role":"assistant","content":[`+script[turn].content+`],"stop_reason":"`+script[turn].stops+`"}`)
	}))
	defer model.Close()

	binary := rig.TempDir(t) + "/agent"
	build := exec.Command("go", "build", "-ldflags=-s -w", "-buildvcs=false", "-o", binary, rig.Root("examples", "agent"))
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	agent := exec.Command(binary, "Do", "sums")
	agent.Env = append(rig.Shared().Hub.Env(), "ANTHROPIC_BASE_URL="+model.URL, "ANTHROPIC_API_KEY=made-up")
	if output, code := rig.Run(t, agent); code != 0 || !strings.HasSuffix(output, "It is 42.\n") || int(turns.Load()) != len(script) {
		t.Errorf("after %d turns the exit code is %d:\n%s", turns.Load(), code, output)
	}

	refused := exec.Command(binary, "Do", "sums")
	refused.Env = slices.Concat(agent.Env, []string{"ENVWORKER_API_TOKEN=wrong"})
	if output, code := rig.Run(t, refused); code != 1 || !strings.HasPrefix(output, "agent: POST /v1/sessions: 401") {
		t.Errorf("with a wrong token the exit code is %d:\n%s", code, output)
	}
}
