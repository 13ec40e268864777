//go:build linux

package guest

import (
	"context"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/envworker/envworker/internal/archive"
	"github.com/envworker/envworker/tools"
)

func snapshot(ctx context.Context, w io.Writer) error {
	trees, err := ownFiles()
	if err != nil {
		return err
	}
	return trees.Pack(ctx, w)
}

func restore(ctx context.Context, r io.Reader) error {
	trees, err := ownFiles()
	if err == nil {
		err = trees.Restore(ctx, r)
	}
	if err == nil {
		_, err = io.Copy(io.Discard, r) // its source may end in an error
	}
	if err != nil {
		return err
	}
	// Or a crash of the host could lose old files, and the next snapshot would replace the archive that has them.
	disk, err := os.Open("/")
	if err != nil {
		return err
	}
	defer disk.Close()
	return unix.Syncfs(int(disk.Fd()))
}

// ownFiles are those that follow a session to another worker. Mounts among them are not the session's, and neither
// is what the image put there for another user, which a sandbox without root can neither make nor replace.
func ownFiles() (archive.Trees, error) {
	mounts, err := mountinfo.GetMounts(nil)
	if err != nil {
		return archive.Trees{}, err
	}
	mounted := map[string]bool{}
	for _, mount := range mounts {
		mounted[mount.Mountpoint[1:]] = mount.Mountpoint != tools.Workspace
	}
	uid := uint32(os.Geteuid())
	leave := func(name string, info fs.FileInfo) bool {
		foreign := uid != 0 && info.Sys().(*syscall.Stat_t).Uid != uid
		return mounted[name] || foreign && (!info.IsDir() || unix.Access("/"+name, unix.R_OK|unix.X_OK) != nil)
	}
	return archive.Trees{Root: "/", Names: outermost(tools.Workspace, os.Getenv("HOME"), tools.SpillDir), Leave: leave}, nil
}

// outermost names, from the root, those of paths that exist and are not inside another. For a link it names both ends.
func outermost(paths ...string) (names []string) {
	var found []string
	for _, path := range paths {
		path = filepath.Clean(path)
		if parent, err := filepath.EvalSymlinks(filepath.Dir(path)); err == nil && filepath.IsAbs(path) {
			target, _ := filepath.EvalSymlinks(path)
			found = append(found, filepath.Join(parent, filepath.Base(path)), target)
		}
	}
	slices.Sort(found)
	for _, path := range found {
		inside := func(name string) bool { return strings.HasPrefix(path+"/", "/"+name+"/") }
		if _, err := os.Lstat(path); err == nil && path != "/" && !slices.ContainsFunc(names, inside) {
			names = append(names, path[1:])
		}
	}
	return names
}
