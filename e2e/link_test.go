package e2e

import (
	"fmt"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/internal/hub"
	"github.com/envworker/envworker/internal/linktest"
	"github.com/envworker/envworker/link"
)

// linkMidCall has fault happen while a command runs, and checks that it ran once and that its result arrives.
func linkMidCall(t *testing.T, s *rig.Session, name string, fault func()) {
	t.Helper()
	result := s.Begin(rig.BashCall(name, fmt.Sprintf("echo x >> %[1]s; until test -e %[1]s.go; do sleep 0.02; done; echo $KEPT", name)))
	s.AwaitFile(name)
	fault()
	s.Tool("write", rig.Input{"file_path": name + ".go", "content": ""})
	if got := result(); got.IsError || got.Text() != "kept\n" {
		t.Errorf("%s: the result is %+v", name, got)
	}
	s.Expect("cat "+name, "x")
}

func TestLinkFaultsInMidCall(t *testing.T) {
	t.Parallel()
	h := rig.NewHub(t)
	relay := linktest.NewRelay(t, strings.TrimPrefix(h.URL, "http://"))
	w := rig.NewWorker(t, "link: {url: 'ws://"+relay.Address+"', ping: 500ms}\nsandbox: {warm: 0}", h.Env()...).Start()
	s, bystander := h.Create(t, link.CreateRequest{}), h.Create(t, link.CreateRequest{})
	s.Must("KEPT=kept")

	linkMidCall(t, s, "cut", relay.Cut)
	linkMidCall(t, s, "dead-path", relay.Swallow)
	linkMidCall(t, s, "hub-killed", func() { h.Kill(); h.Start() })
	linkMidCall(t, s, "hub-stopped", func() {
		if code := h.Stop(); code != 0 {
			t.Errorf("the hub's exit code is %d", code)
		}
		h.Start()
	})
	linkMidCall(t, s, "all-killed", func() { w.Kill(); h.Kill(); h.Start(); w.Start() })

	// This result is ready while there is no hub to take it.
	result := s.Begin(rig.BashCall("unheard", "echo x >> unheard; sleep 0.5; echo $KEPT"))
	s.AwaitFile("unheard")
	h.Kill()
	rig.Eventually(t, "the result", func() bool {
		log, _ := os.ReadFile(filepath.Join(w.StateDir, "audit.jsonl"))
		return strings.Contains(string(log), `"type":"result","session":"`+s.ID+`","call":"unheard"`)
	})
	h.Start()
	rig.Contains(t, result().Text(), "kept")
	s.Expect("cat unheard", "x")

	bystander.Expect("echo here", "here")
	if sessions, err := h.Client.Sessions(t.Context()); err != nil || len(sessions) != 2 || sessions[0].ID != s.ID {
		t.Errorf("the sessions are %+v: %v", sessions, err)
	}
}

// The worker here is set up as in a company: TLS with a private CA, a proxy with a password, and tokens in files.
func TestLinkThroughAProxyWhileTokensAreReplaced(t *testing.T) {
	t.Parallel()
	dir, certificate := rig.TempDir(t), linktest.NewCertificate(t)
	write := func(name, content string) {
		rig.Check(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
	}
	write("hub.pem", string(certificate.CertPEM))
	write("key.pem", string(certificate.KeyPEM))
	write("api", "old-api\n")
	write("link", "old-link\n")
	write("hub.yaml", "hub: {listen: '127.0.0.1:0', api_token: {file: api}, link_token: {file: link}, tls: {cert_file: hub.pem, key_file: key.pem}}")
	h := rig.Start(t, rig.Command(t, nil, "hub", "--config", filepath.Join(dir, "hub.yaml")))
	address := h.Await(`url=https://(\S+)\n`)[1]
	reload := func(outcome string) {
		before := len(h.Output())
		h.Signal(syscall.SIGHUP)
		rig.Eventually(t, outcome, func() bool { return strings.Contains(h.Output()[before:], outcome) })
	}
	connect := func(token string) *hub.Client {
		client, err := hub.NewClient(hub.ClientConfig{URL: "https://" + address, Token: token, TLS: certificate.Trust()})
		rig.Check(t, err)
		t.Cleanup(client.Close)
		return client
	}

	var tunnels atomic.Int32
	proxy := httptest.NewServer(linktest.Tunnel("hub.test:443", address, &tunnels))
	t.Cleanup(proxy.Close)
	config := fmt.Sprintf("link: {url: 'wss://hub.test', token: {file: %[1]s/link}, tls: {ca_file: %[1]s/hub.pem}, labels: {zone: a}}\nsandbox: {warm: 0}\ndisabled_tools: [grep]", dir)
	w := rig.NewWorker(t, config, "HTTPS_PROXY=http://me:p%40ss@"+proxy.Listener.Addr().String()).Start()
	s := (&rig.Hub{Client: connect("old-api")}).Create(t, link.CreateRequest{WorkerLabels: map[string]string{"zone": "a"}})
	s.Must("KEPT=kept")

	workers, err := connect("old-api").Workers(t.Context())
	rig.Check(t, err)
	if announced := fmt.Sprintf("%s", workers[0].Tools); !strings.Contains(announced, "{web_fetch ") || strings.Contains(announced, "{grep ") || workers[0].Capacity != 64 {
		t.Errorf("the worker has capacity %d and the tools %s", workers[0].Capacity, announced)
	}

	write("api", "\ufeffnew-api\r\nold-api\r\n")
	write("link", "new-link\nold-link\n")
	reload("msg=reloaded")
	s.Expect("echo $KEPT", "kept")
	s.Session = connect("new-api").Session(s.ID)
	linkMidCall(t, s, "replaced", func() {
		if !w.Reload(config) || w.Reload("sandbox: {warm: 0}") {
			t.Error("the worker refused a new token, or dropped its link")
		}
		write("api", "")
		reload("keeping the old config")
		write("api", "new-api")
		write("link", "new-link")
		reload("msg=reloaded")
	})
	if _, err := connect("old-api").Workers(t.Context()); link.TypeOf(err) != link.Unauthorized || tunnels.Load() < 2 {
		t.Errorf("the old API token got %v, and the worker dialled %d times", err, tunnels.Load())
	}
	output, _ := rig.Run(t, rig.Command(t, []string{"ENVWORKER_API_TOKEN=new-api"},
		"exec", "--hub", "https://"+address, "--ca-file", filepath.Join(dir, "hub.pem"), "--session", s.ID, "cat", "replaced"))
	if output != "x\n" {
		t.Errorf("exec printed %q", output)
	}
	for _, secret := range []string{"new-link", "old-link", "new-api", "p%40ss", "p@ss"} {
		if strings.Contains(h.Output()+w.Output(), secret) {
			t.Errorf("a log shows %s", secret)
		}
	}
}
