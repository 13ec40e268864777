package config

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"go.yaml.in/yaml/v4"
)

const examplePath = "../../config.example.yaml"

func mustParse(t *testing.T, text string) *Config {
	t.Helper()
	config, err := Parse("/etc/c.yaml", []byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return config
}

// wantProblems checks that each config is refused with a message that holds its text.
func wantProblems(t *testing.T, problems map[string]string) {
	t.Helper()
	for text, want := range problems {
		if _, err := Parse("c.yaml", []byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func TestExampleShowsEveryKey(t *testing.T) {
	if _, err := Load(examplePath); err != nil {
		t.Fatal(err)
	}
	data, _ := os.ReadFile(examplePath)
	var document yaml.Node
	if err := yaml.Unmarshal(data, &document); err != nil {
		t.Fatal(err)
	}
	// A section that stands in several places needs each of its keys shown in one of them.
	shown := map[reflect.Type]map[string]bool{}
	var walk func(section reflect.Type, node *yaml.Node)
	walk = func(section reflect.Type, node *yaml.Node) {
		switch section.Kind() {
		case reflect.Pointer:
			walk(section.Elem(), node)
		case reflect.Map, reflect.Slice:
			walk(section.Elem(), &yaml.Node{})
			for _, child := range node.Content {
				walk(section.Elem(), child)
			}
		case reflect.Struct:
			if shown[section] == nil {
				shown[section] = map[string]bool{}
			}
			for i := 0; node.Kind == yaml.MappingNode && i < len(node.Content); i += 2 {
				shown[section][node.Content[i].Value] = true
				walk(keysOf(section)[node.Content[i].Value].Type, node.Content[i+1])
			}
		default:
		}
	}
	walk(reflect.TypeFor[Config](), document.Content[0])
	for section, keys := range shown {
		for key, field := range keysOf(section) {
			_, ofSecret := keysOf(reflect.TypeFor[Secret]())[key]
			if !keys[key] && (!ofSecret || section == reflect.TypeFor[Audit]()) {
				t.Errorf("the example lacks %s (%s.%s)", key, section.Name(), field.Name)
			}
		}
	}
}

func TestProblemsHavePositionAndFix(t *testing.T) {
	wantProblems(t, map[string]string{
		"sandbox:\n  memory: 2 gigs":                  `c.yaml:2:11: sandbox.memory: "2 gigs" is not a size (try 2GiB)`,
		"sandbox:\n  memory: 1,5GiB":                  "is not a size",
		"sandbox:\n  memory: 2048":                    "give a unit",
		"sandbox:\n  Memroy: 2GiB":                    "c.yaml:2:3: sandbox.Memroy: unknown key (did you mean memory?)",
		"colour: red":                                 "the keys here are audit,",
		"max_sessions: 0":                             "c.yaml:1:15: max_sessions: must be 1 or more",
		"max_sessions: 1.5":                           `"1.5" is not a whole number`,
		"drain: 30":                                   "try 30s",
		"drain: 1s\ndrain: 2s":                        "c.yaml:2:1: drain: already set on line 1",
		"disabled_tools: bash":                        "expected a list",
		"registries: {a: {username: u, password: p}}": "write {env: NAME} or {file: PATH}",
		"profiles: {../x: {}}":                        "is not valid",
		"profiles: {a: {cpus: 0}}":                    "profiles.a: cpus must be",
		"sandbox: {env: {A-B: c}}":                    "not a variable name",
		"sandbox: {mounts: {/mnt/: /srv}}":            "would hide /mnt/session/tool_outputs",
		"sandbox: &a {<<: *a}":                        "needs one alias",
		"drain: 1s\n---\ndrain: 2s":                   "more after the first",
		"sandbox:\n\timage: host":                     "c.yaml: ",
		"drain: x\nmax_sessions: y":                   "\nc.yaml:2:15",
	})
}

func TestAnArchiveIsNeverTakenForAReference(t *testing.T) {
	for _, name := range []string{"a.tar", "a.tar.gz", "a.tgz", "images/a.tar.zst", "A.TAR", "./a"} {
		if image := mustParse(t, "sandbox: {image: "+name+"}").Sandbox.Image; !strings.HasPrefix(string(image), "/etc/") {
			t.Errorf("%s is read as %s", name, image)
		}
	}
}

func TestProfilesOverrideTheSandbox(t *testing.T) {
	config := mustParse(t, `
profiles:
  big: &big {memory: 8GiB, env: {B: "2"}}
  bigger: {<<: *big, memory: 9GiB, image: ./x.tar}
  plain:
sandbox: {cpus: 1, env: {A: 1}}
lifecycle: {delete_after: 30d}`)
	big, bigger := config.Profiles["big"], config.Profiles["bigger"]
	if big.Memory != 8<<30 || big.CPUs != 1 || big.PIDs != 1024 || !reflect.DeepEqual(big.Env, map[Variable]string{"A": "1", "B": "2"}) {
		t.Errorf("big is %+v", big)
	}
	if bigger.Memory != 9<<30 || bigger.Env["B"] != "2" || bigger.Image != "/etc/x.tar" {
		t.Errorf("bigger is %+v", bigger)
	}
	if len(config.Sandbox.Env) != 1 || config.Sandbox.Memory != 2<<30 || !reflect.DeepEqual(config.Profiles["plain"], config.Sandbox) {
		t.Errorf("the sandbox is %+v", config.Sandbox)
	}
	if time.Duration(config.Lifecycle.DeleteAfter) != 720*time.Hour || config.Lifecycle.FreezeAfter == 0 {
		t.Errorf("the lifecycle is %+v", config.Lifecycle)
	}
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	for _, text := range []string{"\ufeffmax_sessions: 3\r\n\r\n", "---\n# note\nmax_sessions: 3\n---\n", "sandbox:\nmax_sessions: 3"} {
		if got := mustParse(t, text).MaxSessions; got != 3 {
			t.Errorf("%q: got %d", text, got)
		}
	}
	if got := mustParse(t, "# nothing yet\n").MaxSessions; got != 64 {
		t.Errorf("an empty file gives %d", got)
	}
}

func TestOnlyAMissingFileMeansTheDefaults(t *testing.T) {
	dir := t.TempDir()
	if _, err := loadIfPresent(filepath.Join(dir, "missing")); err != nil {
		t.Error(err)
	}
	for name, target := range map[string]string{"dangling": "gone", "loop": "loop"} {
		if err := os.Symlink(target, filepath.Join(dir, name)); err != nil {
			t.Fatal(err)
		}
	}
	for _, name := range []string{"dangling", "loop/config.yaml"} {
		if _, err := loadIfPresent(filepath.Join(dir, name)); err == nil || !strings.Contains(err.Error(), name) {
			t.Errorf("%s: got %v, want an error that names the file", name, err)
		}
	}
}

func TestSecrets(t *testing.T) {
	file := filepath.Join(t.TempDir(), "secret")
	if err := os.WriteFile(file, []byte("\ufefffrom-file\r\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	config := mustParse(t, "registries:\n  a: {username: u, password: {file: "+file+"}}\n  b: {username: u, password: {env: UNSET_HERE}}")
	if got := config.SecretValues(); !reflect.DeepEqual(got, []string{"from-file"}) {
		t.Errorf("got %q", got)
	}
	want := "/etc/c.yaml:3:30: registries.b.password: the variable UNSET_HERE is empty or not set"
	if _, err := config.Registries["b"].Password.Read(); err == nil || err.Error() != want {
		t.Errorf("got %v", err)
	}
}
