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
	busy    bool // a shim makes one container at a time, so the next goes to another
}

// join picks a group for a new sandbox. The caller calls created when its container is, or has failed.
func (g *shimGroups) join(id string) (name string, created func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	i := slices.IndexFunc(g.groups, func(group *shimGroup) bool { return !group.busy && group.members < sandboxesPerShim })
	if i < 0 {
		i, g.groups = len(g.groups), append(g.groups, &shimGroup{name: id})
	}
	group := g.groups[i]
	group.members, group.busy = group.members+1, true
	return group.name, func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		group.busy = false
	}
}

// leave is called before a container is deleted. A shim exits with its last container, so that group is not used again.
func (g *shimGroups) leave(name string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.groups = slices.DeleteFunc(g.groups, func(group *shimGroup) bool {
		if group.name == name {
			group.members--
		}
		return group.members == 0
	})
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
