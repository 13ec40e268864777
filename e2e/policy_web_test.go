package e2e

import (
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/tools"
)

const (
	policySecret = "s3cret-of-the-search-endpoint"
	policyPDF    = "%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj\n2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n" +
		"3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 9 9]>>endobj\ntrailer<</Root 1 0 R>>\nstartxref\n0\n%%EOF\n"
)

// policyWeb is a worker, and a server on loopback that has every site and stands in for SearXNG.
type policyWeb struct {
	*rig.Stack
	port, tlsPort string
	requests      sync.Map // by host, path and query
}

// policySites has the operator allow a.example, b.example and example.com, and not c.example.
var policySites = sync.OnceValue(func() *policyWeb {
	t, w := &rig.SharedScope, &policyWeb{}
	plain, secure := httptest.NewServer(w), httptest.NewTLSServer(w)
	t.Cleanup(plain.Close)
	t.Cleanup(secure.Close)
	w.port, w.tlsPort = plain.URL[strings.LastIndex(plain.URL, ":"):], secure.URL[strings.LastIndex(secure.URL, ":"):]
	ca := filepath.Join(rig.TempDir(t), "ca.pem")
	rig.Check(t, os.WriteFile(ca, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: secure.Certificate().Raw}), 0o600))
	w.Stack = rig.NewStack(t, fmt.Sprintf(`
sandbox:
  {%[1]s, network: {
    allow: ["a.example%[2]s", "b.example%[2]s", "localhost%[2]s", "example.com%[3]s"], ca_file: %[4]s,
    hosts: {a.example: 127.0.0.1, x.a.example: 127.0.0.1, b.example: 127.0.0.1, c.example: 127.0.0.1, example.com: 127.0.0.1}}}
profiles: {closed: {warm: 0, network: {allow: []}}}
web_search: {url: %[5]q, headers: {X-Key: {env: SEARCH_KEY}}}
`, rig.SharedLimits, w.port, w.tlsPort, ca, plain.URL), "SEARCH_KEY="+policySecret)
	return w
})

func (w *policyWeb) ServeHTTP(out http.ResponseWriter, r *http.Request) {
	w.requests.Store(r.Host+r.URL.RequestURI(), true)
	switch r.URL.Path {
	case "/go":
		http.Redirect(out, r, strings.ReplaceAll(r.FormValue("to"), "SECRET", policySecret), http.StatusFound)
	case "/long":
		fmt.Fprint(out, strings.Repeat("one of many lines, with "+policySecret+"\n", 10_000)+"the end")
	case "/pdf":
		_, _ = out.Write([]byte(policyPDF))
	case "/secret.pdf":
		_, _ = out.Write([]byte(policyPDF + "% " + policySecret))
	case "/search":
		w.requests.Store("query "+r.FormValue("q"), true)
		var results []map[string]string
		for _, place := range []string{"a.example/blog/1", "a.example/shop", "b.example/", "c.example/"} {
			results = append(results, map[string]string{"url": w.url(place), "title": place,
				"content": fmt.Sprintf("for %s in %s with %s", r.FormValue("country"), r.FormValue("timezone"), r.Header.Get("X-Key"))})
		}
		_ = json.NewEncoder(out).Encode(map[string]any{"results": results})
	default:
		out.Header().Set("Content-Type", "text/html")
		fmt.Fprint(out, "<h1>Guide</h1><p>Some <b>bold</b> words.</p><script>hidden()</script>")
	}
}

// url puts the server's port into host/path.
func (w *policyWeb) url(place string) string {
	host, path, _ := strings.Cut(place, "/")
	return "http://" + host + w.port + "/" + path
}

func (w *policyWeb) redirect(to string) string {
	return w.url("a.example/go?to=" + url.QueryEscape(to))
}

func (w *policyWeb) wantNoRequest(t *testing.T, mark string) {
	t.Helper()
	for key := range w.requests.Range {
		if request := key.(string); strings.Contains(request, mark) && !strings.Contains(request, "/go?") {
			t.Errorf("the server got %s", request)
		}
	}
}

func policyFetch(s *rig.Session, id, thread, address string) tools.Result {
	return s.Begin(tools.Call{ID: id, Thread: thread, Name: "web_fetch", Input: rig.Input{"url": address}.JSON()})()
}

func TestPolicyFetchGivesPagesAndDocuments(t *testing.T) {
	t.Parallel()
	w := policySites()
	s := policySession(t, w.Stack, policyList(t, ""), nil)
	policyWantOffer(t, s, "", "bash read write edit glob grep web_fetch web_search")
	policyWantResult(t, policyFetch(s, "page", "", w.redirect(w.url("b.example"))), false, "# Guide", "Some **bold** words.", "Redirected to")
	rig.Contains(t, policyAudit(t, w.Stack, s, "page"), "network allow a.example"+w.port+" a.example"+w.port+" 127.0.0.1\nnetwork allow b.example")
	policyWantResult(t, policyFetch(s, "", "", "example.com"+w.tlsPort), false, "# Guide")
	if got := policyFetch(s, "", "", w.url("a.example/pdf")); got.Content[0].Type != "document" || string(got.Content[0].Source.Data) != policyPDF {
		t.Errorf("got %+v", got)
	}

	rig.Check(t, s.UpdateTools(t.Context(), policyList(t, "{name: web_fetch, max_content_tokens: 50, permission_policy: {type: always_ask}}")))
	wait := policyHold(t, s, tools.Call{ID: "capped", Name: "web_fetch", Input: rig.Input{"url": w.url("a.example/long?" + s.ID)}.JSON()})
	w.wantNoRequest(t, s.ID)
	rig.Check(t, s.Confirm(t.Context(), "capped", true, ""))
	if got := wait().Text(); len(got) > 400 || !strings.Contains(got, "Cut at max_content_tokens (50)") {
		t.Errorf("got %.1000s", got)
	}
}

func TestPolicyFetchMasksBeforeItSpills(t *testing.T) {
	t.Parallel()
	w := policySites()
	s := policySession(t, w.Stack, policyList(t, ""), nil)
	long := policyFetch(s, "long", "", w.url("a.example/long"))
	policyWantResult(t, long, false, "saved to: /mnt/session/tool_outputs/long.txt ", "the end")
	s.Expect("cd /mnt/session/tool_outputs; grep -c 'one of many' long.txt; grep -c s3cret long.txt || true", "10000\n0")
	document := policyFetch(s, "", "", w.url("a.example/secret.pdf"))
	policyWantResult(t, document, false, "left out")
	log, err := json.Marshal([]tools.Result{long, document,
		policyFetch(s, "", "", w.redirect(w.url("b.example/SECRET"))), policyFetch(s, "", "", w.redirect(w.url("SECRET.c.example")))})
	rig.Check(t, err)
	audited, err := os.ReadFile(filepath.Join(w.Worker.StateDir, "audit.jsonl"))
	rig.Check(t, err)
	if strings.Contains(string(log)+string(audited), policySecret) || len(long.Text()) > 12_000 {
		t.Errorf("the secret is in a result or the audit log, or the preview has %d characters", len(long.Text()))
	}
}

func TestPolicyListsOnlyNarrowWhatTheOperatorAllows(t *testing.T) {
	t.Parallel()
	w := policySites()
	s := policySession(t, w.Stack, policyList(t, "{name: web_fetch, allowed_domains: [a.example, c.example]}"), nil)
	policyWantResult(t, policyFetch(s, "", "", w.url("x.a.example")), false, "Guide")
	for i, c := range [][2]string{
		{w.url("b.example/refused"), "allowed_domains"}, {w.redirect(w.url("b.example/refused")), "allowed_domains"},
		{w.url("c.example/refused"), "sandbox.network.allow"}, {w.redirect(w.url("c.example/refused")), "sandbox.network.allow"},
		{"https://a.example" + w.tlsPort + "/refused", "does not list that port"},
	} {
		id := fmt.Sprint("refused", i)
		policyWantResult(t, policyFetch(s, id, "", c[0]), true, "url_not_allowed", c[1])
		rig.Contains(t, policyAudit(t, w.Stack, s, id), "network deny ", c[1])
	}

	// The name is allowed, but no pin vouches for its address.
	open := policySession(t, w.Stack, policyList(t, ""), nil)
	policyWantResult(t, policyFetch(open, "local", "", w.url("localhost/refused")), true, "url_not_allowed", "loopback")
	rig.Contains(t, policyAudit(t, w.Stack, open, "local"), "network deny localhost")

	closed := policySession(t, w.Stack, policyList(t, ""), map[string]string{"envworker.profile": "closed"})
	rig.Contains(t, policyWantOffer(t, closed, "", "bash read write edit glob grep web_fetch web_search")[6].Description, "No domain is permitted")
	policyWantResult(t, policyFetch(closed, "", "", w.url("a.example/refused")), true, "url_not_allowed", "sandbox.network.allow")
	policyWantResult(t, closed.Tool("web_search", rig.Input{"query": "refused"}), true, "url_not_allowed", "no domain is permitted")
	w.wantNoRequest(t, "refused")
}

func TestPolicySearchFiltersItsResults(t *testing.T) {
	t.Parallel()
	w := policySites()
	s := policySession(t, w.Stack, policyList(t, `{name: web_search, allowed_domains: [a.example/blog, c.example],
		user_location: {type: approximate, country: US, timezone: America/Los_Angeles}}`), nil)
	got := s.Begin(tools.Call{ID: "search", Name: "web_search", Input: rig.Input{"query": "guides"}.JSON()})()
	policyWantResult(t, got, false, w.url("a.example/blog/1"), "for US in America/Los_Angeles with [", "not permitted: 3")
	if text := got.Text(); strings.Count(text, "http://") != 1 || strings.Contains(text, policySecret) {
		t.Errorf("got %s", text)
	}
	rig.Contains(t, policyAudit(t, w.Stack, s, "search"), "network allow 127.0.0.1"+w.port+" web_search.url")
}

func TestPolicyThreadsAreBoundByTheirCallers(t *testing.T) {
	t.Parallel()
	ctx, w := t.Context(), policySites()
	s := policySession(t, w.Stack, policyList(t, "{name: web_fetch, allowed_domains: [a.example]}, {name: web_search, allowed_domains: [a.example]}"), nil)
	rig.Check(t, s.AddThread(ctx, "member", "", policyList(t, "{name: web_fetch, allowed_domains: [x.a.example, b.example]}")))
	rig.Check(t, s.AddThread(ctx, "inner", "member", policyList(t, "{name: web_fetch, blocked_domains: [x.a.example]}, {name: web_search, allowed_domains: [b.example]}")))
	rig.Check(t, s.AddThread(ctx, "self", "", policyJSON(t, "{type: self}")))
	rig.Check(t, s.AddThread(ctx, "grader", "", policyJSON(t, "{type: grader}")))
	wantReach := func(reach map[string]string) {
		t.Helper()
		for thread, want := range reach {
			var reached []string
			for _, host := range []string{"a.example", "x.a.example", "b.example"} {
				if !policyFetch(s, "", thread, w.url(host)).IsError {
					reached = append(reached, host)
				}
			}
			if got := strings.Join(reached, " "); got != want {
				t.Errorf("thread %q reaches %q, want %q", thread, got, want)
			}
		}
	}
	wantReach(map[string]string{"": "a.example x.a.example", "self": "a.example x.a.example", "member": "x.a.example", "inner": "", "grader": ""})
	policyWantOffer(t, s, "grader", "bash read write edit glob grep")
	rig.Contains(t, policyWantOffer(t, s, "inner", "bash read write edit glob grep web_fetch web_search")[6].Description, "No domain is permitted")
	policyWantResult(t, policyFetch(s, "", "inner", w.url("a.example")), true, "url_not_allowed", "no domain is permitted")
	search := tools.Call{Thread: "inner", Name: "web_search", Input: rig.Input{"query": "from-inner"}.JSON()}
	policyWantResult(t, s.Begin(search)(), true, "url_not_allowed", "no domain is permitted")
	w.wantNoRequest(t, "from-inner")

	rig.Check(t, s.UpdateTools(ctx, policyList(t, "{name: web_fetch, blocked_domains: [x.a.example]}")))
	wantReach(map[string]string{"self": "a.example b.example", "member": "b.example", "inner": "b.example", "grader": ""})
}
