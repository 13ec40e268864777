package egress

import (
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"
)

// A class says how exact a rule must be to reach an address. The zero value is the hardest to reach.
type class int

const (
	local   class = iota // this host, its link and cloud metadata: only a pin, or a rule for that one address
	private              // a rule for the host, or for a range
	public               // any rule
)

var (
	localRanges = prefixes(
		"0.0.0.0/8",          // Linux takes 0.0.0.0 for this host
		"127.0.0.0/8",        // loopback
		"169.254.0.0/16",     // link-local, with most clouds' metadata
		"100.100.100.200/32", // Alibaba Cloud's metadata
		"168.63.129.16/32",   // Azure's host agent, at a public address
		"192.0.0.0/24",       // protocol assignments, with Oracle Cloud's metadata
		"224.0.0.0/4",        // multicast
		"255.255.255.255/32", // broadcast
		"::/96",              // unspecified, loopback, and IPv4-compatible forms
		"::ffff:0:0:0/96",    // IPv4-translated forms (RFC 2765)
		"64:ff9b:1::/48",     // local NAT64 (RFC 8215), where the IPv4 address may stand anywhere
		"2001::/32",          // Teredo, which hides an IPv4 address
		"fd00:ec2::/32",      // AWS's metadata
		"fd20:ce::254/128",   // Google Cloud's metadata
		"fd00:c1::/32",       // Oracle Cloud's metadata
		"fe80::/10",          // link-local
		"ff00::/8",           // multicast
	)
	privateRanges = prefixes(
		"10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", // RFC 1918
		"100.64.0.0/10",                                                                   // carrier NAT and overlay networks (RFC 6598)
		"198.18.0.0/15",                                                                   // benchmarking (RFC 2544)
		"240.0.0.0/4",                                                                     // reserved, and used inside some clouds
		"192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24", "2001:db8::/32", "3fff::/20", // documentation
	)
	globalIPv6 = netip.MustParsePrefix("2000::/3")
	nat64      = netip.MustParsePrefix("64:ff9b::/96") // RFC 6052
	sixToFour  = netip.MustParsePrefix("2002::/16")    // RFC 3056
)

func prefixes(texts ...string) []netip.Prefix {
	parsed := make([]netip.Prefix, len(texts))
	for i, text := range texts {
		parsed[i] = netip.MustParsePrefix(text)
	}
	return parsed
}

func within(ranges []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(ranges, func(r netip.Prefix) bool { return r.Contains(addr) })
}

// effective returns the address that packets for addr end up at: the IPv4 address inside it, if it carries one.
func effective(addr netip.Addr) netip.Addr {
	addr = addr.Unmap().WithZone("")
	switch raw := addr.As16(); {
	case nat64.Contains(addr):
		return netip.AddrFrom4([4]byte(raw[12:]))
	case sixToFour.Contains(addr):
		return netip.AddrFrom4([4]byte(raw[2:]))
	}
	return addr
}

// classify sorts an address. Own holds this host's addresses, behind which the worker's listeners are.
func classify(addr netip.Addr, own []netip.Addr) class {
	switch inner := effective(addr); {
	case within(localRanges, inner) || slices.Contains(own, inner) || slices.Contains(own, addr):
		return local
	case within(privateRanges, inner) || inner.Is6() && !globalIPv6.Contains(inner):
		return private
	default:
		return public
	}
}

// ownAddresses lists this host's addresses. Asking the kernel is slow on a host with many interfaces, so an answer
// serves for a second.
type ownAddresses struct {
	mu    sync.Mutex
	addrs []netip.Addr
	asked time.Time
}

func (o *ownAddresses) list() ([]netip.Addr, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if time.Since(o.asked) < time.Second {
		return o.addrs, nil
	}
	found, err := net.InterfaceAddrs()
	if err != nil {
		return nil, err
	}
	o.addrs, o.asked = nil, time.Now()
	for _, each := range found {
		if prefix, err := netip.ParsePrefix(each.String()); err == nil {
			o.addrs = append(o.addrs, prefix.Addr().Unmap())
		}
	}
	return o.addrs, nil
}
