package web

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"golang.org/x/text/language"

	"github.com/envworker/envworker/tools"
)

const (
	searchTimeout = 30 * time.Second
	maxQueryBytes = 2000
	maxReplyBytes = 8 << 20
	// While results are being left out, up to maxPages are read to find wantedResults.
	maxPages      = 3
	wantedResults = 10
	maxResults    = 20
	maxExcerpt    = 1000
)

// Endpoint is a search service that answers as SearXNG does with format=json.
type Endpoint struct {
	// URL with no path stands for its /search. Its query parameters go with each search.
	URL     string
	Headers http.Header
	TLS     *tls.Config
}

// Location says roughly where the user is. Each part is optional.
type Location struct {
	City, Region string
	Country      string // ISO 3166-1 alpha-2
	Timezone     string // an IANA name
}

// SearchOptions are the terms of one search.
type SearchOptions struct {
	Permit   Permit // decides which results are shown
	Mask     Mask
	Location Location
}

// Searcher runs web_search. It is safe for concurrent use.
type Searcher struct {
	address *url.URL
	headers http.Header
	client  *http.Client
}

// NewSearcher checks the endpoint's URL. The endpoint is reached directly, or through the environment's proxy.
func NewSearcher(endpoint Endpoint) (*Searcher, error) {
	address, err := url.Parse(endpoint.URL)
	if err != nil || normalize(address) != nil {
		return nil, errors.New("url must be like https://search.example.com/search; credentials go in headers")
	}
	if address.Path == "" || address.Path == "/" {
		address.Path = "/search"
	}
	return &Searcher{address: address, headers: endpoint.Headers, client: &http.Client{
		Transport: &http.Transport{
			Proxy: http.ProxyFromEnvironment, TLSClientConfig: endpoint.TLS.Clone(), ForceAttemptHTTP2: true,
			IdleConnTimeout: time.Minute,
		},
		CheckRedirect: func(next *http.Request, via []*http.Request) error {
			// The headers hold credentials, which are for this server alone.
			if next.URL.Scheme != address.Scheme || next.URL.Host != address.Host || len(via) > maxRedirects {
				return http.ErrUseLastResponse
			}
			return nil
		},
	}}, nil
}

// Address returns the endpoint's scheme and host.
func (s *Searcher) Address() *url.URL {
	return &url.URL{Scheme: s.address.Scheme, Host: s.address.Host}
}

type hit struct {
	URL       string `json:"url"`
	Title     string `json:"title"`
	Content   string `json:"content"`
	Published string `json:"publishedDate"`
}

type reply struct {
	Results []hit `json:"results"`
	// Unresponsive has a name and a reason for each engine that failed.
	Unresponsive []json.RawMessage `json:"unresponsive_engines"`
}

// Search answers a web_search call.
func (s *Searcher) Search(ctx context.Context, input json.RawMessage, options SearchOptions) tools.Result {
	in, err := tools.Decode[struct {
		Query string `json:"query"`
	}](input, "query")
	if err != nil {
		return tools.Errorf("%v", err)
	}
	if strings.TrimSpace(in.Query) == "" || len(in.Query) > maxQueryBytes {
		return tools.Errorf("invalid input: query must have 1 to %d bytes of text", maxQueryBytes)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, searchTimeout, fmt.Errorf("timed out after %v", searchTimeout))
	defer cancel()

	var hits []hit
	var notes []string
	seen := map[string]bool{}
	for page := 1; page <= maxPages; page++ {
		found, err := s.ask(ctx, s.query(in.Query, options.Location, page))
		if err != nil && page == 1 {
			return tools.Errorf("unavailable: the search failed: %v", cause(ctx, err))
		} else if err != nil {
			notes = append(notes, fmt.Sprintf("Page %d of the results could not be read", page))
			break
		}
		before := len(seen)
		for _, h := range found {
			if seen[h.URL] {
				continue
			}
			seen[h.URL] = true
			if target, err := url.Parse(h.URL); err == nil && normalize(target) == nil && options.Permit.check(target) == nil {
				h.URL = target.String() // show what was checked
				hits = append(hits, h)
			}
		}
		if len(hits) >= wantedResults || len(hits) == len(seen) || len(seen) == before {
			break
		}
	}
	if refused := len(seen) - len(hits); refused > 0 {
		notes = append(notes, fmt.Sprintf("Results left out because their addresses are not permitted: %d", refused))
	}
	if len(hits) > maxResults {
		notes = append(notes, fmt.Sprintf("These are the first %d results of %d", maxResults, len(hits)))
		hits = hits[:maxResults]
	}
	return tools.Text(listHits(hits, options.Mask)).WithNotes(notes...)
}

func (s *Searcher) query(text string, location Location, page int) url.Values {
	// SearXNG takes a word such as !important or :hover as an order to change its engines or language.
	words := strings.Fields(text)
	for i, word := range words {
		if len(word) > 1 && strings.ContainsAny(word[:1], "!:<") {
			words[i] = `"` + word + `"`
		}
	}
	query := s.address.Query()
	query.Set("q", strings.Join(words, " "))
	query.Set("format", "json")
	query.Set("pageno", strconv.Itoa(page))
	for name, value := range map[string]string{
		"city": location.City, "region": location.Region, "country": location.Country, "timezone": location.Timezone,
	} {
		if value != "" {
			query.Set(name, value)
		}
	}
	// SearXNG itself knows a place only as part of a locale.
	if location.Country != "" && !query.Has("language") {
		spoken, _ := language.Make("und-" + location.Country).Base()
		query.Set("language", spoken.String()+"-"+location.Country)
	}
	return query
}

func (s *Searcher) ask(ctx context.Context, query url.Values) ([]hit, error) {
	address := *s.address
	address.RawQuery = query.Encode()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address.String(), nil)
	if err != nil {
		return nil, err
	}
	request.Header = http.Header{"User-Agent": {userAgent}, "Accept": {"application/json"}}
	maps.Copy(request.Header, s.headers)
	response, err := s.client.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if status := response.StatusCode; status == http.StatusForbidden || status == http.StatusUnauthorized {
		return nil, fmt.Errorf("HTTP %d; the operator should check web_search.headers, and that SearXNG's search.formats has json", status)
	} else if status != http.StatusOK {
		return nil, fmt.Errorf("HTTP %d %s", status, http.StatusText(status))
	}
	var answer reply
	if err := json.NewDecoder(io.LimitReader(response.Body, maxReplyBytes)).Decode(&answer); err != nil || answer.Results == nil {
		return nil, fmt.Errorf("the reply is not SearXNG's JSON, or is over %d MiB; the operator should check web_search.url", maxReplyBytes>>20)
	}
	if len(answer.Results) == 0 && len(answer.Unresponsive) > 0 {
		return nil, fmt.Errorf("there are no results, and %d of the search engines did not answer; try again later", len(answer.Unresponsive))
	}
	return answer.Results, nil
}

func listHits(hits []hit, mask Mask) string {
	if len(hits) == 0 {
		return "No results. Try other words."
	}
	entries := make([]string, len(hits))
	for i, h := range hits {
		lines := []string{fmt.Sprintf("%d. %s", i+1, excerpt(mask.apply(h.Title), maxExcerpt)), h.URL}
		if day, _, _ := strings.Cut(h.Published, "T"); day != "" {
			lines = append(lines, "Published "+excerpt(mask.apply(day), maxExcerpt))
		}
		if text := excerpt(mask.apply(h.Content), maxExcerpt); text != "" {
			lines = append(lines, text)
		}
		entries[i] = strings.Join(lines, "\n   ")
	}
	return strings.Join(entries, "\n\n")
}
