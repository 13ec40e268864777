package e2e

import (
	"bytes"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/link"
	"github.com/envworker/envworker/sandbox"
	"github.com/envworker/envworker/tools"
)

// killOwn ends those of the stack's processes whose program has that name, and waits until they have gone.
func killOwn(t *testing.T, stack *rig.Stack, name string) {
	t.Helper()
	pids := rig.Processes(stack.Worker.StateDir, name)
	if len(pids) == 0 {
		t.Fatalf("there is no %s", name)
	}
	for _, pid := range pids {
		_ = syscall.Kill(pid, syscall.SIGKILL) // a warm one may have gone
	}
	rig.Eventually(t, "the end of "+name, func() bool {
		return !slices.ContainsFunc(rig.Processes(stack.Worker.StateDir, name), func(pid int) bool { return slices.Contains(pids, pid) })
	})
}

// killSandboxes returns once the worker has noticed. It asks for the sessions, since the hub's count of those awake lags.
func killSandboxes(t *testing.T, stack *rig.Stack) {
	t.Helper()
	killOwn(t, stack, "/guest")
	rig.Eventually(t, "the worker to notice", func() bool {
		sessions, _ := stack.Hub.Client.Sessions(t.Context())
		return len(sessions) > 0 && !slices.ContainsFunc(sessions, func(info link.SessionInfo) bool { return info.State != "stopped" })
	})
}

const untilGo = "echo x >>count; touch begun; until [[ -e go ]]; do sleep 0.01; done; echo finished"

func TestKilledOrUpgradedWorkerTakesItsSandboxesBack(t *testing.T) {
	t.Parallel()
	stack := rig.NewStack(t, "sandbox: {warm: 1}\nlifecycle: {freeze_after: 200ms}")
	w, busy, frozen := stack.Worker, stack.Session(t), stack.Session(t)
	frozen.Must("V=kept; sleep 600 >/dev/null & job=$!")
	answered := busy.Begin(rig.BashCall("answered", "echo $RANDOM$RANDOM"))().Text()
	inFlight := busy.Begin(rig.BashCall("in-flight", untilGo))
	busy.AwaitFile("begun")
	awaitState(t, stack, frozen, "frozen")

	// Bytes after the end of a program change its version, and nothing else.
	upgraded := rig.TempDir(t)
	for _, name := range []string{"envworker", "envworker-guest", "envworker-shim"} {
		program, err := os.ReadFile(filepath.Join(filepath.Dir(rig.Binary(t)), name))
		rig.Check(t, err)
		syscall.ForkLock.RLock() // a child forked now would hold the file open for writing
		err = os.WriteFile(filepath.Join(upgraded, name), append(program, 0), 0o755)
		syscall.ForkLock.RUnlock()
		rig.Check(t, err)
	}
	w.Kill()
	cmd := w.Command("run")
	cmd.Path = filepath.Join(upgraded, "envworker")
	w.Process = rig.Start(t, cmd)

	busy.Tool("write", rig.Input{"file_path": "go", "content": ""})
	if result := inFlight(); result.IsError || result.Text() != "finished\n" {
		t.Errorf("the call in flight gave %s", result.Text())
	}
	busy.Expect("cat count", "x")
	if again := busy.Begin(rig.BashCall("answered", "echo $RANDOM$RANDOM"))().Text(); again != answered {
		t.Errorf("the result was %s, and is now %s", answered, again)
	}
	frozen.Expect("kill -0 $job && echo $V", "kept")
	writeRunRead(t, stack.Session(t))
	if versions, _ := os.ReadDir(filepath.Join(w.StateDir, "bin")); len(versions) != 2 {
		t.Errorf("the versions are %v", versions)
	}
}

func TestSetUpCommandRunsOnceAndFirstThroughARestart(t *testing.T) {
	t.Parallel()
	signals := rig.TempDir(t)
	stack := rig.NewStack(t, "sandbox: {warm: 0, mounts: {/signals: "+signals+"}, "+
		"setup: 'echo begun >>steps; until test -e /signals/go; do sleep 0.01; done; sleep 0.5; echo done >>steps'}")
	first := stack.Session(t).Begin(rig.BashCall("", "cat steps"))
	rig.Eventually(t, "the set-up command", func() bool { return len(rig.Processes(stack.Worker.StateDir, "sleep")) > 0 })
	stack.Worker.Kill()
	stack.Worker.Start()
	rig.Check(t, os.WriteFile(filepath.Join(signals, "go"), nil, 0o644))
	if got := first().Text(); got != "begun\ndone\n" {
		t.Errorf("the first call gave %s", got)
	}
}

func TestDeathOfContainerdAShimOrAGuest(t *testing.T) {
	t.Parallel()
	stack := rig.NewStack(t, "sandbox: {warm: 0}")
	s := stack.Session(t)
	s.Must("V=kept; echo file >f")
	killOwn(t, stack, sandbox.DaemonName)
	s.Expect("echo $V", "kept")
	writeRunRead(t, stack.Session(t))

	for i, victim := range []string{"/guest", "envworker-shim"} {
		call := rig.BashCall(fmt.Sprint("cut", i), untilGo)
		inFlight := s.Begin(call)
		s.AwaitFile("begun")
		killOwn(t, stack, victim)
		wantFailure(t, inFlight(), "may have run in part", "Files are kept", "variables")
		wantFailure(t, s.Begin(call)(), "may have run in part")
		s.Expect("cat f count; rm count begun; echo ${V-gone}", "file\nx\ngone")
	}
}

func TestBundleThatAKilledWorkerLeftHalfWrittenIsRemoved(t *testing.T) {
	t.Parallel()
	w := rig.NewStack(t, "sandbox: {warm: 0}").Worker
	w.Kill()
	whole := filepath.Join(sandbox.RunDirOf(w.StateDir), "ca-0123.pem")
	for _, path := range []string{whole, whole + ".DRAFT"} {
		rig.Check(t, os.WriteFile(path, nil, 0o644))
	}
	w.Start()
	if left, _ := filepath.Glob(whole + "*"); !slices.Equal(left, []string{whole}) {
		t.Errorf("left: %v", left)
	}
}

func TestFilesOutlastAReboot(t *testing.T) {
	t.Parallel()
	stack := rig.NewStack(t, "sandbox: {warm: 0}")
	w, s := stack.Worker, stack.Session(t)
	s.Must("echo file >f")
	inFlight := s.Begin(rig.BashCall("cut", untilGo))
	s.AwaitFile("begun")

	// A reboot ends every process, empties /run and changes the boot's ID.
	w.Kill()
	rig.Eventually(t, "the end of containerd", func() bool { return len(rig.Processes(w.StateDir, sandbox.DaemonName)) == 0 })
	killOwn(t, stack, "")
	rig.Check(t, os.RemoveAll(sandbox.RunDirOf(w.StateDir)))
	path := filepath.Join(w.StateDir, "sessions", s.ID, "session.json")
	record, err := os.ReadFile(path)
	rig.Check(t, err)
	rig.Check(t, os.WriteFile(path, bytes.ReplaceAll(record, []byte(sandbox.BootID()), []byte("earlier")), 0o600))

	w.Start()
	wantFailure(t, inFlight(), "host restarted", "may have run", "not run again")
	s.Expect("cat f count", "file\nx")
}

func TestRunningCallIsOnDiskIfTheHostCrashes(t *testing.T) {
	t.Parallel()
	stack, _ := onSmallDisk(t, "sandbox: {warm: 0}")
	s := stack.Session(t)
	inFlight := s.Begin(rig.BashCall("cut", untilGo))
	s.AwaitFile("begun")

	var journal string
	// The kernel would write it by itself after 30 seconds.
	for began := time.Now(); time.Since(began) < 20*time.Second && !strings.Contains(journal, `"cut"`); {
		time.Sleep(500 * time.Millisecond)
		journal = journalAfterCrash(t, stack.Worker, s.ID)
	}
	rig.Contains(t, journal, `"cut"`)
	s.Tool("write", rig.Input{"file_path": "go", "content": ""})
	inFlight()
}

func TestCallIsOnDiskBeforeItReachesAnotherHost(t *testing.T) {
	t.Parallel()
	reached := make(chan struct{})
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { reached <- struct{}{} }))
	defer server.Close()
	stack, _ := onSmallDisk(t, fmt.Sprintf("sandbox: {warm: 0, network: {allow: [%q], hosts: {site.example: 127.0.0.1}}}",
		strings.Replace(server.Listener.Addr().String(), "127.0.0.1", "site.example", 1)))
	url := strings.Replace(server.URL, "127.0.0.1", "site.example", 1)
	s := stack.Hub.Create(t, link.CreateRequest{Tools: []byte(`[{"type": "agent_toolset_20260401"}]`)})
	for _, call := range []tools.Call{
		rig.BashCall("inside", "curl -s "+url),
		{ID: "outside", Name: "web_fetch", Input: []byte(`{"url": "` + url + `"}`)},
	} {
		inFlight := s.Begin(call)
		select {
		case <-reached:
		case <-time.After(rig.Patience):
			t.Fatalf("the server was not reached: %s", inFlight().Text())
		}
		stack.Worker.Signal(syscall.SIGSTOP)
		journal := journalAfterCrash(t, stack.Worker, s.ID)
		stack.Worker.Signal(syscall.SIGCONT)
		rig.Contains(t, journal, `"`+call.ID+`"`)
		inFlight()
	}
}

// journalAfterCrash reads a copy of the device under a worker from onSmallDisk. That lacks what is only in the page
// cache, which the kernel keeps there for 30 seconds.
func journalAfterCrash(t *testing.T, w *rig.Worker, session string) string {
	crash := exec.Command("sh", "-c", `cp disk crashed; e2fsck -y -E journal_only crashed; debugfs -R "cat $0" crashed`,
		"/state/sessions/"+session+"/journal.jsonl")
	crash.Dir = filepath.Join(w.StateDir, "..", "..")
	journal, _ := rig.Run(t, crash)
	return journal
}

func TestDamagedDiskIsRepaired(t *testing.T) {
	t.Parallel()
	stack := rig.NewStack(t, "sandbox: {warm: 0, disk: 64MiB}")
	damaged, blank := stack.Session(t), stack.Session(t)
	damaged.Must("echo file >f")
	blank.Must("true")
	killSandboxes(t, stack)
	disk := func(s *rig.Session) string { return filepath.Join(stack.Worker.StateDir, "sessions", s.ID, "disk.img") }
	if output, code := rig.Run(t, exec.Command("debugfs", "-w", "-R", "set_bg 0 checksum 1", disk(damaged))); code != 0 {
		t.Fatal(output)
	}
	rig.Contains(t, damaged.Must("cat f; echo more | tee g"), "file\nmore")
	// A crash of the host can leave a file that was never written out.
	rig.Check(t, os.Truncate(disk(blank), 0))
	writeRunRead(t, blank)
}

func TestStalledGuestCostsOnlyItsOwnSession(t *testing.T) {
	t.Parallel()
	stack := rig.NewStack(t, "sandbox: {warm: 0}\nlifecycle: {max_background: 1s}")
	stalled, neighbour := stack.Session(t), stack.Session(t)
	stalled.Must("echo file >f")
	for _, pid := range rig.Processes(stack.Worker.StateDir, "/guest") {
		_ = syscall.Kill(pid, syscall.SIGSTOP) // the trial sandbox may have gone
	}
	stuck := stalled.Begin(rig.BashCall("", "true # "+strings.Repeat("too much for the socket ", 100_000)))
	writeRunRead(t, neighbour)
	wantFailure(t, stuck(), "did not answer", "Files are kept")
	stalled.Expect("cat f", "file")
}

func TestDrainGivesCallsTimeAndLeavesTheSandboxes(t *testing.T) {
	t.Parallel()
	stack := rig.NewStack(t, "drain: 100ms\nsandbox: {warm: 1}")
	w, quick, slow := stack.Worker, stack.Session(t), stack.Session(t)
	quick.Must("V=kept")
	overdue := slow.Begin(rig.BashCall("", "echo so far; "+untilGo))
	slow.AwaitFile("begun")
	w.Signal(syscall.SIGTERM)
	wantFailure(t, overdue(), "so far", "shutting down")
	if code := w.Wait(); code != 0 {
		t.Errorf("exit code %d", code)
	}
	if guests := rig.Processes(w.StateDir, "/guest"); len(guests) != 2 {
		t.Errorf("%d guests are left for 2 sessions", len(guests))
	}
	w.Configure("drain: 1h")
	w.Start()

	slow.Must("rm count begun")
	inFlight, inTime := slow.Begin(rig.BashCall("", untilGo)), quick.Begin(rig.BashCall("", untilGo))
	slow.AwaitFile("begun")
	quick.AwaitFile("begun")
	w.Signal(syscall.SIGTERM)
	w.Await("draining")
	late := quick.Begin(rig.BashCall("", "echo $V"))
	operate(t, w, "shell", quick.ID, "--", "touch", "go")
	if got := inTime().Text(); got != "finished\n" {
		t.Errorf("the quick call gave %s", got)
	}

	// A second signal does not wait, and loses nothing.
	w.Stop()
	w.Start()
	if got := late().Text(); got != "kept\n" {
		t.Errorf("the call that came during the drain gave %s", got)
	}
	slow.Tool("write", rig.Input{"file_path": "go", "content": ""})
	if got := inFlight().Text(); got != "finished\n" {
		t.Errorf("the call in flight gave %s", got)
	}
}

func TestStateDirectoryHasOneWorkerAndAKnownFormat(t *testing.T) {
	t.Parallel()
	stack := rig.NewStack(t, "sandbox: {warm: 0}")
	w, s := stack.Worker, stack.Session(t)
	s.Must("true")
	for _, args := range [][]string{{"run"}, {"purge", "--yes"}} {
		output, _ := rig.Run(t, w.Command(args...))
		rig.Contains(t, output, fmt.Sprint("in use by process ", w.PID))
	}
	w.Stop()
	rig.Check(t, os.WriteFile(filepath.Join(w.StateDir, "sessions", s.ID, "session.json"), []byte(`{"version": 2}`), 0o600))
	output, _ := rig.Run(t, w.Command("run"))
	rig.Contains(t, output, "has format 2", "newer envworker")
}
