package managed

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"golang.org/x/sync/errgroup"

	"github.com/envworker/envworker/internal/archive"
)

// markerName is the file that shows a folder to be a store's. It is never synced.
const markerName = ".anthropic-memory-store"

// store keeps a memory store and its folder the same. It is not safe for concurrent use.
type store struct {
	remote   memories
	mount    string // the folder, as the agent knows it
	asideDir string // where a file goes whose change loses to the store's
	readOnly bool
	open     func(context.Context, func(folder) error) error
	basePath string
	boot     string
	log      *slog.Logger

	listedAt time.Time // when a sync that listed the store last succeeded
	behind   bool      // the last sync failed
	suspect  bool      // the folder may have lost writes, so a difference from base proves nothing
	problems []string  // of the sync under way

	mu      sync.Mutex // guards the fields below while requests run side by side
	base    map[string]version
	refused map[string]refusal
}

// refusal is the service's reason for not taking a file's content.
type refusal struct{ digest, reason string }

// savedBase is the file that keeps a store's base from one item to the next.
type savedBase struct {
	Boot     string             `json:"boot"`
	Memories map[string]version `json:"memories"`
}

// load takes up the base of an earlier item. moved says that the folder is not the one that it left.
func (s *store) load(moved bool) {
	saved := loadFile[savedBase](s.basePath, s.log)
	s.base, s.refused = map[string]version{}, map[string]refusal{}
	maps.Copy(s.base, saved.Memories)
	s.suspect = moved || saved.Boot != s.boot
}

// save records base if it has changed, or has just become trustworthy.
func (s *store) save(before map[string]version, wasSuspect bool) {
	if !s.readOnly && !s.suspect && (wasSuspect || !maps.Equal(before, s.base)) {
		if err := saveFile(s.basePath, savedBase{s.boot, s.base}); err != nil {
			s.log.Warn("cannot record the state of a memory store", "error", err)
		}
	}
}

// sync sends the folder's changes to the store, and fetches those of others if list is set or a conflict shows that
// there are some. It returns what the agent should know.
func (s *store) sync(ctx context.Context, list bool) []string {
	s.problems = nil
	err := s.open(ctx, func(f folder) error {
		err := s.syncOnce(ctx, f, list || s.listedAt.IsZero())
		for range 2 {
			if isOutdated(err) || errors.Is(err, errMustList) {
				err = s.syncOnce(ctx, f, true)
			}
		}
		return err
	})
	switch s.behind = err != nil; {
	case err == nil || errors.Is(ctx.Err(), context.Canceled):
	case s.listedAt.IsZero():
		s.tell("The memory in %s could not be loaded, so files may be missing or old: %s", s.mount, reason(err))
	default:
		s.tell("The memory in %s could not be synced, so recent changes are not saved yet: %s", s.mount, reason(err))
	}
	slices.Sort(s.problems)
	return slices.Compact(s.problems)
}

var errMustList = errors.New("the folder keeps changing")

func (s *store) syncOnce(ctx context.Context, f folder, list bool) error {
	// The listing is the slow part, so it comes first, and the survey is fresh when files are replaced.
	var remote map[string]version
	if list {
		var err error
		if remote, err = s.list(ctx); err != nil {
			return err
		}
	}
	local, err := f.files.Survey(ctx, f.dir)
	if err != nil {
		return err
	}
	marker := "version 1\n" + s.remote.store
	marked := local[markerName] == archive.Digest([]byte(marker))
	delete(local, markerName)
	if !list && marked && maps.EqualFunc(local, s.base, func(digest string, v version) bool { return digest == v.Digest && v.Sent == "" }) {
		return nil // as after most calls
	}
	maps.DeleteFunc(local, func(name, _ string) bool { return s.base[name].ID == "" && !s.accepts(name) })

	doubtful := s.readOnly || s.suspect || !marked || len(local) == 0 && len(s.base) > 1
	if !list {
		// We assume that nobody else has changed the store, which the service checks for each memory that we change.
		remote = maps.Clone(s.base)
		for _, v := range remote {
			doubtful = doubtful || v.Sent != ""
		}
		if doubtful {
			return errMustList
		}
	}
	defer s.save(maps.Clone(s.base), s.suspect)
	if doubtful {
		s.distrust(local)
	}
	m := planMerge(s.base, local, remote)
	for _, name := range m.setAside {
		aside := path.Join(s.asideDir, fmt.Sprintf("%.8s", local[name]))
		if err := f.copyTo(ctx, aside, name); err != nil {
			return err
		}
		s.tell("%s/%s changed in the memory store too, and the store's version has replaced yours, which is now %s/%s. Read both and make your change again.",
			s.mount, name, aside, name)
	}
	for _, name := range m.deleteLocal {
		if err := f.remove(ctx, name); err != nil {
			return err
		}
		delete(s.base, name)
	}
	if len(m.download) > 0 || !marked {
		fetched := map[string]version{}
		err := f.write(ctx, func(put func(name, content string) error) error {
			if err := s.download(ctx, m.download, remote, fetched, put); err != nil {
				return err
			}
			return put(markerName, marker)
		})
		if err != nil {
			return err
		}
		maps.Copy(s.base, fetched)
	}
	if s.suspect = false; list {
		s.listedAt = time.Now()
	}
	// Deletions come first, since a new file may take the name of a directory.
	if err := each(ctx, m.deleteRemote, s.deleteRemote); err != nil {
		return err
	}
	return each(ctx, m.upload, func(ctx context.Context, name string) error { return s.upload(ctx, f, name, local[name]) })
}

func (s *store) list(ctx context.Context) (map[string]version, error) {
	remote := make(map[string]version, len(s.base))
	return remote, s.remote.list(ctx, false, func(m memory) error {
		if name := strings.TrimPrefix(m.Path, "/"); name != markerName && s.accepts(name) {
			remote[name] = version{ID: m.ID, Digest: m.Digest}
		}
		if len(remote) > archive.MaxSurveyFiles {
			return fmt.Errorf("it has more than %d memories", archive.MaxSurveyFiles)
		}
		return nil
	})
}

// accepts reports whether a name, which may come from a guest or the service, can be both a file's and a memory's.
func (s *store) accepts(name string) bool {
	const maxPath, maxPart = 1024, 255
	tooLong := len(name) >= maxPath || slices.ContainsFunc(strings.Split(name, "/"), func(part string) bool { return len(part) > maxPart })
	if tooLong || name == "." || !fs.ValidPath(name) || strings.ContainsAny(name, "\x00\ufffd") {
		s.tell("%.300q is not synced with the memory store: its name is too long, or not a path in UTF-8.", s.mount+"/"+name)
		return false
	}
	return true
}

// distrust keeps a difference between the folder and base from being sent to the store as the agent's wish.
func (s *store) distrust(local map[string]string) {
	if s.readOnly {
		clear(s.base)
		for name, digest := range local {
			s.base[name] = version{Digest: digest}
		}
		return
	}
	known := len(s.base)
	maps.DeleteFunc(s.base, func(name string, v version) bool { return local[name] == "" || s.suspect && local[name] != v.Digest })
	if !s.suspect && len(s.base) < known {
		s.tell("%s was emptied or lost its %s file, so it was restored from the memory store. To delete a memory, remove only that file.", s.mount, markerName)
	}
}

// download gives put the named memories, and notes their versions in fetched.
func (s *store) download(ctx context.Context, names []string, remote, fetched map[string]version, put func(name, content string) error) error {
	take := func(m memory) error {
		name := strings.TrimPrefix(m.Path, "/")
		if _, wanted := slices.BinarySearch(names, name); !wanted {
			return nil
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		fetched[name] = version{ID: m.ID, Digest: m.Digest}
		return put(name, m.Content)
	}
	if len(names) > len(remote)/fullPageSize+1 { // whichever takes fewer requests
		return s.remote.list(ctx, true, take)
	}
	return each(ctx, names, func(ctx context.Context, name string) error {
		m, err := s.remote.get(ctx, remote[name].ID)
		if err != nil {
			return err
		}
		return take(m)
	})
}

func (s *store) deleteRemote(ctx context.Context, name string) error {
	s.mu.Lock()
	old := s.base[name]
	s.mu.Unlock()
	if err := s.remote.remove(ctx, old); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.base, name)
	return nil
}

func (s *store) upload(ctx context.Context, f folder, name, digest string) error {
	s.mu.Lock()
	old, refused := s.base[name], s.refused[name]
	s.mu.Unlock()
	if digest == archive.NoDigest {
		refused = refusal{digest, fmt.Sprintf("it must be a regular file, readable, and at most %d bytes", archive.MaxSurveyBytes)}
	}
	var err error
	if refused.digest != digest {
		old, refused.reason, err = s.send(ctx, f, name, old)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if old != (version{}) {
		s.base[name] = old
	}
	delete(s.refused, name)
	if refused.reason != "" {
		s.refused[name] = refusal{digest, refused.reason}
		s.tell("%s/%s is not saved in the memory store, so other sessions will not see it: %s.", s.mount, name, refused.reason)
	}
	return err
}

// send uploads a file and returns the memory's version from now on, with the reason if this content can never be saved.
func (s *store) send(ctx context.Context, f folder, name string, old version) (_ version, refusal string, _ error) {
	content, err := f.read(ctx, name)
	if err != nil {
		return old, "", fmt.Errorf("read %s: %w", name, err)
	}
	if !utf8.Valid(content) {
		return old, "it is not UTF-8 text", nil
	}
	saved, err := s.remote.put(ctx, name, old, string(content))
	switch status := statusOf(err); {
	case err == nil:
		return version{ID: saved.ID, Digest: archive.Digest(content)}, "", nil
	case status == http.StatusBadRequest || status == http.StatusRequestEntityTooLarge:
		return old, reason(err), nil
	}
	old.Sent = archive.Digest(content)
	return old, "", err
}

func (s *store) tell(format string, args ...any) {
	s.problems = append(s.problems, fmt.Sprintf(format, args...))
}

// each does a request for every name, a few at a time, and starts no more after one has failed.
func each(ctx context.Context, names []string, do func(context.Context, string) error) error {
	group, failed := errgroup.WithContext(ctx)
	group.SetLimit(parallelRequests)
	for _, name := range names {
		group.Go(func() error {
			if err := failed.Err(); err != nil {
				return err
			}
			return do(ctx, name)
		})
	}
	return group.Wait()
}
