package managed

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/envworker/envworker/internal/durable"
	"github.com/envworker/envworker/internal/worker"
)

// record is what we keep about a session from one item to the next.
type record struct {
	Environment string `json:"environment"`
	Boot        string `json:"boot"`
	// ServedUntil is the time of the last event that an item of ours saw. It is zero while one is open.
	ServedUntil time.Time `json:"served_until,omitzero"`
	// Doubted lists the calls that may have run although the journal lacks them.
	Doubted []string `json:"doubted,omitempty"`
	// Skills gives the ID of the version in the sandbox, by directory name.
	Skills map[string]string `json:"skills,omitempty"`
}

func recordPath(session *worker.Session) string { return filepath.Join(session.Dir(), "managed.json") }

func loadRecord(session *worker.Session, log *slog.Logger) record {
	return loadFile[record](recordPath(session), log)
}

type versioned[T any] struct {
	Version int `json:"version"`
	Value   T   `json:"value"`
}

// loadFile returns the zero value if the file is missing or unreadable, as it may be after a host crash. What is kept
// this way must be safe to lose.
func loadFile[T any](path string, log *slog.Logger) T {
	var file versioned[T]
	data, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(data, &file)
	}
	if err == nil && file.Version != formatVersion {
		err = fmt.Errorf("its version is %d", file.Version)
	}
	if err == nil {
		return file.Value
	}
	if !errors.Is(err, fs.ErrNotExist) {
		log.Warn("ignoring an unreadable file", "file", path, "error", err)
	}
	return *new(T)
}

// saveFile replaces a file whole. It does not wait for the disk.
func saveFile[T any](path string, value T) error {
	data, err := json.Marshal(versioned[T]{formatVersion, value})
	if err != nil {
		return err
	}
	return durable.Replace(path, data)
}
