package web

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"image"
	"image/png"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"unicode/utf8"

	"github.com/envworker/envworker/tools"
)

// internet answers for every host name with one server on loopback, and records what was dialled.
type internet struct {
	address string
	mu      sync.Mutex
	dialled []string
}

func newInternet(t testing.TB, handler http.HandlerFunc) *internet {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return &internet{address: server.Listener.Addr().String()}
}

// fetcher permits the names under example.com, but its dialer refuses private.example.com.
func (n *internet) fetcher() Fetcher {
	return Fetcher{Permit: underExample, Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
		if strings.HasPrefix(address, "private.") {
			return nil, fmt.Errorf("%w: its address is private", ErrNotAllowed)
		}
		n.mu.Lock()
		n.dialled = append(n.dialled, address)
		n.mu.Unlock()
		return new(net.Dialer).DialContext(ctx, network, n.address)
	}}
}

func underExample(target *url.URL) error {
	if !strings.HasSuffix(target.Hostname(), ".example.com") || target.Hostname() == "ads.example.com" {
		return errors.New("not on the list")
	}
	return nil
}

func input(key, value string) json.RawMessage {
	data, _ := json.Marshal(map[string]string{key: value})
	return data
}

// serving returns the result of fetching one body.
func serving(t *testing.T, contentType, body string, adjust ...func(*Fetcher)) tools.Result {
	fetcher := newInternet(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header()["Content-Type"] = strings.FieldsFunc(contentType, func(rune) bool { return false })
		_, _ = io.WriteString(w, body)
	}).fetcher()
	for _, change := range adjust {
		change(&fetcher)
	}
	return fetcher.Fetch(t.Context(), input("url", "http://a.example.com/"))
}

func TestFetchChecksTheURLAndEveryRedirect(t *testing.T) {
	const first = "a.example.com:80"
	via := func(target string) string { return "http://a.example.com/?to=" + url.QueryEscape(target) }
	for _, c := range []struct {
		url, want string
		dialled   []string
	}{
		{"http://a.example.com/?q=two words", "arrived", []string{first}},
		{" HTTP://A.Example.com ", "arrived", []string{first}},
		{"http://bücher.example.com:81", "arrived", []string{"xn--bcher-kva.example.com:81"}},
		{via("http://b.example.com/x"), "[Redirected to http://b.example.com/x]\narrived", []string{first, "b.example.com:80"}},
		{via("/here"), "[Redirected to http://a.example.com/here]\narrived", []string{first, first}},
		{"example.org/x", "url_not_allowed: not on the list", nil},
		{"http://ａｄｓ.example.com", "url_not_allowed", nil},
		{"http://example.org#.example.com", "url_not_allowed", nil},
		{"http://private.example.com", "url_not_allowed: its address is private", nil},
		{via("http://example.org/x"), "url_not_allowed: not on the list (the page redirects to http://example.org/x)", []string{first}},
		{via("//ADS.example.com"), "url_not_allowed", []string{first}},
		{via("http://192.0.2.1/"), "url_not_allowed", []string{first}},
		{via(via("http://example.org")), "url_not_allowed", []string{first, first}},
		{via("http://private.example.com"), "url_not_allowed: its address is private", []string{first}},
		{via("ftp://b.example.com"), "url_not_allowed: the page redirects, and only http", []string{first}},
		{via("http://u:p@b.example.com"), "url_not_allowed", []string{first}},
		{"http://a.example.com/loop", "url_not_accessible: there are more than 10 redirects", slices.Repeat([]string{first}, 11)},
		{"file:///notes.txt", "invalid input: url: only http and https", nil},
		{"http://a.example.com@example.org", "invalid input: url: the URL cannot hold a user name", nil},
		{"http://a b", "invalid input: url", nil},
		{"", "invalid input: url", nil},
		{"http://a.example.com/" + strings.Repeat("x", maxURLBytes), "invalid input: url: the URL is longer", nil},
	} {
		web := newInternet(t, func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/loop" || r.URL.Query().Has("to") {
				w.Header().Set("Location", cmp.Or(r.URL.Query().Get("to"), "/loop"))
				w.WriteHeader(http.StatusFound)
			}
			_, _ = io.WriteString(w, r.Referer()+"arrived")
		})
		got := web.fetcher().Fetch(t.Context(), input("url", c.url))
		if !strings.HasPrefix(got.Text(), c.want) || got.IsError == strings.HasSuffix(c.want, "arrived") || !slices.Equal(web.dialled, c.dialled) {
			t.Errorf("%.80s: got %q after dialling %v, want %q after %v", c.url, got.Text(), web.dialled, c.want, c.dialled)
		}
	}
}

func TestFetcherWithoutPolicyRefuses(t *testing.T) {
	web := newInternet(t, http.NotFound)
	for _, fetcher := range []Fetcher{{}, {Dial: web.fetcher().Dial}, {Permit: func(*url.URL) error { return nil }}} {
		if got := fetcher.Fetch(t.Context(), input("url", "http://"+web.address)); !strings.HasPrefix(got.Text(), "url_not_allowed") {
			t.Errorf("got %q", got.Text())
		}
	}
}

func TestFetchShowsEachKindOfText(t *testing.T) {
	padding := "<!--" + strings.Repeat(" ", 2000) + "-->"
	for _, c := range []struct{ contentType, body, want string }{
		{"text/html", `<h1>Hi</h1><a href=b>c</a>`, "# Hi\n\n[c](http://a.example.com/b)"},
		{"", "<!doctype html><p>sniffed", "sniffed"},
		{"TEXT/HTML;;", "<p>odd header", "odd header"},
		{"text/html; charset=ISO-8859-1", "<p>caf\xe9", "café"},
		{"text/html", "<meta charset=shift_jis><p>\x93\xfa\x96\x7b", "日本"},
		{"text/html", padding + "<p>café", "café"},
		{"text/html; charset=nonsense", "\xef\xbb\xbf<p>café", "café"},
		{"text/plain", "\xff\xfeh\x00\xe9\x00", "hé"},
		{"text/plain", "<b>a</b>  _b_\r\n\r\n", "<b>a</b>  _b_\r\n\r\n"},
		{"application/json", `{"id": 12345678901234567890,"é":"<p>"}`, `{"id": 12345678901234567890,"é":"<p>"}`},
		{"application/octet-stream", "a: 1\n", "a: 1\n"},
		{"text/plain", "", tools.NoOutput},
		{"text/html", "<div id=app></div><script>go()</script>", "[This page has no text. It may need JavaScript, which web_fetch does not run]\n" + tools.NoOutput},
	} {
		if got := serving(t, c.contentType, c.body); got.IsError || got.Text() != c.want {
			t.Errorf("%q %.60q: got %q, want %q", c.contentType, c.body, got.Text(), c.want)
		}
	}
}

func TestFetchShowsPDFsAndImagesByTheirBytes(t *testing.T) {
	const pdf = "%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj\n2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n" +
		"3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 9 9]>>endobj\ntrailer<</Root 1 0 R>>\nstartxref\n0\n%%EOF\n"
	var picture bytes.Buffer
	if err := png.Encode(&picture, image.NewGray(image.Rect(0, 0, 4, 4))); err != nil {
		t.Fatal(err)
	}
	for kind, body := range map[string]string{"document": pdf, "image": picture.String()} {
		got := serving(t, "application/octet-stream", body, func(f *Fetcher) { f.MaxContentTokens = 1 })
		if got.IsError || len(got.Content) != 1 || got.Content[0].Type != kind || string(got.Content[0].Source.Data) != body {
			t.Errorf("%s: got %+v", kind, got)
		}
	}
	for want, body := range map[string]string{"unsupported_content_type": "PK\x03\x04\x00\x00", "cannot be shown": picture.String()[:20]} {
		if got := serving(t, "application/zip", body); !got.IsError || !strings.Contains(got.Text(), want) {
			t.Errorf("got %q, want %q", got.Text(), want)
		}
	}
}

func TestFetchHonoursMaxContentTokens(t *testing.T) {
	for body, want := range map[string]string{
		"12345678":  "12345678",
		"123456789": "[Cut at max_content_tokens (2): these are the first 8 characters of 9]\n12345678",
		"日本語":       "[Cut at max_content_tokens (2): these are the first 2 characters of 3]\n日本",
	} {
		if got := serving(t, "text/plain", body, func(f *Fetcher) { f.MaxContentTokens = 2 }); got.IsError || got.Text() != want {
			t.Errorf("got %q, want %q", got.Text(), want)
		}
	}
}

func TestFetchMasksBeforeItCuts(t *testing.T) {
	got := serving(t, "text/html", "<p>key s3cr<wbr>et_&#118;alue and more", func(f *Fetcher) {
		f.MaxContentTokens, f.Mask = 3, strings.NewReplacer("s3cret_value", "[secret]").Replace
	})
	if !strings.HasSuffix(got.Text(), "\nkey [secret]") {
		t.Errorf("got %q", got.Text())
	}
}

func TestFetchReportsFailures(t *testing.T) {
	web := newInternet(t, func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/short":
			w.Header().Set("Content-Length", "5000")
			_, _ = io.WriteString(w, strings.Repeat("x", 1000))
		case "/brotli":
			w.Header().Set("Content-Encoding", "br")
			_, _ = io.WriteString(w, "abc")
		default:
			w.WriteHeader(http.StatusNotFound)
			_, _ = io.WriteString(w, "<h1>Gone</h1>"+strings.Repeat("x ", 9000))
		}
	})
	for path, want := range map[string]string{
		"/short": "url_not_accessible: unexpected EOF", "/brotli": "compressed with br", "/": "url_not_accessible: HTTP 404 Not Found\n\n# Gone x",
	} {
		if got := web.fetcher().Fetch(t.Context(), input("url", "http://a.example.com"+path)); !got.IsError || !strings.Contains(got.Text(), want) || len(got.Text()) > 3000 {
			t.Errorf("got %.200q, want %q", got.Text(), want)
		}
	}
}

func TestFetchKeepsCookiesForOneCall(t *testing.T) {
	web := newInternet(t, func(w http.ResponseWriter, r *http.Request) {
		if len(r.Cookies()) == 0 {
			http.SetCookie(w, &http.Cookie{Name: "seen", Value: "1"})
			http.Redirect(w, r, "/", http.StatusFound)
		}
	})
	for range 2 {
		if got := web.fetcher().Fetch(t.Context(), input("url", "http://a.example.com/")); got.IsError || !strings.Contains(got.Text(), "Redirected") {
			t.Errorf("got %q", got.Text())
		}
	}
}

func TestFetchCutsAHugeCompressedPage(t *testing.T) {
	t.Parallel()
	web := newInternet(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/plain")
		w.Header().Set("Content-Encoding", "gzip")
		zipped, _ := gzip.NewWriterLevel(w, gzip.BestSpeed)
		for range 40 {
			_, _ = io.WriteString(zipped, strings.Repeat("€", 1<<18))
		}
		zipped.Close()
	})
	got := web.fetcher().Fetch(t.Context(), input("url", "http://a.example.com/")).Text()
	if !strings.HasPrefix(got, "[Only the first 10 MiB of this page were read]\n€") || len(got) > maxTextBytes || strings.ContainsRune(got, utf8.RuneError) {
		t.Errorf("got %d bytes: %.100q", len(got), got)
	}
}

func TestFetchGivesUpOnAServerThatStalls(t *testing.T) {
	for _, sent := range []string{"", "HTTP/1.1 200 OK\r\n\r\nsome"} {
		synctest.Test(t, func(t *testing.T) {
			got := Fetcher{Permit: underExample, Dial: func(context.Context, string, string) (net.Conn, error) {
				client, server := net.Pipe()
				go func() {
					_, _ = server.Read(make([]byte, 4096))
					_, _ = io.WriteString(server, sent)
					io.Copy(io.Discard, server) //nolint:errcheck // until the client hangs up
				}()
				return client, nil
			}}.Fetch(t.Context(), input("url", "http://a.example.com/"))
			if got.Text() != "url_not_accessible: timed out after 1m0s" {
				t.Errorf("got %q", got.Text())
			}
		})
	}
}

func TestFetchVerifiesCertificates(t *testing.T) {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, r.Proto) }))
	server.EnableHTTP2 = true
	server.StartTLS()
	defer server.Close()
	fetcher := (&internet{address: server.Listener.Addr().String()}).fetcher()
	if got := fetcher.Fetch(t.Context(), input("url", "a.example.com")); !got.IsError || !strings.Contains(got.Text(), "unknown authority") {
		t.Errorf("got %q", got.Text())
	}
	fetcher.TLS = server.Client().Transport.(*http.Transport).TLSClientConfig
	if got := fetcher.Fetch(t.Context(), input("url", "a.example.com")); got.Text() != "HTTP/2.0" {
		t.Errorf("got %q", got.Text())
	}
}

func BenchmarkFetch(b *testing.B) {
	for _, size := range []int{200_000, 2_000_000} {
		body := awkwardPages(size)["usual"]
		fetcher := newInternet(b, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "text/html")
			_, _ = io.WriteString(w, body)
		}).fetcher()
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			for b.Loop() {
				if got := fetcher.Fetch(b.Context(), input("url", "http://a.example.com/")); got.IsError {
					b.Fatal(got.Text())
				}
			}
		})
	}
}
