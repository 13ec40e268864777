//go:build deploy

package e2e

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/link"
)

func TestContainer(t *testing.T) {
	docker := deployImage(t)
	var entrypoint []string
	rig.Check(t, json.Unmarshal([]byte(docker.Must(t, "inspect", "--format", "{{json .Config.Entrypoint}}", "envworker")), &entrypoint))
	privileged := func(args ...string) []string { return deployPrivileged(t, "envworker", entrypoint, args...) }

	t.Run("image", func(t *testing.T) {
		rig.Contains(t, docker.Must(t, "run", "--rm", "envworker", "version"), "envworker v0.0.1-test linux/")
	})
	t.Run("says what it lacks", func(t *testing.T) {
		for want, args := range map[string][]string{
			"run it with --privileged": {"--volume", "/var/lib/envworker", "envworker", "dev"},
			"put it on a volume":       privileged("dev"),
		} {
			output, code := rig.Run(t, docker.Command(append([]string{"run", "--rm"}, args...)...))
			if rig.Contains(t, output, want); code != 1 {
				t.Errorf("exit code %d, want 1", code)
			}
		}
	})
	// Docker on cgroup v2 gives a container its own cgroup namespace. Kubernetes gives a privileged one the host's.
	for port, namespace := range map[string]string{"8471": "private", "8472": "host"} {
		t.Run("cgroupns="+namespace, func(t *testing.T) { containerKeepsFiles(t, docker, port, namespace, privileged("run")) })
	}
	t.Run("compose", func(t *testing.T) { containerCompose(t, docker, entrypoint) })
}

func containerKeepsFiles(t *testing.T, docker *rig.Docker, port, namespace string, worker []string) {
	h, dir := deployHub(t, docker, port), rig.TempDir(t)
	rig.Check(t, os.WriteFile(filepath.Join(dir, "config.yaml"), []byte("sandbox: {memory: 64MiB, warm: 1}"), 0o600))
	run := func(args ...string) string {
		t.Helper()
		id := docker.Must(t, slices.Concat([]string{"run", "--detach", "--network=host"}, deployEnv(h.Env()), args)...)
		t.Cleanup(func() {
			if logs, err := docker.Command("logs", id).CombinedOutput(); err == nil && t.Failed() {
				t.Logf("%s", logs)
			}
			_ = docker.Command("rm", "--force", id).Run() // it may have been replaced
		})
		return id
	}
	worker = append([]string{"--memory=1000m", "--stop-timeout=60", "--cgroupns=" + namespace,
		"--volume", namespace + ":/var/lib/envworker", "--volume", dir + ":/etc/envworker:ro"}, worker...)
	run("envworker", "hub", "--listen", "127.0.0.1:"+port)
	id := run(worker...)
	containerLinked(t, h)

	s := h.Create(t, link.CreateRequest{})
	s.Expect(`git init -q . && curl -V >/dev/null && python -c 'print(6 * 7)' | tee answer ~/answer /tmp/answer`, "42")
	s.Expect(`env | grep -c ENVWORKER_; ls /var/lib/envworker 2>/dev/null; true`, "0")
	rig.Contains(t, s.Bash("head -c 300M /dev/zero | tail -n 1 >/dev/null").Text(), "memory")
	rig.Contains(t, docker.Must(t, "exec", id, "envworker", "ps"), "running")

	// The sandboxes are below the container's own cgroup, and together get 80% of its memory.
	own := docker.Cgroup() + "/" + id + "/envworker-*/"
	v1, _ := filepath.Glob("/sys/fs/cgroup/memory" + own + "memory.limit_in_bytes")
	v2, _ := filepath.Glob("/sys/fs/cgroup" + own + "memory.max")
	if limits := slices.Concat(v1, v2); len(limits) != 1 {
		t.Errorf("the container's cgroup has %q", limits)
	} else if limit, _ := os.ReadFile(limits[0]); string(limit) != "838860800\n" {
		t.Errorf("%s is %s, want 800 MiB", limits[0], limit)
	}

	for _, step := range []struct {
		name string
		do   func()
	}{
		{"replaced", func() {
			docker.Must(t, "stop", id)
			if code := docker.Must(t, "wait", id); code != "0" {
				t.Errorf("the worker's exit code is %s", code)
			}
			docker.Must(t, "rm", id)
			id = run(worker...)
		}},
		// This one keeps /run, with all that the last start left there.
		{"killed", func() { docker.Must(t, "kill", id); docker.Must(t, "wait", id); docker.Must(t, "start", id) }},
	} {
		s.Must("echo " + step.name + " >last; sleep 1000 &")
		step.do()
		containerLinked(t, h)
		rig.Contains(t, s.Must("cat answer ~/answer /tmp/answer last"), "42\n42\n42\n"+step.name, "The sandbox ended")
	}

	docker.Must(t, "rm", "--force", id)
	volume := docker.Must(t, "volume", "inspect", "--format", "{{.Mountpoint}}", namespace)
	disks, _ := filepath.Glob(volume + "/sessions/*/disk.img")
	if len(disks) != 1 {
		t.Fatalf("the volume has the disks %q", disks)
	}
	rig.Eventually(t, "the loop device to be freed", func() bool { return rig.Must(t, exec.Command("losetup", "--associated", disks[0])) == "" })
}

func containerLinked(t *testing.T, h *rig.Hub) {
	t.Helper()
	rig.Eventually(t, "the link", func() bool {
		workers, _ := h.Client.Workers(t.Context())
		return len(workers) == 1
	})
}

func containerCompose(t *testing.T, docker *rig.Docker, entrypoint []string) {
	h, files := deployHub(t, docker, "8470"), []string{"--file", rig.Root("deploy", "compose.yaml")}
	if !deployCanPrivilege() {
		start, err := json.Marshal(append([]string{"sh", "-c", strings.ReplaceAll(deployWritableCgroups, "$", "$$"), "sh"}, entrypoint...))
		rig.Check(t, err)
		less := filepath.Join(t.TempDir(), "less.yaml")
		rig.Check(t, os.WriteFile(less, []byte(`services: {worker: {privileged: false, cap_add: [ALL], cap_drop: [SYS_RESOURCE],
  security_opt: [seccomp=unconfined, systempaths=unconfined], devices: [/dev/loop-control], device_cgroup_rules: ["b 7:* rwm"],
  entrypoint: `+string(start)+`, command: [run]}}`), 0o600))
		files = append(files, "--file", less)
	}
	compose := func(args ...string) *exec.Cmd {
		cmd := exec.Command("docker-compose", slices.Concat(files, args)...)
		cmd.Env = append(docker.Env(), "ENVWORKER_API_TOKEN="+h.APIToken, "ENVWORKER_LINK_TOKEN="+h.LinkToken)
		return cmd
	}
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(rig.Must(t, compose("logs")))
		}
		rig.Must(t, compose("down", "--volumes"))
	})

	rig.Must(t, compose("up", "--wait", "--wait-timeout", "600"))
	rig.Contains(t, rig.Must(t, compose("exec", "-T", "hub", "envworker", "exec", "--", "uname", "-n")), "sandbox")
	s := h.Create(t, link.CreateRequest{})
	s.Must("echo kept >file")
	rig.Must(t, compose("down"))
	rig.Must(t, compose("up", "--wait", "--wait-timeout", "600"))
	rig.Contains(t, s.Must("cat file"), "kept")
}
