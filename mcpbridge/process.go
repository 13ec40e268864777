package mcpbridge

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"time"
)

const (
	// stopGrace is what a server gets after the end of its input, and again after SIGTERM.
	stopGrace = time.Second
	// maxPipeBytes is how large Linux lets a process make a pipe, by default.
	maxPipeBytes = 1 << 20
)

// process is a server's command and everything in its process group.
type process struct {
	account               account
	scratch               scratch
	stdin, stdout, stderr *os.File
	pid                   int
	exited                chan struct{}
	state                 *os.ProcessState // set once exited is closed
}

func startProcess(config Server) (_ *process, err error) {
	p := &process{exited: make(chan struct{})}
	if p.account, err = lookUpAccount(config.User); err != nil {
		return nil, err
	}
	if p.scratch, err = makeScratch(p.account); err != nil {
		return nil, fmt.Errorf("make its directory: %w", err)
	}
	var stdin, stdout, stderr *os.File
	defer func() {
		_, _, _ = stdin.Close(), stdout.Close(), stderr.Close()
		if err != nil {
			p.clear()
		}
	}()
	var failures [3]error
	stdin, p.stdin, failures[0] = os.Pipe()
	p.stdout, stdout, failures[1] = os.Pipe()
	p.stderr, stderr, failures[2] = os.Pipe()
	if err := errors.Join(failures[:]...); err != nil {
		return nil, err
	}

	env := map[string]string{
		"PATH": cmp.Or(os.Getenv("PATH"), "/usr/local/bin:/usr/bin:/bin"), "HOME": cmp.Or(p.account.home, p.scratch.Name()), "LANG": "C.UTF-8",
	}
	maps.Copy(env, config.Env)
	var environ []string
	for name, value := range env {
		environ = append(environ, name+"="+value)
	}
	if _, err := os.Stat(cmp.Or(config.Dir, p.scratch.Name())); err != nil {
		return nil, fmt.Errorf("its dir: %w", err)
	}
	// The program is looked for as its user would: root's PATH may start with directories that only root can enter.
	program := config.Command[0]
	err = fmt.Errorf("there is no program %q on the PATH %s", program, env["PATH"])
	if strings.Contains(program, " ") {
		err = fmt.Errorf("there is no program %q; give each argument as an item of the list", program)
	}
	for _, path := range candidates(program, env["PATH"]) {
		err = p.run(&exec.Cmd{
			Path: path, Args: config.Command, Env: environ, Dir: cmp.Or(config.Dir, p.scratch.Name()),
			Stdin: stdin, Stdout: stdout, Stderr: stderr, SysProcAttr: attributes(p.account.credential),
		})
		if err == nil {
			return p, nil
		} else if !errors.Is(err, fs.ErrPermission) {
			break
		}
		err = fmt.Errorf("%w%s", err, p.account.hint())
	}
	return nil, err
}

func candidates(program, path string) []string {
	if strings.Contains(program, "/") {
		return []string{program}
	}
	var found []string
	for _, dir := range filepath.SplitList(path) {
		if file, err := exec.LookPath(filepath.Join(dir, program)); err == nil && filepath.IsAbs(file) {
			found = append(found, file)
		}
	}
	return found
}

func (p *process) run(cmd *exec.Cmd) error {
	started := make(chan error)
	go func() {
		// The parent-death signal comes when the thread that forked ends, so no one else may end it.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		if err := cmd.Start(); err != nil {
			started <- err
			return
		}
		p.pid = cmd.Process.Pid
		started <- nil
		_ = cmd.Wait()
		p.state = cmd.ProcessState
		_ = syscall.Kill(-p.pid, syscall.SIGKILL)
		// A child that left the group may hold the pipes open.
		deadline := time.Now().Add(stopGrace)
		_, _ = p.stdout.SetReadDeadline(deadline), p.stderr.SetReadDeadline(deadline)
		close(p.exited)
	}()
	return <-started
}

// stop returns once the process has gone, or has outlasted SIGKILL.
func (p *process) stop() {
	defer p.clear()
	_ = p.stdin.Close()
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL, 0} {
		select {
		case <-p.exited:
			return
		case <-time.After(stopGrace):
			_ = syscall.Kill(-p.pid, signal)
		}
	}
}

func (p *process) clear() {
	_, _, _ = p.stdin.Close(), p.stdout.Close(), p.stderr.Close()
	p.scratch.remove()
}

// output reads a process's pipe. If the deadline passes first, what is in the pipe by then is still read.
type output struct {
	pipe *os.File
	rest io.Reader // set once the deadline has passed
}

func (o *output) Read(p []byte) (int, error) {
	if o.rest == nil {
		n, err := o.pipe.Read(p)
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			return n, err
		}
		buffer := make([]byte, maxPipeBytes)
		if raw, err := o.pipe.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { n, _ = syscall.Read(int(fd), buffer) }) // it does not block
		}
		o.rest = bytes.NewReader(buffer[:max(n, 0)])
	}
	return o.rest.Read(p)
}

func (o *output) Close() error { return o.pipe.Close() }
