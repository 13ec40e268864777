package e2e

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/envworker/envworker/e2e/rig"
)

func TestStateDirectoryWithAnotherProgramsFilesIsRefused(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"bin/tool", "sessions/today/notes", "key.pem"} {
		w := rig.NewWorker(t, "", "ENVWORKER_LINK_URL=ws://"+rig.FreeAddress(t), "ENVWORKER_LINK_TOKEN=made-up-token-of-enough-length")
		path := filepath.Join(w.StateDir, name)
		rig.Check(t, os.MkdirAll(filepath.Dir(path), 0o755))
		rig.Check(t, os.WriteFile(path, []byte("theirs"), 0o600))
		rig.Start(t, w.Command("run")).Await("set state_dir to a directory of its own")
		w.Purge()
		if kept, _ := os.ReadFile(path); string(kept) != "theirs" {
			t.Errorf("%s now holds %q", name, kept)
		}
	}
}

func TestSandboxStartsWhateverBecameOfItsAccountFiles(t *testing.T) {
	t.Parallel()
	stack := rig.NewStack(t, "sandbox: {warm: 0}")
	direct, linked := stack.Session(t), stack.Session(t)
	direct.Must("rm /etc/{passwd,group}; mkfifo pipe /etc/passwd; ln -s $PWD/pipe /etc/group")
	linked.Must("mkdir /other; mkfifo /other/passwd; rm -r /etc; ln -s other /etc")
	killSandboxes(t, stack)
	rig.Contains(t, direct.Must("id -un; ls /etc"), "root\n", "passwd.moved-", "group.moved-")
	rig.Contains(t, linked.Must("id -un; ls /"), "root\n", "etc.moved-")
}

func TestWorkerWithNothingToServeSaysSo(t *testing.T) {
	t.Parallel()
	rig.Start(t, rig.NewWorker(t, "").Command("run")).Await("nothing to serve: set link.url")
}

func TestSessionOutlastsAMoveOfTheStateDirectoryAndTheLossOfItsImage(t *testing.T) {
	t.Parallel()
	stack := rig.NewStack(t, "sandbox: {warm: 0}")
	w, s := stack.Worker, stack.Session(t)
	s.Must("echo kept >f")
	w.Stop()
	rig.Must(t, w.Command("purge", "--keep-files"))
	rig.CheckClean(t, w.StateDir)
	rig.Check(t, os.RemoveAll(filepath.Join(w.StateDir, "containerd")))
	rig.Check(t, os.Rename(w.StateDir, w.StateDir+"-moved"))
	w.StateDir += "-moved"
	w.Configure("sandbox: {warm: 0}")

	path := filepath.Join(w.StateDir, "sessions", s.ID, "session.json")
	record, err := os.ReadFile(path)
	rig.Check(t, err)
	record = bytes.Replace(record, []byte(`"image":"host"`), []byte(`"image":"sha256:`+strings.Repeat("0", 64)+`"`), 1)
	rig.Check(t, os.WriteFile(path, record, 0o600))
	w.Start()
	rig.Contains(t, s.Must("cat f"), "no longer has the image", "kept")
	s.Expect("echo said once", "said once")
}

// dockerSave writes a gzipped archive as docker save does, with an image of one file, and two tags, for each name.
func dockerSave(t *testing.T, names ...string) string {
	t.Helper()
	var saved bytes.Buffer
	zipped := gzip.NewWriter(&saved)
	archive := tar.NewWriter(zipped)
	add := func(name string, data []byte) {
		rig.Check(t, archive.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: int64(len(data))}))
		_, err := archive.Write(data)
		rig.Check(t, err)
	}
	var manifests []string
	for _, name := range names {
		layer := layerWith(t, name, "no shell here")
		add(name+"/layer.tar", layer)
		add(name+".json", fmt.Appendf(nil, `{"os": "linux", "architecture": %q, "rootfs": {"type": "layers", "diff_ids": ["sha256:%x"]}}`,
			runtime.GOARCH, sha256.Sum256(layer)))
		manifests = append(manifests, fmt.Sprintf(`{"Config": "%[1]s.json", "RepoTags": ["%[1]s:1", "%[1]s:latest"], "Layers": ["%[1]s/layer.tar"]}`, name))
	}
	add("manifest.json", []byte("["+strings.Join(manifests, ",")+"]"))
	rig.Check(t, archive.Close())
	rig.Check(t, zipped.Close())
	path := filepath.Join(rig.TempDir(t), "saved.tgz")
	rig.Check(t, os.WriteFile(path, saved.Bytes(), 0o600))
	return path
}

func TestArchiveFromDockerSaveMustHoldOneImage(t *testing.T) {
	t.Parallel()
	// That it has no bash shows that it was unpacked.
	rig.Contains(t, refusedAtStart(t, "sandbox: {image: "+dockerSave(t, "one")+"}"), "it has no /bin/bash")
	rig.Contains(t, refusedAtStart(t, "sandbox: {image: "+dockerSave(t, "one", "two")+"}"), "one:1", "two:1", "save one image alone")
}
