package hub_test

import (
	"archive/tar"
	"bytes"
	"io"
	"math/rand/v2"
	"strings"
	"testing"
)

func TestFilesComeBackAsTheyWent(t *testing.T) {
	t.Parallel()
	f := newFixture(t, newConfig())
	for path, size := range map[string]int{
		"empty": 0, "a/b/block": 512, "/tmp/odd": 513, "é & ?#%+;\n.txt": 1, strings.Repeat("long", 60): 2, "../up": 3<<20 + 1,
	} {
		content := make([]byte, size)
		_, _ = rand.NewChaCha8([32]byte{}).Read(content)
		must(t, f.session.PutFile(t.Context(), bytes.NewReader(content), int64(size), path))
		var back bytes.Buffer
		if must(t, f.session.GetFile(t.Context(), &back, path)); !bytes.Equal(back.Bytes(), content) {
			t.Errorf("%q: %d bytes came back as %d", path, size, back.Len())
		}
	}
}

func TestArchivesAndLinks(t *testing.T) {
	t.Parallel()
	f := newFixture(t, newConfig())
	var tree bytes.Buffer
	w := tar.NewWriter(&tree)
	must(t, w.WriteHeader(&tar.Header{Name: "bin/run", Mode: 0o755, Size: 2}))
	_, _ = io.WriteString(w, "hi") // Close reports it
	for name, target := range map[string]string{
		"near": "bin/run", "far": "/workspace/tree/near", "loop": "loop", "dangling": "gone",
		"current": "bin/5", "bin/5/up": "../run", "run": "gone", "parent": "bin/..", "slash": "bin/",
	} {
		must(t, w.WriteHeader(&tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: target}))
	}
	must(t, w.Close())
	whole := tree.String()
	must(t, f.session.PutArchive(t.Context(), &tree, "tree"))

	must(t, f.session.GetArchive(t.Context(), &tree, ""))
	modes := map[string]int64{}
	for entries := tar.NewReader(&tree); ; {
		entry, err := entries.Next()
		if err != nil {
			break
		}
		modes[entry.Name] = entry.Mode
	}
	if modes["tree/bin/run"] != 0o755 {
		t.Errorf("the archive holds %v", modes)
	}

	for _, step := range [][4]string{
		{"GET $S/file?path=tree/far", "", "200 hi"},
		{"GET $S/file?path=tree/current/up", "", "200 hi"},
		{"GET $S/file?path=tree/parent", "", "400", "/archive"},
		{"GET $S/file?path=tree/slash", "", "400", "/archive"},
		{"GET $S/file?path=tree/loop", "", "400", "symbolic links"},
		{"GET $S/file?path=tree/dangling", "", "404", "gone"},
		{"GET $S/file?path=tree", "", "400", "/archive"},
		{"GET $S/file?path=/", "", "400", "/archive"},
		{"GET $S/archive?path=missing", "", "404"},
		{"GET $S/archive?dir=tree", "", "400", "?path=PATH"},
		{"GET $S/archive?path=a;b", "", "400", "percent-encoded"},
		{"PUT $S/file", "x", "400", "must name a file"},
		{"PUT $S/file?path=dir/", "x", "400", "must name a file"},
		{"PUT $S/archive", "not an archive", "400"},
		{"PUT $S/archive?path=cut", whole[:1024], "400", "cut short"},
	} {
		want(t, f.ask(step[0], step[1]), step[2], step[3])
	}
}
