package guestwire

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/envworker/envworker/tools"
)

const (
	// Patience is how long a guest may take to connect, to read or to answer a ping.
	Patience = 30 * time.Second
	// cancelGrace is how long a cancelled call has to give its own result.
	cancelGrace = 5 * time.Second
	// maxForget keeps a Request within a frame's header.
	maxForget = 256
	// bulkyBytes is a result that is worth waking a guest to forget. A smaller one waits for the next call.
	bulkyBytes = 64 << 10
)

// ErrGone is wrapped by the errors of a Client whose guest has died, has stalled or has broken the protocol.
var ErrGone = errors.New("the sandbox ended")

// Client is the worker's end for one guest. It trusts nothing that the guest sends, and is safe for concurrent use.
type Client struct {
	life      context.Context
	end       context.CancelCauseFunc
	connected chan struct{} // closed once control is set
	control   net.Conn
	seq       atomic.Uint64
	writing   sync.Mutex

	mu     sync.Mutex // guards the rest
	calls  map[uint64]chan tools.Result
	jobs   map[uint64]chan net.Conn
	forget []string
	bulky  bool          // a large result has come since an idle guest was last pinged
	ping   uint64        // the Seq of the ping that has no answer yet, or 0
	silent time.Duration // how long it has had none
}

func newClient() *Client {
	c := &Client{connected: make(chan struct{}), calls: map[uint64]chan tools.Result{}, jobs: map[uint64]chan net.Conn{}}
	c.life, c.end = context.WithCancelCause(context.Background())
	return c
}

// Connected is closed once the guest has dialled. Calls and jobs must wait for it.
func (c *Client) Connected() <-chan struct{} { return c.connected }

// Context ends when the guest has gone or the Client is closed.
func (c *Client) Context() context.Context { return c.life }

// Err says why Context has ended.
func (c *Client) Err() error { return context.Cause(c.life) }

// Close hangs up. A guest that lives keeps dialling.
func (c *Client) Close() { c.end(ErrGone) }

func (c *Client) fail(why error) {
	if errors.Is(why, io.EOF) || errors.Is(why, syscall.ECONNRESET) || errors.Is(why, syscall.EPIPE) {
		c.Close()
	}
	c.end(fmt.Errorf("%w, because its guest failed: %w", ErrGone, why))
}

// serve reads the control connection until it fails.
func (c *Client) serve(conn net.Conn) error {
	c.mu.Lock()
	first := c.control == nil
	if first {
		c.control = conn
	}
	c.mu.Unlock()
	if !first {
		return errors.New("it dialled twice")
	}
	close(c.connected)
	context.AfterFunc(c.life, func() { _ = conn.Close() })
	for reader := bufio.NewReader(conn); ; {
		reply, body, err := ReadFrame[Reply](reader)
		if err == nil {
			err = c.receive(reply, body)
		}
		if err != nil {
			return err
		}
	}
}

func (c *Client) receive(reply Reply, body []byte) error {
	c.mu.Lock()
	answer, isCall := c.calls[reply.Seq]
	delete(c.calls, reply.Seq)
	c.bulky = c.bulky || len(body) >= bulkyBytes
	isPing := reply.Seq == c.ping && c.ping != 0
	if isPing {
		c.ping = 0
	}
	c.mu.Unlock()
	if isPing {
		return nil
	}
	if !isCall {
		return errors.New("it answered what was not asked")
	}
	result, err := reply.result(body)
	if err != nil {
		return fmt.Errorf("it sent %w", err)
	}
	answer <- result
	return nil
}

func (c *Client) send(request Request, body []byte) error {
	c.mu.Lock()
	n := min(len(c.forget), maxForget)
	request.Forget, c.forget = c.forget[:n], c.forget[n:]
	c.mu.Unlock()
	c.writing.Lock()
	defer c.writing.Unlock()
	// A write that a stalled guest holds up is ended by Check.
	if err := WriteFrame(c.control, request, body); err != nil {
		c.fail(err)
	}
	return c.Err()
}

// Call runs a call in the sandbox, or joins it if the guest has its ID already. When ctx ends the call is cancelled,
// and the error is ctx's cause if it then gives no result of its own.
func (c *Client) Call(ctx context.Context, call tools.Call) (tools.Result, error) {
	answer, seq, input := make(chan tools.Result, 1), c.seq.Add(1), call.Input
	call.Input = nil
	c.mu.Lock()
	c.calls[seq] = answer
	c.mu.Unlock()
	if err := c.send(Request{Seq: seq, Call: &call}, input); err != nil {
		return tools.Result{}, err
	}
	var giveUp <-chan time.Time
	for cancelled := ctx.Done(); ; {
		select {
		case result := <-answer:
			return result, nil
		case <-cancelled:
			cancelled, giveUp = nil, time.After(cancelGrace)
			c.Cancel(call.ID, context.Cause(ctx))
		case <-giveUp:
			return tools.Result{}, context.Cause(ctx)
		case <-c.life.Done():
			if len(answer) == 0 {
				return tools.Result{}, c.Err()
			}
		}
	}
}

// Cancel stops a call, even one that an earlier worker started. It returns at once.
func (c *Client) Cancel(callID string, why error) {
	go func() {
		select {
		case <-c.connected:
			_ = c.send(Request{Cancel: callID}, []byte(why.Error())) // if the guest has gone, so has the call
		case <-c.life.Done():
		}
	}()
}

// Forget lets the guest drop a call's result, with the next request.
func (c *Client) Forget(callID string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.forget = append(c.forget, callID)
}

// Check pings a guest that has work, and gives up on one that has stalled. Call it at the given interval, except while
// the sandbox is frozen. It returns at once.
func (c *Client) Check(interval time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.ping != 0:
		if c.silent += interval; c.silent >= Patience {
			c.fail(fmt.Errorf("it did not answer for %v", Patience))
		}
	case c.control != nil && (len(c.calls) > 0 || c.bulky && len(c.forget) > 0):
		c.ping, c.silent, c.bulky = c.seq.Add(1), 0, c.bulky && len(c.calls) > 0
		go c.send(Request{Seq: c.ping}, nil) //nolint:errcheck // a failure ends the Client
	}
}
