package egress

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

const (
	presetInternet   = "preset:internet"
	presetRegistries = "preset:registries"
)

// registries are the hosts that the usual package managers install from. Hosts that serve anyone's buckets or
// repositories are left out.
var registries = []string{
	"pypi.org", "files.pythonhosted.org",
	"registry.npmjs.org", "registry.yarnpkg.com", "repo.yarnpkg.com", "jsr.io",
	"proxy.golang.org", "sum.golang.org",
	"crates.io", "static.rust-lang.org",
	"rubygems.org",
	"repo.maven.apache.org", "repo1.maven.org", "plugins.gradle.org", "plugins-artifacts.gradle.org",
	"api.nuget.org", "repo.packagist.org", "repo.hex.pm", "pub.dev", "cran.r-project.org", "cloud.r-project.org",
	"conda.anaconda.org", "repo.anaconda.com",
	"deb.debian.org", "security.debian.org", "archive.ubuntu.com", "security.ubuntu.com", "ports.ubuntu.com",
	"dl-cdn.alpinelinux.org",
}

// Rule is one entry of an allow list: a host, an address, a range or a preset, with a port or without. The zero Rule
// covers nothing.
type Rule struct {
	text   string
	domain string
	prefix netip.Prefix
	preset string
	port   uint16 // 0: ports 80 and 443
}

// String returns the rule as it was written.
func (r Rule) String() string { return r.text }

// UnmarshalText parses a rule.
func (r *Rule) UnmarshalText(text []byte) error {
	*r = Rule{text: string(text)}
	what, port, err := splitPort(r.text)
	if err == nil {
		r.port = port
		err = r.parse(what)
	}
	if err != nil {
		return fmt.Errorf("%q: %w", text, err)
	}
	return nil
}

func (r *Rule) parse(what string) error {
	if prefix, err := netip.ParsePrefix(what); err == nil {
		if prefix != prefix.Masked() {
			return fmt.Errorf("write %s for the range, or %s for the one address", prefix.Masked(), prefix.Addr())
		}
		if r.prefix = prefix; prefix.Addr().Is4In6() {
			r.prefix = netip.PrefixFrom(prefix.Addr().Unmap(), prefix.Bits()-96)
		}
		return nil
	}
	switch host, addr, ok := parseHost(what); {
	case what == presetInternet || what == presetRegistries:
		r.preset = what
	case ok && addr.IsValid():
		r.prefix = netip.PrefixFrom(addr, addr.BitLen())
	case ok:
		r.domain = host
	case strings.HasPrefix(what, "*.") || strings.HasPrefix(what, "."):
		return fmt.Errorf("write %s, which covers its subdomains too", strings.TrimLeft(what, "*."))
	case what == "*" || strings.HasPrefix(what, "preset:"):
		return fmt.Errorf("the presets are %s and %s", presetInternet, presetRegistries)
	default:
		return errors.New("write a host, an address or a range, with no scheme or path, as in example.com, " +
			"db.corp.internal:5432 or 10.20.0.0/16:8080; a name that is not ASCII takes its xn-- form")
	}
	return nil
}

// splitPort cuts the port, if there is one, off a host, a range or a preset, and the brackets off IPv6.
func splitPort(text string) (what string, port uint16, err error) {
	what = text
	rest := strings.TrimPrefix(text, "preset:")
	colon := strings.LastIndexByte(rest, ':')
	// In IPv6, only a colon after a bracket or a prefix length starts a port.
	if colon >= 0 && !strings.Contains(text, "://") && (strings.Count(rest, ":") == 1 || strings.ContainsAny(rest[:colon], "]/")) {
		number, err := strconv.ParseUint(rest[colon+1:], 10, 16)
		if err != nil || number == 0 {
			return "", 0, errors.New("a port is one number from 1 to 65535; give each port its own entry")
		}
		what, port = strings.TrimSuffix(text, rest[colon:]), uint16(number)
	}
	if strings.HasPrefix(what, "[") && strings.HasSuffix(what, "]") {
		what = what[1 : len(what)-1]
	}
	return what, port, nil
}

func (r Rule) coversPort(port uint16) bool {
	if r.port == 0 {
		return port == 80 || port == 443
	}
	return port == r.port
}

// names reports whether the rule lists the target's name, or a domain above it.
func (r Rule) names(t target) bool {
	covers := func(domain string) bool { return Covers(domain, t.host) }
	return !t.bare && (covers(r.domain) || r.preset == presetRegistries && slices.ContainsFunc(registries, covers))
}

// coversHost reports whether the rule could reach the target on some port, as far as is known without asking DNS.
func (r Rule) coversHost(t target) bool {
	return r.preset == presetInternet || r.names(t) || t.addr.IsValid() && r.prefix.Contains(effective(t.addr))
}

// reaches reports whether the rule lets the target be dialled at addr, whose class is given.
func (r Rule) reaches(t target, addr netip.Addr, kind class) bool {
	switch {
	case !r.coversPort(t.port):
		return false
	case r.prefix.IsValid():
		return r.prefix.Contains(effective(addr)) && (kind != local || r.prefix.IsSingleIP())
	case r.preset != "":
		// The operator's pin for a registry, such as a cache, is not DNS alone.
		return r.coversHost(t) && kind == public || r.names(t) && t.addr.IsValid()
	default:
		return r.names(t) && (kind != local || t.addr.IsValid())
	}
}
