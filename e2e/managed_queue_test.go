package e2e

import (
	"bytes"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/e2e/standin"
	"github.com/envworker/envworker/tools"
)

const managedNoPool = "sandbox: {warm: 0}\n"

// managedLeaseCases must hold however the service behaves where its documentation is silent.
var managedLeaseCases = managedCases{
	"a stolen lease stops the command, and its call does not run again": func(t *testing.T, m *managedRig) {
		s := m.session(t, standin.Spec{})
		call := s.running("")
		s.StealLease()
		m.worker.Await(`gave up a work item" session=` + s.ID)
		if work := s.Work(); !call.Open() || work.Stops > 0 {
			t.Errorf("the worker went on with an item that it had lost: %+v", work)
		}
		s.Queue()
		s.fails(call, "cancelled")
		s.expect("cat runs", "x")
	},
	"a second delivery joins the running command": func(t *testing.T, m *managedRig) {
		s := m.session(t, standin.Spec{})
		call := s.running("echo done")
		s.Queue()
		s.await(standin.Active)
		s.result(s.beside("touch go"))
		s.result(call) // cancelled, if a heartbeat came between the two deliveries
		s.expect("cat runs", "x")
	},
	"an expired token is survived, and the item is given back on request": func(t *testing.T, m *managedRig) {
		s := m.session(t, standin.Spec{})
		s.expect("echo hi", "hi")
		s.ExpireTokens()
		call := s.running("")
		s.RequestStop()
		s.fails(call, "cancelled")
		s.await(standin.Stopped)
		s.EndTurn()
		s.expect("cat runs", "x")
	},
	"a heartbeat that a proxy refuses, or whose reply is lost, costs nothing": func(t *testing.T, m *managedRig) {
		s := m.session(t, standin.Spec{})
		call := s.running("echo done")
		beats := s.Work().Heartbeats
		m.Inject(standin.Fault{Route: standin.Heartbeat, ID: s.ID, Status: http.StatusNotFound, Proxy: true, Times: 1})
		m.Inject(standin.Fault{Route: standin.Heartbeat, ID: s.ID, LoseReply: true, Times: 1})
		rig.Eventually(t, "more heartbeats", func() bool { return s.Work().Heartbeats >= beats+2 })
		s.result(s.beside("touch go"))
		if s.gives(call, "done"); s.Work().Deliveries != 1 {
			t.Errorf("got %+v, want one delivery", s.Work())
		}
	},
}

// Each of these needs a service and a worker of its own.
func TestManagedQueue(t *testing.T) {
	t.Parallel()
	cases := managedCases{
		"polls only with room, and stops no item early": managedPollsOnlyWithRoom,
		"a turn that waits for others takes no room":    managedWaitingTakesNoRoom,
		"leaves new calls to the item's new holder":     managedLeavesMovedItem,
		"slows down at a rate limit":                    managedSlowsDown,
		"heartbeats outlast a slow start":               managedHeartbeatsOutlastSlowStart,
		"resumes items that are never queued again":     managedResumesAfterKill,
		"drains, and takes a new key":                   managedDrainsAndReloads,
	}
	for name, options := range map[string]standin.Options{
		"usual":          {},
		"without tokens": {NoSecret: true, EarlyEmptyPoll: true, AcceptOldHeartbeat: true, NeverRequeue: true, QuietCalls: true},
		"fenced":         {FenceTokens: true, PollStartsLease: true},
	} {
		options.LeaseSeconds = 6
		cases[name] = func(t *testing.T, _ *managedRig) {
			m := newManagedRig(t, options, managedNoPool).start()
			if options.NoSecret {
				s := m.session(t, standin.Spec{Stores: []*standin.Store{m.NewStore("notes", nil)}})
				rig.Contains(t, s.output("true"), "/mnt/memory/notes is not loaded or saved", "no token")
			}
			managedLeaseCases.run(t, m)
		}
	}
	cases.run(t, nil)
}

func managedPollsOnlyWithRoom(t *testing.T, _ *managedRig) {
	metrics := rig.FreeAddress(t)
	m := newManagedRig(t, standin.Options{}, managedNoPool+"max_sessions: 2\nmetrics: {listen: '"+metrics+"'}")
	m.worker.Start("--worker-id", "by-flag") // which keeps idle items for a minute
	first, second, third := m.session(t, standin.Spec{}), m.session(t, standin.Spec{}), m.session(t, standin.Spec{})
	firstCall, secondCall := first.running("echo one"), second.running("echo two")
	thirdCall, polls := third.bash("echo three"), m.Count(standin.Poll)

	response, err := http.Get("http://" + metrics + "/metrics")
	rig.Check(t, err)
	defer response.Body.Close()
	page, _ := io.ReadAll(response.Body)
	rig.Contains(t, string(page), "envworker_queue_depth 1\n")

	first.result(first.beside("sleep 1; touch go"))
	first.gives(firstCall, "one")
	if work := first.Work(); m.Count(standin.Poll) != polls || work.Stops+second.Work().Stops > 0 || work.Worker != "by-flag" {
		t.Errorf("%d polls without room, with %+v and %+v", m.Count(standin.Poll)-polls, work, second.Work())
	}
	first.EndTurn() // between turns, it takes no room
	third.gives(thirdCall, "three")
	second.result(second.beside("touch go"))
	second.gives(secondCall, "two")
}

func managedWaitingTakesNoRoom(t *testing.T, _ *managedRig) {
	m := newManagedRig(t, standin.Options{NeverRequeue: true}, managedNoPool+"max_sessions: 1").start()
	asking, calling, other := m.session(t, standin.Spec{}), m.session(t, standin.Spec{}), m.session(t, standin.Spec{})
	asking.expect("v=shell", tools.NoOutput)
	gated := asking.Start(standin.Use{Name: "bash", Input: rig.Input{"command": "echo $v"}, Permission: "ask"})
	calling.Start(standin.Use{Name: "get_weather"})
	other.expect("echo hi", "hi")
	m.worker.Stop()
	if asking.Work().Stops+calling.Work().Stops > 0 {
		t.Errorf("an item was stopped in mid-turn: %+v, %+v", asking.Work(), calling.Work())
	}
	m.start()
	gated.Confirm(true)
	asking.gives(gated, "shell")
}

func managedLeavesMovedItem(t *testing.T, _ *managedRig) {
	m := newManagedRig(t, standin.Options{LeaseSeconds: 300}, managedNoPool)
	m.worker.Start()
	const command = "echo x >> runs"
	for _, move := range []func(*managedSession) *standin.Call{
		func(s *managedSession) *standin.Call {
			s.EndTurn()
			s.StealLease()
			return s.bash(command)
		},
		func(s *managedSession) *standin.Call {
			s.StealLease()
			s.Emit("user.message", nil)
			return s.bash(command)
		},
		func(s *managedSession) *standin.Call {
			call := s.Start(standin.Use{Name: "bash", Input: rig.Input{"command": command}, Permission: "ask"})
			s.StealLease()
			call.Confirm(true)
			return call
		},
	} {
		s := m.session(t, standin.Spec{})
		s.expect(command, tools.NoOutput)
		call := move(s)
		if m.worker.Await(`gave up a work item" session=` + s.ID); !call.Open() {
			t.Fatal("the worker answered a call of an item that it had lost")
		}
		call.Answer(tools.Errorf("from the other worker"))
		s.EndTurn()
		s.Queue()
		if runs := s.output("wc -l runs"); !strings.Contains(runs, "1 runs") {
			t.Errorf("the call ran on both workers: %q", runs)
		}
	}
}

func managedSlowsDown(t *testing.T, _ *managedRig) {
	m := newManagedRig(t, standin.Options{EarlyEmptyPoll: true}, managedNoPool)
	m.Inject(standin.Fault{Route: standin.Poll, Status: http.StatusBadGateway, Times: 2})
	m.start().worker.Await("polling Managed Agents")

	// The clock starts before the 429 is sent, so a busy machine can only make the times longer.
	began := time.Now()
	managedAwaitHits(t, m.Inject(standin.Fault{Route: standin.Poll, Status: http.StatusTooManyRequests, RetryAfter: 3 * time.Second, Times: 1}), 1)
	after := m.Inject(standin.Fault{Route: standin.Poll})
	for hits, least := range []time.Duration{3 * time.Second, 4900 * time.Millisecond} {
		if managedAwaitHits(t, after, hits+1); time.Since(began) < least {
			t.Errorf("poll %d came %v after a 429", hits+1, time.Since(began))
		}
	}
	m.session(t, standin.Spec{}).expect("echo hi", "hi")
}

func managedHeartbeatsOutlastSlowStart(t *testing.T, _ *managedRig) {
	m := newManagedRig(t, standin.Options{LeaseSeconds: 6, NeverRequeue: true}, "sandbox: {warm: 0, setup: sleep 7}").start()
	s := m.session(t, standin.Spec{})
	call := s.bash("sleep 7; echo done")
	s.await(standin.Active)
	fault := m.Inject(standin.Fault{Route: standin.Heartbeat, Status: http.StatusServiceUnavailable, Times: 1})
	if s.gives(call, "done"); fault.Hits() != 1 || s.Work().Heartbeats < 4 {
		t.Errorf("%d refused heartbeats, with %+v", fault.Hits(), s.Work())
	}
}

func managedResumesAfterKill(t *testing.T, _ *managedRig) {
	m := newManagedRig(t, standin.Options{NeverRequeue: true, LeaseSeconds: 120}, managedNoPool).start()
	notes := m.NewStore("notes", map[string]string{"/old": "1"})
	running, unposted, acked, interrupted := m.session(t, standin.Spec{Stores: []*standin.Store{notes}}),
		m.session(t, standin.Spec{}), m.session(t, standin.Spec{}), m.session(t, standin.Spec{})
	archived := m.session(t, standin.Spec{})
	archived.expect("echo hi", "hi")
	archived.finish()
	runningCall := running.running("mv /mnt/memory/notes/{old,new}; echo done")
	interrupted.running("")
	faults := []*standin.Injected{
		m.Inject(standin.Fault{Route: standin.SendEvents, ID: unposted.ID, Status: http.StatusInternalServerError}),
		m.Inject(standin.Fault{Route: standin.Heartbeat, ID: acked.ID, Delay: rig.Patience}),
	}
	unpostedCall, ackedCall := unposted.bash("echo x >> runs; echo stored"), acked.bash("echo first")
	for _, fault := range faults {
		managedAwaitHits(t, fault, 1)
	}
	m.worker.Kill()
	for _, fault := range faults {
		fault.Lift()
	}
	interrupted.Interrupt()
	archived.Archive()

	m.start()
	running.result(running.beside("touch go"))
	running.gives(runningCall, "done")
	managedHolds(t, notes, map[string]string{"/new": "1"})
	unposted.gives(unpostedCall, "stored")
	acked.gives(ackedCall, "first")
	interrupted.await(standin.Stopped) // this service would not queue a message that crossed the stop
	for _, s := range []*managedSession{running, unposted, interrupted} {
		s.expect("cat runs", "x")
	}
	if work := running.Work(); work.Deliveries != 1 {
		t.Errorf("got %+v, want one delivery", work)
	}
	rig.Eventually(t, "the worker to find that a session without an item has ended", func() bool {
		_, ended := m.hasEnded(t, archived.ID)
		return ended
	})

	// After a crash of the host the journal may lack a call that ran, so an open one is not run. The claims are made to
	// look as they would then.
	m.worker.Kill()
	unsure := acked.bash("touch again")
	claims, _ := filepath.Glob(filepath.Join(m.worker.StateDir, "drivers/managed-claims/*"))
	for _, path := range claims {
		claim, err := os.ReadFile(path)
		rig.Check(t, err)
		rig.Check(t, os.WriteFile(path, bytes.Replace(claim, []byte(`"boot":"`), []byte(`"boot":"earlier`), 1), 0o600))
	}
	m.start()
	acked.fails(unsure, "may have run")
	acked.expect("ls; echo listed", "listed")
}

func managedDrainsAndReloads(t *testing.T, _ *managedRig) {
	const config = managedNoPool + "drain: 8s\nmanaged: {key: {file: key}}"
	m := newManagedRig(t, standin.Options{NeverRequeue: true, LeaseSeconds: 12}, config, "ANTHROPIC_ENVIRONMENT_KEY=overridden")
	writeKey := func(key string) {
		rig.Check(t, os.WriteFile(filepath.Join(m.worker.Dir, "key"), []byte("\ufeff"+key+"\r\n"), 0o600))
	}
	writeKey(standin.Key)
	m.worker.Start()
	if writeKey("mistyped"); m.worker.Reload(config) {
		t.Error("the worker took a key that the service refuses")
	}
	notes := m.NewStore("notes", nil)
	idle := m.session(t, standin.Spec{Stores: []*standin.Store{notes}})
	idle.expect("(until [ -e /workspace/go ]; do sleep 0.05; done; echo late > /mnt/memory/notes/job) & v=shell", tools.NoOutput)
	idle.EndTurn()
	m.SetKey("the-next-key")
	if writeKey("the-next-key"); !m.worker.Reload(config) {
		t.Fatal("the worker refused the new key")
	}

	quick, slow, late := m.session(t, standin.Spec{}), m.session(t, standin.Spec{}), m.session(t, standin.Spec{})
	quickCall, slowCall := quick.running("echo done"), slow.running("")
	release := func(s *managedSession) {
		output, code := rig.Run(t, m.worker.Command("cp", m.worker.ConfigFile, s.ID+":/workspace/go"))
		if code != 0 {
			t.Fatal(output)
		}
	}
	beats := slow.Work().Heartbeats
	m.worker.Signal(syscall.SIGTERM)
	m.worker.Await("draining")
	release(quick)
	release(idle)
	quick.gives(quickCall, "done")
	heldBack, lateCall := quick.bash("echo next"), late.bash("echo late")
	slow.fails(slowCall, "shutting down")
	if code := m.worker.Wait(); code != 0 || slow.Work().Heartbeats == beats || !heldBack.Open() || !lateCall.Open() {
		t.Errorf("exit code %d, with %+v; calls open: %v, %v", code, slow.Work(), heldBack.Open(), lateCall.Open())
	}
	quick.HoldLease() // however long the next start takes
	managedHolds(t, notes, map[string]string{"/job": "late\n"})
	if idle.Work().State != standin.Stopped || quick.Work().Stops > 0 {
		t.Errorf("between turns: %+v; in a turn: %+v", idle.Work(), quick.Work())
	}

	m.worker.Start()
	quick.gives(heldBack, "next")
	late.gives(lateCall, "late")
	idle.expect("echo $v", "shell")
}

func TestManagedStartUpSaysWhatIsWrong(t *testing.T) {
	t.Parallel()
	m := newManagedRig(t, standin.Options{}, managedNoPool)
	for given, want := range map[string]string{
		"ANTHROPIC_ENVIRONMENT_KEY=wrong":      "the environment key was refused for env_standin",
		"--environment-key=wrong":              "the environment key was refused",
		"--environment-id=env_other":           "check its ID",
		"--environment-id=../other":            "the environment ID",
		"--base-url=" + m.URL + "/v1":          "check its ID, the base URL",
		"ANTHROPIC_BASE_URL=api.example.com":   "the base URL must be like",
		"ANTHROPIC_ENVIRONMENT_KEY=":           "needs its key",
		"ANTHROPIC_ENVIRONMENT_KEY=two\nlines": "one line",
		"ANTHROPIC_ENVIRONMENT_ID=":            "no environment",
		"ANTHROPIC_WORK_ID=work_1":             "polls for items itself",
		"--session-id=sesn_1":                  "polls for items itself",
		"--workdir=.":                          "sandbox.mounts",
		"--on-work=./spawn.sh":                 "sandbox.setup",
		"--unrestricted-paths":                 "already reach everything in the sandbox",
		"--max-idle=-1s":                       "must not be negative",
	} {
		command := m.worker.Command("run", "--workdir=/workspace", "--on-work=in-process", "--log-format=json")
		if strings.HasPrefix(given, "--") {
			command.Args = append(command.Args, given)
		} else {
			command.Env = append(command.Env, given)
		}
		if output, code := rig.Run(t, command); code != 1 || !strings.Contains(output, want) || strings.Contains(output, standin.Key) {
			t.Errorf("%s: exit code %d and %q, want %q", given, code, output, want)
		}
	}
}
