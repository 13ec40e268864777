//go:build linux

package bash

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/envworker/envworker/tools"
)

const whatIsLost = "The new shell has the directory and exported variables of the last completed command, " +
	"but not its other variables, functions or options"

var errTimedOut = errors.New("timed out")

// A thread is what outlives its shells: their output, their jobs, and the state to start the next one from.
type thread struct {
	shells   *Shells
	output   *output
	turn     chan struct{} // holds a value while a call has the thread; senders queue in order
	lastUsed time.Time     // guarded by shells.mu

	// The rest belongs to whoever has the turn.
	tag       tag // of the latest command
	env       []string
	throwaway bool    // no later call will miss the shell
	shell     *shell  // nil until one is needed
	last      *report // of the last completed command; nil for a fresh shell
	notes     []string
}

func newThread(s *Shells) (*thread, error) {
	tag := newTag()
	output, err := newOutput(tools.SpillPath(s.config.SpillDir, fmt.Sprintf("background-%x", tag.owner())))
	if err != nil {
		return nil, err
	}
	return &thread{shells: s, output: output, turn: make(chan struct{}, 1), tag: tag, env: s.config.Env}, nil
}

// run gives an error only when the command did not start.
func (t *thread) run(ctx context.Context, id, command string, timeout time.Duration) (tools.Result, error) {
	if strings.ContainsRune(command, 0) {
		return tools.Result{}, errors.New(`it holds a NUL character, which bash cannot take. To make one, use printf '\0'`)
	}
	var done report
	err := errUnread
	// A shell can die unnoticed just before it is given the command, which is then safe to give to the next.
	for try := 0; try < 2 && errors.Is(err, errUnread); try++ {
		if err := t.ensureShell(ctx); err != nil {
			return tools.Result{}, err
		}
		t.output.begin(tools.SpillPath(t.shells.config.SpillDir, id))
		t.tag = t.tag.next()
		t.tag.put(t.shell.pid)
		done, err = t.shell.run(ctx, t.script(command), timeout)
	}
	if errors.Is(err, errUnread) {
		return tools.Result{}, err
	}
	ending := t.settle(done, err, timeout)
	result := tools.Text(joinLines(t.output.take(), ending))
	result.IsError = ending != ""
	result = result.WithNotes(t.notes...)
	t.notes = nil
	return result, nil
}

// settle deals with the way that a command ended, and returns the last line of its result, or "" for success.
func (t *thread) settle(done report, err error, timeout time.Duration) string {
	if err == nil {
		t.last = &done
		return exitLine(done.status)
	}
	defer t.dropShell()
	switch {
	case errors.Is(err, errExited):
		t.noteLoss("The shell " + t.shell.howItEnded())
		return exitLine(t.shell.exitCode())
	case errors.Is(err, errMute):
		t.noteLoss("The command left the shell unable to run anything, so it was ended")
		return "[exit code unknown]"
	}
	endProcesses(t.shell.pid, func(other tag) bool { return other == t.tag })
	t.noteLoss("The command's processes were ended, and the shell with them")
	if errors.Is(err, errTimedOut) {
		return fmt.Sprintf("[timed out after %v; give a larger timeout_ms (at most %d), or run it in the background]",
			timeout, maxTimeout.Milliseconds())
	}
	return fmt.Sprintf("[stopped: %v]", err)
}

// script runs a command, which finds things as the last one left them.
func (t *thread) script(command string) string {
	var script, status string
	if t.last != nil {
		if t.last.status == syntaxErrorStatus {
			script = resetParser
		}
		// A directory that was removed and made again is another directory, and the shell is still in the old one.
		if t.shell.dirIsGone() && t.canEnter(t.last.dir) {
			script += changeDir(t.last.dir)
		}
		status = setStatus(t.last.status)
	}
	if len(command) >= t.shells.bulkBytes {
		take, word := inBulk(command)
		return script + take + status + evaluate(word, t.shell.tracing)
	}
	return script + status + evaluate(quote(command), t.shell.tracing)
}

// canEnter reports whether dir is there, after making it again if it is the workspace.
func (t *thread) canEnter(dir string) bool {
	if dir == t.shells.config.Dir {
		_ = os.MkdirAll(dir, 0o777) // the check below tells
	}
	_, err := os.Stat(dir + "/.")
	return dir != "" && err == nil
}

// ensureShell starts a shell, unless a live one is waiting.
func (t *thread) ensureShell(ctx context.Context) error {
	if t.shell != nil {
		if !t.shell.hasEnded() {
			return nil
		}
		if t.last != nil {
			t.noteLoss("Since the last command, the shell " + t.shell.howItEnded())
		}
		t.dropShell()
	}
	t.shells.makeRoom()
	err := t.startShell(ctx)
	if err != nil && t.last != nil && ctx.Err() == nil {
		// What was saved may be the cause, and must not bar every later call.
		saved := t.last
		t.last = nil
		if err = t.startShell(ctx); err == nil {
			t.note("The directory and exported variables could not be restored, so this shell is a fresh one")
		} else {
			t.last = saved
		}
	}
	return err
}

func (t *thread) startShell(ctx context.Context) (err error) {
	config := t.shells.config
	dir, setup := config.Dir, ""
	if t.last != nil {
		dir = t.last.dir
		if t.last.tooLarge {
			t.note(fmt.Sprintf("The exported variables were over %d MiB, and were not restored", maxReportBytes>>20))
		} else {
			setup = restoreExports(t.env, t.last.exports)
		}
	}
	if wanted := dir; !t.canEnter(dir) {
		if dir = config.Dir; !t.canEnter(dir) {
			dir = "/"
		}
		t.note(fmt.Sprintf("The directory %.200q is gone or closed, so the shell is now in %s", wanted, dir))
		setup += changeDir(dir)
	}
	t.shell, err = startShell(ctx, t.shells.program, dir, t.env, t.output.writer, confine(config.MaxProcesses)+setup)
	return err
}

// reset ends the shell and every job that the thread has started, and forgets their state and output.
func (t *thread) reset() {
	leader := 0
	if t.shell != nil && !t.shell.hasEnded() {
		leader = t.shell.pid
	}
	endProcesses(leader, func(other tag) bool { return other.owner() == t.tag.owner() })
	t.forgetShell()
	t.output.discard()
}

func (t *thread) forgetShell() {
	t.dropShell()
	t.last, t.notes = nil, nil
}

// dropShell ends the shell alone. Its jobs live on.
func (t *thread) dropShell() {
	if t.shell != nil {
		t.shell.close()
		t.shell = nil
	}
}

// note adds a remark to the next result.
func (t *thread) note(text string) { t.notes = append(t.notes, text) }

func (t *thread) noteLoss(cause string) {
	if !t.throwaway {
		t.note(cause + ". " + whatIsLost)
	}
}

func exitLine(status int) string {
	if status == 0 {
		return ""
	}
	return fmt.Sprintf("[exit code %d]", status)
}

func joinLines(text, line string) string {
	if text == "" || line == "" || strings.HasSuffix(text, "\n") {
		return text + line
	}
	return text + "\n" + line
}
