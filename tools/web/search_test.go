package web

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
)

func newSearcher(t *testing.T, path string, handler http.HandlerFunc) *Searcher {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	searcher, err := NewSearcher(Endpoint{URL: server.URL + path, Headers: http.Header{"X-Key": {"k"}}})
	if err != nil {
		t.Fatal(err)
	}
	return searcher
}

func TestSearchSendsTheQueryAsTextWithTheLocation(t *testing.T) {
	for path, want := range map[string]string{
		"":                 "/search?city=Lyon&country=FR&format=json&language=fr-FR&pageno=1&q=%s&timezone=Europe%%2FParis",
		"/s?language=all&": "/s?city=Lyon&country=FR&format=json&language=all&pageno=1&q=%s&timezone=Europe%%2FParis",
	} {
		asked := make(chan string, 1)
		got := newSearcher(t, path, func(w http.ResponseWriter, r *http.Request) {
			asked <- r.Header.Get("X-Key") + r.URL.String()
			_, _ = io.WriteString(w, `{"results":[]}`)
		}).Search(t.Context(), input("query", "css !important\n:hover a&format=html site:x.org"),
			SearchOptions{Location: Location{City: "Lyon", Country: "FR", Timezone: "Europe/Paris"}})
		want = "k" + fmt.Sprintf(want, url.QueryEscape(`css "!important" ":hover" a&format=html site:x.org`))
		if request := <-asked; request != want || got.IsError || !strings.HasPrefix(got.Text(), "No results") {
			t.Errorf("asked %s, want %s; got %q", request, want, got.Text())
		}
	}
}

func TestSearchLeavesOutWhatIsNotPermittedAndReadsOn(t *testing.T) {
	pages := map[string]string{
		"1": `{"url":"https://A.example.com/1","title":"One\nline","content":"uses s3cret","publishedDate":"2024-05-01T00:00:00"},
			{"url":"https://example.org/","title":"refused"},{"url":"https://a.example.com@example.org/","title":"refused"},
			{"url":"magnet:?x","title":"refused"},{"url":"https://ａｄｓ.example.com/","title":"refused"}`,
		"2": `{"url":"https://A.example.com/1"},{"url":"http://b.example.com/2","title":"Two","content":null,"publishedDate":null}`,
	}
	got := newSearcher(t, "", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, `{"results":[%s]}`, pages[r.FormValue("pageno")])
	}).Search(t.Context(), input("query", "q"), SearchOptions{Permit: underExample, Mask: strings.NewReplacer("s3cret", "[secret]").Replace})
	want := "[Results left out because their addresses are not permitted: 4]\n" +
		"1. One line\n   https://a.example.com/1\n   Published 2024-05-01\n   uses [secret]\n\n2. Two\n   http://b.example.com/2"
	if got.IsError || got.Text() != want {
		t.Errorf("got %s", got.Text())
	}
}

func TestSearchSaysWhatItCut(t *testing.T) {
	var asked atomic.Int32
	got := newSearcher(t, "", func(w http.ResponseWriter, _ *http.Request) {
		asked.Add(1)
		var answer reply
		for i := range 30 {
			answer.Results = append(answer.Results, hit{URL: fmt.Sprint("https://a.example.com/", i), Content: strings.Repeat("é", 5000)})
		}
		_ = json.NewEncoder(w).Encode(answer)
	}).Search(t.Context(), input("query", "q"), SearchOptions{Permit: underExample}).Text()
	if !strings.HasPrefix(got, "[These are the first 20 results of 30]") || strings.Count(got, "é…") != 20 || asked.Load() != 1 {
		t.Errorf("after %d requests, got %.200s", asked.Load(), got)
	}
}

func TestSearchFailuresNameTheCause(t *testing.T) {
	elsewhere := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("the headers went to another server") }))
	defer elsewhere.Close()
	searcher := newSearcher(t, "/search?key=hidden", func(w http.ResponseWriter, r *http.Request) {
		switch r.FormValue("q") {
		case "forbidden":
			w.WriteHeader(http.StatusForbidden)
		case "moved":
			http.Redirect(w, r, elsewhere.URL, http.StatusFound)
		case "dropped":
			panic(http.ErrAbortHandler)
		case "engines":
			_, _ = io.WriteString(w, `{"results":[],"unresponsive_engines":[["a","timeout"]]}`)
		default:
			_, _ = io.WriteString(w, r.FormValue("q"))
		}
	})
	for query, want := range map[string]string{
		"forbidden": "search.formats", "moved": "HTTP 302", "dropped": "unavailable", "engines": "1 of the search engines did not answer",
		"html": "not SearXNG's JSON", "{}": "not SearXNG's JSON", " ": "invalid input: query",
	} {
		if got := searcher.Search(t.Context(), input("query", query), SearchOptions{}); !got.IsError || !strings.Contains(got.Text(), want) || strings.Contains(got.Text(), "hidden") {
			t.Errorf("%s: got %q, want %q", query, got.Text(), want)
		}
	}
}
