package journal

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/envworker/envworker/tools"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, path string) *Journal {
	t.Helper()
	j, err := Open(path)
	must(t, err)
	j.limit = 4000
	return j
}

func TestNoIDIsForgottenAndNoResultIsWrong(t *testing.T) {
	for seed := range uint64(20) {
		random, path := rand.New(rand.NewPCG(seed, 1)), filepath.Join(t.TempDir(), "journal")
		j, started, finished := open(t, path), []string{}, map[string]tools.Result{}
		for step := range 150 {
			switch random.IntN(6) {
			case 0: // the process dies in the middle of a line
				file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
				must(t, err)
				_, err = file.WriteString(`{"id":"torn","done":true,"result":{"content":[{"text":"` + strings.Repeat("x", random.IntN(400)))
				must(t, err)
				must(t, file.Close())
				j = open(t, path)
			case 1, 2:
				started = append(started, fmt.Sprint("call", step))
				must(t, j.Start(started[len(started)-1], "box"))
			default:
				for _, id := range started {
					if _, done := finished[id]; !done && random.IntN(2) == 0 {
						finished[id] = tools.Result{IsError: step%2 == 0, Content: []tools.Block{
							tools.TextBlock(id + strings.Repeat("é\n\"<", random.IntN(60))), tools.MediaBlock("image/png", []byte{0, 10})}}
						must(t, j.Finish(id, finished[id]))
						if entry, _ := j.Find(id); entry.size == 0 {
							t.Fatalf("seed %d: the newest result was dropped", seed)
						}
					}
				}
			}
		}
		dropped := 0
		for _, j := range []*Journal{j, open(t, path)} {
			for _, id := range started {
				entry, found := j.Find(id)
				want, done := finished[id]
				if !found || entry.Done != done || !done && entry.Sandbox != "box" || j.Len() != len(started) {
					t.Fatalf("seed %d: %s is %+v, among %d", seed, id, entry, j.Len())
				}
				if got, err := j.Result(entry); done && strings.Contains(got.Text(), "no longer kept") {
					dropped++
				} else if done && (err != nil || !reflect.DeepEqual(got, want)) {
					t.Fatalf("seed %d: %s has the result %v: %v", seed, id, got, err)
				}
			}
			if got := j.Latest(10); !reflect.DeepEqual(got, started[len(started)-10:]) {
				t.Errorf("seed %d: the latest calls are %q", seed, got)
			}
			if j.resultBytes > j.limit {
				t.Errorf("seed %d: it holds %d bytes of results", seed, j.resultBytes)
			}
		}
		if dropped == 0 {
			t.Errorf("seed %d: it never compacted", seed)
		}
	}
}

func TestFormatOneOpens(t *testing.T) {
	path := filepath.Join(t.TempDir(), "journal")
	must(t, os.WriteFile(path, []byte(`{"version":1}
{"id":"a","sandbox":"box"}
`+"\x00\x00 lost in a crash of the host"+`
{"id":"b"}
{"id":"b","done":true,"result":{"content":[{"type":"text","text":"hi"}],"is_error":true}}
`), 0o600))
	j := open(t, path)
	a, _ := j.Find("a")
	b, _ := j.Find("b")
	if result, err := j.Result(b); a.Done || a.Sandbox != "box" || err != nil || !reflect.DeepEqual(result, tools.Errorf("hi")) {
		t.Errorf("got %+v and %+v: %v", a, result, err)
	}
	must(t, os.WriteFile(path, []byte("{\"version\":2}\n"), 0o600))
	if _, err := Open(path); err == nil || !strings.Contains(err.Error(), "newer envworker") {
		t.Errorf("a newer format: %v", err)
	}
}

func TestResultThatCannotBeWrittenIsStillKnown(t *testing.T) {
	j := open(t, filepath.Join(t.TempDir(), "missing", "journal"))
	if j.Start("a", "") == nil || j.Len() != 0 || j.Finish("b", tools.Text("kept")) == nil {
		t.Fatal("a write that failed passed for done")
	}
	entry, _ := j.Find("b")
	if result, err := j.Result(entry); err != nil || result.Text() != "kept" {
		t.Errorf("got %v: %v", result, err)
	}
}
