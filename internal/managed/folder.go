package managed

import (
	"archive/tar"
	"bufio"
	"context"
	"errors"
	"io"
	"os"
	"path"
	"time"

	"github.com/envworker/envworker/internal/archive"
)

// fileSystem is where a memory store's folder is: in a sandbox, whose guest does the work, or in hostFiles.
type fileSystem interface {
	Survey(ctx context.Context, dir string) (map[string]string, error)
	Pack(ctx context.Context, w io.Writer, dir string, names ...string) error
	Unpack(ctx context.Context, r io.Reader, dir string) error
	Remove(ctx context.Context, path string) error
}

// hostFiles is only for directories that no sandbox can write.
type hostFiles struct{ archive.Surveyor }

func (*hostFiles) Pack(ctx context.Context, w io.Writer, dir string, names ...string) error {
	return archive.Pack(ctx, w, dir, names...)
}

func (*hostFiles) Unpack(ctx context.Context, r io.Reader, dir string) error {
	return archive.Unpack(ctx, r, dir)
}

func (*hostFiles) Remove(_ context.Context, path string) error { return os.RemoveAll(path) }

// folder is a directory in a fileSystem. Names are relative to it.
type folder struct {
	files fileSystem
	dir   string
}

// read returns a file that a survey has just given a digest.
func (f folder) read(ctx context.Context, name string) (content []byte, err error) {
	err = pipe(
		func(w io.Writer) error { return f.files.Pack(ctx, w, f.dir, name) },
		func(r io.Reader) error {
			entries := tar.NewReader(r)
			header, err := entries.Next()
			if err != nil {
				return err
			}
			if header.Typeflag != tar.TypeReg || header.Size > archive.MaxSurveyBytes {
				return errors.New("it changed while it was being read")
			}
			content, err = io.ReadAll(entries)
			return err
		},
	)
	return content, err
}

// write stores the files that fill puts, as they come. Anyone may read them.
func (f folder) write(ctx context.Context, fill func(put func(name, content string) error) error) error {
	return pipe(
		func(w io.Writer) error {
			out := bufio.NewWriterSize(w, 64<<10)
			entries, now, made := tar.NewWriter(out), time.Now(), map[string]bool{".": true}
			var mkdir func(dir string) error
			mkdir = func(dir string) error {
				if made[dir] {
					return nil
				}
				made[dir] = true
				return errors.Join(mkdir(path.Dir(dir)), entries.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: dir, Mode: 0o755, ModTime: now}))
			}
			err := fill(func(name, content string) error {
				err := mkdir(path.Dir(name))
				if err == nil {
					err = entries.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: int64(len(content)), ModTime: now})
				}
				if err == nil {
					_, err = io.WriteString(entries, content)
				}
				return err
			})
			if err != nil {
				return err
			}
			return errors.Join(entries.Close(), out.Flush())
		},
		func(r io.Reader) error { return f.files.Unpack(ctx, r, f.dir) },
	)
}

func (f folder) remove(ctx context.Context, name string) error {
	return f.files.Remove(ctx, path.Join(f.dir, name))
}

// copyTo puts a file in another directory, under the same name.
func (f folder) copyTo(ctx context.Context, dir, name string) error {
	return pipe(
		func(w io.Writer) error { return f.files.Pack(ctx, w, f.dir, name) },
		func(r io.Reader) error { return f.files.Unpack(ctx, r, dir) },
	)
}

// pipe gives read what write writes, and returns the error of the one that failed first.
func pipe(write func(io.Writer) error, read func(io.Reader) error) error {
	r, w := io.Pipe()
	failures := make(chan error, 2)
	go func() {
		err := write(w)
		failures <- err
		w.CloseWithError(err)
	}()
	err := read(r)
	if err == nil {
		_, _ = io.CopyN(io.Discard, r, 1<<20) // an archive ends in padding; write reports its own failure
	}
	failures <- err
	r.Close()
	first, second := <-failures, <-failures
	if first != nil {
		return first
	}
	return second
}
