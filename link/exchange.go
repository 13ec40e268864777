package link

import (
	"context"
	"errors"
	"io"
	"slices"
	"time"
)

const (
	// chunkBytes and window bound the file data that is in memory, and ahead of other frames, to 1 MiB for each copy.
	chunkBytes = 128 << 10
	window     = 8
	// maxStall ends a copy whose other end has stopped, so that it does not keep a sandbox awake.
	maxStall = 10 * time.Minute
	// maxExchanges bounds the open requests on a connection.
	maxExchanges = 1 << 14
)

// An exchange is a request from its first frame to its reply, at either end.
type exchange struct {
	conn   *conn
	id     uint64
	ctx    context.Context
	cancel context.CancelCauseFunc

	inbox   chan frame    // data and the reply, in order
	unacked chan struct{} // an element for each data frame that is sent and not yet credited
	unread  frame         // what is left of the last data frame
	ended   bool          // the data's end has been read
}

// begin registers an exchange for a request. The caller must end it.
func (c *conn) begin(ctx context.Context, request frame) (*exchange, error) {
	room := 1
	if request.Type == typePack || request.Type == typeUnpack {
		room += window
	}
	x := &exchange{conn: c, id: request.ID, inbox: make(chan frame, room), unacked: make(chan struct{}, window)}
	c.mu.Lock()
	defer c.mu.Unlock()
	if x.id == 0 || c.exchanges[x.id] != nil {
		return nil, Errorf(Invalid, "a request needs an id above 0 that is not in use")
	}
	if len(c.exchanges) >= maxExchanges {
		return nil, Errorf(Unavailable, "the worker already has %d open requests; try again later", maxExchanges)
	}
	x.ctx, x.cancel = context.WithCancelCause(ctx)
	c.exchanges[x.id] = x
	return x, nil
}

func (x *exchange) end() {
	x.cancel(nil)
	x.conn.mu.Lock()
	defer x.conn.mu.Unlock()
	delete(x.conn.exchanges, x.id)
}

// route passes a frame to its exchange without blocking. One for an exchange that has ended is dropped.
func (c *conn) route(f frame) {
	c.mu.Lock()
	x := c.exchanges[f.ID]
	c.mu.Unlock()
	switch {
	case x == nil:
	case f.Type == typeAbort:
		x.cancel(nil)
	case f.Type == typeCredit:
		select {
		case <-x.unacked:
		default:
		}
	case f.Type == typeData && len(f.body) > chunkBytes:
		x.cancel(Errorf(TooLarge, "a data frame holds at most %d bytes", chunkBytes))
	default:
		select {
		case x.inbox <- f:
		default:
			x.cancel(Errorf(Invalid, "more than %d data frames came without credit", window))
		}
	}
}

// next waits for data or the reply. A nil stall never fires.
func (x *exchange) next(stall <-chan time.Time) (frame, error) {
	select {
	case f := <-x.inbox:
		return f, nil
	case <-x.ctx.Done():
		return frame{}, context.Cause(x.ctx)
	case <-stall:
		return frame{}, errStalled()
	case <-x.conn.ctx.Done():
	}
	select {
	case f := <-x.inbox: // it came just before the end
		return f, nil
	default:
		return frame{}, context.Cause(x.conn.ctx)
	}
}

func errStalled() error { return Errorf(Unavailable, "the copy made no progress for %s", maxStall) }

// Read reads the peer's data. It ends at an empty data frame or a reply, and a reply's error is its error.
func (x *exchange) Read(p []byte) (int, error) {
	if len(x.unread.body) == 0 && !x.ended {
		f, err := x.next(time.After(maxStall))
		if err != nil {
			return 0, err
		}
		if f.Error != nil {
			return 0, f.Error
		}
		if x.ended = f.Type != typeData || len(f.body) == 0; !x.ended {
			x.unread = f
			if err := x.conn.send(frame{Type: typeCredit, ID: x.id}); err != nil {
				return 0, err
			}
		}
	}
	if x.ended {
		return 0, io.EOF
	}
	n := copy(p, x.unread.body)
	if x.unread.body = x.unread.body[n:]; len(x.unread.body) == 0 {
		pieces.Put(x.unread.piece)
	}
	return n, nil
}

// Write sends data as the peer gives credit. A reply that comes meanwhile ends it, with the reply's error or errAnswered.
func (x *exchange) Write(p []byte) (int, error) {
	sent := 0
	for chunk := range slices.Chunk(p, chunkBytes) {
		if err := x.awaitCredit(); err != nil {
			return sent, err
		}
		if err := x.conn.send(frame{Type: typeData, ID: x.id, body: chunk}); err != nil {
			return sent, err
		}
		sent += len(chunk)
	}
	return sent, nil
}

// errAnswered says that the peer needs no more data: it has read the end of the archive.
var errAnswered = errors.New("the request has been answered")

func (x *exchange) awaitCredit() error {
	select {
	case x.unacked <- struct{}{}:
		return nil
	case f := <-x.inbox:
		if f.Error != nil {
			return f.Error
		}
		return errAnswered
	case <-x.ctx.Done():
		return context.Cause(x.ctx)
	case <-x.conn.ctx.Done():
		return context.Cause(x.conn.ctx)
	case <-time.After(maxStall):
		return errStalled()
	}
}
