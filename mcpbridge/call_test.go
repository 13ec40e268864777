package mcpbridge

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/envworker/envworker/internal/mcptest"
	"github.com/envworker/envworker/tools"
)

func TestLargeMessages(t *testing.T) {
	eachTransport(t, func(t *testing.T, server Server) {
		h := start(t, server)
		equal(t, h.gives("s_big", `{"text":"y","n":3000000}`), strings.Repeat("y", 3_000_000))
		h.gives("s_echo", `{"a":1}`, `{"a":1}`)
		h.fails("s_big", fmt.Sprintf(`{"text":"yyyyyyyy","n":%d}`, tools.MaxMessageBytes/8), "over the limit of 32 MiB", "may have run")
		h.gives("s_echo", `{"a":2}`, `{"a":2}`)
	})
}

func TestLargeIntegersKeepTheirDigits(t *testing.T) {
	eachTransport(t, func(t *testing.T, server Server) {
		const input = `{"id":1234567890123456789}`
		h := start(t, server)
		equal(t, h.gives("s_echo", input), input)
		equal(t, h.gives("s_reply", `{"result":{"content":[],"structuredContent":`+input+`}}`), input)
	})
}

func TestErrorsKeepTheirCodeAndData(t *testing.T) {
	eachTransport(t, func(t *testing.T, server Server) {
		h := start(t, server)
		h.fails("s_reply", `{"error":{"code":-32099,"message":"over quota","data":{"retry":"later"}}}`, "-32099", "over quota", `{"retry":"later"}`)
		h.fails("s_reply", `{"result":{"content":[{"type":"text","text":"no such ticket"}],"isError":true}}`, "no such ticket")
	})
}

func TestBadInputNeverReachesTheServer(t *testing.T) {
	t.Parallel()
	mock := new(mcptest.Server)
	h := start(t, Server{URL: serve(t, mock.Streamable())})
	for _, input := range []string{`[1]`, `"text"`, `{"a":`} {
		h.fails("s_echo", input, "did not run", "JSON")
	}
	equal(t, mock.Count("echo"), 0)
	equal(t, h.gives("s_echo", ""), "{}")
	h.fails("s_nothing", `{}`, "does not offer it")
	h.fails("other_echo", `{}`, "No MCP server")
}

func TestTheServerMayPing(t *testing.T) {
	eachTransport(t, func(t *testing.T, server Server) { start(t, server).gives("s_ping", `{}`, "pongs: 1") })
}

func TestCancellationReachesTheServer(t *testing.T) {
	eachTransport(t, func(t *testing.T, server Server) {
		h := start(t, server)
		ctx, cancel := context.WithCancel(t.Context())
		done := make(chan tools.Result)
		go func() { done <- h.Call(ctx, tools.Call{ID: "c", Name: "s_wait"}, Caller{}) }()
		h.awaitCount("wait", 1)
		cancel()
		expect(t, <-done, true, "was cancelled", "may have run")
		h.awaitCount("notifications/cancelled", 1)
	})
}

func TestTimeout(t *testing.T) {
	eachTransport(t, func(t *testing.T, server Server) {
		server.Timeout = time.Second
		start(t, server).fails("s_wait", `{}`, "timed out after 1s")
	})
}

func TestACallThatTimesOutIsNotReplayedAndKeepsItsConnection(t *testing.T) {
	eachTransport(t, func(t *testing.T, server Server) {
		h := start(t, server)
		ctx, timeOut := context.WithCancelCause(t.Context()) // a timer could fire before the server has the call
		done := make(chan tools.Result)
		go func() { done <- h.Call(ctx, tools.Call{ID: "c", Name: "s_wait"}, Caller{}) }()
		h.awaitCount("wait", 1)
		timeOut(errTimedOut)
		expect(t, <-done, true, "timed out after", "may have run")
		h.awaitCount("wait", 1)
		h.awaitCount("initialize", 1)
	})
}

func TestConcurrencyLimit(t *testing.T) {
	t.Parallel()
	mock := new(mcptest.Server)
	h := start(t, Server{URL: serve(t, mock.Streamable()), Concurrency: 2})
	calls := []<-chan tools.Result{h.begin("s_wait", ""), h.begin("s_wait", ""), h.begin("s_wait", "")}
	eventually(t, "two calls", func() bool { return mock.Count("wait") >= 2 })
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	expect(t, h.Call(ctx, tools.Call{Name: "s_echo"}, Caller{}), true, "did not run", "takes 2 at once")
	equal(t, mock.Count("tools/call"), 2)
	mock.Release()
	for _, call := range calls {
		expect(t, <-call, false, "ran wait")
	}
}

func TestEachCallSaysWhoCalls(t *testing.T) {
	eachTransport(t, func(t *testing.T, server Server) {
		server.Metadata = []string{"user_id", "name", "absent"}
		who := start(t, server).whoami(Caller{Session: "sesn_1", Metadata: map[string]string{"user_id": "42", "name": "Zoë\r\nX: y", "private": "no"}})
		equal(t, string(who.Meta), `{"envworker/call":"call_1","envworker/metadata":{"name":"Zoë\r\nX: y","user_id":"42"},"envworker/session":"sesn_1"}`)
		if server.URL == "" {
			return
		}
		ours := http.Header{}
		for name, values := range who.Header {
			if rest, ok := strings.CutPrefix(name, "Envworker-"); ok {
				ours[rest] = values
			}
		}
		equal(t, fmt.Sprint(ours), "map[Call:[call_1] Metadata-Name:[=?base64?Wm/Dqw0KWDogeQ==?=] Metadata-User-Id:[42] Session:[sesn_1]]")
	})
}

func TestAConnectionPerSession(t *testing.T) {
	eachTransport(t, func(t *testing.T, server Server) {
		server.PerSession = true
		h := start(t, server)
		connection := func(session string) string {
			who := h.whoami(Caller{Session: session})
			return fmt.Sprint(who.PID, who.Session)
		}
		one, two := connection("one"), connection("two")
		if one == two || connection("one") != one {
			t.Errorf("the connections are %s, %s and %s", one, two, connection("one"))
		}
		pid := h.whoami(Caller{Session: "two"}).PID
		if h.EndSession("two"); server.URL == "" {
			eventually(t, "the end of its process", func() bool { return !alive(pid) })
		}
		if connection("two") == two || connection("one") != one {
			t.Error("EndSession closed the wrong connection")
		}
	})
}

func TestASessionIsToldOnceThatItsStateIsLost(t *testing.T) {
	t.Parallel()
	server := stdioServer("plain")
	server.PerSession = true
	h := start(t, server)
	h.fails("s_cut", "")
	h.gives("s_echo", "", "what it kept from earlier calls is lost")
	equal(t, h.gives("s_echo", ""), "{}")
}

func TestSessionConnectionsAreBounded(t *testing.T) {
	t.Parallel()
	mock := new(mcptest.Server)
	h := start(t, Server{URL: serve(t, mock.Streamable()), PerSession: true})
	for i := range maxSessionConnections + 2 {
		expect(t, h.callAs(Caller{Session: fmt.Sprint(i)}, "s_echo", ""), false)
	}
	eventually(t, "two to be closed", func() bool { return mock.Count("DELETE") == 2 })
	equal(t, h.callAs(Caller{Session: "2"}, "s_echo", "").Text(), "{}")
	expect(t, h.callAs(Caller{Session: "0"}, "s_echo", ""), false, "is lost")

	_, s := h.owner("s_echo")
	s.mu.Lock()
	s.sessions["2"].used = time.Now().Add(-maxSessionIdle)
	s.mu.Unlock()
	s.markStale()
	eventually(t, "the idle one to be closed", func() bool { return mock.Count("DELETE") == 4 })
}
