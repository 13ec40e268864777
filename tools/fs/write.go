package fs

import (
	"errors"
	"fmt"
	iofs "io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"

	"github.com/envworker/envworker/tools"
)

// changing makes writes and edits take turns, so that no edit undoes another, whatever names they use for a file.
var changing sync.RWMutex

type writeInput struct {
	FilePath string `json:"file_path"`
	Content  string `json:"content"`
}

func (t Tools) write(call tools.Call) (tools.Result, error) {
	in, err := tools.Decode[writeInput](call.Input, "file_path", "content")
	if err != nil {
		return tools.Result{}, err
	}
	path, err := t.resolve("file_path", in.FilePath)
	if err != nil {
		return tools.Result{}, err
	}
	if strings.HasSuffix(path, "/") {
		return tools.Result{}, fmt.Errorf("%s names a directory; add the file's name", path)
	}
	changing.Lock()
	defer changing.Unlock()
	if err := writeFile(path, []byte(in.Content)); err != nil {
		return tools.Result{}, explain(path, err)
	}
	return tools.Text(fmt.Sprintf("Wrote %s to %s", count(len(in.Content), "byte"), path)), nil
}

func writeFile(path string, content []byte) error {
	file, info, err := openRegular(path, os.O_WRONLY)
	isNew := errors.Is(err, iofs.ErrNotExist)
	if isNew {
		dir, _ := filepath.Split(path)
		if err := os.MkdirAll(dir, 0o777); err != nil {
			return err
		}
		file, info, err = openRegular(path, os.O_WRONLY|os.O_CREATE)
	}
	if err != nil {
		return err
	}
	err = errors.Join(overwrite(file, info, 0, content), file.Close())
	if err != nil && isNew {
		if made, err := filepath.EvalSymlinks(path); err == nil {
			_ = os.Remove(made) // the failed write is the error to tell
		}
	}
	return err
}

// overwrite replaces all of a file from offset on. Renaming a new file over it would lose its hard links, owner and
// attributes, and would need a writable directory and room for two copies. So it writes in place, and takes all the
// space that it needs before it touches an old byte.
func overwrite(file *os.File, old iofs.FileInfo, offset int64, content []byte) error {
	over := min(old.Size()-offset, int64(len(content)))
	if over > 0 { // the old bytes may be holes
		err := syscall.Fallocate(int(file.Fd()), 0, offset, over)
		if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
			return err
		}
	}
	if _, err := file.WriteAt(content[over:], old.Size()); err != nil {
		return errors.Join(err, file.Truncate(old.Size()))
	}
	if _, err := file.WriteAt(content[:over], offset); err != nil {
		return err
	}
	if size := offset + int64(len(content)); size < old.Size() {
		if err := file.Truncate(size); err != nil {
			return err
		}
	}
	if old.Mode()&(iofs.ModeSetuid|iofs.ModeSetgid) != 0 {
		_ = file.Chmod(old.Mode()) // writing clears these bits, and only the owner may set them again
	}
	return nil
}
