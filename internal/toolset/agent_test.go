package toolset

import (
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	"pgregory.net/rapid"
)

func checkFile(name, source string) string {
	file, err := ReadFile(name, []byte(source))
	if err == nil && !file.IsAgent(func(key string) bool { return key == "max_sessions" || key == "mcp_servers" }) {
		return "not an agent"
	} else if err == nil {
		_, err = file.Check()
	}
	return fmt.Sprint(err)
}

func TestEveryProblemHasItsPosition(t *testing.T) {
	for name, c := range map[string]struct {
		source string
		want   []string
	}{
		"a.yaml": {`name: é
tools:
  - type: agent_toolset_20260401
    configs:
      - {name: web_fetch, max_uses: 2, allowed_domains: [a.com, com]}
  - type: custom
    name: a b
    input_schema:
      type: object
      properties:
        x: {$ref: "#/y"}
      oneOf: []
`, []string{"5:27: tools.0.configs.0.max_uses", "5:65: tools.0.configs.0.allowed_domains.1", "6:5: tools.1.description", "7:11: tools.1.name",
			"11:19: tools.1.input_schema.properties.x.$ref", "12:14: tools.1.input_schema.oneOf"}},
		"a.json": {"{\"name\": \"\\ud83d\\ude00\\/\",\n\t\"tools\": [{\"é\": 1, \"type\" : \"x\"},\n7]}", []string{"2:30: tools.0.type", "3:1: tools.1"}},
	} {
		for _, source := range []string{c.source, "\ufeff" + strings.ReplaceAll(c.source, "\n", "\r\n"), inUTF16(c.source)} {
			lines := strings.Split(checkFile(name, source), "\n")
			for i, want := range c.want {
				if len(lines) != len(c.want) || !strings.HasPrefix(lines[i], name+":"+want+": ") {
					t.Fatalf("want %s among\n%s", want, strings.Join(lines, "\n"))
				}
			}
		}
	}
}

func inUTF16(source string) string {
	encoded, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(source)
	return encoded
}

func TestKindsOfFile(t *testing.T) {
	bomb := "a0: &a0 [x, x, x, x, x, x, x, x]\n"
	for i := 1; i < 12; i++ {
		bomb += fmt.Sprintf("a%d: &a%d [%s]\n", i, i, strings.Repeat(fmt.Sprintf("*a%d, ", i-1), 8))
	}
	for source, want := range map[string]string{
		"":                               "not an agent",
		"max_sessions: 3\nname: a":       "not an agent",
		"mcp_servers: {}":                "not an agent",
		"mcp_servers: []\nname: a":       "<nil>",
		"max_sessions: 3":                "not an agent",
		"name: a\nmodel: m\nnew_key: 1":  "<nil>",
		"---\nname: a\ntools:\n---\n":    "<nil>",
		"- type: agent_toolset_20260401": "<nil>",
		"tools: [{type: mcp_toolset, mcp_server_name: s, configs: [{name: x, enabled: false}]}]": "<nil>",
		"tools: [{type: mcp_toolset}]":                                                              "mcp_server_name: this is required",
		"tools: " + fetching("url_sources: {user_input: none}"):                                     "<nil>",
		"x: &off {enabled: no!}\ntools: " + withConfigs("{<<: *off, name: bash}"):                   "f:1:19: tools.0.configs.0.enabled",
		"x: &off {enabled: no!}\ntools: " + withConfigs("{<<: [*off], name: bash, enabled: False}"): "<nil>",
		"name: a\nTools: []":                                  "f:2:1: unknown key \"Tools\" (did you mean tools?)",
		"tools: []\ntools: [1]":                               "f:2:1: tools: already set on line 1",
		"name: a\n---\nname: b":                               "f:3:1: there is more after the first",
		"name: a\ntools:\n\t- x":                              "f:3:1: this is not YAML: line 3 is indented with a tab",
		"name:\u00a0a\nmodel: m":                              "line 1 has a no-break space",
		"tools:\n\u00a0\u00a0- type: x":                       "f:2:1: this key has a no-break space",
		"tools:\n- type: agent_toolset_20260401\nconfigs: []": "f:3:1: configs belongs inside tools",
		"tools: &a [*a]":                                      "too large",
		bomb:                                                  "too large",
		strings.Repeat("[", 5000):                             "f:",
	} {
		if got := checkFile("f", source); !strings.Contains(got, want) {
			t.Errorf("%.100q: got %.200s, want %s", source, got, want)
		}
	}
	if got := checkFile("a.JSON", "{\"tools\": [\n  {},\n]}"); !strings.HasPrefix(got, "a.JSON:3:1: this is not JSON") {
		t.Errorf("got %s", got)
	}
}

func TestReadingJSONLosesNothing(t *testing.T) {
	var anyValue func(t *rapid.T, depth int) any
	anyValue = func(t *rapid.T, depth int) any {
		inner := rapid.Custom(func(t *rapid.T) any { return anyValue(t, depth+1) })
		switch choice := rapid.IntRange(depth, 4).Draw(t, "kind"); choice {
		case 0, 1:
			return rapid.MapOfN(rapid.String(), inner, 0, 3).Draw(t, "object")
		case 2:
			return rapid.SliceOfN(inner, 0, 3).Draw(t, "array")
		default:
			return rapid.OneOf(rapid.String().AsAny(), rapid.Int64().AsAny(), rapid.Bool().AsAny()).Draw(t, "scalar")
		}
	}
	rapid.Check(t, func(t *rapid.T) {
		original := anyValue(t, 0)
		compact, _ := json.Marshal(original)
		indented, _ := json.MarshalIndent(original, " ", "\t")
		if root, err := readJSON(indented); err != nil || !reflect.DeepEqual(root.appendJSON(nil), compact) {
			t.Fatalf("%s: %v", compact, err)
		}
	})
}
