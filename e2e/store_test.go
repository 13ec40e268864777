//go:build deploy

package e2e

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/klauspost/compress/zstd"
	"github.com/minio/minio-go/v7"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/e2e/standin"
	"github.com/envworker/envworker/internal/store/storetest"
)

const storeSandbox = "sandbox: {warm: 0}\n"

func storeTenTurns(t *testing.T, bucket http.Handler, image string) {
	data := rig.TempDir(t)
	rig.Check(t, os.WriteFile(filepath.Join(data, "set"), []byte("data\n"), 0o644))
	config := fmt.Sprintf("sandbox: {warm: 1, image: %s, mounts: {/workspace/in/mounted: %s}}", image, data)
	f := newStoreFleet(t, bucket, config, standin.Spec{})
	_, before := f.bash(f.a, `rm -f ~/.bashrc; mkdir -p locked/in empty; echo x > locked/in/f; chmod 555 locked/in locked
		echo odd > $'new\nline \xff'; truncate -s 300M sparse; head -c 20M /dev/urandom > random; ln random hard; ln -s /etc/passwd soft
		`+storeDescribe)
	for turn := range 10 {
		f.end()
		w := []*storeWorker{f.b, f.a}[turn%2]
		f.expect(w, storeDescribe, before, storeMovedNote)
		f.bash(w, fmt.Sprintf("n=%d; echo $n | tee -a log ~/log file-$n; rm -f file-$((n-3)); seq 30000", turn)) // which spills
		_, before = f.bash(w, storeDescribe)
	}
	f.expect(f.a, "xargs < log; cmp log ~/log; ls file-* | xargs; cat /mnt/session/tool_outputs/* | wc -l; cat in/mounted/set; du -m sparse",
		"0 1 2 3 4 5 6 7 8 9\nfile-7 file-8 file-9\n300010\ndata\n1\tsparse", "")
	f.end()
	if got := f.objects(); !regexp.MustCompile(`^11-\w+\.tar\.zst owner\.json$`).MatchString(got) {
		t.Errorf("the bucket has %s", got)
	}
	if problems := f.service.Problems(); problems != nil {
		t.Error(problems)
	}
}

// unpack returns a file from the session's first object that matches a pattern, as tar reads it.
func (f *storeFleet) unpack(pattern, file string) string {
	key := f.t.Name() + "/" + f.ID + "/" + regexp.MustCompile(pattern).FindString(f.objects())
	object, err := f.b.door.Client.GetObject(f.ctx, storetest.Bucket, key, minio.GetObjectOptions{})
	rig.Check(f.t, err)
	defer object.Close()
	plain, err := zstd.NewReader(object)
	rig.Check(f.t, err)
	defer plain.Close()
	tar := exec.Command("tar", "-xO", file)
	tar.Stdin = plain
	output, _ := rig.Run(f.t, tar)
	return output
}

var storeCases = map[string]func(t *testing.T, bucket http.Handler){
	"ten_turns": func(t *testing.T, bucket http.Handler) { storeTenTurns(t, bucket, "host") },
	"ten_turns_without_root": func(t *testing.T, bucket http.Handler) {
		storeTenTurns(t, bucket, rig.DebianImage(t, "builder"))
	},
	"a_failed_upload_loses_nothing": func(t *testing.T, bucket http.Handler) {
		f := newStoreFleet(t, bucket, storeSandbox, standin.Spec{})
		f.bash(f.a, "echo 1 > f")
		f.a.door.Break(storetest.Refuse(".tar.zst"))
		f.end()
		f.a.Await("cannot save the session's files")
		f.a.Kill()
		f.a.Start().Await("cannot save the session's files")
		time.AfterFunc(25*time.Second, func() { f.a.door.Break(nil) }) // longer than a silent owner is waited for
		f.expect(f.b, "cat f", "1", storeMovedNote)
	},
	"a_worker_vanishes_and_comes_back": func(t *testing.T, bucket http.Handler) {
		f := newStoreFleet(t, bucket, storeSandbox, standin.Spec{})
		f.bash(f.a, "echo saved > f")
		f.end()
		f.bash(f.a, "echo unsaved > f")
		open := f.Start(standin.Bash("echo ran >> count; sleep 999"))
		rig.Eventually(t, "the call", func() bool {
			log, _ := os.ReadFile(filepath.Join(f.a.StateDir, "audit.jsonl"))
			return strings.Contains(string(log), open.ID)
		})
		f.a.Kill()
		f.pick(f.b)
		f.Queue()
		rig.Contains(t, f.wait(open).Text(), "may have run", "stopped before it could save", "only as they were at 2")
		f.expect(f.b, "ls; cat f; echo newer > f", "f\nsaved", "")
		f.end()

		f.a.Start()
		f.expect(f.a, "ls; cat f", "f\nnewer", storeMovedNote)
		if got := f.unpack(`unsaved\S+`, "workspace/f"); got != "unsaved\n" {
			t.Errorf("set aside: %q", got)
		}
	},
	"a_late_save_never_wins": func(t *testing.T, bucket http.Handler) {
		f := newStoreFleet(t, bucket, storeSandbox, standin.Spec{})
		f.bash(f.a, "echo stale > f")
		f.a.door.Break(storetest.Refuse(""))
		f.end()
		f.pick(f.b)
		rig.Contains(t, f.wait(f.Start(standin.Bash("true"))).Text(), "This is a new sandbox")
		f.bash(f.b, "echo newer > f")
		f.end()
		f.a.door.Break(nil)
		f.a.Await("set aside in the bucket")
		if got := f.unpack(`1-\S+`, "workspace/f") + f.unpack(`unsaved\S+`, "workspace/f"); got != "newer\nstale\n" {
			t.Errorf("the bucket has %q", got)
		}
		f.expect(f.a, "cat f", "newer", storeMovedNote)
	},
	"a_shutdown_saves_and_no_call_runs_twice": func(t *testing.T, bucket http.Handler) {
		f := newStoreFleet(t, bucket, storeSandbox, standin.Spec{})
		f.bash(f.a, "true")
		refusing := f.service.Inject(standin.Fault{Route: standin.SendEvents, Status: http.StatusServiceUnavailable})
		undelivered := f.Start(standin.Bash("echo ran >> count"))
		rig.Eventually(t, "the result", func() bool { return refusing.Hits() > 0 })
		f.pick(f.b)
		f.StealLease()
		f.a.Await("saved the session's files")
		refusing.Lift()
		f.Queue()
		rig.Contains(t, f.wait(undelivered).Text(), "may have run", storeMovedNote)
		f.expect(f.b, "cat count; echo more >> count", "ran", "")
		f.EndTurn()
		f.pick(f.a)
		if code := f.b.Stop(); code != 0 {
			t.Errorf("exit code %d", code)
		}
		f.expect(f.a, "cat count", "ran\nmore", storeMovedNote)
	},
	"nothing_runs_without_the_files": func(t *testing.T, bucket http.Handler) {
		f := newStoreFleet(t, bucket, storeSandbox, standin.Spec{})
		f.bash(f.a, "head -c 3M /dev/urandom > big; echo 1 > last")
		f.end()
		f.pick(f.b)
		for _, suffix := range []string{"", ".tar.zst"} {
			f.b.door.Break(storetest.Refuse(suffix))
			rig.Contains(t, f.wait(f.Start(standin.Bash("touch ran"))).Text(), "did not run", "the workspace store", "AccessDenied")
		}
		f.end() // which must not save an empty sandbox

		// The worker dies in the middle of the download.
		halfway := make(chan struct{})
		f.b.door.Break(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
			if strings.HasSuffix(r.URL.Path, ".tar.zst") {
				w = &storeStall{ResponseWriter: w, room: 2 << 20, stalled: sync.OnceFunc(func() { close(halfway); <-r.Context().Done() })}
			}
			server.ServeHTTP(w, r)
		})
		call := f.Start(standin.Bash("ls | xargs; wc -c < big"))
		<-halfway
		f.b.Kill()
		f.b.door.Break(nil)
		f.b.Start()
		rig.Contains(t, f.wait(call).Text(), "big last\n3145728")
		f.end()

		name := regexp.MustCompile(`2-\S+`).FindString(f.objects())
		rig.Check(t, f.b.door.Client.RemoveObject(f.ctx, storetest.Bucket, t.Name()+"/"+f.ID+"/"+name, minio.RemoveObjectOptions{}))
		f.expect(f.a, "ls | wc -l", "0", "deleted from the workspace store")
	},
	"only_the_last_workers_retention_deletes": func(t *testing.T, bucket http.Handler) {
		f := newStoreFleet(t, bucket, storeSandbox, standin.Spec{})
		expire := func(w *storeWorker) {
			if !w.Reload(w.section + storeSandbox + "lifecycle: {delete_after: 200ms}") {
				t.Fatal("the reload failed")
			}
			rig.Eventually(t, "the deletion", func() bool {
				_, err := os.Stat(filepath.Join(w.StateDir, "sessions", f.ID))
				return err != nil
			})
		}
		f.bash(f.a, "echo 1 > f")
		f.end()
		f.expect(f.b, "cat f", "1", storeMovedNote)
		f.end()
		before := f.objects()
		if expire(f.a); f.objects() != before || before == "" {
			t.Errorf("the bucket had %q, and has %q", before, f.objects())
		}
		if expire(f.b); f.objects() != "" {
			t.Errorf("the bucket has %q", f.objects())
		}
	},
	"the_profile_moves_too": func(t *testing.T, bucket http.Handler) {
		profiles := storeSandbox + "profiles: {data: {env: {KIND: data}}}"
		f := newStoreFleet(t, bucket, profiles, standin.Spec{Metadata: map[string]string{"envworker.profile": "data"}})
		f.bash(f.a, "echo $KIND > f")
		f.end()
		if !f.b.Reload(f.b.section+storeSandbox) || f.b.Reload(storeSandbox) {
			t.Fatal("a reload may change profiles, and not the store")
		}
		f.pick(f.b)
		rig.Contains(t, f.wait(f.Start(standin.Bash("true"))).Text(), "did not run", `profile "data"`)
		f.end()
		f.expect(f.a, "cat f; echo $KIND", "data\ndata", storeMovedNote)

		f.b.Stop()
		f.b.Configure(strings.Replace(f.b.section, storetest.Bucket, "absent", 1))
		f.b.door.Break(storetest.Refuse(""))
		if output, code := rig.Run(t, f.b.Command("run")); code == 0 || !strings.Contains(output, "workspace_store: bucket absent") {
			t.Errorf("with a bucket that cannot be written, run said: %s", output)
		}
	},
}

// storeStall passes on the start of a reply.
type storeStall struct {
	http.ResponseWriter
	room    int
	stalled func()
}

func (s *storeStall) Write(p []byte) (int, error) {
	if s.room -= len(p); s.room < 0 {
		s.stalled()
	}
	return s.ResponseWriter.Write(p)
}

func TestStore(t *testing.T) {
	bucket := storetest.NewServer(t)
	for name, run := range storeCases {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			run(t, bucket)
		})
	}
}
