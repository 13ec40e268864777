package e2e

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/e2e/standin"
	"github.com/envworker/envworker/tools"
)

const managedEchoSchema = `{"type":"object","properties":{"id":{"type":"integer"}},"required":["id"]}`

// managedMCPServer has the tool echo, which returns the request as it came over the wire.
func managedMCPServer(t *testing.T) (url string) {
	type bodyKey struct{}
	echo := server.NewMCPServer("echo", "1")
	echo.AddTool(mcp.NewToolWithRawSchema("echo", "Echoes.", json.RawMessage(managedEchoSchema)),
		func(ctx context.Context, _ mcp.CallToolRequest) (*mcp.CallToolResult, error) {
			return mcp.NewToolResultText(ctx.Value(bodyKey{}).(string)), nil
		})
	handler := server.NewStreamableHTTPServer(echo)
	listener := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(bytes.NewReader(body))
		handler.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), bodyKey{}, string(body))))
	}))
	t.Cleanup(listener.Close)
	return listener.URL
}

func TestManagedEvents(t *testing.T) {
	t.Parallel()
	m := newManagedRig(t, standin.Options{MaxBodyBytes: 50_000}, fmt.Sprintf(`
managed: {recheck_after: 2s}
sandbox: {warm: 0}
profiles: {broken: {image: /nonexistent/image.tar}}
mcp_servers: {desk: {url: %q}}
`, managedMCPServer(t))).start()

	managedCases{
		"empty output gets a result": func(t *testing.T, m *managedRig) {
			s := m.session(t, standin.Spec{})
			s.expect("mkdir quiet", tools.NoOutput)
			s.expect("echo", tools.NoOutput)
			if result := s.result(s.Start(standin.Use{Name: "write", Input: rig.Input{"file_path": "nil", "content": ""}})); result.IsError {
				t.Error(result.Text())
			}
			s.gives(s.Start(standin.Use{Name: "read", Input: rig.Input{"file_path": "nil"}}), tools.NoOutput)
		},
		"a refused result is replaced": func(t *testing.T, m *managedRig) {
			s := m.session(t, standin.Spec{})
			s.fails(s.bash("echo x >> count; head -c 60000 /dev/zero | tr '\\0' x"), "refused its result", "413")
			m.Inject(standin.Fault{Route: standin.SendEvents, ID: s.ID, Status: http.StatusBadRequest, Times: 1})
			s.fails(s.bash("echo x >> count"), "refused its result", "400")
			m.Inject(standin.Fault{Route: standin.SendEvents, ID: s.ID, Status: http.StatusBadRequest, Times: 2})
			s.gives(s.beside("cat count"), "x\nx") // the service may not know of a subagent's call yet
		},
		"a result outlasts a proxy's refusals": func(t *testing.T, m *managedRig) {
			s := m.session(t, standin.Spec{})
			m.Inject(standin.Fault{Route: standin.SendEvents, ID: s.ID, Status: http.StatusNotFound, Proxy: true, Times: 5})
			s.expect("echo hi", "hi")
		},
		"failed posts and a dropped stream run nothing twice": func(t *testing.T, m *managedRig) {
			s := m.session(t, standin.Spec{})
			outage := m.Inject(standin.Fault{Route: standin.SendEvents, ID: s.ID, Status: http.StatusInternalServerError})
			call := s.bash("echo x >> count; echo $RANDOM$RANDOM | tee said")
			managedAwaitHits(t, outage, 2)
			s.DropStreams()
			rig.Eventually(t, "a new stream", func() bool { return s.Streams() > 0 })
			outage.Lift()
			m.Inject(standin.Fault{Route: standin.SendEvents, ID: s.ID, LoseReply: true, Times: 1})
			s.expect("cat count said", "x\n"+strings.TrimSpace(s.result(call).Text()))
		},
		"failed reads are tried again": func(t *testing.T, m *managedRig) {
			s := m.session(t, standin.Spec{})
			m.Inject(standin.Fault{Route: standin.StreamEvents, ID: s.ID, Status: http.StatusTooManyRequests, RetryAfter: 200 * time.Millisecond, Times: 2})
			m.Inject(standin.Fault{Route: standin.ListEvents, ID: s.ID, Status: http.StatusBadGateway, Times: 1})
			m.Inject(standin.Fault{Route: standin.GetSession, ID: s.ID, Status: http.StatusNotFound, Message: "a proxy's words", Times: 2})
			s.expect("echo hi", "hi")
		},
		"a stream that falls silent is replaced": func(t *testing.T, m *managedRig) {
			s := m.session(t, standin.Spec{})
			s.expect("echo hi", "hi")
			s.MuteStreams()
			s.expect("echo again", "again")
		},
		"a call that was interrupted before we came never runs": func(t *testing.T, m *managedRig) {
			s := m.session(t, standin.Spec{})
			unreadable := m.Inject(standin.Fault{Route: standin.ListEvents, ID: s.ID, Status: http.StatusServiceUnavailable})
			s.bash("touch stale")
			s.Interrupt()
			unreadable.Lift()
			s.expect("ls; echo listed", "listed")
		},
		"a call that comes with its interrupt, or comes again, does not run": func(t *testing.T, m *managedRig) {
			s := m.session(t, standin.Spec{})
			s.expect("echo x >> count", tools.NoOutput)
			s.Together(func() {
				s.bash("touch stale")
				s.Interrupt()
				s.Emit("session.status_running", nil)
			})
			s.expect("sleep 0.1", tools.NoOutput)
			s.RepeatEvents()
			s.expect("sleep 0.1; ls; cat count", "count\nx")
		},
		"an interrupt stops the command": func(t *testing.T, m *managedRig) {
			s := m.session(t, standin.Spec{})
			s.running("")
			s.Interrupt()
			s.expect("cat runs", "x") // the shell is free

			delegated := standin.Use{Name: "bash", Input: rig.Input{"command": "touch began; sleep 600"}, Thread: "sthr_1"}
			s.Start(delegated)
			s.expect("until [ -e began ]; do sleep 0.02; done", tools.NoOutput)
			s.InterruptThread("sthr_1")
			delegated.Input = rig.Input{"command": "echo free"}
			s.gives(s.Start(delegated), "free")
		},
		"with async tools, only calls that share a shell wait for each other": func(t *testing.T, m *managedRig) {
			s := m.session(t, standin.Spec{AsyncTools: true})
			first, second := s.running("echo 1 >>order"), s.bash("echo 2 >>order; cat order")
			rig.Contains(t, s.result(s.Start(standin.Use{Name: "desk_echo", Input: rig.Input{"id": 7}, Permission: "allow"})).Text(), `"id":7`)
			s.result(s.Start(standin.Use{Name: "write", Input: rig.Input{"file_path": "go", "content": ""}}))
			s.gives(first, tools.NoOutput)
			s.gives(second, "1\n2")
		},
		"a custom call that the service has closed is not taken for another worker's": func(t *testing.T, m *managedRig) {
			s := m.session(t, standin.Spec{})
			unreadable := m.Inject(standin.Fault{Route: standin.ListEvents, ID: s.ID, Status: http.StatusServiceUnavailable})
			s.Start(standin.Use{Name: "desk_echo", Permission: "deny"})
			s.Start(standin.Use{Name: "desk_echo", Permission: "ask"}).Confirm(false)
			call := s.bash("echo hi")
			unreadable.Lift()
			s.gives(call, "hi")
		},
		"a call runs only once it is allowed": func(t *testing.T, m *managedRig) {
			s := m.session(t, standin.Spec{})
			gated := func(permission, command string) *standin.Call {
				return s.Start(standin.Use{Name: "bash", Input: rig.Input{"command": command}, Permission: permission})
			}
			gated("deny", "touch denied")
			refused := gated("ask", "touch refused")
			s.gives(s.beside("ls; echo listed"), "listed")
			refused.Confirm(false)
			allowed := gated("ask", "echo x >> gated")
			s.DropStreams()
			s.gives(s.beside("sleep 0.1; ls; echo listed"), "listed")
			allowed.Confirm(true)
			s.gives(allowed, tools.NoOutput)
			s.expect("ls; cat gated", "gated\nx")
		},
		"subagents run side by side, with a shell each": func(t *testing.T, m *managedRig) {
			s := m.session(t, standin.Spec{})
			threads := []string{"", "sthr_a", "sthr_b"}
			for _, command := range []string{`me=%q; touch "at$me"; until [ $(ls | wc -l) = 3 ]; do sleep 0.02; done; echo "<$me>"`, `: %q; echo "<$me>"`} {
				var calls []*standin.Call
				for _, thread := range threads {
					calls = append(calls, s.Start(standin.Use{Name: "bash", Input: rig.Input{"command": fmt.Sprintf(command, thread)}, Thread: thread}))
				}
				for i, call := range calls {
					s.gives(call, "<"+threads[i]+">")
				}
			}
		},
		"calls of one thread keep their order": func(t *testing.T, m *managedRig) {
			s := m.session(t, standin.Spec{})
			s.expect("true", tools.NoOutput)
			for i := range 20 {
				s.bash(fmt.Sprintf("sleep 0.0%d; echo %d >> order", 2-i%3, i))
			}
			s.expect("seq 0 19 | cmp - order && echo same", "same")
		},
		"custom tools get their input exactly, and others' are left alone": func(t *testing.T, m *managedRig) {
			s := m.session(t, standin.Spec{})
			others := []*standin.Call{s.Start(standin.Use{Name: "get_weather"}), s.Start(standin.Use{Name: "web_search"})}
			echoed := s.result(s.Start(standin.Use{Name: "desk_echo", Input: json.RawMessage(`{"id":1234567890123456789}`)}))
			rig.Contains(t, echoed.Text(), `{"id":1234567890123456789}`)
			if s.expect("echo hi", "hi"); !others[0].Open() || !others[1].Open() {
				t.Error("the worker answered a call that is not its own")
			}
			s.Start(standin.Use{Name: "repl"})
			m.worker.Await(`agent_toolset_20260401" session=` + s.ID + ` tool=repl`)
			if strings.Contains(m.worker.Output(), "tool=web_search") {
				t.Error("the worker warned of a tool that the service runs")
			}
		},
		"a call to a built-in tool that is lacking is reported, even if it is the first": func(t *testing.T, m *managedRig) {
			s := m.session(t, standin.Spec{})
			s.Start(standin.Use{Name: "repl"})
			m.worker.Await(`agent_toolset_20260401" session=` + s.ID + ` tool=repl`)
		},
		"stale and missing declarations are reported": func(t *testing.T, m *managedRig) {
			schema := json.RawMessage(managedEchoSchema)
			s := m.session(t, standin.Spec{CustomTools: []tools.Definition{{Name: "desk_echo", InputSchema: schema}, {Name: "desk_gone", InputSchema: schema}}})
			s.fails(s.Start(standin.Use{Name: "desk_gone"}), "desk_gone")
			m.worker.Await(`does not offer now" session=` + s.ID + ` tool=desk_gone`)
			if strings.Contains(m.worker.Output(), "stale schema") {
				t.Error("the current schema counts as stale")
			}
			s.UpdateTools([]tools.Definition{{Name: "desk_echo", InputSchema: json.RawMessage(`{"type":"object"}`)}})
			m.worker.Await(`stale schema" session=` + s.ID + ` tool=desk_echo fix="envworker tools --sync agent_standin"`)
		},
		"a sandbox that cannot start strands nothing": func(t *testing.T, m *managedRig) {
			for profile, why := range map[string]string{"broken": "/nonexistent/image.tar", "unknown": `"unknown"`} {
				s := m.session(t, standin.Spec{Metadata: map[string]string{"envworker.profile": profile}})
				s.fails(s.bash("true"), "did not run", why)
				s.fails(s.bash("true"), "did not run", why)
				s.finish()
			}
			s := m.session(t, standin.Spec{Metadata: map[string]string{"envworker.profile": "unknown"}})
			s.Elsewhere(standin.Bash("true"), tools.Text("done"))
			s.fails(s.bash("true"), "may have run", `"unknown"`)
		},
		"the next item finds the same sandbox": func(t *testing.T, m *managedRig) {
			s := m.session(t, standin.Spec{})
			s.expect("echo file > kept; v=shell", tools.NoOutput)
			s.finish()
			s.expect("cat kept; echo $v", "file\nshell")
			if work := s.Work(); work.Deliveries != 2 {
				t.Errorf("got %+v, want two deliveries", work)
			}
		},
		"missing files are mentioned once": func(t *testing.T, m *managedRig) {
			s := m.session(t, standin.Spec{})
			s.Elsewhere(standin.Bash("touch made"), tools.Text("done"))
			s.EndTurn()
			rig.Contains(t, s.output("echo hi"), "earlier files are not on this worker", "hi")
			s.expect("echo hi", "hi")
			s.finish()
			s.Elsewhere(standin.Bash("touch more"), tools.Text("done"))
			s.EndTurn()
			rig.Contains(t, s.output("echo hi"), "Another worker served part of this session")
		},
		"a note outlives a result that the agent never sees": func(t *testing.T, m *managedRig) {
			const note = "earlier files are not on this worker"
			moved := func() *managedSession {
				s := m.session(t, standin.Spec{})
				s.Elsewhere(standin.Bash("touch made"), tools.Text("done"))
				s.EndTurn()
				return s
			}
			s := moved()
			s.fails(s.bash("head -c 60000 /dev/zero | tr '\\0' x"), note, "refused its result")
			s.expect("echo hi", "hi")

			s = moved()
			slow := m.Inject(standin.Fault{Route: standin.SendEvents, ID: s.ID, Delay: 4 * time.Second, Times: 1})
			s.bash("true")
			managedAwaitHits(t, slow, 1)
			s.Interrupt()
			s.await(standin.Stopped)
			rig.Contains(t, s.output("echo hi"), note)
		},
		"a call that another worker left open is not run": func(t *testing.T, m *managedRig) {
			s := m.session(t, standin.Spec{})
			s.Elsewhere(standin.Bash("touch made"), tools.Text("done"))
			s.fails(s.bash("touch again"), "may have run")
			s.expect("ls; echo listed", "listed")
		},
		"what another worker did for a subagent counts too": func(t *testing.T, m *managedRig) {
			s := m.session(t, standin.Spec{})
			s.Elsewhere(managedDelegated("touch made"), tools.Text("done"))
			s.EndTurn()
			rig.Contains(t, s.output("echo hi"), "earlier files are not on this worker", "hi")

			s = m.session(t, standin.Spec{})
			s.Elsewhere(managedDelegated("touch made"), tools.Text("done"))
			s.fails(s.beside("touch again"), "may have run")
			s.expect("ls; echo listed", "listed")
		},
		"only the service's own signs end a session": func(t *testing.T, m *managedRig) {
			for _, end := range []func(*managedSession){
				func(s *managedSession) { s.Terminate() },
				func(s *managedSession) { s.Delete() },
				func(s *managedSession) { // only the refusal of a result shows this
					s.running("")
					s.beside("touch go")
					s.Archive()
				},
			} {
				s := m.session(t, standin.Spec{})
				s.expect("echo hi", "hi")
				if _, ended := m.hasEnded(t, s.ID); ended {
					t.Error("a live session counts as ended")
				}
				end(s)
				s.await(standin.Stopped)
				if _, ended := m.hasEnded(t, s.ID); !ended || s.Work().Deliveries != 1 {
					t.Errorf("ended: %v, with %+v", ended, s.Work())
				}
			}
		},
		"health checks, ended sessions and idle ones start no sandbox": func(t *testing.T, m *managedRig) {
			check, archived, deleted, idle := m.HealthCheck(), m.session(t, standin.Spec{}), m.session(t, standin.Spec{}), m.session(t, standin.Spec{})
			unused := m.session(t, standin.Spec{})
			archived.Archive()
			deleted.Delete()
			idle.EndTurn()
			for _, s := range []*managedSession{archived, deleted, idle, unused} {
				s.Queue()
			}
			for _, s := range []*managedSession{archived, deleted, idle, unused} {
				s.await(standin.Stopped)
				if known, _ := m.hasEnded(t, s.ID); known {
					t.Errorf("the worker made a session for %s", s.ID)
				}
			}
			rig.Eventually(t, "the health check's stop", func() bool { return check().State == standin.Stopped && check().Stops == 1 })
		},
	}.run(t, m)
}

func TestManagedFiftySessionsAtOnce(t *testing.T) {
	t.Parallel()
	m := newManagedRig(t, standin.Options{}, "").start()
	for _, route := range []standin.Route{standin.Ack, standin.Heartbeat, standin.SendEvents} {
		m.Inject(standin.Fault{Route: route, Status: http.StatusServiceUnavailable, Times: 3})
		m.Inject(standin.Fault{Route: route, LoseReply: true, Times: 3})
	}
	var sessions []*managedSession
	var calls [][]*standin.Call
	for range 50 {
		s := m.session(t, standin.Spec{})
		sessions, calls = append(sessions, s), append(calls, []*standin.Call{s.bash("echo " + s.ID + " | tee -a log"), s.bash("echo second | tee -a log")})
	}
	// No turn ends before the last has its results, so all fifty are served at once.
	for i, s := range sessions {
		s.gives(calls[i][0], s.ID)
		s.gives(calls[i][1], "second")
		if i%3 == 0 {
			s.DropStreams()
		}
		calls[i][0] = s.bash("cat log")
	}
	for i, s := range sessions {
		s.gives(calls[i][0], s.ID+"\nsecond")
		s.EndTurn()
	}
	for _, s := range sessions {
		s.await(standin.Stopped)
	}
}
