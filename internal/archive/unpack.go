package archive

import (
	"archive/tar"
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path"
	"path/filepath"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

var errCutShort = errors.New("the archive is cut short")

// Unpack makes dir and puts the archive's entries in it, in place of those with the same names. Whatever the archive
// holds, it changes nothing outside dir, nor dir's own mode or owner, and makes no device and no set-ID program. Owners
// are kept where the caller may set them. After an error, the entries before it stay, and so does a file that was
// being replaced.
func Unpack(ctx context.Context, r io.Reader, dir string) error {
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	u := unpacker{root: root, buf: make([]byte, bufferBytes), superuser: os.Geteuid() == 0}
	defer u.leave()
	entries := NewReader(ctx, r)
	for {
		h, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return u.finishDirs()
		}
		if err != nil {
			return fmt.Errorf("read the tar archive: %w", err)
		}
		if err := u.add(h, entries); err != nil {
			return named("unpack", h.Name, err)
		}
	}
}

// NewReader reads a tar stream, and fails if it stops between two entries, which tar by itself takes for its end.
func NewReader(ctx context.Context, r io.Reader) *tar.Reader {
	return tar.NewReader(untilEnd{ctx, bufio.NewReaderSize(r, bufferBytes), errCutShort})
}

type unpacker struct {
	root      *os.Root
	buf       []byte
	superuser bool
	dirs      []*tar.Header // their modes and times are set last, since filling them needs the one and changes the other

	// The directory of the last entry stays open, because the next is likely to be there too.
	parent     *os.Root
	parentFile *os.File
	parentName string
}

func (u *unpacker) add(h *tar.Header, content io.Reader) error {
	name := path.Clean(h.Name)
	if name == "." || h.Typeflag == tar.TypeXGlobalHeader {
		return nil
	}
	if !filepath.IsLocal(name) {
		return errors.New("the name leads outside the directory")
	}
	if err := u.enter(path.Dir(name)); err != nil {
		return err
	}
	base := path.Base(name)
	switch h.Typeflag {
	case tar.TypeReg, tar.TypeGNUSparse:
		return u.addFile(base, h, content)
	case tar.TypeDir:
		u.dirs = append(u.dirs, &tar.Header{Name: name, Mode: h.Mode, Uid: h.Uid, Gid: h.Gid, ModTime: h.ModTime})
		if info, err := u.root.Stat(name); err == nil && info.IsDir() {
			lend(u.root, name, info, 0o700) // finishDirs sets the mode
			return nil
		}
		return u.replace(base, func() error { return u.parent.Mkdir(base, 0o700) })
	case tar.TypeSymlink:
		if err := u.replace(base, func() error { return u.parent.Symlink(h.Linkname, base) }); err != nil {
			return err
		}
		return u.setOwnerAndTime(base, h)
	case tar.TypeLink:
		if path.Clean(h.Linkname) == name {
			return nil
		}
		return u.replace(base, func() error { return u.root.Link(h.Linkname, name) })
	case tar.TypeFifo, tar.TypeChar, tar.TypeBlock:
		return nil
	}
	return fmt.Errorf("entries of type %q are not supported", h.Typeflag)
}

// replace runs create, and again after removing what was in its way. Nothing is ever written through an old link.
func (u *unpacker) replace(base string, create func() error) error {
	if err := create(); !errors.Is(err, fs.ErrExist) {
		return err
	}
	if err := u.parent.Remove(base); err != nil {
		return err
	}
	return create()
}

// addFile replaces a file only once its successor is whole.
func (u *unpacker) addFile(base string, h *tar.Header, content io.Reader) error {
	// O_NONBLOCK means nothing for a file, but spares the calls with which Go would try to set it.
	const flags = os.O_WRONLY | os.O_CREATE | os.O_EXCL | syscall.O_NONBLOCK
	draft := base
	file, err := u.parent.OpenFile(draft, flags, 0o600)
	if errors.Is(err, fs.ErrExist) {
		draft = fmt.Sprintf(".envworker-%016x", rand.Uint64())
		file, err = u.parent.OpenFile(draft, flags, 0o600)
	}
	if err != nil {
		return err
	}
	err = errors.Join(u.fill(file, content, h.Size), file.Chmod(fs.FileMode(h.Mode).Perm()), file.Close())
	if err == nil && draft != base {
		if err = u.parent.Rename(draft, base); errors.Is(err, fs.ErrExist) || errors.Is(err, syscall.EISDIR) {
			if err = u.parent.Remove(base); err == nil { // an empty directory
				err = u.parent.Rename(draft, base)
			}
		}
	}
	if err != nil {
		_ = u.parent.Remove(draft) // half a file would pass for a whole one; the first error is the one to tell
		return err
	}
	return u.setOwnerAndTime(base, h)
}

// fill leaves holes for long runs of zeros, so that a sparse file fits where it fitted before.
func (u *unpacker) fill(file *os.File, content io.Reader, size int64) error {
	for offset := int64(0); offset < size; offset += bufferBytes {
		chunk := u.buf[:min(size-offset, bufferBytes)]
		if _, err := io.ReadFull(content, chunk); err != nil {
			return err
		}
		if last := size-offset <= bufferBytes; !last && chunk[0] == 0 && bytes.Equal(chunk[1:], chunk[:len(chunk)-1]) {
			continue
		}
		if _, err := file.WriteAt(chunk, offset); err != nil {
			return err
		}
	}
	return nil
}

func (u *unpacker) setOwnerAndTime(base string, h *tar.Header) error {
	if u.superuser {
		// EINVAL is for an ID that this user namespace lacks.
		if err := u.parent.Lchown(base, h.Uid, h.Gid); unlessDenied(err) != nil && !errors.Is(err, syscall.EINVAL) {
			return err
		}
	}
	// Root.Chtimes would follow a link.
	when := unix.Timespec{Sec: h.ModTime.Unix(), Nsec: int64(h.ModTime.Nanosecond())}
	return unlessDenied(unix.UtimesNanoAt(int(u.parentFile.Fd()), base, []unix.Timespec{when, when}, unix.AT_SYMLINK_NOFOLLOW))
}

// finishDirs goes from the inside out, since a directory's mode may shut us out of it.
func (u *unpacker) finishDirs() error {
	for _, h := range slices.Backward(u.dirs) {
		if err := u.finishDir(h); err != nil {
			return named("unpack", h.Name, err)
		}
	}
	return nil
}

func (u *unpacker) finishDir(h *tar.Header) error {
	if err := u.enter(path.Dir(h.Name)); err != nil {
		return err
	}
	base := path.Base(h.Name)
	if info, err := u.parent.Lstat(base); err != nil || !info.IsDir() {
		return err // a link to a directory was there before, or a later entry has taken the name
	}
	if err := u.setOwnerAndTime(base, h); err != nil {
		return err
	}
	return unlessDenied(u.parent.Chmod(base, h.FileInfo().Mode()&(fs.ModePerm|fs.ModeSetgid|fs.ModeSticky)))
}

func (u *unpacker) enter(dir string) error {
	if u.parent != nil && dir == u.parentName {
		return nil
	}
	u.leave()
	parent, err := u.root.OpenRoot(dir)
	if errors.Is(err, fs.ErrNotExist) {
		if err = u.root.MkdirAll(dir, 0o777); err == nil {
			parent, err = u.root.OpenRoot(dir)
		}
	}
	if err != nil {
		return err
	}
	if u.parentFile, err = parent.Open("."); err != nil {
		parent.Close()
		return err
	}
	u.parent, u.parentName = parent, dir
	return nil
}

func (u *unpacker) leave() {
	if u.parent != nil {
		u.parent.Close()
		u.parentFile.Close()
		u.parent = nil
	}
}

// unlessDenied is for attributes, which are kept where that is permitted.
func unlessDenied(err error) error {
	if errors.Is(err, fs.ErrPermission) {
		return nil
	}
	return err
}
