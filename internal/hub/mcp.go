package hub

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"

	"github.com/envworker/envworker/internal/version"
	"github.com/envworker/envworker/link"
	"github.com/envworker/envworker/tools"
)

// cancelTimeout bounds the attempt to stop a call that its MCP client has given up.
const cancelTimeout = 10 * time.Second

// mcpRequest names an MCP request that is in progress.
type mcpRequest struct{ session, client, id string }

// serveMCP builds a server for each request. That keeps the hub without state, so MCP clients outlive its restarts and
// always see the session's current tools.
func (h *Hub) serveMCP(w http.ResponseWriter, r *http.Request, session *link.RemoteSession) error {
	body, err := readBody(w, r)
	if err != nil {
		return err
	}
	var message struct {
		ID     json.RawMessage
		Method mcp.MCPMethod
		Params struct {
			Name      string
			RequestID json.RawMessage
		}
	}
	_ = json.Unmarshal(body, &message) // the library answers a message that is malformed
	thread, client := r.URL.Query().Get("thread"), r.Header.Get(server.HeaderKeySessionID)

	mcpServer := server.NewMCPServer("envworker", version.Version, server.WithToolCapabilities(false))
	switch message.Method {
	case mcp.MethodToolsCall:
		ctx, cancel := context.WithCancel(r.Context())
		defer cancel()
		if key := (mcpRequest{session.ID(), client, string(message.ID)}); client != "" {
			h.mcpCalls.Store(key, cancel)
			defer h.mcpCalls.Delete(key)
		}
		mcpServer.AddTool(mcp.NewTool(message.Params.Name), func(_ context.Context, request mcp.CallToolRequest) (*mcp.CallToolResult, error) {
			return callForMCP(ctx, session, tools.Call{ID: newID("mcp"), Thread: thread, Name: request.Params.Name, Input: request.Params.RawArguments}), nil
		})
	case "notifications/cancelled":
		if cancel, ok := h.mcpCalls.Load(mcpRequest{session.ID(), client, string(message.Params.RequestID)}); ok {
			cancel.(context.CancelFunc)()
		}
		// The library refuses the form that the official SDK sends, whose client then drops the connection.
		w.WriteHeader(http.StatusAccepted)
		return nil
	case mcp.MethodInitialize, "server/discover", mcp.MethodToolsList: // the first two learn here that a session is unknown
		definitions, err := session.Tools(r.Context(), thread)
		if err != nil {
			return err
		}
		for _, tool := range definitions {
			mcpServer.AddTool(mcp.NewToolWithRawSchema(tool.Name, tool.Description, tool.InputSchema), nil)
		}
	}

	r.Body = io.NopCloser(bytes.NewReader(body))
	server.NewStreamableHTTPServer(mcpServer,
		server.WithSessionIdManager(clientIDs{}),
		server.WithDisableStreaming(true),
		server.WithMaxRequestBodyBytes(tools.MaxMessageBytes),
		server.WithDisableLocalhostProtection(true), // the token does that job, and a proxy on this host keeps the public name
		server.WithStreamableHTTPLogger(h.log),
	).ServeHTTP(w, r)
	return nil
}

// callForMCP makes a call, and stops it if the client leaves, since an MCP client cannot come back for the result.
func callForMCP(ctx context.Context, session *link.RemoteSession, call tools.Call) *mcp.CallToolResult {
	result, err := session.Call(ctx, call)
	switch {
	case errors.Is(err, context.Canceled):
		stopping, cancel := context.WithTimeout(context.WithoutCancel(ctx), cancelTimeout)
		defer cancel()
		_, _ = session.Cancel(stopping, call.ID) // nobody is left to tell
		result = tools.Errorf("The call was cancelled.")
	case link.TypeOf(err) == link.Unavailable:
		result = tools.Errorf("The sandbox cannot be reached for now. The call may have run: check before you repeat it.")
	case err != nil:
		result = tools.Errorf("%v", err)
	}

	converted := &mcp.CallToolResult{IsError: result.IsError}
	for _, block := range result.Content {
		converted.Content = append(converted.Content, mcpContent(block, call.ID))
	}
	return converted
}

func mcpContent(block tools.Block, callID string) mcp.Content {
	if block.Source == nil {
		return mcp.NewTextContent(block.Text)
	}
	data := base64.StdEncoding.EncodeToString(block.Source.Data)
	if block.Type == "image" {
		return mcp.NewImageContent(data, block.Source.MediaType)
	}
	return mcp.NewEmbeddedResource(mcp.BlobResourceContents{URI: "envworker://results/" + callID, MIMEType: block.Source.MediaType, Blob: data})
}

// clientIDs hands out MCP session IDs and remembers none. They only tell apart the request IDs of different clients.
type clientIDs struct{}

func (clientIDs) Generate() string               { return rand.Text() }
func (clientIDs) Validate(string) (bool, error)  { return false, nil }
func (clientIDs) Terminate(string) (bool, error) { return false, nil }
