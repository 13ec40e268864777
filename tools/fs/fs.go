// Package fs is the file tools: read, write, edit, glob and grep. They run inside a sandbox, so they confine nothing:
// they reach what a shell of the same user reaches.
package fs

import (
	"context"
	"errors"
	"fmt"
	iofs "io/fs"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/envworker/envworker/tools"
)

// timeLimit ends a search or a read that would hold up the turn.
const timeLimit = 5 * time.Minute

var errTimeLimit = errors.New("timed out after 5 minutes; narrow the path or the range, or use bash with a longer timeout_ms")

// Tools serves calls. It is safe for concurrent use.
type Tools struct {
	Dir      string // where relative paths start
	SpillDir string // where long output goes
	// Memory is the sandbox's limit in bytes, or 0 for none. A file that would take more than half of it to edit or
	// to decode is refused, because running out would end the sandbox.
	Memory int64
}

// Call runs one of the file tools. When ctx ends, a read or a search stops with an error result.
func (t Tools) Call(ctx context.Context, call tools.Call) tools.Result {
	ctx, cancel := context.WithTimeoutCause(ctx, timeLimit, errTimeLimit)
	defer cancel()
	result, err := t.run(ctx, call)
	if err != nil {
		return tools.Errorf("%s: %v", call.Name, err)
	}
	return result
}

func (t Tools) run(ctx context.Context, call tools.Call) (tools.Result, error) {
	if err := context.Cause(ctx); err != nil {
		return tools.Result{}, err
	}
	switch call.Name {
	case "read":
		return t.read(ctx, call)
	case "write":
		return t.write(call)
	case "edit":
		return t.edit(call)
	case "glob":
		return t.glob(ctx, call)
	case "grep":
		return t.grep(ctx, call)
	}
	return tools.Result{}, errors.New("there is no such file tool")
}

// resolve makes the path in an input's field absolute. It leaves ".." to the kernel, since after a link it does not
// undo the element before it.
func (t Tools) resolve(field, path string) (string, error) {
	switch home := os.Getenv("HOME"); {
	case path == "":
		return "", fmt.Errorf("invalid input: %s is empty", field)
	case len(path) >= syscall.PathMax:
		return "", fmt.Errorf("invalid input: %s has %d bytes, which is too long for a path", field, len(path))
	case strings.ContainsRune(path, 0):
		return "", fmt.Errorf("invalid input: %s holds a NUL character", field)
	case home != "" && (path == "~" || strings.HasPrefix(path, "~/")):
		return home + path[1:], nil
	case path[0] == '/':
		return path, nil
	case path == ".":
		return t.Dir, nil
	}
	return join(t.Dir, strings.TrimPrefix(path, "./")), nil
}

func join(dir, name string) string {
	return strings.TrimSuffix(dir, "/") + "/" + name
}

// spare is how much memory one call may take.
func (t Tools) spare() int64 {
	if t.Memory == 0 {
		return 1 << 40
	}
	return t.Memory / 2
}

// openRegular opens a regular file. Opening a pipe or a device can block or have effects, so it looks first.
func openRegular(path string, flag int) (*os.File, iofs.FileInfo, error) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, nil, notRegular(info.Mode())
	}
	// Some files of /proc wait for data, and a pipe could have taken the name by now. A file from os.OpenFile would
	// wait for them in Go's poller, even with O_NONBLOCK, so reads go through descriptor.
	file, err := os.OpenFile(path, flag|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0o666)
	if err != nil {
		return nil, nil, err
	}
	info, err := file.Stat()
	if err == nil && !info.Mode().IsRegular() {
		err = notRegular(info.Mode())
	}
	if err != nil {
		file.Close()
		return nil, nil, err
	}
	return file, info, nil
}

func notRegular(mode iofs.FileMode) error {
	kind := "device"
	switch {
	case mode.IsDir():
		return syscall.EISDIR
	case mode&iofs.ModeNamedPipe != 0:
		kind = "named pipe"
	case mode&iofs.ModeSocket != 0:
		kind = "socket"
	}
	return fmt.Errorf("it is a %s, not a regular file; use bash for it", kind)
}

// explain names the path and the cause of a failure, and says what to do about it.
func explain(path string, err error) error {
	errno, ok := errors.AsType[syscall.Errno](err)
	if !ok {
		return fmt.Errorf("%s: %w", path, err)
	}
	advice := "look at it with bash"
	switch errno {
	case syscall.ENOENT:
		advice = "check the path, or look for it with glob"
		if target, err := os.Readlink(path); err == nil {
			advice = "it is a link to " + target + ", which does not exist"
		}
	case syscall.EISDIR:
		advice = "name a file in it; glob lists them"
	case syscall.ENOTDIR:
		advice = "a part of the path is a file; check it with ls -l"
	case syscall.ELOOP:
		advice = "the links form a loop; check them with ls -l"
	case syscall.EACCES, syscall.EPERM:
		advice = "check its mode and that of its directory with ls -ld, and use chmod or another path"
	case syscall.EROFS:
		advice = "use a path under " + tools.Workspace
	case syscall.ENOSPC, syscall.EDQUOT:
		advice = "the disk is full, so delete some files and try again"
	case syscall.ETXTBSY:
		advice = "it is a running program, so stop it or remove the file first"
	case syscall.ENAMETOOLONG:
		advice = "use a shorter name"
	}
	return fmt.Errorf("%s: %w; %s", path, errno, advice)
}

// count gives a number with its noun, as in "1 line" and "2 lines".
func count[N int | int64](n N, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
