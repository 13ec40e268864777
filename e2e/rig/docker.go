package rig

import (
	"bytes"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// Docker is Debian's Docker daemon with its own directories, cgroup, and mount and network namespaces. It reaches no
// network, so images come from `docker import`, `load` or `build`.
type Docker struct {
	*Process // dockerd, whose child is its containerd
	dir      string
}

// NewDocker returns once the daemon answers. At the end of the test, it and all that it made are removed.
func NewDocker(t T) *Docker {
	t.Helper()
	dockerd, err := exec.LookPath("dockerd")
	if err != nil {
		t.Fatalf("%v: run scripts/packages.sh docker", err)
	}
	d := &Docker{dir: TempDir(t)}
	Check(t, os.WriteFile(d.path("daemon.json"), encode(t, map[string]any{
		"hosts": []string{d.host()}, "data-root": d.path("data"), "deprecated-key-path": d.path("key.json"),
		"cgroup-parent": d.Cgroup(), "exec-opts": []string{"native.cgroupdriver=cgroupfs"},
		"storage-driver": "overlay2", "log-level": "warn",
		"dns": []string{"127.0.0.1"}, // or it would name public resolvers
	}), 0o600))
	for range 5 { // it gives its containerd 15 seconds, which a busy or emulated machine can miss
		// The two have fixed paths in /run and /opt.
		daemon := exec.Command("sh", "-ec", `mount -t tmpfs tmpfs /run; mount -t tmpfs tmpfs /opt; ip link set lo up; exec "$@"`,
			"sh", dockerd, "--config-file", d.path("daemon.json"))
		daemon.Env = []string{"PATH=" + os.Getenv("PATH")}
		daemon.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNS | unix.CLONE_NEWNET}
		d.Process = Start(t, daemon)
		Eventually(t, "dockerd", func() bool {
			_, err := os.Stat(d.path("docker.sock"))
			return d.Ended() || err == nil && d.Command("version").Run() == nil
		})
		if !d.Ended() {
			t.Cleanup(d.close)
			return d
		}
	}
	t.Fatalf("dockerd does not start")
	return nil
}

func (d *Docker) path(name string) string { return filepath.Join(d.dir, name) }
func (d *Docker) host() string            { return "unix://" + d.path("docker.sock") }

// Cgroup is the parent of the containers' groups.
func (d *Docker) Cgroup() string { return "/" + filepath.Base(d.dir) }

// Env is this process's environment, with the variables that point a client at the daemon.
func (d *Docker) Env() []string {
	return append(os.Environ(), "DOCKER_HOST="+d.host(), "DOCKER_CONFIG="+d.path("client"))
}

// Command prepares the client that came with the daemon, whichever is first on the PATH.
func (d *Docker) Command(args ...string) *exec.Cmd {
	cmd := exec.Command("/usr/bin/docker", args...)
	cmd.Env = d.Env()
	return cmd
}

// Must runs a docker command that must succeed, and returns its standard output, trimmed.
func (d *Docker) Must(t T, args ...string) string {
	t.Helper()
	return Must(t, d.Command(args...))
}

// Must runs a command that must succeed, however long it takes, and returns its standard output, trimmed.
func Must(t T, cmd *exec.Cmd) string {
	t.Helper()
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); err != nil {
		t.Fatalf("%s: %v\n%s%s", strings.Join(cmd.Args, " "), err, stdout.Bytes()[max(stdout.Len()-6000, 0):], &stderr)
	}
	return strings.TrimSpace(stdout.String())
}

// Forward returns a loopback address that leads to a port which the daemon has published.
func (d *Docker) Forward(t T, port string) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	Check(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	relay := func(near net.Conn) {
		defer near.Close()
		if far, err := d.dial(port); err == nil {
			go func() { _, _ = io.Copy(far, near); _ = far.Close() }()
			_, _ = io.Copy(near, far)
		}
	}
	go func() {
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			go relay(near)
		}
	}()
	return listener.Addr().String()
}

func (d *Docker) dial(port string) (conn net.Conn, err error) {
	err = d.InNetwork(func() error {
		conn, err = net.Dial("tcp4", "127.0.0.1:"+port)
		return err
	})
	return conn, err
}

// InNetwork calls do in the daemon's network namespace. Sockets that it makes stay there.
func (d *Docker) InNetwork(do func() error) error {
	namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", d.PID))
	if err != nil {
		return err
	}
	defer namespace.Close()
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // for good, so that the thread ends with the goroutine
		err := unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET)
		if err == nil {
			err = do()
		}
		done <- err
	}()
	return <-done
}

func (d *Docker) close() {
	if ids, _ := d.Command("ps", "--all", "--quiet").Output(); len(ids) > 0 {
		if output, err := d.Command(append([]string{"rm", "--force"}, strings.Fields(string(ids))...)...).CombinedOutput(); err != nil {
			d.t.Errorf("remove the containers: %v: %s", err, output)
		}
	}
	d.Stop()
	v1, _ := filepath.Glob("/sys/fs/cgroup/*" + d.Cgroup()) // the pattern is well formed
	for _, top := range append(v1, "/sys/fs/cgroup"+d.Cgroup()) {
		var groups []string
		_ = filepath.WalkDir(top, func(path string, entry fs.DirEntry, err error) error { // one of the tops is missing
			if err == nil && entry.IsDir() {
				groups = append(groups, path)
			}
			return err
		})
		for _, group := range slices.Backward(groups) {
			if err := os.Remove(group); err != nil {
				d.t.Errorf("%v", err)
			}
		}
	}
}
