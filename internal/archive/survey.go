package archive

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// NoDigest stands in a survey for what is too large, unreadable, or not a regular file.
	NoDigest = "-"
	// MaxSurveyBytes is the size of the largest file that gets a digest, which is that of the largest memory.
	MaxSurveyBytes = 102_400
	// MaxSurveyFiles bounds a survey, at twice what a memory store can hold.
	MaxSurveyFiles = 20_000

	// settleTime is longer than a tick of the clock that stamps files. A file can change again within a tick and look
	// the same, so a digest is kept only for one that is older.
	settleTime = 25 * time.Millisecond
)

// Digest returns the SHA-256 of content, in hexadecimal.
func Digest(content []byte) string {
	sum := sha256.Sum256(content)
	return hex.EncodeToString(sum[:])
}

// Surveyor finds out what is in trees of small files, and reads only those that have changed since it last looked.
// The zero value is ready, and safe for concurrent use.
type Surveyor struct {
	known sync.Map // by directory: a map[stamp]string that no longer changes
}

// stamp differs after any change to a file. Unlike the modification time, the change time cannot be set back.
type stamp struct {
	inode   uint64
	size    int64
	changed unix.Timespec
}

// Survey returns the Digest, or NoDigest, of everything under dir but directories, by relative path. It follows no
// link below dir. A dir that is missing is empty, and a part that cannot be listed is an error.
func (s *Surveyor) Survey(ctx context.Context, dir string) (map[string]string, error) {
	stored, _ := s.known.Load(dir)
	known, _ := stored.(map[stamp]string)
	digests, settled := make(map[string]string, len(known)), make(map[stamp]string, len(known))
	settledBy := time.Now().Add(-settleTime).UnixNano()

	root := filepath.Clean(dir) + "/" // with the slash, dir itself may be a link
	err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		var stat unix.Stat_t
		if err == nil && !entry.IsDir() {
			err = unix.Lstat(path, &stat)
		}
		switch {
		case errors.Is(err, fs.ErrNotExist):
			return nil
		case err != nil:
			return named("list", path, err)
		case entry.IsDir():
			return context.Cause(ctx)
		case len(digests) == MaxSurveyFiles:
			return fmt.Errorf("%s has more than %d files", dir, MaxSurveyFiles)
		}
		id := stamp{stat.Ino, stat.Size, stat.Ctim}
		digest, ok := known[id]
		if !ok {
			digest = NoDigest
			if stat.Mode&unix.S_IFMT == unix.S_IFREG && stat.Size <= MaxSurveyBytes {
				digest = digestOfFile(path)
			}
		}
		if digests[path[len(root):]] = digest; digest != NoDigest && stat.Ctim.Nano() < settledBy {
			settled[id] = digest
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	s.known.Store(dir, settled)
	return digests, nil
}

func digestOfFile(path string) string {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOFOLLOW, 0)
	if err != nil {
		return NoDigest
	}
	defer file.Close()
	content, err := io.ReadAll(io.LimitReader(file, MaxSurveyBytes+1))
	if err != nil || len(content) > MaxSurveyBytes {
		return NoDigest
	}
	return Digest(content)
}
