package egress

import (
	"context"
	"crypto/x509"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
)

// greetingProxy answers a CONNECT with its target, in the same write as its reply, and connects to nothing.
var greetingProxy = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
	if r.Header.Get("Proxy-Authorization") != "Basic bWU6cEBzcw==" {
		w.WriteHeader(http.StatusProxyAuthRequired)
		return
	}
	conn, _, _ := http.NewResponseController(w).Hijack()
	defer conn.Close()
	_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\n\r\nproxy to "+r.RequestURI)
})

// through returns what became of a connection to address.
func through(t *testing.T, server *httptest.Server, proxy Proxy, answer, address string) string {
	t.Helper()
	gate, network := fakeGate(t, "a.com loop.corp ten.corp preset:internet", answer)
	proxy.URL, _ = url.Parse(server.URL)
	gate.config.Proxy = &proxy
	if server.TLS != nil {
		gate.roots = x509.NewCertPool()
		gate.roots.AddCert(server.Certificate())
	}
	gate.config.Dial = func(ctx context.Context, address string) (net.Conn, error) {
		if address == proxy.URL.Host {
			return net.Dial("tcp", address)
		}
		return network.dial(ctx, address)
	}
	conn, err := dialThrough(t.Context(), gate, address)
	if err != nil {
		return err.Error()
	}
	defer conn.Close()
	if len(network.dialled) > 0 {
		return "direct to " + network.dialled[0]
	}
	greeting, _ := io.ReadAll(conn)
	return string(greeting)
}

func TestProxy(t *testing.T) {
	for _, server := range []*httptest.Server{httptest.NewServer(greetingProxy), httptest.NewTLSServer(greetingProxy)} {
		defer server.Close()
		for _, c := range []struct {
			bypass                string
			sendNames             bool
			address, answer, want string
		}{
			{"", false, "a.com:443", "93.184.0.1", "proxy to 93.184.0.1:443"},
			{"", false, "a.com:443", "169.254.169.254", "is blocked"},
			{"", false, "any.org:443", "10.0.0.1", "is blocked"},
			{"", false, "a.com:443", "", "does not know the name"},
			{"a.com", false, "x.a.com:443", "10.0.0.1", "direct to 10.0.0.1:443"},
			{"a.com:80", false, "a.com:443", "10.0.0.1", "proxy to 10.0.0.1:443"},
			{"10.0.0.0/8", false, "a.com:443", "10.0.0.1", "direct to 10.0.0.1:443"},
			{"", true, "a.com:443", "93.184.0.1", "proxy to a.com:443"},
			{"", true, "a.com:443", "", "proxy to a.com:443"},
			{"", true, "a.com:443", "127.0.0.1", "is blocked"},
			{"", true, "ten.corp:443", "", "proxy to 10.1.0.7:443"},
			{"", true, "any.org:443", "93.184.0.1", "proxy to 93.184.0.1:443"},
			{"", true, "any.org:443", "", "does not know the name"},
			{"a.com", true, "a.com:443", "", "does not know the name"},
		} {
			proxy := Proxy{Username: "me", Password: "p@ss", Bypass: rules(t, c.bypass), SendNames: c.sendNames}
			if got := through(t, server, proxy, c.answer, c.address); !strings.Contains(got, c.want) {
				t.Errorf("%+v: got %q", c, got)
			}
		}
		got := through(t, server, Proxy{Username: "me", Password: "wrong"}, "93.184.0.1", "a.com:443")
		if !strings.Contains(got, "sandbox.network.proxy: it answered 407") {
			t.Errorf("with a wrong password: %q", got)
		}
	}
}

func TestLoopbackNeverGoesToAProxyOnAnotherHost(t *testing.T) {
	gate, network := fakeGate(t, "loop.corp")
	gate.config.Proxy = &Proxy{URL: &url.URL{Scheme: "http", Host: "proxy.corp:3128"}}
	if _, err := dialThrough(t.Context(), gate, "loop.corp:80"); err != nil || network.dialled[0] != "127.0.0.1:80" {
		t.Errorf("dialled %q: %v", network.dialled, err)
	}
}
