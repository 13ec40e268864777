package mcpbridge

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/mark3labs/mcp-go/client/transport"
	"github.com/mark3labs/mcp-go/mcp"

	"github.com/envworker/envworker/tools"
)

// streamable listens for notifications without ruling out the stateless protocol, as the library's option would.
type streamable struct{ *transport.StreamableHTTP }

func (streamable) RequiresLegacyProtocol() bool { return false }

// openHTTP tries Streamable HTTP, and then legacy SSE if the URL takes no POST.
func (c *conn) openHTTP(config Server, header http.Header) error {
	base := &http.Transport{
		Proxy: http.ProxyFromEnvironment, TLSClientConfig: config.TLS.Clone(), ForceAttemptHTTP2: true,
		DialContext:         (&net.Dialer{Timeout: min(config.ConnectTimeout, 10*time.Second)}).DialContext,
		TLSHandshakeTimeout: config.ConnectTimeout, MaxIdleConnsPerHost: config.Concurrency + 1,
		// Node and uvicorn close an idle connection after 5 s. A call that met that moment could not be sent again.
		IdleConnTimeout: 4 * time.Second,
		HTTP2:           &http.HTTP2Config{SendPingTimeout: listEvery},
	}
	c.cleanUp = base.CloseIdleConnections
	carrier := &carrier{conn: c, base: base, header: header}
	client := &http.Client{Transport: carrier, CheckRedirect: sameOrigin}
	quiet := slog.New(slog.DiscardHandler) // the library's lines quote URLs, and we report every failure ourselves

	wire, err := transport.NewStreamableHTTP(config.URL, transport.WithHTTPBasicClient(client), transport.WithHTTPLogger(quiet),
		transport.WithHTTPMaxMessageBytes(tools.MaxMessageBytes),
		transport.WithContinuousListening(),                              //nolint:staticcheck // older servers announce changes in no other way
		transport.WithContinuousListeningBackoff(time.Second, lastRetry)) //nolint:staticcheck // as above
	if err != nil {
		return err
	}
	refusal := c.handshake(streamable{wire})
	if !isWrongProtocol(refusal) {
		return refusal
	}
	_ = wire.Close()

	legacy, err := transport.NewSSE(config.URL, transport.WithHTTPClient(client), transport.WithSSELogger(quiet),
		transport.WithMaxMessageBytes(tools.MaxMessageBytes),
		transport.WithEndpointTimeout(2*config.ConnectTimeout), transport.WithResponseTimeout(2*max(config.Timeout, config.ConnectTimeout)))
	if err != nil {
		return err
	}
	legacy.SetConnectionLostHandler(func(err error) {
		if errors.Is(err, transport.ErrMessageTooLarge) {
			c.abort(errTooLarge)
		}
		c.abort(fmt.Errorf("its event stream ended: %w", err))
	})
	carrier.legacy.Store(legacy)
	if err = c.handshake(legacy); err != nil && legacy.GetEndpoint() == nil {
		return fmt.Errorf("%s, and it has no legacy SSE stream either; check the url", c.server.bridge.explain(refusal))
	}
	return err
}

func sameOrigin(next *http.Request, via []*http.Request) error {
	if first := via[0]; next.URL.Scheme != first.URL.Scheme || !strings.EqualFold(next.URL.Host, first.URL.Host) {
		return notRun{fmt.Errorf("it redirects to %s://%s, where its credentials are not sent; put that in the url", next.URL.Scheme, next.URL.Host)}
	} else if next.Method != first.Method || len(via) > 5 {
		return fmt.Errorf("it redirects to %s, where the request cannot follow; check the url", next.URL.Path)
	}
	return nil
}

// statusError is a POST that failed. The library would report most statuses as something else.
type statusError struct {
	code    int
	message string
	rpc     *rpcError // if the body is one
}

func (e *statusError) Error() string {
	return strings.TrimSuffix(fmt.Sprintf("HTTP %d %s: %s", e.code, http.StatusText(e.code), e.message), ": ")
}

func isWrongProtocol(err error) bool {
	e, ok := errors.AsType[*statusError](err)
	return ok && (e.code == http.StatusBadRequest || e.code == http.StatusNotFound || e.code == http.StatusMethodNotAllowed)
}

// diagnoseStatus finds out whether the server has forgotten the session, in which case the call did not run. The
// status for that is 404, but servers also use 400 and 503, which is known by a ping getting the very same answer.
func (c *conn) diagnoseStatus(ctx context.Context, refusal *statusError) error {
	_, legacy := c.wire.(*transport.SSE)
	if (legacy || c.wire.GetSessionId() != "") && (refusal.code < 500 || refusal.code == http.StatusServiceUnavailable) &&
		refusal.code != http.StatusTooManyRequests {
		ctx, cancel := context.WithTimeout(ctx, patience)
		defer cancel()
		_, err := c.request(ctx, mcp.MethodPing, params{}, nil)
		if again, ok := errors.AsType[*statusError](err); ok && again.code == refusal.code && (again.message == refusal.message || again.code < 500) {
			c.retire(refusal)
			return notRun{refusal}
		}
	}
	if refusal.rpc != nil {
		return refusal.rpc
	} else if refusal.code < 500 && refusal.code != http.StatusRequestTimeout {
		return notRun{refusal}
	}
	return refusal
}
