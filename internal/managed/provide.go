package managed

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/envworker/envworker/internal/archive"
	"github.com/envworker/envworker/internal/guestwire"
	"github.com/envworker/envworker/tools"
)

const (
	memoryDir = "/mnt/memory"
	// saveTimeout is how long a result waits for its call's changes to memory. The rest follows in the background.
	saveTimeout = 10 * time.Second
	// syncTimeout allows for the largest store under the organization's rate limit.
	syncTimeout = 10 * time.Minute
	// memoriesPerInterval stretches the time between listings of a large store, which take many requests.
	memoriesPerInterval = 1000
	maxProblems         = 10
)

// memoryResources returns the memory stores that can be mounted, and a note for each that cannot.
func (it *item) memoryResources(all []resource) (usable []resource, notes []string) {
	for _, r := range all {
		if r.Type != "memory_store" {
			continue
		}
		r.MountPath = path.Clean(cmp.Or(r.MountPath, memoryDir+"/"+cmp.Or(r.Name, r.StoreID)))
		overlaps := func(other resource) bool {
			return strings.HasPrefix(r.MountPath+"/", other.MountPath+"/") || strings.HasPrefix(other.MountPath, r.MountPath+"/")
		}
		switch {
		case it.token == "":
			notes = append(notes, fmt.Sprintf("The memory in %s is not loaded or saved: the service gave this worker no token for it.", r.MountPath))
		case !strings.HasPrefix(r.MountPath, memoryDir+"/") || slices.ContainsFunc(usable, overlaps):
			notes = append(notes, fmt.Sprintf("The memory in %s is not loaded or saved: each store needs its own directory under %s.", r.MountPath, memoryDir))
		default:
			usable = append(usable, r)
		}
	}
	return usable, notes
}

func (w *workspace) newStore(r resource, moved bool) *store {
	it := w.item
	s := &store{
		remote: memories{api: &it.client.Beta.MemoryStores.Memories, store: r.StoreID, auth: onlyToken(it.token)},
		mount:  r.MountPath, asideDir: path.Join(tools.SpillDir, "memory", path.Base(r.MountPath)), readOnly: r.isReadOnly(),
		basePath: filepath.Join(w.session.Dir(), "memory-"+archive.Digest([]byte(r.StoreID))[:16]+".json"),
		boot:     it.worker.BootID(), log: it.log,
	}
	s.load(moved)
	if s.readOnly {
		onHost := folder{&hostFiles{}, w.session.ReadOnlyDir(r.MountPath)}
		s.open = func(_ context.Context, use func(folder) error) error { return use(onHost) }
		return s
	}
	s.open = func(ctx context.Context, use func(folder) error) error {
		return w.session.Guest(ctx, func(guest *guestwire.Client) error { return use(folder{guest, r.MountPath}) })
	}
	return s
}

// provide puts skills and memory in the sandbox, and the next result says what could not be done. With refresh, it
// also fetches the changes of others from each store that has not been looked at for a while.
func (w *workspace) provide(ctx context.Context, refresh bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	refresh = refresh && w.calls.Load() == 0 // a file must not be replaced while a command may be changing it
	due := slices.DeleteFunc(slices.Clone(w.stores), func(s *store) bool {
		interval := w.item.config.MemorySync * time.Duration(1+len(s.base)/memoriesPerInterval)
		isDue := s.listedAt.IsZero() || refresh && (s.behind || time.Since(s.listedAt) >= interval)
		return !isDue
	})
	if ctx.Err() != nil || len(due) == 0 && len(w.missing) == 0 {
		return
	}
	limited, cancel := context.WithTimeout(ctx, syncTimeout)
	defer cancel()
	var skillProblems []string
	var installing sync.WaitGroup
	installing.Go(func() { skillProblems = w.installSkills(limited) })
	problems := w.syncLocked(limited, due, true)
	installing.Wait()
	if ctx.Err() == nil {
		problems = append(problems, w.unsaid(skillsDir, skillProblems)...)
	}
	w.note(problems)
}

// saveMemory uploads what has changed in the memory stores, and returns notes on what could not be saved.
func (w *workspace) saveMemory(ctx context.Context) []string {
	if len(w.stores) == 0 {
		return nil
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, saveTimeout)
	defer cancel()
	return w.syncLocked(ctx, w.writable(), false)
}

func (w *workspace) writable() []*store {
	return slices.DeleteFunc(slices.Clone(w.stores), func(s *store) bool { return s.readOnly })
}

// syncLocked syncs stores side by side, and returns the problems that are new.
func (w *workspace) syncLocked(ctx context.Context, stores []*store, list bool) (problems []string) {
	found := make([][]string, len(stores))
	var syncing sync.WaitGroup
	for i, s := range stores {
		syncing.Go(func() { found[i] = s.sync(ctx, list) })
	}
	syncing.Wait()
	for i, s := range stores {
		problems = append(problems, w.unsaid(s.mount, found[i])...)
	}
	return problems
}

// unsaid logs and returns the problems of a directory that it did not have the last time. They must be sorted.
func (w *workspace) unsaid(dir string, problems []string) []string {
	before := w.said[dir]
	w.said[dir] = problems
	problems = slices.DeleteFunc(slices.Clone(problems), func(problem string) bool {
		_, said := slices.BinarySearch(before, problem)
		return said
	})
	if more := len(problems) - maxProblems; more > 0 {
		problems = append(problems[:maxProblems], fmt.Sprintf("%d more problems in %s are not shown.", more, dir))
	}
	for _, problem := range problems {
		w.item.log.Warn("told the agent of a problem", "note", problem)
	}
	return problems
}

func (w *workspace) note(problems []string) {
	for _, problem := range problems {
		w.session.Note(problem)
	}
}
