package sandbox

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/containerd/v2/pkg/shim"
	"golang.org/x/sys/unix"
)

const (
	shimGroupAnnotation = "io.containerd.runc.v2.group"
	// sandboxesPerShim trades a shim's memory against how many sandboxes lose their processes if it dies.
	sandboxesPerShim = 32
)

// shimGroups shares shims between sandboxes.
type shimGroups struct {
	mu     sync.Mutex
	groups []*shimGroup
	kept   sync.Map // the group of each sandbox whose container may exist, by ID
}

type shimGroup struct {
	name    string
	members int
	// A shim makes one container at a time, and exits with its last one even if another is on the way. So this is
	// locked while a container is made, and read-locked while one is deleted.
	turn sync.RWMutex
}

// join picks a group for a new sandbox. The caller calls created when its container is, or has failed.
func (g *shimGroups) join(id string) (name string, created func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	i := slices.IndexFunc(g.groups, func(group *shimGroup) bool { return group.members < sandboxesPerShim && group.turn.TryLock() })
	if i < 0 {
		i, g.groups = len(g.groups), append(g.groups, &shimGroup{name: id})
		g.groups[i].turn.Lock()
	}
	g.groups[i].members++
	g.kept.Store(id, g.groups[i].name)
	return g.groups[i].name, g.groups[i].turn.Unlock
}

// leave calls remove, which deletes a member's container. A group that loses its last is not used again.
func (g *shimGroups) leave(name string, remove func() error) error {
	g.mu.Lock()
	i := slices.IndexFunc(g.groups, func(group *shimGroup) bool { return group.name == name })
	if i < 0 { // an earlier process's
		g.mu.Unlock()
		return remove()
	}
	group := g.groups[i]
	if group.members--; group.members == 0 {
		g.groups = slices.Delete(g.groups, i, i+1)
	}
	g.mu.Unlock()
	group.turn.RLock()
	defer group.turn.RUnlock()
	return remove()
}

// drop is called once a sandbox has left, and reports whether it was its group's last.
func (g *shimGroups) drop(id string) bool {
	name, known := g.kept.LoadAndDelete(id)
	for _, other := range g.kept.Range {
		if other == name {
			return false
		}
	}
	return known
}

func (d *stateDir) daemonSocket() string { return filepath.Join(d.run, "containerd.sock") }
func (d *stateDir) shimSockets() string  { return filepath.Join(d.run, "s") }

// shimSocket is where a group's shim listens, under the embedded daemon.
func (d *stateDir) shimSocket(group string) string {
	ctx := namespaces.WithNamespace(context.Background(), d.name)
	address, _ := shim.CreateSocketAddress(ctx, d.shimSockets(), d.daemonSocket(), group, false) // it only needs the namespace
	return strings.TrimPrefix(address, "unix://")
}

// endShim removes what is left of an empty group. A shim that was killed leaves its socket, and one that containerd
// started just before it died never ends.
func (d *stateDir) endShim(ctx context.Context, group string) error {
	if os.Remove(d.shimSocket(group)) != nil {
		return nil //nolint:nilerr // the shim has ended by itself
	}
	return d.killShims(ctx, func(pid int) bool { return d.shimID(pid) == group })
}

// endOtherShims removes the shims of this state directory, other than the parents of the given sandboxes.
func (d *stateDir) endOtherShims(ctx context.Context, live map[string]*Sandbox) error {
	parents, sockets := map[int]bool{}, map[string]bool{}
	for _, s := range live {
		parents[int(number(filepath.Join("/proc", strconv.Itoa(s.PID), "status"), "PPid:"))] = true
		sockets[d.shimSocket(s.Shim)] = true
	}
	for _, name := range names(d.shimSockets()) {
		if socket := filepath.Join(d.shimSockets(), name); !sockets[socket] {
			_ = os.Remove(socket) // its shim may have done so
		}
	}
	return d.killShims(ctx, func(pid int) bool { return !parents[pid] })
}

func (d *stateDir) killShims(ctx context.Context, unwanted func(pid int) bool) error {
	var pids []int
	for _, name := range names("/proc") {
		if pid, err := strconv.Atoi(name); err == nil && d.hasShim(pid) && unwanted(pid) {
			_ = unix.Kill(pid, unix.SIGKILL) // it may have ended
			pids = append(pids, pid)
		}
	}
	return await(ctx, func() bool { return !slices.ContainsFunc(pids, d.hasShim) })
}

func (d *stateDir) hasShim(pid int) bool { return d.shimID(pid) != "" }

// shimID returns the sandbox for which a shim was started, if the process is a shim of this state directory.
func (d *stateDir) shimID(pid int) string {
	cmdline, _ := os.ReadFile(filepath.Join("/proc", strconv.Itoa(pid), "cmdline"))
	args := strings.Split(string(cmdline), "\x00")
	if len(args) > 4 && args[1] == "-namespace" && args[2] == d.name && args[3] == "-id" {
		return args[4]
	}
	return ""
}
