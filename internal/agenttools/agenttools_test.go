package agenttools

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/anthropics/anthropic-sdk-go/v2/option"
	"go.yaml.in/yaml/v4"
	"pgregory.net/rapid"

	"github.com/envworker/envworker/internal/declaration"
	"github.com/envworker/envworker/tools"
)

func tool(name, description string) tools.Definition {
	return tools.Definition{Name: name, Description: description, InputSchema: []byte(`{"type":"object"}`)}
}

func TestYAMLSaysWhatJSONSays(t *testing.T) {
	text := rapid.OneOf(rapid.String(), rapid.StringMatching(`[ a\n\t#:-]{0,8}`), rapid.SampledFrom([]string{"yes", "null", "1e3", "012", "<<", "2026-01-01", "~"}))
	rapid.Check(t, func(t *rapid.T) {
		offered := tool("t", text.Draw(t, "description"))
		offered.InputSchema, _ = json.Marshal(map[string]any{text.Draw(t, "key"): []any{text.Draw(t, "value"), 1.5, true, nil, []any{}}})
		var asJSON, asYAML bytes.Buffer
		var want, got any
		for _, err := range []error{Print(&asJSON, []tools.Definition{offered}, true), Print(&asYAML, []tools.Definition{offered}, false),
			json.Unmarshal(asJSON.Bytes(), &want), yaml.Unmarshal(asYAML.Bytes(), &got)} {
			if err != nil || !reflect.DeepEqual(got, want) {
				t.Fatalf("%v:\n%s\n%s", err, &asJSON, &asYAML)
			}
		}
	})
}

func TestYAMLKeepsOrderAndDigits(t *testing.T) {
	var out bytes.Buffer
	err := Print(&out, []tools.Definition{{Name: "t", Description: "no", InputSchema: []byte(`{"z":1234567890123456789,"a":"x\ny"}`)}}, false)
	if want := "description: \"no\"\n    input_schema:\n      z: 1234567890123456789\n      a: |-\n"; err != nil || !strings.Contains(out.String(), want) {
		t.Errorf("%v:\n%s", err, &out)
	}
}

func TestTooManyTools(t *testing.T) {
	offered := slices.Repeat([]tools.Definition{tool("t", "d")}, declaration.MaxTools)
	if err := Print(io.Discard, offered, true); err != nil {
		t.Error(err)
	}
	if _, _, err := (Agent{Offered: offered, Owns: func(string) bool { return false }}).merge([]json.RawMessage{entry(tool("theirs", "d"))}); err == nil {
		t.Error("one too many is taken")
	}
}

func agentAt(t *testing.T, api http.HandlerFunc) Agent {
	server := httptest.NewServer(api)
	t.Cleanup(server.Close)
	return Agent{
		ID: "agent_1", Offered: []tools.Definition{tool("s_new", "d"), tool("s_same", "d"), tool("s_stale", "new")},
		Owns:    func(name string) bool { return strings.HasPrefix(name, "s_") },
		Options: []option.RequestOption{option.WithoutEnvironmentDefaults(), option.WithBaseURL(server.URL), option.WithAPIKey("key")},
	}
}

func TestSyncKeepsWhatOthersAddMeanwhile(t *testing.T) {
	toolset, late := json.RawMessage(`{"type":"agent_toolset_20260401","future":1234567890123456789}`), entry(tool("late", "d"))
	current := stored{1, []json.RawMessage{entry(tool("s_stale", "old")), toolset, entry(tool("s_gone", "d")), entry(tool("s_same", "d"))}}
	agent := agentAt(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		var update stored
		if r.Method == http.MethodPost && json.NewDecoder(r.Body).Decode(&update) == nil {
			if current.Version == 1 {
				current = stored{2, append(current.Tools, late)}
			}
			if update.Version != current.Version {
				w.WriteHeader(http.StatusConflict)
				return
			}
			current = stored{current.Version + 1, update.Tools}
		}
		_ = json.NewEncoder(w).Encode(current)
	})
	drift, err := agent.Check(t.Context())
	if len(drift) != 3 || err != nil || current.Version != 1 {
		t.Fatalf("Check gave %q, %v, and left version %d", drift, err, current.Version)
	}
	for _, want := range [][]string{drift, nil} {
		if got, err := agent.Sync(t.Context()); err != nil || !slices.Equal(got, want) {
			t.Fatalf("Sync gave %q, %v; want %q", got, err, want)
		}
	}
	want := stored{3, []json.RawMessage{entry(tool("s_stale", "new")), toolset, entry(tool("s_same", "d")), late, entry(tool("s_new", "d"))}}
	if !reflect.DeepEqual(current, want) {
		t.Errorf("version %d has %s", current.Version, current.Tools)
	}
}

func TestSyncKeepsAToolsPermissionPolicy(t *testing.T) {
	guarded := func(description string) json.RawMessage {
		return append(bytes.TrimSuffix(entry(tool("s_t", description)), []byte("}")), `,"permission_policy":{"type":"always_ask"}}`...)
	}
	agent := Agent{Offered: []tools.Definition{tool("s_t", "new")}, Owns: func(string) bool { return true }}
	for _, description := range []string{"old", "new"} {
		if merged, _, err := agent.merge([]json.RawMessage{guarded(description)}); err != nil || !bytes.Equal(merged[0], guarded("new")) {
			t.Errorf("got %s, %v", merged, err)
		}
	}
}

func TestSyncWritesNothingUnlessItReadTheAgent(t *testing.T) {
	for status, want := range map[int]string{200: "not an agent", 401: "ANTHROPIC_API_KEY", 404: "404: no such agent"} {
		_, err := agentAt(t, func(w http.ResponseWriter, r *http.Request) {
			if r.Method != http.MethodGet {
				t.Error("it wrote")
			}
			w.Header().Set("Content-Type", "application/json")
			w.WriteHeader(status)
			fmt.Fprint(w, `{"type":"error","error":{"type":"some_error","message":"no such agent"}}`)
		}).Sync(t.Context())
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%d gave %v", status, err)
		}
	}
}
