package config

import (
	"errors"
	"fmt"
	"net/http"

	"golang.org/x/net/http/httpguts"

	"github.com/envworker/envworker/tools/web"
)

// WebSearch names the endpoint behind web_search.
type WebSearch struct {
	URL     string           `yaml:"url"`
	Headers map[string]Value `yaml:"headers"`
	TLS     TLS              `yaml:"tls"`
}

func (w *WebSearch) check() error {
	if w.URL == "" {
		if len(w.Headers) > 0 || w.TLS != (TLS{}) {
			return errors.New("url is required, such as https://search.example.com/search")
		}
		return nil
	}
	for name := range w.Headers {
		if !httpguts.ValidHeaderFieldName(name) {
			return fmt.Errorf("headers: %q is not a header name", name)
		}
	}
	_, err := web.NewSearcher(web.Endpoint{URL: w.URL})
	return err
}

// Searcher reads the secrets and TLS files as they are now. It returns nil if there is no endpoint.
func (w WebSearch) Searcher() (*web.Searcher, error) {
	if w.URL == "" {
		return nil, nil
	}
	headers := http.Header{}
	for name, source := range w.Headers {
		value, err := source.Read()
		if err != nil {
			return nil, err
		}
		if !httpguts.ValidHeaderFieldValue(value) {
			return nil, fmt.Errorf("web_search.headers.%s: a header's value must be one line of text", name)
		}
		headers.Set(name, value)
	}
	settings, err := w.TLS.Load()
	if err != nil {
		return nil, fmt.Errorf("web_search.tls: %w", err)
	}
	return web.NewSearcher(web.Endpoint{URL: w.URL, Headers: headers, TLS: settings})
}
