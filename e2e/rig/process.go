package rig

import (
	"bytes"
	"errors"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"time"
)

// Command prepares envworker, with only PATH, HOME and the given variables.
func Command(t T, env []string, args ...string) *exec.Cmd {
	t.Helper()
	cmd := exec.Command(Binary(t), args...)
	cmd.Env = append([]string{"PATH=" + os.Getenv("PATH"), "HOME=/nonexistent"}, env...)
	return cmd
}

// Run returns all that a command printed, and its exit code.
func Run(t T, cmd *exec.Cmd) (output string, code int) {
	t.Helper()
	p := Start(t, cmd)
	code = p.Wait()
	return p.Output(), code
}

// Process is a running program, which is killed at the end of the test if need be.
type Process struct {
	PID int

	t     T
	cmd   *exec.Cmd
	ended chan struct{}

	mu     sync.Mutex
	output bytes.Buffer
}

// Start collects whichever of the command's standard output and error are not set.
func Start(t T, cmd *exec.Cmd) *Process {
	t.Helper()
	p := &Process{t: t, cmd: cmd, ended: make(chan struct{})}
	if cmd.Stdout == nil {
		cmd.Stdout = p
	}
	if cmd.Stderr == nil {
		cmd.Stderr = p
	}
	cmd.WaitDelay = 5 * time.Second
	Check(t, cmd.Start())
	p.PID = cmd.Process.Pid
	go func() {
		_ = cmd.Wait() // ProcessState has the outcome
		close(p.ended)
	}()
	t.Cleanup(func() {
		if p.Kill(); t.Failed() {
			output := p.Output()
			t.Logf("%s printed:\n%s", strings.Join(cmd.Args, " "), output[max(len(output)-6000, 0):])
		}
	})
	return p
}

// Write adds to Output.
func (p *Process) Write(data []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.Write(data)
}

// Output is what the process has printed so far.
func (p *Process) Output() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.String()
}

// Await returns the submatches of a pattern once the output has it.
func (p *Process) Await(pattern string) (match []string) {
	p.t.Helper()
	wanted := regexp.MustCompile(pattern)
	Eventually(p.t, pattern, func() bool {
		ended := p.Ended()
		if match = wanted.FindStringSubmatch(p.Output()); match == nil && ended {
			p.t.Fatalf("%s ended without printing %s:\n%s", p.cmd.Args, pattern, p.Output())
		}
		return match != nil
	})
	return match
}

// Ended reports whether the process has ended.
func (p *Process) Ended() bool {
	select {
	case <-p.ended:
		return true
	default:
		return false
	}
}

// Signal does nothing to a process that has ended.
func (p *Process) Signal(signal syscall.Signal) {
	if err := p.cmd.Process.Signal(signal); err != nil && !errors.Is(err, os.ErrProcessDone) {
		p.t.Errorf("%v", err)
	}
}

// Wait returns the exit code, which is -1 after a signal.
func (p *Process) Wait() int {
	p.t.Helper()
	select {
	case <-p.ended:
	case <-time.After(Patience):
		p.Signal(syscall.SIGQUIT) // for the stacks
		time.Sleep(time.Second)
		p.t.Fatalf("%s does not end:\n%s", p.cmd.Args, p.Output())
	}
	return p.cmd.ProcessState.ExitCode()
}

// Stop sends SIGTERM, and returns the exit code.
func (p *Process) Stop() int {
	p.t.Helper()
	p.Signal(syscall.SIGTERM)
	return p.Wait()
}

// Kill returns once the process has gone.
func (p *Process) Kill() {
	p.Signal(syscall.SIGKILL)
	<-p.ended
}
