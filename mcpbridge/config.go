package mcpbridge

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"net/url"
	"reflect"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/envworker/envworker/internal/declaration"
)

const maxServerName = 40

// Server describes one MCP server. It has a Command or a URL.
type Server struct {
	// Command starts a server that speaks on its standard input and output.
	Command []string
	// Env is its whole environment, but for PATH, HOME and LANG, which have defaults.
	Env map[string]string
	// Dir is its working directory. The default is an empty one of its own.
	Dir string
	// User is a name, or UID:GID, for a process of root's to run it as. The default is nobody.
	User string

	// URL is that of a Streamable HTTP server, or the event stream of a legacy SSE one.
	URL     string
	Headers map[string]string
	OAuth   *OAuth
	TLS     *tls.Config

	// Allow and Deny hold the server's own names for its tools, in which * matches anything. A nil Allow allows all.
	Allow, Deny []string
	// Descriptions replace the server's, by its own names for its tools.
	Descriptions map[string]string
	// Metadata lists the keys of a session's metadata that each call passes on.
	Metadata []string
	// PerSession gives each session its own connection, and so its own process if there is a Command.
	PerSession bool
	// Timeout bounds a call, and its wait for a turn. The default is 2 minutes.
	Timeout time.Duration
	// ConnectTimeout bounds the handshake, and a listing. The default is 30 seconds.
	ConnectTimeout time.Duration
	// Concurrency is how many calls the server gets at once. The default is 16.
	Concurrency int

	// Secrets are kept out of the log.
	Secrets []string
	// Reread, if set, returns this Server with its credentials as they are now. It is called before each connection,
	// and when the server refuses the ones it was given.
	Reread func() (Server, error)
}

// OAuth gets tokens with the client credentials grant.
type OAuth struct {
	TokenURL, ClientID, ClientSecret string
	Scopes                           []string
	// Params go in the request for a token, such as audience or resource.
	Params map[string]string
}

// CheckName refuses a name that cannot begin the names of tools.
func CheckName(name string) error {
	if name == "" || name != declaration.Sanitise(name, maxServerName) {
		return fmt.Errorf("%.60q cannot begin the names of tools: use 1 to %d letters, digits, _ and -", name, maxServerName)
	}
	if !declaration.ValidName(name + "_0") {
		return fmt.Errorf("the API reserves names that begin with %s_; choose another", name)
	}
	return nil
}

// Check reports the first setting that cannot work. Its messages quote no value that may be a secret.
func (s Server) Check() error {
	switch stdio := len(s.Command) > 0; {
	case stdio == (s.URL != ""):
		return errors.New("give either a command, such as [docs-mcp, --stdio], or a url")
	case stdio && (len(s.Headers) > 0 || s.OAuth != nil || s.TLS != nil):
		return errors.New("headers, bearer_token, oauth and tls are for a server with a url; a command takes env")
	case stdio && s.Command[0] == "":
		return errors.New("the command's first item must name a program")
	case !stdio && (len(s.Env) > 0 || s.Dir != "" || s.User != ""):
		return errors.New("env, dir and user are for a server with a command")
	case !stdio && !isHTTP(s.URL):
		return errors.New("url must be like https://host/mcp, with any credential in headers or bearer_token")
	case s.OAuth != nil && (!isHTTP(s.OAuth.TokenURL) || s.OAuth.ClientID == ""):
		return errors.New("oauth needs a client_id, and a token_url like https://host/token")
	case s.Timeout < 0 || s.ConnectTimeout < 0 || s.Concurrency < 0:
		return errors.New("timeouts and concurrency cannot be negative")
	}
	for name, description := range s.Descriptions {
		if strings.TrimSpace(description) == "" {
			return fmt.Errorf("the description of %s is empty; write one or remove it", name)
		}
	}
	return s.checkHeaders()
}

func (s Server) checkHeaders() error {
	seen := map[string]bool{}
	for name, value := range s.Headers {
		switch lower := strings.ToLower(name); {
		case !httpguts.ValidHeaderFieldName(name):
			return fmt.Errorf("%q is not the name of a header", name)
		case !httpguts.ValidHeaderFieldValue(value):
			return fmt.Errorf("the header %s holds a line break or a control character", name)
		case seen[lower]:
			return fmt.Errorf("the header %s is set twice; keep one", name)
		case strings.HasPrefix(lower, "envworker-"), lower == "mcp-session-id", lower == "authorization" && s.OAuth != nil:
			return fmt.Errorf("the worker sets the header %s itself; remove it", name)
		case strings.TrimPrefix(lower, "x-") == "idempotency-key": // net/http would send a call again for it
			return fmt.Errorf("a fixed %s would make every call a repeat; the header Envworker-Call tells calls apart", name)
		default:
			seen[lower] = true
		}
	}
	for _, key := range s.Metadata {
		header := metadataHeader(key)
		if seen[header] {
			return fmt.Errorf("two metadata keys would share the header %s; keep one", header)
		}
		seen[header] = true
	}
	return nil
}

func isHTTP(address string) bool {
	u, err := url.Parse(address)
	return err == nil && (u.Scheme == "http" || u.Scheme == "https") && u.Hostname() != "" && u.User == nil
}

func (s Server) withDefaults() Server {
	s.Timeout = cmp.Or(s.Timeout, 2*time.Minute)
	s.ConnectTimeout = cmp.Or(s.ConnectTimeout, 30*time.Second)
	s.Concurrency = cmp.Or(s.Concurrency, 16)
	return s
}

func (s Server) equal(other Server) bool {
	a, b := s.TLS, other.TLS
	sameChain := func(a, b tls.Certificate) bool { return reflect.DeepEqual(a.Certificate, b.Certificate) }
	if a != b && (a == nil || b == nil || !a.RootCAs.Equal(b.RootCAs) || !slices.EqualFunc(a.Certificates, b.Certificates, sameChain)) {
		return false
	}
	s.TLS, other.TLS, s.Reread, other.Reread = nil, nil, nil, nil
	return reflect.DeepEqual(s, other)
}
