package declaration

import (
	"encoding/json"
	"reflect"
	"slices"

	"github.com/envworker/envworker/tools"
)

// Drift says how a declaration differs from the tool as it is now.
type Drift string

// The kinds of drift. Each says what has been declared.
const (
	Current          Drift = ""
	Gone             Drift = "a tool that its MCP server does not offer now"
	StaleSchema      Drift = "a tool with a stale schema"
	StaleDescription Drift = "a tool with a stale description"
)

// Compare holds a declaration against the tools that are offered now.
func Compare(declared tools.Definition, offered []tools.Definition) Drift {
	i := slices.IndexFunc(offered, func(tool tools.Definition) bool { return tool.Name == declared.Name })
	switch {
	case i < 0:
		return Gone
	case !reflect.DeepEqual(meaning(declared.InputSchema), meaning(offered[i].InputSchema)):
		return StaleSchema
	case declared.Description != offered[i].Description:
		return StaleDescription
	}
	return Current
}

// meaning leaves out what a service may change in storing a schema: order, the spelling of numbers, and empty lists.
func meaning(schema json.RawMessage) map[string]any {
	var root map[string]any
	_ = json.Unmarshal(schema, &root) // one that cannot be read is nil, and so stale
	if properties, _ := root["properties"].(map[string]any); len(properties) == 0 {
		delete(root, "properties")
	}
	if required, _ := root["required"].([]any); len(required) == 0 {
		delete(root, "required")
	}
	return root
}
