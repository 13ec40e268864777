package hub

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v7"

	"github.com/envworker/envworker/link"
	"github.com/envworker/envworker/tools"
)

const (
	defaultPatience = time.Minute
	maxIdleConns    = 256
	// maxReplyBytes leaves room for long lists of sessions.
	maxReplyBytes = 8 * tools.MaxMessageBytes
)

// ClientConfig says how to reach a hub.
type ClientConfig struct {
	URL, Token string
	// TLS may be nil.
	TLS *tls.Config
	// Patience is how long a request is sent again while the hub is away. Zero means a minute.
	Patience time.Duration
}

// Client uses a hub's API. It rides out a restart of the hub, and its errors from the API are *link.Error.
type Client struct {
	url, token string
	patience   time.Duration
	http       *http.Client
	reached    atomic.Bool // a hub has been there, so a refused connection is worth another try
}

// NewClient checks the config. It does not connect.
func NewClient(config ClientConfig) (*Client, error) {
	address := strings.TrimRight(strings.TrimSpace(config.URL), "/")
	if u, err := url.Parse(address); err != nil || u.Host == "" || u.User != nil || u.Scheme != "http" && u.Scheme != "https" {
		return nil, errors.New("the hub's URL must look like https://hub.example.com or http://" + DefaultAddress)
	}
	if err := link.CheckToken("the API token", config.Token); err != nil {
		return nil, err
	}
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.TLSClientConfig = config.TLS.Clone()
	transport.MaxIdleConns, transport.MaxIdleConnsPerHost = maxIdleConns, maxIdleConns
	noRedirects := func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	return &Client{
		url: address, token: config.Token, patience: cmp.Or(config.Patience, defaultPatience),
		http: &http.Client{Transport: transport, CheckRedirect: noRedirects},
	}, nil
}

// Close closes the idle connections.
func (c *Client) Close() { c.http.CloseIdleConnections() }

type request struct {
	method, path string
	body         any    // nil for none
	key          string // for idempotency
}

// awayError says that the hub, and not the request, was at fault.
type awayError struct{ error }

func (e awayError) Unwrap() error { return e.error }

// do sends a request until the hub answers it, and decodes the answer into reply, unless that is nil.
func (c *Client) do(ctx context.Context, r request, reply any) error {
	var body bytes.Buffer
	if r.body != nil {
		if err := encodeJSON(&body, r.body); err != nil {
			return link.Errorf(link.Invalid, "the request is not JSON: %v", err)
		}
	}
	retry := backoff.ExponentialBackOff{InitialInterval: 20 * time.Millisecond, RandomizationFactor: 0.5, Multiplier: 1.6, MaxInterval: time.Second}
	for patience := c.patience; ; {
		began := time.Now()
		err := c.attempt(ctx, r, body.Bytes(), reply)
		if _, away := errors.AsType[awayError](err); !away {
			return err
		}
		if took := time.Since(began); took > c.patience/4 && !isDialError(err) {
			patience = c.patience // it was served for a while, until a proxy or a restart cut it
		} else if patience -= took; patience <= 0 {
			return err
		}
		pause := retry.NextBackOff()
		patience -= pause
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(pause):
		}
	}
}

func (c *Client) attempt(ctx context.Context, r request, body []byte, reply any) error {
	outgoing, err := http.NewRequestWithContext(ctx, r.method, c.url+r.path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	outgoing.Header.Set("Content-Type", "application/json")
	if r.key != "" {
		outgoing.Header.Set(idempotencyHeader, r.key)
	}
	response, err := c.send(outgoing)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	data, err := io.ReadAll(http.MaxBytesReader(nil, response.Body, maxReplyBytes))
	if err != nil {
		return awayError{fmt.Errorf("read the hub's answer: %w", err)}
	}
	if reply == nil {
		return nil
	}
	if err := json.Unmarshal(data, reply); err != nil {
		return fmt.Errorf("%s does not answer like a hub: %w", c.url, err)
	}
	return nil
}

// copy streams size bytes of in, or all of it if size is -1, to the hub, and the answer to out. It tries once.
func (c *Client) copy(ctx context.Context, method, path string, in io.Reader, size int64, out io.Writer) error {
	outgoing, err := http.NewRequestWithContext(ctx, method, c.url+path, io.NopCloser(in))
	if err != nil {
		return err
	}
	if outgoing.ContentLength = size; size == 0 {
		outgoing.Body = http.NoBody
	}
	response, err := c.send(outgoing)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if _, err := io.Copy(out, response.Body); err != nil {
		return fmt.Errorf("the copy was cut short: %w", err)
	}
	return nil
}

// send returns a response only if it is a success.
func (c *Client) send(outgoing *http.Request) (*http.Response, error) {
	outgoing.Header.Set("Authorization", "Bearer "+c.token)
	response, err := c.http.Do(outgoing)
	if err != nil {
		return nil, c.explain(outgoing.Context(), err)
	}
	c.reached.Store(true)
	if response.StatusCode == http.StatusOK {
		return response, nil
	}
	defer response.Body.Close()
	var refusal errorBody
	data, _ := io.ReadAll(io.LimitReader(response.Body, 2*maxHeaderBytes)) // the status is enough without it
	if json.Unmarshal(data, &refusal) == nil && refusal.Error.Type != "" {
		if response.Header.Get("Retry-After") != "" {
			return nil, awayError{&refusal.Error}
		}
		return nil, &refusal.Error
	}
	err = fmt.Errorf("%s answered %s: %.200q", c.url, response.Status, bytes.TrimSpace(data))
	if response.StatusCode >= http.StatusBadGateway && response.StatusCode <= http.StatusGatewayTimeout {
		return nil, awayError{err} // from a proxy in front of the hub
	}
	return nil, err
}

// explain sorts the error of a request that got no response.
func (c *Client) explain(ctx context.Context, err error) error {
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case untrusted:
		return fmt.Errorf("%w (for a private CA, give --ca-file)", err)
	case errors.Is(err, http.ErrSchemeMismatch):
		return err
	case isDialError(err) && !c.reached.Load():
		return fmt.Errorf("no hub answers at %s: start `envworker dev`, or set ENVWORKER_HUB_URL (%w)", c.url, errors.Unwrap(err))
	}
	c.reached.Store(true)
	return awayError{err}
}

func isDialError(err error) bool {
	failed, ok := errors.AsType[*net.OpError](err)
	return ok && (failed.Op == "dial" || failed.Op == "proxyconnect")
}
