package mcpbridge

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/mark3labs/mcp-go/mcp"

	"github.com/envworker/envworker/internal/declaration"
	"github.com/envworker/envworker/tools"
)

// shortName bounds the names that we make up, since some model APIs take no more.
const shortName = 64

// A catalog is what became of one listing. It does not change.
type catalog struct {
	listing  []json.RawMessage
	offered  map[string]*tool // by declared name
	withheld map[string]error // why, by declared name
	warnings []string
}

type tool struct {
	tools.Definition
	original mcp.Tool // its name and raw schema
	schema   declaration.Rewritten
}

// listedTool is read from the raw JSON, since the library's type loses parts of a schema and rounds its numbers.
type listedTool struct {
	Name        string          `json:"name"`
	Title       string          `json:"title"`
	Description string          `json:"description"`
	InputSchema json.RawMessage `json:"inputSchema"`
	Execution   struct {
		TaskSupport string `json:"taskSupport"`
	} `json:"execution"`
}

var errNotAllowed = errors.New("the worker's config does not allow it")

func (s *server) declare(listing []json.RawMessage) *catalog {
	c := &catalog{listing: listing, offered: map[string]*tool{}, withheld: map[string]error{}}
	listed := map[string]listedTool{}
	for _, raw := range listing {
		var item listedTool
		_ = json.Unmarshal(raw, &item) // a field of the wrong type counts as missing
		if item.Name == "" {
			c.warnings = append(c.warnings, fmt.Sprintf("skipped a tool that has no name: %s", clip(s.bridge.secrets.mask(string(raw)), 100)))
		} else if _, repeated := listed[item.Name]; !repeated {
			listed[item.Name] = item
		}
	}
	allow, deny := pattern(s.config.Allow...), pattern(s.config.Deny...)
	originals := slices.Sorted(maps.Keys(listed))
	for _, original := range originals {
		name := s.toolName(original)
		if s.config.Allow != nil && !allow.MatchString(original) || deny.MatchString(original) || slices.Contains(s.config.Deny, name) {
			c.withheld[name] = errNotAllowed
			continue
		}
		t, err := s.define(name, listed[original])
		if c.offered[name] != nil {
			err = fmt.Errorf("another tool has the name %s", name)
		}
		if err != nil {
			c.withheld[name] = err
			c.warnings = append(c.warnings, fmt.Sprintf("skipped the tool %.140q: %v", original, err))
			continue
		}
		c.offered[name] = t
	}
	for _, entry := range slices.Concat(s.config.Allow, s.config.Deny, slices.Sorted(maps.Keys(s.config.Descriptions))) {
		if len(originals) > 0 && !slices.ContainsFunc(originals, pattern(entry).MatchString) && c.withheld[entry] == nil {
			c.warnings = append(c.warnings, fmt.Sprintf("the config names %q, but the server has no such tool (its names are like %.140q)", entry, originals[0]))
		}
	}
	return c
}

func (s *server) define(name string, listed listedTool) (*tool, error) {
	if listed.Execution.TaskSupport == "required" {
		return nil, errors.New("it runs only as an MCP task")
	}
	schema, err := declaration.Rewrite(listed.InputSchema)
	if err != nil {
		return nil, err
	}
	description := cmp.Or(s.config.Descriptions[listed.Name], strings.TrimSpace(listed.Description), strings.TrimSpace(listed.Title),
		fmt.Sprintf("The %s tool of the %s server.", listed.Name, s.name))
	t := &tool{
		Name: name, Description: strings.TrimSpace(s.bridge.secrets.mask(description) + "\n\n" + schema.Note), InputSchema: schema.Schema,
		original: mcp.Tool{Name: listed.Name, RawInputSchema: listed.InputSchema},
		schema:   schema,
	}
	if problems := declaration.Check(t.Definition); len(problems) > 0 {
		return nil, problems[0]
	}
	return t, nil
}

// toolName does not depend on the server's other tools, so a name never comes to mean another one. It is empty if no
// name will do.
func (s *server) toolName(original string) string {
	clean, digest := declaration.Sanitise(original, shortName-len(s.name)-declaration.DigestLength-2), declaration.Digest(original)
	for _, name := range []string{s.name + "_" + original, s.name + "_" + clean + "_" + digest, s.name + "_" + digest + "_" + clean} {
		claims := func(other string) bool { return strings.HasPrefix(name, other+"_") }
		if declaration.ValidName(name) && !slices.ContainsFunc(s.longer, claims) {
			return name
		}
	}
	return ""
}

// pattern matches any of the names, in which * is anything at all. In path.Match it would stop at a slash.
func pattern(names ...string) *regexp.Regexp {
	quoted := make([]string, len(names))
	for i, name := range names {
		quoted[i] = strings.ReplaceAll(regexp.QuoteMeta(strings.ToValidUTF8(name, "\ufffd")), `\*`, ".*")
	}
	return regexp.MustCompile(`(?s)^(?:` + strings.Join(quoted, "|") + `)$`)
}
