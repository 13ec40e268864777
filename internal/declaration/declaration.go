// Package declaration holds the API's rules for declaring a custom tool.
package declaration

import (
	"encoding/json"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/envworker/envworker/tools"
)

const (
	// MaxName is the longest name of a tool.
	MaxName = 128
	// MaxProperty is the longest name of a property.
	MaxProperty = 64
	// MaxTools is the most custom tools for one agent: the API takes 256 tools, and the built-in toolset has 8.
	MaxTools = 248
)

// Problem is one broken rule.
type Problem struct {
	// Path leads from the declaration to the fault, as in input_schema.properties.tags.items.$ref.
	Path    string
	Message string
}

func (p Problem) Error() string { return p.Path + ": " + p.Message }

// Check returns every rule that a declaration breaks, in a fixed order. That names are distinct is for the caller to check.
func Check(tool tools.Definition) []Problem {
	var found problems
	if message := nameFault(tool.Name); message != "" {
		found.add("name", message)
	}
	if strings.TrimSpace(tool.Description) == "" {
		found.add("description", "a description is required; say what the tool does and when to use it")
	}
	var schema map[string]any
	decoder := json.NewDecoder(strings.NewReader(string(tool.InputSchema)))
	decoder.UseNumber()
	if decoder.Decode(&schema) != nil || schema == nil {
		found.add("input_schema", `a JSON Schema object is required, such as {"type": "object"}`)
		return found
	}
	found.checkRoot(schema)
	found.checkReferences("input_schema", schema)
	return found
}

// ValidName reports whether a custom tool may have this name.
func ValidName(name string) bool { return nameFault(name) == "" }

// Matches reports whether any of the patterns, such as tickets_*, matches a name. A malformed one matches nothing.
func Matches(patterns []string, name string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		matched, _ := path.Match(pattern, name)
		return matched
	})
}

// IsBuiltin reports whether name is that of a tool in the built-in toolset.
func IsBuiltin(name string) bool {
	return tools.IsSandboxed(name) || name == "web_fetch" || name == "web_search"
}

// ValidProperty reports whether a property may have this name.
func ValidProperty(name string) bool {
	foreign := func(r rune) bool { return r != '.' && !IsNameRune(r) }
	return name != "" && len(name) <= MaxProperty && !strings.ContainsFunc(name, foreign)
}

// IsNameRune reports whether r may stand in the name of a tool.
func IsNameRune(r rune) bool {
	return r >= 'a' && r <= 'z' || r >= 'A' && r <= 'Z' || r >= '0' && r <= '9' || r == '_' || r == '-'
}

func nameFault(name string) string {
	switch {
	case name == "" || len(name) > MaxName || strings.ContainsFunc(name, func(r rune) bool { return !IsNameRune(r) }):
		return fmt.Sprintf("%.140q is not a tool name: use 1 to %d letters, digits, _ and -", name, MaxName)
	case IsBuiltin(name):
		return fmt.Sprintf("%q is the name of a built-in tool; choose another", name)
	case strings.HasPrefix(name, "mcp__") || strings.HasPrefix(name, "ant__"):
		return fmt.Sprintf("names that begin with %s are reserved; choose another", name[:len("mcp__")])
	}
	return ""
}

// Shape says what the value of a JSON Schema keyword holds.
type Shape int

// The shapes. A keyword that is not known holds Data.
const (
	Data       Shape = iota
	Reference        // a pointer to another schema
	Schema           // one schema, or in old drafts of items, a list
	SchemaList       // as in anyOf
	SchemaMap        // schemas by name, as in properties
)

// ShapeOf tells keywords that hold schemas from those that hold data, in which "$ref" means nothing.
func ShapeOf(keyword string) Shape {
	switch keyword {
	case "$ref", "$dynamicRef", "$recursiveRef":
		return Reference
	case "items", "additionalItems", "unevaluatedItems", "contains", "additionalProperties", "unevaluatedProperties",
		"propertyNames", "not", "if", "then", "else", "contentSchema":
		return Schema
	case "allOf", "anyOf", "oneOf", "prefixItems":
		return SchemaList
	case "properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions":
		return SchemaMap
	}
	return Data
}

type problems []Problem

func (p *problems) add(path, message string) { *p = append(*p, Problem{path, message}) }

func (p *problems) checkRoot(schema map[string]any) {
	if kind, _ := schema["type"].(string); kind != "object" {
		p.add("input_schema.type", `must be "object"`)
	}
	for _, union := range []string{"allOf", "anyOf", "oneOf"} {
		if _, ok := schema[union]; ok {
			p.add("input_schema."+union, union+" is refused at the top level; list every property there, or move it into a property")
		}
	}
	properties, ok := schema["properties"].(map[string]any)
	if !ok && schema["properties"] != nil {
		p.add("input_schema.properties", "must be an object with a schema for each property")
	}
	for _, name := range slices.Sorted(maps.Keys(properties)) {
		if !ValidProperty(name) {
			p.add("input_schema.properties."+name,
				fmt.Sprintf("%.80q is not a property name: use 1 to %d letters, digits, _, . and -", name, MaxProperty))
		}
	}
	required, ok := schema["required"].([]any)
	notText := func(item any) bool { _, ok := item.(string); return !ok }
	if !ok && schema["required"] != nil || slices.ContainsFunc(required, notText) {
		p.add("input_schema.required", "must be a list of property names")
	}
}

// checkReferences takes a schema or a list of them.
func (p *problems) checkReferences(path string, value any) {
	list, _ := value.([]any)
	for i, item := range list {
		p.checkReferences(fmt.Sprintf("%s.%d", path, i), item)
	}
	schema, _ := value.(map[string]any)
	for _, keyword := range slices.Sorted(maps.Keys(schema)) {
		switch ShapeOf(keyword) {
		case Reference:
			p.add(path+"."+keyword, keyword+" is refused; put the schema that it refers to in its place")
		case Schema, SchemaList:
			p.checkReferences(path+"."+keyword, schema[keyword])
		case SchemaMap:
			named, _ := schema[keyword].(map[string]any)
			for _, name := range slices.Sorted(maps.Keys(named)) {
				p.checkReferences(path+"."+keyword+"."+name, named[name])
			}
		}
	}
}
