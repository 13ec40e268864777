package mcpbridge

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/envworker/envworker/internal/linktest"
	"github.com/envworker/envworker/internal/mcptest"
)

func TestAForgottenSessionIsReplacedOnce(t *testing.T) {
	t.Parallel()
	for _, status := range []int{http.StatusNotFound, http.StatusBadRequest, http.StatusServiceUnavailable} {
		mock := new(mcptest.Server)
		h := start(t, Server{URL: serve(t, mock.Streamable())})
		h.gives("s_echo", "")
		mock.Forget(status)
		var calls sync.WaitGroup
		for range 5 {
			calls.Go(func() { h.gives("s_echo", "") })
		}
		calls.Wait()
		equal(t, fmt.Sprint(status, mock.Count("initialize"), mock.Count("echo")), fmt.Sprint(status, 2, 6))
	}
}

// After a server's restart, the stream of notifications may be refused before any call is.
func TestASessionThatItsStreamFindsForgottenIsReplaced(t *testing.T) {
	t.Parallel()
	mock := new(mcptest.Server)
	var streams atomic.Int32
	h := start(t, Server{URL: serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodGet {
			switch streams.Add(1) {
			case 1: // it opens, and ends
				w.Header().Set("Content-Type", "text/event-stream")
				return
			case 2:
				mock.Forget(http.StatusNotFound)
			}
		}
		mock.Streamable().ServeHTTP(w, r)
	}))})
	eventually(t, "the refusal", func() bool { return mock.Count("GET") > 0 })
	h.gives("s_echo", "")
	equal(t, mock.Count("initialize"), 2)
}

func TestACallWhoseSessionIsForgottenBeforeItsAnswerIsNotReplayed(t *testing.T) {
	t.Parallel()
	mock := new(mcptest.Server)
	h := start(t, Server{URL: serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Envworker-Call") == "" {
			mock.Streamable().ServeHTTP(w, r)
			return
		}
		mock.Streamable().ServeHTTP(httptest.NewRecorder(), r)
		mock.Forget(http.StatusNotFound)
		w.Header().Set("Content-Type", "text/event-stream")
		fmt.Fprint(w, "id: 1\nretry: 1\ndata:\n\n") // which asks for a GET, to fetch the answer
	}))})
	eventually(t, "the stream", func() bool { return mock.Count("listen") == 1 })
	h.fails("s_echo", "", "may have run")
	equal(t, mock.Count("echo"), 1)
}

func TestACutStreamIsNotReplayed(t *testing.T) {
	t.Parallel()
	for _, transport := range []string{"http", "sse"} {
		h := start(t, transports[transport](t))
		h.fails("s_cut", "", "may have run")
		equal(t, h.gives("s_count", `{"of":"cut"}`), "1")
	}
}

func TestAGatewayErrorIsNotReplayed(t *testing.T) {
	t.Parallel()
	for _, status := range []int{http.StatusInternalServerError, http.StatusBadGateway, http.StatusServiceUnavailable} {
		mock := new(mcptest.Server)
		h := start(t, Server{URL: serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			if r.Body = io.NopCloser(bytes.NewReader(body)); !bytes.Contains(body, []byte("tools/call")) {
				mock.Streamable().ServeHTTP(w, r)
				return
			}
			mock.Streamable().ServeHTTP(httptest.NewRecorder(), r)
			mock.Forget(http.StatusNotFound)
			http.Error(w, "upstream reset", status)
		}))})
		h.fails("s_echo", "", fmt.Sprint("HTTP ", status), "upstream reset", "may have run")
		equal(t, mock.Count("echo"), 1)
	}
}

func TestTheConnectTimeoutBoundsOnlyTheHandshake(t *testing.T) {
	eachTransport(t, func(t *testing.T, server Server) {
		// A session's own connection has no listings, which the timeout also bounds.
		server.ConnectTimeout, server.PerSession = 2*time.Second, true
		h := start(t, server)
		eventually(t, "a handshake in time", func() bool { return !h.callAs(Caller{}, "s_echo", "").IsError })
		before := h.whoami(Caller{})
		time.Sleep(server.ConnectTimeout + 500*time.Millisecond)
		after := h.whoami(Caller{})
		equal(t, fmt.Sprint(after.PID, after.Session), fmt.Sprint(before.PID, before.Session))
	})
}

func TestRefusalsGiveTheirTrueStatus(t *testing.T) {
	t.Parallel()
	for status, want := range map[int]string{401: "HTTP 401 Unauthorized: go away", 403: "HTTP 403", 429: "HTTP 429", 404: "check the url", 500: "HTTP 500"} {
		h := start(t, Server{URL: serve(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "go away", status) })) + "/?key=in-the-url"})
		lacks(t, h.fails("s_x", "", want)+h.log(), "in-the-url")
	}
}

func TestAServerThatIsDownBlocksNothingAndComesBack(t *testing.T) {
	t.Parallel()
	mock := new(mcptest.Server)
	var up atomic.Bool
	flaky := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !up.Load() {
			panic(http.ErrAbortHandler)
		}
		mock.Streamable().ServeHTTP(w, r)
	}))
	t.Cleanup(flaky.Close)
	silent := serve(t, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		<-r.Context().Done()
	}))
	h := launch(t, map[string]Server{"s": {URL: flaky.URL}, "silent": {URL: silent, ConnectTimeout: time.Hour}, "good": transports["http"](t)})
	h.gives("good_echo", "")
	h.fails("s_echo", "", "did not run", "not available")

	up.Store(true)
	h.awaitTool("s_echo")
	up.Store(false)
	flaky.CloseClientConnections()
	h.fails("s_echo", "")
	contains(t, fmt.Sprint(h.names()), "s_echo")
	up.Store(true)
	// A call can still join an attempt to connect that was refused a moment ago.
	eventually(t, "its return", func() bool { return !h.call("s_echo", "").IsError })

	up.Store(false)
	must(t, flaky.Listener.Close())
	eventually(t, "a refused connection", func() bool {
		text := h.call("s_echo", "").Text()
		return strings.Contains(text, "did not run") && strings.Contains(text, "connection refused")
	})
}

// guard serves only requests that have the bearer token of the moment.
func guard(token *atomic.Value, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != fmt.Sprint("Bearer ", token.Load()) {
			http.Error(w, "bad token", http.StatusUnauthorized)
			return
		}
		next.ServeHTTP(w, r)
	})
}

func TestHeadersAreOnEveryRequestAndFollowARotatedFile(t *testing.T) {
	t.Parallel()
	var token atomic.Value
	token.Store("first-token")
	mock := new(mcptest.Server)
	url := serve(t, guard(&token, mock.Streamable()))
	var read func() (Server, error)
	read = func() (Server, error) {
		secret := token.Load().(string)
		return Server{URL: url, Headers: map[string]string{"authorization": "Bearer " + secret}, Secrets: []string{secret}, Reread: read}, nil
	}
	server, _ := read()
	h := start(t, server)
	h.gives("s_echo", "")
	token.Store("second-token")
	h.gives("s_echo", "")
	equal(t, h.Mask("first-token second-token"), "[secret] [secret]")
	h.stop()
	equal(t, fmt.Sprint(mock.Count("initialize"), mock.Count("echo"), mock.Count("DELETE")), "1 2 1")
}

func TestOAuth(t *testing.T) {
	t.Parallel()
	var token atomic.Value
	var issued, lifetime atomic.Int32
	lifetime.Store(3600)
	login := serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		id, secret, _ := r.BasicAuth()
		if fmt.Sprintln(id, secret, r.FormValue("grant_type"), r.FormValue("scope"), r.FormValue("audience")) != "me s3cret client_credentials a b desk\n" {
			w.WriteHeader(http.StatusUnauthorized)
			fmt.Fprint(w, `{"error":"invalid_client"}`)
			return
		}
		token.Store(fmt.Sprint("access-token-", issued.Add(1)))
		fmt.Fprintf(w, `{"access_token":%q,"token_type":"bearer","expires_in":%d}`, token.Load(), lifetime.Swap(3600))
	}))
	mock := new(mcptest.Server)
	url := serve(t, guard(&token, mock.Streamable()))
	with := func(secret string) Server {
		return Server{URL: url, OAuth: &OAuth{TokenURL: login, ClientID: "me", ClientSecret: secret, Scopes: []string{"a", "b"}, Params: map[string]string{"audience": "desk"}}}
	}
	h := startAll(t, map[string]Server{"s": with("s3cret"), "wrong": with("guess")})
	h.fails("wrong_echo", "", "OAuth token", "invalid_client")
	h.gives("s_echo", "")
	equal(t, issued.Load(), 1)

	token.Store("revoked")
	h.gives("s_echo", "")
	equal(t, fmt.Sprint(issued.Load(), mock.Count("echo")), "2 2")

	lifetime.Store(2) // for the third token alone
	token.Store("revoked")
	eventually(t, "a token in place of one that is running out", func() bool { return h.call("s_echo", "").IsError || issued.Load() > 3 })
	h.gives("s_echo", "")
	equal(t, h.Mask("access-token-1 access-token-4"), "[secret] [secret]")
}

func TestPrivateAuthorityAndClientCertificate(t *testing.T) {
	t.Parallel()
	theirs, ours := linktest.NewCertificate(t), linktest.NewCertificate(t)
	server := httptest.NewUnstartedServer(new(mcptest.Server).Streamable())
	server.TLS = &tls.Config{Certificates: []tls.Certificate{theirs.Pair}, ClientAuth: tls.RequireAndVerifyClientCert, ClientCAs: ours.Trust().RootCAs}
	server.EnableHTTP2, server.Config.ErrorLog = true, log.New(io.Discard, "", 0)
	server.StartTLS()
	t.Cleanup(server.Close)
	both := theirs.Trust()
	both.Certificates = []tls.Certificate{ours.Pair}
	h := startAll(t, map[string]Server{"s": {URL: server.URL, TLS: both}, "anonymous": {URL: server.URL, TLS: theirs.Trust()}, "wary": {URL: server.URL}})
	h.gives("s_echo", "")
	h.fails("anonymous_echo", "", "not available")
	h.fails("wary_echo", "", "unknown authority")
}

func TestRedirectsStayOnTheOrigin(t *testing.T) {
	t.Parallel()
	elsewhere, mux := new(mcptest.Server), http.NewServeMux()
	mux.Handle("/mcp/", new(mcptest.Server).Streamable())
	mux.Handle("/near", http.RedirectHandler("/mcp/", http.StatusTemporaryRedirect))
	mux.Handle("/far", http.RedirectHandler(serve(t, elsewhere.Streamable()), http.StatusTemporaryRedirect))
	url := serve(t, mux)
	h := startAll(t, map[string]Server{"near": {URL: url + "/near"}, "far": {URL: url + "/far", Headers: map[string]string{"X-Key": "k"}}})
	h.gives("near_echo", "")
	h.fails("far_echo", "", "redirects to http://127.0.0.1")
	equal(t, elsewhere.Count("POST"), 0)
}

func TestCallsShareTCPConnections(t *testing.T) {
	t.Parallel()
	var opened atomic.Int32
	mock := new(mcptest.Server).Streamable()
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		mock.ServeHTTP(w, r)
		time.Sleep(time.Millisecond) // the end of the stream follows the answer
	}))
	server.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		if state == http.StateNew {
			opened.Add(1)
		}
	}
	server.Start()
	t.Cleanup(server.Close)
	h := start(t, Server{URL: server.URL})
	for range 200 {
		h.gives("s_echo", "")
	}
	if opened.Load() > 100 {
		t.Errorf("200 calls opened %d connections", opened.Load())
	}
}
