// Package toolset reads and enforces an agent's tool list, by the rules of Claude Managed Agents' tools array. It does
// no I/O. docs/tool-policy.md gives the rules.
package toolset

import (
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/envworker/envworker/internal/declaration"
	"github.com/envworker/envworker/tools"
	"github.com/envworker/envworker/tools/web"
)

const (
	// MaxBytes bounds a tool list or an agent file.
	MaxBytes = 16 << 20

	toolsetType = "agent_toolset_20260401"
	maxEntries  = 256
)

// builtins are the toolset's tools.
var builtins = []string{"bash", "read", "write", "edit", "glob", "grep", web.FetchName, web.SearchName}

// Builtins returns the names of the toolset's tools.
func Builtins() []string { return slices.Clone(builtins) }

// toolList is one agent's tools. It does not change.
type toolList struct {
	builtin map[string]settings // empty without the toolset
	custom  map[string]customTool
	// everyCustom stands for a custom entry for each tool that the worker serves.
	everyCustom bool
}

type customTool struct {
	description string
	ask         bool
}

// settings are one built-in tool's, after default_config.
type settings struct {
	enabled, ask     bool
	allowed, blocked []domain // nil sets no limit
	maxContentTokens int
	location         *web.Location
}

// defaultList is for a session that brings none: the sandbox tools and every MCP tool.
func defaultList() *toolList {
	list := &toolList{builtin: map[string]settings{}, everyCustom: true}
	for _, name := range builtins {
		list.builtin[name] = settings{enabled: tools.IsSandboxed(name)}
	}
	return list
}

// parseList reads a list for a link session. The error has a line for each problem.
func parseList(source json.RawMessage) (*toolList, error) {
	if len(source) > MaxBytes {
		return nil, fmt.Errorf("tools: a list is at most %d MiB", MaxBytes>>20)
	}
	root, err := readJSON(source)
	if err != nil {
		return nil, fmt.Errorf("tools: %w", err)
	}
	c := checker{link: true}
	list := c.list(field{root, "tools"})
	return list, c.err()
}

func (c *checker) list(f field) *toolList {
	list := &toolList{custom: map[string]customTool{}}
	if !c.is(f, array) {
		return list
	}
	if len(f.items) > maxEntries {
		c.failf(f, "there are %d entries, and the most is %d", len(f.items), maxEntries)
	}
	for i := range f.items {
		entry := f.item(i)
		if !c.is(entry, object) {
			continue
		}
		switch c.choice(c.need(entry, "type"), toolsetType, "custom", "mcp_toolset") {
		case toolsetType:
			if list.builtin != nil {
				c.failf(entry, "the toolset is in the list already; merge the two entries")
			}
			list.builtin = c.toolset(entry)
		case "custom":
			c.custom(entry, list.custom)
		case "mcp_toolset":
			c.mcpToolset(entry)
		}
	}
	return list
}

func (c *checker) toolset(f field) map[string]settings {
	c.only(f, "type", "default_config", "configs")
	baseline := c.baseline(f)
	builtin := map[string]settings{}
	for _, name := range builtins {
		builtin[name] = baseline
	}
	c.eachConfig(f, func(entry field) string {
		name := c.choice(c.need(entry, "name"), builtins...)
		if kind := entry.key("type"); c.is(kind, text) && name != "" && kind.text != name {
			c.failf(kind, "this must equal the name, %s, or be left out", name)
		}
		tool := c.override(entry, baseline)
		keys := []string{"name", "type", "enabled", "permission_policy"}
		switch name {
		case "":
			return ""
		case web.FetchName:
			keys = append(keys, "allowed_domains", "blocked_domains", "max_content_tokens", "url_sources")
			tool.allowed, tool.blocked = c.domainLists(entry, false)
			tool.maxContentTokens = c.count(entry.key("max_content_tokens"))
			if sources := entry.key("url_sources"); c.is(sources, object) && c.link {
				c.failf(sources, "a link session does not see the conversation, so it cannot enforce this; use allowed_domains")
			}
		case web.SearchName:
			keys = append(keys, "allowed_domains", "blocked_domains", "user_location")
			tool.allowed, tool.blocked = c.domainLists(entry, true)
			tool.location = c.location(entry.key("user_location"))
		}
		c.only(entry, keys...)
		builtin[name] = tool
		return name
	})
	return builtin
}

func (c *checker) baseline(toolset field) settings {
	baseline := settings{enabled: true}
	if f := toolset.key("default_config"); c.is(f, object) {
		c.only(f, "enabled", "permission_policy")
		baseline = c.override(f, baseline)
	}
	return baseline
}

// eachConfig has read check each of a toolset's configs and return its tool's name.
func (c *checker) eachConfig(toolset field, read func(entry field) string) {
	configs := toolset.key("configs")
	if !c.is(configs, array) {
		return
	}
	seen := map[string]bool{}
	for i := range configs.items {
		if entry := configs.item(i); c.is(entry, object) {
			name := read(entry)
			if seen[name] {
				c.failf(entry.key("name"), "%.130q has an entry already; merge the two", name)
			}
			seen[name] = name != ""
		}
	}
}

func (c *checker) override(f field, tool settings) settings {
	if enabled := f.key("enabled"); c.is(enabled, boolean) {
		tool.enabled = enabled.text == "true"
	}
	tool.ask = c.asks(f, tool.ask)
	return tool
}

// asks reports whether an entry's permission policy holds its calls. Without a policy it is as inherited.
func (c *checker) asks(entry field, inherited bool) bool {
	if policy := entry.key("permission_policy"); policy.isSet() && policy.kind == text {
		c.failf(policy, "write this as an object, such as {type: always_ask}")
	} else if c.is(policy, object) {
		c.only(policy, "type")
		// auto needs the service's judgement, so here a person gives it.
		return c.choice(c.need(policy, "type"), "always_allow", "always_ask", "auto") != "always_allow"
	}
	return inherited
}

func (c *checker) count(f field) int {
	if !c.is(f, number) {
		return 0
	}
	n, err := strconv.ParseFloat(f.text, 64) // JSON has one kind of number, so 50000.0 is whole
	if err != nil || n < 1 || n != math.Trunc(n) {
		c.failf(f, "this must be a whole number above 0")
	}
	return int(min(n, math.MaxInt32))
}

func (c *checker) custom(f field, custom map[string]customTool) {
	c.only(f, "type", "name", "description", "input_schema", "permission_policy")
	name, description, schema := c.need(f, "name"), c.need(f, "description"), c.need(f, "input_schema")
	var tool tools.Definition
	readable := map[string]bool{} // a field that is missing or mistyped has its problem already
	if c.is(name, text) {
		tool.Name, readable["name"] = name.text, true
	}
	if c.is(description, text) {
		tool.Description, readable["description"] = description.text, true
	}
	if c.is(schema, object) {
		tool.InputSchema, readable["input_schema"] = schema.appendJSON(nil), true
	}
	for _, p := range declaration.Check(tool) {
		if key, _, _ := strings.Cut(p.Path, "."); readable[key] {
			at, _ := f.find(p.Path)
			c.failf(field{at, f.path + "." + printable(p.Path)}, "%s", p.Message)
		}
	}
	if _, twice := custom[tool.Name]; twice && declaration.ValidName(tool.Name) {
		c.failf(name, "another custom tool is named %s", tool.Name)
	}
	custom[tool.Name] = customTool{description: tool.Description, ask: c.asks(f, false)}
}

// mcpToolset checks an entry for a server that the service itself connects to.
func (c *checker) mcpToolset(f field) {
	if c.link {
		c.failf(f, "only Managed Agents serves an mcp_toolset; name the worker's MCP tools in custom entries, as `envworker tools` prints them")
		return
	}
	c.only(f, "type", "mcp_server_name", "default_config", "configs")
	c.text(c.need(f, "mcp_server_name"))
	c.baseline(f)
	c.eachConfig(f, func(entry field) string {
		c.only(entry, "name", "enabled", "permission_policy")
		c.override(entry, settings{})
		return c.text(c.need(entry, "name"))
	})
}
