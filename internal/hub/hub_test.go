package hub_test

import (
	"log/slog"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/envworker/envworker/internal/hub"
	"github.com/envworker/envworker/internal/linktest"
	"github.com/envworker/envworker/link"
	"github.com/envworker/envworker/tools"
)

func bearer(token string) http.Header { return http.Header{"Authorization": {"Bearer " + token}} }

func TestOnlyHealthzAnswersWithoutItsOwnToken(t *testing.T) {
	t.Parallel()
	f := newFixture(t, newConfig())
	want(t, f.askWith(nil, "GET /healthz", ""), "200")
	const refused = `401 {"error":{"type":"authentication_error"`
	for _, header := range []http.Header{nil, bearer(""), bearer("wrong"), bearer(linkToken), {"Authorization": {apiToken}}} {
		for _, request := range []string{
			"GET /", "OPTIONS /", "GET /healthz/", "GET /healthz/../v1/workers", "GET /v1/workers", "GET /v1/sessions", "POST /v1/sessions",
			"DELETE $S", "GET $S/tools", "POST $S/calls", "POST $S/mcp", "GET $S/file?path=a", "PUT $S/archive", "GET /v1/link/../workers",
		} {
			want(t, f.askWith(header, request, ""), refused)
		}
	}
	want(t, f.askWith(nil, "GET /v1/link", ""), refused)
	want(t, f.ask("GET /v1/link", ""), refused)
	want(t, f.askWith(bearer(linkToken), "GET /v1/link", ""), "400", "envworker.v1")
}

func TestAnUnsafeConfigIsRefused(t *testing.T) {
	t.Parallel()
	for message, change := range map[string]func(*hub.Config){
		"needs two tokens":       func(c *hub.Config) { c.APITokens = nil },
		"ENVWORKER_LINK_TOKEN":   func(c *hub.Config) { c.Link.Tokens = nil },
		"must differ":            func(c *hub.Config) { c.APITokens = link.Tokens{"a", linkToken} },
		"printable ASCII":        func(c *hub.Config) { c.APITokens = link.Tokens{"é"} },
		"without TLS":            func(c *hub.Config) { c.Listen = ":0" },
		"give a host and a port": func(c *hub.Config) { c.Listen = "8470" },
	} {
		config := newConfig()
		change(&config)
		_, err := hub.Listen(config, slog.New(slog.DiscardHandler))
		want(t, err, message)
	}
}

func TestOldAndNewTokensWorkSideBySide(t *testing.T) {
	t.Parallel()
	f := newFixture(t, newConfig())
	outcome := f.start("c", "wait")
	config := f.config
	config.APITokens = link.Tokens{apiToken, "new"}
	must(t, f.Reload(config))
	config.APITokens = nil
	want(t, f.Reload(config), "needs two tokens")
	for _, token := range []string{apiToken, "new"} {
		want(t, f.askWith(bearer(token), "GET $S/tools", ""), "200")
	}
	config.APITokens = link.Tokens{"new"}
	must(t, f.Reload(config))
	want(t, f.ask("GET $S/tools", ""), "401")
	f.worker.Finish("c", tools.Text("finished"))
	want(t, <-outcome, "finished")
}

func TestTLSAndANewCertificate(t *testing.T) {
	t.Parallel()
	first, second := linktest.NewCertificate(t), linktest.NewCertificate(t)
	f := &fixture{t: t, config: newConfig()}
	f.config.Certificate = &first.Pair
	f.startHub()
	linktest.NewWorker(t, "w").Connect(t, link.ClientConfig{URL: f.URL(), Token: linkToken, TLS: first.Trust()})
	create := func(url string, trusted linktest.Certificate) error {
		_, err := newClient(t, hub.ClientConfig{URL: url, Token: apiToken, TLS: trusted.Trust()}).Create(t.Context(), link.CreateRequest{})
		return err
	}
	must(t, create(f.URL(), first))
	want(t, create(f.URL(), second), "--ca-file")
	want(t, create(strings.Replace(f.URL(), "https", "http", 1), first), "HTTP request to an HTTPS server")

	f.config.Certificate = &second.Pair
	must(t, f.Reload(f.config))
	f.config.Certificate = nil
	want(t, f.Reload(f.config), "needs a restart")
	must(t, create(f.URL(), second))
}

func TestAClientSaysAtOnceThatNoHubIsThere(t *testing.T) {
	t.Parallel()
	// Nothing listens at the near end of a connection, and no other test can take its port.
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer listener.Close()
	conn, err := net.Dial("tcp", listener.Addr().String())
	must(t, err)
	defer conn.Close()
	url := "http://" + conn.LocalAddr().String()
	_, err = newClient(t, hub.ClientConfig{URL: url, Token: apiToken}).Workers(t.Context())
	want(t, err, "no hub answers at "+url)
}
