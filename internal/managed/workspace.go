package managed

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/envworker/envworker/internal/durable"
	"github.com/envworker/envworker/internal/worker"
)

// clockSkew is how far the service's clock may be ahead of ours.
const clockSkew = time.Minute

// workspace is the worker's session as an item uses it, with the skills and memory stores that belong in it.
type workspace struct {
	item    *item
	session *worker.Session
	doubted []string
	stores  []*store
	calls   atomic.Int32 // sandbox calls under way

	mu      sync.Mutex // held while skills are installed or memory is synced; guards the stores and the fields below
	record  record
	missing []skillReference    // not yet known to be in the sandbox
	named   map[string]bool     // the directories that this item's skills have taken
	said    map[string][]string // the last problems with each of skills and the stores, by directory
}

// openWorkspace needs the feed to be attached.
func (it *item) openWorkspace(ctx context.Context) (*workspace, error) {
	snapshot, past, openAtAttach := it.feed.view()
	resources, notes := it.memoryResources(snapshot.Resources)
	spec := worker.SessionSpec{ID: it.id, Driver: worker.Managed, Metadata: snapshot.Metadata}
	for _, r := range resources {
		if r.isReadOnly() {
			spec.ReadOnly = append(spec.ReadOnly, r.MountPath)
		}
	}
	session, origin, err := it.worker.Open(ctx, spec)
	if err != nil {
		return nil, err
	}
	w := &workspace{
		item: it, session: session, record: loadRecord(session, it.log), missing: snapshot.Agent.teamSkills(),
		named: map[string]bool{}, said: map[string][]string{},
	}
	if origin != worker.Kept || w.record.Boot != it.worker.BootID() {
		w.record.Skills = nil // the files are from elsewhere, or may have been lost
	}
	for _, r := range resources {
		w.stores = append(w.stores, w.newStore(r, origin != worker.Kept))
	}

	// A command that an earlier process left running would hold up its thread's shell.
	for id := range past.voided {
		session.Cancel(id)
	}

	// Whatever was answered after our last item is another worker's doing.
	since := w.record.ServedUntil
	knowsSince := origin == worker.Created || origin == worker.Kept && !since.IsZero()
	if knowsSince && past.touched.After(since) {
		notes = append(notes, lostFilesNote(origin))
	}
	leftInMidTurn := knowsSince && past.answered.After(later(since, past.turnEnd))

	rebootMark := filepath.Join(it.reboots, it.id)
	reboot, _ := os.Stat(rebootMark)
	known := len(w.record.Doubted)
	for id, at := range openAtAttach {
		beforeReboot := reboot != nil && at.Before(reboot.ModTime().Add(clockSkew))
		if (origin == worker.Abandoned || leftInMidTurn || beforeReboot) && !slices.Contains(w.record.Doubted, id) {
			w.record.Doubted = append(w.record.Doubted, id)
		}
	}
	w.doubted = w.record.Doubted
	w.record.Environment, w.record.Boot, w.record.ServedUntil = it.config.EnvironmentID, it.worker.BootID(), time.Time{}
	if w.save() && (len(w.doubted) == known || durable.Sync(recordPath(session)) == nil) && reboot != nil {
		_ = os.Remove(rebootMark) // if it stays, it is pruned
	}
	for _, note := range notes {
		session.Note(note)
	}
	it.log.Info("serving a session", "resumed", it.resumed)
	return w, nil
}

func lostFilesNote(origin worker.Origin) string {
	if origin == worker.Created {
		return "This session's earlier files are not on this worker. This is a new sandbox: earlier files, processes and shell state are gone."
	}
	return "Another worker served part of this session. The files here are as they were before that, without its changes."
}

// markReboot notes that the host went down while we served a session, so the journal may lack calls that ran. The mark
// outlasts the claim, since those calls may come back in a later delivery.
func (d *Driver) markReboot(session string) error {
	if session == "" {
		return nil
	}
	path := filepath.Join(d.reboots, session)
	if err := os.WriteFile(path, nil, 0o600); err != nil {
		return err
	}
	return durable.Sync(path)
}

// doubts reports whether a call may have run although the journal lacks it.
func (w *workspace) doubts(id string) bool { return slices.Contains(w.doubted, id) }

func (w *workspace) save() bool {
	err := saveFile(recordPath(w.session), w.record)
	if err != nil {
		w.item.log.Warn("cannot save the session's record", "error", err)
	}
	return err == nil
}

// close saves memory, which background jobs may have changed since the last call.
func (w *workspace) close(ctx context.Context) {
	w.mu.Lock()
	defer w.mu.Unlock()
	flushing, cancel := context.WithTimeout(ctx, flushTimeout)
	defer cancel()
	w.note(w.syncLocked(flushing, w.writable(), false))
	_, past, _ := w.item.feed.view()
	w.record.ServedUntil = past.latest
	w.save()
}
