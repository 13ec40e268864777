package mcptest

import (
	"bufio"
	"cmp"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"sync"
	"time"
)

// ServeStdio serves until its input ends. After deafen it reads no more, and after freeze it answers no more.
func (s *Server) ServeStdio() {
	var mu sync.Mutex
	p := &peer{
		send: func(line string) {
			mu.Lock()
			defer mu.Unlock()
			fmt.Println(line)
		},
		cut: func() {
			fmt.Fprintln(os.Stderr, "out of memory")
			os.Exit(3)
		},
	}
	s.listen(p)
	for input := bufio.NewReader(os.Stdin); ; {
		line, err := input.ReadBytes('\n')
		var m Message
		if err != nil || json.Unmarshal(line, &m) != nil {
			return
		}
		go s.handle(m, p)
		switch m.Params.Name {
		case "deafen":
			time.Sleep(10 * time.Minute)
		case "freeze":
			_, _ = io.Copy(io.Discard, input)
		}
	}
}

// Forget drops every HTTP session. From then on, an unknown one gets this status.
func (s *Server) Forget(status int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	clear(s.sessions)
	s.refusal = status
}

// Streamable serves Streamable HTTP, with sessions.
func (s *Server) Streamable() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		m, session := decode(r), r.Header.Get("Mcp-Session-Id")
		s.add(r.Method, 1)
		s.mu.Lock()
		if m.Method == "initialize" {
			session = rand.Text()
			s.sessions[session] = true
			w.Header().Set("Mcp-Session-Id", session)
		}
		known, refusal := s.sessions[session], cmp.Or(s.refusal, http.StatusNotFound)
		s.mu.Unlock()
		p := &peer{gone: r.Context().Done(), header: r.Header, session: session, cut: func() { panic(http.ErrAbortHandler) }}
		switch {
		case !known:
			http.Error(w, "who?", refusal)
		case r.Method == http.MethodGet:
			// A client that sees the stream open must miss no announcement.
			s.mu.Lock()
			p.send, s.listeners[p] = stream(w), true
			s.mu.Unlock()
			defer s.listen(p)()
			<-p.gone
		case r.Method == http.MethodDelete:
		case m.ID == nil || m.Method == "":
			s.handle(m, p)
			w.WriteHeader(http.StatusAccepted)
		default:
			p.send = stream(w)
			s.handle(m, p)
		}
	})
}

// Legacy serves the SSE transport, with its stream at /sse.
func (s *Server) Legacy() http.Handler {
	var peers sync.Map
	mux := http.NewServeMux()
	mux.HandleFunc("GET /sse", func(w http.ResponseWriter, r *http.Request) {
		lines, cut := make(chan string, 64), make(chan struct{})
		p := &peer{gone: r.Context().Done(), session: rand.Text(), cut: func() { close(cut) }}
		p.send = func(line string) {
			select {
			case lines <- line:
			case <-p.gone:
			}
		}
		peers.Store(p.session, p)
		defer peers.Delete(p.session)
		send := stream(w)
		fmt.Fprintf(w, "event: endpoint\ndata: /messages?session=%s\n\n", p.session)
		w.(http.Flusher).Flush()
		defer s.listen(p)()
		for {
			select {
			case line := <-lines:
				send(line)
			case <-cut:
				return
			case <-p.gone:
				return
			}
		}
	})
	mux.HandleFunc("POST /messages", func(w http.ResponseWriter, r *http.Request) {
		found, ok := peers.Load(r.URL.Query().Get("session"))
		if !ok {
			http.NotFound(w, r)
			return
		}
		p := *found.(*peer)
		p.header = r.Header
		go s.handle(decode(r), &p)
		w.WriteHeader(http.StatusAccepted)
	})
	return mux
}

func decode(r *http.Request) (m Message) {
	body, _ := io.ReadAll(r.Body)
	_ = json.Unmarshal(body, &m) // a GET has none
	return m
}

func stream(w http.ResponseWriter) (send func(line string)) {
	w.Header().Set("Content-Type", "text/event-stream")
	w.(http.Flusher).Flush()
	return func(line string) {
		fmt.Fprintf(w, "event: message\ndata: %s\n\n", line)
		w.(http.Flusher).Flush()
	}
}
