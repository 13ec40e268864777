package mcpbridge

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mark3labs/mcp-go/client"
	"github.com/mark3labs/mcp-go/client/transport"
	"github.com/mark3labs/mcp-go/mcp"

	"github.com/envworker/envworker/internal/version"
	"github.com/envworker/envworker/tools"
)

// firstID keeps our requests apart from the library's, which count from 1 across all connections.
const firstID = 1 << 30

var (
	errTooLarge = fmt.Errorf("it sent a message over the limit of %d MiB", tools.MaxMessageBytes>>20)
	serials     atomic.Int64
)

// A conn is one process, or one HTTP session. The library does the handshake and carries messages. Listings and calls
// go straight to its transport as raw JSON, since its types round numbers, and fail a whole reply for one odd item.
type conn struct {
	server *server
	serial int64
	born   time.Time
	ctx    context.Context // ends when the connection is to be cleared away
	end    context.CancelCauseFunc

	wire    transport.Interface
	version string // of the protocol
	cleanUp func()
	ids     atomic.Int64
	silent  atomic.Bool // a call has timed out, and nothing has been answered since

	retired chan struct{} // closed when it takes no more requests
	mu      sync.Mutex
	users   int
	why     error
	lasted  time.Duration
}

// rpcError is a JSON-RPC error from the server.
type rpcError mcp.JSONRPCErrorDetails

func (e *rpcError) Error() string {
	text := fmt.Sprintf("MCP error %d: %s", e.Code, e.Message)
	if data, _ := json.Marshal(e.Data); e.Data != nil {
		text += "\n" + string(data)
	}
	return text
}

// notRun marks the failure of a request that the server cannot have acted on.
type notRun struct{ error }

func (e notRun) Unwrap() error { return e.error }

// params are those of every request that we make.
type params struct {
	Name         string          `json:"name,omitempty"`
	Arguments    json.RawMessage `json:"arguments,omitempty"`
	RequestState string          `json:"requestState,omitempty"`
	Cursor       string          `json:"cursor,omitempty"`
	Meta         map[string]any  `json:"_meta,omitempty"`
}

func newConn(s *server) *conn {
	c := &conn{server: s, serial: serials.Add(1), born: time.Now(), retired: make(chan struct{}), cleanUp: func() {}}
	c.ctx, c.end = context.WithCancelCause(s.bridge.ctx)
	return c
}

// open bounds the handshake with a timer, since a context given to the library would own the connection.
func (c *conn) open(header http.Header) error {
	limit := c.server.config.ConnectTimeout
	late := fmt.Errorf("it did not answer within the connect_timeout of %v", limit)
	defer time.AfterFunc(limit, func() { c.abort(late) }).Stop()
	config, err := c.server.credentials.reread()
	if err != nil {
		return err
	}
	if config.URL == "" {
		return c.openStdio(config)
	}
	return c.blame(c.openHTTP(config, header))
}

// blame prefers the reason that the connection ended to the error that followed from it.
func (c *conn) blame(err error) error {
	if err != nil && c.ctx.Err() != nil {
		return context.Cause(c.ctx)
	}
	return err
}

func clientInfo() mcp.Implementation {
	return mcp.Implementation{Name: "envworker", Version: version.Version}
}

// handshake tries initialize first, and the stateless protocol only if that is refused. In the other order, old servers
// would exit at server/discover, or ignore it for seconds.
func (c *conn) handshake(wire transport.Interface) error {
	c.wire = wire
	peer := client.NewClient(wire, client.WithDiscoverTimeout(c.server.config.ConnectTimeout))
	peer.OnNotification(func(n mcp.JSONRPCNotification) {
		// A change may have come before a subscription began.
		if n.Method == mcp.MethodNotificationToolsListChanged || n.Method == mcp.MethodNotificationSubscriptionsAcknowledged {
			c.server.markStale()
		}
	})
	if err := peer.Start(c.ctx); err != nil {
		return err
	}
	request := mcp.InitializeRequest{Params: mcp.InitializeParams{ProtocolVersion: mcp.LATEST_LEGACY_PROTOCOL_VERSION, ClientInfo: clientInfo()}}
	_, err := peer.Initialize(c.ctx, request)
	if _, broken := errors.AsType[*transport.Error](err); err != nil && (!broken || isWrongProtocol(err)) {
		request.Params.ProtocolVersion = mcp.LATEST_PROTOCOL_VERSION
		_, err = peer.Initialize(c.ctx, request)
	}
	if c.version = peer.ProtocolVersion(); err == nil && c.stateless() {
		c.server.bridge.spawn(func() { c.listen(peer) })
	}
	return err
}

func (c *conn) stateless() bool { return mcp.IsModernProtocol(c.version) }

// listen asks for changes to the list of tools, which the stateless protocol does not send unasked.
func (c *conn) listen(peer *client.Client) {
	for wait := firstRetry; c.ctx.Err() == nil; wait = min(2*wait, lastRetry) {
		err := peer.Listen(c.ctx, mcp.SubscriptionFilter{ToolsListChanged: true})
		if errors.Is(err, mcp.ErrMethodNotFound) {
			return
		}
		select {
		case <-time.After(wait):
		case <-c.ctx.Done():
		}
	}
}

// request returns when ctx ends, even if the transport is stuck, and then tells the server to stop.
func (c *conn) request(ctx context.Context, method mcp.MCPMethod, p params, header http.Header) (json.RawMessage, error) {
	if ctx.Err() != nil {
		return nil, notRun{context.Cause(ctx)}
	}
	if c.stateless() {
		p, header = c.standalone(method, p, header)
	}
	request := transport.JSONRPCRequest{
		JSONRPC: mcp.JSONRPC_VERSION, ID: mcp.NewRequestId(firstID + c.ids.Add(1)), Method: string(method), Params: p, Header: header,
	}
	var response *transport.JSONRPCResponse
	done := make(chan error, 1)
	sending, stop := context.WithCancel(context.WithoutCancel(ctx)) // the library would race a deadline with a timer of its own
	defer stop()
	go func() {
		var err error
		response, err = c.wire.SendRequest(sending, request)
		done <- err
	}()
	var err error
	select {
	case err = <-done:
	case <-ctx.Done():
		err = ctx.Err()
	case <-c.ctx.Done():
		select {
		case err = <-done: // the answer may have come just before the end
		case <-time.After(time.Second):
			err = c.ctx.Err()
		}
	}
	unsent, wasUnsent := errors.AsType[notRun](err)
	switch {
	case err != nil && ctx.Err() != nil:
		c.cancel(request.ID)
		return nil, context.Cause(ctx)
	case wasUnsent:
		return nil, unsent
	case errors.Is(err, transport.ErrMessageTooLarge):
		return nil, errTooLarge
	case err != nil:
		return nil, c.blame(err)
	}
	c.silent.Store(false)
	if response.Error != nil {
		return nil, (*rpcError)(response.Error)
	}
	return response.Result, nil
}

// standalone adds what each request must carry when there was no handshake.
func (c *conn) standalone(method mcp.MCPMethod, p params, header http.Header) (params, http.Header) {
	meta := map[string]any{
		mcp.MetaKeyProtocolVersion: c.version, mcp.MetaKeyClientInfo: clientInfo(), mcp.MetaKeyClientCapabilities: struct{}{},
	}
	maps.Copy(meta, p.Meta)
	p.Meta = meta
	all := http.Header{mcp.HeaderMethod: {string(method)}}
	maps.Copy(all, header)
	if p.Name != "" {
		all.Set(mcp.HeaderName, headerValue(p.Name))
	}
	return p, all
}

// cancel is for every transport, where the library does it only for stdio.
func (c *conn) cancel(id mcp.RequestId) {
	if c.stateless() && c.server.config.URL != "" {
		return // to close the stream is to cancel
	}
	go func() {
		ctx, cancel := context.WithTimeout(c.ctx, 5*time.Second)
		defer cancel()
		_ = c.wire.SendNotification(ctx, mcp.JSONRPCNotification{JSONRPC: mcp.JSONRPC_VERSION, Notification: mcp.Notification{
			Method: string(mcp.MethodNotificationCancelled),
			Params: mcp.NotificationParams{AdditionalFields: map[string]any{"requestId": id}},
		}})
	}()
}

// hold keeps the connection open until release. It reports false if the connection is retired.
func (c *conn) hold() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.why == nil {
		c.users++
	}
	return c.why == nil
}

func (c *conn) release() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.users--; c.users == 0 && c.why != nil {
		c.end(c.why)
	}
}

// busy reports whether someone besides the caller waits on the server, with reason to hope.
func (c *conn) busy() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.users > 1 && !c.silent.Load()
}

// retire ends the connection once no one holds it.
func (c *conn) retire(why error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.why == nil {
		c.why, c.lasted = why, time.Since(c.born)
		close(c.retired)
	}
	if c.users == 0 {
		c.end(c.why)
	}
}

// abort ends the connection now, and fails its requests.
func (c *conn) abort(why error) {
	c.retire(why)
	c.end(why)
}

// reason says why the connection was retired.
func (c *conn) reason() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.why
}

func (c *conn) lifetime() time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.lasted
}

// close returns once the server's process has gone, or its HTTP session has been deleted.
func (c *conn) close() {
	c.abort(errStopped)
	if c.wire != nil {
		_ = c.wire.Close()
	}
	c.cleanUp()
}
