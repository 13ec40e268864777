package link

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/gorilla/websocket"
)

const (
	// DefaultPing is well under the minute after which proxies close a quiet connection.
	DefaultPing = 15 * time.Second
	// missedPings is how many ping intervals of silence mean that the path is dead.
	missedPings = 3

	handshakeTimeout = 30 * time.Second
	closeTimeout     = time.Second
	// pieceBytes is how much is written under one deadline, so that a large frame can cross a slow path. It holds a data frame.
	pieceBytes = chunkBytes + 1<<10
)

// minSilence keeps a short ping interval from mistaking a busy host for a dead path.
var minSilence = 2 * time.Second

// errLost is the cause of every request that a connection leaves unanswered.
var errLost = errors.New("the link was lost")

// conn is one websocket, as either end sees it. One goroutine reads, and it never writes, so two ends that are both
// blocked in a write cannot deadlock.
type conn struct {
	ws      *websocket.Conn
	ping    time.Duration
	silence time.Duration
	pongs   chan string // from the reader to keepAlive

	ctx  context.Context // ends when the connection does, with a cause that wraps errLost
	fail context.CancelCauseFunc

	// writing admits one writer at a time. Senders write for themselves, which saves a hop to another goroutine.
	writing sync.Mutex

	mu        sync.Mutex
	exchanges map[uint64]*exchange
}

func newConn(ws *websocket.Conn, ping time.Duration) *conn {
	c := &conn{
		ws: ws, ping: ping, silence: max(missedPings*ping, minSilence),
		pongs: make(chan string, 1), exchanges: map[uint64]*exchange{},
	}
	c.ctx, c.fail = context.WithCancelCause(context.Background())
	ws.SetPongHandler(func(string) error { return c.heard() })
	ws.SetPingHandler(func(data string) error {
		select {
		case c.pongs <- data:
		default: // a pong is already due
		}
		return c.heard()
	})
	return c
}

func (c *conn) heard() error { return c.ws.SetReadDeadline(time.Now().Add(c.silence)) }

// close ends the connection and all its exchanges. The first reason stays.
func (c *conn) close(reason error) {
	c.fail(fmt.Errorf("%w: %w", errLost, reason))
	c.ws.Close()
}

// hangUp is close that first tells the peer why. The reason must be under 120 bytes.
func (c *conn) hangUp(reason string) {
	c.fail(fmt.Errorf("%w: %s", errLost, reason))
	message := websocket.FormatCloseMessage(websocket.CloseGoingAway, reason)
	_ = c.ws.WriteControl(websocket.CloseMessage, message, time.Now().Add(closeTimeout)) // the peer may be gone
	c.ws.Close()
}

// keepAlive sends pings and pongs until the connection ends. The reader's deadline notices when they fail.
func (c *conn) keepAlive() {
	ticker := time.NewTicker(c.ping)
	defer ticker.Stop()
	for {
		select {
		case <-c.ctx.Done():
			return
		case <-ticker.C:
			_ = c.ws.WriteControl(websocket.PingMessage, nil, time.Now().Add(c.silence))
		case data := <-c.pongs:
			_ = c.ws.WriteControl(websocket.PongMessage, []byte(data), time.Now().Add(c.silence))
		}
	}
}

// send writes a frame. A frame that is too large is an error that leaves the connection as it was.
func (c *conn) send(f frame) error {
	header, err := f.header()
	if err != nil {
		return err
	}
	c.writing.Lock()
	defer c.writing.Unlock()
	// The socket outlasts ctx by a moment, in which a request that ctx cancelled must not be answered with that error.
	if err := context.Cause(c.ctx); err != nil {
		return err
	}
	if err := c.write(header, f.body); err != nil {
		c.close(err)
		return context.Cause(c.ctx)
	}
	return nil
}

// sendJSON sends a frame with body as its body.
func (c *conn) sendJSON(f frame, body any) (err error) {
	if f.body, err = encode(body); err != nil {
		return err
	}
	return c.send(f)
}

func (c *conn) write(header, body []byte) error {
	_ = c.ws.SetWriteDeadline(time.Now().Add(c.silence)) // it only stores the time
	w, err := c.ws.NextWriter(websocket.BinaryMessage)
	if err != nil {
		return err
	}
	if _, err := w.Write(header); err != nil {
		return err
	}
	for piece := range slices.Chunk(body, pieceBytes) {
		if _, err := w.Write(piece); err != nil {
			return err
		}
		_ = c.ws.SetWriteDeadline(time.Now().Add(c.silence))
	}
	return w.Close()
}

// pieces are buffers to read into. A copy goes round a few of them, and leaves no garbage.
var pieces = sync.Pool{New: func() any { return new([pieceBytes]byte) }}

// receive reads the next frame. An error that wraps errLost ends the connection; any other is about this frame alone.
func (c *conn) receive() (frame, error) {
	piece := pieces.Get().(*[pieceBytes]byte)
	message, err := c.read(piece[:])
	if err != nil {
		c.close(err)
		return frame{}, context.Cause(c.ctx)
	}
	f, err := parseFrame(message)
	if f.Type == typeData {
		f.piece = piece
		return f, err
	}
	if len(message) < pieceBytes {
		f.body = bytes.Clone(f.body)
	}
	pieces.Put(piece)
	return f, err
}

// read returns the next message, in piece if it is shorter. Of one that is too large it returns just enough to show that.
func (c *conn) read(piece []byte) ([]byte, error) {
	if err := c.heard(); err != nil {
		return nil, err
	}
	_, r, err := c.ws.NextReader() // discards what is left of the last message
	if err != nil {
		return nil, err
	}
	message := progress{r, c}
	for size := 0; size < len(piece); { // io.ReadFull would not tell a short message from a broken one
		n, err := message.Read(piece[size:])
		if size += n; errors.Is(err, io.EOF) && size < len(piece) {
			return piece[:size], nil
		} else if err != nil && !errors.Is(err, io.EOF) {
			return nil, err
		}
	}
	return io.ReadAll(io.LimitReader(io.MultiReader(bytes.NewReader(piece), message), maxFrameBytes+1))
}

// progress counts each piece of a message as a sign of life, since pongs cannot overtake a slow one.
type progress struct {
	message io.Reader
	conn    *conn
}

func (p progress) Read(buffer []byte) (int, error) {
	n, err := p.message.Read(buffer)
	if err == nil {
		err = p.conn.heard()
	}
	return n, err
}

// expect reads a frame of the handshake.
func (c *conn) expect(kind string) (frame, error) {
	f, err := c.receive()
	switch {
	case err != nil:
		return f, err
	case f.Error != nil:
		return f, f.Error
	case f.Type != kind:
		return f, Errorf(Invalid, "expected a %s frame, not %.40q", kind, f.Type)
	}
	return f, nil
}
