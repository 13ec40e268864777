// Package journal remembers a session's calls, so that none runs twice and each result can be given again.
//
// The file has a line of JSON for its version, for the start of each call and for each result. Lines are written at
// once, so they outlast the process. Syncing them is left to the caller.
package journal

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"

	"github.com/envworker/envworker/tools"
)

const (
	version = 1
	// maxResultBytes is how much of results a journal holds before it drops the older half. IDs are never dropped.
	maxResultBytes = 64 << 20
)

type line struct {
	Version int           `json:"version,omitempty"`
	ID      string        `json:"id,omitempty"`
	Sandbox string        `json:"sandbox,omitempty"`
	Done    bool          `json:"done,omitempty"`
	Result  *tools.Result `json:"result,omitempty"`
}

// Entry is what is known of a call that has started.
type Entry struct {
	// Sandbox is the one that it was sent to, if any.
	Sandbox string
	Done    bool

	offset, size int64         // of the line with its result
	unwritten    *tools.Result // a result that the file could not take
}

// Journal is one session's. It holds no file open, and is not safe for concurrent use.
type Journal struct {
	path        string
	limit       int64
	entries     map[string]Entry
	ids         []string // of the entries, oldest first
	size        int64    // of the file's whole lines
	resultBytes int64
}

// Open reads the journal at path, which need not exist.
func Open(path string) (*Journal, error) {
	j := &Journal{path: path, limit: maxResultBytes, entries: map[string]Entry{}}
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return j, nil
	} else if err != nil {
		return nil, err
	}
	defer file.Close()
	for reader := bufio.NewReader(file); ; {
		data, err := reader.ReadBytes('\n')
		if errors.Is(err, io.EOF) {
			return j, nil // the next line is written over one that was torn
		} else if err != nil {
			return nil, err
		}
		var l line
		if json.Unmarshal(data, &l) == nil && l.Version > version { // a crash of the host can leave a line unreadable
			return nil, fmt.Errorf("%s has format %d, and this build reads format %d: use a newer envworker", path, l.Version, version)
		}
		j.note(l, int64(len(data)))
	}
}

func (j *Journal) note(l line, size int64) {
	if l.ID != "" {
		entry := Entry{Sandbox: l.Sandbox, Done: l.Done}
		if l.Result != nil {
			entry.offset, entry.size = j.size, size
		}
		if _, known := j.entries[l.ID]; !known {
			j.ids = append(j.ids, l.ID)
		}
		j.entries[l.ID] = entry
		j.resultBytes += entry.size
	}
	j.size += size
}

// Len counts the calls.
func (j *Journal) Len() int { return len(j.entries) }

// Latest returns the IDs of the last n calls to start, oldest first.
func (j *Journal) Latest(n int) []string { return slices.Clone(j.ids[max(len(j.ids)-n, 0):]) }

// Find reports whether a call has started.
func (j *Journal) Find(id string) (Entry, bool) {
	entry, found := j.entries[id]
	return entry, found
}

// Result returns the result of a call that is done.
func (j *Journal) Result(entry Entry) (tools.Result, error) {
	if entry.unwritten != nil {
		return *entry.unwritten, nil
	}
	if entry.size == 0 {
		return tools.Errorf("This call ran earlier, and its result is no longer kept. It was not run again."), nil
	}
	file, err := os.Open(j.path)
	if err != nil {
		return tools.Result{}, err
	}
	defer file.Close()
	l := line{Result: &tools.Result{}}
	err = json.NewDecoder(io.NewSectionReader(file, entry.offset, entry.size)).Decode(&l)
	return *l.Result, err
}

// Start records that a call is about to run. If it fails, the call must not.
func (j *Journal) Start(id, sandbox string) error { return j.append(line{ID: id, Sandbox: sandbox}) }

// Finish records a call's result. If it fails, the result is still known for as long as this Journal lasts.
func (j *Journal) Finish(id string, result tools.Result) error {
	if err := j.append(line{ID: id, Done: true, Result: &result}); err != nil {
		j.note(line{ID: id}, 0)
		j.entries[id] = Entry{Done: true, unwritten: &result}
		return err
	}
	if j.resultBytes > j.limit {
		return j.compact()
	}
	return nil
}

func (j *Journal) append(l line) error {
	if j.size == 0 && l.Version == 0 {
		if err := j.append(line{Version: version}); err != nil {
			return err
		}
	}
	file, err := os.OpenFile(j.path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	data := encode(l)
	_, err = file.WriteAt(data, j.size)
	if err = errors.Join(err, file.Close()); err == nil {
		j.note(l, int64(len(data)))
	}
	return err
}

func encode(l line) []byte {
	var buffer bytes.Buffer
	encoder := json.NewEncoder(&buffer)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(l) // it holds nothing that can fail
	return buffer.Bytes()
}

// compact rewrites the file with only the results that end in its last half limit of bytes.
func (j *Journal) compact() error {
	old, err := os.Open(j.path)
	if err != nil {
		return err
	}
	defer old.Close()
	draft, err := os.OpenFile(j.path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	fresh := Journal{path: j.path, limit: j.limit, entries: make(map[string]Entry, len(j.entries))}
	writer := bufio.NewWriterSize(draft, 256<<10) // which keeps its first error for Flush
	put := func(l line) {
		size, _ := writer.Write(encode(l))
		fresh.note(l, int64(size))
	}
	put(line{Version: version})
	for _, id := range j.ids {
		if entry := j.entries[id]; entry.size == 0 || entry.offset+entry.size < j.size-j.limit/2 {
			put(line{ID: id, Sandbox: entry.Sandbox, Done: entry.Done, Result: entry.unwritten})
		} else if _, err = io.CopyN(writer, io.NewSectionReader(old, entry.offset, entry.size), entry.size); err != nil {
			break
		} else {
			fresh.note(line{ID: id, Done: true, Result: &tools.Result{}}, entry.size)
		}
	}
	if err := errors.Join(err, writer.Flush(), draft.Close()); err != nil {
		return err
	}
	if err := os.Rename(draft.Name(), j.path); err != nil {
		return err
	}
	*j = fresh
	return nil
}
