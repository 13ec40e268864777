package config

import (
	"encoding/pem"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/envworker/envworker/internal/egress"
)

func TestBadNetworkSettingsNameTheFix(t *testing.T) {
	t.Setenv("GOOD", "a-token")
	t.Setenv("SHORT", "abc")
	t.Setenv("LINES", "one\ntwo")
	for section, want := range map[string]string{
		`network: {allow: ["*.a.com"]}`:                       `sandbox.network.allow[0]: "*.a.com": write a.com`,
		`network: {hosts: {a.com: "10.0.0.1:80"}}`:            "ports go in allow",
		`network: {hosts: {"*.a.com": 10.0.0.1}}`:             "a pin is for one name",
		`network: {proxy: {url: "proxy:3128"}}`:               "is not like http://",
		`network: {proxy: {url: "http://me:hunter2@proxy"}}`:  "use username and password",
		`network: {proxy: {password: {env: GOOD}}}`:           "needs a username",
		`network: {ca_file: /dev/null}`:                       "holds no PEM certificate",
		`secrets: {T: {value: {env: GOOD}}}`:                  "the hosts that may get it",
		`secrets: {T: {value: hunter2, hosts: [a.com]}}`:      "{env: NAME} or {file: PATH}",
		`secrets: {T: {value: {env: GOOD}, hosts: [a.com/]}}`: "",
		`secrets: {T: {value: {env: GOOD}, hosts: ["*.a"]}}`:  "is not one host",
		`secrets: {T: {value: {env: UNSET}, hosts: [a.com]}}`: "UNSET is empty or not set",
		`secrets: {T: {value: {env: SHORT}, hosts: [a.com]}}`: "at least 4 characters",
		`secrets: {T: {value: {env: LINES}, hosts: [a.com]}}`: "line break",

		`env: {T: x}, secrets: {T: {value: {env: GOOD}, hosts: [a.com]}}`:                    "both env and secrets",
		`network: {allow: [a.com:8443]}, secrets: {T: {value: {env: GOOD}, hosts: [a.com]}}`: "give the same port in both",
		`secrets: {T: {value: {env: GOOD}, hosts: [a.com:81, "http://a.com:81"]}}`:           "both with http:// and without",
	} {
		config, err := Parse("config.yaml", []byte("sandbox: {"+section+"}"))
		if err == nil {
			_, err = config.Sandbox.Gate()
		}
		if (err == nil) != (want == "") || err != nil && (!strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2")) {
			t.Errorf("%s: got %v, want %q", section, err, want)
		}
	}
}

func TestAProfileCanTakeTheNetworkAndSecretsAway(t *testing.T) {
	t.Setenv("GOOD", "a-token")
	config, err := Parse("config.yaml", []byte(`
sandbox:
  network: {allow: [a.com, preset:internet, preset:internet:22]}
  secrets: {T: {value: {env: GOOD}, hosts: [a.com]}}
profiles:
  closed: {network: {allow: []}, secrets: {T: null}}
  same: {}
`))
	if err != nil {
		t.Fatal(err)
	}
	for name, open := range map[string]bool{"closed": false, "same": true} {
		gate, err := config.Profiles[name].Gate()
		if err != nil {
			t.Fatal(err)
		}
		if env := gate.Env(); gate.AllowsAny() != open || slices.Contains(env, "T="+egress.Placeholder("T")) != open {
			t.Errorf("%s has the variables %v", name, env)
		}
	}
}

func TestCAFileAsAnEditorSavesIt(t *testing.T) {
	server := httptest.NewTLSServer(nil)
	defer server.Close()
	one := "\ufeff" + string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}))
	key := string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: []byte("key")}))
	path := filepath.Join(t.TempDir(), "ca.pem")
	if err := os.WriteFile(path, []byte(strings.ReplaceAll(one+"\n"+key+one, "\n", "\r\n")), 0o600); err != nil {
		t.Fatal(err)
	}
	if got, err := readCertificates(Path(path)); len(got) != 2 {
		t.Errorf("read %d certificates: %v", len(got), err)
	}
}
