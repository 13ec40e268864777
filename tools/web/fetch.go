package web

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"mime"
	"net"
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"strings"
	"time"
	"unicode/utf8"

	"golang.org/x/net/html/charset"
	"golang.org/x/net/publicsuffix"

	"github.com/envworker/envworker/internal/media"
	"github.com/envworker/envworker/tools"
)

const (
	fetchTimeout = time.Minute
	// maxTextBytes counts a body after decompression.
	maxTextBytes   = 10 << 20
	maxHeaderBytes = 256 << 10
	sniffBytes     = 512
	// maxErrorChars is how much of an error page is shown.
	maxErrorChars = 2000
	// asciiPerToken estimates tokens without the model's tokenizer. Any other character counts as a whole token.
	asciiPerToken = 4
)

// Fetcher runs web_fetch. It keeps no connection or cookie between calls.
type Fetcher struct {
	// Dial makes every connection. It gets the host as the URL names it, and has to check the address that it dials.
	Dial   func(ctx context.Context, network, address string) (net.Conn, error)
	TLS    *tls.Config // nil trusts the system's authorities
	Permit Permit      // asked about the URL and each redirect, before it is dialled
	Mask   Mask
	// MaxContentTokens caps text, and not PDFs or images. Zero means no cap.
	MaxContentTokens int
}

// Fetch answers a web_fetch call.
func (f Fetcher) Fetch(ctx context.Context, input json.RawMessage) tools.Result {
	in, err := tools.Decode[struct {
		URL string `json:"url"`
	}](input, "url")
	if err != nil {
		return tools.Errorf("%v", err)
	}
	target, err := parseURL(in.URL)
	if err != nil {
		return tools.Errorf("invalid input: url: %v", err)
	}
	if f.Dial == nil {
		f.Permit = nil // net/http would dial anywhere
	}
	if err := f.Permit.check(target); err != nil {
		return tools.Errorf("%v", err)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, fetchTimeout, fmt.Errorf("timed out after %v", fetchTimeout))
	defer cancel()
	result, err := f.get(ctx, target)
	switch {
	case errors.Is(err, ErrNotAllowed):
		return tools.Errorf("%v", cause(ctx, err))
	case err != nil:
		return tools.Errorf("url_not_accessible: %v", cause(ctx, err))
	}
	return result
}

// parseURL takes a URL without a scheme as https.
func parseURL(text string) (*url.URL, error) {
	text = strings.TrimSpace(text)
	if start, _, _ := strings.Cut(text, "/"); !strings.HasSuffix(start, ":") {
		text = "https://" + strings.TrimPrefix(text, "//")
	}
	target, err := url.Parse(text)
	if err != nil {
		return nil, fmt.Errorf("%.200q is not a URL like https://example.com/page", text)
	}
	return target, normalize(target)
}

func (f Fetcher) get(ctx context.Context, target *url.URL) (tools.Result, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, escapeSpaces(target).String(), nil)
	if err != nil {
		return tools.Result{}, err
	}
	request.Header.Set("User-Agent", userAgent)
	request.Header.Set("Accept", "text/markdown, text/html;q=0.9, */*;q=0.8")
	transport := &http.Transport{
		// The transport's own context for a dial would outlive this call.
		DialContext: func(_ context.Context, network, address string) (net.Conn, error) {
			return f.Dial(ctx, network, address)
		},
		TLSClientConfig: f.TLS.Clone(), TLSHandshakeTimeout: fetchTimeout, ForceAttemptHTTP2: true,
		DisableKeepAlives: true, MaxResponseHeaderBytes: maxHeaderBytes,
	}
	defer transport.CloseIdleConnections()
	client := http.Client{Transport: transport, Jar: newJar(), CheckRedirect: f.checkRedirect}
	response, err := client.Do(request)
	if err != nil {
		return tools.Result{}, err
	}
	defer response.Body.Close()
	result, err := f.read(response)
	if response.Request.Response != nil {
		result = result.WithNotes("Redirected to " + response.Request.URL.String())
	}
	return result, err
}

// escapeSpaces mends a query that was written with spaces, which net/http would send as they are.
func escapeSpaces(target *url.URL) *url.URL {
	target.RawQuery = strings.ReplaceAll(target.RawQuery, " ", "%20")
	return target
}

// newJar returns a jar for one fetch, because some sites redirect until they see their cookie.
func newJar() http.CookieJar {
	jar, _ := cookiejar.New(&cookiejar.Options{PublicSuffixList: publicsuffix.List}) // it never fails
	return jar
}

func (f Fetcher) checkRedirect(next *http.Request, via []*http.Request) error {
	if len(via) > maxRedirects {
		return fmt.Errorf("there are more than %d redirects", maxRedirects)
	}
	next.Header.Del("Referer") // an internal URL is not for the next site to see
	if err := normalize(escapeSpaces(next.URL)); err != nil {
		return fmt.Errorf("%w: the page redirects, and %w", ErrNotAllowed, err)
	}
	if err := f.Permit.check(next.URL); err != nil {
		return fmt.Errorf("%w (the page redirects to %s)", err, next.URL)
	}
	return nil
}

func (f Fetcher) read(response *http.Response) (tools.Result, error) {
	body := bufio.NewReaderSize(response.Body, sniffBytes)
	start, err := body.Peek(sniffBytes)
	if err != nil && !errors.Is(err, io.EOF) {
		return tools.Result{}, err
	}
	contentType := response.Header.Get("Content-Type")
	kind, failed := classify(contentType, start), response.StatusCode >= http.StatusMultipleChoices
	status := strings.TrimSpace(fmt.Sprintf("HTTP %d %s", response.StatusCode, http.StatusText(response.StatusCode)))
	if coding := response.Header.Get("Content-Encoding"); coding != "" && !strings.EqualFold(coding, "identity") {
		kind, contentType = binary, "compressed with "+coding
	}
	switch {
	case failed && (kind == binary || kind == picture):
		return tools.Result{}, errors.New(status)
	case kind == binary:
		return tools.Errorf("unsupported_content_type: this is not text, a PDF or an image (it is %.100q). Download it with bash",
			cmp.Or(contentType, http.DetectContentType(start))), nil
	case kind == picture:
		return readMedia(body)
	}

	data, err := io.ReadAll(io.LimitReader(body, maxTextBytes+1))
	if err != nil {
		return tools.Result{}, err
	}
	var notes []string
	if len(data) > maxTextBytes {
		data = cutAtWord(data[:maxTextBytes])
		notes = append(notes, fmt.Sprintf("Only the first %d MiB of this page were read", maxTextBytes>>20))
	}
	text := f.Mask.apply(decode(data, contentType))
	if kind == webPage {
		var whole bool
		if text, whole = markdown(text, response.Request.URL); !whole {
			notes = append(notes, fmt.Sprintf("Only the first %d MiB of the Markdown are shown", maxMarkdownBytes>>20))
		} else if text == "" && !failed {
			notes = append(notes, "This page has no text. It may need JavaScript, which web_fetch does not run")
		}
		text = f.Mask.apply(text) // entities and tags may have hidden a secret
	}
	if failed {
		text = strings.TrimSpace(status + "\n\n" + excerpt(text, maxErrorChars))
	}
	if kept := firstTokens(text, f.MaxContentTokens); len(kept) < len(text) {
		notes = append(notes, fmt.Sprintf("Cut at max_content_tokens (%d): these are the first %d characters of %d",
			f.MaxContentTokens, utf8.RuneCountInString(kept), utf8.RuneCountInString(text)))
		text = kept
	}
	if failed {
		return tools.Errorf("url_not_accessible: %s", text).WithNotes(notes...), nil
	}
	return tools.Text(text).WithNotes(notes...), nil
}

func readMedia(body io.Reader) (tools.Result, error) {
	data, err := io.ReadAll(io.LimitReader(body, media.MaxBytes+1))
	if err != nil {
		return tools.Result{}, err
	}
	if len(data) > media.MaxBytes {
		return tools.Errorf("This file is over %d MiB, which is too large to show. Download it with bash", media.MaxBytes>>20), nil
	}
	block, note, err := media.Block(data)
	if err != nil {
		return tools.Errorf("This file cannot be shown: %v. Download it with bash", err), nil
	}
	result := tools.Result{Content: []tools.Block{block}}
	if note != "" {
		result = result.WithNotes(note)
	}
	return result, nil
}

// contentKind is how a body is shown.
type contentKind int

const (
	binary  contentKind = iota
	picture             // a PDF or an image
	webPage
	plainText
)

// classify goes by the first bytes where it can, since servers often send a wrong type or none.
func classify(contentType string, start []byte) contentKind {
	declared, _, _ := mime.ParseMediaType(contentType) // a bad parameter still gives the type
	sniffed, _, _ := strings.Cut(http.DetectContentType(start), ";")
	switch {
	case media.Type(start) != "":
		return picture
	case declared == "text/html" || declared == "application/xhtml+xml" || declared == "" && sniffed == "text/html":
		return webPage
	case strings.HasPrefix(declared, "text/") || strings.HasPrefix(sniffed, "text/") || strings.HasSuffix(declared, "json"):
		return plainText
	}
	return binary
}

// decode returns a body as UTF-8, by its byte order mark, its header or its <meta>.
func decode(data []byte, contentType string) string {
	encoding, name, certain := charset.DetermineEncoding(data, contentType)
	// The library's last resort looks only at the first kilobyte.
	if name != "utf-8" && (certain || !utf8.Valid(data)) {
		data, _ = encoding.NewDecoder().Bytes(data) // these decoders replace bad bytes, and never fail
	}
	return strings.TrimPrefix(string(data), "\ufeff")
}

// cutAtWord drops an unfinished word, so that neither half a character nor half a secret is left.
func cutAtWord(data []byte) []byte {
	const longestWord = 4096
	from := len(data) - longestWord
	if i := bytes.LastIndexAny(data[from:], " \n<>\""); i >= 0 {
		return data[:from+i]
	}
	for i := 1; i < utf8.UTFMax && !utf8.RuneStart(data[from]); i++ {
		from--
	}
	return data[:from]
}

// firstTokens returns the start of text that takes about that many tokens, or all of it for 0.
func firstTokens(text string, tokens int) string {
	if tokens <= 0 || tokens >= len(text) {
		return text
	}
	left := tokens * asciiPerToken
	for i, r := range text {
		if left--; r >= utf8.RuneSelf {
			left -= asciiPerToken - 1
		}
		if left < 0 {
			return text[:i]
		}
	}
	return text
}
