package config

import (
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v4"

	"github.com/envworker/envworker/mcpbridge"
)

// MCPServers are the internal MCP servers, by name.
type MCPServers map[MCPName]MCPServer

// check finds a name with nothing after it, which is never decoded.
func (m *MCPServers) check() error {
	for _, name := range slices.Sorted(maps.Keys(*m)) {
		server := (*m)[name]
		if err := server.check(); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	return nil
}

// MCPServer is one internal MCP server.
type MCPServer struct {
	Command Command            `yaml:"command"`
	Env     map[Variable]Value `yaml:"env"`
	Dir     Path               `yaml:"dir"`
	User    string             `yaml:"user"`

	URL         Value            `yaml:"url"`
	Headers     map[string]Value `yaml:"headers"`
	BearerToken Secret           `yaml:"bearer_token"`
	OAuth       *MCPOAuth        `yaml:"oauth"`
	TLS         TLS              `yaml:"tls"`

	Allow          []string          `yaml:"allow"`
	Deny           []string          `yaml:"deny"`
	Descriptions   map[string]string `yaml:"descriptions"`
	Metadata       []string          `yaml:"metadata"`
	PerSession     bool              `yaml:"per_session"`
	Timeout        Duration          `yaml:"timeout"`
	ConnectTimeout Duration          `yaml:"connect_timeout"`
	Concurrency    Count             `yaml:"concurrency"`
}

// MCPOAuth gets a server's tokens with the client credentials grant.
type MCPOAuth struct {
	TokenURL     string            `yaml:"token_url"`
	ClientID     string            `yaml:"client_id"`
	ClientSecret Secret            `yaml:"client_secret"`
	Scopes       []string          `yaml:"scopes"`
	Params       map[string]string `yaml:"params"`
}

// MCPName is the name of a server, and the prefix of its tools.
type MCPName string

func (n *MCPName) check() error { return mcpbridge.CheckName(string(*n)) }

// Command is a program and its arguments. A program's relative path starts at the file's directory.
type Command []string

func (c *Command) readNode(d *decoder, node *yaml.Node, key string) {
	d.decodeByKind(node, key, reflect.ValueOf(c).Elem())
	if len(*c) > 0 && strings.Contains((*c)[0], "/") {
		(*c)[0] = string(d.resolve((*c)[0]))
	}
}

// check reads no secret, so that a config can be checked where its secrets are not.
func (s *MCPServer) check() error {
	for name := range s.Headers {
		if s.BearerToken.IsSet() && strings.EqualFold(name, "Authorization") {
			return errors.New("bearer_token sets the Authorization header; keep one of them")
		}
	}
	server := s.server(func(Secret) string { return "https://secret" })
	if len(s.Command) > 0 && s.TLS != (TLS{}) {
		return errors.New("tls is for a server with a url")
	}
	return server.Check()
}

// server leaves out the TLS files.
func (s *MCPServer) server(read func(Secret) string) mcpbridge.Server {
	value := func(v Value) string {
		if v.IsSet() {
			return read(v.Secret)
		}
		return v.text
	}
	server := mcpbridge.Server{
		Command: s.Command, Env: map[string]string{}, Dir: string(s.Dir), User: s.User,
		URL: value(s.URL), Headers: map[string]string{},
		Allow: s.Allow, Deny: s.Deny, Descriptions: s.Descriptions, Metadata: s.Metadata, PerSession: s.PerSession,
		Timeout: time.Duration(s.Timeout), ConnectTimeout: time.Duration(s.ConnectTimeout), Concurrency: int(s.Concurrency),
	}
	for name, v := range s.Env {
		server.Env[string(name)] = value(v)
	}
	for name, v := range s.Headers {
		server.Headers[name] = value(v)
	}
	if s.BearerToken.IsSet() {
		server.Headers["Authorization"] = "Bearer " + strings.TrimPrefix(read(s.BearerToken), "Bearer ")
	}
	if o := s.OAuth; o != nil {
		server.OAuth = &mcpbridge.OAuth{
			TokenURL: o.TokenURL, ClientID: o.ClientID, ClientSecret: value(Value{Secret: o.ClientSecret}), Scopes: o.Scopes, Params: o.Params,
		}
	}
	return server
}

// load reads the server's secrets and TLS files as they are now.
func (s *MCPServer) load(name MCPName) (mcpbridge.Server, error) {
	var secrets []string
	var problems []error
	server := s.server(func(secret Secret) string {
		value, err := secret.Read()
		secrets, problems = append(secrets, value), append(problems, err)
		return value
	})
	server.Secrets = slices.Sorted(slices.Values(secrets)) // in a fixed order, or a reload would see a change
	server.Reread = func() (mcpbridge.Server, error) { return s.load(name) }
	if s.TLS != (TLS{}) {
		var err error
		if server.TLS, err = s.TLS.Load(); err != nil {
			problems = append(problems, fmt.Errorf("mcp_servers.%s.tls: %w", name, err))
		}
	}
	return server, errors.Join(problems...)
}

// MCP returns the servers, with their secrets and TLS files as they are now.
func (c *Config) MCP() (map[string]mcpbridge.Server, error) {
	servers := map[string]mcpbridge.Server{}
	var problems []error
	for _, name := range slices.Sorted(maps.Keys(c.MCPServers)) {
		section := c.MCPServers[name]
		server, err := section.load(name)
		servers[string(name)], problems = server, append(problems, err)
	}
	if err := errors.Join(problems...); err != nil {
		return nil, err
	}
	return servers, nil
}
