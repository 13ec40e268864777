package archive

import (
	"bytes"
	"io"
	"io/fs"
	"path"
	"path/filepath"
	"strings"
	"testing"
)

func TestRestoreReplacesAllButWhatIsLeft(t *testing.T) {
	from := Trees{Root: t.TempDir(), Names: []string{"home/me", "work"}}
	from.Leave = func(name string, _ fs.FileInfo) bool { return path.Base(name) == "local" }
	to := from
	to.Root = t.TempDir()
	sh(t, from.Root, "mkdir -p home/me work/local; touch home/me/was-dir work/local/theirs other")
	sh(t, to.Root, "mkdir -p home/me/was-dir/sub work/local; touch home/me/deleted work/local/ours home/kept")
	var stream bytes.Buffer
	must(t, from.Pack(t.Context(), &stream))
	must(t, to.Restore(t.Context(), &stream))
	if got := sh(t, to.Root, "find * -type f | sort | xargs"); got != "home/kept home/me/was-dir work/local/ours\n" {
		t.Error(got)
	}
}

func BenchmarkGoSource(b *testing.B) {
	from := filepath.Join(strings.TrimSpace(sh(b, ".", "go env GOROOT")), "src")
	var stream bytes.Buffer
	must(b, Pack(b.Context(), &stream, from, "."))
	b.Run("pack", func(b *testing.B) {
		for b.Loop() {
			must(b, Pack(b.Context(), io.Discard, from, "."))
		}
	})
	b.Run("unpack", func(b *testing.B) {
		for b.Loop() {
			must(b, Unpack(b.Context(), bytes.NewReader(stream.Bytes()), b.TempDir()))
		}
	})
}
