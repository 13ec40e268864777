package link

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v7"
	"github.com/gorilla/websocket"
)

const (
	// Path is where a hub serves the websocket.
	Path = "/v1/link"

	firstRetry = 50 * time.Millisecond
	maxRetry   = 5 * time.Second
	// steady is how long a connection must last for the next retry to be quick again.
	steady = time.Second
)

// Identity says who a worker is.
type Identity struct {
	// Key gives the worker its ID, and so its sessions. It must outlive the process.
	Key ed25519.PrivateKey
	// BootID must change whenever the worker may have forgotten calls that it started.
	BootID string
	// Name and Version are for people.
	Name, Version string
}

// ClientConfig says how a worker reaches its control plane.
type ClientConfig struct {
	// URL is a wss:// or ws:// address. Without a path, Path is used.
	URL   string
	Token string
	// Labels are matched against those that a new session asks for.
	Labels map[string]string
	// TLS may be nil. It is never changed.
	TLS *tls.Config
	// AllowPlaintext permits ws:// beyond loopback.
	AllowPlaintext bool
	// Proxy is as in http.Transport, except that nil means http.ProxyFromEnvironment.
	Proxy func(*http.Request) (*url.URL, error)
	// Ping is the time between pings. Zero means DefaultPing.
	Ping time.Duration
}

// Check reports what is wrong with the config.
func (c ClientConfig) Check() error {
	if _, err := ParseURL(c.URL, c.AllowPlaintext); err != nil {
		return err
	}
	return CheckToken("the link token", c.Token)
}

// ParseURL returns the websocket address that raw means. It takes https:// and http:// for wss:// and ws://.
func ParseURL(raw string, allowPlaintext bool) (*url.URL, error) {
	u, err := url.Parse(strings.TrimSpace(raw))
	if err == nil {
		u.Scheme = strings.Replace(u.Scheme, "http", "ws", 1)
	}
	switch {
	case err != nil || u.Hostname() == "" || u.Scheme != "ws" && u.Scheme != "wss":
		return nil, errors.New("the link's URL must look like wss://hub.example.com/v1/link")
	case u.User != nil:
		return nil, errors.New("the link's URL must not hold a password; give a token")
	case u.Scheme == "ws" && !allowPlaintext && !IsLoopback(u.Hostname()):
		return nil, fmt.Errorf("ws:// would send the token and every call to %s unencrypted; use wss://, or set link.allow_plaintext", u.Host)
	}
	if strings.Trim(u.Path, "/") == "" {
		u.Path = Path
	}
	return u, nil
}

// IsLoopback reports whether host, which has no port, can only mean this machine.
func IsLoopback(host string) bool {
	address, err := netip.ParseAddr(host)
	return strings.EqualFold(host, "localhost") || err == nil && address.IsLoopback()
}

// Client is a worker's end of the link.
type Client struct {
	worker   Worker
	identity Identity
	log      *slog.Logger
	config   atomic.Pointer[ClientConfig]
	reloaded chan struct{}
	linked   atomic.Bool
}

// NewClient checks the config. Run connects.
func NewClient(worker Worker, identity Identity, config ClientConfig, log *slog.Logger) (*Client, error) {
	if len(identity.Key) != ed25519.PrivateKeySize {
		return nil, errors.New("a worker needs an ed25519 key")
	}
	if err := config.Check(); err != nil {
		return nil, err
	}
	c := &Client{worker: worker, identity: identity, log: log, reloaded: make(chan struct{}, 1)}
	c.config.Store(&config)
	return c, nil
}

// Reload uses a new config from the next connection on, and reconnects now if the URL or the labels differ. A config
// that is wrong changes nothing.
func (c *Client) Reload(config ClientConfig) error {
	if err := config.Check(); err != nil {
		return err
	}
	c.config.Store(&config)
	select {
	case c.reloaded <- struct{}{}:
	default:
	}
	return nil
}

// Run keeps the link up until ctx ends. It then gives open requests a few seconds to be answered, and returns nil.
func (c *Client) Run(ctx context.Context) error {
	retry := &backoff.ExponentialBackOff{InitialInterval: firstRetry, RandomizationFactor: 0.5, Multiplier: 1.6, MaxInterval: maxRetry}
	for reported := ""; ; {
		config := c.config.Load()
		link, err := c.connect(ctx, config)
		if err == nil {
			c.log.Info("link connected", "worker", WorkerID(c.identity.Key.Public().(ed25519.PublicKey)))
			began := time.Now()
			c.linked.Store(true)
			err = c.serve(ctx, link, config)
			c.linked.Store(false)
			if reported = ""; time.Since(began) > steady {
				retry.Reset()
			}
		}
		if ctx.Err() != nil {
			return nil //nolint:nilerr // that is why the connection ended
		}
		if err.Error() != reported {
			reported = err.Error()
			c.log.Warn("link down; retrying", "error", err)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-c.reloaded:
		case <-time.After(retry.NextBackOff()):
		}
	}
}

// Ready returns nil while the link is up. The log says why it is not.
func (c *Client) Ready() error {
	if !c.linked.Load() {
		return errors.New("the link is down")
	}
	return nil
}

// serve runs a connection to its end, and returns why it ended.
func (c *Client) serve(ctx context.Context, link *responder, config *ClientConfig) error {
	done := make(chan error)
	go func() { done <- link.run() }()
	for {
		select {
		case err := <-done:
			return err
		case <-ctx.Done():
			link.finish()
			return <-done
		case <-c.reloaded:
			if now := c.config.Load(); now.URL != config.URL || !maps.Equal(now.Labels, config.Labels) {
				link.conn.hangUp("the worker's config changed")
			}
		}
	}
}

func (c *Client) connect(ctx context.Context, config *ClientConfig) (*responder, error) {
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	ws, err := dial(ctx, config)
	if err != nil {
		return nil, err
	}
	link := newResponder(newConn(ws, cmp.Or(config.Ping, DefaultPing)), c.worker, c.log)
	defer context.AfterFunc(ctx, func() { link.conn.close(ctx.Err()) })()
	if err := c.greet(link, config.Labels); err != nil {
		link.conn.close(err)
		return nil, fmt.Errorf("handshake: %w", err)
	}
	return link, nil
}

func (c *Client) greet(link *responder, labels map[string]string) error {
	first, err := link.conn.expect(typeChallenge)
	if err != nil {
		return err
	}
	var asked challenge
	if err := first.decode(&asked); err != nil {
		return err
	}
	state, _ := c.worker.State()
	who := c.identity
	err = link.conn.sendJSON(frame{Type: typeHello}, hello{
		PublicKey: who.Key.Public().(ed25519.PublicKey), Signature: ed25519.Sign(who.Key, proof(asked.Nonce)),
		BootID: who.BootID, Name: who.Name, Version: who.Version, Labels: labels, update: link.announced.advance(state),
	})
	if err != nil {
		return err
	}
	_, err = link.conn.expect(typeWelcome)
	return err
}

func dial(ctx context.Context, config *ClientConfig) (*websocket.Conn, error) {
	address, err := ParseURL(config.URL, config.AllowPlaintext)
	if err != nil {
		return nil, err
	}
	dialer := websocket.Dialer{
		Proxy: config.Proxy, TLSClientConfig: config.TLS.Clone(), Subprotocols: []string{Subprotocol},
		WriteBufferSize: pieceBytes,
	}
	if dialer.Proxy == nil {
		dialer.Proxy = http.ProxyFromEnvironment
	}
	if dialer.TLSClientConfig != nil {
		// net/http adds h2 to a config that it shares, and there is no upgrade in HTTP/2.
		dialer.TLSClientConfig.NextProtos = []string{"http/1.1"}
	}
	// The library heeds the context's deadline, but not its cancellation, while it waits for the server's answer.
	stop := func() bool { return false }
	dialer.NetDialContext = func(dialing context.Context, network, address string) (net.Conn, error) {
		socket, err := new(net.Dialer).DialContext(dialing, network, address)
		if err == nil {
			stop = context.AfterFunc(ctx, func() { socket.Close() })
		}
		return socket, err
	}
	ws, response, err := dialer.DialContext(ctx, address.String(), http.Header{"Authorization": {"Bearer " + config.Token}})
	stop()
	if _, untrusted := errors.AsType[*tls.CertificateVerificationError](err); untrusted {
		err = fmt.Errorf("%w (for a private CA, set link.tls.ca_file)", err)
	} else if errors.Is(err, websocket.ErrBadHandshake) && response != nil {
		var refusal struct{ Error Error }
		_ = json.NewDecoder(response.Body).Decode(&refusal) // a proxy's page is not JSON, and the status says enough
		err = errors.New(strings.TrimSuffix(response.Status+": "+refusal.Error.Message, ": "))
	}
	if err != nil {
		return nil, fmt.Errorf("dial %s: %w", address.Host, err)
	}
	if ws.Subprotocol() != Subprotocol {
		ws.Close()
		return nil, fmt.Errorf("%s does not speak %s; check link.url, and that both ends are up to date", address.Host, Subprotocol)
	}
	return ws, nil
}
