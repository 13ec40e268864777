package e2e

import (
	"os"
	"path/filepath"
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
