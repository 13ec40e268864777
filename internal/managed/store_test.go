package managed

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/anthropics/anthropic-sdk-go/v2"

	"github.com/envworker/envworker/e2e/standin"
)

type contents = map[string]string

// storeRig is a store whose folder is a directory of the test's.
type storeRig struct {
	*store
	t       *testing.T
	service *standin.Service
	server  *standin.Store
	dir     string
}

func newStoreRig(t *testing.T, memory contents) *storeRig {
	service := standin.New(standin.Options{})
	t.Cleanup(service.Close)
	r := &storeRig{t: t, service: service, server: service.NewStore("notes", memory), dir: filepath.Join(t.TempDir(), "notes")}
	service.NewSession(standin.Spec{Stores: []*standin.Store{r.server}}).Queue()
	client := newClient(Config{BaseURL: service.URL, Key: standin.Key})
	work, err := client.Beta.Environments.Work.Poll(t.Context(), standin.EnvironmentID, anthropic.BetaEnvironmentWorkPollParams{})
	r.must(err)
	files := folder{&hostFiles{}, r.dir}
	r.store = &store{
		remote: memories{api: &client.Beta.MemoryStores.Memories, store: r.server.ID, auth: onlyToken(tokenIn(work.Secret))},
		mount:  "/m", asideDir: t.TempDir(), basePath: filepath.Join(t.TempDir(), "base.json"), boot: "first", log: slog.New(slog.DiscardHandler),
		open: func(_ context.Context, use func(folder) error) error { return use(files) },
	}
	r.load(true)
	r.syncs(true)
	return r
}

func (r *storeRig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *storeRig) write(name, content string) {
	r.t.Helper()
	path := filepath.Join(r.dir, name)
	r.must(errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(content), 0o644)))
}

func (r *storeRig) remove(name string) { r.must(os.RemoveAll(filepath.Join(r.dir, name))) }

// syncs expects one problem for each of want, which holds a part of its text.
func (r *storeRig) syncs(list bool, want ...string) {
	r.t.Helper()
	if got := r.sync(r.t.Context(), list); !slices.EqualFunc(got, want, strings.Contains) {
		r.t.Fatalf("the sync said %q, want %q", got, want)
	}
}

func (r *storeRig) filesIn(dir string) contents {
	found := contents{}
	r.must(filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() && entry.Name() != markerName {
			var data []byte
			data, err = os.ReadFile(path)
			found[path[len(dir):]] = string(data)
		}
		return err
	}))
	return found
}

func (r *storeRig) bothHold(want contents) {
	r.t.Helper()
	if here, there := r.filesIn(r.dir), r.server.Contents(); !maps.Equal(here, want) || !maps.Equal(there, want) {
		r.t.Fatalf("the folder holds %q and the store %q, want %q", here, there, want)
	}
}

func (r *storeRig) setAside() []string { return slices.Sorted(maps.Values(r.filesIn(r.asideDir))) }

// Whatever both sides do between two syncs, they end up as the rules say, and no text of the agent's is lost.
func TestSyncFollowsTheRules(t *testing.T) {
	t.Parallel()
	random := rand.New(rand.NewPCG(1, 2))
	agreed := contents{"/keep": "so that the folder is never empty"}
	r := newStoreRig(t, agreed)
	var losers []string
	for round := range 150 {
		want := maps.Clone(agreed)
		for _, name := range []string{"/a", "/b.md", "/d/a", "/d/e/ü b"} {
			change := func(side string) string {
				return []string{agreed[name], agreed[name], "", fmt.Sprint(side, round, name), fmt.Sprint("both", round)}[random.IntN(5)]
			}
			here, there := change("here"), change("there")
			if r.remove(name); here != "" {
				r.write(name, here)
			}
			if there != agreed[name] {
				r.server.Remove(name)
				if there != "" {
					r.server.Put(name, there)
				}
			}
			switch {
			case there == agreed[name] || there == "" && here != agreed[name]:
				want[name] = here
			case here != agreed[name] && here != "" && here != there:
				losers = append(losers, here)
				fallthrough
			default:
				want[name] = there
			}
		}
		maps.DeleteFunc(want, func(_, content string) bool { return content == "" })
		if random.IntN(4) == 0 {
			r.load(false) // the next work item
		}
		if random.IntN(2) == 0 {
			r.sync(t.Context(), false)
		}
		r.sync(t.Context(), true)
		r.bothHold(want)
		agreed = want
	}
	if slices.Sort(losers); len(losers) == 0 || !slices.Equal(r.setAside(), losers) {
		t.Errorf("set aside %q, want %q", r.setAside(), losers)
	}
}

func TestSyncWithNoChangeMakesNoRequest(t *testing.T) {
	t.Parallel()
	memory := contents{}
	for i := range 250 {
		memory[fmt.Sprintf("/%d/n.md", i)] = fmt.Sprint(i)
	}
	r := newStoreRig(t, memory)
	r.bothHold(memory)
	lists := r.service.Count(standin.ListMemories)
	r.syncs(false)
	r.write("7/n.md", "changed")
	r.syncs(false)
	if got := []int{r.service.Count(standin.ListMemories) - lists, r.service.Count(standin.GetMemory), r.service.Count(standin.UpdateMemory)}; !slices.Equal(got, []int{0, 0, 1}) {
		t.Errorf("listings, reads and updates: got %v", got)
	}
}

func TestAnAccidentDeletesNoMemory(t *testing.T) {
	t.Parallel()
	memory := contents{"/a": "1", "/d/b": "2"}
	r := newStoreRig(t, memory)
	for _, gone := range [][]string{{"."}, {"a", "d"}, {"a", markerName}} {
		for _, name := range gone {
			r.remove(name)
		}
		r.syncs(false, "restored")
		r.bothHold(memory)
	}

	// A host crash can leave files missing or empty.
	r.remove("a")
	r.write("d/b", "")
	r.boot = "second"
	r.load(false)
	r.syncs(false, "/m/d/b changed")
	r.bothHold(memory)
}

func TestAFileThatCannotBeSavedHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	r := newStoreRig(t, nil)
	r.server.Put("/../escape", "x")
	r.write("a-binary", "\xff")
	r.write("b-large", strings.Repeat("x", 102_401))
	r.must(os.Symlink("fine", filepath.Join(r.dir, "c-link")))
	r.write("d-\x01", "x")
	r.write("e-\xff", "x")
	r.write("fine", strings.Repeat("x", 102_400))
	for range 2 {
		r.syncs(true, "../escape", `e-\xff`, "not UTF-8", "at most 102400", "regular file", "not a valid memory path")
	}
	if got := r.server.Contents(); len(got) != 2 || len(got["/fine"]) != 102_400 || r.service.Count(standin.CreateMemory) != 2 {
		t.Errorf("the store has %q after %d uploads", slices.Collect(maps.Keys(got)), r.service.Count(standin.CreateMemory))
	}
	if _, err := os.Stat(filepath.Join(r.dir, "../escape")); err == nil {
		t.Error("a memory was written outside the folder")
	}
}

func TestFilesAndDirectoriesTradePlaces(t *testing.T) {
	t.Parallel()
	r := newStoreRig(t, contents{"/a/b": "1", "/c/d/e": "2"})
	r.remove("a")
	r.write("a", "3")
	r.server.Remove("/c/d/e")
	r.server.Put("/c", "4")
	r.write("x", "mine")
	r.server.Put("/x/y", "5")
	r.write("z/z", "mine too")
	r.server.Put("/z", "6")
	r.syncs(true, "/m/x changed", "/m/z/z changed")
	r.bothHold(contents{"/a": "3", "/c": "4", "/x/y": "5", "/z": "6"})
	if got := r.setAside(); !slices.Equal(got, []string{"mine", "mine too"}) {
		t.Errorf("set aside %q", got)
	}
}

func TestOurOwnUploadIsNoConflict(t *testing.T) {
	t.Parallel()
	r := newStoreRig(t, contents{"/a": "1"})
	r.service.Inject(standin.Fault{Route: standin.UpdateMemory, LoseReply: true, Times: 1})
	outage := r.service.Inject(standin.Fault{Route: standin.ListMemories, Status: http.StatusUnauthorized})
	r.write("a", "2")
	r.syncs(false, "not saved yet")
	outage.Lift()
	r.write("a", "3")
	r.load(false)
	r.syncs(false)
	r.bothHold(contents{"/a": "3"})
}

func TestReadOnlyFolderOnlyFollows(t *testing.T) {
	t.Parallel()
	r := newStoreRig(t, contents{"/a": "1", "/b": "2"})
	r.readOnly = true
	r.write("a", "damaged")
	r.write("stray", "x")
	r.server.Remove("/b")
	r.server.Put("/d/c", "3")
	r.syncs(true)
	r.bothHold(contents{"/a": "1", "/d/c": "3"})
}
