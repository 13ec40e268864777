//go:build linux

// Package bash is the bash tool: a persistent shell for each thread of a session, and terminals for operators.
//
// It is made to run in process 1 of a sandbox, and needs no program there but bash 4.1 or later.
package bash

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/envworker/envworker/tools"
)

const (
	defaultTimeout = 5 * time.Minute
	maxTimeout     = time.Hour

	// maxShells is how many shells wait for calls. To start another, the one that was idle longest is ended.
	maxShells = 32
	// maxThreads is how many threads are remembered, each with its directory, exports and output.
	maxThreads = 1024
	// bulkBytes is the length from which a command is worth sending by inBulk.
	bulkBytes = 4096
)

var errStopping = errors.New("the sandbox is stopping")

// Config says where and how commands run.
type Config struct {
	// Dir is where a fresh shell starts. It is made again if a command has removed it.
	Dir string
	// SpillDir takes output that is too long for a result.
	SpillDir string
	// Env is the whole environment of a fresh shell.
	Env []string
	// MaxProcesses is the workload's RLIMIT_NPROC. Zero leaves it as it is.
	MaxProcesses int
}

// Shells serves the bash tool. Its methods are safe for concurrent use, and need Run to be running.
type Shells struct {
	config    Config
	program   string
	bulkBytes int
	life      context.Context // ends when Run is told to stop
	stop      context.CancelCauseFunc
	drains    sync.WaitGroup // the goroutines that read output

	mu      sync.Mutex         // guards threads, and each thread's lastUsed
	threads map[string]*thread // by name
}

// New starts nothing.
func New(config Config) *Shells {
	life, stop := context.WithCancelCause(context.Background())
	return &Shells{config: config, program: "/bin/bash", bulkBytes: bulkBytes, life: life, stop: stop, threads: map[string]*thread{}}
}

// Run collects every child and orphan of this process, so nothing else in it may wait for a child. When ctx ends, it
// ends the shells and their jobs, and returns nil.
func (s *Shells) Run(ctx context.Context) error {
	stopReaping, err := startReaping()
	if err != nil {
		return err
	}
	defer stopReaping()
	<-ctx.Done()

	s.mu.Lock()
	s.stop(errStopping)
	threads := slices.Collect(maps.Values(s.threads))
	s.mu.Unlock()
	for _, t := range threads {
		t.turn <- struct{}{}
		t.reset()
		t.output.close()
	}
	s.drains.Wait()
	return nil
}

// Warm starts the main thread's shell ahead of need.
func (s *Shells) Warm() error {
	return s.use(context.Background(), "", func(ctx context.Context, t *thread) error { return t.ensureShell(ctx) })
}

type input struct {
	Command   string  `json:"command"`
	Restart   bool    `json:"restart"`
	TimeoutMS float64 `json:"timeout_ms"`
}

func (in input) timeout() time.Duration {
	if in.TimeoutMS == 0 {
		return defaultTimeout
	}
	return time.Duration(min(in.TimeoutMS*float64(time.Millisecond), float64(maxTimeout)))
}

// Call runs a call in its thread's shell, after that thread's earlier calls. When ctx ends, the command ends as it
// would on a timeout, and the result gives the cause.
func (s *Shells) Call(ctx context.Context, call tools.Call) tools.Result {
	in, err := tools.Decode[input](call.Input)
	switch {
	case err != nil:
		return tools.Errorf("%v", err)
	case in.Command == "" && !in.Restart:
		return tools.Errorf("invalid input: command is required, unless restart is true")
	case in.TimeoutMS < 0:
		return tools.Errorf("invalid input: timeout_ms must be from 1 to %d", maxTimeout.Milliseconds())
	}
	result := tools.Text("The shell was restarted in " + s.config.Dir + ", and its jobs were ended.")
	err = s.use(ctx, call.Thread, func(ctx context.Context, t *thread) (err error) {
		if in.Restart {
			t.reset()
		}
		if in.Command == "" {
			return t.ensureShell(ctx)
		}
		result, err = t.run(ctx, call.ID, in.Command, in.timeout())
		return err
	})
	if err != nil {
		return notRun(err)
	}
	return result
}

// Script is like Call with the longest timeout, in a throwaway shell that also has the variables in env. Its background
// jobs live on, and what they print later is dropped. The id names its spill file.
func (s *Shells) Script(ctx context.Context, id, script string, env map[string]string) tools.Result {
	var result tools.Result
	err := s.use(ctx, "script "+id, func(ctx context.Context, t *thread) (err error) {
		t.env = slices.Clone(s.config.Env)
		for name, value := range env {
			if name == "" || strings.ContainsAny(name, "=\x00") || strings.ContainsRune(value, 0) {
				return fmt.Errorf("%.140q cannot be a variable: its name is empty or has =, or it holds a NUL", name)
			}
			t.env = withVariable(t.env, name, value)
		}
		t.throwaway = true
		t.output.setDropping(false)
		defer t.output.setDropping(true)
		defer t.forgetShell()
		result, err = t.run(ctx, id, script, maxTimeout)
		return err
	})
	if err != nil {
		return notRun(err)
	}
	return result
}

func notRun(err error) tools.Result { return tools.Errorf("The command did not run: %v", err) }

// use waits for the named thread's turn, and calls do with a context that also ends when Run does.
func (s *Shells) use(ctx context.Context, name string, do func(context.Context, *thread) error) error {
	t, err := s.thread(name)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(s.life, func() { cancel(errStopping) })()
	select {
	case t.turn <- struct{}{}:
		defer func() { <-t.turn }()
	case <-ctx.Done():
	}
	if err := context.Cause(ctx); err != nil {
		return err
	}
	return do(ctx, t)
}

func (s *Shells) thread(name string) (*thread, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := context.Cause(s.life); err != nil {
		return nil, err
	}
	t := s.threads[name]
	if t == nil {
		if len(s.threads) >= maxThreads {
			return nil, fmt.Errorf("this session has used bash from %d threads, which is the most; use one of those", maxThreads)
		}
		var err error
		if t, err = newThread(s); err != nil {
			return nil, err
		}
		s.threads[name] = t
		s.drains.Go(t.output.drain)
	}
	t.lastUsed = time.Now()
	return t, nil
}

// makeRoom ends idle shells, oldest first, until another fits within maxShells.
func (s *Shells) makeRoom() {
	s.mu.Lock()
	threads := slices.SortedFunc(maps.Values(s.threads), func(a, b *thread) int { return b.lastUsed.Compare(a.lastUsed) })
	s.mu.Unlock()
	for _, t := range threads[min(len(threads), maxShells):] {
		select {
		case t.turn <- struct{}{}:
			if t.shell != nil {
				t.dropShell()
				t.note("The shell was idle, and was ended to make room for other threads. " + whatIsLost)
			}
			<-t.turn
		default:
		}
	}
}

// withVariable returns a copy of env in which name has value.
func withVariable(env []string, name, value string) []string {
	others := slices.DeleteFunc(slices.Clone(env), func(entry string) bool { return strings.HasPrefix(entry, name+"=") })
	return append(others, name+"="+value)
}
