//go:build deploy

package e2e

import (
	"crypto/rand"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/internal/hub"
)

// deployBase imports a stand-in for Debian's image, as "base".
func deployBase(t *testing.T, docker *rig.Docker) {
	docker.Must(t, "import", rig.Root(".cache", "base.tar"), "base")
}

// deployGolang makes a stand-in for Go's image, as "golang": the base with make and this machine's Go. It also has the
// modules and what has been compiled of them, since the build has no network and takes minutes from cold.
func deployGolang(t *testing.T, docker *rig.Docker) {
	archive := filepath.Join(rig.TempDir(t), "golang.tar")
	pack := exec.Command("bash", "-eo", "pipefail", "-c", `
		cp .cache/base.tar "$1"
		{
			printf '%s\n' "$(go env GOROOT)"/{bin,pkg,src,go.env,VERSION}
			go mod download -json | sed -En 's/^\t"(Dir|Zip)": "(.*)",$/\2/p'
			find "$(go env GOMODCACHE)/cache/download" -type f -regex '.*[.]\(mod\|info\|ziphash\)'
			CGO_ENABLED=0 go list -export -deps -f '{{.Export}}' ./cmd/... | grep .
			find "$(go env GOCACHE)" -type f '(' -name '*-a' -o -empty ')'
		} | sort -u | tar -rhf "$1" --exclude testdata --exclude '*_test.go' --exclude "$(go env GOROOT)/src/cmd" -T -`, "bash", archive)
	pack.Dir = rig.Root()
	rig.Must(t, pack)
	docker.Must(t, "import", archive, "golang-files")

	env := strings.Split(rig.Must(t, exec.Command("go", "env", "GOROOT", "GOMODCACHE", "GOCACHE")), "\n")
	build := docker.Command("build", "--tag", "golang", "-")
	build.Stdin = strings.NewReader("FROM golang-files\nRUN apt-get update && apt-get install -y make\n" +
		"ENV PATH=" + env[0] + "/bin:/usr/bin GOMODCACHE=" + env[1] + " GOCACHE=" + env[2] + " GOPROXY=off GOSUMDB=off\n")
	rig.Must(t, build)
}

// deployImage starts a Docker that has the Dockerfile's image, as "envworker". It is built unless
// $ENVWORKER_IMAGE names an archive, and saved there if that is missing.
func deployImage(t *testing.T) *rig.Docker {
	docker, saved := rig.NewDocker(t), os.Getenv("ENVWORKER_IMAGE")
	if _, err := os.Stat(saved); err == nil {
		docker.Must(t, "load", "--input", saved)
		return docker
	}
	deployBase(t, docker)
	deployGolang(t, docker)
	docker.Must(t, "build", "--tag", "envworker", "--build-arg", "BUILD_IMAGE=golang", "--build-arg", "BASE_IMAGE=base",
		"--build-arg", "VERSION=v0.0.1-test", rig.Root())
	if saved != "" {
		docker.Must(t, "save", "--output", saved, "envworker")
	}
	return docker
}

// deployCanPrivilege reports whether --privileged can work. Debian's Docker then asks for every capability, and some
// build machines withhold this one from root.
func deployCanPrivilege() bool {
	has, _ := unix.PrctlRetInt(unix.PR_CAPBSET_READ, unix.CAP_SYS_RESOURCE, 0, 0, 0)
	return has == 1
}

// deployWritableCgroups starts a command with what --privileged would have done to the container's own cgroups.
const deployWritableCgroups = `findmnt -rno TARGET -t cgroup,cgroup2 | xargs -n 1 mount -o remount,bind,rw && exec "$@"`

// deployPrivileged returns the end of a `docker run` command for a privileged container. Where there can be none, it asks
// for the part of --privileged that the machine has. `make test-vm` always runs the real thing.
func deployPrivileged(t *testing.T, image string, entrypoint []string, args ...string) []string {
	if deployCanPrivilege() {
		return append([]string{"--privileged", image}, args...)
	}
	t.Log("this machine lacks CAP_SYS_RESOURCE, so the container has less than --privileged")
	flags := []string{"--cap-add=ALL", "--cap-drop=SYS_RESOURCE", "--security-opt=seccomp=unconfined", "--security-opt=systempaths=unconfined",
		"--device=/dev/loop-control", "--device-cgroup-rule=b 7:* rwm", "--entrypoint=sh", image, "-c", deployWritableCgroups, "sh"}
	return append(append(flags, entrypoint...), args...)
}

// deployHub makes tokens, and a client for the hub that will have them at a port of the daemon.
func deployHub(t *testing.T, docker *rig.Docker, port string) *rig.Hub {
	h := &rig.Hub{URL: "http://127.0.0.1:" + port, APIToken: rand.Text(), LinkToken: rand.Text()}
	var err error
	h.Client, err = hub.NewClient(hub.ClientConfig{URL: "http://" + docker.Forward(t, port), Token: h.APIToken})
	rig.Check(t, err)
	t.Cleanup(h.Client.Close)
	return h
}

// deployEnv turns variables into flags of `docker run`.
func deployEnv(variables []string) (flags []string) {
	for _, variable := range variables {
		flags = append(flags, "--env="+variable)
	}
	return flags
}
