// Package doctor proves on real sandboxes that this host enforces each limit and each kind of isolation.
package doctor

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"time"

	"github.com/envworker/envworker/internal/egress"
	"github.com/envworker/envworker/internal/worker"
	"github.com/envworker/envworker/tools"
)

// The limits under test are small, so that they are met quickly and at no cost to the host.
const (
	testMemory = 64 << 20
	testDisk   = 32 << 20
	testPIDs   = 32
	testCPUs   = 0.2

	slowProfile = "slow"
)

// Finding is the outcome of one check.
type Finding struct {
	Check string `json:"check"`
	OK    bool   `json:"ok"`
	// Problem says what was seen, and Fix what to do about it.
	Problem string `json:"problem,omitempty"`
	Fix     string `json:"fix,omitempty"`
}

// Examine runs the checks with the default profile's image and runtime, in the config's state directory, which should
// be a temporary one. It reports each finding when it has it.
func Examine(ctx context.Context, config worker.Config, log *slog.Logger, report func(Finding)) {
	const starts = "a sandbox starts"
	w, err := worker.New(ctx, testConfig(config), log)
	if err != nil {
		report(Finding{Check: starts, Problem: err.Error()}) // which says what to do
		return
	}
	defer w.Close()
	report(Finding{Check: starts, OK: true})
	var running sync.WaitGroup
	defer running.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	running.Go(func() { _ = w.Run(ctx) }) // it has no MCP server that could fail

	for _, c := range checks {
		finding := Finding{Check: c.name, OK: true}
		err := c.run(&examination{ctx: ctx, worker: w, stateDir: config.Runtime.StateDir})
		if ctx.Err() != nil {
			return
		}
		if err != nil {
			finding = Finding{Check: c.name, Problem: err.Error(), Fix: c.fix}
		}
		report(finding)
	}
}

func testConfig(config worker.Config) worker.Config {
	given := config.Profiles[worker.DefaultProfile]
	small := worker.Profile{Image: given.Image, Spec: given.Spec, Warm: 1}
	small.Gate, _ = egress.New(egress.Config{}) // which has nothing to refuse
	small.Spec.Memory, small.Spec.DiskSize, small.Spec.PIDs = testMemory, testDisk, testPIDs
	slow := small
	slow.Spec.CPUs, slow.Warm = testCPUs, 0
	config.Audit.Stdout = false
	return worker.Config{
		Runtime: config.Runtime, Pull: config.Pull, Audit: config.Audit, MaxSessions: 4, DiskReserve: 16 * testDisk,
		Profiles: map[string]worker.Profile{worker.DefaultProfile: small, slowProfile: slow},
		Lifecycle: worker.Lifecycle{FreezeAfter: 200 * time.Millisecond, MaxBackground: time.Second,
			StopAfter: time.Hour, DeleteAfter: time.Hour, DeleteEndedAfter: time.Hour},
	}
}

// examination gives one check its sandboxes.
type examination struct {
	ctx      context.Context
	worker   *worker.Worker
	stateDir string
}

type subject struct {
	ctx     context.Context
	session *worker.Session
	err     error
}

func (e *examination) open(profile string) subject {
	session, _, err := e.worker.Open(e.ctx, worker.SessionSpec{ID: rand.Text(), Driver: worker.Link, Metadata: map[string]string{worker.ProfileKey: profile}})
	return subject{e.ctx, session, err}
}

func (e *examination) sandbox() subject { return e.open(worker.DefaultProfile) }

// output returns what a command printed, or else why it did not run.
func (s subject) output(command string, timeout time.Duration) string {
	if s.err != nil {
		return s.err.Error()
	}
	input, _ := json.Marshal(struct { // which cannot fail
		Command   string `json:"command"`
		TimeoutMS int64  `json:"timeout_ms"`
	}{command, timeout.Milliseconds()})
	result, err := s.session.Call(s.ctx, tools.Call{ID: rand.Text(), Name: "bash", Input: input})
	if err != nil {
		return err.Error()
	}
	return strings.TrimSpace(result.Text())
}

// expect fails unless a command's output has the wanted text.
func (s subject) expect(command, wanted string) error {
	return has(command, s.output(command, time.Minute), wanted)
}

func has(command, output, wanted string) error {
	if !strings.Contains(output, wanted) {
		return fmt.Errorf("`%s` should print %q, and printed %.500q", command, wanted, output)
	}
	return nil
}
