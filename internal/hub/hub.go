// Package hub is the control plane that ships with envworker: an HTTP API and an MCP endpoint for agents, in front of a
// link.Server for workers. It also has a client for that API. docs/hub.md describes it.
package hub

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"path"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/envworker/envworker/link"
)

const (
	// DefaultAddress is where a hub listens, and where clients look for one.
	DefaultAddress = "127.0.0.1:8470"

	// There is no deadline for a whole request: a command may take an hour, and a confirmation longer.
	headerTimeout  = 30 * time.Second
	idleTimeout    = 5 * time.Minute
	maxHeaderBytes = 64 << 10
	// stopGrace lets short requests finish. It is brief because the next hub cannot listen meanwhile, and calls lose
	// nothing by being asked for again.
	stopGrace = time.Second
)

// errRestarting ends the requests that are open when the hub stops.
var errRestarting = link.Errorf(link.Unavailable, "the hub is restarting; send the request again, a call with the same id")

// Config configures a hub.
type Config struct {
	// Listen is a host and port. Reload cannot change it.
	Listen string
	// APITokens are for agents. Those in Link are for workers.
	APITokens link.Tokens
	Link      link.ServerConfig
	// Certificate turns TLS on. Reload can replace it, but not add or remove it.
	Certificate *tls.Certificate
	// AllowPlaintext permits listening beyond loopback without TLS.
	AllowPlaintext bool
}

func (c Config) check() error {
	host, _, err := net.SplitHostPort(c.Listen)
	switch {
	case err != nil:
		return fmt.Errorf("cannot listen on %q: give a host and a port, such as %s", c.Listen, DefaultAddress)
	case len(c.APITokens) == 0 || len(c.Link.Tokens) == 0:
		return errors.New("the hub needs two tokens: set ENVWORKER_API_TOKEN for agents and ENVWORKER_LINK_TOKEN for workers, each to the output of `openssl rand -hex 32`")
	case slices.ContainsFunc(c.APITokens, c.Link.Tokens.Has):
		return errors.New("the API token and the link token must differ, or every worker could use every session")
	case c.Certificate == nil && !c.AllowPlaintext && !link.IsLoopback(host):
		return fmt.Errorf("listening on %s without TLS would expose tokens and calls: set hub.tls, or --allow-plaintext behind a proxy that ends TLS", c.Listen)
	}
	for _, token := range slices.Concat(c.APITokens, c.Link.Tokens) {
		if err := link.CheckToken("a token", token); err != nil {
			return err
		}
	}
	return nil
}

// Hub serves agents and workers on one port.
type Hub struct {
	log      *slog.Logger
	config   atomic.Pointer[Config]
	links    *link.Server
	listener net.Listener
	api      *http.ServeMux
	mcpCalls sync.Map // of mcpRequest to context.CancelFunc
}

// Listen checks the config and takes the port. Run serves it.
func Listen(config Config, log *slog.Logger) (*Hub, error) {
	if err := config.check(); err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", config.Listen)
	if err != nil {
		return nil, fmt.Errorf("%w (choose another address with --listen)", err)
	}
	h := &Hub{log: log, links: link.NewServer(config.Link, log), listener: listener}
	h.config.Store(&config)
	h.api = h.routes()
	return h, nil
}

// URL returns an address at which this host reaches the hub.
func (h *Hub) URL() string {
	config, address := h.config.Load(), h.listener.Addr().(*net.TCPAddr)
	host, _, _ := net.SplitHostPort(config.Listen)
	if address.IP.IsUnspecified() {
		host = "127.0.0.1"
	}
	scheme := "http://"
	if config.Certificate != nil {
		scheme = "https://"
	}
	return scheme + net.JoinHostPort(host, fmt.Sprint(address.Port))
}

// Reload takes new tokens, certificate and times. A config that is wrong changes nothing.
func (h *Hub) Reload(config Config) error {
	if err := config.check(); err != nil {
		return err
	}
	if old := h.config.Load(); config.Listen != old.Listen || (config.Certificate == nil) != (old.Certificate == nil) {
		return errors.New("changing the address, or turning TLS on or off, needs a restart")
	}
	h.config.Store(&config)
	h.links.Reload(config.Link)
	return nil
}

// Run serves until ctx ends. Requests that are still open are then told to come again.
func (h *Hub) Run(ctx context.Context) error {
	requests, endRequests := context.WithCancelCause(context.WithoutCancel(ctx))
	defer endRequests(nil)
	server := &http.Server{
		Handler:           http.HandlerFunc(h.serveHTTP),
		BaseContext:       func(net.Listener) context.Context { return requests },
		ReadHeaderTimeout: headerTimeout, IdleTimeout: idleTimeout, MaxHeaderBytes: maxHeaderBytes,
		ErrorLog:                     slog.NewLogLogger(h.log.Handler(), slog.LevelDebug),
		DisableGeneralOptionsHandler: true,
	}
	defer h.links.Close()
	defer server.Close()

	served := make(chan error, 1)
	go func() {
		if h.config.Load().Certificate == nil {
			served <- server.Serve(h.listener)
			return
		}
		server.TLSConfig = &tls.Config{
			MinVersion:     tls.VersionTLS12,
			GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return h.config.Load().Certificate, nil },
		}
		served <- server.ServeTLS(h.listener, "", "")
	}()
	select {
	case err := <-served:
		return fmt.Errorf("serve the hub: %w", err)
	case <-ctx.Done():
	}

	wait := func() {
		stopping, cancel := context.WithTimeout(context.WithoutCancel(ctx), stopGrace)
		defer cancel()
		_ = server.Shutdown(stopping) // Close ends what is left
	}
	wait()
	endRequests(errRestarting)
	wait() // the time to answer counts from now, however long the first wait took
	if err := <-served; !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("serve the hub: %w", err)
	}
	return nil
}

// serveHTTP checks the token before anything else looks at the request.
func (h *Hub) serveHTTP(w http.ResponseWriter, r *http.Request) {
	isAgent := h.config.Load().APITokens.Has(link.Bearer(r))
	if !isAgent { // or a body that never ends would hold its connection for ever; a link sets its own deadlines
		_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(headerTimeout))
	}
	switch {
	case r.URL.Path == "/healthz":
		writeJSON(w, map[string]string{"status": "ok"})
	case r.URL.Path == link.Path:
		h.links.ServeHTTP(w, r)
	case !isAgent:
		link.WriteError(w, link.Errorf(link.Unauthorized, "the API token is missing or wrong; send the header Authorization: Bearer $ENVWORKER_API_TOKEN"))
	case r.URL.Path != "/" && path.Clean(r.URL.Path) != r.URL.Path: // the mux would redirect it, perhaps to another session
		link.WriteError(w, link.Errorf(link.Invalid, "the path %.200q is not valid: a part of it is empty, . or ..", r.URL.Path))
	default:
		h.api.ServeHTTP(w, r)
	}
}
