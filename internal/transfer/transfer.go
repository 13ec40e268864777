// Package transfer copies files between the host and sandboxes, as tar streams that each side packs and unpacks itself.
package transfer

import (
	"archive/tar"
	"bufio"
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/envworker/envworker/internal/archive"
	"github.com/envworker/envworker/tools"
)

const (
	bufferBytes = 128 << 10
	gzipMark    = "\x1f\x8b\x08"
)

// Tree is a file system: the host's, or a sandbox's. Its paths are absolute.
type Tree interface {
	Stat(ctx context.Context, name string) (Info, error)
	Pack(ctx context.Context, w io.Writer, dir, name string) error
	Unpack(ctx context.Context, r io.Reader, dir string) error
}

// Info describes what a path leads to. It is zero if that is nothing.
type Info struct {
	Path   string      `json:"path"` // with every symbolic link resolved
	Mode   fs.FileMode `json:"mode"`
	IsLink bool        `json:"is_link"` // the last element of the path that was asked about
}

// Local is the Tree of this process.
type Local struct{}

// Stat follows links.
func (Local) Stat(_ context.Context, name string) (Info, error) {
	resolved, err := filepath.EvalSymlinks(name)
	if errors.Is(err, fs.ErrNotExist) {
		return Info{}, nil
	} else if err != nil {
		return Info{}, fmt.Errorf("%s: %w", name, err)
	}
	target, err := os.Stat(resolved)
	if err != nil {
		return Info{}, err
	}
	self, err := os.Lstat(name)
	if err != nil {
		return Info{}, err
	}
	return Info{Path: resolved, Mode: target.Mode(), IsLink: self.Mode()&fs.ModeSymlink != 0}, nil
}

// Pack is archive.Pack.
func (Local) Pack(ctx context.Context, w io.Writer, dir, name string) error {
	return archive.Pack(ctx, w, dir, name)
}

// Unpack is archive.Unpack.
func (Local) Unpack(ctx context.Context, r io.Reader, dir string) error {
	return archive.Unpack(ctx, r, dir)
}

// Resolve returns the absolute path that name means in dir.
func Resolve(dir, name string) string {
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join(dir, name)
}

// Pipe gives use what produce writes, and then produce's error. It stops produce when use returns.
func Pipe(ctx context.Context, produce func(context.Context, io.Writer) error, use func(*bufio.Reader) error) error {
	ctx, cancel := context.WithCancel(ctx)
	reader, writer := io.Pipe()
	var producing sync.WaitGroup
	producing.Go(func() { writer.CloseWithError(produce(ctx, writer)) })
	defer producing.Wait()
	defer cancel()
	defer reader.Close()
	return use(bufio.NewReaderSize(reader, bufferBytes))
}

// Place is a path as someone typed it.
type Place struct {
	Tree Tree
	Dir  string // where a relative Path starts
	Path string
}

// InSandbox returns a Place whose relative paths start at the workspace.
func InSandbox(tree Tree, name string) Place { return Place{tree, tools.Workspace, name} }

func (p Place) absolute() string { return Resolve(p.Dir, p.Path) }

// check refuses a ~ that no shell has expanded. A directory of that name invites rm -r ~.
func (p Place) check() error {
	if p.Path == "~" || strings.HasPrefix(p.Path, "~/") {
		return fmt.Errorf("%s: ~ is not expanded here; give the home directory's path, or ./~ for that name", p.Path)
	}
	return nil
}

// find returns the file or directory that is at p.
func (p Place) find(ctx context.Context) (Info, error) {
	if err := p.check(); err != nil {
		return Info{}, err
	}
	info, err := p.Tree.Stat(ctx, p.absolute())
	switch {
	case err != nil:
	case info.Path == "":
		err = fmt.Errorf("%s: %w", p.absolute(), fs.ErrNotExist)
	case !info.Mode.IsDir() && !info.Mode.IsRegular():
		err = fmt.Errorf("%s is neither a file nor a directory", p.absolute())
	}
	return info, err
}

// Progress counts what has been copied so far.
type Progress struct{ Entries, Bytes atomic.Int64 }

// Export writes a tar stream of a file, or of what a directory holds.
func Export(ctx context.Context, w io.Writer, from Place) error {
	source, err := from.find(ctx)
	if err != nil {
		return err
	}
	if source.Mode.IsDir() {
		return from.Tree.Pack(ctx, w, source.Path, ".")
	}
	return from.Tree.Pack(ctx, w, path.Dir(source.Path), path.Base(source.Path))
}

// Import unpacks a tar stream, which may be compressed with gzip, in a directory, which it makes.
func Import(ctx context.Context, r io.Reader, to Place, progress *Progress) error {
	if err := to.check(); err != nil {
		return err
	}
	buffered := bufio.NewReaderSize(r, bufferBytes)
	if start, _ := buffered.Peek(len(gzipMark)); string(start) != gzipMark {
		return deliver(ctx, buffered, to.Tree, to.absolute(), "", progress)
	}
	inflated, err := gzip.NewReader(buffered)
	if err == nil {
		err = deliver(ctx, inflated, to.Tree, to.absolute(), "", progress)
	}
	if err == nil {
		_, err = io.Copy(io.Discard, inflated) // the checksum comes after the archive's end
	}
	return err
}

// Copy is like cp -R. If to is a directory or ends in a slash, the copy goes inside it, and otherwise it takes that
// name. If from ends in "/.", what it holds is copied. Links in the two paths are followed, and links below are copied
// as links. The copy belongs to the receiving side's user.
//
// The source is not trusted: whatever it sends, nothing changes but the copy's own file or directory.
func Copy(ctx context.Context, from, to Place, progress *Progress) error {
	source, err := from.find(ctx)
	if err = cmp.Or(err, to.check()); err != nil {
		return err
	}
	target, old, err := chooseTarget(ctx, from, to)
	switch {
	case err != nil:
		return err
	case old.Path != "" && source.Mode.IsDir() && (old.IsLink || !old.Mode.IsDir()):
		return fmt.Errorf("%s is in the way, and is not a directory", target)
	case old.Path != "" && !source.Mode.IsDir() && !old.IsLink && !old.Mode.IsRegular():
		return fmt.Errorf("%s is in the way, and is not a regular file", target)
	}
	if err := send(ctx, from.Tree, source, to.Tree, target, old.Path != "", progress); err != nil {
		return fmt.Errorf("copy %s to %s: %w", source.Path, target, err)
	}
	return nil
}

func send(ctx context.Context, from Tree, source Info, to Tree, target string, exists bool, progress *Progress) error {
	dir, name, packDir, packName := path.Dir(target), path.Base(target), path.Dir(source.Path), path.Base(source.Path)
	if source.Mode.IsDir() {
		if !exists {
			if err := makeDir(ctx, to, target, source.Mode); err != nil {
				return err
			}
		}
		dir, name, packDir, packName = target, "", source.Path, "."
	}
	return Pipe(ctx,
		func(ctx context.Context, w io.Writer) error { return from.Pack(ctx, w, packDir, packName) },
		func(r *bufio.Reader) error { return deliver(ctx, r, to, dir, name, progress) })
}

// chooseTarget returns the copy's path, and what is there now. A link there was not named by the user, and an earlier
// copy from a sandbox may have put it there, so it must not be followed.
func chooseTarget(ctx context.Context, from, to Place) (target string, old Info, err error) {
	target = to.absolute()
	if old, err = to.Tree.Stat(ctx, target); err != nil {
		return "", old, err
	}
	if old.Path != "" {
		target, old.IsLink = old.Path, false
	}
	name := path.Base(from.absolute())
	wantsContents := path.Base(from.Path) == "." && from.Path != "" || name == "/"
	if wantsContents || !old.Mode.IsDir() && !strings.HasSuffix(to.Path, "/") {
		return target, old, nil
	}
	target = path.Join(target, name)
	old, err = to.Tree.Stat(ctx, target)
	return target, old, err
}

func makeDir(ctx context.Context, tree Tree, name string, mode fs.FileMode) error {
	var stream bytes.Buffer
	w := tar.NewWriter(&stream)
	header := &tar.Header{Typeflag: tar.TypeDir, Name: path.Base(name), Mode: int64(mode.Perm() | 0o700), ModTime: time.Now()}
	if err := errors.Join(w.WriteHeader(header), w.Close()); err != nil {
		return err
	}
	return tree.Unpack(ctx, &stream, path.Dir(name))
}

// deliver unpacks a stream in dir. If name is not empty, the stream must hold one file, which gets that name.
func deliver(ctx context.Context, r io.Reader, tree Tree, dir, name string, progress *Progress) error {
	return Pipe(ctx,
		func(ctx context.Context, w io.Writer) error {
			return relay(w, archive.NewReader(ctx, r), name, progress)
		},
		func(r *bufio.Reader) error { return tree.Unpack(ctx, r, dir) })
}

func relay(w io.Writer, in *tar.Reader, name string, progress *Progress) error {
	buffered, buffer := bufio.NewWriterSize(w, bufferBytes), make([]byte, bufferBytes)
	out := tar.NewWriter(buffered)
	for count := 0; ; count++ {
		header, err := in.Next()
		switch {
		case errors.Is(err, io.EOF) && (name == "" || count == 1):
			return cmp.Or(out.Close(), buffered.Flush())
		case err != nil && !errors.Is(err, io.EOF):
			return err
		case name != "" && (err != nil || count > 0 || header.Typeflag != tar.TypeReg):
			return errors.New("the source changed while it was being copied")
		}
		// Only a superuser applies the owner, and so root stands for whoever unpacks.
		entry := &tar.Header{
			Typeflag: header.Typeflag, Name: cmp.Or(name, header.Name), Linkname: header.Linkname, Size: header.Size,
			Mode: header.Mode & 0o7777, ModTime: header.ModTime, Format: tar.FormatPAX,
		}
		switch entry.Typeflag {
		case tar.TypeXGlobalHeader: // git archive starts with one
			continue
		case tar.TypeGNUSparse:
			entry.Typeflag = tar.TypeReg
		}
		if err := out.WriteHeader(entry); err != nil {
			return err
		}
		if _, err := io.CopyBuffer(counter{out, &progress.Bytes}, in, buffer); err != nil {
			return err
		}
		progress.Entries.Add(1)
	}
}

type counter struct {
	io.Writer
	total *atomic.Int64
}

func (c counter) Write(p []byte) (int, error) {
	c.total.Add(int64(len(p)))
	return c.Writer.Write(p)
}
