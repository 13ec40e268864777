package mcpbridge

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"net/http/httptrace"
	"reflect"
	"strings"
	"sync/atomic"
	"time"

	"github.com/mark3labs/mcp-go/client/transport"
	"github.com/mark3labs/mcp-go/mcp"

	"github.com/envworker/envworker/internal/version"
	"github.com/envworker/envworker/tools"
)

const (
	maxErrorBody = 64 << 10
	// deleteTimeout bounds the request that ends an HTTP session, and so the worker's exit.
	deleteTimeout = 2 * time.Second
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
		transport.WithContinuousListening(), transport.WithContinuousListeningBackoff(time.Second, lastRetry))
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

// carrier puts credentials on every request of a connection, which the library does not do for the last.
type carrier struct {
	conn   *conn
	base   http.RoundTripper
	header http.Header
	legacy atomic.Pointer[transport.SSE]
}

func (c *carrier) RoundTrip(request *http.Request) (*http.Response, error) {
	if request.Method == http.MethodDelete {
		ctx, cancel := context.WithTimeout(request.Context(), deleteTimeout)
		defer cancel()
		request = request.WithContext(ctx)
	}
	response, err := c.authorised(request)
	if err != nil {
		return nil, err
	}
	switch legacy := c.legacy.Load(); {
	case request.Method == http.MethodPost && response.StatusCode >= 400:
		return nil, c.refusal(response)
	case request.Method == http.MethodGet && legacy != nil:
		response.Body = &lineWatcher{ReadCloser: response.Body, onLine: func(line []byte) { c.answer(legacy, line) }}
	case request.Method == http.MethodGet && response.StatusCode == http.StatusOK:
		c.conn.server.markStale() // a change may have come while no stream was open
	}
	return response, nil
}

// authorised sends a request, and once more if it is refused and there are newer credentials.
func (c *carrier) authorised(request *http.Request) (*http.Response, error) {
	credentials := &c.conn.server.credentials
	first, err := credentials.header(request.Context(), c.base, nil)
	if err != nil {
		return nil, notRun{err}
	}
	response, err := c.send(request, first)
	if err != nil || response.StatusCode != http.StatusUnauthorized {
		return response, err
	}
	_, _ = credentials.reread() // if they cannot be read, the refusal stands
	second, err := credentials.header(request.Context(), c.base, first)
	if err == nil && reflect.DeepEqual(first, second) {
		return response, nil
	}
	_ = response.Body.Close()
	if request = request.Clone(request.Context()); err == nil && request.GetBody != nil {
		request.Body, err = request.GetBody()
	}
	if err != nil {
		return nil, notRun{err}
	}
	return c.send(request, second)
}

func (c *carrier) send(request *http.Request, credentials http.Header) (*http.Response, error) {
	var connected atomic.Bool
	request = request.Clone(httptrace.WithClientTrace(request.Context(), &httptrace.ClientTrace{
		GotConn: func(httptrace.GotConnInfo) { connected.Store(true) },
	}))
	request.Header.Set("User-Agent", "envworker/"+version.Version)
	maps.Copy(request.Header, c.header)
	maps.Copy(request.Header, credentials)
	if host := credentials.Get("Host"); host != "" {
		request.Host = host
	}
	response, err := c.base.RoundTrip(request)
	if err != nil && !connected.Load() {
		err = notRun{err}
	}
	return response, err
}

func (c *carrier) refusal(response *http.Response) error {
	defer response.Body.Close()
	body, _ := io.ReadAll(io.LimitReader(response.Body, maxErrorBody)) // the status is enough
	refusal := &statusError{code: response.StatusCode}
	var message transport.JSONRPCResponse
	if json.Unmarshal(body, &message) == nil && message.JSONRPC != "" && message.Error != nil {
		refusal.rpc, body = (*rpcError)(message.Error), []byte(message.Error.Message)
	} else if strings.Contains(response.Header.Get("Content-Type"), "html") {
		return refusal
	}
	refusal.message = clip(strings.Join(strings.Fields(c.conn.server.bridge.secrets.mask(string(body))), " "), 500)
	return refusal
}

// answer replies to a legacy SSE server's own requests. The library ignores them, and a server may hang up for that.
func (c *carrier) answer(legacy *transport.SSE, line []byte) {
	var request transport.JSONRPCRequest
	data, ok := bytes.CutPrefix(line, []byte("data:"))
	if !ok || !bytes.Contains(data, []byte(`"method"`)) || json.Unmarshal(data, &request) != nil || request.Method == "" || request.ID.IsNil() {
		return
	}
	response := transport.NewJSONRPCErrorResponse(request.ID, mcp.METHOD_NOT_FOUND, "not supported", nil)
	if request.Method == string(mcp.MethodPing) {
		response = transport.NewJSONRPCResultResponse(request.ID, json.RawMessage("{}"))
	}
	body, _ := json.Marshal(response)
	endpoint := legacy.GetEndpoint()
	if endpoint == nil {
		return
	}
	ctx, cancel := context.WithTimeout(c.conn.ctx, patience) // the stream waits, which bounds how many are under way
	defer cancel()
	if post, err := http.NewRequestWithContext(ctx, http.MethodPost, endpoint.String(), bytes.NewReader(body)); err == nil {
		post.Header.Set("Content-Type", "application/json")
		if accepted, err := c.RoundTrip(post); err == nil {
			_ = accepted.Body.Close()
		}
	}
}
