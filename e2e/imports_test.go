package e2e

import (
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/envworker/envworker/e2e/rig"
)

func TestImportsPointOneWay(t *testing.T) {
	t.Parallel()
	list := exec.Command("go", "list", "-f", `{{.ImportPath}};{{join .Imports " "}};{{join .Deps " "}}`, "./...")
	list.Dir = rig.Root()
	output, err := list.Output()
	rig.Check(t, err)
	rules := []struct {
		imported, only string
		throughOthers  bool
	}{
		{imported: `github.com/containerd/`, only: `sandbox|cmd/envworker-shim`},
		{imported: `internal/config$`, only: `cmd/envworker`},
		{imported: `internal/(managed|linked)$`, only: `cmd/envworker`},
		{imported: `internal/worker$`, only: `cmd/envworker|internal/(managed|linked|admin|doctor)`},
		{imported: `sandbox$`, only: `cmd/envworker|internal/(worker|admin)|e2e/.*|bench`},
		{imported: `tools/(bash|fs)$`, only: `internal/guest`},
		// These would cost memory in every sandbox.
		{imported: `github.com/(containerd|anthropics)/|net/http$|crypto/tls$`, only: ``, throughOthers: true},
	}
	packages := 0
	for line := range strings.Lines(strings.ReplaceAll(string(output), "github.com/envworker/envworker/", "")) {
		fields := strings.Split(line, ";")
		packages++
		for _, rule := range rules {
			imports, pattern := fields[1], regexp.MustCompile(`^(?:`+rule.imported+`)`)
			if rule.throughOthers {
				if imports = fields[2]; fields[0] != "cmd/envworker-guest" {
					continue
				}
			}
			for imported := range strings.FieldsSeq(imports) {
				if pattern.MatchString(imported) && !regexp.MustCompile(`^(?:`+rule.only+`)$`).MatchString(fields[0]) {
					t.Errorf("%s imports %s", fields[0], imported)
				}
			}
		}
	}
	if packages < 20 {
		t.Errorf("go list gave only:\n%s", output)
	}
}
