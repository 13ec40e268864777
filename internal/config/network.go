package config

import (
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"strings"

	"github.com/envworker/envworker/internal/egress"
)

// Network says what a sandbox can reach.
type Network struct {
	Allow  []egress.Rule    `yaml:"allow"`
	Hosts  map[HostName]Pin `yaml:"hosts"`
	CAFile Path             `yaml:"ca_file"`
	Proxy  Proxy            `yaml:"proxy"`
}

// HostName is one name, in lower case.
type HostName string

// UnmarshalText parses a name.
func (h *HostName) UnmarshalText(text []byte) error {
	name, ok := egress.ParseName(string(text))
	if *h = HostName(name); !ok {
		return fmt.Errorf("%q is not a host name; a pin is for one name, with no port or wildcard", text)
	}
	return nil
}

// Pin is the address that a name stands for. A profile takes a pin away with null, which leaves the zero value.
type Pin netip.Addr

// UnmarshalText parses an address.
func (p *Pin) UnmarshalText(text []byte) error {
	addr, err := netip.ParseAddr(string(text))
	if *p = Pin(addr); err != nil || addr.Zone() != "" {
		return fmt.Errorf("%q is not an IP address, such as 10.20.0.7; ports go in allow", text)
	}
	return nil
}

// Proxy is an upstream proxy for sandboxes and the web tools.
type Proxy struct {
	URL       string        `yaml:"url"`
	Username  string        `yaml:"username"`
	Password  Secret        `yaml:"password"`
	Bypass    []egress.Rule `yaml:"bypass"`
	SendNames bool          `yaml:"send_names"`
}

func (p *Proxy) check() error {
	if p.Password.IsSet() && p.Username == "" {
		return errors.New("a password needs a username")
	}
	_, err := p.address()
	return err
}

// address is nil for an empty URL, which is how a profile does without the proxy.
func (p *Proxy) address() (*url.URL, error) {
	if p.URL == "" {
		return nil, nil
	}
	if strings.Contains(p.URL, "@") {
		return nil, errors.New("url cannot hold credentials; use username and password")
	}
	address, err := url.Parse(p.URL)
	if err != nil || address.Scheme != "http" && address.Scheme != "https" || address.Hostname() == "" || strings.Trim(address.Path, "/") != "" {
		return nil, fmt.Errorf("url %q is not like http://proxy.corp.internal:3128 or https://proxy.corp.internal", p.URL)
	}
	return address, nil
}

// SandboxSecret is a secret that a sandbox can use without seeing it. A profile takes one away with null.
type SandboxSecret struct {
	Value Secret          `yaml:"value"`
	Hosts []egress.Origin `yaml:"hosts"`
}

func (s *SandboxSecret) check() error {
	if !s.Value.IsSet() || len(s.Hosts) == 0 {
		return errors.New("a secret needs a value and the hosts that may get it, as in {value: {env: NAME}, hosts: [github.com]}")
	}
	return nil
}

// Gate returns the profile's network policy, with its secrets and authorities as they are now.
func (s Sandbox) Gate() (*egress.Gate, error) {
	config := egress.Config{Allow: s.Network.Allow, Hosts: map[string]netip.Addr{}}
	for name, pin := range s.Network.Hosts {
		if addr := netip.Addr(pin); addr.IsValid() {
			config.Hosts[string(name)] = addr
		}
	}
	var err error
	if config.CAs, err = readCertificates(s.Network.CAFile); err != nil {
		return nil, fmt.Errorf("network.ca_file: %w", err)
	}
	if config.Proxy, err = s.Network.Proxy.load(); err != nil {
		return nil, err
	}
	for _, name := range slices.Sorted(maps.Keys(s.Secrets)) {
		secret := s.Secrets[name]
		if !secret.Value.IsSet() {
			continue
		}
		if _, twice := s.Env[name]; twice {
			return nil, fmt.Errorf("%s is in both env and secrets; keep one", name)
		}
		value, err := secret.Value.Read()
		if err != nil {
			return nil, err
		}
		config.Secrets = append(config.Secrets, egress.Secret{Name: string(name), Value: value, Hosts: secret.Hosts})
	}
	return egress.New(config)
}

func (p *Proxy) load() (*egress.Proxy, error) {
	address, err := p.address()
	if address == nil {
		return nil, err
	}
	password, err := p.Password.Read()
	return &egress.Proxy{URL: address, Username: p.Username, Password: password, Bypass: p.Bypass, SendNames: p.SendNames}, err
}

// readCertificates returns the certificates of a PEM file, and nothing else that it holds: they go into sandboxes.
func readCertificates(path Path) ([]*x509.Certificate, error) {
	if path == "" {
		return nil, nil
	}
	data, err := os.ReadFile(string(path))
	if err != nil {
		return nil, err
	}
	var certificates []*x509.Certificate
	// Files that were joined can have a byte order mark each.
	data = []byte(strings.ReplaceAll(string(data), "\ufeff", ""))
	for block, rest := pem.Decode(data); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == "CERTIFICATE" {
			certificate, err := x509.ParseCertificate(block.Bytes)
			if err != nil {
				return nil, fmt.Errorf("certificate %d of %s: %w", len(certificates)+1, path, err)
			}
			certificates = append(certificates, certificate)
		}
	}
	if len(certificates) == 0 {
		return nil, fmt.Errorf("%s holds no PEM certificate; convert a DER file with openssl x509 -inform der", path)
	}
	return certificates, nil
}
