// Package mcptest has an MCP server for tests, which misbehaves on request. It works on raw JSON, so that it can send
// what no library would.
package mcptest

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"time"
)

// Server offers the tools that its call method has. Set its fields before it serves.
type Server struct {
	// List, if set, gives the result of tools/list.
	List func(cursor string) string
	// Chatty makes it announce a change with every listing.
	Chatty bool

	mu        sync.Mutex
	counts    map[string]int
	extra     []string
	listeners map[*peer]bool
	sessions  map[string]bool
	refusal   int
	open      chan struct{}
}

// Message is any JSON-RPC message.
type Message struct {
	ID     json.RawMessage `json:"id"`
	Method string          `json:"method"`
	Result json.RawMessage `json:"result"`
	Params struct {
		Name      string          `json:"name"`
		Cursor    string          `json:"cursor"`
		Arguments json.RawMessage `json:"arguments"`
		Meta      json.RawMessage `json:"_meta"`
	} `json:"params"`
}

// Identity is the text of the result of whoami.
type Identity struct {
	Meta    json.RawMessage
	Header  http.Header
	PID     int
	Session string
}

// peer is where a message came from.
type peer struct {
	send    func(line string)
	cut     func()
	gone    <-chan struct{}
	header  http.Header
	session string
}

// Tool is an item of a listing, with an empty schema.
func Tool(name string) string {
	return fmt.Sprintf(`{"name":%s,"description":"A tool.","inputSchema":{"type":"object"}}`, Quote(name))
}

// Listing is the result of tools/list, from its items.
func Listing(items ...string) string { return `{"tools":[` + strings.Join(items, ",") + `]}` }

// Quote returns text as JSON.
func Quote(text string) string {
	data, _ := json.Marshal(text)
	return string(data)
}

// Count says how many messages had a method, or called a tool, or were the result "pong".
func (s *Server) Count(what string) int { return s.add(what, 0) }

func (s *Server) add(what string, n int) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.counts == nil {
		s.counts, s.listeners, s.sessions, s.open = map[string]int{}, map[*peer]bool{}, map[string]bool{}, make(chan struct{})
	}
	s.counts[what] += n
	return s.counts[what]
}

// Release ends every call of wait, now and later.
func (s *Server) Release() {
	s.add("", 0)
	close(s.open)
}

// Offer replaces the tools that it has beside the usual ones, and announces the change.
func (s *Server) Offer(names ...string) {
	s.mu.Lock()
	s.extra = names
	s.mu.Unlock()
	s.announce()
}

func (s *Server) announce() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for listener := range s.listeners {
		listener.send(`{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}`)
	}
}

func (s *Server) listen(p *peer) (stop func()) {
	s.add("listen", 1)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.listeners[p] = true
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.listeners, p)
	}
}

func (s *Server) handle(m Message, p *peer) {
	s.add(cmp.Or(m.Method, "pong"), 1)
	var body string
	switch m.Method {
	case "initialize":
		body = `"result":{"protocolVersion":"2025-06-18","capabilities":{"tools":{"listChanged":true}},"serverInfo":{"name":"test","version":"1"}}`
	case "ping":
		body = `"result":{}`
	case "tools/list":
		if body = `"result":` + s.list(m.Params.Cursor); s.Chatty {
			s.announce()
		}
	case "tools/call":
		body = s.call(m, p)
	case "server/discover":
		panic("an old server dies of a method that it does not know")
	}
	if body != "" {
		p.send(`{"jsonrpc":"2.0","id":` + string(m.ID) + `,` + body + `}`)
	}
}

func (s *Server) list(cursor string) string {
	if s.List != nil {
		return s.List(cursor)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	var items []string
	for _, name := range slices.Concat(strings.Fields("echo reply big whoami count noisy grow wait cut ping deafen freeze"), s.extra) {
		items = append(items, Tool(name))
	}
	return Listing(items...)
}

// call returns the result or error member of the response, or nothing if there is to be none.
func (s *Server) call(m Message, p *peer) string {
	text := func(text string) string { return `"result":{"content":[{"type":"text","text":` + Quote(text) + `}]}` }
	var in struct {
		Result, Error json.RawMessage
		Of, Text      string
		N             int
	}
	_ = json.Unmarshal(m.Params.Arguments, &in) // each tool takes what it needs
	s.add(m.Params.Name, 1)
	switch m.Params.Name {
	case "echo":
		return `"result":{"content":[{"type":"text","text":` + Quote(string(m.Params.Arguments)) + `}],"structuredContent":` + string(m.Params.Arguments) + `}`
	case "reply":
		if in.Error != nil {
			return `"error":` + string(in.Error)
		}
		return `"result":` + string(in.Result)
	case "big":
		one := Quote(in.Text)
		return `"result":{"content":[{"type":"text","text":"` + strings.Repeat(one[1:len(one)-1], in.N) + `"}]}`
	case "whoami":
		identity, _ := json.Marshal(Identity{m.Params.Meta, p.header, os.Getpid(), p.session})
		return text(string(identity))
	case "count":
		return text(fmt.Sprint(s.Count(in.Of)))
	case "noisy":
		fmt.Fprint(os.Stderr, strings.Repeat("x", 300_000))
	case "grow":
		s.Offer("grown")
	case "wait":
		select {
		case <-s.open:
		case <-p.gone:
		}
	case "cut":
		p.cut()
		return ""
	case "ping":
		p.send(`{"jsonrpc":"2.0","id":"are-you-there","method":"ping"}`)
		for deadline := time.Now().Add(time.Minute); s.Count("pong") == 0 && time.Now().Before(deadline); {
			time.Sleep(time.Millisecond)
		}
		return text(fmt.Sprint("pongs: ", s.Count("pong")))
	}
	return text("ran " + m.Params.Name)
}
