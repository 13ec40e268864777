// Package egress decides what a sandbox and the web tools may reach, and makes those connections.
//
// A Gate is one profile's policy. It checks a name, resolves it once, checks the address and dials that same address.
// A Relay serves one sandbox through a Gate, and puts secrets into its requests.
package egress

import (
	"net/netip"
	"strings"
)

const (
	maxNameLength  = 253
	maxLabelLength = 63
)

// Covers reports whether host is domain or one of its subdomains. Case and a trailing dot make no difference.
func Covers(domain, host string) bool {
	domain, host = canonical(domain), canonical(host)
	return domain != "" && (host == domain || strings.HasSuffix(host, "."+domain))
}

// canonical folds ASCII only: Unicode folding would turn the Kelvin sign into a k.
func canonical(host string) string {
	return strings.Map(func(r rune) rune {
		if 'A' <= r && r <= 'Z' {
			return r + 'a' - 'A'
		}
		return r
	}, strings.TrimSuffix(host, "."))
}

// ParseName returns a host name in lower case and without a trailing dot. It reports false for anything else,
// including what some resolver could take for an address, such as 127.1 or 0x7f000001.
func ParseName(text string) (string, bool) {
	name := canonical(text)
	if len(name) > maxNameLength {
		return "", false
	}
	var last string
	for last = range strings.SplitSeq(name, ".") {
		if last == "" || len(last) > maxLabelLength || !madeOf(last, "abcdefghijklmnopqrstuvwxyz0123456789-_") {
			return "", false
		}
	}
	if digits, hex := strings.CutPrefix(last, "0x"); madeOf(last, "0123456789") || hex && madeOf(digits, "0123456789abcdef") {
		return "", false
	}
	return name, true
}

func madeOf(text, alphabet string) bool { return strings.Trim(text, alphabet) == "" }

// parseHost reads a name or an address. It returns the host as it is compared and shown, and the address if it is one.
func parseHost(text string) (host string, addr netip.Addr, ok bool) {
	if addr, err := netip.ParseAddr(text); err == nil {
		return addr.Unmap().String(), addr.Unmap(), addr.Zone() == ""
	}
	host, ok = ParseName(text)
	return host, netip.Addr{}, ok
}
