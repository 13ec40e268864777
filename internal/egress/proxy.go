package egress

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
)

const maxProxyReplyBytes = 64 << 10

// Proxy is an upstream HTTP proxy. It is asked to CONNECT to the address that the gate checked.
type Proxy struct {
	// URL is http://host:port or https://host:port.
	URL                *url.URL
	Username, Password string
	// Bypass lists what is dialled directly. An entry without a port covers every port.
	Bypass []Rule
	// SendNames gives the proxy a name in place of the address, if a rule lists that name and it is not pinned.
	SendNames bool
}

// carries reports whether a connection to the target at addr goes through the proxy, which may be nil.
func (p *Proxy) carries(t target, addr netip.Addr) bool {
	if p == nil {
		return false
	}
	// Loopback is this host's, and a proxy on another would reach its own.
	if host, proxy, _ := parseHost(p.URL.Hostname()); addr.IsLoopback() && !proxy.IsLoopback() && host != "localhost" {
		return false
	}
	t.addr = addr
	return !slices.ContainsFunc(p.Bypass, func(r Rule) bool { return r.coversHost(t) && (r.port == 0 || r.port == t.port) })
}

// namedToProxy returns the rule under which the proxy may resolve the target's name. A wildcard never is one.
func (g *Gate) namedToProxy(t target) (Rule, bool) {
	if g.config.Proxy != nil && g.config.Proxy.SendNames && !t.addr.IsValid() {
		for _, rule := range g.config.Allow {
			if rule.names(t) && rule.coversPort(t.port) {
				return rule, true
			}
		}
	}
	return Rule{}, false
}

// tunnel connects to address through the proxy.
func (g *Gate) tunnel(ctx context.Context, address string) (net.Conn, error) {
	proxy := g.config.Proxy
	host := proxy.URL.Hostname()
	if pin, ok := g.pins[canonical(host)]; ok {
		host = pin.String()
	}
	raw, err := g.config.Dial(ctx, net.JoinHostPort(host, cmp.Or(proxy.URL.Port(), defaultPort(proxy.URL.Scheme))))
	if err != nil {
		return nil, fmt.Errorf("sandbox.network.proxy: %w", err)
	}
	conn := raw
	if proxy.URL.Scheme == "https" {
		settings := g.TLSConfig()
		settings.ServerName = proxy.URL.Hostname()
		conn = tls.Client(raw, settings)
	}
	stop := context.AfterFunc(ctx, func() { raw.Close() })
	if err = proxy.ask(conn, address); !stop() {
		err = ctx.Err()
	}
	if err != nil {
		raw.Close()
		return nil, fmt.Errorf("sandbox.network.proxy: %w", err)
	}
	return conn, nil
}

func defaultPort(scheme string) string {
	if scheme == "http" {
		return "80"
	}
	return "443"
}

func (p *Proxy) ask(conn net.Conn, address string) error {
	request := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: address}, Host: address, Header: http.Header{}}
	if p.Username != "" {
		request.Header.Set("Proxy-Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(p.Username+":"+p.Password)))
	}
	if err := request.Write(conn); err != nil {
		return err
	}
	// The body is the tunnel, so it is not closed.
	response, err := http.ReadResponse(bufio.NewReader(byteReader{io.LimitReader(conn, maxProxyReplyBytes)}), request)
	switch {
	case err != nil:
		return fmt.Errorf("read its reply: %w", err)
	case response.StatusCode == http.StatusProxyAuthRequired:
		return fmt.Errorf("it answered %d; check username and password", response.StatusCode)
	case response.StatusCode/100 != 2:
		return fmt.Errorf("it answered %d %s to CONNECT %s", response.StatusCode, http.StatusText(response.StatusCode), address)
	}
	return nil
}

// byteReader never reads ahead, so a greeting that follows the proxy's reply stays in the connection.
type byteReader struct{ io.Reader }

func (r byteReader) Read(p []byte) (int, error) { return r.Reader.Read(p[:min(len(p), 1)]) }
