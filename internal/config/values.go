package config

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"go.yaml.in/yaml/v4"
)

// Size is a number of bytes, written as 512MiB or 2GB.
type Size int64

// UnmarshalText parses a size.
func (s *Size) UnmarshalText(text []byte) error {
	n, err := humanize.ParseBytes(string(text))
	// The library drops commas, which would read 1,5GiB as 15GiB.
	if err != nil || n > math.MaxInt64 || strings.Contains(string(text), ",") {
		return fmt.Errorf("%q is not a size (try 2GiB)", text)
	}
	*s = Size(n)
	return nil
}

// Duration is a time above zero, written as 90s, 12h or 7d.
type Duration time.Duration

// UnmarshalText parses a duration.
func (d *Duration) UnmarshalText(text []byte) error {
	parsed, err := time.ParseDuration(string(text))
	if days, ok := strings.CutSuffix(string(text), "d"); ok {
		var n uint64
		n, err = strconv.ParseUint(days, 10, 16)
		parsed = time.Duration(n) * 24 * time.Hour
	}
	if err != nil || parsed <= 0 {
		return fmt.Errorf("%q is not a time above zero (try 30s, 10m, 12h or 7d)", text)
	}
	*d = Duration(parsed)
	return nil
}

// Path is an absolute path on the host. A relative one in the file starts at the file's directory.
type Path string

func (p *Path) readNode(d *decoder, node *yaml.Node, key string) {
	if d.is(yaml.ScalarNode, node, key) && node.Value != "" {
		*p = d.resolve(node.Value)
	}
}

func (d *decoder) resolve(path string) Path {
	if filepath.IsAbs(path) {
		return Path(filepath.Clean(path))
	}
	dir, _ := filepath.Abs(filepath.Dir(d.file)) // the file was opened, so there is a working directory
	return Path(filepath.Join(dir, path))
}

// Secret says where a secret is: {env: NAME} or {file: PATH}. The config never holds one itself.
type Secret struct {
	Env  string `yaml:"env"`
	File Path   `yaml:"file"`

	position string
}

func (s *Secret) readNode(d *decoder, node *yaml.Node, key string) {
	*s = Secret{position: d.position(node, key)}
	if node.Kind == yaml.MappingNode {
		d.decodeStruct(node, key, reflect.ValueOf(s).Elem())
	}
	if (s.Env == "") == (s.File == "") {
		d.failf(node, key, "a secret comes from a variable or a file: write {env: NAME} or {file: PATH}")
	}
	d.secrets = append(d.secrets, *s)
}

// IsSet reports whether the config names this secret.
func (s Secret) IsSet() bool { return s.Env != "" || s.File != "" }

// Read returns the secret as it is now, without white space or a byte order mark around it. One that the config
// does not name is empty.
func (s Secret) Read() (string, error) {
	value, source := os.Getenv(s.Env), "the variable "+s.Env
	if s.File != "" {
		data, err := os.ReadFile(string(s.File))
		if err != nil {
			return "", fmt.Errorf("%s: %w", s.position, err)
		}
		value, source = string(data), string(s.File)
	}
	value = strings.TrimSpace(strings.TrimPrefix(value, "\ufeff"))
	if value == "" && s.IsSet() {
		return "", fmt.Errorf("%s: %s is empty or not set", s.position, source)
	}
	return value, nil
}

// Value is plain text, or a Secret.
type Value struct {
	Secret
	text string
}

func (v *Value) readNode(d *decoder, node *yaml.Node, key string) {
	if node.Kind == yaml.ScalarNode {
		*v = Value{text: node.Value}
	} else {
		v.Secret.readNode(d, node, key)
	}
}

// Read returns the text, or the secret as it is now.
func (v Value) Read() (string, error) {
	if v.IsSet() {
		return v.Secret.Read()
	}
	return v.text, nil
}

// TLS names the files for one end of a connection.
type TLS struct {
	// CAFile holds authorities to trust beside the system's.
	CAFile   Path `yaml:"ca_file"`
	CertFile Path `yaml:"cert_file"`
	KeyFile  Path `yaml:"key_file"`
}

func (t *TLS) check() error {
	if (t.CertFile == "") != (t.KeyFile == "") {
		return errors.New("cert_file and key_file go together")
	}
	return nil
}

// Load reads the files as they are now.
func (t TLS) Load() (*tls.Config, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if t.CAFile != "" {
		pem, err := os.ReadFile(string(t.CAFile))
		if err != nil {
			return nil, fmt.Errorf("ca_file: %w", err)
		}
		if config.RootCAs, err = x509.SystemCertPool(); err != nil {
			return nil, fmt.Errorf("read the system's certificates: %w", err)
		}
		if !config.RootCAs.AppendCertsFromPEM([]byte(strings.TrimPrefix(string(pem), "\ufeff"))) {
			return nil, fmt.Errorf("ca_file: %s holds no PEM certificate", t.CAFile)
		}
	}
	if t.CertFile != "" {
		pair, err := tls.LoadX509KeyPair(string(t.CertFile), string(t.KeyFile))
		if err != nil {
			return nil, fmt.Errorf("cert_file %s and key_file %s: %w", t.CertFile, t.KeyFile, err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	return config, nil
}
