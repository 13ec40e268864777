// Package config reads the YAML config file, strictly, into typed values. Only the commands import it.
package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"reflect"
	"strings"
	"time"

	"go.yaml.in/yaml/v4"
)

// DefaultPath is read, if it exists, when no file is named.
const DefaultPath = "/etc/envworker/config.yaml"

const maxFileBytes = 1 << 20

// Config is the whole file. config.example.yaml describes each key.
type Config struct {
	StateDir      Path     `yaml:"state_dir"`
	MaxSessions   Count    `yaml:"max_sessions"`
	MaxMemory     Size     `yaml:"max_memory"`
	DiskReserve   Size     `yaml:"disk_reserve"`
	Drain         Duration `yaml:"drain"`
	DisabledTools []string `yaml:"disabled_tools"`

	Lifecycle  Lifecycle           `yaml:"lifecycle"`
	Containerd Containerd          `yaml:"containerd"`
	Registries map[string]Registry `yaml:"registries"`
	Sandbox    Sandbox             `yaml:"sandbox"`
	Profiles   map[string]Sandbox  `yaml:"profiles"`
	Audit      Audit               `yaml:"audit"`
	Metrics    Metrics             `yaml:"metrics"`

	Managed Managed `yaml:"managed"`
	Link    Link    `yaml:"link"`
	Hub     Hub     `yaml:"hub"`

	MCPServers MCPServers `yaml:"mcp_servers"`

	WebSearch WebSearch `yaml:"web_search"`

	WorkspaceStore WorkspaceStore `yaml:"workspace_store"`

	secrets []Secret
}

// Lifecycle says how long an idle session stays in each state.
type Lifecycle struct {
	FreezeAfter      Duration `yaml:"freeze_after"`
	MaxBackground    Duration `yaml:"max_background"`
	StopAfter        Duration `yaml:"stop_after"`
	DeleteAfter      Duration `yaml:"delete_after"`
	DeleteEndedAfter Duration `yaml:"delete_ended_after"`
}

// Audit says where the audit log goes.
type Audit struct {
	Stdout   bool  `yaml:"stdout"`
	File     Path  `yaml:"file"`
	MaxSize  Size  `yaml:"max_size"`
	MaxFiles Count `yaml:"max_files"`
}

// Count is a whole number above zero.
type Count int

func (c *Count) check() error {
	if *c < 1 {
		return errors.New("must be 1 or more")
	}
	return nil
}

func defaults() *Config {
	const day = Duration(24 * time.Hour)
	return &Config{
		StateDir:    "/var/lib/envworker",
		MaxSessions: 64,
		DiskReserve: 2 << 30,
		Drain:       Duration(30 * time.Second),
		Lifecycle: Lifecycle{
			FreezeAfter: Duration(time.Minute), MaxBackground: Duration(4 * time.Hour), StopAfter: day,
			DeleteAfter: 7 * day, DeleteEndedAfter: day,
		},
		Managed: Managed{MemorySync: Duration(15 * time.Second), RecheckAfter: Duration(time.Minute)},
		Sandbox: defaultSandbox(),
		Audit:   Audit{MaxSize: 100 << 20, MaxFiles: 10},
	}
}

// loadIfPresent takes a file that is out of reach for an error, since the defaults would drop what it switches off.
func loadIfPresent(path string) (*Config, error) {
	if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) {
		return defaults(), nil
	}
	return Load(path)
}

// Load reads the file at path, or else DefaultPath if there is one. Its error lists every problem, one a line.
func Load(path string) (*Config, error) {
	if path == "" {
		return loadIfPresent(DefaultPath)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("read the config: %w", err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxFileBytes+1))
	if err != nil {
		return nil, fmt.Errorf("read the config: %w", err)
	}
	if len(data) > maxFileBytes {
		return nil, fmt.Errorf("%s: a config file is at most 1 MiB", path)
	}
	return Parse(path, data)
}

// Parse reads a config. The file's name is for messages and relative paths.
func Parse(file string, data []byte) (*Config, error) {
	config := defaults()
	var document, extra yaml.Node
	stream := yaml.NewDecoder(bytes.NewReader(data))
	if err := stream.Decode(&document); errors.Is(err, io.EOF) {
		return config, nil
	} else if err != nil {
		return nil, fmt.Errorf("%s: %w", file, err)
	}
	if err := stream.Decode(&extra); !errors.Is(err, io.EOF) && (err != nil || extra.Content[0].ShortTag() != "!!null") {
		return nil, fmt.Errorf("%s: there is more after the first YAML document; remove the --- line", file)
	}

	d := &decoder{file: file}
	root := document.Content[0]
	// A profile starts from the sandbox section, wherever in the file that stands, so both are read afterwards.
	whole := struct {
		*Config
		Sandbox  yaml.Node          `yaml:"sandbox"`
		Profiles map[Name]yaml.Node `yaml:"profiles"`

		DisabledTools yaml.Node `yaml:"disabled_tools"`
	}{Config: config}
	d.decode(root, "", reflect.ValueOf(&whole).Elem())
	config.DisabledTools = d.disabledTools(&whole.DisabledTools, config)
	config.Sandbox = d.sandbox(&whole.Sandbox, "", nil)
	config.Profiles = map[string]Sandbox{}
	for name, node := range whole.Profiles {
		config.Profiles[string(name)] = d.sandbox(&whole.Sandbox, "profiles."+string(name), &node)
	}
	if len(d.problems) > 0 {
		return nil, errors.New(strings.Join(d.problems, "\n"))
	}
	config.secrets = d.secrets
	return config, nil
}

// SecretValues returns every secret that the config names and that can be read, for masking.
func (c *Config) SecretValues() []string {
	var values []string
	for _, secret := range c.secrets {
		if value, err := secret.Read(); err == nil {
			values = append(values, value)
		}
	}
	return values
}
