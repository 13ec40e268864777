package link

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"

	"github.com/envworker/envworker/tools"
)

// RemoteSession is a control plane's handle on a session. While the session's worker is away, its methods wait, and
// then fail with Unavailable. A request that a lost link leaves unanswered is sent again.
type RemoteSession struct {
	server     *Server
	id, worker string
}

// Session returns a handle on the session with this ID. Only its worker knows whether it exists.
func (s *Server) Session(id string) (*RemoteSession, error) {
	worker, err := WorkerOf(id)
	if err != nil {
		return nil, err
	}
	return &RemoteSession{server: s, id: id, worker: worker}, nil
}

// ID returns the session's ID.
func (r *RemoteSession) ID() string { return r.id }

// Call returns the call's one result: it runs the call, joins it, or fetches what is stored. If ctx ends, the call
// carries on.
func (r *RemoteSession) Call(ctx context.Context, call tools.Call) (tools.Result, error) {
	body, err := r.call(ctx, call)
	if err != nil {
		return tools.Result{}, err
	}
	return decodeResult(body)
}

// CallJSON is Call for a caller that only passes the result on, as a JSON object. A result in the form that Client
// sends is not parsed, which for a large one is most of the work.
func (r *RemoteSession) CallJSON(ctx context.Context, call tools.Call) (json.RawMessage, error) {
	body, err := r.call(ctx, call)
	if err != nil || bytes.HasPrefix(body, []byte(`{"content":[{"type":"`)) && bytes.HasSuffix(body, []byte("}")) {
		return body, err
	}
	result, err := decodeResult(body)
	if err != nil {
		return nil, err
	}
	return encode(result)
}

func decodeResult(body []byte) (result tools.Result, err error) {
	if err = decodeReply(body, &result); err == nil && len(result.Content) == 0 {
		result.Content = []tools.Block{tools.TextBlock("")}
	}
	return result, err
}

func (r *RemoteSession) call(ctx context.Context, call tools.Call) (body []byte, err error) {
	if err := tools.CheckID("call ID", call.ID); err != nil {
		return nil, Errorf(Invalid, "%v", err)
	}
	s, key := r.server, r.id+"/"+call.ID
	s.countAsking(key, 1)
	defer s.countAsking(key, -1)
	err = r.persist(ctx, func(p *peer) error {
		s.mu.Lock()
		bootID, sent := s.unheard.get(key)
		if !sent {
			s.unheard.set(key, p.bootID)
		}
		s.mu.Unlock()

		// A host that has restarted may have lost its record of a call that it ran.
		recall := sent && bootID != p.bootID
		request := frame{Type: typeCall, Session: r.id, Call: call.ID, Thread: call.Thread, Name: call.Name, Recall: recall, body: call.Input}
		err := p.exchange(ctx, request, func(x *exchange) (err error) {
			body, err = x.reply()
			return err
		})
		class := TypeOf(err)
		neverRan := class == Draining && !recall || !sent && (class == Invalid || class == NotFound || class == TooLarge)
		s.mu.Lock()
		defer s.mu.Unlock()
		if bootID, _ = s.unheard.get(key); err == nil || neverRan && bootID != noBoot {
			s.unheard.delete(key)
		}
		return err
	})
	return body, err
}

func (s *Server) countAsking(key string, n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.asking[key] += n; s.asking[key] == 0 {
		delete(s.asking, key)
	}
}

// noBoot is no worker's boot ID, so a call that is noted with it is only ever recalled.
const noBoot = "\x00"

// Cancel stops a call, which gets an error result. It reports whether the call was running, held or waiting for its worker.
func (r *RemoteSession) Cancel(ctx context.Context, callID string) (stopped bool, err error) {
	// The worker cannot stop a call that has yet to reach it.
	s, key := r.server, r.id+"/"+callID
	s.mu.Lock()
	_, sent := s.unheard.get(key)
	waiting := !sent && s.asking[key] > 0
	if sent || waiting {
		s.unheard.set(key, noBoot)
	}
	s.mu.Unlock()
	err = r.request(ctx, frame{Type: typeCancel, Call: callID}, &stopped)
	return stopped || waiting, err
}

// Held returns the calls that wait for Confirm.
func (r *RemoteSession) Held(ctx context.Context) (calls []tools.Call, err error) {
	err = r.request(ctx, frame{Type: typeHeld}, &calls)
	return calls, err
}

// Confirm lets a held call run, or gives it an error result with message. It fails with NotFound if the call is not held.
func (r *RemoteSession) Confirm(ctx context.Context, callID string, allow bool, message string) error {
	return r.request(ctx, frame{Type: typeConfirm, Call: callID, Allow: allow, Message: message}, nil)
}

// Tools returns the tools that a thread may call. The main agent's thread is "".
func (r *RemoteSession) Tools(ctx context.Context, thread string) (definitions []tools.Definition, err error) {
	err = r.request(ctx, frame{Type: typeTools, Thread: thread}, &definitions)
	return definitions, err
}

// UpdateTools replaces the main agent's tool list. It fails with Conflict unless the session is idle.
func (r *RemoteSession) UpdateTools(ctx context.Context, list json.RawMessage) error {
	return r.request(ctx, frame{Type: typeUpdateTools, body: list}, nil)
}

// AddThread adds an agent that the thread parent calls. With a nil list it follows the main agent's.
func (r *RemoteSession) AddThread(ctx context.Context, id, parent string, list json.RawMessage) error {
	return r.request(ctx, frame{Type: typeAddThread, Thread: id, Parent: parent, body: list}, nil)
}

// Delete ends the session and deletes its files.
func (r *RemoteSession) Delete(ctx context.Context) error {
	again := false
	return r.persist(ctx, func(p *peer) error {
		err := p.request(ctx, frame{Type: typeDelete, Session: r.id}, nil)
		if again && TypeOf(err) == NotFound {
			return nil // the first attempt did it
		}
		again = true
		return err
	})
}

// Pack writes a tar archive of name, which is relative to the sandbox's directory dir. The name "." is all of dir.
func (r *RemoteSession) Pack(ctx context.Context, w io.Writer, dir, name string) error {
	return r.copy(ctx, frame{Type: typePack, Dir: dir, Name: name}, func(x *exchange) error {
		return copyChunks(w, x)
	})
}

// Unpack extracts a tar archive into the sandbox's directory dir, which it makes.
func (r *RemoteSession) Unpack(ctx context.Context, archive io.Reader, dir string) error {
	return r.copy(ctx, frame{Type: typeUnpack, Dir: dir}, func(x *exchange) error {
		err := copyChunks(x, archive)
		if errors.Is(err, errAnswered) {
			return nil
		}
		if err != nil {
			return err
		}
		if err := x.conn.send(frame{Type: typeData, ID: x.id}); err != nil {
			return err
		}
		_, err = x.reply()
		return err
	})
}

// copyChunks hides ReadFrom and WriteTo, which would copy in smaller pieces.
func copyChunks(w io.Writer, r io.Reader) error {
	_, err := io.CopyBuffer(struct{ io.Writer }{w}, struct{ io.Reader }{r}, make([]byte, chunkBytes))
	return err
}

// copy makes a request that streams. It is not sent again, since part of the stream is gone by then.
func (r *RemoteSession) copy(ctx context.Context, request frame, stream func(*exchange) error) error {
	request.Session = r.id
	return r.persist(ctx, func(p *peer) error {
		err := p.exchange(ctx, request, stream)
		if errors.Is(err, errLost) || TypeOf(err) == Draining {
			return Errorf(Unavailable, "the copy was cut short (%v); start it again", err)
		}
		return err
	})
}

func (r *RemoteSession) request(ctx context.Context, request frame, reply any) error {
	request.Session = r.id
	return r.persist(ctx, func(p *peer) error { return p.request(ctx, request, reply) })
}

// persist makes an attempt on each of the worker's connections, until one gives an answer.
func (r *RemoteSession) persist(ctx context.Context, attempt func(*peer) error) error {
	for {
		var p *peer
		err := r.server.await(ctx, func() error {
			if p = r.server.peers[r.worker]; p == nil || p.conn.ctx.Err() != nil {
				return Errorf(Unavailable, "the session's worker, %s, is not connected; send the request again later", r.worker)
			}
			return nil
		})
		if err != nil {
			return err
		}
		if err := attempt(p); !errors.Is(err, errLost) && TypeOf(err) != Draining {
			return err
		}
		select {
		case <-p.conn.ctx.Done(): // for a worker that drains, this is its exit
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// request sends a request and decodes its reply's body, unless reply is nil.
func (p *peer) request(ctx context.Context, request frame, reply any) error {
	return p.exchange(ctx, request, func(x *exchange) error {
		body, err := x.reply()
		if err != nil || reply == nil {
			return err
		}
		return decodeReply(body, reply)
	})
}

// exchange sends a request and runs the rest of it. If that fails before the reply, the worker is told to let go.
func (p *peer) exchange(ctx context.Context, request frame, rest func(*exchange) error) error {
	request.ID = p.lastID.Add(1)
	x, err := p.conn.begin(ctx, request)
	if err != nil {
		return err
	}
	defer x.end()
	if err := p.conn.send(request); err != nil {
		return err
	}
	if err = rest(x); err != nil {
		_ = p.conn.send(frame{Type: typeAbort, ID: x.id}) // ignored after a reply, and needless on a lost link
	}
	return err
}

// reply waits for the reply and returns its body.
func (x *exchange) reply() ([]byte, error) {
	f, err := x.next(nil)
	if f.Error != nil {
		return nil, f.Error
	}
	return f.body, err
}

func decodeReply(body []byte, into any) error {
	if err := json.Unmarshal(body, into); err != nil {
		return Errorf(Internal, "the worker's answer was refused: %v", err)
	}
	return nil
}
