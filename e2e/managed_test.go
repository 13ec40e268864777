package e2e

import (
	"context"
	"encoding/json"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/e2e/standin"
	"github.com/envworker/envworker/tools"
)

// managedRig is a worker that serves a stand-in for Managed Agents.
type managedRig struct {
	*standin.Service
	worker *rig.Worker
}

// newManagedRig starts no worker yet. At the end of the test, the service must have seen it do nothing wrong.
func newManagedRig(t *testing.T, options standin.Options, config string, env ...string) *managedRig {
	service := standin.New(options)
	t.Cleanup(func() {
		if service.Close(); len(service.Problems()) > 0 {
			t.Errorf("the service saw: %q", service.Problems())
		}
	})
	return &managedRig{service, rig.NewWorker(t, config, slices.Concat(service.Env(), env)...)}
}

// start has the worker give up an item as soon as its turn is over.
func (m *managedRig) start() *managedRig {
	m.worker.Start("--max-idle", "10ms")
	return m
}

// managedCases are subtests that mostly wait, so all run at once, whatever the limit on parallel tests.
type managedCases map[string]func(*testing.T, *managedRig)

func (cases managedCases) run(t *testing.T, m *managedRig) {
	var all sync.WaitGroup
	for name, test := range cases {
		all.Go(func() { t.Run(name, func(t *testing.T) { test(t, m) }) })
	}
	all.Wait()
}

// hasEnded asks the worker whether it has a session, and whether it takes it to be over.
func (m *managedRig) hasEnded(t *testing.T, id string) (known, ended bool) {
	t.Helper()
	output, err := m.worker.Command("ps", "--json").Output()
	rig.Check(t, err)
	var sessions []struct {
		ID    string
		Ended bool
	}
	rig.Check(t, json.Unmarshal(output, &sessions))
	for _, session := range sessions {
		if session.ID == id {
			return true, session.Ended
		}
	}
	return false, false
}

// managedSession plays an agent, with helpers that end the test when nothing comes.
type managedSession struct {
	*standin.Session
	t   *testing.T
	ctx context.Context
}

func (m *managedRig) session(t *testing.T, spec standin.Spec) *managedSession {
	ctx, cancel := context.WithTimeout(t.Context(), rig.Patience)
	t.Cleanup(cancel)
	return &managedSession{m.NewSession(spec), t, ctx}
}

func (s *managedSession) result(call *standin.Call) tools.Result {
	s.t.Helper()
	result, err := call.Wait(s.ctx)
	rig.Check(s.t, err)
	return result
}

// gives checks that a call succeeds with that output, less the last newline.
func (s *managedSession) gives(call *standin.Call, want string) {
	s.t.Helper()
	if result := s.result(call); result.IsError || strings.TrimSuffix(result.Text(), "\n") != want {
		s.t.Fatalf("got %.2000q (error: %v), want %q", result.Text(), result.IsError, want)
	}
}

// fails checks that a call gets an error result with each of the parts.
func (s *managedSession) fails(call *standin.Call, parts ...string) {
	s.t.Helper()
	result := s.result(call)
	if rig.Contains(s.t, result.Text(), parts...); !result.IsError {
		s.t.Errorf("%.2000q is no error", result.Text())
	}
}

func (s *managedSession) bash(command string) *standin.Call { return s.Start(standin.Bash(command)) }

// beside runs a command as a subagent, so the main shell may be busy.
func (s *managedSession) beside(command string) *standin.Call {
	return s.Start(managedDelegated(command))
}

func managedDelegated(command string) standin.Use {
	use := standin.Bash(command)
	use.Thread = "sthr_beside"
	return use
}

func (s *managedSession) output(command string) string {
	s.t.Helper()
	return strings.TrimSuffix(s.result(s.bash(command)).Text(), "\n")
}

func (s *managedSession) expect(command, want string) {
	s.t.Helper()
	s.gives(s.bash(command), want)
}

// running returns once a command has started. It goes on when the file go exists.
func (s *managedSession) running(then string) *standin.Call {
	s.t.Helper()
	call := s.bash("echo x >> runs; until [ -e go ]; do sleep 0.05; done; " + then)
	s.gives(s.beside("until [ -s runs ]; do sleep 0.02; done"), tools.NoOutput)
	return call
}

func (s *managedSession) await(state standin.State) {
	s.t.Helper()
	rig.Check(s.t, s.AwaitWork(s.ctx, state))
}

// finish ends the turn, and waits until the worker has stopped the item.
func (s *managedSession) finish() {
	s.t.Helper()
	s.EndTurn()
	s.await(standin.Stopped)
}

func managedAwaitHits(t *testing.T, fault *standin.Injected, hits int) {
	t.Helper()
	rig.Eventually(t, "requests that meet the fault", func() bool { return fault.Hits() >= hits })
}
