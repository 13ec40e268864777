package egress

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/envworker/envworker/internal/mask"
)

const (
	handshakeTimeout = 30 * time.Second
	maxHeaderBytes   = 128 << 10
	// maxStreams bounds the requests at once on one HTTP/2 connection. Others wait in the client.
	maxStreams = 16
)

// An interceptor speaks HTTP on one connection to a host that has secrets, and makes each request anew to that host.
type interceptor struct {
	relay     *Relay
	flow      *flow
	scheme    string
	transport *http.Transport
}

// intercept serves the client until it closes.
func (r *Relay) intercept(ctx context.Context, f *flow, scheme string, client *net.TCPConn) {
	defer client.Close()
	var conn net.Conn = client
	if scheme == "https" {
		var err error
		if conn, err = r.handshake(ctx, f, client); err != nil {
			r.fail(ctx, f.target, route{}, err)
			return
		}
	}
	secured, _ := conn.(*tls.Conn)
	transport := &http.Transport{
		DialContext: func(context.Context, string, string) (net.Conn, error) {
			server, _, err := r.dial(ctx, f)
			if err != nil {
				return nil, dialError{err}
			}
			return server, nil
		},
		TLSClientConfig:        r.gate.Load().TLSConfig(),
		TLSHandshakeTimeout:    handshakeTimeout,
		ForceAttemptHTTP2:      secured != nil && secured.ConnectionState().NegotiatedProtocol == "h2",
		DisableCompression:     true,
		ExpectContinueTimeout:  time.Second,
		MaxResponseHeaderBytes: maxHeaderBytes,
		MaxConnsPerHost:        2,
	}
	defer transport.CloseIdleConnections()
	listener := &oneConnection{conn: conn, closed: make(chan struct{})}
	server := &http.Server{
		Handler:        &interceptor{relay: r, flow: f, scheme: scheme, transport: transport},
		BaseContext:    func(net.Listener) context.Context { return ctx },
		MaxHeaderBytes: maxHeaderBytes,
		HTTP2:          &http.HTTP2Config{MaxConcurrentStreams: maxStreams},
		ErrorLog:       slog.NewLogLogger(slog.DiscardHandler, slog.LevelError), // what a client does wrong is for the client
		ConnState: func(_ net.Conn, state http.ConnState) {
			if state == http.StateClosed {
				listener.Close()
			}
		},
	}
	_ = server.Serve(listener) // always the listener's own error
}

func (r *Relay) handshake(ctx context.Context, f *flow, client net.Conn) (net.Conn, error) {
	certificate, err := r.authority.certificate(f.host)
	if err != nil {
		return nil, err
	}
	// HTTP/1.1 comes first because it moves bulk data faster. HTTP/2 is for clients that have nothing else, as in gRPC.
	conn := tls.Server(client, &tls.Config{Certificates: []tls.Certificate{*certificate}, NextProtos: []string{"http/1.1", "h2"}, MinVersion: tls.VersionTLS12})
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	if err := conn.HandshakeContext(ctx); err != nil {
		return nil, errors.New("the worker ends TLS for this host, as sandbox.secrets names it, and the client did not complete " +
			"the handshake; it must use https and trust the authorities in " + BundlePath)
	}
	return conn, nil
}

// oneConnection is a listener that gives one connection, and then waits to be closed.
type oneConnection struct {
	conn     net.Conn
	accepted bool
	closed   chan struct{}
	once     sync.Once
}

func (l *oneConnection) Accept() (net.Conn, error) {
	if !l.accepted {
		l.accepted = true
		return l.conn, nil
	}
	<-l.closed
	return nil, net.ErrClosed
}

func (l *oneConnection) Close() error {
	l.once.Do(func() { close(l.closed) })
	return nil
}

func (l *oneConnection) Addr() net.Addr { return l.conn.LocalAddr() }

func (i *interceptor) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	i.relay.moved.Add(1)
	_ = http.NewResponseController(w).EnableFullDuplex() // HTTP/2 always is
	body := &upload{from: r.Body, moved: &i.relay.moved}
	reply, err := i.send(r, body)
	if err != nil {
		status := http.StatusBadGateway
		if _, refused := errors.AsType[*Refusal](err); refused {
			status = http.StatusForbidden
		}
		w.Header().Set("Connection", "close")
		http.Error(w, "envworker: "+i.relay.fail(r.Context(), i.flow.target, route{}, err), status)
		return
	}
	defer reply.Body.Close()
	// In full duplex, net/http drops a connection whose request outlasts its reply, so the client must not use it again.
	if r.ProtoMajor == 1 && r.ContentLength != 0 && !body.ended.Load() {
		w.Header().Set("Connection", "close")
	}
	if err := reply.deliver(w, &i.relay.moved); err != nil {
		panic(http.ErrAbortHandler) // net/http's way to cut a reply short, so that it does not look whole
	}
}

// An upload is a request's body on its way to the server.
type upload struct {
	from  io.Reader
	moved *atomic.Int64
	ended atomic.Bool
}

func (u *upload) Read(p []byte) (int, error) {
	n, err := u.from.Read(p)
	u.moved.Add(int64(n))
	u.ended.Store(errors.Is(err, io.EOF))
	return n, err
}

// send makes the request to the flow's own target, whatever the request says, with the secrets in it.
func (i *interceptor) send(r *http.Request, body io.Reader) (*reply, error) {
	t := i.flow.target
	// Many sites can share an address, and the Host header would pick one of the others.
	if named, _, _ := parseHost((&url.URL{Host: r.Host}).Hostname()); r.Host != "" && named != t.host {
		return nil, t.refuse("sandbox.secrets names this host, so a request's Host header must name it too")
	}
	if r.Method == http.MethodConnect || strings.EqualFold(r.Header.Get("Upgrade"), "websocket") {
		return nil, t.refuse("sandbox.secrets names this host, so it takes plain HTTP requests only, not WebSocket or CONNECT")
	}
	out := &http.Request{
		Method:        r.Method,
		URL:           &url.URL{Scheme: i.scheme, Host: t.String(), Path: r.URL.Path, RawPath: r.URL.RawPath, RawQuery: r.URL.RawQuery, ForceQuery: r.URL.ForceQuery},
		Host:          strings.TrimSuffix(t.String(), ":"+defaultPort(i.scheme)),
		Header:        r.Header.Clone(),
		ContentLength: r.ContentLength,
		Trailer:       r.Trailer,
	}
	if r.ContentLength != 0 {
		out.Body = io.NopCloser(body)
	}
	dropHopHeaders(out.Header)
	if r.Header.Get("Te") == "trailers" {
		out.Header.Set("Te", "trailers")
	}
	if out.Header["User-Agent"] == nil {
		out.Header.Set("User-Agent", "") // or net/http adds its own
	}

	scheme, secrets := i.relay.gate.Load().secretsFor(t)
	if len(secrets) == 0 || scheme != i.scheme {
		return nil, t.refuse("sandbox.secrets has changed for it; connect again")
	}
	used, masker, err := inject(out.Header, secrets)
	if err != nil {
		return nil, t.refuse("sandbox.secrets names this host, and %v", err)
	}
	wanted := prepare(out, masker)
	if len(used) > 0 {
		if err := i.relay.record(Event{Host: t.host, Port: t.port, Secrets: used}); err != nil {
			return nil, err
		}
	}
	response, err := i.transport.RoundTrip(out.WithContext(r.Context()))
	if err != nil {
		return nil, withoutReply(err, masker)
	}
	reply, err := newReply(response, masker, wanted)
	if err != nil {
		response.Body.Close()
	}
	return reply, err
}

// withoutReply returns an error that is safe to show. Those of net/http can quote part of a malformed reply, and so
// part of a secret, which no masker would know.
func withoutReply(err error, masker *mask.Masker) error {
	if failed, ok := errors.AsType[dialError](err); ok {
		return failed.error
	}
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return fmt.Errorf("%s; a private authority belongs in sandbox.network.ca_file", masker.String(err.Error()))
	}
	if _, ok := errors.AsType[tls.RecordHeaderError](err); ok {
		return errors.New("the server does not speak TLS; for such a one, sandbox.secrets must name the host with http://")
	}
	return errors.New("the server closed the connection, or its reply was not HTTP")
}

type dialError struct{ error }

// dropHopHeaders removes the headers that belong to one connection (RFC 9110, section 7.6.1).
func dropHopHeaders(header http.Header) {
	for name := range strings.SplitSeq(strings.Join(header["Connection"], ","), ",") {
		header.Del(strings.TrimSpace(name))
	}
	maps.DeleteFunc(header, func(name string, _ []string) bool {
		switch name {
		case "Connection", "Keep-Alive", "Proxy-Connection", "Te", "Trailer", "Transfer-Encoding", "Upgrade":
			return true
		}
		return false
	})
}
