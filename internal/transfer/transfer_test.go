package transfer

import (
	"archive/tar"
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"
)

func sh(t testing.TB, dir, script string) string {
	t.Helper()
	command := exec.Command("bash", "-ec", "umask 022;"+script)
	command.Dir = dir
	out, err := command.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v: %s", script, err, out)
	}
	return string(out)
}

const (
	sample = `mkdir -p src/d/sub src/d/empty dst/dir; echo f >src/f; echo g >src/d/sub/g; ln src/d/sub/g src/d/hard
		ln -s /nowhere src/d/link; chmod 700 src/d; chmod 751 src/f; ln -s f src/flink; ln -s d src/dlink; mkfifo src/pipe dst/pipe
		echo old >dst/old; ln -s old dst/oldlink; ln -s dir dst/dirlink; echo é >'src/-a b:c'`
	listing = `find dst -mindepth 1 -printf '%p %y %m %n %l\n' | sort; grep -r -D skip . dst | sort`
)

func TestCopyAgreesWithCp(t *testing.T) {
	for _, from := range []string{"f", "flink", "-a b:c", "d", "d/", "d/.", "dlink", "d/sub/../sub"} {
		for _, to := range []string{"new", "dir", "dir/", "dirlink", "old", "oldlink", "."} {
			t.Run(from+" to "+to, func(t *testing.T) {
				t.Parallel()
				ours, theirs := t.TempDir(), t.TempDir()
				sh(t, ours, sample)
				err := Copy(t.Context(), Place{Local{}, ours, "src/" + from}, Place{Local{}, ours + "/dst", to}, new(Progress))
				failed := sh(t, theirs, fmt.Sprintf("%s; cp -RH --preserve=all 'src/%s' dst/%s 2>&1 || :", sample, from, to))
				if from == "d/." && err == nil && to != "new" {
					sh(t, theirs, "chmod 755 dst dst/dir") // cp gives the mode of d to the directory that takes its contents
				}
				if got, want := sh(t, ours, listing), sh(t, theirs, listing); got != want || (err != nil) != (failed != "") {
					t.Errorf("got %v\n%s\nwant %s\n%s", err, got, failed, want)
				}
			})
		}
	}
}

func TestCopyRefuses(t *testing.T) {
	dir := t.TempDir()
	sh(t, dir, sample+"; mkdir dst/dir/f; ln -s ../../src dst/dir/d")
	before := sh(t, dir, "find . | sort")
	for _, c := range [][3]string{
		{"src/missing", "dst/new/", "does not exist"},
		{"src/f", "~/f", "~ is not expanded"},
		{"~", "dst", "~ is not expanded"},
		{"src/pipe", "dst", "neither a file nor a directory"},
		{"src/f", "dst/pipe", "not a regular file"},
		{"src/f", "dst/dir", "not a regular file"},
		{"src/f", "dst/old/", "not a directory"},
		{"src/d", "dst/dir", "not a directory"}, // a link that an earlier copy could have left
	} {
		err := Copy(t.Context(), Place{Local{}, dir, c[0]}, Place{Local{}, dir, c[1]}, new(Progress))
		if err == nil || !strings.Contains(err.Error(), c[2]) || sh(t, dir, "find . | sort") != before {
			t.Errorf("%q: %v", c, err)
		}
	}
}

// liar packs entries of its own choosing.
type liar struct {
	Local
	entries []tar.Header
}

func (l liar) Pack(_ context.Context, w io.Writer, _, _ string) error {
	out := tar.NewWriter(w)
	for _, entry := range l.entries {
		_ = out.WriteHeader(&entry) // Close tells
	}
	return out.Close()
}

func TestSourceCanChangeOnlyTheCopy(t *testing.T) {
	file := func(name string) tar.Header { return tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o644} }
	for _, entries := range [][]tar.Header{
		{file("old")},
		{file("f"), file("old")},
		{file("../old")},
		{{Typeflag: tar.TypeSymlink, Name: "up", Linkname: ".."}, file("up/old")},
		{{Typeflag: tar.TypeLink, Name: "f", Linkname: "../old"}},
		{{Typeflag: tar.TypeLink, Name: "f", Linkname: "old"}},
	} {
		for _, name := range []string{"f", "d"} {
			dir := t.TempDir()
			sh(t, dir, sample)
			before := sh(t, dir, listing)
			_ = Copy(t.Context(), Place{liar{entries: entries}, dir, "src/" + name}, Place{Local{}, dir, "dst"}, new(Progress))
			if after := sh(t, dir, "[ $(stat -c %h dst/old) = 1 ]; rm -rf dst/"+name+";"+listing); after != before {
				t.Errorf("%s as %v left:\n%s", name, entries, after)
			}
		}
	}
}

func TestStreams(t *testing.T) {
	dir := t.TempDir()
	sh(t, dir, sample+"; truncate -s 1M src/d/sparse; tar -C src/d --sparse --owner=7 -cf gnu.tar .")
	var stream bytes.Buffer
	if err := Export(t.Context(), &stream, Place{Local{}, dir, "src/dlink"}); err != nil {
		t.Fatal(err)
	}
	gnu, _ := os.ReadFile(dir + "/gnu.tar")
	for name, data := range map[string][]byte{"ours": stream.Bytes(), "gnu": gnu} {
		if err := Import(t.Context(), bytes.NewReader(data), Place{Local{}, dir, name}, new(Progress)); err != nil {
			t.Fatal(err)
		}
		sh(t, dir, "diff -r --no-dereference src/d "+name+"; test -O "+name+"/sparse")
	}
	cut := bytes.NewReader(stream.Bytes()[:stream.Len()-1024])
	if err := Import(t.Context(), cut, Place{Local{}, dir, "cut"}, new(Progress)); err == nil {
		t.Error("a stream without its end passed for whole")
	}
}

func TestImportTakesGzipAndChecksIt(t *testing.T) {
	dir := t.TempDir()
	packed := []byte(sh(t, dir, "echo text >f; tar -cz f"))
	if err := Import(t.Context(), bytes.NewReader(packed), Place{Local{}, dir, "new"}, new(Progress)); err != nil || sh(t, dir, "cat new/f") != "text\n" {
		t.Errorf("got %v", err)
	}
	packed[len(packed)-8]++
	if err := Import(t.Context(), bytes.NewReader(packed), Place{Local{}, dir, "new"}, new(Progress)); err == nil {
		t.Error("a wrong checksum passed")
	}
}
