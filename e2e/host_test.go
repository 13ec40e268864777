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
