package mcpbridge

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"net/http"
	"net/http/httptrace"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mark3labs/mcp-go/client/transport"
	"github.com/mark3labs/mcp-go/mcp"

	"github.com/envworker/envworker/internal/version"
)

const (
	maxErrorBody = 64 << 10
	linger       = 50 * time.Millisecond
)

// deleteTimeout bounds the request that ends an HTTP session, and so the worker's exit.
var deleteTimeout = 2 * time.Second

// carrier puts credentials on every request of a connection, which the library does not do for the last.
type carrier struct {
	conn     *conn
	base     http.RoundTripper
	header   http.Header
	legacy   atomic.Pointer[transport.SSE]
	streamed atomic.Bool // a GET has succeeded, so a 404 for another is about the session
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
		c.streamed.Store(true)
		c.conn.server.markStale() // a change may have come while no stream was open
	case request.Method == http.MethodGet && response.StatusCode == http.StatusNotFound && c.streamed.Load():
		// The library would fail every later call itself, with an error that does not show that it was never sent.
		// This is no statusError, since the GET may be for the answer to a call that has run.
		_ = response.Body.Close()
		c.conn.server.markStale()
		return nil, errors.New("it has forgotten the session")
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
	ctx, cancel := context.WithCancel(context.WithoutCancel(request.Context()))
	detach := context.AfterFunc(request.Context(), cancel)
	caller := request.Context()
	request = request.Clone(httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		GotConn: func(httptrace.GotConnInfo) { connected.Store(true) },
	}))
	request.Header.Set("User-Agent", "envworker/"+version.Version)
	maps.Copy(request.Header, c.header)
	maps.Copy(request.Header, credentials)
	if host := credentials.Get("Host"); host != "" {
		request.Host = host
	}
	response, err := c.base.RoundTrip(request)
	if detach(); err != nil {
		if cancel(); !connected.Load() {
			err = notRun{err}
		}
		return nil, err
	}
	body := &lingering{ReadCloser: response.Body, cancel: cancel}
	body.detach = context.AfterFunc(caller, body.drain)
	response.Body = body
	return response, nil
}

// lingering is a response's body that gets a moment to reach its end. The library drops a stream as soon as it has the
// answer, which would cost every call a new TCP connection and TLS handshake.
type lingering struct {
	io.ReadCloser
	cancel func()
	detach func() bool
	mu     sync.Mutex // the library may still be reading
}

func (b *lingering) Read(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.ReadCloser.Read(p)
}

func (b *lingering) Close() error {
	if b.detach() {
		go b.drain()
	}
	return nil
}

func (b *lingering) drain() {
	defer b.cancel()
	defer time.AfterFunc(linger, b.cancel).Stop()
	_, _ = io.Copy(io.Discard, b)
	_ = b.ReadCloser.Close()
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
