package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/creack/pty"
	collector "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/internal/admin"
	"github.com/envworker/envworker/internal/audit"
	"github.com/envworker/envworker/sandbox"
)

// operate runs a command that must succeed, and returns what it printed.
func operate(t *testing.T, w *rig.Worker, args ...string) string {
	t.Helper()
	output, code := rig.Run(t, w.Command(args...))
	if code != 0 {
		t.Fatalf("%q: exit code %d: %s", args, code, output)
	}
	return output
}

func operateFails(t *testing.T, command *exec.Cmd, message string) {
	t.Helper()
	if output, code := rig.Run(t, command); code != 1 || !strings.Contains(output, message) {
		t.Errorf("%q: want %q, got exit code %d: %s", command.Args, message, code, output)
	}
}

func operateListed(t *testing.T, w *rig.Worker, id string) admin.Session {
	t.Helper()
	var sessions []admin.Session
	rig.Check(t, json.Unmarshal([]byte(operate(t, w, "ps", "--json")), &sessions))
	if i := slices.IndexFunc(sessions, func(s admin.Session) bool { return s.ID == id }); i >= 0 {
		return sessions[i]
	}
	return admin.Session{}
}

func operateEntries(t *testing.T, lines string, kinds ...audit.Type) (entries []audit.Entry) {
	t.Helper()
	for line := range strings.Lines(lines) {
		var entry audit.Entry
		if rig.Check(t, json.Unmarshal([]byte(line), &entry)); slices.Contains(kinds, entry.Type) {
			entries = append(entries, entry)
		}
	}
	return entries
}

func operateOnHost(t *testing.T, dir, script string) string {
	t.Helper()
	command := exec.Command("bash", "-ec", script)
	command.Dir = dir
	output, err := command.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v: %s", script, err, output)
	}
	return strings.TrimSuffix(string(output), "\n")
}

// operateTerminal is `envworker shell` on a pseudo-terminal, as in a terminal emulator.
type operateTerminal struct {
	*rig.Process
	keyboard, tty *os.File
}

func operateShell(t *testing.T, w *rig.Worker, session string) operateTerminal {
	t.Helper()
	keyboard, tty, err := pty.Open()
	rig.Check(t, err)
	rig.Check(t, pty.Setsize(keyboard, &pty.Winsize{Rows: 30, Cols: 200}))
	command := w.Command("shell", session)
	command.Env = append(command.Env, "TERM=vt100")
	command.Stdin, command.Stdout, command.Stderr = tty, tty, tty
	command.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	t.Cleanup(func() { tty.Close(); keyboard.Close() })
	terminal := operateTerminal{rig.Start(t, command), keyboard, tty}
	go io.Copy(terminal.Process, keyboard) //nolint:errcheck // it ends when the terminal is closed
	terminal.Await(`/workspace[#$] |bash-\S+[#$] `)
	return terminal
}

// enter types keys, and waits for the screen to show a pattern.
func (o operateTerminal) enter(keys, pattern string) {
	_, _ = o.keyboard.WriteString(keys) // the screen tells
	o.Await(pattern)
}

func (o operateTerminal) wantEnd(t *testing.T, code int, message string) {
	t.Helper()
	if got := o.Wait(); got != code {
		t.Errorf("exit code %d, want %d", got, code)
	}
	rig.Eventually(t, message, func() bool { return strings.Contains(o.Output(), message) })
	if modes, err := unix.IoctlGetTermios(int(o.tty.Fd()), unix.TCGETS); err != nil || modes.Lflag&unix.ECHO == 0 {
		t.Errorf("the terminal was left raw (%v)", err)
	}
}

func TestOperateShell(t *testing.T) {
	t.Parallel()
	for user, stack := range map[string]func() *rig.Stack{"root": rig.Shared, "builder": rig.SharedNonRoot} {
		t.Run(user, func(t *testing.T) {
			t.Parallel()
			w, s := stack().Worker, stack().Session(t)
			s.Must(`echo from the agent >note; cd /; PRIVATE=1`)
			terminal := operateShell(t, w, s.ID)
			terminal.enter(`echo "$(id -un) $TERM $(stty size) [$PRIVATE] $(<note)"`+"\r", user+` vt100 30 200 \[\] from the agent`)
			// Without its trap, bash drops an interrupt that comes just as sleep ends.
			terminal.enter(`bash -c 'trap exit INT; trap "stty size" WINCH; echo wait$?; while sleep 0.02; do :; done'`+"\r", `wait0`)
			rig.Check(t, pty.Setsize(terminal.keyboard, &pty.Winsize{Rows: 41, Cols: 133}))
			terminal.Await(`41 133`)
			s.Expect(`echo the agent goes on`, "the agent goes on")
			terminal.enter("\x03", `(?s)\^C.*[#$] `)
			terminal.enter("echo é >typed; exit 7\r", "") // the screen can lag behind the exit
			terminal.wantEnd(t, 7, "exit 7")
			s.Expect(`cat /workspace/typed; pwd`, "é\n/")

			piped := w.Command("shell", s.ID, "--", "sh", "-c", `echo "$1 $(wc -c)"`, "sh", "$HOME *")
			piped.Stdin = strings.NewReader("no newline")
			output, _ := rig.Run(t, piped)
			rig.Contains(t, output, "$HOME * 10\r\n")
			operateFails(t, w.Command("shell", s.ID), "not a terminal")
		})
	}
}

func TestOperateShellEndsWithEitherSide(t *testing.T) {
	t.Parallel()
	w, s := rig.Shared().Worker, rig.Shared().Session(t)
	terminal := operateShell(t, w, s.ID)
	terminal.enter("echo $$ >pid; echo saved$?; sleep 600\r", "saved0")
	terminal.Signal(syscall.SIGTERM)
	terminal.wantEnd(t, 1, "terminated")
	rig.Eventually(t, "the hang-up", func() bool { return s.Bash(`kill -0 $(<pid)`).IsError })

	terminal = operateShell(t, w, s.ID)
	operate(t, w, "rm", s.ID)
	terminal.wantEnd(t, 1, "the sandbox ended")
}

func TestOperateShellGivesItsExitCodeThoughKeysComeTooLate(t *testing.T) {
	t.Parallel()
	w, s := rig.Shared().Worker, rig.Shared().Session(t)
	screen, stdout, err := os.Pipe()
	rig.Check(t, err)
	defer screen.Close()
	// A full pipe keeps the command from reading as far as the exit code.
	size, err := unix.FcntlInt(stdout.Fd(), unix.F_GETPIPE_SZ, 0)
	rig.Check(t, err)
	_, err = stdout.Write(make([]byte, size))
	rig.Check(t, err)
	command := w.Command("shell", s.ID, "--", "sh", "-c", "echo last words; exit 7")
	command.Stdout = stdout
	keys, err := command.StdinPipe()
	rig.Check(t, err)
	shell := rig.Start(t, command)
	stdout.Close()

	rig.Start(t, w.Command("logs", "-f", s.ID)).Await("shell ended")
	keys.Close()
	time.Sleep(100 * time.Millisecond) // for the end of the input to be sent
	shown, _ := io.ReadAll(screen)
	if code := shell.Wait(); code != 7 || !bytes.HasSuffix(shown, []byte("last words\r\n")) {
		t.Errorf("exit code %d after %q", code, bytes.Trim(shown, "\x00"))
	}
}

func TestOperatePsLogsAndRm(t *testing.T) {
	t.Parallel()
	stack := rig.SharedNonRoot()
	w, s, other := stack.Worker, stack.Session(t, "team", "a\u009bb"), stack.Session(t)
	s.Begin(rig.BashCall("first", "head -c 8000000 /dev/urandom >big; sync big; echo one # \x1b[2J"))()
	listed := operateListed(t, w, s.ID)
	if listed.State != "running" || listed.Calls != 1 || listed.MemoryBytes == 0 || listed.DiskBytes < 8_000_000 ||
		listed.Metadata["team"] != "a\u009bb" || time.Since(listed.LastCall) > rig.Patience || !strings.Contains(listed.Image, "sha256:") {
		t.Errorf("ps --json has %+v", listed)
	}
	table := operate(t, w, "ps")
	for _, row := range []string{s.ID + ` +running +default +\d+[sm] +\d+[sm] +1 +[\d.]+ \w+ +[\d.]+ MiB`, other.ID + ` +new +default +\d+[sm] +- +0 `} {
		if !regexp.MustCompile(row).MatchString(table) {
			t.Errorf("no row %s in\n%s", row, table)
		}
	}
	rig.Contains(t, operate(t, w, "__complete", "logs", s.ID[:len(s.ID)-1]), s.ID+"\trunning")
	rig.Contains(t, operate(t, w, "__complete", "cp", "file", s.ID[:len(s.ID)-1]), s.ID+":\t")
	rig.Contains(t, operate(t, w, "completion", "bash"), "__start_envworker")

	following := rig.Start(t, w.Command("logs", "-f", s.ID))
	following.Await(`call bash call=first\n  > head .* # \\x1b\[2J\n.* result bash call=first took=.*\n  < one\n`)
	other.Must("echo elsewhere")
	wait := s.Begin(rig.BashCall("second", `until [[ -e go ]]; do sleep 0.01; done; printf 'a\rb\a'; false`))
	following.Await(`call=second\n  > until`)
	s.Tool("write", rig.Input{"file_path": "go", "content": ""})
	wait()
	following.Await(`result bash call=second FAILED.*\n  < a\\rb\\a\n  < \[exit code 1\]`)

	operateFails(t, w.Command("rm", "nothing", s.ID), `"nothing"`)
	following.Await(`(?s)operator rm user=\S+\n.*lifecycle deleted`)
	if shown := following.Output(); strings.ContainsAny(shown, "\x1b\r\a") || strings.Contains(shown, "elsewhere") {
		t.Errorf("logs showed %q", shown)
	}
	if _, err := s.Call(t.Context(), rig.BashCall("", "true")); err == nil || operateListed(t, w, s.ID).ID != "" {
		t.Error("the session is still there")
	}
	if left, _ := filepath.Glob(filepath.Join(w.StateDir, "*", s.ID)); len(left) > 0 {
		t.Errorf("its files are still there: %v", left)
	}

	entries := operateEntries(t, operate(t, w, "logs", "--json", s.ID), audit.Call, audit.Result, audit.Operator)
	for _, e := range entries {
		if e.Version != 1 || e.Session != s.ID || e.Profile != "default" || e.Image != listed.Image || (e.Call == "") != (e.Type == audit.Operator) {
			t.Errorf("the audit log has %+v", e)
		}
	}
	if len(entries) != 8 { // three calls with their results, logs and rm
		t.Errorf("the audit log has %d entries for the deleted session", len(entries))
	}
	operateFails(t, w.Command("logs", "-f", "nothing"), `"nothing"`)
}

func TestOperateNeedsRootAndAWorker(t *testing.T) {
	t.Parallel()
	w, dir := rig.Shared().Worker, rig.TempDir(t)
	operateFails(t, rig.Command(t, nil, "ps", "--state-dir", dir), "no worker is running with the state directory "+dir)

	operateOnHost(t, dir, "install -m 755 '"+rig.Binary(t)+"' envworker")
	asNobody := func(capabilities ...uintptr) *exec.Cmd {
		command := exec.Command(filepath.Join(dir, "envworker"), "ps", "--state-dir", w.StateDir)
		command.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}, AmbientCaps: capabilities}
		return command
	}
	operateFails(t, asNobody(), "only root")
	operateFails(t, asNobody(unix.CAP_DAC_OVERRIDE), "only root") // the worker checks too, whatever the socket's mode
	if info, err := os.Stat(filepath.Join(sandbox.RunDirOf(w.StateDir), "admin.sock")); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the socket: %v, %v", info, err)
	}
}

func TestOperateCp(t *testing.T) {
	t.Parallel()
	const listing = `find . -printf '%p %y %m %n %l\n' | LC_ALL=C sort; find . -type f -printf '%T@ ' -exec md5sum {} \; | LC_ALL=C sort`
	for user, stack := range map[string]func() *rig.Stack{"root": rig.Shared, "builder": rig.SharedNonRoot} {
		t.Run(user, func(t *testing.T) {
			t.Parallel()
			w, s, dir := stack().Worker, stack().Session(t), t.TempDir()
			want := operateOnHost(t, dir, `mkdir -p tree/{empty,'a b'}; cd tree; head -c 3000000 /dev/urandom >'a b/é'; echo : >run
				chmod 750 run .; ln run hard; ln -s /etc/hostname link; chown -hR 1234 .; `+listing)
			cp := func(args ...string) *exec.Cmd {
				command := w.Command(append([]string{"cp"}, args...)...)
				command.Dir = dir
				return command
			}
			run := func(command *exec.Cmd) {
				t.Helper()
				if output, code := rig.Run(t, command); code != 0 || output != "" {
					t.Fatalf("%q: exit code %d: %s", command.Args, code, output)
				}
			}
			run(cp("tree", s.ID+":"))
			s.Expect(`cd tree; `+listing, want)
			s.Expect(`find . -printf '%u\n' | sort -u`, user)
			run(cp(s.ID+":tree", "back"))
			if got := operateOnHost(t, dir, `cd back; find . ! -uid 0; `+listing); got != want {
				t.Errorf("got\n%s\nwant\n%s", got, want)
			}

			run(cp("tree/run", s.ID+":/tmp/new/name"))
			s.Must(`echo inside >>/tmp/new/name; ln -s /tmp/new/name /workspace/pointer`)
			run(cp(s.ID+":pointer", "."))
			if got := operateOnHost(t, dir, `cat pointer`); got != ":\ninside" {
				t.Errorf("a link led to %q", got)
			}

			var stream bytes.Buffer
			out, in := cp(s.ID+":tree", "-"), cp("-", s.ID+":again")
			out.Stdout, in.Stdin = &stream, &stream
			run(out)
			run(in)
			s.Expect(`cd ../again; chmod 750 .; `+listing, want)

			operateFails(t, cp(s.ID+":missing", "."), "/workspace/missing: file does not exist")
			operateFails(t, cp("tree", s.ID+":/proc/sys"), "/proc/sys")
			operateFails(t, cp("tree", "nobody:"), `"nobody"`)
			operateFails(t, cp("tree", "back"), "SESSION:PATH")
			rig.Contains(t, operate(t, w, "logs", s.ID), "operator cp in /workspace/tree", "operator cp out /tmp/new/name", "| tree to "+s.ID+":\n")
		})
	}
}

func TestOperateInterruptedCpLeavesNoHalfFile(t *testing.T) {
	t.Parallel()
	w, s, dir := rig.Shared().Worker, rig.Shared().Session(t), t.TempDir()
	s.Must(`truncate -s 200G sparse`)
	keyboard, tty, err := pty.Open()
	rig.Check(t, err)
	t.Cleanup(func() { tty.Close(); keyboard.Close() })
	command := w.Command("cp", s.ID+":sparse", dir)
	command.Stderr = tty
	copying := rig.Start(t, command)
	go io.Copy(copying, keyboard) //nolint:errcheck // it ends when the terminal is closed
	copying.Await(`0 files, [\d.]+ [MG]iB`)
	copying.Signal(syscall.SIGINT)
	code := copying.Wait()
	if left, _ := os.ReadDir(dir); code == 0 || len(left) > 0 {
		t.Errorf("exit code %d, and it left %v", code, left)
	}
}

func TestOperateStoppedSessionAndBrokenAuditLog(t *testing.T) {
	t.Parallel()
	stack := rig.NewStack(t, "sandbox: {warm: 0}\nlifecycle: {freeze_after: 50ms, stop_after: 100ms}\naudit: {file: log/audit.jsonl, stdout: true}")
	w, s := stack.Worker, stack.Session(t)
	stopped := func() {
		rig.Eventually(t, "the session to stop", func() bool { return operateListed(t, w, s.ID).State == "stopped" })
	}
	s.Begin(rig.BashCall("first", "echo kept >a"))()
	stopped()
	operate(t, w, "cp", s.ID+":a", w.Dir)
	stopped()
	operate(t, w, "cp", filepath.Join(w.Dir, "a"), s.ID+":b")
	rig.Contains(t, s.Must("cat b"), "kept")
	w.Await(`(?m)^\{"v":1,.*"type":"call",.*"call":"first",.*"input":\{"command":"echo kept (>|\\u003e)a"\}\}$`)

	// The worker may make the directory again between the two steps.
	rig.Eventually(t, "a file in the way of the log", func() bool {
		return os.RemoveAll(filepath.Join(w.Dir, "log")) == nil && os.WriteFile(filepath.Join(w.Dir, "log"), nil, 0o600) == nil
	})
	shellWant(t, s.Bash("touch ran"), true, `.*The call did not run.*audit log.*`)
	operateFails(t, w.Command("shell", s.ID, "--", "touch", "ran"), "audit log")
	operateFails(t, w.Command("cp", w.ConfigFile, s.ID+":ran"), "audit log")
	rig.Contains(t, operate(t, w, "ps"), s.ID)
	rig.Check(t, os.Remove(filepath.Join(w.Dir, "log")))
	shellWant(t, s.Bash("ls"), false, `(\[.*\]\n)?a\nb`)
}

func TestOperateMetricsHealthAndTraces(t *testing.T) {
	t.Parallel()
	var mu sync.Mutex
	var spans strings.Builder
	traces := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		var request collector.ExportTraceServiceRequest
		mu.Lock()
		defer mu.Unlock()
		fmt.Fprintln(&spans, r.URL.Path, r.Header.Get("X-Team"), proto.Unmarshal(body, &request), request.String())
	}))
	t.Cleanup(traces.Close)
	stack := rig.NewStack(t, "max_sessions: 3\nsandbox: {warm: 0}\ndrain: 10m\nmetrics: {listen: '127.0.0.1:0'}",
		"OTEL_EXPORTER_OTLP_ENDPOINT="+traces.URL, "OTEL_EXPORTER_OTLP_HEADERS=x-team=blue")
	w := stack.Worker
	url := w.Await(`msg="serving metrics" url=(\S+)`)[1]
	await := func(path string, parts ...string) {
		t.Helper()
		rig.Eventually(t, fmt.Sprint(path, " to have ", parts), func() bool {
			response, err := http.Get(url + path)
			rig.Check(t, err)
			defer response.Body.Close()
			body, _ := io.ReadAll(response.Body)
			page := fmt.Sprintf("%d %s", response.StatusCode, body)
			return !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(page, part) })
		})
	}
	await("/readyz", "200 ok")
	s := stack.Session(t)
	s.Begin(rig.BashCall("traced", "echo confidential"))()
	await("/metrics", "\nenvworker_sessions_awake 1\n", "\nenvworker_sessions_max 3\n", "\nenvworker_queue_depth 0\n",
		`envworker_sessions{state="running"} 1`, `envworker_calls_total{outcome="ok",profile="default",tool="bash"} 1`,
		`envworker_sandbox_start_duration_seconds_count{profile="default"`)
	if w.Reload("metrics: {listen: '127.0.0.1:1'}") {
		t.Error("a reload claimed to move the listener")
	}

	stack.Hub.Kill()
	await("/readyz", "503 the link is down")
	await("/healthz", "200 ok")
	stack.Hub.Start()
	await("/readyz", "200 ok")

	following := rig.Start(t, w.Command("logs", "-f"))
	wait := s.Begin(rig.BashCall("slow", "until [[ -e go ]]; do sleep 0.01; done"))
	following.Await(s.ID + " call bash call=slow")
	await("/metrics", "\nenvworker_calls_running 1\n")
	w.Signal(syscall.SIGTERM)
	await("/readyz", "503 ")
	await("/healthz", "200 ok")
	// Operators are served until the drain is over, which may be before the second has its exit code.
	operate(t, w, "shell", s.ID, "--", "true")
	rig.Run(t, w.Command("shell", s.ID, "--", "touch", "go"))
	if wait().IsError || w.Wait() != 0 || following.Wait() != 1 {
		t.Error("the call, the worker or logs -f ended in the wrong way")
	}
	rig.Contains(t, following.Output(), "result bash call=slow", "the worker is stopping")

	mu.Lock()
	defer mu.Unlock()
	rig.Contains(t, spans.String(), "/v1/traces blue <nil>", `"envworker"`, "execute_tool bash", `"traced"`, `"slow"`, s.ID)
	if strings.Contains(spans.String(), "confidential") {
		t.Error("a span has a call's input or result")
	}
}
