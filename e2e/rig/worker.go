package rig

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/envworker/envworker/sandbox"
)

// Worker is `envworker run` with a state directory of its own. At the end of the test it is purged, and must then have
// left nothing behind.
type Worker struct {
	*Process // the latest
	// Dir holds the config file, so relative paths in it start there.
	Dir, ConfigFile, StateDir string
	Env                       []string

	t T
}

// NewWorker writes the config, to which it adds state_dir, and starts nothing.
func NewWorker(t T, config string, env ...string) *Worker {
	t.Helper()
	dir := TempDir(t)
	w := &Worker{Dir: dir, ConfigFile: filepath.Join(dir, "config.yaml"), StateDir: filepath.Join(dir, "state"), Env: env, t: t}
	w.Configure(config)
	t.Cleanup(w.Purge)
	return w
}

// Configure replaces the config file.
func (w *Worker) Configure(config string) {
	w.t.Helper()
	Check(w.t, os.WriteFile(w.ConfigFile, fmt.Appendf(nil, "state_dir: %s\n%s", w.StateDir, config), 0o600))
}

// Command prepares envworker with this worker's config and variables.
func (w *Worker) Command(args ...string) *exec.Cmd {
	return Command(w.t, w.Env, append([]string{"--config", w.ConfigFile}, args...)...)
}

// Start runs the worker, again if it has ended, and waits until it is ready.
func (w *Worker) Start(flags ...string) *Worker {
	w.t.Helper()
	w.Process = Start(w.t, w.Command(append([]string{"run"}, flags...)...))
	w.Await(`msg=ready`)
	return w
}

// Reload sends SIGHUP with a new config, and reports whether the worker took it.
func (w *Worker) Reload(config string) (taken bool) {
	w.t.Helper()
	w.Configure(config)
	before := len(w.Output())
	w.Signal(syscall.SIGHUP)
	Eventually(w.t, "the reload", func() bool {
		taken = strings.Contains(w.Output()[before:], "msg=reloaded")
		return taken || strings.Contains(w.Output()[before:], "reload failed")
	})
	return taken
}

// Purge kills the worker, runs `envworker purge`, and checks that nothing is left.
func (w *Worker) Purge() {
	w.t.Helper()
	if w.Process != nil {
		w.Kill()
	}
	if _, err := os.Stat(w.StateDir); err != nil {
		return
	}
	if output, err := w.Command("purge", "--yes").CombinedOutput(); err != nil {
		w.t.Errorf("purge: %v: %s", err, output)
	}
	CheckClean(w.t, w.StateDir)
}

// CheckClean fails the test if a state directory still has a process, mount, loop device, cgroup or run directory.
func CheckClean(t T, stateDir string) {
	t.Helper()
	var left []string
	Eventually(t, "the clean-up", func() bool { // of a killed worker's daemon, which ends a moment after it
		left = Traces(stateDir)
		return len(Processes(stateDir, sandbox.DaemonName)) == 0
	})
	if len(left) > 0 {
		if left = Traces(stateDir); len(left) > 0 {
			t.Errorf("left behind:\n%s", strings.Join(left, "\n"))
		}
	}
}

// Traces lists what a state directory has on the host, each as "KIND NAME": process, mount, loop, cgroup, lease or run.
func Traces(stateDir string) (traces []string) {
	run := sandbox.RunDirOf(stateDir)
	name := "envworker-" + filepath.Base(run)
	for _, pid := range Processes(stateDir, "") {
		traces = append(traces, fmt.Sprint("process ", pid, " ", strings.TrimSpace(proc(pid, "comm"))))
	}
	for line := range strings.Lines(proc(os.Getpid(), "mountinfo")) {
		if target := strings.Fields(line)[4]; strings.HasPrefix(target, run) || strings.HasPrefix(target, stateDir+"/") {
			traces = append(traces, "mount "+target)
		}
	}
	each := func(pattern string, found func(path string)) {
		paths, _ := filepath.Glob(pattern) // the patterns are well formed
		for _, path := range paths {
			found(path)
		}
	}
	each("/sys/block/loop*/loop/backing_file", func(path string) {
		if file, _ := os.ReadFile(path); strings.HasPrefix(string(file), stateDir+"/") {
			traces = append(traces, "loop "+strings.TrimSpace(string(file)))
		}
	})
	for _, parent := range []string{"/sys/fs/cgroup/" + name, "/sys/fs/cgroup/*/" + name} {
		for _, pattern := range []string{parent + "/cgroup.procs", parent + "/*/cgroup.procs"} {
			each(pattern, func(path string) { traces = append(traces, "cgroup "+filepath.Dir(path)) })
		}
	}
	each(filepath.Join(filepath.Dir(run), "ids", "*"), func(path string) {
		if holder, _ := os.Readlink(path); strings.HasPrefix(holder, run) {
			traces = append(traces, "lease "+path)
		}
	})
	each(run, func(path string) { traces = append(traces, "run "+path) })
	return traces
}

// Processes returns the IDs of a state directory's containerd, shims and sandboxed processes whose program's path ends
// in suffix: sandbox.DaemonName, "envworker-shim", "/guest", or "" for all.
func Processes(stateDir, suffix string) (pids []int) {
	run := sandbox.RunDirOf(stateDir)
	name := "envworker-" + filepath.Base(run)
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		command := proc(pid, "cmdline")
		program, _, _ := strings.Cut(command, "\x00")
		ours := program == sandbox.DaemonName && strings.Contains(command, run) ||
			strings.Contains(command, "\x00-namespace\x00"+name+"\x00") || strings.Contains(proc(pid, "cgroup"), "/"+name+"/")
		if ours && command != "" && strings.HasSuffix(program, suffix) {
			pids = append(pids, pid)
		}
	}
	return pids
}

// Memory returns a field of a process's status or smaps_rollup, such as VmHWM or Pss, in bytes.
func Memory(pid int, field string) (bytes int64) {
	_, value, _ := strings.Cut(proc(pid, "status")+proc(pid, "smaps_rollup"), "\n"+field+":")
	_, _ = fmt.Sscan(value, &bytes) // a process that has gone has none
	return bytes << 10
}

// proc reads a file of a process, which may have gone.
func proc(pid int, file string) string {
	data, _ := os.ReadFile(filepath.Join("/proc", strconv.Itoa(pid), file))
	return string(data)
}
