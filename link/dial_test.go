package link_test

import (
	"context"
	"crypto/tls"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/envworker/envworker/internal/linktest"
	"github.com/envworker/envworker/link"
)

func TestParseURL(t *testing.T) {
	for raw, want := range map[string]string{
		"wss://hub.example.com/v1/link": "wss://hub.example.com/v1/link",
		"HTTPS://hub.example.com/\r\n":  "wss://hub.example.com/v1/link",
		"wss://example.com/x/link":      "wss://example.com/x/link",
		"http://127.0.0.1:1":            "ws://127.0.0.1:1/v1/link",
		"ws://LocalHost":                "ws://LocalHost/v1/link",
		"ws://[::1]:9":                  "ws://[::1]:9/v1/link",
		"ws://hub":                      "set link.allow_plaintext",
		"ws://localhost.example.com":    "unencrypted",
		"ws://127.0.0.1.example.com":    "unencrypted",
		"ws://0.0.0.0":                  "unencrypted",
		"wss://me:pw@hub":               "must not hold a password",
		"hub.example.com:443":           "must look like",
		"ftp://hub":                     "must look like",
		"":                              "must look like",
	} {
		if u, err := link.ParseURL(raw, false); err != nil {
			wantText(t, err.Error(), want)
		} else if u.String() != want {
			t.Errorf("%q: got %s", raw, u)
		}
	}
	if _, err := link.ParseURL("ws://hub", true); err != nil {
		t.Error(err)
	}
}

func startTLS(t *testing.T, handler http.Handler, certificate linktest.Certificate) *httptest.Server {
	web := httptest.NewUnstartedServer(handler)
	web.EnableHTTP2, web.Config.ErrorLog = true, slog.NewLogLogger(slog.DiscardHandler, 0)
	web.TLS = &tls.Config{Certificates: []tls.Certificate{certificate.Pair}, NextProtos: []string{"h2", "http/1.1"}}
	web.StartTLS()
	t.Cleanup(web.Close)
	return web
}

func TestDialThroughProxiesWithSharedTLSSettings(t *testing.T) {
	t.Parallel()
	certificate := linktest.NewCertificate(t)
	p := newPlane(t, link.ServerConfig{})
	web := startTLS(t, p.Server, certificate)

	shared := certificate.Trust()
	browser := &http.Client{Transport: &http.Transport{TLSClientConfig: shared, ForceAttemptHTTP2: true}}
	response, err := browser.Get(web.URL)
	if err != nil || response.ProtoMajor != 2 || !slices.Contains(shared.NextProtos, "h2") {
		t.Fatalf("the server does not offer HTTP/2: %v", err)
	}
	response.Body.Close()
	browser.CloseIdleConnections()

	var used atomic.Int32
	plain := httptest.NewServer(linktest.Tunnel(web.Listener.Addr().String(), web.Listener.Addr().String(), &used))
	t.Cleanup(plain.Close)
	for _, proxy := range []*httptest.Server{plain, startTLS(t, plain.Config.Handler, certificate)} {
		address, _ := url.Parse(proxy.URL)
		address.User = url.UserPassword("me", "p@ss")
		p.dial = link.ClientConfig{URL: web.URL, Token: token, TLS: shared, Proxy: http.ProxyURL(address)}
		p.join(linktest.NewWorker(t, proxy.URL))
	}
	if used.Load() != 2 || !slices.Contains(shared.NextProtos, "h2") {
		t.Errorf("%d tunnels were used, and the shared config offers %v", used.Load(), shared.NextProtos)
	}
}

// lines passes on what is logged, while there is room.
type lines chan string

func (l lines) Write(p []byte) (int, error) {
	select {
	case l <- string(p):
	default:
	}
	return len(p), nil
}

func TestARefusedDialSaysWhy(t *testing.T) {
	t.Parallel()
	p := newPlane(t, link.ServerConfig{})
	notAHub := httptest.NewServer(http.NotFoundHandler())
	t.Cleanup(notAHub.Close)
	for want, config := range map[string]link.ClientConfig{
		"401 Unauthorized: the link token is missing or wrong": {URL: p.dial.URL, Token: "hunter2"},
		"link.tls.ca_file": {URL: startTLS(t, p.Server, linktest.NewCertificate(t)).URL, Token: token},
		"404 Not Found":    {URL: notAHub.URL, Token: token},
	} {
		w, logged := linktest.NewWorker(t, "w"), make(lines, 1)
		client, err := link.NewClient(w, w.Identity, config, slog.New(slog.NewTextHandler(logged, nil)))
		if err != nil {
			t.Fatal(err)
		}
		stop := linktest.Background(t, client.Run)
		line := <-logged
		stop()
		if wantText(t, line, want); strings.Contains(line, config.Token) {
			t.Errorf("the log shows the token: %s", line)
		}
	}
}

func TestRunReturnsWhileTheServerSaysNothing(t *testing.T) {
	t.Parallel()
	ctx, cancel := context.WithCancel(t.Context())
	hungUp := make(chan struct{})
	mute := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		cancel()
		<-r.Context().Done()
		close(hungUp)
	}))
	defer mute.Close()
	w := linktest.NewWorker(t, "w")
	client, _ := link.NewClient(w, w.Identity, link.ClientConfig{URL: mute.URL, Token: token}, slog.New(slog.DiscardHandler))
	if err := client.Run(ctx); err != nil {
		t.Error(err)
	}
	<-hungUp
}

func TestReplacingTheTokenAndLabelsLosesNoCall(t *testing.T) {
	t.Parallel()
	f := &fixture{plane: newPlane(t, link.ServerConfig{}), worker: linktest.NewWorker(t, "w")}
	client, _ := f.worker.Connect(t, f.dial)
	f.session = f.create(link.CreateRequest{})
	outcome := f.startWaiting("c")

	f.Reload(link.ServerConfig{Tokens: link.Tokens{token, "new"}})
	if err := client.Reload(link.ClientConfig{URL: f.dial.URL, Token: "two words"}); err == nil {
		t.Error("a token with a space was taken")
	}
	wantText(t, <-f.start("d", "echo", "1"), "1")
	if n := f.relay.Accepted.Load(); n != 1 {
		t.Errorf("the link was dialled %d times while its token was good", n)
	}

	f.Reload(link.ServerConfig{Tokens: link.Tokens{"new"}})
	linktest.Eventually(t, "the old token is shut out", func() bool { return len(f.Workers()) == 0 })
	for _, zone := range []string{"a", "b"} {
		if err := client.Reload(link.ClientConfig{URL: f.dial.URL, Token: "new", Labels: map[string]string{"zone": zone}}); err != nil {
			t.Fatal(err)
		}
		f.until(f.worker, "it has the label", func(info link.WorkerInfo) bool { return info.Labels["zone"] == zone })
	}
	f.finishOnce("c", outcome)
}
