package config

import (
	"fmt"
	"reflect"
	"strings"

	"go.yaml.in/yaml/v4"

	"github.com/envworker/envworker/internal/declaration"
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
		known := declaration.IsBuiltin(name)
		for server := range config.MCPServers {
			known = known || declaration.ValidName(name) && strings.HasPrefix(name, string(server)+"_")
		}
		if !known {
			d.failf(node.Content[i], fmt.Sprintf("%s[%d]", key, i), "%.140q is not a tool of this worker; use bash, read, write, edit, glob, "+
				"grep, web_fetch, web_search, or SERVER_TOOL for a tool of one of mcp_servers", name)
		}
	}
	return names
}

// IsKey reports whether name is a key at the top of a config.
func IsKey(name string) bool {
	_, ok := keysOf(reflect.TypeFor[Config]())[name]
	return ok
}
