//go:build linux

package main

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/e2e/standin"
	"github.com/envworker/envworker/link"
)

func (b *bench) startService() *standin.Service {
	service := standin.New(standin.Options{})
	b.Cleanup(service.Close)
	return service
}

// ours is envworker, serving both a hub and Managed Agents.
type ours struct {
	*rig.Stack
	service      *standin.Service
	managed, hub way
}

// startOurs returns once the worker has filled its pool. What the config leaves out has its default.
func (b *bench) startOurs(config string) *ours {
	service := b.startService()
	o := &ours{Stack: rig.NewStack(b, config, append(service.Env(), "BENCH_SECRET="+secret)...), service: service}
	o.managed, o.hub = b.managedWay(viaManaged, service, standin.Spec{}), b.hubWay(o.Hub, link.SessionSpec{})
	o.settle()
	return o
}

// processes are the worker, its containerd, the shims and all that runs in sandboxes.
func (o *ours) processes() processes {
	return append(rig.Processes(o.Worker.StateDir, ""), o.Worker.PID)
}

func (o *ours) settle() { settle(o.Worker) }

// settle waits for a worker to finish what it does in the background, though not for ever.
func settle(w *rig.Worker) {
	for range 40 {
		if (processes{w.PID}).cpuOver(250*time.Millisecond) < 0.005 {
			return
		}
	}
}

func officialBinary() string { return filepath.Join(filepath.Dir(must(os.Executable())), "official") }

// startOfficial starts the official worker. It mounts memory stores under /mnt, so it gets a /mnt of its own.
func (b *bench) startOfficial(env ...string) (*standin.Service, way) {
	must(exec.LookPath("rg"))
	service := b.startService()
	command := exec.Command("sh", "-ec", `mount --bind "$1" /mnt; exec "$2"`, "sh", rig.TempDir(b), officialBinary())
	command.Dir, command.SysProcAttr = rig.TempDir(b), &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	command.Env = append(append(service.Env(), env...), "PATH="+os.Getenv("PATH"), "HOME="+command.Dir, "TMPDIR="+rig.TempDir(b), "LANG=C.UTF-8")
	process := rig.Start(b, command)
	rig.Eventually(b, "the official worker's first poll", func() bool {
		if process.Ended() {
			b.Fatalf("the official worker ended")
		}
		return service.Count(standin.Poll) > 0
	})
	return service, b.managedWay(viaOfficial, service, standin.Spec{})
}

// dockerImage is a minimal Debian.
const dockerImage = "bench"

func (b *bench) startDocker() *rig.Docker {
	docker := rig.NewDocker(b)
	docker.Must(b, "import", rig.Root(".cache", "debian.tar"), dockerImage)
	return docker
}

// officialInContainers starts n official workers, each in a container of its own, and returns the containers' IDs.
func (b *bench) officialInContainers(docker *rig.Docker, service *standin.Service, n int) (ids []string) {
	// They share the daemon's network namespace, where the service's address must lead to it.
	address := must(url.Parse(service.URL))
	var listener net.Listener
	rig.Check(b, docker.InNetwork(func() (err error) {
		listener, err = net.Listen("tcp4", address.Host)
		return err
	}))
	proxy := &http.Server{Handler: &httputil.ReverseProxy{
		Rewrite:      func(r *httputil.ProxyRequest) { r.SetURL(address) },
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, _ error) { w.WriteHeader(http.StatusBadGateway) },
	}}
	go proxy.Serve(listener) //nolint:errcheck // until it is closed
	b.Cleanup(func() { proxy.Close() })

	binary := filepath.Join(rig.TempDir(b), "official") // where the daemon can see it
	rig.Check(b, os.WriteFile(binary, must(os.ReadFile(officialBinary())), 0o700))
	args := strings.Fields(fmt.Sprintf("run --detach --network host --workdir /workspace --volume %s:/official:ro --env %s %s /official",
		binary, strings.Join(service.Env(), " --env "), dockerImage))
	for range n {
		rig.Check(b, b.ctx.Err())
		ids = append(ids, docker.Must(b, args...))
	}
	return ids
}
