package toolset

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// agentKeys are keys of an agent that the worker's config lacks.
var agentKeys = []string{"tools", "name", "model", "system", "description", "skills", "multiagent"}

// innerKeys are those of a toolset, which wrong indentation brings to the top of a file.
var innerKeys = []string{"default_config", "configs", "permission_policy", "allowed_domains", "blocked_domains"}

// File is a YAML or JSON file that may describe an agent. Its errors have a line for each problem, which starts with
// name:line:column.
type File struct {
	name string
	root *value
}

// ReadFile parses data. The name is for messages, and one that ends in .json rules out YAML.
func ReadFile(name string, data []byte) (*File, error) {
	data, _, _ = transform.Bytes(unicode.BOMOverride(transform.Nop), data) // neither of these fails
	root, err := readJSON(data)
	if err != nil && !strings.EqualFold(filepath.Ext(name), ".json") {
		root, err = readYAML(data)
	}
	file := &File{name: name, root: root}
	if p, ok := errors.AsType[problem](err); ok {
		return nil, file.report(p)
	}
	return file, nil
}

// IsEmpty reports whether the file has nothing but comments and white space.
func (f *File) IsEmpty() bool { return f.root.kind == null }

// IsAgent reports whether the file is an agent, or only its tool list. It is not if it has a key of the worker's config,
// other than mcp_servers, which both have.
func (f *File) IsAgent(isConfigKey func(string) bool) bool {
	agent := f.root.kind == array
	for _, key := range f.root.keys {
		if isConfigKey(key.text) && key.text != "mcp_servers" {
			return false
		}
		agent = agent || slices.Contains(agentKeys, strings.ToLower(key.text))
	}
	return agent
}

// Check checks the agent's tools, and returns how many entries they have.
func (f *File) Check() (entries int, err error) {
	var c checker
	list := field{f.root, "tools"}
	if f.root.kind == object {
		list.value = f.root.get("tools")
	}
	// The service adds keys to agents over time, so others pass, unless they would leave tools unchecked.
	var first *value
	for _, key := range f.root.keys {
		switch {
		case key.text == "tools" && first != nil:
			c.failf(field{key, "tools"}, "already set on line %d; keep one", first.line)
		case key.text == "tools":
			first = key
		case resembles(key.text, "tools"):
			c.failf(field{value: key}, "unknown key %q (did you mean tools?)", key.text)
		case slices.Contains(innerKeys, key.text):
			c.failf(field{value: key}, "%s belongs inside tools; indent it", key.text)
		case strings.ContainsRune(key.text, noBreakSpace):
			c.failf(field{value: key}, "this key has %s", noBreakHint)
		}
	}
	if c.list(list); list.isSet() {
		entries = len(list.items)
	}
	return entries, f.report(c.sorted()...)
}

func (f *File) report(problems ...problem) error {
	var lines []error
	for _, p := range problems {
		lines = append(lines, fmt.Errorf("%s:%d:%d: %w", f.name, p.line, p.column, p))
	}
	return errors.Join(lines...)
}
