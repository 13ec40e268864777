package e2e

import (
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/envworker/envworker/e2e/rig"
)

// containedRefusal runs a worker in a mount namespace that a script has set up, and returns why it refuses to start.
func containedRefusal(t *testing.T, config, script string) string {
	t.Helper()
	w := rig.NewWorker(t, config, "ENVWORKER_LINK_URL=ws://"+rig.FreeAddress(t), "ENVWORKER_LINK_TOKEN=made-up-token-of-enough-length")
	run := w.Command("run")
	cmd := exec.Command("sh", append([]string{"-ec", script + `; exec "$@"`, "sh"}, run.Args...)...)
	cmd.Env, cmd.Dir, cmd.SysProcAttr = run.Env, filepath.Dir(w.StateDir), &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	output, code := rig.Run(t, cmd)
	if code != 1 {
		t.Errorf("exit code %d:\n%s", code, output)
	}
	w.Configure("") // for the purge, which needs no daemon
	return output
}

func TestWorkerThatSeesOnlyContainerdsSocketSaysWhatToShare(t *testing.T) {
	t.Parallel()
	output := containedRefusal(t, "containerd: {address: "+startContainerd(t)+"}", "mount -t tmpfs tmpfs /run")
	rig.Contains(t, output, "/run/envworker", "state_dir and containerd's root directory", "at the same paths")
}

func TestStateOnOverlayAsksForAVolume(t *testing.T) {
	t.Parallel()
	output := containedRefusal(t, "", "mkdir lower upper work state; mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay state")
	rig.Contains(t, output, "is on overlayfs", "put it on a volume")
}
