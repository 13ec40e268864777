package egress

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"
)

const token = "tok-Zx81kQm3TtB7vLw0"

var placeholder = Placeholder("TOKEN")

func secretFor(origins ...string) []Secret {
	secret := Secret{Name: "TOKEN", Value: token, Hosts: make([]Origin, len(origins))}
	for i, text := range origins {
		must(0, secret.Hosts[i].UnmarshalText([]byte(text)))
	}
	return []Secret{secret}
}

// A site is a TLS server at example.com, which has the secret, and a client that reaches it through a relay.
type site struct {
	*bench
	server    *httptest.Server
	transport *http.Transport
	host      string
}

func newSite(t testing.TB, handler http.HandlerFunc) *site {
	server := httptest.NewUnstartedServer(handler)
	server.EnableHTTP2, server.TLS = true, &tls.Config{NextProtos: []string{"h2", "http/1.1"}}
	server.StartTLS()
	t.Cleanup(server.Close)
	port := portOf(server.Listener)
	s := &site{server: server, host: fmt.Sprint("example.com:", port)}
	config := allowing(t, port, "example.com")
	config.CAs, config.Secrets = []*x509.Certificate{server.Certificate()}, secretFor(s.host)
	s.bench = newBench(t, config)
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(must(s.gate.Load().Bundle(s.authority)))
	s.transport = &http.Transport{
		TLSClientConfig: &tls.Config{RootCAs: roots},
		DialContext: func(_ context.Context, _, address string) (net.Conn, error) {
			host, _, _ := net.SplitHostPort(address)
			return s.connect(host, port), nil
		},
	}
	return s
}

// request makes a GET with the placeholder as a bearer token, and further headers as name and value.
func (s *site) request(path string, headers ...string) *http.Request {
	request := must(http.NewRequest(http.MethodGet, "https://"+s.host+path, nil))
	request.Header.Set("Authorization", "Bearer "+placeholder)
	for pair := range slices.Chunk(headers, 2) {
		request.Header.Set(pair[0], pair[1])
	}
	return request
}

// dump returns all that the client gets.
func (s *site) dump(request *http.Request) string {
	response := must(s.transport.RoundTrip(request))
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return fmt.Sprintln(response.Proto, response.Status, response.Header, string(body), response.Trailer, err)
}

func TestSecretGoesOnlyIntoHeadersForItsHost(t *testing.T) {
	seen := make(chan string, 1)
	s := newSite(t, func(_ http.ResponseWriter, r *http.Request) {
		_, password, _ := r.BasicAuth()
		seen <- string(must(httputil.DumpRequest(r, true))) + " password=" + password
	})
	request := must(http.NewRequest(http.MethodPost, "https://"+s.host+"/a%2Fb?q="+placeholder, strings.NewReader("body="+placeholder)))
	request.SetBasicAuth("me", placeholder)
	request.Header.Set("X-Key", "k "+placeholder)
	s.dump(request)
	got := <-seen
	for _, want := range []string{"password=" + token, "X-Key: k " + token, "/a%2Fb?q=" + placeholder, "body=" + placeholder, "Host: " + s.host} {
		if !strings.Contains(got, want) {
			t.Errorf("the server did not get %q: %s", want, got)
		}
	}
	if !slices.ContainsFunc(s.events, func(e Event) bool { return slices.Equal(e.Secrets, []string{"TOKEN"}) }) {
		t.Errorf("recorded %+v", s.events)
	}

	// A subdomain is allowed, but its TLS is not ended, whatever Host header it is given.
	request = s.request("/")
	request.URL.Host = "sub." + s.host
	response := must(s.transport.RoundTrip(request))
	response.Body.Close()
	if got := <-seen; strings.Contains(got, token) || !response.TLS.PeerCertificates[0].Equal(s.server.Certificate()) {
		t.Errorf("the subdomain was intercepted: %s", got)
	}

	request = s.request("/")
	request.Host = "other.example.com"
	if got := s.dump(request); !strings.Contains(got, "403") || len(seen) > 0 {
		t.Errorf("a request for another site at the same address got %s", got)
	}
}

func TestNoEchoBringsTheSecretBack(t *testing.T) {
	raw := func(w http.ResponseWriter, text string) {
		conn, _, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		fmt.Fprint(conn, text)
	}
	var basic string
	s := newSite(t, func(w http.ResponseWriter, r *http.Request) {
		value := r.Header.Get("Authorization")
		switch r.URL.Path {
		case "/body":
			fmt.Fprint(w, value)
		case "/basic":
			basic = value
			fmt.Fprint(w, value)
		case "/header":
			w.Header().Set("Location", "/?auth="+value)
			w.Header().Set("X-"+token, "in the name")
		case "/early":
			w.Header().Set("Link", value)
			w.WriteHeader(http.StatusEarlyHints)
		case "/trailer":
			w.Header().Set("Trailer", "Seen")
			fmt.Fprint(w, "body")
			w.Header().Set("Seen", value)
		case "/gzip":
			w.Header().Set("Content-Encoding", "gzip")
			zipped := gzip.NewWriter(w)
			fmt.Fprint(zipped, value)
			zipped.Close()
		case "/brotli":
			w.Header().Set("Content-Encoding", "br")
			fmt.Fprint(w, "opaque")
		case "/chunks":
			for _, c := range value {
				fmt.Fprintf(w, "%c", c)
				w.(http.Flusher).Flush()
			}
		case "/part":
			w.Header().Set("Content-Range", "bytes 0-15/27")
			w.WriteHeader(http.StatusPartialContent)
			fmt.Fprint(w, value[:16])
		case "/cut":
			raw(w, "HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n"+value[:20])
		case "/status":
			raw(w, "HTTP/1.1 200 "+value+"\r\n\r\n")
		case "/malformed":
			raw(w, value[:20]+"\r\n\r\n")
		}
	})
	for path, want := range map[string]string{
		"/body": "Bearer ****", "/header": "auth=Bearer [secret]", "/early": "200 OK", "/trailer": "Seen:[Bearer [secret]]",
		"/gzip": "Bearer ****", "/brotli": "502", "/chunks": "Bearer ****", "/part": "502", "/cut": "unexpected EOF",
		"/status": "200 OK", "/malformed": "502",
	} {
		got := s.dump(s.request(path, "Accept-Encoding", "br, gzip")) + strings.Join(s.Notes(), "")
		if !strings.Contains(got, want) || strings.Contains(strings.ToLower(got), strings.ToLower(token[:7])) {
			t.Errorf("%s: want %q and no secret, got %s", path, want, got)
		}
	}
	for _, user := range []string{"a", "ab", "abc"} {
		request := s.request("/basic")
		request.SetBasicAuth(user, placeholder)
		if got := s.dump(request); !strings.Contains(got, "Basic "+strings.Repeat("*", len(basic)-len("Basic "))) {
			t.Errorf("as %s: got %s", user, got)
		}
	}
}

func TestWhatARequestsSecretsExpandToIsBounded(t *testing.T) {
	s := newSite(t, func(http.ResponseWriter, *http.Request) {})
	repeated, login := s.request("/", "X-Key", strings.Repeat(placeholder, maxPlaceholders)), s.request("/")
	login.SetBasicAuth(strings.Repeat("u", 60<<10), placeholder)
	for _, request := range []*http.Request{repeated, login} {
		if got := s.dump(request); !strings.Contains(got, "403") || !strings.Contains(got, "at most") {
			t.Errorf("got %s", got)
		}
	}
	if got := s.dump(s.request("/", "Cookie", strings.Repeat("c", 60<<10))); !strings.Contains(got, "200 OK") {
		t.Errorf("with a long header that has no secret: %s", got)
	}
}

func TestAReplyThatComesBeforeTheUploadEndsSaysThatTheConnectionCloses(t *testing.T) {
	s := newSite(t, func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).EnableFullDuplex()
		if r.URL.Path == "/early" {
			w.Header().Set("Connection", "close")
			w.Header().Set("Content-Length", "0")
			w.WriteHeader(http.StatusUnauthorized)
			w.(http.Flusher).Flush()
		}
		_, _ = io.Copy(io.Discard, r.Body)
	})
	settings := s.transport.TLSClientConfig.Clone()
	settings.ServerName = "example.com"
	conn := tls.Client(s.connect("example.com", portOf(s.server.Listener)), settings)
	replies := bufio.NewReader(conn)
	const request = "PUT %s HTTP/1.1\r\nHost: example.com\r\nContent-Length: %d\r\n\r\n%s"
	fmt.Fprintf(conn, request, "/whole", 4, "body")
	if response := must(http.ReadResponse(replies, nil)); response.StatusCode != http.StatusOK || response.Close {
		t.Errorf("after the whole body: %v", response)
	}
	fmt.Fprintf(conn, request, "/early", 1<<20, strings.Repeat("x", 64<<10))
	if response := must(http.ReadResponse(replies, nil)); response.StatusCode != http.StatusUnauthorized || !response.Close {
		t.Errorf("in mid-upload: %v", response)
	}
}

func TestARangeIsThatRangeOfTheMaskedWhole(t *testing.T) {
	file := token + strings.Repeat("0123456789", 10) + token + strings.Repeat("abcdefghi ", 10) + token
	masked := strings.ReplaceAll(file, token, strings.Repeat("*", len(token)))
	s := newSite(t, func(w http.ResponseWriter, r *http.Request) {
		http.ServeContent(w, r, "", time.Time{}, strings.NewReader(file))
	})
	end := rapid.OneOf(rapid.Just(""), rapid.Map(rapid.IntRange(1, len(file)+60), strconv.Itoa), rapid.Just("0"))
	rapid.Check(t, func(t *rapid.T) {
		first, last := end.Draw(t, "first"), end.Draw(t, "last")
		request := s.request("/", "Range", "bytes="+first+"-"+last)
		want := httptest.NewRecorder()
		http.ServeContent(want, request, "", time.Time{}, strings.NewReader(masked))
		got := must(s.transport.RoundTrip(request))
		body := string(must(io.ReadAll(got.Body)))
		switch {
		case first == "" && number(last) == 0, last != "" && number(first) > number(last):
			if body != masked {
				t.Fatalf("an invalid range got %q", body)
			}
		case got.StatusCode != want.Code || got.Header.Get("Content-Range") != want.Header().Get("Content-Range"),
			want.Code == http.StatusPartialContent && body != want.Body.String():
			t.Fatalf("got %v %q, want %v %q", got, body, want.Result(), want.Body)
		}
	})
	if got := s.dump(s.request("/", "Range", "bytes=0-5,6-12")); !strings.Contains(got, masked) {
		t.Errorf("two ranges got %s", got)
	}
}

func TestBothDirectionsStream(t *testing.T) {
	for _, http2 := range []bool{false, true} {
		s := newSite(t, func(w http.ResponseWriter, r *http.Request) {
			_ = http.NewResponseController(w).EnableFullDuplex()
			w.(http.Flusher).Flush()
			for lines := bufio.NewScanner(r.Body); lines.Scan(); w.(http.Flusher).Flush() {
				fmt.Fprintln(w, r.ProtoMajor, lines.Text())
			}
		})
		s.transport.Protocols = new(http.Protocols)
		s.transport.Protocols.SetHTTP1(!http2)
		s.transport.Protocols.SetHTTP2(http2)
		body, send := io.Pipe()
		response := must(s.transport.RoundTrip(must(http.NewRequest(http.MethodPost, "https://"+s.host, body))))
		lines := bufio.NewReader(response.Body)
		for i := range 3 {
			fmt.Fprintln(send, i)
			if got, err := lines.ReadString('\n'); got != fmt.Sprintln(response.ProtoMajor, i) || http2 != (response.ProtoMajor == 2) {
				t.Fatalf("%s: got %q, %v", response.Proto, got, err)
			}
		}
		send.Close()
		must(io.ReadAll(lines))
	}
}

func TestTheConfigDecidesWhetherTLSIsSpoken(t *testing.T) {
	seen := make(chan string, 1)
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { seen <- r.Header.Get("X-Key") }))
	defer server.Close()
	port := portOf(server.Listener)
	config := allowing(t, port, "a.test", "b.test")
	config.Secrets = secretFor(fmt.Sprint("http://a.test:", port), fmt.Sprint("b.test:", port))
	b := newBench(t, config)
	for _, host := range []string{"a.test", "b.test"} {
		conn := b.connect(host, port)
		fmt.Fprintf(conn, "GET / HTTP/1.0\r\nX-Key: %s\r\n\r\n", placeholder)
		_, _ = io.ReadAll(conn)
	}
	if got := <-seen; got != token || len(seen) > 0 {
		t.Errorf("the server got %q, and %d more requests", got, len(seen))
	}
	b.wantNote("b.test", "must use https")
}

func TestAnUntrustedServerGetsNoRequest(t *testing.T) {
	s := newSite(t, func(http.ResponseWriter, *http.Request) { t.Error("the server got a request") })
	config := s.gate.Load().config
	config.CAs = nil
	s.SetGate(loopbackGate(config))
	if got := s.dump(s.request("/")); !strings.Contains(got, "502") {
		t.Errorf("got %s", got)
	}
	s.wantNote("sandbox.network.ca_file")
}

func TestARotatedSecretIsUsedOnOpenConnections(t *testing.T) {
	seen := make(chan string, 2)
	s := newSite(t, func(_ http.ResponseWriter, r *http.Request) { seen <- r.Header.Get("Authorization") })
	s.dump(s.request("/"))
	config := s.gate.Load().config
	config.Secrets = secretFor(s.host)
	config.Secrets[0].Value = "rotated"
	s.SetGate(loopbackGate(config))
	s.dump(s.request("/"))
	if first, second := <-seen, <-seen; first != "Bearer "+token || second != "Bearer rotated" {
		t.Errorf("the server got %q and %q", first, second)
	}
}

func BenchmarkInterceptedDownload(b *testing.B) {
	file := bytes.Repeat([]byte("Some text, as in a tarball of sources.\n"), 1<<20)
	s := newSite(b, func(w http.ResponseWriter, r *http.Request) {
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(file))
	})
	b.SetBytes(int64(len(file)))
	for b.Loop() {
		must(io.Copy(io.Discard, must(s.transport.RoundTrip(s.request("/"))).Body))
	}
}
