package egress

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	// dialTimeout bounds the lookup and all attempts to connect.
	dialTimeout = 30 * time.Second
	// attemptDelay is how long one address has to itself before the next is tried as well (RFC 8305).
	attemptDelay = 250 * time.Millisecond
	// maxAttempts bounds how many of a name's addresses are tried.
	maxAttempts = 8
)

// Config is one profile's network policy. The zero value allows nothing.
type Config struct {
	Allow []Rule
	// Hosts pins names to addresses, in place of DNS.
	Hosts map[string]netip.Addr
	// Proxy is the upstream proxy, or nil.
	Proxy *Proxy
	// CAs are trusted beside the system's authorities.
	CAs     []*x509.Certificate
	Secrets []Secret

	// Resolve and Dial are the system's when nil. Dial is given only addresses, except for the proxy's own name.
	Resolve func(ctx context.Context, host string) ([]netip.Addr, error)
	Dial    func(ctx context.Context, address string) (net.Conn, error)
}

// Refusal is the error for a destination that the policy does not allow.
type Refusal struct {
	Host string
	// Port is 0 when the name was refused before any port was known.
	Port uint16
	// Reason names the setting that would allow it.
	Reason string
}

func (r *Refusal) Error() string {
	return fmt.Sprintf("%s is blocked: %s", target{host: r.Host, port: r.Port}, r.Reason)
}

// Gate enforces one Config, which never changes. It is safe for concurrent use. The zero value allows nothing.
type Gate struct {
	config Config
	pins   map[string]netip.Addr
	roots  *x509.CertPool // nil: the system's
	own    func() ([]netip.Addr, error)
}

// New returns the gate for a policy.
func New(config Config) (*Gate, error) {
	if config.Resolve == nil {
		config.Resolve = func(ctx context.Context, host string) ([]netip.Addr, error) {
			return net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		}
	}
	if config.Dial == nil {
		config.Dial = func(ctx context.Context, address string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", address)
		}
	}
	g := &Gate{config: config, pins: map[string]netip.Addr{}, own: new(ownAddresses).list}
	for name, addr := range config.Hosts {
		g.pins[canonical(name)] = addr.Unmap()
	}
	if len(config.CAs) > 0 {
		var err error
		if g.roots, err = x509.SystemCertPool(); err != nil {
			return nil, fmt.Errorf("read the system's certificates: %w", err)
		}
		for _, ca := range config.CAs {
			g.roots.AddCert(ca)
		}
	}
	for _, secret := range config.Secrets {
		if err := g.checkSecret(secret); err != nil {
			return nil, fmt.Errorf("the secret %s: %w", secret.Name, err)
		}
	}
	return g, nil
}

// TLSConfig returns new client settings that trust the system's authorities and the policy's own.
func (g *Gate) TLSConfig() *tls.Config {
	return &tls.Config{RootCAs: g.roots, MinVersion: tls.VersionTLS12}
}

// AllowsAny reports whether the policy has any rule.
func (g *Gate) AllowsAny() bool { return len(g.config.Allow) > 0 }

// Admit returns a *Refusal if no rule covers host:port. It sends nothing, so Dial may still refuse the host's address.
func (g *Gate) Admit(address string) error {
	_, err := g.admitAddress(address)
	return err
}

// Dial connects to host:port over TCP, through the upstream proxy if there is one, and says what was decided. There is
// no connection if the event has an Err.
func (g *Gate) Dial(ctx context.Context, address string) (net.Conn, Event) {
	t, err := g.admitAddress(address)
	if err != nil {
		return nil, Event{Host: t.host, Port: t.port, Err: err}
	}
	conn, route, err := g.dial(ctx, t)
	return conn, Event{Host: t.host, Port: t.port, Address: route.addr, Rule: route.rule.text, Err: err}
}

func (g *Gate) admitAddress(address string) (target, error) {
	host, portText, err := net.SplitHostPort(address)
	if err != nil {
		return target{}, err
	}
	port, err := strconv.ParseUint(portText, 10, 16)
	if err != nil {
		return target{}, fmt.Errorf("%q is not a port", portText)
	}
	return g.admit(host, uint16(port))
}

// A target is a destination whose host is known to be a name or an address.
type target struct {
	host string
	port uint16
	addr netip.Addr // set if DNS has no say: the host is an address, or is pinned
	bare bool       // the host is an address
}

func (t target) String() string {
	if t.port == 0 {
		return t.host
	}
	return net.JoinHostPort(t.host, strconv.Itoa(int(t.port)))
}

func (t target) refuse(format string, args ...any) error {
	return &Refusal{Host: t.host, Port: t.port, Reason: fmt.Sprintf(format, args...)}
}

// admitHost refuses a host that no rule covers on any port. It sends nothing.
func (g *Gate) admitHost(text string, port uint16) (target, error) {
	host, addr, ok := parseHost(text)
	t := target{host: host, port: port, addr: addr, bare: addr.IsValid()}
	if !ok {
		t.host = fmt.Sprintf("%+.*q", maxNameLength, text)
		return t, t.refuse("it is not a host that sandbox.network.allow can list")
	}
	if !t.bare {
		t.addr = g.pins[host]
	}
	if !slices.ContainsFunc(g.config.Allow, func(r Rule) bool { return r.coversHost(t) }) {
		return t, t.refuse("it is not in sandbox.network.allow")
	}
	return t, nil
}

// admit refuses a host and port that no rule covers. It sends nothing.
func (g *Gate) admit(host string, port uint16) (target, error) {
	t, err := g.admitHost(host, port)
	if err == nil && !slices.ContainsFunc(g.config.Allow, func(r Rule) bool { return r.coversHost(t) && r.coversPort(port) }) {
		err = t.refuse("sandbox.network.allow does not list that port for it")
	}
	return t, err
}

// A route is one way to a target that the policy allows.
type route struct {
	addr netip.Addr // not set if only the proxy can resolve the name
	rule Rule
}

// judge returns the route to an admitted target at addr, or a *Refusal.
func (g *Gate) judge(t target, addr netip.Addr) (route, error) {
	own, err := g.own()
	if err != nil {
		return route{}, fmt.Errorf("list this host's own addresses: %w", err)
	}
	kind := classify(addr, own)
	for _, rule := range g.config.Allow {
		if rule.reaches(t, addr, kind) {
			return route{addr, rule}, nil
		}
	}
	if kind == local {
		return route{}, t.refuse("its address is loopback, link-local, metadata or the worker's own, so sandbox.network.allow " +
			"must list that very address, or a name that sandbox.network.hosts pins to it")
	}
	return route{}, t.refuse("its address is private, so sandbox.network.allow must list the host or its range")
}

// routes resolves an admitted target, once, and keeps the addresses that the policy allows.
func (g *Gate) routes(ctx context.Context, t target) ([]route, error) {
	addrs, err := []netip.Addr{t.addr}, error(nil)
	if !t.addr.IsValid() {
		if addrs, err = g.config.Resolve(ctx, g.question(t.host)); len(addrs) == 0 {
			if rule, ok := g.namedToProxy(t); ok && g.config.Proxy.carries(t, netip.Addr{}) {
				return []route{{rule: rule}}, nil
			}
			return nil, lookupError(err)
		}
	}
	var routes []route
	for _, addr := range addrs {
		var found route
		if found, err = g.judge(t, addr.Unmap()); err == nil {
			routes = append(routes, found)
		}
	}
	if len(routes) == 0 {
		return nil, err
	}
	// One address of the other family goes second, in case the first family has no path.
	if i := slices.IndexFunc(routes, func(r route) bool { return r.addr.Is4() != routes[0].addr.Is4() }); i > 0 {
		routes[1], routes[i] = routes[i], routes[1]
	}
	return routes[:min(len(routes), maxAttempts)], nil
}

// question returns the name to look up. A final dot keeps the resolver from trying its search domains, where a name
// that the sandbox made up could meet a wildcard record and lead to a host that no rule lists. Only a name that the
// operator wrote goes without, and a single label, which the hosts file would not match with one.
func (g *Gate) question(host string) string {
	if !strings.Contains(host, ".") || slices.ContainsFunc(g.config.Allow, func(r Rule) bool { return r.domain == host }) {
		return host
	}
	return host + "."
}

// lookupError leaves out the address of the host's DNS server, since the text goes to the model.
func lookupError(err error) error {
	if dns, ok := errors.AsType[*net.DNSError](err); err == nil || ok && dns.IsNotFound {
		return errors.New("the worker's DNS does not know the name")
	}
	return errors.New("the worker's DNS gave no answer for the name")
}

// dial connects to an admitted target by the first of its routes that answers.
func (g *Gate) dial(ctx context.Context, t target) (net.Conn, route, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	routes, err := g.routes(ctx, t)
	if err != nil {
		return nil, route{}, err
	}
	type attempt struct {
		conn  net.Conn
		route route
		err   error
	}
	attempts := make(chan attempt)
	var failed attempt
	for running := 0; running > 0 || len(routes) > 0; {
		var next <-chan time.Time
		if len(routes) > 0 {
			go func(r route) {
				conn, err := g.connect(ctx, t, r.addr)
				select {
				case attempts <- attempt{conn, r, err}:
				case <-ctx.Done():
					if err == nil {
						conn.Close()
					}
				}
			}(routes[0])
			routes, running, next = routes[1:], running+1, time.After(attemptDelay)
		}
		select {
		case <-next:
		case <-ctx.Done():
			return nil, route{}, fmt.Errorf("no answer: %w", ctx.Err())
		case done := <-attempts:
			if running--; done.err == nil {
				return done.conn, done.route, nil
			} else if failed.err == nil {
				failed = done
			}
		}
	}
	return nil, failed.route, failed.err
}

func (g *Gate) connect(ctx context.Context, t target, addr netip.Addr) (net.Conn, error) {
	address := netip.AddrPortFrom(addr, t.port).String()
	if !g.config.Proxy.carries(t, addr) {
		return g.config.Dial(ctx, address)
	}
	if _, ok := g.namedToProxy(t); ok {
		address = t.String()
	}
	return g.tunnel(ctx, address)
}
