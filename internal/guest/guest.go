//go:build linux

// Package guest is process 1 of a sandbox. It runs the tools there for a worker, which it outlives.
package guest

import (
	"bufio"
	"context"
	"errors"
	"net"
	"os"
	"sync"
	"time"

	"github.com/envworker/envworker/internal/archive"
	"github.com/envworker/envworker/internal/guestwire"
	"github.com/envworker/envworker/tools"
	"github.com/envworker/envworker/tools/bash"
	"github.com/envworker/envworker/tools/fs"
)

const (
	firstRedial = time.Millisecond
	maxRedial   = 200 * time.Millisecond
	// maxFileCalls keeps the threads that file tools block within the room that the sandbox's process limit leaves.
	maxFileCalls = 4
)

// Config is what a guest must know of its sandbox.
type Config struct {
	Socket       string
	MaxProcesses int
	Memory       int64
}

type guest struct {
	socket    string
	shells    *bash.Shells
	files     fs.Tools
	fileTurns chan struct{}
	surveyor  archive.Surveyor
	tidy      *time.Timer // gives memory back once the guest is quiet

	mu    sync.Mutex       // guards calls
	calls map[string]*call // by ID, until the worker has recorded their results
}

// Run serves one worker after another. It returns only if the sandbox cannot work.
func Run(config Config) error {
	g := &guest{
		socket:    config.Socket,
		shells:    bash.New(bash.Config{Dir: tools.Workspace, SpillDir: tools.SpillDir, Env: os.Environ(), MaxProcesses: config.MaxProcesses}),
		files:     fs.Tools{Dir: tools.Workspace, SpillDir: tools.SpillDir, Memory: config.Memory},
		fileTurns: make(chan struct{}, maxFileCalls),
		tidy:      time.AfterFunc(quietAfter, releaseMemory),
		calls:     map[string]*call{},
	}
	if err := serveNetwork(func() (*net.UnixConn, error) { return g.dial(guestwire.Hello{Kind: guestwire.Network}) }); err != nil {
		return err
	}
	go g.shells.Warm() //nolint:errcheck // the first call tries again, and reports
	go g.attend()
	return g.shells.Run(context.Background())
}

func (g *guest) attend() {
	for pause := firstRedial; ; pause = min(2*pause, maxRedial) {
		if conn, err := g.dial(guestwire.Hello{Kind: guestwire.Control}); err == nil {
			g.serve(conn)
			pause = firstRedial
		}
		time.Sleep(pause)
	}
}

// dial makes one connection to the worker.
func (g *guest) dial(hello guestwire.Hello) (*net.UnixConn, error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: g.socket})
	if err != nil {
		return nil, err
	}
	hello.Version = guestwire.Version
	if err := guestwire.WriteFrame(conn, hello, nil); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

// serve answers one worker until it goes. Its jobs end with it, and its calls go on.
func (g *guest) serve(conn net.Conn) {
	defer conn.Close()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	var writing sync.Mutex
	reply := func(seq uint64, result tools.Result) {
		header, body := guestwire.NewReply(seq, result)
		writing.Lock()
		defer writing.Unlock()
		_ = guestwire.WriteFrame(conn, header, body) // the next worker asks again
	}
	for reader := bufio.NewReader(conn); ; {
		request, body, err := guestwire.ReadFrame[guestwire.Request](reader)
		if err != nil {
			return
		}
		g.forget(request.Forget)
		switch {
		case request.Call != nil:
			request.Call.Input = body
			result := g.join(*request.Call)
			go func() { reply(request.Seq, result()) }()
		case request.Job != nil:
			go g.work(ctx, request.Seq, *request.Job)
		case request.Cancel != "":
			g.cancel(request.Cancel, errors.New(string(body)))
		default:
			go reply(request.Seq, tools.Result{})
		}
	}
}
