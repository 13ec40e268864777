//go:build linux

package bash

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// startTimeout allows for a sandbox that is very short of CPU.
	startTimeout = 30 * time.Second
	// While a command runs, its shell is looked at after firstCheck, and then ever more rarely.
	firstCheck = 20 * time.Millisecond
	lastCheck  = time.Second
)

var (
	errExited = errors.New("the shell ended")
	errUnread = errors.New("the shell ended before it read the command")
	errMute   = errors.New("the shell gave no report")
)

// A shell is one bash process. It serves one caller at a time.
type shell struct {
	*child
	script  *os.File
	reports *os.File
	key     string // starts each report
	tracing bool   // set -x is on
}

// startShell returns once bash has run setup.
func startShell(ctx context.Context, program, dir string, env []string, output *os.File, setup string) (*shell, error) {
	sh, err := spawnShell(program, dir, env, output)
	if err != nil {
		return nil, fmt.Errorf("start %s: %w", program, err)
	}
	if _, err := sh.converse(ctx, prologue+setup, startTimeout); err != nil {
		sh.close()
		return nil, fmt.Errorf("start %s: %w", program, err)
	}
	return sh, nil
}

func spawnShell(program, dir string, env []string, output *os.File) (_ *shell, err error) {
	sh := &shell{key: "k" + strconv.FormatUint(uint64(rand.Uint32()), 36)}
	defer func() {
		if err != nil {
			sh.script.Close()
			sh.reports.Close()
		}
	}()
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer null.Close()
	var script, reports *os.File
	if sh.script, script, err = pipe(writeEnd); err != nil {
		return nil, err
	}
	defer script.Close()
	if sh.reports, reports, err = pipe(readEnd); err != nil {
		return nil, err
	}
	defer reports.Close()
	sh.child, err = spawn(program, []string{"bash", "--noprofile", "--norc"}, &syscall.ProcAttr{
		Dir:   dir,
		Env:   withVariable(env, "PWD", dir),
		Files: onlyFiles(script, null, null, output, reports, null),
		Sys:   &syscall.SysProcAttr{Setsid: true},
	}, sh.wake)
	return sh, err
}

// run returns the report that follows script. After any error, the shell is of no more use: the error is errUnread,
// errExited, errMute, errTimedOut or the cause of ctx.
func (sh *shell) run(ctx context.Context, script string, timeout time.Duration) (report, error) {
	done, err := sh.converse(ctx, script, timeout)
	sh.tracing = done.tracing
	return done, err
}

func (sh *shell) converse(ctx context.Context, script string, timeout time.Duration) (report, error) {
	defer context.AfterFunc(ctx, sh.wake)()
	e := exchange{shell: sh, script: script + askReport(sh.key), parser: reportParser{key: sh.key}}
	deadline := time.Now().Add(timeout)
	for wait := firstCheck; ; wait = min(2*wait, lastCheck) {
		// The deadlines are set before the checks, so that no wake is lost.
		sh.setDeadline(time.Now().Add(min(wait, time.Until(deadline))))
		if ctx.Err() == nil && !sh.hasEnded() && e.advance() {
			return e.report, nil
		}
		// What the shell did before this point is in the pipe, so look there once more before judging it.
		ended, unread := sh.hasEnded(), queued(sh.script)
		sh.setDeadline(time.Time{})
		switch {
		case e.catchUp():
			return e.report, nil
		case ended && e.sent-unread < len(script): // it runs no line that it has not read to the end
			return report{}, errUnread
		case ended:
			return report{}, errExited
		case ctx.Err() != nil:
			return report{}, context.Cause(ctx)
		case unread == 0 && e.sent == len(e.script):
			return report{}, errMute
		case !time.Now().Before(deadline):
			return report{}, errTimedOut
		}
		if p, ok := inspect(sh.pid); ok && p.stopped {
			sh.signal(unix.SIGCONT) // there is nobody else to do it
		}
	}
}

// An exchange is the progress of one script and its report.
type exchange struct {
	shell  *shell
	script string
	sent   int
	parser reportParser
	report report
}

// advance sends and receives until the report is whole, or else until the deadline.
func (e *exchange) advance() bool {
	if e.sent < len(e.script) {
		n, err := e.shell.script.WriteString(e.script[e.sent:])
		if e.sent += n; errors.Is(err, os.ErrDeadlineExceeded) {
			return false
		}
	}
	for {
		if n, whole := e.receive(); whole {
			return true
		} else if n == 0 {
			return false
		}
	}
}

// catchUp receives what is in the pipe now.
func (e *exchange) catchUp() bool {
	for left := queued(e.shell.reports); left > 0; {
		n, whole := e.receive()
		if whole {
			return true
		}
		if left -= n; n == 0 {
			e.shell.setDeadline(time.Time{}) // a late wake cut the read short
			left = min(left, queued(e.shell.reports))
		}
	}
	return false
}

// receive reads once. It waits out the end of the file, which tells nothing: exec closes the pipe, and the shell's
// process goes on.
func (e *exchange) receive() (n int, whole bool) {
	var buffer [2048]byte
	whenReadable(e.shell.reports, func(fd int) bool {
		n = readNow(fd, buffer[:])
		return n > 0
	})
	e.report, whole = e.parser.feed(buffer[:n])
	return n, whole
}

// wake ends any wait in converse.
func (sh *shell) wake() { sh.setDeadline(time.Unix(0, 1)) }

func (sh *shell) setDeadline(t time.Time) {
	// These fail only once the files are closed, when nobody waits.
	_ = sh.script.SetWriteDeadline(t)
	_ = sh.reports.SetReadDeadline(t)
}

func (sh *shell) dirIsGone() bool {
	dir, _ := os.Readlink(procPath(sh.pid, "cwd")) // if we cannot tell, nothing is done about it
	return strings.HasSuffix(dir, " (deleted)")
}

// close kills the shell, which thus runs no trap.
func (sh *shell) close() {
	sh.signal(unix.SIGKILL)
	sh.script.Close()
	sh.reports.Close()
}
