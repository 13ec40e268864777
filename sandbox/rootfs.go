package sandbox

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/containerd/containerd/v2/core/mount"
	"golang.org/x/sys/unix"
)

// mounterID is what the host's root is on a disk. Overlayfs makes its work files as the host's root, so that needs
// an ID there, and it must be one that the sandbox lacks.
const mounterID = 1<<31 - 2

const ballastBytes = 256 << 10

// staging is where a sandbox's file systems are put together for the OCI runtime. It is unmounted as soon as the
// sandbox exists. From then on only the sandbox holds the mounts, so they cannot leak, and the host's mount table
// (which each new sandbox copies) does not grow.
type staging string

func (s staging) path(names ...string) string {
	return filepath.Join(string(s), filepath.Join(names...))
}

// assemble mounts the root, an overlay of the disk on the image. Both are ID-mapped, so that they hold owners as the
// sandbox sees them, whichever range it has.
func (s staging) assemble(ctx context.Context, spec Spec, ids idRange, guest string) error {
	mapping := fmt.Sprintf("0:%d:%d,%d:0:1", ids, idsPerSandbox, mounterID)
	userns, err := mount.GetUsernsFD(mapping, mapping)
	if err != nil {
		return fmt.Errorf("make a user namespace: %w (the sysctl user.max_user_namespaces must allow it)", err)
	}
	defer userns.Close()
	if err := errors.Join(mkdir(string(s), 0o711), unix.Mount("tmpfs", string(s), "tmpfs", 0, "mode=711,size=64k")); err != nil {
		return err
	}
	if err := errors.Join(os.WriteFile(s.path("guest"), nil, 0o600), unix.Mount(guest, s.path("guest"), "", unix.MS_BIND, "")); err != nil {
		return err
	}

	disk, err := mountDisk(ctx, spec.DiskFile)
	if err != nil {
		return err
	}
	if err := s.attach("disk", disk, userns); err != nil {
		return err
	}
	// The sandbox never sees the top of its disk, so it cannot have replaced what is there.
	_ = os.Remove(s.path("disk", "ballast")) // a new disk has none
	defer s.keepBallast()
	for name, owner := range map[string][2]uint32{"upper": {}, "work": {}, "workspace": {spec.Image.uid, spec.Image.gid}} {
		if err := s.ownedDir(name, int(ids)+int(owner[0]), int(ids)+int(owner[1])); err != nil {
			return err
		}
	}

	if err := s.clearAccounts(); err != nil {
		return err
	}

	lower := []string{s.path("top")}
	if err := s.attachLayers("top", spec.Image.top, userns); err != nil {
		return err
	}
	if layers := spec.Image.layers; len(layers) > 0 {
		snapshots := filepath.Dir(filepath.Dir(layers[0])) // each is snapshots/N/fs
		if err := s.attachLayers("l", snapshots, userns); err != nil {
			return err
		}
		for _, layer := range layers {
			lower = append(lower, s.path("l", strings.TrimPrefix(layer, snapshots)))
		}
	}
	// containerd's mount shortens a list of layers that is too long for the kernel.
	root := mount.Mount{Type: "overlay", Source: "overlay", Options: []string{"nodev", "index=off", "metacopy=off", "xino=off",
		"lowerdir=" + strings.Join(lower, ":"), "upperdir=" + s.path("disk", "upper"), "workdir=" + s.path("disk", "work")}}
	if err := errors.Join(mkdir(s.path("root"), 0o755), root.Mount(s.path("root"))); err != nil {
		return fmt.Errorf("mount the root: %w (the host needs the overlay module: modprobe overlay)", err)
	}
	return nil
}

// keepBallast sets space aside for the next mount: on a full disk an overlay cannot make its work directory, and is then
// read-only, so nothing could be deleted.
func (s staging) keepBallast() {
	if file, err := os.OpenFile(s.path("disk", "ballast"), os.O_WRONLY|os.O_CREATE, 0o600); err == nil {
		_ = unix.Fallocate(int(file.Fd()), 0, 0, ballastBytes) // it keeps as much as there is
		_ = file.Close()
	}
}

// clearAccounts moves aside an /etc/passwd or /etc/group that the workload has made a pipe or a link. The OCI runtime reads
// them, and would wait for ever while other sandboxes wait for it. Nothing runs on this disk now, and no link is followed.
func (s staging) clearAccounts() error {
	for _, name := range []string{"etc", "etc/passwd", "etc/group"} {
		path := s.path("disk", "upper", name)
		if info, err := os.Lstat(path); err == nil && info.Mode()&(fs.ModeSymlink|fs.ModeNamedPipe) != 0 {
			if err := os.Rename(path, path+".moved-"+rand.Text()[:6]); err != nil {
				return err
			}
		}
	}
	return nil
}

// ownedDir makes a directory at the top of the disk, unless it exists.
func (s staging) ownedDir(name string, uid, gid int) error {
	dir := s.path("disk", name)
	if _, err := os.Lstat(dir); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := errors.Join(mkdir(dir+".new", 0o755), os.Chown(dir+".new", uid, gid)); err != nil {
		return err
	}
	return os.Rename(dir+".new", dir)
}

func (s staging) attachLayers(name, dir string, userns *os.File) error {
	fd, err := unix.OpenTree(unix.AT_FDCWD, dir, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return fmt.Errorf("open %s: %w", dir, err)
	}
	return s.attach(name, os.NewFile(uintptr(fd), dir), userns)
}

// attach maps the IDs of a detached mount, puts it in place and closes it.
func (s staging) attach(name string, detached, userns *os.File) error {
	defer detached.Close()
	attr := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_IDMAP, Userns_fd: uint64(userns.Fd())}
	if err := unix.MountSetattr(int(detached.Fd()), "", unix.AT_EMPTY_PATH, &attr); err != nil {
		return fmt.Errorf("map the user IDs of %s: %w (put it on ext4, XFS or Btrfs, such as a volume)", detached.Name(), err)
	}
	if err := mkdir(s.path(name), 0o700); err != nil {
		return err
	}
	return unix.MoveMount(int(detached.Fd()), "", unix.AT_FDCWD, s.path(name), unix.MOVE_MOUNT_F_EMPTY_PATH)
}

// remove unmounts everything. Removing the mount point also ends the copies in other mount namespaces.
func (s staging) remove() error {
	_ = unix.Unmount(string(s), unix.MNT_DETACH) // if it is still mounted, the removal says so
	if err := unix.Rmdir(string(s)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("remove %s: %w", s, err)
	}
	return nil
}

// newMount makes a mount that is not attached anywhere. An option is a flag, or key=value.
func newMount(kind string, attributes int, options ...string) (*os.File, error) {
	fd, err := unix.Fsopen(kind, unix.FSOPEN_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("mount %s: %w", kind, err)
	}
	defer unix.Close(fd)
	for _, option := range options {
		if key, value, found := strings.Cut(option, "="); found {
			err = unix.FsconfigSetString(fd, key, value)
		} else {
			err = unix.FsconfigSetFlag(fd, key)
		}
		if err != nil {
			return nil, fmt.Errorf("mount %s with %s: %w", kind, option, err)
		}
	}
	if err := unix.FsconfigCreate(fd); err != nil {
		return nil, fmt.Errorf("mount %s: %w", kind, err)
	}
	mounted, err := unix.Fsmount(fd, unix.FSMOUNT_CLOEXEC, attributes)
	if err != nil {
		return nil, fmt.Errorf("mount %s: %w", kind, err)
	}
	return os.NewFile(uintptr(mounted), kind), nil
}
