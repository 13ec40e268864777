package e2e

import (
	"archive/tar"
	"bytes"
	"encoding/base64"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/envworker/envworker/e2e/rig"
)

// refusedAtStart returns what a worker says as it gives up.
func refusedAtStart(t *testing.T, config string, env ...string) string {
	t.Helper()
	env = append(env, "ENVWORKER_LINK_URL=ws://"+rig.FreeAddress(t), "ENVWORKER_LINK_TOKEN=made-up-token-of-enough-length")
	output, code := rig.Run(t, rig.NewWorker(t, config, env...).Command("run"))
	if code != 1 {
		t.Errorf("exit code %d:\n%s", code, output)
	}
	return output
}

func layerWith(t *testing.T, name, content string) []byte {
	t.Helper()
	var layer bytes.Buffer
	archive := tar.NewWriter(&layer)
	rig.Check(t, archive.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: int64(len(content))}))
	_, err := archive.Write([]byte(content))
	rig.Check(t, err)
	rig.Check(t, archive.Close())
	return layer.Bytes()
}

func debianLayer(t *testing.T) []byte {
	t.Helper()
	layer, err := os.ReadFile(rig.Root(".cache", "debian.tar"))
	rig.Check(t, err)
	return layer
}

func TestImageFromARegistryThatNeedsAPassword(t *testing.T) {
	t.Parallel()
	registry, debian := rig.NewRegistry(t), debianLayer(t)
	reference := registry.Push(rig.Image(t, ocispec.ImageConfig{}, debian, layerWith(t, "edition", "first")), "agents/debian")
	sandbox := "sandbox: {warm: 0, image: " + reference + "}\n"
	rig.Contains(t, refusedAtStart(t, sandbox), registry.Host, "registries")

	config := sandbox + fmt.Sprintf("registries: {%q: {username: %s, password: {env: PASSWORD}}}\n", registry.Host, registry.Username)
	stack := rig.NewStack(t, config, "PASSWORD="+registry.Password)
	rig.Contains(t, stack.Worker.Output(), "pull progress")
	old := stack.Session(t)
	writeRunRead(t, old)

	// The tag moves. A kept session stays with the image that its files were made on.
	registry.Push(rig.Image(t, ocispec.ImageConfig{}, debian, layerWith(t, "edition", "second")), "agents/debian")
	killSandboxes(t, stack)
	if !stack.Worker.Reload(config) {
		t.Fatal("the reload failed")
	}
	stack.Session(t).Expect("cat /edition", "second")
	rig.Contains(t, old.Must("cat /edition sum.txt"), "first42")

	// An image that is here needs no registry.
	registry.Kill()
	stack.Worker.Stop()
	stack.Worker.Start()
	stack.Session(t).Expect("cat /edition", "second")
}

func TestImageThroughAMirrorWithDockersCredentials(t *testing.T) {
	t.Parallel()
	mirror, dir := rig.NewRegistry(t), rig.TempDir(t)
	mirror.Push(rig.Image(t, ocispec.ImageConfig{}, layerWith(t, "hello", "no shell here")), "agents/bare")
	auth := base64.StdEncoding.EncodeToString([]byte(mirror.Username + ":" + mirror.Password))
	rig.Check(t, os.WriteFile(filepath.Join(dir, "config.json"), fmt.Appendf(nil, `{"auths": {%q: {"auth": %q}}}`, mirror.Host, auth), 0o600))
	origin := rig.FreeAddress(t)
	config := fmt.Sprintf("sandbox: {image: %s/agents/bare}\nregistries: {%q: {mirrors: [%q]}}", origin, origin, mirror.Host)
	// That it has no bash shows that it arrived.
	rig.Contains(t, refusedAtStart(t, config, "DOCKER_CONFIG="+dir), "it has no /bin/bash")
}

func TestImageThatCannotWorkCostsOnlyItsOwnSessions(t *testing.T) {
	t.Parallel()
	bare := rig.Image(t, ocispec.ImageConfig{}, layerWith(t, "hello", "no shell here"))
	broken := rig.Image(t, ocispec.ImageConfig{}, layerWith(t, "bin/bash", "not a program"))
	rig.Contains(t, refusedAtStart(t, "sandbox: {image: "+broken+"}"), "bash does not work in the image")
	rig.Contains(t, refusedAtStart(t, "sandbox: {runtime: no-such-runtime}"), "no-such-runtime", "sandbox.runtime")

	stack := rig.NewStack(t, "sandbox: {warm: 0}\nprofiles: {bare: {image: "+bare+"}}")
	result := stack.Session(t, "envworker.profile", "bare").Bash("true")
	if rig.Contains(t, result.Text(), "did not run", "it has no /bin/bash"); !result.IsError {
		t.Error("that was no error")
	}
	writeRunRead(t, stack.Session(t))
}

// startContainerd runs the host's own containerd on directories of its own, and returns its socket.
func startContainerd(t *testing.T) string {
	t.Helper()
	dir := rig.TempDir(t)
	address := filepath.Join(dir, "containerd.sock")
	rig.Check(t, os.WriteFile(filepath.Join(dir, "config.toml"), fmt.Appendf(nil, `version = 2
root = "%[1]s/root"
state = "%[1]s/state"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
grpc.address = %[2]q
`, dir, address), 0o600))
	rig.Start(t, exec.Command("containerd", "--config", filepath.Join(dir, "config.toml"))).Await("successfully booted")
	return address
}

func TestAnExistingContainerd(t *testing.T) {
	t.Parallel()
	config := fmt.Sprintf("containerd: {address: %s}\nsandbox: {warm: 0}\nprofiles: {debian: {image: %s}}", startContainerd(t), rig.DebianImage(t, "builder"))
	stack := rig.NewStack(t, config)
	host, debian := stack.Session(t), stack.Session(t, "envworker.profile", "debian")
	writeRunRead(t, host)
	writeRunRead(t, debian)
	if traces := strings.Join(rig.Traces(stack.Worker.StateDir), "\n"); strings.Contains(traces, "envworker-conta") {
		t.Errorf("the embedded daemon runs too:\n%s", traces)
	}
	debian.Must("V=kept")
	stack.Worker.Kill()
	stack.Worker.Start()
	debian.Expect("echo $V", "kept")
}
