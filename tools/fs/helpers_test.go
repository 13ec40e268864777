package fs

import (
	"context"
	"encoding/json"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/envworker/envworker/tools"
)

// Every run tries the same cases, unless it is given -rapid.seed.
var _ = flag.Set("rapid.seed", "1")

type input map[string]any

// failer is what testing.TB and rapid.T share.
type failer interface {
	Helper()
	Fatalf(format string, args ...any)
}

func newTools(t testing.TB) Tools {
	return Tools{Dir: t.TempDir(), SpillDir: t.TempDir()}
}

func (t Tools) do(name string, in input) tools.Result {
	raw, _ := json.Marshal(in)
	return t.Call(context.Background(), tools.Call{ID: "call", Name: name, Input: raw})
}

// ok returns the text of a call that must succeed, with paths made relative.
func (t Tools) ok(f failer, name string, in input) string {
	f.Helper()
	result := t.do(name, in)
	if result.IsError {
		f.Fatalf("%s %.200v: %s", name, in, result.Text())
	}
	return strings.ReplaceAll(result.Text(), t.Dir+"/", "")
}

func (t Tools) fails(f failer, name string, in input, want string) {
	f.Helper()
	if result := t.do(name, in); !result.IsError || !strings.Contains(result.Text(), want) {
		f.Fatalf("%s %.200v: got %.300q (error: %v), want an error with %q", name, in, result.Text(), result.IsError, want)
	}
}

func (t Tools) put(f failer, name, content string) {
	f.Helper()
	path := filepath.Join(t.Dir, name)
	must(f, os.MkdirAll(filepath.Dir(path), 0o777))
	must(f, os.WriteFile(path, []byte(content), 0o666))
}

func (t Tools) get(f failer, name string) string {
	f.Helper()
	data, err := os.ReadFile(filepath.Join(t.Dir, name))
	must(f, err)
	return string(data)
}

func (t Tools) sh(f failer, script string, args ...string) string {
	f.Helper()
	cmd := exec.Command("bash", append([]string{"-ec", script, "bash"}, args...)...)
	cmd.Dir, cmd.Env = t.Dir, []string{"PATH=" + os.Getenv("PATH"), "LANG=C.UTF-8", "HOME=" + t.SpillDir, "GIT_CONFIG_NOSYSTEM=1"}
	out, err := cmd.CombinedOutput()
	if err != nil {
		f.Fatalf("%s %q: %v: %s", script, args, err, out)
	}
	return strings.TrimSuffix(string(out), "\n")
}

func must(f failer, err error) {
	f.Helper()
	if err != nil {
		f.Fatalf("%v", err)
	}
}

func equal(f failer, got, want string) {
	f.Helper()
	if got != want {
		f.Fatalf("got  %.2000q\nwant %.2000q", got, want)
	}
}

func contains(f failer, got string, wants ...string) {
	f.Helper()
	for _, want := range wants {
		if !strings.Contains(got, want) {
			f.Fatalf("%.2000q lacks %q", got, want)
		}
	}
}
