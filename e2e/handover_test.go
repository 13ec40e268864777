package e2e

import (
	"bytes"
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/e2e/standin"
	"github.com/envworker/envworker/internal/store/storetest"
	"github.com/envworker/envworker/tools"
)

// storeFleet is two workers with one bucket, and a session whose turns go to the worker that the test picks.
type storeFleet struct {
	*standin.Session
	t       *testing.T
	ctx     context.Context
	service *standin.Service
	a, b    *storeWorker

	mu     sync.RWMutex // read-locked during a poll
	picked *storeWorker
}

type storeWorker struct {
	*rig.Worker
	door    *storetest.Door
	section string // workspace_store, for its config
}

func newStoreFleet(t *testing.T, bucket http.Handler, config string, spec standin.Spec) *storeFleet {
	ctx, cancel := context.WithTimeout(context.Background(), 4*rig.Patience)
	t.Cleanup(cancel)
	f := &storeFleet{t: t, ctx: ctx, service: standin.New(standin.Options{LeaseSeconds: 6, QuietCalls: true})}
	t.Cleanup(f.service.Close)
	f.a, f.b, f.Session = f.newWorker(bucket, config), f.newWorker(bucket, config), f.service.NewSession(spec)
	return f
}

func (f *storeFleet) newWorker(bucket http.Handler, config string) *storeWorker {
	w := &storeWorker{door: storetest.NewDoor(f.t, bucket)}
	target, err := url.Parse(f.service.URL)
	rig.Check(f.t, err)
	service := httputil.NewSingleHostReverseProxy(target)
	service.ErrorHandler = func(http.ResponseWriter, *http.Request, error) { panic(http.ErrAbortHandler) }
	front := httptest.NewServer(http.HandlerFunc(func(reply http.ResponseWriter, r *http.Request) {
		if strings.HasSuffix(r.URL.Path, "/poll") {
			for f.mu.RLock(); f.picked != w && r.Context().Err() == nil; f.mu.RLock() {
				f.mu.RUnlock()
				time.Sleep(10 * time.Millisecond)
			}
			defer f.mu.RUnlock()
			r.URL.RawQuery = "block_ms=100"
		}
		service.ServeHTTP(reply, r)
	}))
	f.t.Cleanup(front.Close)
	w.section = fmt.Sprintf("workspace_store: {endpoint: '%s', bucket: %s, prefix: %s, tls: {ca_file: %s}, "+
		"access_key: {env: STORE_ID}, secret_key: {env: STORE_KEY}}\n", w.door.URL, storetest.Bucket, f.t.Name(), w.door.CAFile)
	env := append(f.service.Env(), "ANTHROPIC_BASE_URL="+front.URL, "STORE_ID="+storetest.AccessKey, "STORE_KEY="+storetest.SecretKey)
	w.Worker = rig.NewWorker(f.t, w.section+config, env...).Start()
	return w
}

func (f *storeFleet) pick(w *storeWorker) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.picked = w
}

func (f *storeFleet) wait(call *standin.Call) tools.Result {
	f.t.Helper()
	result, err := call.Wait(f.ctx)
	rig.Check(f.t, err)
	return result
}

// bash runs a command that must succeed on w, and splits the worker's notes from its output.
func (f *storeFleet) bash(w *storeWorker, command string) (notes, output string) {
	f.t.Helper()
	f.pick(w)
	result := f.wait(f.Start(standin.Bash(command)))
	if result.IsError {
		f.t.Fatalf("%s: %s", command, result.Text())
	}
	output = strings.TrimSuffix(result.Text(), "\n")
	if end := strings.LastIndex(output, "]\n"); strings.HasPrefix(output, "[") && end > 0 {
		return output[:end+1], output[end+2:]
	}
	return "", output
}

// expect is bash with its output known, and a part of its notes. An empty part means no notes.
func (f *storeFleet) expect(w *storeWorker, command, want, inNotes string) {
	f.t.Helper()
	if notes, got := f.bash(w, command); got != want || !strings.Contains(notes, inNotes) || inNotes == "" && notes != "" {
		f.t.Fatalf("%s gave:\n%s\n%.3000s\nwant notes with %q, and:\n%.3000s", command, notes, got, inNotes, want)
	}
}

// end returns once the worker has let go of the session.
func (f *storeFleet) end() {
	f.t.Helper()
	rig.Check(f.t, f.EndItem(f.ctx))
}

func (f *storeFleet) objects() string {
	return strings.Join(f.b.door.Objects(f.t, f.t.Name()+"/"+f.ID+"/"), " ")
}

const (
	storeMovedNote = "moved to another worker. Files in /workspace, HOME and /mnt/session/tool_outputs came along. Running processes"
	storeDescribe  = `find /workspace "$HOME" /mnt/session/tool_outputs -mindepth 1 -path /workspace/in -prune -o -printf '%p %y %m %U:%G %n %T@ %l\n' \
		-type f -exec cksum {} + | sort`
)

// TestHandOver needs no real bucket. The tests in store_test.go do.
func TestHandOver(t *testing.T) {
	t.Parallel()
	f := newStoreFleet(t, storetest.NewServer(t), "sandbox: {warm: 0, setup: 'echo once | tee -a log /tmp/log'}", standin.Spec{})
	f.bash(f.a, "echo 1 | tee f ~/f /tmp/f; kept=yes")
	f.end()
	f.expect(f.a, "echo $kept", "yes", "")
	f.end()
	f.expect(f.b, "cat f ~/f log; ls /tmp; echo ${kept-gone}; echo 2 > f", "1\n1\nonce\nlog\ngone", storeMovedNote)
	f.expect(f.b, "rm ~/f; echo told", "told", "")
	f.end()
	f.expect(f.a, "cat f; ls -A ~ /tmp/f 2>&1 | grep -c 'No such\\|^f$'", "2\n1", storeMovedNote)
	f.end()

	if output, code := rig.Run(t, f.b.Command("rm", f.ID)); code != 0 || f.objects() != "" {
		t.Errorf("rm left %q, and said: %s", f.objects(), output)
	}
}

func TestHandOverOfWhatAnOperatorCopied(t *testing.T) {
	t.Parallel()
	f := newStoreFleet(t, storetest.NewServer(t), "sandbox: {warm: 0}", standin.Spec{})
	local := filepath.Join(rig.TempDir(t), "given")
	rig.Check(t, os.WriteFile(local, []byte("by hand"), 0o644))
	f.bash(f.a, "true")
	rig.Must(t, f.a.Command("cp", local, f.ID+":during"))
	f.end()
	rig.Must(t, f.a.Command("cp", local, f.ID+":between"))
	f.expect(f.b, "cat during between", "by handby hand", storeMovedNote)
	f.end()
	for _, args := range [][]string{{"cp", local, f.ID + ":stale"}, {"cp", f.ID + ":between", local}} {
		output, code := rig.Run(t, f.a.Command(args...))
		if rig.Contains(t, output, "its files are now on"); code == 0 {
			t.Errorf("%s worked on a stale copy", args)
		}
	}
}

// A subagent's results are not among the session's events, so the next worker answers its calls again.
func TestHandOverUnderASubagent(t *testing.T) {
	t.Parallel()
	f := newStoreFleet(t, storetest.NewServer(t), "sandbox: {warm: 0}", standin.Spec{})
	f.pick(f.a)
	for range 300 {
		f.wait(f.Start(managedDelegated("echo ran >> count")))
	}
	f.pick(f.b)
	f.StealLease()
	f.a.Await("saved the session's files")
	posts := f.service.Count(standin.SendEvents)
	f.Queue()
	rig.Eventually(t, "the answers", func() bool { return f.service.Count(standin.SendEvents) >= posts+300 })
	rig.Contains(t, f.wait(f.Start(managedDelegated("wc -l < count"))).Text(), storeMovedNote, "]\n300\n")
}

func TestHandOverAfterTheLeaseRanOut(t *testing.T) {
	t.Parallel()
	f := newStoreFleet(t, storetest.NewServer(t), "sandbox: {warm: 0}", standin.Spec{})
	vanish := func(w *storeWorker) {
		w.Kill()
		f.EndTurn()
		f.ExpireLease()
	}
	f.bash(f.a, "echo 1 > f")
	vanish(f.a)
	f.a.Start().Await("saved the session's files")
	f.expect(f.b, "cat f; echo 2 > f", "1", storeMovedNote)

	// After a crash of the host the journal may lack a call that ran. The record is made to look as it would then.
	vanish(f.b)
	path := filepath.Join(f.b.StateDir, "sessions", f.ID, "session.json")
	record, err := os.ReadFile(path)
	rig.Check(t, err)
	rig.Check(t, os.WriteFile(path, bytes.Replace(record, []byte(`"boot":"`), []byte(`"boot":"earlier`), 1), 0o600))
	f.b.Start().Await("saved the session's files")
	f.pick(f.a)
	rig.Contains(t, f.wait(f.Start(standin.Bash("echo 3 > f"))).Text(), "may have run", "check what is missing")
	f.expect(f.a, "cat f", "2", "")
}

func TestHandOverSetsFilesAsideDespiteAFailure(t *testing.T) {
	t.Parallel()
	f := newStoreFleet(t, storetest.NewServer(t), "sandbox: {warm: 0}", standin.Spec{})
	f.bash(f.a, "echo unsaved > f")
	f.a.Kill()
	f.pick(f.b)
	f.Queue()
	f.wait(f.Start(standin.Bash("true")))
	f.a.door.Break(storetest.Refuse(".tar.zst"))
	f.a.Start().Await("cannot be set aside")
	f.a.door.Break(nil)
	f.a.Await("set aside in the bucket")
	rig.Contains(t, f.objects(), "unsaved-")
}
