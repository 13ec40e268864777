package hub

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"io"
	"net/http"
	"net/url"

	"github.com/envworker/envworker/link"
	"github.com/envworker/envworker/tools"
)

// Workers lists the connected workers.
func (c *Client) Workers(ctx context.Context) ([]link.WorkerInfo, error) {
	var reply workerList
	err := c.do(ctx, request{method: http.MethodGet, path: "/v1/workers"}, &reply)
	return reply.Workers, err
}

// Sessions lists the sessions of the connected workers.
func (c *Client) Sessions(ctx context.Context) ([]link.SessionInfo, error) {
	var reply sessionList
	err := c.do(ctx, request{method: http.MethodGet, path: "/v1/sessions"}, &reply)
	return reply.Sessions, err
}

// Create makes a session.
func (c *Client) Create(ctx context.Context, spec link.CreateRequest) (*Session, error) {
	var reply identified
	create := request{method: http.MethodPost, path: "/v1/sessions", body: spec, key: cmp.Or(spec.Key, rand.Text())}
	if err := c.do(ctx, create, &reply); err != nil {
		return nil, err
	}
	return c.Session(reply.ID), nil
}

// Session is a client's handle on a session. Its methods are those of link.RemoteSession.
type Session struct {
	ID     string
	client *Client
}

// Session returns a handle on a session that exists.
func (c *Client) Session(id string) *Session { return &Session{ID: id, client: c} }

// URL returns the session's address. Its MCP endpoint is that and "/mcp".
func (s *Session) URL() string { return s.client.url + s.path("") }

func (s *Session) path(rest string) string { return "/v1/sessions/" + url.PathEscape(s.ID) + rest }

func (s *Session) do(ctx context.Context, method, rest string, body, reply any) error {
	if err := tools.CheckID("session ID", s.ID); err != nil {
		return link.Errorf(link.Invalid, "%v", err)
	}
	return s.client.do(ctx, request{method: method, path: s.path(rest), body: body}, reply)
}

// Call returns a call's result. A call without an ID is given one, so that it runs once however often it is sent.
func (s *Session) Call(ctx context.Context, call tools.Call) (tools.Result, error) {
	if call.ID == "" {
		call.ID = NewCallID()
	}
	var result tools.Result
	err := s.do(ctx, http.MethodPost, "/calls", call, &result)
	return result, err
}

// NewCallID returns an ID that no other call has.
func NewCallID() string { return newID("call") }

// BashCall returns a call that runs a command.
func BashCall(command string) tools.Call {
	input, _ := json.Marshal(map[string]string{"command": command}) // strings always encode
	return tools.Call{Name: "bash", Input: input}
}

// Cancel stops a call, and reports whether it was running, held or waiting for its worker.
func (s *Session) Cancel(ctx context.Context, callID string) (bool, error) {
	var reply cancelled
	err := s.do(ctx, http.MethodPost, "/calls/"+url.PathEscape(callID)+"/cancel", nil, &reply)
	return reply.Cancelled, err
}

// Held lists the calls that wait for Confirm.
func (s *Session) Held(ctx context.Context) ([]tools.Call, error) {
	var reply heldCalls
	err := s.do(ctx, http.MethodGet, "/held", nil, &reply)
	return reply.Calls, err
}

// Confirm allows or denies a held call.
func (s *Session) Confirm(ctx context.Context, callID string, allow bool, message string) error {
	return s.do(ctx, http.MethodPost, "/calls/"+url.PathEscape(callID)+"/confirm", confirmation{&allow, message}, nil)
}

// Tools lists the tools of a thread. The main agent's is "".
func (s *Session) Tools(ctx context.Context, thread string) ([]tools.Definition, error) {
	var reply toolDefinitions
	err := s.do(ctx, http.MethodGet, "/tools?thread="+url.QueryEscape(thread), nil, &reply)
	return reply.Tools, err
}

// UpdateTools replaces the tool list of an idle session.
func (s *Session) UpdateTools(ctx context.Context, list json.RawMessage) error {
	return s.do(ctx, http.MethodPut, "/tools", toolList{list}, nil)
}

// AddThread adds an agent that the thread parent calls. With a nil list it follows the main agent's.
func (s *Session) AddThread(ctx context.Context, id, parent string, list json.RawMessage) error {
	return s.do(ctx, http.MethodPost, "/threads", thread{id, parent, list}, nil)
}

// Delete ends the session and deletes its files.
func (s *Session) Delete(ctx context.Context) error {
	return s.do(ctx, http.MethodDelete, "", nil, nil)
}

// GetFile writes a file of the sandbox to w.
func (s *Session) GetFile(ctx context.Context, w io.Writer, path string) error {
	return s.client.copy(ctx, http.MethodGet, s.path("/file?path="+url.QueryEscape(path)), http.NoBody, 0, w)
}

// PutFile makes a file in the sandbox from the size bytes of r.
func (s *Session) PutFile(ctx context.Context, r io.Reader, size int64, path string) error {
	return s.client.copy(ctx, http.MethodPut, s.path("/file?path="+url.QueryEscape(path)), r, size, io.Discard)
}

// GetArchive writes what a directory of the sandbox holds to w, as a tar archive.
func (s *Session) GetArchive(ctx context.Context, w io.Writer, dir string) error {
	return s.client.copy(ctx, http.MethodGet, s.path("/archive?path="+url.QueryEscape(dir)), http.NoBody, 0, w)
}

// PutArchive extracts a tar archive into a directory of the sandbox.
func (s *Session) PutArchive(ctx context.Context, r io.Reader, dir string) error {
	return s.client.copy(ctx, http.MethodPut, s.path("/archive?path="+url.QueryEscape(dir)), r, -1, io.Discard)
}
