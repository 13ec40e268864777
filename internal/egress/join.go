package egress

import (
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

const (
	bufferBytes = 64 << 10
	// halfOpenSilence ends a connection whose client has finished and whose server neither sends nor closes. A client
	// that has gone looks the same as one that has only finished sending.
	halfOpenSilence = 15 * time.Minute
)

var buffers = sync.Pool{New: func() any { return new([bufferBytes]byte) }}

// reset closes a connection so that its peer gets an error, and cannot take what it has read for all there was.
func reset(conn net.Conn) {
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0) // fails only if it is closed already
	}
	conn.Close()
}

// join copies both ways until both have ended, and closes the client. Each side's end of input is passed on by itself.
func join(client *net.TCPConn, server net.Conn, moved *atomic.Int64) {
	defer client.Close()
	_ = client.SetLinger(0) // until the server has ended: if this process dies, the client must get an error
	var uploading sync.WaitGroup
	var clientDone atomic.Bool
	watchSilence := func() {
		if clientDone.Load() {
			_ = server.SetReadDeadline(time.Now().Add(halfOpenSilence)) // a closed connection ends the copy too
		}
	}
	uploading.Go(func() {
		// A server that stops reading may still have a reply on its way, so only the client's failure ends both.
		if readErr, _ := pump(counter{server, moved}, client, func() {}); readErr != nil {
			reset(server)
			return
		}
		closeWrite(server)
		clientDone.Store(true)
		watchSilence()
	})
	if readErr, writeErr := pump(counter{client, moved}, server, watchSilence); readErr != nil || writeErr != nil {
		reset(client)
		reset(server)
	} else {
		_ = client.SetLinger(-1)
		closeWrite(client)
	}
	uploading.Wait()
}

func closeWrite(conn net.Conn) {
	if half, ok := conn.(interface{ CloseWrite() error }); ok {
		_ = half.CloseWrite() // if the peer has gone, the other direction finds out
	}
}

// pump copies until the end of from, and calls sent after each piece. It tells which side failed.
func pump(to io.Writer, from io.Reader, sent func()) (readErr, writeErr error) {
	buffer := buffers.Get().(*[bufferBytes]byte)
	defer buffers.Put(buffer)
	for {
		n, err := from.Read(buffer[:])
		if n > 0 {
			if _, err := to.Write(buffer[:n]); err != nil {
				return nil, err
			}
			sent()
		}
		if errors.Is(err, io.EOF) {
			return nil, nil
		} else if err != nil {
			return err, nil
		}
	}
}
