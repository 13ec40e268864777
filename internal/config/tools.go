package config

import (
	"fmt"
	"path"
	"reflect"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"

	"github.com/envworker/envworker/internal/declaration"
	"github.com/envworker/envworker/internal/toolset"
)

// disabledTools reads disabled_tools, once the MCP servers are known. A misspelt name would leave its tool on.
func (d *decoder) disabledTools(node *yaml.Node, config *Config) (names []string) {
	const key = "disabled_tools"
	if node.Kind == 0 {
		return nil
	}
	before := len(d.problems)
	if d.decode(node, key, reflect.ValueOf(&names).Elem()); len(d.problems) > before {
		return nil
	}
	for i, name := range names {
		if !mayMatch(name, config) {
			d.failf(node.Content[i], fmt.Sprintf("%s[%d]", key, i), "%.140q is not a tool of this worker; use bash, read, write, edit, glob, "+
				"grep, web_fetch, web_search, or SERVER_TOOL or SERVER_* for one of mcp_servers", name)
		}
	}
	return names
}

// mayMatch reports whether a name or a pattern fits a built-in tool, or could fit one of an MCP server.
func mayMatch(pattern string, config *Config) bool {
	if _, err := path.Match(pattern, ""); err != nil {
		return false
	}
	fixed := pattern
	if i := strings.IndexAny(pattern, "*?["); i >= 0 {
		fixed = pattern[:i]
	}
	for server := range config.MCPServers {
		prefix := string(server) + "_"
		if strings.HasPrefix(fixed, prefix) && declaration.ValidName(fixed) || fixed != pattern && strings.HasPrefix(prefix, fixed) {
			return true
		}
	}
	return slices.ContainsFunc(toolset.Builtins(), func(name string) bool {
		matched, _ := path.Match(pattern, name)
		return matched
	})
}

// IsKey reports whether name is a key at the top of a config.
func IsKey(name string) bool {
	_, ok := keysOf(reflect.TypeFor[Config]())[name]
	return ok
}
