package mcpbridge

import (
	"errors"
	"os"
	"path/filepath"
	"syscall"
)

const scratchPattern = "envworker-server-*"

// A scratch is an empty directory for one process. It is locked while in use, which tells it from those that a killed
// worker has left.
type scratch struct{ *os.File }

// makeScratch makes one that is the account's alone.
func makeScratch(a account) (scratch, error) {
	if a.credential == nil {
		return scratchIn(os.TempDir())
	}
	s, err := scratchIn("/tmp") // root's TMPDIR may be closed to others
	if err != nil {
		if s, err = scratchIn(os.TempDir()); err != nil {
			return s, err
		}
	}
	if err = s.Chown(int(a.credential.Uid), int(a.credential.Gid)); err != nil {
		s.remove()
	}
	return s, err
}

// scratchIn tries again if another worker sweeps the directory away before it is locked.
func scratchIn(parent string) (s scratch, err error) {
	for range 3 {
		var dir string
		if dir, err = os.MkdirTemp(parent, scratchPattern); err != nil {
			break
		}
		if s, err = lockScratch(dir); err == nil {
			break
		}
		_ = os.Remove(dir)
	}
	return s, err
}

func lockScratch(dir string) (scratch, error) {
	file, err := os.OpenFile(dir, os.O_RDONLY|syscall.O_DIRECTORY|syscall.O_NOFOLLOW, 0)
	if err != nil {
		return scratch{}, err
	}
	if err = syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err == nil {
		_, err = os.Lstat(dir) // the last holder may have removed it
	}
	if err != nil {
		return scratch{}, errors.Join(err, file.Close())
	}
	return scratch{file}, nil
}

func (s scratch) remove() {
	_ = os.RemoveAll(s.Name()) // what stays is for the next sweep
	_ = s.Close()
}

// sweepScratch removes the directories that no live worker holds.
func sweepScratch() {
	for _, parent := range []string{"/tmp", os.TempDir()} {
		dirs, _ := filepath.Glob(filepath.Join(parent, scratchPattern))
		for _, dir := range dirs {
			if s, err := lockScratch(dir); err == nil {
				s.remove()
			}
		}
	}
}
