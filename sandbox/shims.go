package sandbox

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"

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

// killShims ends the shims of this state directory, other than the parents of the given sandboxes.
func (d *stateDir) killShims(ctx context.Context, live map[string]*Sandbox) error {
	keep := map[int]bool{}
	for _, s := range live {
		keep[int(number(filepath.Join("/proc", strconv.Itoa(s.PID), "status"), "PPid:"))] = true
	}
	var pids []int
	for _, name := range names("/proc") {
		if pid, err := strconv.Atoi(name); err == nil && !keep[pid] && d.hasShim(pid) {
			_ = unix.Kill(pid, unix.SIGKILL) // it may have ended
			pids = append(pids, pid)
		}
	}
	return await(ctx, func() bool { return !slices.ContainsFunc(pids, d.hasShim) })
}

func (d *stateDir) hasShim(pid int) bool {
	cmdline, _ := os.ReadFile(filepath.Join("/proc", strconv.Itoa(pid), "cmdline"))
	args := strings.Split(string(cmdline), "\x00")
	return len(args) > 4 && args[1] == "-namespace" && args[2] == d.name && args[3] == "-id"
}
