package hub

import (
	"archive/tar"
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/envworker/envworker/internal/transfer"
	"github.com/envworker/envworker/link"
	"github.com/envworker/envworker/tools"
)

const (
	// maxLinks is how many symbolic links a download follows.
	maxLinks    = 16
	streamBytes = 128 << 10
)

// sandboxPath returns the absolute path that the request names. Only the sandbox gives it a meaning.
func sandboxPath(r *http.Request) (string, error) {
	// URL.Query drops a pair that it cannot read, which would turn the path into the whole workspace.
	query, err := url.ParseQuery(r.URL.RawQuery)
	name := query.Get("path")
	if query.Del("path"); err != nil || len(query) > 0 || strings.Contains(name, "\x00") {
		return "", link.Errorf(link.Invalid, "the query must be ?path=PATH, with PATH percent-encoded")
	}
	return transfer.Resolve(tools.Workspace, name), nil
}

func getArchive(w http.ResponseWriter, r *http.Request, session *link.RemoteSession) error {
	dir, err := sandboxPath(r)
	if err != nil {
		return err
	}
	return download(r.Context(), session, dir, ".", func(archive *bufio.Reader) error {
		if _, err := archive.Peek(1); err != nil { // an error before the first byte still gets a status
			return err
		}
		stream(w, "application/x-tar", archive)
		return nil
	})
}

func getFile(w http.ResponseWriter, r *http.Request, session *link.RemoteSession) error {
	name, err := sandboxPath(r)
	if err != nil {
		return err
	}
	notFile := link.Errorf(link.Invalid, "%q is not a regular file; get a directory from /archive", name)
	for range maxLinks {
		// A link's target is never cleaned: only the sandbox knows where ".." leads from a directory that is itself a link.
		dir, base := path.Split(name)
		if base == "" || base == ".." {
			dir, base = name, "."
		}
		target := ""
		err := download(r.Context(), session, dir, base, func(archive *bufio.Reader) error {
			entries := tar.NewReader(archive)
			entry, err := entries.Next()
			switch {
			case err != nil && !errors.Is(err, io.EOF):
				return err
			case err != nil || base == ".":
				return notFile
			case entry.Typeflag == tar.TypeSymlink:
				if target = entry.Linkname; !path.IsAbs(target) {
					target = dir + target
				}
			case entry.Typeflag == tar.TypeReg:
				w.Header().Set("Content-Length", strconv.FormatInt(entry.Size, 10))
				stream(w, "application/octet-stream", entries)
			default:
				return notFile
			}
			return nil
		})
		if name = target; name == "" {
			return err
		}
	}
	return link.Errorf(link.Invalid, "the path leads through more than %d symbolic links", maxLinks)
}

// download gives use an archive of name in dir, and stops the copy when use returns.
func download(ctx context.Context, session *link.RemoteSession, dir, name string, use func(*bufio.Reader) error) error {
	return transfer.Pipe(ctx, func(ctx context.Context, w io.Writer) error { return session.Pack(ctx, w, dir, name) }, use)
}

// stream sends a body. If that fails part of the way, it breaks the response, so that no client takes it for whole.
func stream(w http.ResponseWriter, mediaType string, body io.Reader) {
	w.Header().Set("Content-Type", mediaType)
	w.Header().Set("X-Content-Type-Options", "nosniff")
	// The wrappers hide ReadFrom and WriteTo, which would copy in smaller pieces.
	if _, err := io.CopyBuffer(struct{ io.Writer }{w}, struct{ io.Reader }{body}, make([]byte, streamBytes)); err != nil {
		panic(http.ErrAbortHandler)
	}
}

type copied struct {
	Path string `json:"path"`
}

func putArchive(w http.ResponseWriter, r *http.Request, session *link.RemoteSession) error {
	dir, err := sandboxPath(r)
	if err != nil {
		return err
	}
	return answer(w, copied{dir}, session.Unpack(r.Context(), r.Body, dir))
}

func putFile(w http.ResponseWriter, r *http.Request, session *link.RemoteSession) error {
	name, err := sandboxPath(r)
	if err != nil {
		return err
	}
	if name == tools.Workspace || name == "/" || strings.HasSuffix(r.URL.Query().Get("path"), "/") {
		return link.Errorf(link.Invalid, "path must name a file, as in ?path=data/input.csv")
	}
	if r.ContentLength < 0 {
		return link.Errorf(link.Invalid, "a file needs a Content-Length; send a stream of unknown length as a tar to /archive")
	}
	// The body becomes an archive of one file: a header, the body, padding to a whole block, and two empty blocks.
	const block = 512
	var header bytes.Buffer
	entry := &tar.Header{Typeflag: tar.TypeReg, Name: path.Base(name), Size: r.ContentLength, Mode: 0o644, ModTime: time.Now(), Format: tar.FormatPAX}
	if err := tar.NewWriter(&header).WriteHeader(entry); err != nil {
		return link.Errorf(link.Invalid, "path: %v", err)
	}
	trailer := make([]byte, -r.ContentLength&(block-1)+2*block)
	archive := io.MultiReader(&header, r.Body, bytes.NewReader(trailer))
	return answer(w, copied{name}, session.Unpack(r.Context(), archive, path.Dir(name)))
}
