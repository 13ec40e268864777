//go:build soak

package e2e

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/internal/linktest"
	"github.com/envworker/envworker/sandbox"
)

var (
	soakSessions = flag.Int("soak.sessions", 200, "the size: each session makes 50 calls, and five sessions bring three faults")
	soakSeed     = flag.Uint64("soak.seed", 1, "decides the calls, the faults, and the calls at which those strike")
)

const (
	soakCalls = 50 // in each session
	// There are more agents than places, so sessions are frozen and woken all the time.
	soakAgents, soakPlaces = 12, 8
)

// soak is one run. Agents make the calls, and the test's own goroutine strikes.
type soak struct {
	*rig.Stack
	t       *testing.T
	ctx     context.Context
	relay   *linktest.Relay // between the worker and the hub
	site    string          // a server's host and port, which sandboxes and web_fetch may reach
	random  *rand.Rand      // the striker's
	moments map[int64]bool  // the numbers of the calls that a fault comes with
	due     chan struct{}

	sent    atomic.Int64
	damaged atomic.Bool // a fault has struck that can cost a sandbox

	mu     sync.Mutex
	visits map[string]int // to the site, by path
	tally  map[string]int
}

// soakFault reports false if there is nothing to strike just now.
type soakFault struct {
	name   string
	strike func(*soak) bool
}

var (
	soakCut = soakFault{"cut the link", func(s *soak) bool {
		workers, _ := s.Hub.Client.Workers(s.ctx)
		s.relay.Cut()
		return len(workers) > 0
	}}
	// No sandbox may notice these.
	soakRestarts = []soakFault{
		{"kill the worker", func(s *soak) bool { s.Worker.Kill(); return s.restart() }},
		{"kill the worker, and again as it starts", func(s *soak) bool {
			s.Worker.Kill()
			starting := rig.Start(s.t, s.Worker.Command("run"))
			s.pause(400 * time.Millisecond)
			starting.Kill()
			return s.restart()
		}},
		{"drain the worker", func(s *soak) bool {
			if code := s.Worker.Stop(); code != 0 {
				s.t.Errorf("the worker drained with exit code %d", code)
			}
			return s.restart()
		}},
		{"kill the hub", func(s *soak) bool { s.Hub.Kill(); s.Hub.Start(); return true }},
	}
	soakDamage = []soakFault{
		{"kill containerd", func(s *soak) bool { return s.kill(sandbox.DaemonName) }},
		{"kill a shim", func(s *soak) bool { return s.kill("envworker-shim") }},
		{"kill a guest", func(s *soak) bool { return s.kill("/guest") }},
	}
)

func TestSoak(t *testing.T) {
	began := time.Now()
	s := newSoak(t)
	// A first session of each profile lets all that is made once be made.
	for n := range 2 {
		s.agent(-1 - n).live(true)
	}
	before := s.settle()
	s.sent.Store(0)

	// The first quarter must cost no call. In the last the worker and the hub live on, or a restart would hide their leaks.
	quarter := max(*soakSessions*3/5/4, 1)
	faults := slices.Concat(
		s.deal(quarter, soakRestarts, soakCut), s.deal(2*quarter, slices.Concat(soakRestarts, soakDamage), soakCut), s.deal(quarter, soakDamage, soakCut))
	for _, n := range s.random.Perm(*soakSessions * soakCalls)[:len(faults)] {
		s.moments[int64(n+1)] = true
	}
	agents, next := make([]*soakAgent, *soakSessions), atomic.Int64{}
	var working sync.WaitGroup
	defer working.Wait()
	var stop context.CancelFunc
	s.ctx, stop = context.WithCancel(s.ctx)
	defer stop()
	for range soakAgents {
		working.Go(func() {
			for n := int(next.Add(1)) - 1; n < len(agents) && !t.Failed() && s.ctx.Err() == nil; n = int(next.Add(1)) - 1 {
				agents[n] = s.agent(n)
				agents[n].live(n%4 > 1)
			}
		})
	}
	for _, fault := range faults {
		s.await("the next moment", func() bool {
			select {
			case <-s.due:
				return true
			case <-time.After(time.Second):
				return false
			}
		})
		s.pause(20 * time.Millisecond)
		if slices.ContainsFunc(soakDamage, func(f soakFault) bool { return f.name == fault.name }) {
			s.damaged.Store(true)
		}
		t.Logf("at call %d: %s", s.sent.Load(), fault.name)
		s.await("a chance to "+fault.name, func() bool { return fault.strike(s) })
		s.count("fault: " + fault.name)
	}
	working.Wait()
	for _, a := range agents {
		if !t.Failed() && !a.deleted {
			a.finish(true) // its files have been through every later fault
		}
	}
	if t.Failed() {
		return
	}
	s.compare(before)
	t.Logf("seed %d: %d calls in %d sessions, with %d faults, in %v\n%s",
		*soakSeed, s.sent.Load(), len(agents), len(faults), time.Since(began).Round(time.Second), soakTable(s.tally))
}

func newSoak(t *testing.T) *soak {
	s := &soak{t: t, ctx: t.Context(), random: rand.New(rand.NewPCG(*soakSeed, 0)), moments: map[int64]bool{}, due: make(chan struct{}),
		visits: map[string]int{}, tally: map[string]int{}}
	site := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.visits[r.URL.Path]++
		_, _ = w.Write([]byte("done " + r.URL.Path[strings.LastIndex(r.URL.Path, "/")+1:] + "\n"))
	}))
	t.Cleanup(site.Close)
	s.site = "soak.example" + site.URL[strings.LastIndex(site.URL, ":"):]
	hub := rig.NewHub(t)
	s.relay = linktest.NewRelay(t, strings.TrimPrefix(hub.URL, "http://"))
	s.Stack = &rig.Stack{Hub: hub, Worker: rig.NewWorker(t, fmt.Sprintf(`
max_sessions: %d
sandbox: {%s, network: {allow: [%q], hosts: {soak.example: 127.0.0.1}}}
profiles: {debian: {image: %s, warm: 0}}
lifecycle: {freeze_after: 200ms, stop_after: 10s}
metrics: {listen: "127.0.0.1:0"}
`, soakPlaces, rig.SharedLimits, s.site, rig.DebianImage(t, "builder")),
		"ENVWORKER_LINK_URL=http://"+s.relay.Address, "ENVWORKER_LINK_TOKEN="+hub.LinkToken).Start()}
	return s
}

// deal returns n faults in a random order, with as many of one kind as of another.
func (s *soak) deal(n int, kinds []soakFault, more ...soakFault) []soakFault {
	faults := slices.Repeat(slices.Concat(kinds, more), n)[:n]
	s.random.Shuffle(n, func(i, j int) { faults[i], faults[j] = faults[j], faults[i] })
	return faults
}

func (s *soak) pause(most time.Duration) { time.Sleep(time.Duration(s.random.Int64N(int64(most)))) }

// await also ends the test once an agent has failed, or a process has ended by itself.
func (s *soak) await(what string, done func() bool) {
	s.t.Helper()
	for finished := false; !finished; { // the patience starts afresh with each call, of which there are only so many
		sent := s.sent.Load()
		rig.Eventually(s.t, what, func() bool {
			if s.t.Failed() || s.Worker.Ended() || s.Hub.Ended() {
				s.t.Fatalf("stopped at call %d (the worker has ended: %v, the hub: %v)", s.sent.Load(), s.Worker.Ended(), s.Hub.Ended())
			}
			finished = done()
			return finished || s.sent.Load() > sent
		})
	}
}

func (s *soak) restart() bool {
	s.countLog()
	s.Worker.Start()
	return true
}

// kill ends one of this state directory's processes.
func (s *soak) kill(program string) bool {
	pids := rig.Processes(s.Worker.StateDir, program)
	if len(pids) == 0 {
		return false
	}
	// The handle is a pidfd, so once it is seen to be ours it cannot come to mean another process.
	victim, err := os.FindProcess(pids[rand.IntN(len(pids))])
	if err != nil {
		return false
	}
	defer victim.Release() //nolint:errcheck // it only closes the handle
	return slices.Contains(rig.Processes(s.Worker.StateDir, program), victim.Pid) && victim.Signal(syscall.SIGKILL) == nil
}

func (s *soak) count(what string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.tally[what]++
}

// countLog adds the errors that the latest worker has logged to the report.
func (s *soak) countLog() {
	for line := range strings.Lines(s.Worker.Output()) {
		if _, message, ok := strings.Cut(line, `level=ERROR msg="`); ok {
			s.t.Log(strings.TrimSpace(line))
			message, _, _ = strings.Cut(message, `"`)
			s.count("logged: " + message)
		}
	}
}
