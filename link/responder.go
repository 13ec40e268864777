package link

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/envworker/envworker/tools"
)

const (
	// finishTimeout is how long a worker that is stopping waits for open requests to be answered.
	finishTimeout = 10 * time.Second
	// maxAnswering bounds the goroutines that serve requests or refuse them.
	maxAnswering = 2 * maxExchanges
)

// responder serves the requests that arrive on one of a worker's connections.
type responder struct {
	conn      *conn
	worker    Worker
	log       *slog.Logger
	answering *semaphore.Weighted // a unit for each reply that is due
	announced announced           // owned by the handshake, then by announce
}

func newResponder(conn *conn, worker Worker, log *slog.Logger) *responder {
	return &responder{conn: conn, worker: worker, log: log, answering: semaphore.NewWeighted(maxAnswering)}
}

// run returns why the connection ended, once all its goroutines have.
func (r *responder) run() error {
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(r.conn.keepAlive)
	running.Go(r.announce)
	for {
		f, err := r.conn.receive()
		switch {
		case errors.Is(err, errLost):
			return err
		case f.Type == typeReply: // never answered, or two ends could complain to each other for ever
			r.log.Warn("the control plane refused a frame", "error", f.Error)
		case err == nil && (f.Type == typeData || f.Type == typeCredit || f.Type == typeAbort):
			r.conn.route(f)
		case r.answering.TryAcquire(1):
			// The exchange begins here, in the reader, so that it is there for the frames that follow.
			var x *exchange
			if err == nil {
				x, err = r.conn.begin(r.conn.ctx, f)
			}
			running.Go(func() {
				defer r.answering.Release(1)
				if err == nil {
					err = r.answer(x, f)
				}
				if err != nil {
					_ = r.conn.send(failure(f.ID, err)) // if the link is lost, the request comes again
				}
			})
		default:
			// The worker is stopping, or the peer reads no replies. Either way the request comes again on the next link.
		}
	}
}

// finish takes no more requests, lets the open ones be answered, and hangs up.
func (r *responder) finish() {
	ctx, cancel := context.WithTimeout(r.conn.ctx, finishTimeout)
	defer cancel()
	_ = r.answering.Acquire(ctx, maxAnswering) // what is still open is asked for again after the restart
	r.conn.hangUp("the worker is stopping")
}

// answer serves a request and sends its reply, unless it returns an error.
func (r *responder) answer(x *exchange, request frame) error {
	body, err := r.serve(x, request)
	x.end()
	reply := frame{Type: typeReply, ID: request.ID}
	if err != nil {
		return err
	}
	if body == nil {
		return r.conn.send(reply)
	}
	err = r.conn.sendJSON(reply, body)
	if request.Type == typeCall && TypeOf(err) == TooLarge {
		return r.conn.sendJSON(reply, tools.Errorf("The call ran, but its result cannot be sent: %v. Ask for less at a time.", err))
	}
	return err
}

// serve returns the body of a request's reply, or nil for none.
func (r *responder) serve(x *exchange, f frame) (any, error) {
	if f.Type == typeSessions {
		return list(r.worker.Sessions()), nil
	}
	operation := sessionOperation(f.Type)
	if operation == nil && f.Type != typeOpen {
		return nil, Errorf(Invalid, "this worker knows no frame of type %.40q", f.Type)
	}
	if err := tools.CheckID("session ID", f.Session); err != nil {
		return nil, Errorf(Invalid, "%v", err)
	}
	if f.Type == typeOpen {
		var spec SessionSpec
		if f.body != nil {
			if err := f.decode(&spec); err != nil {
				return nil, err
			}
		}
		spec.Tools = unlessNull(spec.Tools)
		return nil, r.worker.Open(x.ctx, f.Session, spec)
	}
	session, err := r.worker.Session(f.Session)
	if err != nil {
		return nil, err
	}
	return operation(x, session, f)
}

// sessionOperation returns what serves a request to a session, or nil.
func sessionOperation(kind string) func(*exchange, Session, frame) (any, error) {
	switch kind {
	case typeCall:
		return serveCall
	case typeCancel:
		return func(_ *exchange, s Session, f frame) (any, error) { return s.Cancel(f.Call), nil }
	case typeHeld:
		return func(_ *exchange, s Session, _ frame) (any, error) { return list(s.Held()), nil }
	case typeConfirm:
		return func(_ *exchange, s Session, f frame) (any, error) { return nil, s.Confirm(f.Call, f.Allow, f.Message) }
	case typeTools:
		return func(x *exchange, s Session, f frame) (any, error) {
			definitions, err := s.Tools(x.ctx, f.Thread)
			return list(definitions), err
		}
	case typeUpdateTools:
		return func(_ *exchange, s Session, f frame) (any, error) { return nil, s.UpdateTools(unlessNull(f.body)) }
	case typeAddThread:
		return func(_ *exchange, s Session, f frame) (any, error) {
			return nil, s.AddThread(f.Thread, f.Parent, unlessNull(f.body))
		}
	case typePack:
		return servePack
	case typeUnpack:
		return func(x *exchange, s Session, f frame) (any, error) { return nil, s.Unpack(x.ctx, x, f.Dir) }
	case typeDelete:
		return func(x *exchange, s Session, _ frame) (any, error) { return nil, s.Delete(x.ctx) }
	}
	return nil
}

func serveCall(x *exchange, s Session, f frame) (any, error) {
	call := tools.Call{ID: f.Call, Thread: f.Thread, Name: f.Name, Input: unlessNull(f.body)}
	if call.Input != nil && !json.Valid(call.Input) {
		return nil, Errorf(Invalid, "the call's input is not JSON")
	}
	if f.Recall {
		return s.Recall(x.ctx, call)
	}
	return s.Call(x.ctx, call)
}

func servePack(x *exchange, s Session, f frame) (any, error) {
	chunks := bufio.NewWriterSize(x, chunkBytes)
	if err := s.Pack(x.ctx, chunks, f.Dir, f.Name); err != nil {
		return nil, err
	}
	return nil, chunks.Flush()
}

// unlessNull makes JSON's null mean the same as a value that is left out.
func unlessNull(value json.RawMessage) json.RawMessage {
	if string(bytes.TrimSpace(value)) == "null" {
		return nil
	}
	return value
}

// list makes an empty list [] in JSON, not null.
func list[T any](items []T) []T {
	if items == nil {
		return []T{}
	}
	return items
}
