// Package web has the web_fetch and web_search tools. It holds no policy of its own: the caller says which URLs are
// permitted and how to dial them. Results are whole, so the caller spills long ones.
package web

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/url"
	"strings"
	"unicode/utf8"

	"golang.org/x/net/idna"

	"github.com/envworker/envworker/tools"
)

// The tools' names.
const (
	FetchName  = "web_fetch"
	SearchName = "web_search"
)

// IsTool reports whether name is one of them.
func IsTool(name string) bool { return name == FetchName || name == SearchName }

const (
	userAgent    = "Mozilla/5.0 (compatible; envworker)"
	maxURLBytes  = 8 << 10
	maxRedirects = 10
)

// ErrNotAllowed marks a refusal by policy. A dial function wraps it to tell a refusal from a failure.
var ErrNotAllowed = errors.New("url_not_allowed")

// Permit returns nil for a URL that may be reached, and otherwise the reason. The URL is http or https, and its host
// is ASCII in lower case. A nil Permit refuses everything.
type Permit func(*url.URL) error

func (p Permit) check(target *url.URL) error {
	if p == nil {
		return fmt.Errorf("%w: no domain is permitted", ErrNotAllowed)
	}
	if err := p(target); err != nil {
		return fmt.Errorf("%w: %w", ErrNotAllowed, err)
	}
	return nil
}

// FetchDefinition declares web_fetch.
func FetchDefinition() tools.Definition {
	return tools.Definition{
		Name: FetchName,
		Description: "Fetch a URL with GET. A web page comes as Markdown, without running its scripts. Plain text and " +
			"JSON come as they are, and PDFs and images as content that you can see.",
		InputSchema: json.RawMessage(`{"type":"object","properties":{` +
			`"url":{"type":"string","description":"An http or https URL."}},"required":["url"]}`),
	}
}

// SearchDefinition declares web_search.
func SearchDefinition() tools.Definition {
	return tools.Definition{
		Name:        SearchName,
		Description: "Search the web. Each result has a title, a URL and an excerpt.",
		InputSchema: json.RawMessage(`{"type":"object","properties":{` +
			`"query":{"type":"string","description":"What to search for. site:example.com keeps to one site."}},` +
			`"required":["query"]}`),
	}
}

// normalize checks that target is a web address, and gives its host the one spelling that is both checked and dialled.
// net/http would otherwise map look-alike characters after the check.
func normalize(target *url.URL) error {
	host := target.Hostname()
	switch {
	case target.Scheme != "http" && target.Scheme != "https":
		return errors.New("only http and https URLs can be fetched")
	case host == "":
		return errors.New("the URL has no host")
	case target.User != nil:
		return errors.New("the URL cannot hold a user name or password")
	case len(target.String()) > maxURLBytes:
		return fmt.Errorf("the URL is longer than %d characters", maxURLBytes)
	}
	if strings.ContainsFunc(host, func(r rune) bool { return r >= utf8.RuneSelf }) {
		ascii, err := idna.Lookup.ToASCII(host)
		if err != nil {
			return fmt.Errorf("%q is not a host name", host)
		}
		if port := target.Port(); port != "" {
			ascii = net.JoinHostPort(ascii, port)
		}
		target.Host = ascii
	}
	target.Host = strings.ToLower(target.Host)
	return nil
}

// cause says why a request failed, without the URL that net/http adds.
func cause(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if failed, ok := errors.AsType[*url.Error](err); ok {
		return failed.Err
	}
	return err
}

// Mask hides secrets in text. It is applied before text is cut, because half a secret cannot be recognised later.
// A nil Mask hides nothing.
type Mask func(string) string

func (m Mask) apply(text string) string {
	if m == nil {
		return text
	}
	return m(text)
}

// excerpt returns text on one line, with an ellipsis in place of what follows its first limit characters.
func excerpt(text string, limit int) string {
	text = strings.Join(strings.Fields(text), " ")
	for i := range text {
		if limit--; limit < 0 {
			return text[:i] + "…"
		}
	}
	return text
}
