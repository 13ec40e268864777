package toolset

import (
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"
	_ "time/tzdata" // so that a host without zone files gives the same verdict
	"unicode/utf8"

	"golang.org/x/net/publicsuffix"
	"golang.org/x/text/language"

	"github.com/envworker/envworker/tools/web"
)

const (
	maxDomains      = 64
	maxDomainLength = 255
)

var (
	// A URL parser takes a host whose last label is a number as IPv4, however short: 127.1, 0x7f.1, 2130706433.
	endsInNumber = regexp.MustCompile(`(^|\.)([0-9]+|0x[0-9a-f]*)\.?$`)
	hostLabel    = regexp.MustCompile(`^[a-z0-9_]([a-z0-9_-]*[a-z0-9_])?$`)
	zoneName     = regexp.MustCompile(`^[A-Z][\w+-]*(/[A-Z][\w+-]*)*$`)
)

// domain is an entry of a list: a host with its subdomains, and a prefix of the path.
type domain struct{ host, path string }

func (d domain) String() string { return d.host + d.path }

func (c *checker) domainLists(entry field, withPaths bool) (allowed, blocked []domain) {
	allow, block := entry.key("allowed_domains"), entry.key("blocked_domains")
	if allow.isSet() && block.isSet() {
		c.failf(field{block.value, entry.path}, "Only one of allowed_domains or blocked_domains may be set.")
	}
	return c.domains(allow, withPaths), c.domains(block, withPaths)
}

func (c *checker) domains(f field, withPaths bool) []domain {
	if !c.is(f, array) {
		return nil
	}
	if len(f.items) == 0 {
		c.failf(f, "Empty list of domains is ambiguous. Provide at least one domain or null.")
	} else if len(f.items) > maxDomains {
		c.failf(f, "there are %d domains, and the most is %d; an entry covers its subdomains", len(f.items), maxDomains)
	}
	var domains []domain
	seen := map[domain]int{}
	for i := range f.items {
		item := f.item(i)
		// YAML reads 127.1 as a number, which deserves the message about addresses.
		if item.kind != number && !c.is(item, text) {
			continue
		}
		d, err := parseDomain(item.text, withPaths)
		if first, twice := seen[d]; err != nil {
			c.failf(item, "%v", err)
		} else if twice {
			c.failf(item, "%q is a duplicate of entry %d", item.text, first)
		} else {
			seen[d], domains = i, append(domains, d)
		}
	}
	return domains
}

func parseDomain(entry string, withPaths bool) (domain, error) {
	const plain = `provide a plain hostname like "example.com"`
	host, path, hasPath := strings.Cut(strings.TrimSuffix(entry, "/"), "/")
	switch {
	case entry == "" || utf8.RuneCountInString(entry) > maxDomainLength:
		return domain{}, fmt.Errorf("an entry has 1 to %d characters", maxDomainLength)
	case strings.ContainsFunc(entry, func(r rune) bool { return r > '~' }):
		return domain{}, fmt.Errorf("%+q is not ASCII; use the xn-- form of a host, and percent-encode a path", entry)
	case strings.ContainsFunc(entry, func(r rune) bool { return r <= ' ' }):
		return domain{}, fmt.Errorf("%q has white space; %s", entry, plain)
	case strings.Contains(entry, "://"):
		return domain{}, fmt.Errorf("%q has a scheme; %s", entry, plain)
	}
	host = strings.ToLower(host)
	if isAddress(host) {
		return domain{}, errors.New("IP addresses are not supported; " + plain)
	}
	if fault := hostFault(host); fault != "" {
		return domain{}, fmt.Errorf("%q %s; %s", entry, fault, plain)
	}
	switch {
	case !hasPath:
		return domain{host: host}, nil
	case !withPaths:
		return domain{}, fmt.Errorf("%q has a path, which web_fetch does not support; %s", entry, plain)
	case strings.ContainsAny(path, "?#$,|^!"):
		return domain{}, fmt.Errorf("%q has one of ? # $ , | ^ ! in its path", entry)
	}
	if decoded, err := url.PathUnescape(path); err == nil {
		path = decoded
	}
	// A prefix matches whatever follows it, which is all that a last * asks for.
	if path = strings.TrimRight(path, "*"); path != "" {
		path = "/" + path
	}
	return domain{host: host, path: path}, nil
}

func isAddress(host string) bool {
	_, err := netip.ParseAddr(host)
	name, _, _ := strings.Cut(host, ":")
	return err == nil || strings.HasPrefix(host, "[") || endsInNumber.MatchString(name) && !strings.Contains(host, "@")
}

// hostFault says what keeps a host, in lower case, out of a list.
func hostFault(host string) string {
	labels := strings.Split(host, ".")
	suffix, icann := publicsuffix.PublicSuffix(host)
	switch {
	case strings.Contains(host, "@"):
		return "has credentials"
	case strings.Contains(host, ":"):
		return "has a port"
	case strings.Contains(host, "*"):
		return "has a wildcard, though an entry covers its subdomains anyway"
	case slices.ContainsFunc(labels, func(label string) bool { return !hostLabel.MatchString(label) }):
		return "must be labels of letters, digits, _ and -, joined by dots, with no - at either end of one"
	case slices.Contains([]string{"localhost", "local", "internal", "localdomain", "invalid"}, labels[len(labels)-1]):
		return "is a local name"
	case suffix == host && icann:
		return "is a top-level domain or a registry's suffix"
	case len(labels) == 1:
		return "is a single label"
	}
	return ""
}

func (c *checker) location(f field) *web.Location {
	if !c.is(f, object) {
		return nil
	}
	c.only(f, "type", "city", "region", "country", "timezone")
	c.choice(c.need(f, "type"), "approximate")
	location := &web.Location{City: c.text(f.key("city")), Region: c.text(f.key("region"))}
	if country := f.key("country"); c.is(country, text) {
		if location.Country = country.text; !isCountry(country.text) {
			c.failf(country, "not a country the search provider supports")
		}
	}
	if zone := f.key("timezone"); c.is(zone, text) {
		if location.Timezone = zone.text; !isTimezone(zone.text) {
			c.failf(zone, "%.60q is not an IANA time zone, such as America/Los_Angeles", zone.text)
		}
	}
	return location
}

// isCountry accepts the codes of ISO 3166-1 alpha-2 that are in use, in upper case.
func isCountry(code string) bool {
	region, err := language.ParseRegion(code)
	return err == nil && region.IsCountry() && region.Canonicalize().String() == code && region.ISO3() != "ZZZ"
}

func isTimezone(name string) bool {
	// LoadLocation also takes "Local", and whatever else the host keeps among its zone files.
	if name == "Local" || !zoneName.MatchString(name) {
		return false
	}
	_, err := time.LoadLocation(name)
	return err == nil
}
