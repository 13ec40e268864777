package config

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/envworker/envworker/internal/hub"
	"github.com/envworker/envworker/link"
)

// The variables that stand in for keys which the config leaves out.
const (
	APITokenVariable  = "ENVWORKER_API_TOKEN"
	LinkTokenVariable = "ENVWORKER_LINK_TOKEN"
	LinkURLVariable   = "ENVWORKER_LINK_URL"
	PlaintextVariable = "ENVWORKER_ALLOW_PLAINTEXT"
	CAFileVariable    = "ENVWORKER_CA_FILE"
)

// Link says how a worker reaches its control plane.
type Link struct {
	URL            string            `yaml:"url"`
	Token          Secret            `yaml:"token"`
	Labels         map[string]string `yaml:"labels"`
	TLS            TLS               `yaml:"tls"`
	AllowPlaintext bool              `yaml:"allow_plaintext"`
	Ping           Duration          `yaml:"ping"`
}

func (l *Link) check() error {
	if l.URL == "" {
		return nil
	}
	plaintext, err := allowsPlaintext(l.AllowPlaintext)
	if err == nil {
		_, err = link.ParseURL(l.URL, plaintext)
	}
	return err
}

// IsSet reports whether the config or the environment names a control plane.
func (l Link) IsSet() bool { return l.url() != "" }

func (l Link) url() string { return cmp.Or(l.URL, os.Getenv(LinkURLVariable)) }

// Client reads the token and the TLS files as they are now.
func (l Link) Client() (link.ClientConfig, error) {
	config := link.ClientConfig{URL: l.url(), Labels: l.Labels, Ping: time.Duration(l.Ping)}
	tokens, err := readTokens(l.Token, LinkTokenVariable)
	if err != nil {
		return config, err
	}
	if len(tokens) == 0 {
		return config, errors.New("the link needs the hub's link token: set " + LinkTokenVariable + " or link.token")
	}
	config.Token = tokens[0]
	if config.AllowPlaintext, err = allowsPlaintext(l.AllowPlaintext); err != nil {
		return config, err
	}
	l.TLS.CAFile = cmp.Or(l.TLS.CAFile, Path(os.Getenv(CAFileVariable)))
	if config.TLS, err = l.TLS.Load(); err != nil {
		return config, fmt.Errorf("link.tls: %w", err)
	}
	return config, config.Check()
}

// Hub configures the hub command.
type Hub struct {
	Listen         string   `yaml:"listen"`
	APIToken       Secret   `yaml:"api_token"`
	LinkToken      Secret   `yaml:"link_token"`
	TLS            TLS      `yaml:"tls"`
	AllowPlaintext bool     `yaml:"allow_plaintext"`
	Wait           Duration `yaml:"wait"`
	Ping           Duration `yaml:"ping"`
}

func (h *Hub) check() error {
	if h.TLS.CAFile != "" {
		return errors.New("tls.ca_file has no use here, since the hub checks tokens and not certificates; give it to workers as link.tls.ca_file")
	}
	return nil
}

// APITokens reads the agents' tokens as they are now. There may be none.
func (h Hub) APITokens() (link.Tokens, error) { return readTokens(h.APIToken, APITokenVariable) }

// Server reads the tokens and the certificate as they are now.
func (h Hub) Server() (config hub.Config, err error) {
	config.Listen = cmp.Or(h.Listen, hub.DefaultAddress)
	config.Link = link.ServerConfig{Wait: time.Duration(h.Wait), Ping: time.Duration(h.Ping)}
	if config.APITokens, err = h.APITokens(); err != nil {
		return config, err
	}
	if config.Link.Tokens, err = readTokens(h.LinkToken, LinkTokenVariable); err != nil {
		return config, err
	}
	if config.AllowPlaintext, err = allowsPlaintext(h.AllowPlaintext); err != nil {
		return config, err
	}
	loaded, err := h.TLS.Load()
	if err != nil {
		return config, fmt.Errorf("hub.tls: %w", err)
	}
	if len(loaded.Certificates) > 0 {
		config.Certificate = &loaded.Certificates[0]
	}
	return config, nil
}

// readTokens reads a secret, or else a variable. It may hold several tokens with white space between them.
func readTokens(secret Secret, variable string) (link.Tokens, error) {
	if !secret.IsSet() {
		return strings.Fields(os.Getenv(variable)), nil
	}
	text, err := secret.Read()
	return strings.Fields(text), err
}

func allowsPlaintext(inFile bool) (bool, error) {
	text := strings.TrimSpace(os.Getenv(PlaintextVariable))
	if inFile || text == "" {
		return inFile, nil
	}
	allowed, err := strconv.ParseBool(text)
	if err != nil {
		return false, fmt.Errorf("%s is true or false, not %q", PlaintextVariable, text)
	}
	return allowed, nil
}
