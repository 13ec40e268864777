package e2e

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/link"
	"github.com/envworker/envworker/sandbox"
)

// stateOf is "" for a session that does not exist.
func stateOf(t *testing.T, stack *rig.Stack, s *rig.Session) string {
	t.Helper()
	sessions, err := stack.Hub.Client.Sessions(t.Context())
	rig.Check(t, err)
	if i := slices.IndexFunc(sessions, func(info link.SessionInfo) bool { return info.ID == s.ID }); i >= 0 {
		return sessions[i].State
	}
	return ""
}

func awaitState(t *testing.T, stack *rig.Stack, s *rig.Session, state string) {
	t.Helper()
	rig.Eventually(t, "the state "+state, func() bool { return stateOf(t, stack, s) == state })
}

func awaitNoRoom(t *testing.T, stack *rig.Stack, reason string) {
	t.Helper()
	rig.Eventually(t, "no room because of "+reason, func() bool {
		workers, _ := stack.Hub.Client.Workers(t.Context())
		return len(workers) == 1 && workers[0].Room == 0 && strings.Contains(workers[0].Reason, reason)
	})
}

func reload(t *testing.T, stack *rig.Stack, config string) {
	t.Helper()
	if !stack.Worker.Reload(config) {
		t.Fatal("the reload failed")
	}
}

const busyLoop = "(until [[ -e /workspace/stop ]]; do :; done; touch /workspace/built) >/dev/null 2>&1 &"

func TestSessionIsFrozenThenStoppedThenDeleted(t *testing.T) {
	t.Parallel()
	const config = "sandbox: {warm: 0}\nlifecycle:\n  freeze_after: 200ms\n"
	stack := rig.NewStack(t, config)
	s := stack.Session(t)
	s.Must("V=kept; echo file | tee f /tmp/f ~/f; sleep 600 >/dev/null & job=$!")
	awaitState(t, stack, s, "frozen")
	s.Expect("kill -0 $job && echo $V", "kept")

	reload(t, stack, config+"  stop_after: 400ms")
	awaitState(t, stack, s, "stopped")
	reload(t, stack, config)
	rig.Contains(t, s.Must("cat f /tmp/f ~/f; echo ${V-gone}"), "was stopped after 400ms without a call", "file\nfile\nfile\ngone")
	s.Expect("echo said once", "said once")

	reload(t, stack, config+"  delete_after: 400ms")
	awaitState(t, stack, s, "")
	rig.Eventually(t, "its files to go", func() bool {
		left, err := os.ReadDir(filepath.Join(stack.Worker.StateDir, "sessions"))
		return err == nil && len(left) == 0
	})
	if _, err := s.Call(t.Context(), rig.BashCall("", "true")); link.TypeOf(err) != link.NotFound {
		t.Errorf("a call: %v", err)
	}
}

func TestBuildCarriesOnBetweenTurnsUpToALimit(t *testing.T) {
	t.Parallel()
	const config = "sandbox: {warm: 0, cpus: 0.3}\nlifecycle:\n  freeze_after: 1s\n"
	stack := rig.NewStack(t, config)
	building, idle := stack.Session(t), stack.Session(t)
	building.Must(busyLoop)
	idle.Must("sleep 1")
	awaitState(t, stack, idle, "frozen")
	if state := stateOf(t, stack, building); state != "running" {
		t.Errorf("the build is %s", state)
	}
	reload(t, stack, config+"  max_background: 500ms")
	awaitState(t, stack, building, "frozen")
	rig.Contains(t, building.Must("touch stop; wait; ls built"), "were paused after 500ms", "built")
}

// starve leaves a worker's sandboxes 1% of a core, as a crowded host might. One might never start with that as its limit.
func starve(t *testing.T, w *rig.Worker) {
	t.Helper()
	var quotas []string
	name := "envworker-" + filepath.Base(sandbox.RunDirOf(w.StateDir))
	for _, pattern := range []string{"/sys/fs/cgroup/" + name + "/*/cpu.max", "/sys/fs/cgroup/cpu/" + name + "/*/cpu.cfs_quota_us"} {
		found, _ := filepath.Glob(pattern) // the patterns are well formed
		quotas = append(quotas, found...)
	}
	if len(quotas) == 0 {
		t.Fatal("no sandbox has a CPU quota")
	}
	for _, quota := range quotas {
		rig.Check(t, os.WriteFile(quota, []byte("1000"), 0))
	}
}

func TestBuildThatIsShortOfCPUIsNotTakenForIdle(t *testing.T) {
	t.Parallel()
	stack := rig.NewStack(t, "sandbox: {warm: 0}\nlifecycle: {freeze_after: 200ms}")
	building, idle := stack.Session(t), stack.Session(t)
	building.Must("while :; do :; done &")
	starve(t, stack.Worker)
	idle.Must("sleep 1")
	awaitState(t, stack, idle, "frozen")
	if state := stateOf(t, stack, building); state != "running" {
		t.Errorf("the build is %s", state)
	}
}

func TestAtCapacityIdleSessionsMakeRoomAndOthersWait(t *testing.T) {
	t.Parallel()
	stack := rig.NewStack(t, "max_sessions: 2\nsandbox: {warm: 0, cpus: 0.3}")
	building, first, second := stack.Session(t), stack.Session(t), stack.Session(t)
	building.Must(busyLoop)
	first.Must("V=first")
	second.Must("V=second")
	for s, want := range map[*rig.Session]string{building: "running", first: "frozen", second: "running"} {
		if state := stateOf(t, stack, s); state != want {
			t.Errorf("a session is %s, and should be %s", state, want)
		}
	}

	busy := second.Begin(rig.BashCall("", "touch begun; until [[ -e stop ]]; do sleep 0.01; done; date +%s%N"))
	second.AwaitFile("begun")
	waiting := first.Begin(rig.BashCall("", "date +%s%N; echo $V"))
	awaitNoRoom(t, stack, "max_sessions")
	second.Tool("write", rig.Input{"file_path": "stop", "content": ""})
	if ended, began := busy().Text(), waiting().Text(); began < ended || !strings.HasSuffix(began, "first\n") {
		t.Errorf("the place was free at %s, and the waiting call gave %s", ended, began)
	}
}

func TestMemoryPressureStopsTheLongestFrozen(t *testing.T) {
	t.Parallel()
	const config = "sandbox: {warm: 0, memory: 512MiB}\nlifecycle: {freeze_after: 200ms}\n"
	stack := rig.NewStack(t, config+"max_memory: 1GiB")
	older, newer := stack.Session(t), stack.Session(t)
	for _, s := range []*rig.Session{older, newer} {
		s.Must("V=kept; head -c 100M /dev/zero >/dev/shm/fill; echo file >f")
		awaitState(t, stack, s, "frozen")
	}
	reload(t, stack, config+"max_memory: 224MiB")
	awaitState(t, stack, older, "stopped")
	newer.Expect("echo $V", "kept")
	rig.Contains(t, older.Must("cat f"), "to free memory", "file")
}

func TestProfilesHaveTheirOwnPoolsMountsVariablesAndSetUp(t *testing.T) {
	t.Parallel()
	data := rig.TempDir(t)
	rig.Check(t, os.WriteFile(filepath.Join(data, "public"), []byte("data"), 0o666))
	rig.Check(t, os.WriteFile(filepath.Join(data, "private"), []byte("root's"), 0o600))
	stack := rig.NewStack(t, `
sandbox: {warm: 1, env: {TEAM: all, KIND: plain}}
profiles:
  data:
    warm: 2
    env: {KIND: data}
    mounts: {/srv/data: `+data+`}
    setup: echo "$SESSION_REPO_URL $KIND" >>cloned
  faulty: {warm: 0, setup: echo no such branch; exit 3}`)
	guests := func(n int) {
		t.Helper()
		rig.Eventually(t, "the pools", func() bool { return len(rig.Processes(stack.Worker.StateDir, "/guest")) == n })
	}
	guests(3)
	s := stack.Session(t, "envworker.profile", "data", "repo-url", "$(touch injected); x")
	s.Expect("cat cloned; ls; echo $TEAM ${SESSION_REPO_URL-unset}", "$(touch injected); x data\ncloned\nall unset")
	s.Expect("cat /srv/data/public; { cat /srv/data/private || touch /srv/data/public; } 2>/dev/null || echo ' only'", "data only")
	guests(4)

	killSandboxes(t, stack)
	rig.Contains(t, s.Must("wc -l <cloned"), "]\n1")
	stack.Session(t).Expect("echo $KIND; ls /srv/data 2>/dev/null; ls", "plain")
	rig.Contains(t, stack.Session(t, "envworker.profile", "faulty").Must("echo on"), "set-up command failed", "no such branch", "\non")

	_, err := stack.Hub.Client.Create(t.Context(), link.CreateRequest{Metadata: map[string]string{"envworker.profile": "../x"}})
	if link.TypeOf(err) != link.Invalid || !strings.Contains(err.Error(), "data, default, faulty") {
		t.Errorf("an unknown profile: %v", err)
	}
}

func TestReloadTakesAllOfAConfigOrNone(t *testing.T) {
	t.Parallel()
	stack := rig.NewStack(t, "sandbox: {warm: 1, env: {EDITION: first}}")
	old := stack.Session(t)
	old.Must("true")
	for _, wrong := range []string{"sandbox: {memory: lots}", "sandbox: {image: /no/such.tar, env: {EDITION: wrong}}",
		"profiles: {data: {image: /no/such.tar}}", "audit: {stdout: true}"} {
		if stack.Worker.Reload(wrong) {
			t.Errorf("it took %s", wrong)
		}
	}
	stack.Session(t).Expect("echo $EDITION", "first")
	reload(t, stack, "sandbox: {warm: 1, env: {EDITION: second}}\ndisabled_tools: [write]")
	stack.Session(t).Expect("echo $EDITION", "second")
	old.Expect("echo $EDITION", "first")
	wantFailure(t, old.Tool("write", rig.Input{"file_path": "f", "content": ""}), "write")
}
