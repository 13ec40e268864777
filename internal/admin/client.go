//go:build linux

package admin

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"strings"
	"syscall"
	"unicode/utf8"

	"github.com/envworker/envworker/internal/audit"
	"github.com/envworker/envworker/internal/guestwire"
	"github.com/envworker/envworker/internal/transfer"
)

var errNotRoot = errors.New("only root can look after sessions; try sudo")

// Client talks to the worker that has a state directory.
type Client struct{ StateDir string }

// do sends a request, and calls talk with its Stream, which is closed when talk returns or ctx ends.
func (c Client) do(ctx context.Context, r request, talk func(*guestwire.Stream) error) error {
	if !utf8.ValidString(r.Path + r.Name) {
		return fmt.Errorf("the path %q is not valid UTF-8; copy the directory that holds it", r.Path+"/"+r.Name)
	}
	conn, err := new(net.Dialer).DialContext(ctx, "unix", socketPath(c.StateDir))
	switch {
	case errors.Is(err, fs.ErrPermission):
		return errNotRoot
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED):
		return fmt.Errorf("no worker is running with the state directory %s; start one, or name another with --config or --state-dir", c.StateDir)
	case err != nil:
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	r.Version = version
	// If the worker has hung up on us, it has said why.
	if err := guestwire.WriteFrame(conn, r, nil); err != nil && !errors.Is(err, syscall.EPIPE) {
		return err
	}
	switch err = talk(guestwire.NewStream(conn)); {
	case err != nil && ctx.Err() != nil:
		return context.Cause(ctx)
	case errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, syscall.ECONNRESET):
		return errors.New("the connection to the worker was cut")
	}
	return err
}

func (c Client) exchange(ctx context.Context, r request, input io.Reader, output io.Writer) error {
	return c.do(ctx, r, func(s *guestwire.Stream) error { return s.Exchange(input, output) })
}

func ask[Answer any](ctx context.Context, c Client, r request) (answer Answer, err error) {
	var encoded bytes.Buffer
	if err = c.exchange(ctx, r, nil, &encoded); err == nil {
		err = json.Unmarshal(encoded.Bytes(), &answer)
	}
	return answer, err
}

// Sessions describes the sessions, oldest first.
func (c Client) Sessions(ctx context.Context) ([]Session, error) {
	return ask[[]Session](ctx, c, request{Op: listOp})
}

// Suggest is Sessions for shell completion: it measures nothing, and leaves no line in the audit log.
func (c Client) Suggest(ctx context.Context) ([]Session, error) {
	return ask[[]Session](ctx, c, request{Op: idsOp})
}

// Remove deletes a session and its files.
func (c Client) Remove(ctx context.Context, session string) error {
	return c.exchange(ctx, request{Op: removeOp, Session: session}, nil, io.Discard)
}

// Logs gives each the audit log's lines for a session, or all of them if session is empty.
func (c Client) Logs(ctx context.Context, session string, follow bool, each func(line []byte) error) error {
	return c.do(ctx, request{Op: logsOp, Session: session, Follow: follow}, func(s *guestwire.Stream) error {
		for lines := bufio.NewReaderSize(s, audit.MaxLineBytes); ; {
			line, err := lines.ReadSlice('\n')
			if err == nil {
				err = each(line)
			}
			if err == io.EOF { //nolint:errorlint // only a Stream's own end
				return nil
			} else if err != nil {
				return err
			}
		}
	})
}

// Shell runs a program on a terminal in a session's sandbox, and returns its exit code. It does not wait for a read
// of keys that is under way.
func (c Client) Shell(ctx context.Context, session string, spec guestwire.Terminal, keys io.Reader, sizes <-chan guestwire.Size, screen io.Writer) (exitCode int, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	err = c.do(ctx, request{Op: shellOp, Session: session, Terminal: &spec, Detail: strings.Join(spec.Command, " ")}, func(s *guestwire.Stream) error {
		go sendKeys(ctx, s, keys, sizes)
		for {
			header, shown, err := guestwire.ReadFrame[guestwire.Screen](s)
			if err == nil {
				_, err = screen.Write(shown)
			}
			if err != nil {
				return err
			}
			if header.ExitCode != nil {
				exitCode = *header.ExitCode
				return s.Exchange(nil, io.Discard) // so that the audit log is complete when we return
			}
		}
	})
	return exitCode, err
}

func sendKeys(ctx context.Context, w io.Writer, keys io.Reader, sizes <-chan guestwire.Size) {
	typed := make(chan []byte)
	go func() {
		for err := error(nil); err == nil; {
			var n int
			buffer := make([]byte, 4096)
			n, err = keys.Read(buffer)
			select {
			case typed <- buffer[:n]:
			case <-ctx.Done():
				return
			}
		}
	}()
	for err := error(nil); err == nil; { // a failure shows in what is read
		select {
		case text := <-typed:
			err = guestwire.WriteFrame(w, guestwire.Keys{}, text)
		case size := <-sizes:
			err = guestwire.WriteFrame(w, guestwire.Keys{Resize: &size}, nil)
		case <-ctx.Done():
			return
		}
	}
}

// Files returns a session's file system. The audit log gets detail with each copy.
func (c Client) Files(session, detail string) transfer.Tree { return files{c, session, detail} }

type files struct {
	client          Client
	session, detail string
}

func (f files) Stat(ctx context.Context, name string) (transfer.Info, error) {
	return ask[transfer.Info](ctx, f.client, request{Op: statOp, Session: f.session, Path: name})
}

func (f files) Pack(ctx context.Context, w io.Writer, dir, name string) error {
	return f.client.exchange(ctx, request{Op: packOp, Session: f.session, Path: dir, Name: name, Detail: f.detail}, nil, w)
}

func (f files) Unpack(ctx context.Context, r io.Reader, dir string) error {
	return f.client.exchange(ctx, request{Op: unpackOp, Session: f.session, Path: dir, Detail: f.detail}, r, io.Discard)
}
