package sandbox

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/containerd/cgroups/v3"
	"golang.org/x/sys/unix"
)

const (
	cgroupRoot = "/sys/fs/cgroup"
	// cgroupLeaf takes a container's own processes, since cgroup v2 hands down controllers only from an empty group.
	cgroupLeaf = "init"
)

// cgroup is a path in every hierarchy. The OCI runtime sets a sandbox's limits. Freezing and reading go straight to
// the files, which takes microseconds where the runtime takes many milliseconds.
type cgroup string

func unified() bool { return cgroups.Mode() == cgroups.Unified }

// parentCgroup is at the top on a host, so that restarting the service spares it, and under the container's own
// group in a container. On v1 a container sees its own groups as the top.
func parentCgroup(name string) (cgroup, error) {
	if !unified() {
		return cgroup("/" + name), nil
	}
	_, own, err := cgroups.ParseCgroupFileUnified("/proc/self/cgroup")
	if err != nil {
		return "", err
	}
	if _, first, _ := cgroups.ParseCgroupFileUnified("/proc/1/cgroup"); first != own {
		own = "/"
	}
	return cgroup(filepath.Join("/", strings.TrimSuffix(own, "/"+cgroupLeaf), name)), nil
}

func (c cgroup) child(name string) cgroup { return cgroup(filepath.Join(string(c), name)) }
func (c cgroup) parent() cgroup           { return cgroup(filepath.Dir(string(c))) }

// file returns the path of a control file, given its name on v1 and on v2.
func (c cgroup) file(v1, v2 string) string {
	if unified() {
		return filepath.Join(cgroupRoot, string(c), v2)
	}
	controller, _, _ := strings.Cut(v1, ".")
	return filepath.Join(cgroupRoot, controller, string(c), v1)
}

// prepare makes the group, with every controller that limits need.
func (c cgroup) prepare() error {
	needed := []string{"memory", "pids", "cpu"}
	available := names(cgroupRoot)
	if unified() {
		listed, _ := os.ReadFile(c.parent().file("", "cgroup.controllers"))
		available = strings.Fields(string(listed))
	} else {
		needed = append(needed, "cpuacct", "freezer")
	}
	for _, controller := range needed {
		if !slices.Contains(available, controller) {
			return fmt.Errorf("limits need the cgroup controller %q, which is missing in %s: enable it on the kernel's command line, "+
				"or delegate it to this container", controller, filepath.Join(cgroupRoot, string(c.parent())))
		}
	}
	err := os.MkdirAll(filepath.Dir(c.file("memory.stat", "memory.stat")), 0o755)
	if err == nil && unified() {
		// systemd withdraws a controller that no unit needs, unless a group below has handed it down too.
		enable := "+" + strings.Join(needed, " +")
		if err = c.parent().handDown(enable); err == nil {
			err = c.handDown(enable)
		}
	}
	if err != nil {
		return fmt.Errorf("prepare the cgroup for sandboxes: %w (in a container, run it with --privileged)", err)
	}
	return nil
}

// handDown enables controllers for the group's children, first moving its processes to a child if that is needed.
func (c cgroup) handDown(controllers string) error {
	var err error
	for range 10 { // processes can appear meanwhile
		if err = writeControl(c.file("", "cgroup.subtree_control"), controllers); !errors.Is(err, unix.EBUSY) && !errors.Is(err, unix.EOPNOTSUPP) {
			break
		}
		leaf := c.child(cgroupLeaf).file("", "cgroup.procs")
		if err := mkdir(filepath.Dir(leaf), 0o755); err != nil {
			return err
		}
		for _, pid := range c.processes() {
			_ = writeControl(leaf, strconv.Itoa(pid)) // it may have ended
		}
	}
	return err
}

func (c cgroup) limitMemory(bytes int64) error {
	return writeControl(c.file("memory.limit_in_bytes", "memory.max"), strconv.FormatInt(bytes, 10))
}

func (c cgroup) memoryLimit() int64 { return number(c.file("memory.limit_in_bytes", "memory.max"), "") }

// hostMemory is the least of the machine's memory and the limits above this group, such as a container's or a pod's.
func (c cgroup) hostMemory() int64 {
	least := number("/proc/meminfo", "MemTotal:") << 10
	for c != "/" {
		c = c.parent()
		if limit := c.memoryLimit(); limit > 0 { // the top of v2 has none
			least = min(least, limit)
		}
	}
	return least
}

func (c cgroup) accountsSwap() bool {
	_, err := os.Stat(c.file("memory.memsw.limit_in_bytes", "memory.swap.max"))
	return err == nil
}

// memory leaves out the page cache.
func (c cgroup) memory() int64 {
	stat, prefix := c.file("memory.stat", "memory.stat"), "total_"
	if unified() {
		prefix = ""
	}
	total := number(c.file("memory.usage_in_bytes", "memory.current"), "")
	return max(total-number(stat, prefix+"inactive_file")-number(stat, prefix+"active_file"), 0)
}

func (c cgroup) oomKills() *counter {
	return &counter{path: c.file("memory.oom_control", "memory.events"), key: "oom_kill", unit: 1}
}

func (c cgroup) tasks() int64 { return number(c.file("pids.current", "pids.current"), "") }

// cpuTime counts nanoseconds.
func (c cgroup) cpuTime() *counter {
	if unified() {
		return &counter{path: c.file("", "cpu.stat"), key: "usage_usec", unit: 1000}
	}
	return &counter{path: c.file("cpuacct.usage", ""), unit: 1}
}

// checkLimits reads back what the OCI runtime should have set, since some drop a limit in silence.
func (c cgroup) checkLimits(spec Spec) error {
	cpu := number(c.file("cpu.cfs_quota_us", "cpu.max"), "")
	pids := number(c.file("pids.max", "pids.max"), "")
	if memory := c.memoryLimit(); memory <= 0 || memory > spec.Memory || cpu != spec.cpuQuota() || pids != spec.taskLimit() {
		return fmt.Errorf("%s did not apply the memory, CPU and process limits in the cgroup %s: use runc or crun", spec.Runtime, c)
	}
	return nil
}

func (c cgroup) setFrozen(frozen bool) error {
	state := map[bool]string{true: "FROZEN", false: "THAWED"}
	if unified() {
		state = map[bool]string{true: "1", false: "0"}
	}
	return writeControl(c.file("freezer.state", "cgroup.freeze"), state[frozen])
}

func (c cgroup) frozen() bool {
	state, _ := os.ReadFile(c.file("freezer.state", "cgroup.freeze"))
	return bytes.HasPrefix(state, []byte("F")) || bytes.HasPrefix(state, []byte("1"))
}

func (c cgroup) processes() []int { return c.members("cgroup.procs") }

// runnable reports whether a thread runs, or waits for a CPU or a disk.
func (c cgroup) runnable() bool {
	threads := "tasks"
	if unified() {
		threads = "cgroup.threads"
	}
	return slices.ContainsFunc(c.members(threads), func(id int) bool {
		status, _ := os.ReadFile(filepath.Join("/proc", strconv.Itoa(id), "status")) // it may have ended
		return bytes.Contains(status, []byte("\nState:\tR")) || bytes.Contains(status, []byte("\nState:\tD"))
	})
}

func (c cgroup) members(file string) []int {
	list, _ := os.ReadFile(filepath.Join(filepath.Dir(c.file("pids.max", "pids.max")), file))
	var pids []int
	for field := range strings.FieldsSeq(string(list)) {
		if pid, _ := strconv.Atoi(field); pid > 0 { // 0 is one in another PID namespace
			pids = append(pids, pid)
		}
	}
	return pids
}

// kill returns once the group has no process. It freezes them first, so that none sees another die and acts on that.
func (c cgroup) kill(ctx context.Context) error {
	_ = c.setFrozen(true) // the group may be gone
	return await(ctx, func() bool {
		pids := c.processes()
		for _, pid := range pids {
			_ = unix.Kill(pid, unix.SIGKILL) // it may have ended
		}
		_ = c.setFrozen(false) // on v1 a frozen process cannot die
		return len(pids) == 0
	})
}

// children lists the groups directly below, in any hierarchy.
func (c cgroup) children() []string {
	var found []string
	for _, dir := range c.dirs() {
		entries, _ := os.ReadDir(dir)
		for _, entry := range entries {
			if entry.IsDir() && !slices.Contains(found, entry.Name()) {
				found = append(found, entry.Name())
			}
		}
	}
	return found
}

// remove deletes an empty group from every hierarchy.
func (c cgroup) remove(ctx context.Context) error {
	for _, dir := range c.dirs() {
		var err error
		// A process stays in its group for a moment after it has left the list.
		_ = await(ctx, func() bool { err = unix.Rmdir(dir); return !errors.Is(err, unix.EBUSY) })
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("remove %s: %w", dir, err)
		}
	}
	return nil
}

func (c cgroup) dirs() []string {
	if unified() {
		return []string{filepath.Join(cgroupRoot, string(c))}
	}
	var dirs []string
	for _, hierarchy := range names(cgroupRoot) {
		dirs = append(dirs, filepath.Join(cgroupRoot, hierarchy, string(c)))
	}
	return dirs
}

func writeControl(path, value string) error {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = file.WriteString(value)
	return errors.Join(err, file.Close())
}
