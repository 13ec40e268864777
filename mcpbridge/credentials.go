package mcpbridge

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/oauth2"
	"golang.org/x/oauth2/clientcredentials"
)

// credentials are shared by all the connections to a server.
type credentials struct {
	server *server
	latest atomic.Pointer[Server]

	mu      sync.Mutex // held while a token is fetched, so that one is fetched at a time
	token   string
	renewAt time.Time // zero if the token does not expire
}

// reread picks up secrets and certificates whose files have been rotated.
func (c *credentials) reread() (Server, error) {
	config := c.server.config
	if config.Reread != nil {
		fresh, err := config.Reread()
		if err == nil {
			err = fresh.Check()
		}
		if err != nil {
			return Server{}, err
		}
		config = fresh.withDefaults()
		c.server.bridge.secrets.add(c.server.name, config.Secrets...)
	}
	c.latest.Store(&config)
	return config, nil
}

// header returns the operator's headers, and any token. It replaces a token that the server has refused.
func (c *credentials) header(ctx context.Context, base http.RoundTripper, refused http.Header) (http.Header, error) {
	config := c.latest.Load()
	header := http.Header{}
	for name, value := range config.Headers {
		header.Set(name, value)
	}
	if config.OAuth == nil {
		return header, nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.token == "" || refused.Get("Authorization") == "Bearer "+c.token || !c.renewAt.IsZero() && time.Now().After(c.renewAt) {
		if err := c.fetch(ctx, config, base); err != nil {
			return nil, fmt.Errorf("get an OAuth token: %s", c.server.bridge.explain(err))
		}
	}
	header.Set("Authorization", "Bearer "+c.token)
	return header, nil
}

func (c *credentials) fetch(ctx context.Context, config *Server, base http.RoundTripper) error {
	grant := clientcredentials.Config{
		ClientID: config.OAuth.ClientID, ClientSecret: config.OAuth.ClientSecret, TokenURL: config.OAuth.TokenURL,
		Scopes: config.OAuth.Scopes, EndpointParams: url.Values{},
	}
	for name, value := range config.OAuth.Params {
		grant.EndpointParams.Set(name, value)
	}
	client := &http.Client{Transport: base, CheckRedirect: sameOrigin, Timeout: config.ConnectTimeout}
	token, err := grant.Token(context.WithValue(ctx, oauth2.HTTPClient, client))
	if refusal, ok := errors.AsType[*oauth2.RetrieveError](err); ok {
		return fmt.Errorf("HTTP %s: %s", refusal.Response.Status, label(refusal.ErrorCode, refusal.ErrorDescription, "check the oauth settings"))
	} else if err != nil {
		return err
	}
	c.server.bridge.secrets.add(c.server.name, append([]string{token.AccessToken}, config.Secrets...)...)
	c.token, c.renewAt = token.AccessToken, token.Expiry
	if !token.Expiry.IsZero() {
		c.renewAt = token.Expiry.Add(-min(time.Minute, time.Until(token.Expiry)/4))
	}
	return nil
}
