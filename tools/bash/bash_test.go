//go:build linux

package bash

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/envworker/envworker/tools"
)

func TestBadInput(t *testing.T) {
	t.Parallel()
	s := newSession(t)
	for raw, pattern := range map[string]string{
		`{}`:                                 `.*command is required.*`,
		`{"command":7}`:                      `.*command needs a string.*`,
		`{"restart":"yes"}`:                  `.*restart needs true or false.*`,
		`{"command":"true","timeout_ms":-1}`: `.*timeout_ms must be.*`,
		`{"command":"true","timeout_ms":""}`: `.*timeout_ms needs.*`,
		`[]`:                                 `.*JSON object`,
	} {
		want(t, s.Call(t.Context(), tools.Call{ID: "a", Input: json.RawMessage(raw)}), true, pattern)
	}
	if got := (input{TimeoutMS: 1e300}).timeout(); got != maxTimeout {
		t.Errorf("a huge timeout became %v", got)
	}
}

func TestMissingBash(t *testing.T) {
	t.Parallel()
	s := newSession(t)
	s.program = "/no/bash"
	want(t, s.call(t.Context(), "", input{Command: "true"}), true, `The command did not run: start /no/bash: no such file.*`)
}

func TestTimeout(t *testing.T) {
	t.Parallel()
	s := newSession(t)
	s.ok(`export A=1`)
	want(t, s.call(t.Context(), "", input{Command: "while :; do :; done", TimeoutMS: 50}), true, lost+`\[timed out after 50ms.*\]`)
	want(t, s.call(t.Context(), "", input{Command: "echo $A"}), false, `1`)
	want(t, s.call(t.Context(), "", input{Command: "yes", TimeoutMS: 50}), true, `.*\[timed out after 50ms.*\]`)
	want(t, s.call(t.Context(), "", input{Command: "echo $A"}), false, `1`)
}

func TestCancelEndsTheWholeCommandAndNothingElse(t *testing.T) {
	t.Parallel()
	const victim = `sh -c 'trap "" TERM INT HUP; echo $$ >>victims; touch ready; exec sleep 600'`
	for name, command := range map[string]string{
		"a pipeline":     victim + ` | { cat; touch late; }`,
		"a substitution": `(touch late$(` + victim + `))`,
		"a daemon":       `(env -i setsid ` + victim + ` &); sleep 600`,
		"job control":    `set -m; ` + victim + ` & wait`,
		"a lost tag":     `ulimit -x 9; (` + victim + ` &); sleep 600`,
		"exec":           `exec ` + victim,
		"an EXIT trap":   `trap 'touch late' EXIT; ` + victim,
		// Each process starts the next and exits, so it is never there for long. The count bounds it all the same.
		"a moving target": `hop() { (($1 < 20000)) && { hop $(($1 + 1)) & echo $! >>victims; }; }; hop 0; touch ready; sleep 600`,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newSession(t)
			s.ok(`sleep 600 & echo $! >earlier; setsid sleep 600 & echo $! >>earlier`)
			s.call(t.Context(), "other", input{Command: `echo $$ >>earlier`})
			want(t, s.interrupt("echo begun; "+command+"; touch late"), true, lost+`begun\n\[stopped: the user said so\]`)
			victims := len(s.pids("victims"))
			s.awaitGone("victims")
			s.wantRunning("earlier")
			s.ok("true")
			if s.exists("late") || len(s.pids("victims")) != victims {
				t.Error("the command went on")
			}
		})
	}
}

func TestRestartEndsTheThreadsJobs(t *testing.T) {
	t.Parallel()
	s := newSession(t)
	s.call(t.Context(), "other", input{Command: `sleep 600 & echo $! $$ >others`})
	s.ok(`sleep 600 & echo $! >jobs; exit`)
	s.ok(`setsid sleep 600 & echo $! $$ >>jobs; yes & export A=1; cd /`)
	want(t, s.call(t.Context(), "", input{Restart: true}), false, `The shell was restarted.*`)
	s.awaitGone("jobs")
	s.wantRunning("others")
	want(t, s.call(t.Context(), "", input{Command: `echo "${PWD##*/} [$A] $GIVEN"; A=2`}), false, `workspace \[\] 1`)
	want(t, s.call(t.Context(), "", input{Command: `echo "[$A]"`, Restart: true}), false, `\[\]`)
}

func TestRunEndsEverything(t *testing.T) {
	t.Parallel()
	s := newSession(t)
	result := make(chan tools.Result)
	go func() {
		result <- s.call(t.Context(), "", input{Command: `setsid sleep 600 & echo $! $$ >all; touch ready; wait`})
	}()
	s.awaitFile("ready")
	s.close()
	want(t, <-result, true, `.*\[stopped: the sandbox is stopping\]`)
	s.awaitGone("all")
	want(t, s.call(t.Context(), "", input{Command: "true"}), true, `The command did not run: the sandbox is stopping`)
}

func TestOrphansAreCollected(t *testing.T) {
	t.Parallel()
	s := newSession(t)
	s.ok(`for i in {1..20}; do (sleep 0.05 & echo $! >>orphans); done`)
	s.awaitGone("orphans") // a zombie would still take a signal
}

func TestCallsQueueByThread(t *testing.T) {
	t.Parallel()
	s := newSession(t)
	var calls sync.WaitGroup
	calls.Go(func() { s.ok(`touch ready; until [[ -e go ]]; do sleep 0.01; done; V=first`) })
	s.awaitFile("ready")
	calls.Go(func() { want(t, s.call(t.Context(), "", input{Command: `echo $V`}), false, `first`) })

	ctx, cancel := context.WithCancelCause(t.Context())
	go cancel(errors.New("never mind"))
	want(t, s.call(ctx, "", input{Command: `touch ran`}), true, `The command did not run: never mind`)
	want(t, s.call(t.Context(), "other", input{Command: `echo "[$V]"; touch go`}), false, `\[\]`)
	calls.Wait()
	if s.exists("ran") {
		t.Error("a cancelled call ran")
	}
}

func TestIdleShellsMakeRoom(t *testing.T) {
	t.Parallel()
	s := newSession(t)
	s.ok(`export A=1; echo $$ >shell; sleep 600 & echo $! >job`)
	for i := range maxShells {
		want(t, s.call(t.Context(), fmt.Sprint("t", i), input{Command: "echo hi"}), false, `hi`)
	}
	s.awaitGone("shell")
	s.wantRunning("job")
	want(t, s.call(t.Context(), "", input{Command: "echo $A"}), false, `\[The shell was idle.*\]\n1`)
}

func TestLongOutputSpillsUnderTheCallsName(t *testing.T) {
	t.Parallel()
	s := newSession(t)
	s.ok(`(until [[ -e go ]]; do sleep 0.01; done; seq 300000; touch done) &`)
	s.call(t.Context(), "other", input{Command: "touch go"})
	s.awaitFile("done") // so the job was not held up for want of a reader
	result := s.call(t.Context(), "", input{Command: `printf '\033[31m%s\033[0m\n' {300001..400000}; false`})
	want(t, result, true, `1\n2\n.*400000 lines.*saved to: \S+/call3.txt .*\n400000\n\[exit code 1\]`)
	s.ok(`seq 400000 | cmp - ` + regexp.MustCompile(`saved to: (\S+)`).FindStringSubmatch(result.Text())[1])
	if files, _ := os.ReadDir(s.config.SpillDir); len(files) != 1 {
		t.Errorf("spill files: %v", files)
	}
}

func TestProcessLimit(t *testing.T) {
	t.Parallel()
	s := newSession(t, func(c *Config) { c.MaxProcesses = 5000 })
	if got := s.ok(`ulimit -Su; ulimit -Hu`); got != "5000\n5000" {
		t.Errorf("limits: %q", got)
	}
}

func TestScript(t *testing.T) {
	t.Parallel()
	s := newSession(t)
	if err := s.Warm(); err != nil {
		t.Fatal(err)
	}
	const value = `$(touch ran) 'x'`
	script := `echo "$GIVEN"; echo $$ >shell; (until [[ -e go ]]; do sleep 0.01; done; seq 100000 && touch done) & exit 3`
	want(t, s.Script(t.Context(), "setup", script, map[string]string{"GIVEN": value}), true, regexp.QuoteMeta(value+"\n[exit code 3]"))
	s.awaitGone("shell")
	want(t, s.call(t.Context(), "", input{Command: "touch go; echo $GIVEN"}), false, `1`)
	s.awaitFile("done")
	if files, _ := os.ReadDir(s.config.SpillDir); len(files) != 0 || s.exists("ran") {
		t.Errorf("spill files: %v; the value ran: %v", files, s.exists("ran"))
	}
	want(t, s.Script(t.Context(), "setup", "true", map[string]string{"A=B": ""}), true, `.*"A=B" cannot be a variable.*`)
}

func BenchmarkCall(b *testing.B) {
	s := newSession(b)
	for b.Loop() {
		s.ok("echo hi")
	}
}

func BenchmarkSpill(b *testing.B) {
	for name, command := range map[string]string{"seq": "seq 4000000", "cat": "cat plain", "colour": "cat colour"} {
		b.Run(name, func(b *testing.B) {
			s := newSession(b)
			s.ok(`seq 4000000 >plain; seq 1500000 | grep --color=always . >colour; truncate -s 31M colour`)
			for b.Loop() {
				if !strings.Contains(s.ok(command), "saved to") {
					b.Fatal("no spill")
				}
				os.RemoveAll(s.config.SpillDir)
			}
		})
	}
}
