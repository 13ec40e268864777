package config

import (
	"encoding/json"
	"encoding/pem"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"

	"github.com/envworker/envworker/tools/web"
)

func TestWebSearchProblems(t *testing.T) {
	wantProblems(t, map[string]string{
		"web_search: {url: search.example.com}":                       "c.yaml:1:13: web_search: url must be like",
		"web_search: {url: 'https://u:p@example.com'}":                "credentials go in headers",
		"web_search: {headers: {A: b}}":                               "url is required",
		"web_search: {url: 'https://example.com', headers: {a b: c}}": "not a header name",
	})
	if searcher, err := mustParse(t, "web_search: {}").WebSearch.Searcher(); searcher != nil || err != nil {
		t.Errorf("with no endpoint, got %v, %v", searcher, err)
	}
}

func TestWebSearchUsesItsHeadersAndAuthority(t *testing.T) {
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("X-Key") == "from-env" {
			_, _ = io.WriteString(w, `{"results":[]}`)
		}
	}))
	defer server.Close()
	ca := filepath.Join(t.TempDir(), "ca.pem")
	if err := os.WriteFile(ca, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), 0o600); err != nil {
		t.Fatal(err)
	}
	t.Setenv("SEARCH_KEY", "from-env")
	searcher, err := mustParse(t, "web_search: {url: '"+server.URL+"', headers: {x-key: {env: SEARCH_KEY}}, tls: {ca_file: "+ca+"}}").WebSearch.Searcher()
	if err != nil {
		t.Fatal(err)
	}
	if got := searcher.Search(t.Context(), json.RawMessage(`{"query":"q"}`), web.SearchOptions{}); got.IsError {
		t.Error(got.Text())
	}
}
