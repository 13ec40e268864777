package worker

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/envworker/envworker/internal/durable"
	"github.com/envworker/envworker/internal/toolset"
	"github.com/envworker/envworker/tools"
)

const (
	recordVersion = 1
	// noteChars bounds the notes in one result, which leaves a preview within 12,000 characters.
	noteChars = 2400
	maxNotes  = 100
)

var errNewerFormat = errors.New("it is from a newer envworker; run that version")

// record is what a session's directory says of it.
type record struct {
	Version  int               `json:"version"`
	Driver   Driver            `json:"driver"`
	Profile  string            `json:"profile"`
	Metadata map[string]string `json:"metadata,omitempty"`
	Tools    *toolset.Session  `json:"tools,omitempty"` // nil where the control plane applies the list
	ReadOnly []string          `json:"read_only,omitempty"`
	Created  time.Time         `json:"created"`
	Ended    time.Time         `json:"ended,omitzero"`

	// These two lag behind the journal until the session is frozen or the worker stops.
	Used  time.Time `json:"used"`
	Calls int       `json:"calls"`

	Image   string   `json:"image,omitempty"`   // pinned by the first sandbox
	Sandbox string   `json:"sandbox,omitempty"` // the live one
	Boot    string   `json:"boot,omitempty"`    // in which that was started
	SetUp   bool     `json:"set_up,omitempty"`
	Notes   []string `json:"notes,omitempty"` // for the next results

	MCPServers []string `json:"mcp_servers,omitempty"` // to which it has had a connection of its own

	Replica replica `json:"replica,omitzero"`
}

func readRecord(dir string) (r record, err error) {
	data, err := os.ReadFile(filepath.Join(dir, recordFile))
	if err != nil {
		return r, err
	}
	if err = json.Unmarshal(data, &r); r.Version > recordVersion {
		return r, fmt.Errorf("%s has format %d: %w", filepath.Join(dir, recordFile), r.Version, errNewerFormat)
	}
	if journal, _ := os.Stat(filepath.Join(dir, journalFile)); journal != nil && journal.ModTime().After(r.Used) {
		r.Used = journal.ModTime()
	}
	return r, err
}

// saveLocked needs s.mu.
func (s *Session) saveLocked() error {
	if s.deleted() {
		return ErrUnknownSession
	}
	data, err := json.Marshal(s.record)
	if err == nil {
		err = durable.Replace(filepath.Join(s.dir, recordFile), data)
	}
	s.stale = err != nil
	return err
}

// update changes the record. If that cannot be saved now it still holds, and is saved with the next change.
func (s *Session) update(change func(*record)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change(&s.record)
	s.keepLocked()
}

func (s *Session) keepLocked() {
	if err := s.saveLocked(); err != nil && !s.deleted() {
		s.log.Error("cannot save the session's record", "error", err)
	}
}

// flush saves a record that lags, and frees what is needed only for calls.
func (s *Session) flush() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stale {
		s.keepLocked()
	}
	if len(s.running) == 0 && !s.unwritten {
		s.journal = nil
	}
}

// syncRecords puts the records of new sessions on disk, off the path of their first calls.
func (w *Worker) syncRecords() {
	w.mu.Lock()
	sessions := w.unsynced
	w.unsynced = nil
	w.mu.Unlock()
	for _, s := range sessions {
		_ = s.sync(recordFile) // it logs a failure
	}
}

// sync waits until the session's directory, and those files in it, are on disk.
func (s *Session) sync(names ...string) error {
	var paths []string
	for _, name := range names {
		paths = append(paths, filepath.Join(s.dir, name))
	}
	err := durable.Sync(append(paths, s.dir)...)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		s.log.Error("cannot sync the session's files", "error", err)
	}
	return err
}

// Note tells the agent something once, in the next result.
func (s *Session) Note(text string) { s.update(func(r *record) { r.note(text) }) }

// Notes returns those that wait for a result. After a move, the first result may be one that the service already has
// from the last worker, and the driver must then give the notes back.
func (s *Session) Notes() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.record.Notes)
}

func (r *record) note(text string) {
	if text = fmt.Sprintf("%.*s", noteChars, text); len(r.Notes) < maxNotes && !slices.Contains(r.Notes, text) {
		r.Notes = append(r.Notes, text)
	}
}

// tell moves as many notes into a result as it has room for, and reports whether there were any.
func (r *record) tell(result *tools.Result) bool {
	n := 0
	for size := 0; n < len(r.Notes) && (n == 0 || size+len(r.Notes[n]) <= noteChars); n++ {
		size += len(r.Notes[n])
	}
	*result, r.Notes = result.WithNotes(r.Notes[:n]...), r.Notes[n:]
	return n > 0
}
