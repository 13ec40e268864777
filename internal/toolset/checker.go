package toolset

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/agnivade/levenshtein"
)

// maxListed is how many problems one error spells out.
const maxListed = 20

// problem is one broken rule.
type problem struct {
	line, column int    // from 1, in characters
	path         string // such as tools.0.configs.1.allowed_domains.0; empty for the whole document
	message      string
}

func (p problem) Error() string {
	if p.path == "" {
		return p.message
	}
	return p.path + ": " + p.message
}

// field is a place in a document. Its value is nil where that is absent or null.
type field struct {
	*value
	path string
}

func (f field) key(name string) field {
	return field{f.get(name), strings.TrimPrefix(f.path+"."+name, ".")}
}

func (f field) item(i int) field { return field{f.items[i], f.path + "." + strconv.Itoa(i)} }

func (f field) isSet() bool { return f.value != nil }

// checker reads fields and collects every problem.
type checker struct {
	// link refuses what only the Managed Agents service can carry out.
	link     bool
	problems []problem
}

func (c *checker) failf(f field, format string, args ...any) {
	p := f.problem(format, args...)
	p.path = f.path
	c.problems = append(c.problems, p)
}

func (c *checker) sorted() []problem {
	slices.SortStableFunc(c.problems, func(a, b problem) int { return cmp.Or(a.line-b.line, a.column-b.column) })
	return c.problems
}

func (c *checker) err() error {
	if len(c.problems) == 0 {
		return nil
	}
	var lines []string
	for _, p := range c.sorted()[:min(len(c.problems), maxListed)] {
		lines = append(lines, p.Error())
	}
	if more := len(c.problems) - maxListed; more > 0 {
		lines = append(lines, fmt.Sprintf("and %d more, which `envworker check` lists", more))
	}
	return errors.New(strings.Join(lines, "\n"))
}

// is reports whether the field is set and of that kind. Another kind is a problem.
func (c *checker) is(f field, want kind) bool {
	if f.isSet() && f.kind != want {
		found := string(f.kind)
		switch f.kind {
		case text:
			found = fmt.Sprintf("the string %.60q", f.text)
		case boolean, number:
			found = fmt.Sprintf("%.60s", f.text)
		}
		c.failf(f, "expected %s, not %s", want, found)
	}
	return f.isSet() && f.kind == want
}

// need returns a key of an object, whose absence is a problem.
func (c *checker) need(f field, name string) field {
	child := f.key(name)
	if !child.isSet() {
		c.failf(field{f.value, child.path}, "this is required")
	}
	return child
}

func (c *checker) text(f field) string {
	if c.is(f, text) {
		return f.text
	}
	return ""
}

// choice returns the field's text if it is one of choices, and otherwise nothing.
func (c *checker) choice(f field, choices ...string) string {
	if !c.is(f, text) {
		return ""
	}
	if !slices.Contains(choices, f.text) {
		c.failf(f, "%.60q is not known (%s)", f.text, suggest(f.text, choices))
		return ""
	}
	return f.text
}

// only refuses an object's repeated keys, and those that are not known.
func (c *checker) only(f field, known ...string) {
	seen := map[string]int{}
	for _, key := range f.keys {
		at := field{key, strings.TrimPrefix(f.path+"."+printable(key.text), ".")}
		switch line, twice := seen[key.text]; {
		case twice:
			c.failf(at, "already set on line %d; keep one", line)
		case slices.Contains(known, key.text):
		case key.text == "max_uses" || key.text == "citations" || key.text == "cache_control":
			c.failf(at, "this is a Messages API setting that an agent's tools do not have; remove it")
		default:
			c.failf(at, "unknown key (%s)", suggest(key.text, known))
		}
		seen[key.text] = key.line
	}
}

// printable makes a user's keys fit for one line of a terminal.
func printable(keys string) string {
	quoted := fmt.Sprintf("%.200q", keys)
	return quoted[1 : len(quoted)-1]
}

func suggest(written string, known []string) string {
	if i := slices.IndexFunc(known, func(name string) bool { return resembles(written, name) }); i >= 0 {
		return "did you mean " + known[i] + "?"
	}
	return "use " + strings.Join(known, ", ")
}

func resembles(written, name string) bool {
	return len(written) <= 2*len(name) && levenshtein.ComputeDistance(strings.ToLower(written), name) <= 1+len(name)/8
}
