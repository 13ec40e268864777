// Package archive moves trees of files as tar streams. It keeps directories, files, symbolic links and hard links,
// with their modes, modification times and numeric owners. Pipes, sockets and devices hold no data and are left out.
package archive

import (
	"archive/tar"
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"syscall"
)

const bufferBytes = 128 << 10

// Pack writes the named trees to w. Names are relative to root, and "." is all of it. A name that is a symbolic link
// is packed as a link.
//
// The trees may change meanwhile: a file that has gone is left out, and one that grows is packed as it was when it
// was opened. A large file that shrinks while it is being read is an error.
func Pack(ctx context.Context, w io.Writer, root string, names ...string) error {
	return Trees{Root: root, Names: names}.Pack(ctx, w)
}

// Pack is like the function Pack, without the entries that t leaves.
func (t Trees) Pack(ctx context.Context, w io.Writer) error {
	out := bufio.NewWriterSize(w, bufferBytes)
	p := packer{Trees: t, tar: tar.NewWriter(out), buf: make([]byte, bufferBytes), links: map[inode]string{}}
	for _, name := range t.Names {
		if err := p.addTop(ctx, t.Root, path.Clean(name)); err != nil {
			return err
		}
	}
	if err := p.tar.Close(); err != nil {
		return err
	}
	return out.Flush()
}

type inode struct{ device, number uint64 }

type packer struct {
	Trees
	tar   *tar.Writer
	buf   []byte
	links map[inode]string // the first name of each file that has several
}

func (p *packer) addTop(ctx context.Context, root, name string) error {
	if !filepath.IsLocal(name) {
		return fmt.Errorf("pack %q: the name must be inside %s", name, root)
	}
	parent, err := os.OpenRoot(cmp.Or(root, ".") + "/" + path.Dir(name)) // cleaning would misread a ".." that follows a link
	if err != nil {
		return err
	}
	defer parent.Close()
	if _, err := parent.Lstat(path.Base(name)); err != nil {
		return named("pack", filepath.Join(root, name), err)
	}
	return p.add(ctx, parent, name)
}

// add packs the entry of parent that has the last element of name.
func (p *packer) add(ctx context.Context, parent *os.Root, name string) error {
	if err := context.Cause(ctx); err != nil {
		return err
	}
	info, err := parent.Lstat(path.Base(name))
	switch {
	case err != nil, p.leaves(name, info):
	case info.IsDir():
		return p.addDir(ctx, parent, name, info)
	case info.Mode().IsRegular():
		err = p.addFile(ctx, parent, name, info)
	case info.Mode()&fs.ModeSymlink != 0:
		h := header(tar.TypeSymlink, name, info)
		if h.Linkname, err = parent.Readlink(path.Base(name)); err == nil {
			err = p.tar.WriteHeader(h)
		}
	}
	return unlessGone(name, err)
}

func (p *packer) addDir(ctx context.Context, parent *os.Root, name string, info fs.FileInfo) error {
	defer lend(parent, path.Base(name), info, 0o500)()
	dir, err := parent.OpenRoot(path.Base(name))
	if err != nil {
		return unlessGone(name, err)
	}
	defer dir.Close()
	children, err := list(dir)
	if err == nil && name != "." {
		err = p.tar.WriteHeader(header(tar.TypeDir, name+"/", info))
	}
	if err != nil {
		return unlessGone(name, err)
	}
	for _, child := range children {
		if err := p.add(ctx, dir, path.Join(name, child)); err != nil {
			return err
		}
	}
	return nil
}

func (p *packer) addFile(ctx context.Context, parent *os.Root, name string, info fs.FileInfo) error {
	h := header(tar.TypeReg, name, info)
	stat := info.Sys().(*syscall.Stat_t)
	id := inode{uint64(stat.Dev), stat.Ino} //nolint:unconvert // Dev is narrower on macOS
	if first, ok := p.links[id]; ok && stat.Nlink > 1 && first != name {
		h.Typeflag, h.Linkname = tar.TypeLink, first
		return p.tar.WriteHeader(h)
	}
	defer lend(parent, path.Base(name), info, 0o400)()
	// Without O_NONBLOCK, a pipe put here since Lstat would block for ever.
	file, err := parent.OpenFile(path.Base(name), os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	if stat.Nlink > 1 {
		p.links[id] = name
	}
	// A small file is read before its size is stated, so that no change to it can do harm.
	n, err := io.ReadFull(file, p.buf)
	h.Size = int64(n)
	if err == nil {
		if info, err = file.Stat(); err != nil {
			return err
		}
		h.Size = max(h.Size, info.Size())
	} else if !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) {
		return err
	}
	if err := p.tar.WriteHeader(h); err != nil {
		return err
	}
	if _, err := p.tar.Write(p.buf[:n]); err != nil {
		return err
	}
	rest := io.LimitReader(untilEnd{ctx, file, errShrank}, h.Size-int64(n))
	_, err = io.CopyBuffer(p.tar, rest, p.buf)
	return err
}

var errShrank = errors.New("it shrank while it was being read; try again")

func header(kind byte, name string, info fs.FileInfo) *tar.Header {
	stat := info.Sys().(*syscall.Stat_t)
	return &tar.Header{
		Typeflag: kind, Name: name, Mode: int64(stat.Mode & 0o7777), Uid: int(stat.Uid), Gid: int(stat.Gid),
		ModTime: info.ModTime(), Format: tar.FormatPAX, // PAX keeps the fractions of seconds that build tools compare
	}
}

func list(dir *os.Root) ([]string, error) {
	file, err := dir.Open(".")
	if err != nil {
		return nil, err
	}
	defer file.Close()
	names, err := file.Readdirnames(-1)
	slices.Sort(names)
	return names, err
}

// lend gives the owner of an entry permissions that it lacks, until restore is called.
func lend(parent *os.Root, name string, info fs.FileInfo, need fs.FileMode) (restore func()) {
	if info.Mode()&need == need || os.Geteuid() == 0 || parent.Chmod(name, info.Mode()|need) != nil {
		return func() {}
	}
	return func() { _ = parent.Chmod(name, info.Mode()) } // it worked a moment ago, unless the entry has gone
}

func unlessGone(name string, err error) error {
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return named("pack", name, err)
}

// named gives an error the entry's whole name, in place of the last element that a system call saw.
func named(op, name string, err error) error {
	if failed, ok := errors.AsType[*fs.PathError](err); ok {
		err = failed.Err
	}
	return fmt.Errorf("%s %.300q: %w", op, name, err)
}

// untilEnd reads from a stream whose reader knows where it should end. It fails with early at the end of the stream,
// and when its context ends.
type untilEnd struct {
	ctx   context.Context
	r     io.Reader
	early error
}

func (u untilEnd) Read(p []byte) (int, error) {
	if err := context.Cause(u.ctx); err != nil {
		return 0, err
	}
	n, err := u.r.Read(p)
	if errors.Is(err, io.EOF) {
		if n > 0 {
			return n, nil
		}
		err = u.early
	}
	return n, err
}
