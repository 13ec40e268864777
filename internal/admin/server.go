//go:build linux

package admin

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"os/user"
	"path"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/envworker/envworker/internal/audit"
	"github.com/envworker/envworker/internal/guestwire"
	"github.com/envworker/envworker/internal/worker"
)

const (
	// patience bounds the wait for a request, and for a client to take the last words of a worker that is stopping.
	patience    = 2 * time.Second
	acceptPause = 100 * time.Millisecond
	noLogin     = "4294967295"
)

var errStopping = errors.New("the worker is stopping")

// Server serves the commands for one worker.
type Server struct {
	worker   *worker.Worker
	log      *slog.Logger
	listener *net.UnixListener
	stop     context.CancelCauseFunc
	serving  sync.WaitGroup
}

// Listen serves until Close. The worker must be the one that has stateDir.
func Listen(w *worker.Worker, stateDir string, log *slog.Logger) (*Server, error) {
	socket := socketPath(stateDir)
	_ = os.Remove(socket) // a worker that was killed leaves it; if it stays, listening fails
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket})
	if err != nil {
		return nil, fmt.Errorf("listen for operators: %w", err)
	}
	if err := os.Chmod(socket, 0o600); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	ctx, stop := context.WithCancelCause(context.Background())
	s := &Server{worker: w, log: log, listener: listener, stop: stop}
	s.serving.Go(func() {
		for ctx.Err() == nil {
			if conn, err := listener.AcceptUnix(); err == nil {
				s.serving.Go(func() { s.serve(ctx, conn) })
			} else if ctx.Err() == nil {
				time.Sleep(acceptPause) // such as for want of descriptors
			}
		}
	})
	return s, nil
}

// Close ends the commands that are under way, and waits for them.
func (s *Server) Close() {
	s.stop(errStopping)
	s.listener.Close()
	s.serving.Wait()
}

func (s *Server) serve(life context.Context, conn *net.UnixConn) {
	defer conn.Close()
	ctx, cancel := context.WithCancel(life)
	defer cancel()
	c := command{Server: s, stream: guestwire.NewStream(conn)}
	_ = conn.SetReadDeadline(time.Now().Add(guestwire.Patience)) // these fail only on a closed connection
	defer context.AfterFunc(life, func() {
		_ = conn.CloseRead()
		_ = conn.SetWriteDeadline(time.Now().Add(patience))
	})()
	var err error
	if c.user, err = identify(conn); err == nil {
		c.request, _, err = guestwire.ReadFrame[request](conn)
	}
	if err == nil {
		_ = conn.SetReadDeadline(time.Time{})
		if c.Op != shellOp && c.Op != unpackOp {
			go func() {
				_, _ = io.Copy(io.Discard, c.stream) // until the client has gone
				cancel()
			}()
		}
		err = c.run(ctx)
	}
	if err != nil {
		err = cmp.Or(context.Cause(life), err)
	}
	_ = c.stream.End(err) // there is nobody else to tell
}

// identify refuses all but root, and returns who logged in, which sudo does not change.
func identify(conn *net.UnixConn) (string, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return "", err
	}
	var peer *unix.Ucred
	if failed := raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) }); failed != nil || err != nil {
		return "", errors.Join(failed, err)
	}
	if peer.Uid != 0 {
		return "", errNotRoot
	}
	login, err := os.ReadFile("/proc/" + strconv.Itoa(int(peer.Pid)) + "/loginuid")
	if err != nil || string(login) == noLogin {
		return "root", nil //nolint:nilerr // a container or a service has no login
	}
	if account, err := user.LookupId(string(login)); err == nil {
		return account.Username, nil
	}
	return string(login), nil
}

type command struct {
	*Server
	request
	stream *guestwire.Stream
	user   string
}

func (c *command) run(ctx context.Context) error {
	if c.Version != version {
		return errors.New("this command and the running worker are of different releases; restart the worker")
	}
	switch c.Op {
	case idsOp:
		return c.list(false)
	case listOp:
		c.recordOrWarn(audit.Event{})
		return c.list(true)
	case logsOp:
		return c.logs(ctx)
	}
	session, err := c.worker.Session(c.Session)
	if err != nil {
		return err
	}
	event := session.Event(audit.Operator)
	event.Target = path.Join(c.Path, c.Name)
	switch c.Op {
	case removeOp:
		c.recordOrWarn(event)
		return session.Delete(context.WithoutCancel(ctx))
	case shellOp, packOp, unpackOp:
		if err := c.record(event); err != nil {
			return err
		}
	}
	return session.Visit(ctx, c.Op == shellOp || c.Op == unpackOp, func(guest *guestwire.Client) error {
		switch c.Op {
		case shellOp:
			defer func(began time.Time) {
				c.Op, event.Duration = shellOp+" ended", time.Since(began)
				c.recordOrWarn(event)
			}(time.Now())
			return guest.Do(ctx, guestwire.Job{Name: guestwire.TerminalJob, Terminal: c.Terminal}, c.splice)
		case packOp:
			return guest.Pack(ctx, c.stream, c.Path, c.Name)
		case unpackOp:
			return guest.Unpack(ctx, c.stream, c.Path)
		case statOp:
			info, err := guest.Stat(ctx, c.Path)
			if err != nil {
				return err
			}
			return json.NewEncoder(c.stream).Encode(info)
		}
		return fmt.Errorf("the running worker does not know the operation %q", c.Op)
	})
}

func (c *command) record(event audit.Event) error {
	event.Type, event.Action, event.User, event.Detail = audit.Operator, string(c.Op), c.user, c.Detail
	return c.worker.Audit().Record(event)
}

// recordOrWarn is for the commands that an operator needs when the disk is full.
func (c *command) recordOrWarn(event audit.Event) {
	if err := c.record(event); err != nil {
		c.log.Error("an operator's command is missing from the audit log", "command", c.Op, "session", c.Session, "user", c.user, "error", err)
	}
}

func (c *command) list(withUsage bool) error {
	sessions := []Session{}
	for _, info := range c.worker.Sessions() {
		listed := Session{
			ID: info.ID, Driver: string(info.Driver), State: string(info.State), Ended: info.Ended, Profile: info.Profile, Image: info.Image,
			Created: info.Created.UTC(), LastCall: info.LastCall.UTC(), Calls: info.Calls, Metadata: info.Metadata,
		}
		if session, err := c.worker.Session(info.ID); err == nil && withUsage {
			listed.MemoryBytes, listed.DiskBytes = session.Usage()
		}
		sessions = append(sessions, listed)
	}
	return json.NewEncoder(c.stream).Encode(sessions)
}

// logs also serves a session that has been deleted, for as long as the audit log has its lines.
func (c *command) logs(ctx context.Context) error {
	event := audit.Event{}
	session, unknown := c.worker.Session(c.Session)
	if unknown == nil {
		event = session.Event(audit.Operator)
	} else if event.Target = c.Session; c.Session == "" {
		unknown = nil
	}
	c.recordOrWarn(event)
	var caughtUp func() error
	if c.Follow {
		caughtUp = func() error { return unknown }
	}
	err := c.worker.Audit().Read(ctx, c.Session, func(line []byte) error {
		unknown = nil
		_, err := c.stream.Write(line)
		return err
	}, caughtUp)
	return cmp.Or(err, unknown)
}

// splice joins the operator to a terminal until either goes.
func (c *command) splice(terminal *guestwire.Stream) error {
	go func() {
		_, _ = io.Copy(terminal, c.stream)
		terminal.Close()
	}()
	_, err := io.Copy(c.stream, terminal)
	if errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, net.ErrClosed) || errors.Is(err, unix.ECONNRESET) {
		return guestwire.ErrGone
	}
	return err
}
