package toolset

import (
	"errors"
	"fmt"
	"net/url"
	"path"
	"slices"
	"strings"

	"github.com/envworker/envworker/internal/egress"
)

// ErrNoDomain is the refusal of a web tool whose lists leave nothing.
var ErrNoDomain = errors.New("no domain is permitted: the domain lists of this agent and those that called it leave none")

// Reach is where a web tool may go, by the lists of a thread and of all that called it. The zero Reach is nowhere.
type Reach struct {
	anywhere bool // no allow list applies
	allowed  []domain
	blocked  []domain
}

// covers reports whether all that inner stands for is within d.
func (d domain) covers(inner domain) bool {
	return egress.Covers(d.host, inner.host) && strings.HasPrefix(inner.path, d.path)
}

func anyCovers(list []domain, inner domain) bool {
	return slices.ContainsFunc(list, func(d domain) bool { return d.covers(inner) })
}

// narrow adds one agent's lists.
func (r Reach) narrow(tool settings) Reach {
	r.blocked = slices.Concat(r.blocked, tool.blocked)
	switch {
	case tool.allowed == nil:
	case r.anywhere:
		r.anywhere, r.allowed = false, slices.Clone(tool.allowed)
	default:
		r.allowed = intersect(r.allowed, tool.allowed)
	}
	r.allowed = slices.DeleteFunc(slices.Clone(r.allowed), func(d domain) bool { return anyCovers(r.blocked, d) })
	return r
}

func intersect(first, second []domain) []domain {
	var both []domain
	seen := map[domain]bool{}
	for _, a := range first {
		for _, b := range second {
			// Where two entries overlap, they share the longer host under the longer path.
			shared := a
			if len(b.host) > len(a.host) {
				shared.host = b.host
			}
			if len(b.path) > len(a.path) {
				shared.path = b.path
			}
			if a.covers(shared) && b.covers(shared) && !seen[shared] {
				seen[shared], both = true, append(both, shared)
			}
		}
	}
	return both
}

// Nowhere reports whether every URL is refused.
func (r Reach) Nowhere() bool { return !r.anywhere && len(r.allowed) == 0 }

// Permit returns nil if the lists permit target, and otherwise the reason.
func (r Reach) Permit(target *url.URL) error {
	// A server resolves dot segments and doubled slashes, so the lists are held against the outcome.
	place := domain{host: strings.TrimSuffix(strings.ToLower(target.Hostname()), "."), path: path.Clean("/" + target.Path)}
	if strings.HasSuffix(target.Path, "/") && place.path != "/" {
		place.path += "/"
	}
	switch {
	case r.Nowhere():
		return ErrNoDomain
	case anyCovers(r.blocked, place):
		return fmt.Errorf("%s is in this agent's blocked_domains", place.host)
	case !r.anywhere && !anyCovers(r.allowed, place):
		return fmt.Errorf("%s is outside this agent's allowed_domains, which are %s", place.host, listDomains(r.allowed))
	}
	return nil
}

// describe returns what a tool's description should add, so that the model does not have to find the limits by trying.
func (r Reach) describe() string {
	switch {
	case r.Nowhere():
		return " No domain is permitted for this agent, so every call fails."
	case !r.anywhere:
		return " It reaches only these domains and their subdomains: " + listDomains(r.allowed) + "."
	}
	return ""
}

func listDomains(list []domain) string {
	var names []string
	for _, d := range list[:min(len(list), maxDomains)] {
		names = append(names, d.String())
	}
	if more := len(list) - maxDomains; more > 0 {
		names = append(names, fmt.Sprintf("and %d more", more))
	}
	return strings.Join(names, ", ")
}
