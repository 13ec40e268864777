package link_test

import (
	"encoding/json"
	"log/slog"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/envworker/envworker/internal/linktest"
	"github.com/envworker/envworker/link"
	"github.com/envworker/envworker/tools"
)

const token = "link-token"

func TestMain(m *testing.M) {
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("os/signal.NotifyContext.func1")) // the fuzzer's own
}

// plane is a control plane that workers reach through a relay.
type plane struct {
	*link.Server
	t     *testing.T
	relay *linktest.Relay
	dial  link.ClientConfig
}

func newPlane(t *testing.T, config link.ServerConfig) *plane {
	t.Helper()
	config.Tokens = link.Tokens{token}
	p := &plane{Server: link.NewServer(config, slog.New(slog.DiscardHandler)), t: t}
	web := httptest.NewServer(p.Server)
	t.Cleanup(web.Close)
	t.Cleanup(p.Close)
	p.relay = linktest.NewRelay(t, web.Listener.Addr().String())
	p.dial = link.ClientConfig{URL: "ws://" + p.relay.Address, Token: token, Ping: config.Ping}
	return p
}

// join connects a worker, and waits until the plane has it. An earlier connection may still be listed.
func (p *plane) join(w *linktest.Worker) (stop func()) {
	p.t.Helper()
	began := time.Now()
	_, stop = w.Connect(p.t, p.dial)
	p.until(w, "it has connected", func(info link.WorkerInfo) bool { return info.Connected.After(began) })
	return stop
}

func (p *plane) until(w *linktest.Worker, what string, is func(link.WorkerInfo) bool) {
	p.t.Helper()
	linktest.Eventually(p.t, what, func() bool {
		return slices.ContainsFunc(p.Workers(), func(info link.WorkerInfo) bool { return info.ID == w.ID() && is(info) })
	})
}

func (p *plane) create(request link.CreateRequest) *link.RemoteSession {
	p.t.Helper()
	session, err := p.Create(p.t.Context(), request)
	if err != nil {
		p.t.Fatal(err)
	}
	return session
}

// fixture is a plane with one worker and one session.
type fixture struct {
	*plane
	worker  *linktest.Worker
	stop    func()
	session *link.RemoteSession
}

func newFixture(t *testing.T, config link.ServerConfig) *fixture {
	t.Helper()
	f := &fixture{plane: newPlane(t, config), worker: linktest.NewWorker(t, "w")}
	f.stop = f.join(f.worker)
	f.session = f.create(link.CreateRequest{})
	return f
}

// start makes a call in the background. Its outcome is the result's text, or the error's class and message.
func (f *fixture) start(id, name, input string) <-chan string {
	outcome := make(chan string, 1)
	go func() {
		result, err := f.session.Call(f.t.Context(), tools.Call{ID: id, Name: name, Input: json.RawMessage(input)})
		if err != nil {
			outcome <- string(link.TypeOf(err)) + ": " + err.Error()
			return
		}
		outcome <- result.Text()
	}()
	return outcome
}

// startWaiting starts a call that stays open, and returns once the worker has it.
func (f *fixture) startWaiting(id string) <-chan string {
	f.t.Helper()
	outcome := f.start(id, "wait", "{}")
	linktest.Eventually(f.t, "the call has started", func() bool { return f.worker.Runs(id) > 0 })
	return outcome
}

// finishOnce ends an open call, and checks that it ran once and that its result arrives.
func (f *fixture) finishOnce(id string, outcome <-chan string) {
	f.t.Helper()
	f.worker.Finish(id, tools.Text("finished"))
	wantText(f.t, <-outcome, "finished")
	if runs := f.worker.Runs(id); runs != 1 {
		f.t.Errorf("the call ran %d times", runs)
	}
}

func wantText(t *testing.T, got, want string) {
	t.Helper()
	if !strings.Contains(got, want) {
		t.Errorf("got %.300q, want %q", got, want)
	}
}

func wantError(t *testing.T, err error, class link.ErrorType, text string) {
	t.Helper()
	if link.TypeOf(err) != class || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v (%s), want %s with %q", err, link.TypeOf(err), class, text)
	}
}
