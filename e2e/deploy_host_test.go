//go:build deploy

package e2e

import (
	"crypto/rand"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/link"
)

// hostTry runs `envworker dev` and a command through it, from the root directory.
func hostTry(t *testing.T, binary string) {
	address := rig.FreeAddress(t)
	installed := func(args ...string) *exec.Cmd {
		cmd := exec.Command(binary, args...)
		cmd.Dir = "/"
		return cmd
	}
	t.Setenv("ENVWORKER_HUB_URL", "http://"+address)
	t.Setenv("ENVWORKER_API_TOKEN", rand.Text())
	dev := rig.Start(t, installed("dev", "--listen", address))
	t.Cleanup(func() {
		if code := dev.Stop(); code != 0 {
			t.Errorf("dev's exit code is %d", code)
		}
	})
	dev.Await("Hello from /workspace")
	if got := rig.Must(t, installed("exec", "--", "uname", "-n")); got != "sandbox" {
		t.Errorf("the command ran on %q", got)
	}
}

func TestInstallFromAClone(t *testing.T) {
	dir := rig.TempDir(t)
	clone, prefix := filepath.Join(dir, "clone"), filepath.Join(dir, "a prefix")
	rig.Must(t, exec.Command("git", "-c", "safe.directory=*", "clone", "file://"+rig.Root(), clone))
	rig.Must(t, exec.Command("make", "-C", clone, "install", "PREFIX="+prefix))
	rig.Check(t, os.RemoveAll(clone))
	hostTry(t, filepath.Join(prefix, "bin", "envworker"))
}

func TestDist(t *testing.T) {
	// This machine's architecture, and without -trimpath, so that nothing is compiled again.
	dist := rig.TempDir(t)
	rig.Must(t, exec.Command("make", "-C", rig.Root(), "dist", "DIST="+dist, "ARCHES="+runtime.GOARCH, "DISTFLAGS=", "VERSION=v1.2.0-rc1-3-gabc"))
	name, deb := "envworker_v1.2.0-rc1-3-gabc_linux_"+runtime.GOARCH, "envworker_v1.2.0-rc1-3-gabc_"+runtime.GOARCH+".deb"
	sums := exec.Command("sha256sum", "--check", "SHA256SUMS")
	sums.Dir = dist
	rig.Contains(t, rig.Must(t, sums), name+".tar.gz: OK", deb+": OK")

	t.Run("archive", func(t *testing.T) {
		dir := rig.TempDir(t)
		rig.Must(t, exec.Command("tar", "-C", dir, "-xf", filepath.Join(dist, name+".tar.gz")))
		hostTry(t, filepath.Join(dir, name, "envworker"))
	})

	// On a minimal Debian, so that the package must name all that it needs.
	t.Run("deb", func(t *testing.T) {
		docker := rig.NewDocker(t)
		deployBase(t, docker)
		h := deployHub(t, docker, "8470")
		id := docker.Must(t, slices.Concat([]string{"run", "--detach", "--init", "--network=host", "--volume=/var/lib/envworker", "--volume", dist + ":/dist:ro"},
			deployEnv(h.Env()), deployPrivileged(t, "base", nil, "sleep", "infinity"))...)
		inside := func(script string) string {
			t.Helper()
			return docker.Must(t, "exec", id, "sh", "-ec", script)
		}
		rig.Contains(t, inside("apt-get update; apt-get install -y /dist/"+deb), "systemctl enable --now envworker")
		if got := inside(`stat -c '%a %U' /etc/envworker/env; dpkg-query -Wf '${Version}' envworker`); got != "600 root\n1.2.0~rc1+3.gabc" {
			t.Errorf("the secrets' mode and the version are %q", got)
		}
		rig.Start(t, docker.Command("exec", id, "envworker", "hub"))
		rig.Start(t, docker.Command("exec", id, "envworker", "run")).Await("msg=ready")
		containerLinked(t, h)
		h.Create(t, link.CreateRequest{}).Expect("uname -n", "sandbox")

		inside("apt-get install -y systemd")
		if said := inside("systemd-analyze verify envworker.service envworker-sandboxes.service 2>&1"); strings.TrimSpace(said) != "" {
			t.Errorf("systemd-analyze verify: %s", said)
		}
	})
}
