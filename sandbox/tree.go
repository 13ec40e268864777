package sandbox

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// tree is a small directory tree in memory. A directory comes before what it holds.
type tree []entry

type entry struct {
	path     string
	mode     fs.FileMode
	uid, gid int
	data     []byte // a file's content, or a link's target
}

func dirEntry(path string, perm fs.FileMode) entry { return entry{path: path, mode: fs.ModeDir | perm} }
func fileEntry(path, content string) entry {
	return entry{path: path, mode: 0o644, data: []byte(content)}
}

// write puts the tree in a directory of under that is named for its content, unless that exists, and returns it.
func (t tree) write(under string) (string, error) {
	hash := sha256.New()
	for _, e := range t {
		fmt.Fprintf(hash, "%q %d %d %d %d\n", e.path, e.mode, e.uid, e.gid, len(e.data))
		hash.Write(e.data)
	}
	// Nothing is synced, so a copy from before a crash of the host is not to be trusted.
	hash.Write([]byte(BootID()))
	dir := filepath.Join(under, shortHash(hash.Sum(nil)))
	if _, err := os.Stat(dir); err == nil {
		return dir, nil
	}
	draft := dir + ".new"
	if err := errors.Join(os.RemoveAll(draft), os.MkdirAll(under, 0o700), mkdir(draft, 0o755)); err != nil {
		return "", err
	}
	for _, e := range t {
		if err := e.write(filepath.Join(draft, e.path)); err != nil {
			return "", err
		}
	}
	return dir, os.Rename(draft, dir)
}

func (e entry) write(path string) (err error) {
	switch e.mode.Type() {
	case fs.ModeSymlink:
		return os.Symlink(string(e.data), path)
	case fs.ModeDir:
		err = mkdir(path, 0o700)
	default:
		err = os.WriteFile(path, e.data, 0o600)
	}
	if err != nil {
		return err
	}
	return errors.Join(os.Chown(path, e.uid, e.gid), os.Chmod(path, e.mode))
}

// BootID changes each time the host starts.
func BootID() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // always there on Linux
	return strings.TrimSpace(string(id))
}
