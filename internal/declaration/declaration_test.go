package declaration

import (
	"slices"
	"strings"
	"testing"

	"github.com/envworker/envworker/tools"
)

func wantPaths(t *testing.T, name, description, schema string, want ...string) {
	t.Helper()
	var got []string
	for _, problem := range Check(tools.Definition{Name: name, Description: description, InputSchema: []byte(schema)}) {
		got = append(got, strings.TrimPrefix(problem.Path, "input_schema."))
	}
	if !slices.Equal(got, want) {
		t.Errorf("%q, %q, %s: problems at %q, want %q", name, description, schema, got, want)
	}
}

func TestNames(t *testing.T) {
	for _, name := range []string{"a", "Get-it_2", "mcp_x", "bash2", strings.Repeat("n", 128)} {
		wantPaths(t, name, "d", `{"type":"object"}`)
	}
	for _, name := range []string{"", "a.b", "a b", "é", "a\n", "grep", "web_fetch", "mcp__x", "ant__x", strings.Repeat("n", 129)} {
		wantPaths(t, name, "d", `{"type":"object"}`, "name")
	}
}

func TestSchemas(t *testing.T) {
	for schema, want := range map[string][]string{
		`{"type":"object","title":"T","additionalProperties":false,"properties":{"a.b-c":{"anyOf":[{"maximum":1e999}]}}}`: nil,
		`{"type":"object","properties":{"items":{"default":{"$ref":"data"}}},"required":null}`:                            nil,
		``:                                 {"input_schema"},
		`null`:                             {"input_schema"},
		`[]`:                               {"input_schema"},
		`{"type":["object"]}`:              {"type"},
		`{"type":"object","required":[1]}`: {"required"},
		`{"properties":[],"oneOf":[]}`:     {"type", "oneOf", "properties"},
		`{"type":"object","properties":{"a[]":{},"":{}}}`:                               {"properties.", "properties.a[]"},
		`{"type":"object","properties":{"a":{"items":{"anyOf":[{},{"$ref":"#"}]}}}}`:    {"properties.a.items.anyOf.1.$ref"},
		`{"type":"object","$defs":{"n":{"$dynamicRef":"#n"}},"not":{"$ref":"#/$defs"}}`: {"$defs.n.$dynamicRef", "not.$ref"},
	} {
		wantPaths(t, "n", "d", schema, want...)
	}
}

func TestEveryProblemIsListed(t *testing.T) {
	wantPaths(t, "read", " \n", `{"allOf":[{"$ref":"#"}]}`, "name", "description", "type", "allOf", "allOf.0.$ref")
}
