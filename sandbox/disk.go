package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	blockSize = 4096
	loopMajor = 7
)

// diskTemplates holds an empty ext4 file system of each size, as its few blocks that are not zero. Copying those is
// much quicker than mkfs.
type diskTemplates struct {
	mu     sync.Mutex
	bySize map[int64][]extent
}

type extent struct {
	offset int64
	data   []byte
}

// create makes a sparse disk file. It appears whole or not at all.
func (t *diskTemplates) create(ctx context.Context, path string, size int64) (err error) {
	file, err := os.OpenFile(path+".new", os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	defer func() {
		if err = errors.Join(err, file.Close()); err == nil {
			err = os.Rename(file.Name(), path)
		}
		if err != nil {
			_ = os.Remove(file.Name())
		}
	}()
	if err := file.Truncate(size); err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	extents, known := t.bySize[size]
	if !known {
		if extents, err = format(ctx, file); err != nil {
			return err
		}
		if t.bySize == nil {
			t.bySize = map[int64][]extent{}
		}
		t.bySize[size] = extents
		return nil
	}
	for _, e := range extents {
		if _, err := file.WriteAt(e.data, e.offset); err != nil {
			return err
		}
	}
	return nil
}

// format runs mkfs, and returns what it wrote. The journal keeps the disk whole through a crash of the host. The
// file is all zeros, so nothing needs initialising, and a backup superblock would be no safer than the first.
func format(ctx context.Context, file *os.File) ([]extent, error) {
	mkfs := exec.CommandContext(ctx, "mkfs.ext4", "-q", "-F", "-b", "4096", "-i", "8192", "-I", "256", "-m", "0", "-e", "remount-ro",
		"-O", "^resize_inode,sparse_super2", "-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard,num_backup_sb=0", file.Name())
	if out, err := mkfs.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("mkfs.ext4: %w: %s", err, out)
	}
	var extents []extent
	for offset := int64(0); ; {
		start, err := file.Seek(offset, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return extents, nil
		} else if err != nil {
			return nil, err
		}
		end, err := file.Seek(start, unix.SEEK_HOLE)
		if err != nil {
			return nil, err
		}
		for offset = start; offset < end; offset += blockSize {
			block := make([]byte, min(blockSize, end-offset))
			if _, err := file.ReadAt(block, offset); err != nil {
				return nil, err
			}
			if slices.ContainsFunc(block, func(b byte) bool { return b != 0 }) {
				extents = append(extents, extent{offset, block})
			}
		}
	}
}

// lockDisk opens a disk file once no loop device has it. A loop device keeps the open file, and so the lock, for as
// long as it is attached, which makes attaching a disk twice impossible.
func lockDisk(ctx context.Context, path string) (*os.File, error) {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	if err := await(ctx, func() bool { return unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil }); err != nil {
		return nil, errors.Join(fmt.Errorf("%s is still mounted by an earlier sandbox: %w", path, err), file.Close())
	}
	return file, nil
}

// mountDisk returns a mount of the disk file that is not attached anywhere yet. When the last user of that mount has
// gone, the kernel frees the loop device.
func mountDisk(ctx context.Context, path string) (*os.File, error) {
	disk, err := lockDisk(ctx, path)
	if err != nil {
		return nil, err
	}
	defer disk.Close()
	var mounted *os.File
	if !hasErrors(disk) {
		if mounted, err = mountLoop(disk); !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.EUCLEAN) && !errors.Is(err, unix.EBADMSG) {
			return mounted, err
		}
	}
	if err := repair(ctx, disk.Name()); err != nil {
		return nil, err
	}
	return mountLoop(disk)
}

func mountLoop(disk *os.File) (*os.File, error) {
	loop, err := attachLoop(disk)
	if err != nil {
		return nil, fmt.Errorf("attach a loop device: %w (the host needs the loop module: modprobe loop)", err)
	}
	defer loop.Close()
	return newMount("ext4", unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NODEV|unix.MOUNT_ATTR_NOATIME,
		"source="+loop.Name(), "discard", "noinit_itable", "no_prefetch_block_bitmaps")
}

// hasErrors reports whether the kernel has met errors in a disk.
func hasErrors(disk *os.File) bool {
	const stateOffset, errorsSeen = 1024 + 0x3A, 2
	var state [1]byte
	_, _ = disk.ReadAt(state[:], stateOffset) // a disk that cannot be read does not mount either
	return state[0]&errorsSeen != 0
}

// isBlank reports whether a disk file is missing, or has no data at all, as when the host crashed just after making it.
func isBlank(path string) bool {
	disk, err := os.Open(path)
	if err != nil {
		return errors.Is(err, fs.ErrNotExist)
	}
	defer disk.Close()
	_, err = disk.Seek(0, unix.SEEK_DATA)
	return errors.Is(err, unix.ENXIO)
}

func repair(ctx context.Context, path string) error {
	fsck := exec.CommandContext(ctx, "e2fsck", "-f", "-y", path)
	if out, err := fsck.CombinedOutput(); err != nil && fsck.ProcessState.ExitCode() != 1 { // 1 is "corrected"
		return fmt.Errorf("repair %s: %w: %.2000s", path, err, out)
	}
	return nil
}

// loopMu keeps this process from racing itself for the free device.
var loopMu sync.Mutex

// attachLoop differs from containerd's in taking an open file, and in making the node that a container's /dev lacks.
func attachLoop(disk *os.File) (*os.File, error) {
	control, err := os.OpenFile("/dev/loop-control", os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer control.Close()
	config := unix.LoopConfig{Fd: uint32(disk.Fd()), Info: unix.LoopInfo64{Flags: unix.LO_FLAGS_AUTOCLEAR}}
	loopMu.Lock()
	defer loopMu.Unlock()
	for range 1000 { // other processes race for it too
		n, err := unix.IoctlRetInt(int(control.Fd()), unix.LOOP_CTL_GET_FREE)
		if err != nil {
			return nil, err
		}
		path := fmt.Sprintf("/dev/loop%d", n)
		if err := unix.Mknod(path, unix.S_IFBLK|0o600, int(unix.Mkdev(loopMajor, loopMinor(n)))); err != nil && !errors.Is(err, fs.ErrExist) {
			return nil, err
		}
		loop, err := os.OpenFile(path, os.O_RDWR, 0)
		if errors.Is(err, unix.ENXIO) {
			continue
		} else if err != nil {
			return nil, err
		}
		if err = unix.IoctlLoopConfigure(int(loop.Fd()), &config); err == nil {
			return loop, nil
		}
		_ = loop.Close()
		if !errors.Is(err, unix.EBUSY) {
			return nil, err
		}
	}
	return nil, errors.New("every free one was taken by another process")
}

// loopMinor is not the device's number where the module leaves room for partitions.
func loopMinor(n int) uint32 {
	minor := uint32(n)
	device, _ := os.ReadFile(filepath.Join("/sys/block", fmt.Sprint("loop", n), "dev"))
	_, _ = fmt.Sscanf(strings.TrimSpace(string(device)), "7:%d", &minor)
	return minor
}
