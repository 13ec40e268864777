package hub_test

import (
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/envworker/envworker/internal/hub"
	"github.com/envworker/envworker/internal/linktest"
	"github.com/envworker/envworker/link"
	"github.com/envworker/envworker/tools"
)

const apiToken, linkToken = "api-token", "link-token"

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func newConfig() hub.Config {
	return hub.Config{Listen: "127.0.0.1:0", APITokens: link.Tokens{apiToken}, Link: link.ServerConfig{Tokens: link.Tokens{linkToken}}}
}

// fixture is a hub with one worker and one session.
type fixture struct {
	*hub.Hub
	t                   testing.TB
	config              hub.Config
	stopHub, stopWorker func()
	worker              *linktest.Worker
	client              *hub.Client
	session             *hub.Session
	http                *http.Client
}

func newFixture(t testing.TB, config hub.Config) *fixture {
	t.Helper()
	f := &fixture{t: t, config: config, worker: linktest.NewWorker(t, "w"), http: &http.Client{Transport: &http.Transport{}}}
	t.Cleanup(f.http.CloseIdleConnections)
	f.startHub()
	_, f.stopWorker = f.worker.Connect(t, link.ClientConfig{URL: f.URL(), Token: linkToken})
	f.client = newClient(t, hub.ClientConfig{URL: f.URL(), Token: apiToken})
	linktest.Eventually(t, "the worker has connected", func() bool {
		workers, _ := f.client.Workers(t.Context())
		return len(workers) == 1
	})
	var err error
	f.session, err = f.client.Create(t.Context(), link.CreateRequest{})
	must(t, err)
	return f
}

// startHub starts a hub, at the address of the last if there was one.
func (f *fixture) startHub() {
	f.t.Helper()
	if f.Hub != nil {
		_, f.config.Listen, _ = strings.Cut(f.URL(), "://")
	}
	var err error
	f.Hub, err = hub.Listen(f.config, slog.New(slog.DiscardHandler))
	must(f.t, err)
	f.stopHub = linktest.Background(f.t, f.Run)
}

func newClient(t testing.TB, config hub.ClientConfig) *hub.Client {
	t.Helper()
	client, err := hub.NewClient(config)
	must(t, err)
	t.Cleanup(client.Close)
	return client
}

// ask sends "METHOD /path", where $S is the session's path, and returns the status and the body.
func (f *fixture) ask(request, body string) string {
	return f.askWith(http.Header{"Authorization": {"Bearer " + apiToken}}, request, body)
}

func (f *fixture) askWith(header http.Header, request, body string) string {
	method, path, _ := strings.Cut(strings.ReplaceAll(request, "$S", "/v1/sessions/"+f.session.ID), " ")
	outgoing, err := http.NewRequestWithContext(f.t.Context(), method, f.URL()+path, strings.NewReader(body))
	if err != nil {
		return err.Error()
	}
	outgoing.Header = header
	response, err := f.http.Do(outgoing)
	if err != nil {
		return err.Error()
	}
	defer response.Body.Close()
	data, err := io.ReadAll(response.Body)
	if err != nil {
		return err.Error()
	}
	return strconv.Itoa(response.StatusCode) + " " + string(data)
}

// start makes a call that stays open, and returns once the worker has it. Its outcome is its text or its error.
func (f *fixture) start(id, name string) <-chan string {
	f.t.Helper()
	outcome := make(chan string, 1)
	go func() {
		result, err := f.session.Call(f.t.Context(), tools.Call{ID: id, Name: name, Input: json.RawMessage("{}")})
		if err != nil {
			result = tools.Errorf("%v", err)
		}
		outcome <- result.Text()
	}()
	f.until(id)
	return outcome
}

func (f *fixture) until(callID string) {
	f.t.Helper()
	linktest.Eventually(f.t, "the call has started", func() bool { return f.worker.Runs(callID) > 0 })
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// want checks that got has each part.
func want(t testing.TB, got any, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if text := fmt.Sprint(got); !strings.Contains(text, part) {
			t.Errorf("got %.400s, want %s", text, part)
		}
	}
}
