//go:build vm

package e2e

import (
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/link"
)

func TestCrunByName(t *testing.T) {
	config, dir := "sandbox: {runtime: crun, memory: 64MiB, warm: 0}", rig.TempDir(t)
	// The worker finds no runc to fall back on.
	for _, name := range []string{"crun", "mkfs.ext4"} {
		path, err := exec.LookPath(name)
		rig.Check(t, errors.Join(err, os.Symlink(path, filepath.Join(dir, name))))
	}
	s := rig.NewStack(t, config, "PATH="+dir).Session(t)
	s.Expect("cat /sys/fs/cgroup/memory.max", "67108864")
	rig.Contains(t, s.Bash("head -c 300M /dev/zero | tail -n 1 >/dev/null").Text(), "memory")
}

// A stock kernel has nftables as modules, which nothing has loaded yet.
func TestNetworkOnAStockKernel(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, "hello, ", r.Host) }))
	defer server.Close()
	host := strings.Replace(server.Listener.Addr().String(), "127.0.0.1", "wiki.corp.internal", 1)
	s := rig.NewStack(t, `sandbox: {warm: 0, network: {allow: ["`+host+`"], hosts: {wiki.corp.internal: 127.0.0.1}}}`).Session(t)
	s.Expect("curl -fsS http://"+host, "hello, "+host)
}

func TestPackageUnderSystemd(t *testing.T) {
	if cmdline, _ := os.ReadFile("/proc/cmdline"); !strings.Contains(string(cmdline), "envworker-vm") {
		t.Fatal("this installs a package and starts services, so it runs only in the machine of make test-vm")
	}
	const state = "/var/lib/envworker"
	sh := func(script string) string {
		t.Helper()
		return rig.Must(t, exec.Command("sh", "-ec", script))
	}
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(sh("journalctl --no-pager -n 60 -u envworker -u envworker-sandboxes"))
		}
	})
	h := rig.NewHub(t)
	sh(`dpkg -i "$ENVWORKER_DIST"/*.deb`)
	rig.Check(t, os.WriteFile("/etc/envworker/env", []byte("ENVWORKER_LINK_URL="+h.URL+"\nENVWORKER_LINK_TOKEN="+h.LinkToken+"\n"), 0))
	rig.Check(t, os.WriteFile("/etc/envworker/config.yaml", []byte("sandbox: {warm: 1}"), 0o600))
	sh("systemctl enable --now envworker; /usr/bin/envworker ps") // it is ready by the time that returns
	rig.Eventually(t, "the link", func() bool {
		workers, _ := h.Client.Workers(t.Context())
		return len(workers) == 1
	})
	s := h.Create(t, link.CreateRequest{})
	s.Must("echo kept >file; V=shell; sleep 10000 &")

	pid := func() string { return sh("systemctl show --value -p MainPID envworker") }
	for name, script := range map[string]string{
		"a restart":  "systemctl restart envworker",
		"a crash":    "systemctl kill --kill-whom=main -s KILL envworker",
		"an upgrade": `dpkg -i "$ENVWORKER_DIST"/*.deb`,
	} {
		before := pid()
		sh(script + "; systemctl daemon-reload")
		rig.Eventually(t, "the worker after "+name, func() bool {
			return pid() != before && sh("systemctl is-active envworker || true") == "active"
		})
		s.Expect("kill -0 $! && echo $V $(</sys/fs/cgroup/cpu.max) after "+name, "shell 200000 100000 after "+name)
	}

	rig.Check(t, os.WriteFile("/etc/envworker/config.yaml", []byte("sandbox: {warm: 0, env: {NEW: reloaded}}"), 0o600))
	sh("systemctl reload envworker")
	rig.Eventually(t, "the reload", func() bool { return strings.Contains(sh("journalctl -u envworker"), "msg=reloaded") })
	h.Create(t, link.CreateRequest{}).Expect("echo $NEW", "reloaded")

	// This is what a shutdown does.
	sh("systemctl stop envworker-sandboxes")
	rig.Eventually(t, "the sandboxes to end", func() bool { return len(rig.Traces(state)) == 0 })
	sh("systemctl start envworker")
	rig.Contains(t, s.Must("cat file"), "kept", "The sandbox ended")

	sh("dpkg --purge envworker")
	rig.Eventually(t, "the sandboxes to end", func() bool { return len(rig.Traces(state)) == 0 })
	if _, err := os.Stat("/etc/envworker/env"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the secrets are still there: %v", err)
	}
	if disks, _ := filepath.Glob(state + "/sessions/*/disk.img"); len(disks) != 2 {
		t.Errorf("the sessions' disks are %q, want both", disks)
	}
}
