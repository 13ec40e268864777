package config

import (
	"errors"
	"fmt"
	"path"
	"reflect"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v4"

	"github.com/envworker/envworker/tools"
)

// Sandbox is the sandbox section, or a profile laid over it.
type Sandbox struct {
	Image   Image               `yaml:"image"`
	Runtime string              `yaml:"runtime"`
	Memory  Size                `yaml:"memory"`
	CPUs    float64             `yaml:"cpus"`
	PIDs    int                 `yaml:"pids"`
	Disk    Size                `yaml:"disk"`
	Warm    int                 `yaml:"warm"`
	Env     map[Variable]string `yaml:"env"`
	Mounts  map[Target]Path     `yaml:"mounts"`
	Setup   string              `yaml:"setup"`
	// MCPTools narrows the MCP tools, by server name or tool name pattern. Nil means all of them.
	MCPTools []string `yaml:"mcp_tools"`

	Network Network                    `yaml:"network"`
	Secrets map[Variable]SandboxSecret `yaml:"secrets"`
}

func defaultSandbox() Sandbox {
	return Sandbox{Image: "host", Runtime: "runc", Memory: 2 << 30, CPUs: 2, PIDs: 1024, Disk: 10 << 30, Warm: 8}
}

func (s *Sandbox) check() error {
	switch {
	case s.Memory < 32<<20:
		return errors.New("memory must be 32MiB or more; give a unit, as in 2GiB")
	case s.Disk < 32<<20 || s.Disk > 8<<40:
		return errors.New("disk must be from 32MiB to 8TiB; give a unit, as in 10GiB")
	case !(s.CPUs >= 0.01 && s.CPUs <= 4096):
		return errors.New("cpus must be from 0.01 to 4096")
	case s.PIDs < 32 || s.PIDs > 1<<20:
		return errors.New("pids must be from 32 to 1048576")
	case s.Warm < 0:
		return errors.New("warm must be 0 or more")
	case s.Image == "" || s.Runtime == "":
		return errors.New("image and runtime cannot be empty; leave the key out for the default")
	}
	return nil
}

// sandbox reads the sandbox section and then, unless it is nil, a profile over it.
func (d *decoder) sandbox(base *yaml.Node, key string, profile *yaml.Node) Sandbox {
	sandbox := defaultSandbox()
	if !base.IsZero() {
		d.decode(base, "sandbox", reflect.ValueOf(&sandbox).Elem())
	}
	if profile != nil && !profile.IsZero() {
		d.decode(profile, key, reflect.ValueOf(&sandbox).Elem())
	}
	return sandbox
}

// Image is "host", the absolute path of an archive, or a reference.
type Image string

var archiveName = regexp.MustCompile(`(?i)\.(tar(\.(gz|zst))?|tgz)$`)

func (i *Image) readNode(d *decoder, node *yaml.Node, key string) {
	if !d.is(yaml.ScalarNode, node, key) {
		return
	}
	*i = Image(node.Value)
	if name := node.Value; strings.HasPrefix(name, ".") || archiveName.MatchString(name) {
		*i = Image(d.resolve(name))
	}
}

// Name is a name that the operator gives to something, such as a profile.
type Name string

func (n *Name) check() error { return tools.CheckID("the name", string(*n)) }

// Variable is the name of an environment variable.
type Variable string

var variableName = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]*$`)

func (v *Variable) check() error {
	if !variableName.MatchString(string(*v)) {
		return fmt.Errorf("%q is not a variable name: use letters, digits and _", *v)
	}
	return nil
}

// Target is a path inside a sandbox.
type Target string

func (t *Target) check() error {
	if !path.IsAbs(string(*t)) || path.Clean(string(*t)) == "/" {
		return fmt.Errorf("%q must be an absolute path in the sandbox, other than /", *t)
	}
	if spills, mount := tools.SpillDir+"/", path.Clean(string(*t))+"/"; strings.HasPrefix(spills, mount) {
		return fmt.Errorf("%q would hide %s, where long output is saved: mount it elsewhere, such as /mnt/data", *t, tools.SpillDir)
	}
	return nil
}

// Containerd names an existing daemon to use in place of the embedded one.
type Containerd struct {
	Address Path `yaml:"address"`
}

// Registry says how to reach one image registry, which the config names by host and port.
type Registry struct {
	Mirrors   []string `yaml:"mirrors"`
	Username  string   `yaml:"username"`
	Password  Secret   `yaml:"password"`
	PlainHTTP bool     `yaml:"plain_http"`
	TLS       TLS      `yaml:"tls"`
}

func (r *Registry) check() error {
	for _, mirror := range r.Mirrors {
		if strings.Contains(mirror, "://") {
			return fmt.Errorf("write the mirror %q as host:port, without a scheme; its own entry under registries can set plain_http", mirror)
		}
	}
	if (r.Username != "") != r.Password.IsSet() {
		return errors.New("username and password go together")
	}
	return nil
}
