package archive

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"flag"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"pgregory.net/rapid"
)

// Every run tries the same cases, unless it is given -rapid.seed.
var _ = flag.Set("rapid.seed", "1")

type failer interface {
	Helper()
	Fatalf(format string, args ...any)
}

func must(t failer, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

func sh(t failer, dir, script string) string {
	t.Helper()
	cmd := exec.Command("bash", "-ec", script)
	cmd.Dir = dir
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v: %s", script, err, out)
	}
	return string(out)
}

const describe = `find . -mindepth 1 -printf '%p %y %m %U:%G %n %T@ %l\n' | sort; find . -type f -exec cksum {} + | sort`

func copyTree(t failer, from, to string, names ...string) {
	t.Helper()
	var stream bytes.Buffer
	must(t, Pack(context.Background(), &stream, from, names...))
	must(t, Unpack(context.Background(), &stream, to))
}

func TestRoundTrip(t *testing.T) {
	from, to := t.TempDir(), t.TempDir()+"/new/dir"
	sh(t, from, `mkdir -p a/empty ro/sub; seq 90000 > a/big; ln a/big hard; : > nil; echo x > ro/sub/f
		echo odd | tee -- $'new\nline' $'\xff\xfe' '-n' 'é \' a/$(printf 'n%.0s' {1..255})
		ln -s /etc/passwd abs; ln -s ../gone a/dangling; truncate -s 4M holes; chown -h 7:8 nil abs a
		chmod 750 a/big; chmod 3775 a/empty; chmod 555 ro/sub ro; touch -h -d '1969-02-03 04:05:06.123456789' nil abs ro`)
	want := sh(t, from, describe)
	for range 2 { // the second time, everything is in the way
		copyTree(t, from, to, ".")
		if got := sh(t, to, describe); got != want {
			t.Fatalf("got\n%s\nwant\n%s", got, want)
		}
	}
	sh(t, to, `test $(du -k holes | cut -f1) -lt 500`)
}

func TestNamesAndOtherTars(t *testing.T) {
	from, to := t.TempDir(), t.TempDir()
	sh(t, from, `mkdir -p a/b c; echo 1 > a/b/f; echo 2 > a/g; chmod 4755 a/g; mkfifo c/pipe`)
	copyTree(t, from, to, "a/b/", "c")
	must(t, Unpack(t.Context(), strings.NewReader(sh(t, from, "tar c ./a/g c")), to))
	if got := sh(t, to, "find . | sort | xargs; stat -c %a a/g"); got != ". ./a ./a/b ./a/b/f ./a/g ./c\n755\n" {
		t.Error(got)
	}
	if err := Pack(t.Context(), &bytes.Buffer{}, from, "missing"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing name: %v", err)
	}
	if err := Pack(t.Context(), &bytes.Buffer{}, from+"/a", "../c"); err == nil {
		t.Error("a name outside the root was packed")
	}
}

func TestOwnerWithoutPermissions(t *testing.T) {
	if os.Geteuid() == 0 {
		cmd := exec.Command("/proc/self/exe", "-test.run=^"+t.Name()+"$")
		cmd.Dir, cmd.Env = "/", []string{"PATH=/usr/bin:/bin"}
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, out)
		}
		return
	}
	from, to := t.TempDir(), t.TempDir()
	sh(t, from, "mkdir -p d/e; echo x > d/e/f; chmod 0 d/e/f d/e d")
	copyTree(t, from, to, ".")
	copyTree(t, from, to, ".")
	for _, dir := range []string{from, to} {
		if got := sh(t, dir, "for p in d d/e d/e/f; do stat -c %a $p; chmod 700 $p; done; cat d/e/f"); got != "0\n0\n0\nx\n" {
			t.Error(got)
		}
	}
}

// meddler runs a script when the archive's first bytes arrive.
type meddler struct {
	bytes.Buffer
	meddle func()
}

func (m *meddler) Write(p []byte) (int, error) {
	if m.Len() == 0 {
		m.meddle()
	}
	return m.Buffer.Write(p)
}

func TestChangesDuringPack(t *testing.T) {
	for script, wantErr := range map[string]error{"seq 9 >> a; rm -r b c; echo new > d": nil, ": > a": errShrank} {
		from, to := t.TempDir(), t.TempDir()
		sh(t, from, "seq 200000 > a; mkdir b; touch b/f c d")
		stream := meddler{meddle: func() { sh(t, from, script) }}
		if err := Pack(t.Context(), &stream, from, "."); !errors.Is(err, wantErr) {
			t.Fatalf("%s: %v", script, err)
		}
		if wantErr == nil {
			must(t, Unpack(t.Context(), &stream, to))
			if got := sh(t, to, "ls; tail -qn 1 a d"); got != "a\nd\n200000\nnew\n" {
				t.Error(got)
			}
		}
	}
}

func TestCutShort(t *testing.T) {
	from := t.TempDir()
	sh(t, from, "seq 500 > a; seq 500 > b")
	var stream bytes.Buffer
	must(t, Pack(t.Context(), &stream, from, "."))
	for size := 0; size < stream.Len(); size += 256 {
		if err := Unpack(t.Context(), bytes.NewReader(stream.Bytes()[:size]), t.TempDir()); !errors.Is(err, errCutShort) {
			t.Errorf("at %d bytes: %v", size, err)
		}
	}
}

func TestNothingOutsideChanges(t *testing.T) {
	outer := t.TempDir()
	dir := filepath.Join(outer, "in")
	sh(t, outer, "mkdir in out; echo safe > out/f")
	const outside = `stat -c '%a %u' in; cd out; stat -c '%a %u %Y' .; ` + describe
	name := rapid.SampledFrom([]string{".", "a", "a", "b", "a/f", "b/f", "a/b", "..", "../out", "../out/f", outer + "/out", outer + "/out/f", "old"})
	kind := rapid.SampledFrom([]byte{tar.TypeReg, tar.TypeDir, tar.TypeSymlink, tar.TypeSymlink, tar.TypeLink, tar.TypeChar})
	want := sh(t, outer, outside)
	rapid.Check(t, func(t *rapid.T) {
		for range rapid.IntRange(1, 8).Draw(t, "archives") {
			var stream bytes.Buffer
			w := tar.NewWriter(&stream)
			for range rapid.IntRange(1, 3).Draw(t, "entries") {
				must(t, w.WriteHeader(&tar.Header{Typeflag: kind.Draw(t, "kind"), Name: name.Draw(t, "name"), Linkname: name.Draw(t, "to"), Mode: 0o6711, Uid: 9}))
			}
			must(t, w.Close())
			_ = Unpack(context.Background(), &stream, dir) // it may refuse; what counts is what it did
		}
		if got := sh(t, outer, `find in -type c -o -type f -perm /6000; find in -mindepth 1 -delete; ln -s ../out/f in/old; `+outside); got != want {
			t.Fatalf("got\n%s\nwant\n%s", got, want)
		}
	})
}

func TestFailedUnpackLeavesTheOldFile(t *testing.T) {
	from, to := t.TempDir(), t.TempDir()
	var packed bytes.Buffer
	err := errors.Join(os.WriteFile(filepath.Join(from, "f"), bytes.Repeat([]byte("new"), 1000), 0o644),
		os.WriteFile(filepath.Join(to, "f"), []byte("old"), 0o644), Pack(t.Context(), &packed, from, "f"))
	if err != nil {
		t.Fatal(err)
	}
	err = Unpack(t.Context(), bytes.NewReader(packed.Bytes()[:2500]), to)
	content, _ := os.ReadFile(filepath.Join(to, "f"))
	if left, _ := os.ReadDir(to); err == nil || string(content) != "old" || len(left) != 1 {
		t.Errorf("left %v, and f has %.20q: %v", left, content, err)
	}
}
