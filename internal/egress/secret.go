package egress

import (
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/envworker/envworker/internal/mask"
)

// A request has at most maxPlaceholders, and a Basic login that holds one has at most maxLoginBytes. The worker keeps
// each such login in every encoding that is masked, which takes dozens of times its size.
const maxPlaceholders, maxLoginBytes = 8, 1 << 10

// Secret is a value that a sandbox can send to some hosts without seeing it.
type Secret struct {
	// Name is the variable that holds the placeholder.
	Name  string
	Value string
	Hosts []Origin
}

// Placeholder returns what a sandbox sees in place of the named secret. It gives no right by itself, so it comes from
// the name alone, and stays good across restarts, rotations and workers. It needs no escaping in a URL or a shell, and
// the hash keeps one placeholder from being the start of another.
func Placeholder(name string) string {
	sum := sha256.Sum256([]byte(name))
	return fmt.Sprintf("placeholder-%s-%x", name, sum[:4])
}

// Origin is one host and port that a secret may go to. Unlike a Rule it does not cover subdomains, which can have
// other owners. The config fixes whether it speaks TLS, so a sandbox cannot have the secret sent in the clear.
type Origin struct {
	host   string
	port   uint16
	scheme string
}

// UnmarshalText parses host, host:port, or either after https:// or http://.
func (o *Origin) UnmarshalText(text []byte) error {
	*o = Origin{scheme: "https", port: 443}
	rest, plain := strings.CutPrefix(strings.TrimSuffix(string(text), "/"), "http://")
	if plain {
		o.scheme, o.port = "http", 80
	} else {
		rest = strings.TrimPrefix(rest, "https://")
	}
	what, port, err := splitPort(rest)
	host, _, ok := parseHost(what)
	if err != nil || !ok {
		return fmt.Errorf("%q is not one host: write git.example.com, git.example.com:8443 or, without TLS, http://git.example.com", text)
	}
	if o.host = host; port != 0 {
		o.port = port
	}
	return nil
}

func (o Origin) is(t target) bool { return o.host == t.host && o.port == t.port }

func (g *Gate) checkSecret(secret Secret) error {
	if len(secret.Value) < mask.MinLength {
		return fmt.Errorf("its value must have at least %d characters", mask.MinLength)
	}
	if !httpguts.ValidHeaderFieldValue(secret.Value) {
		return errors.New("its value has a line break or a control character, which no request header can carry")
	}
	for _, origin := range secret.Hosts {
		// A host that is not allowed at all is no mistake: a profile may take the network away and keep the rest.
		t, err := g.admitHost(origin.host, origin.port)
		if _, refused := g.admit(origin.host, origin.port); err == nil && refused != nil {
			return fmt.Errorf("it is for %s, but network.allow lists other ports of that host; give the same port in both", t)
		}
		if scheme, _ := g.secretsFor(t); scheme != origin.scheme {
			return fmt.Errorf("%s is named both with http:// and without; keep one", t)
		}
	}
	return nil
}

// secretsFor returns the secrets that may go to a target, and the scheme that it speaks.
func (g *Gate) secretsFor(t target) (scheme string, secrets []Secret) {
	for _, secret := range g.config.Secrets {
		if i := slices.IndexFunc(secret.Hosts, func(o Origin) bool { return o.is(t) }); i >= 0 {
			scheme, secrets = secret.Hosts[i].scheme, append(secrets, secret)
		}
	}
	return scheme, secrets
}

// inject puts the secrets in the place of their placeholders. It returns the names of those that it used, and a
// masker for the reply. That masks the unused ones too, which the server may have kept from an earlier request.
func inject(header http.Header, secrets []Secret) (used []string, masker *mask.Masker, err error) {
	var hidden []string
	for _, secret := range secrets {
		hidden = append(hidden, secret.Value)
	}
	swap := func(text string) string {
		for _, secret := range secrets {
			placeholder := Placeholder(secret.Name)
			if used = append(used, slices.Repeat([]string{secret.Name}, strings.Count(text, placeholder))...); len(used) <= maxPlaceholders {
				text = strings.ReplaceAll(text, placeholder, secret.Value)
			}
		}
		return text
	}
	for _, values := range header {
		for i, value := range values {
			values[i] = swap(value)
			scheme, encoded, _ := strings.Cut(value, " ")
			login, err := base64.StdEncoding.DecodeString(strings.TrimSpace(encoded))
			if err != nil || !strings.EqualFold(scheme, "Basic") {
				continue
			}
			if swapped := swap(string(login)); swapped != string(login) {
				if len(login) > maxLoginBytes {
					return nil, nil, fmt.Errorf("a Basic login that holds a placeholder can have at most %d bytes", maxLoginBytes)
				}
				values[i], hidden = scheme+" "+base64.StdEncoding.EncodeToString([]byte(swapped)), append(hidden, swapped)
			}
		}
	}
	if len(used) > maxPlaceholders {
		return nil, nil, fmt.Errorf("a request's headers can hold at most %d placeholders", maxPlaceholders)
	}
	slices.Sort(used)
	return slices.Compact(used), mask.New(hidden), nil
}
