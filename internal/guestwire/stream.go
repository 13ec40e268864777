package guestwire

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"

	"github.com/envworker/envworker/internal/printable"
)

const streamBufferBytes = 64 << 10

// Stream carries bytes both ways. Each way ends with End, so that one which was cut short is never taken for whole. One
// goroutine may read while others write.
type Stream struct {
	conn    net.Conn
	reader  *bufio.Reader
	unread  int   // of the current frame
	readErr error // how the peer ended

	writing sync.Mutex
}

// chunk is the header of a Stream's frames.
type chunk struct {
	End   bool   `json:"end,omitempty"`
	Error string `json:"error,omitempty"`
}

// PeerError is the reason that the other end of a Stream gave for failing.
type PeerError string

func (e PeerError) Error() string { return string(e) }

// NewStream takes a connection whose Hello has passed.
func NewStream(conn net.Conn) *Stream {
	return &Stream{conn: conn, reader: bufio.NewReaderSize(conn, streamBufferBytes)}
}

// Read ends with io.EOF if the peer ended well, and with a PeerError if it gave a reason.
func (s *Stream) Read(p []byte) (int, error) {
	for s.unread == 0 && s.readErr == nil {
		var header chunk
		var err error
		switch header, s.unread, err = readHeader[chunk](s.reader); {
		case err != nil:
			s.readErr = midway(err)
		case header.Error != "":
			s.readErr = PeerError(printable.Line(fmt.Sprintf("%.1000s", header.Error))) // it may reach a terminal
		case header.End:
			s.readErr = io.EOF
		}
	}
	if s.readErr != nil {
		return 0, s.readErr
	}
	n, err := s.reader.Read(p[:min(len(p), s.unread)])
	s.unread -= n
	return n, midway(err)
}

// Write sends p at once.
func (s *Stream) Write(p []byte) (n int, err error) {
	s.writing.Lock()
	defer s.writing.Unlock()
	for n < len(p) {
		part := p[n:min(len(p), n+maxBodyBytes)]
		if err := WriteFrame(s.conn, chunk{}, part); err != nil {
			return n, err
		}
		n += len(part)
	}
	return n, nil
}

// End tells the peer that nothing more comes, and why if cause is not nil.
func (s *Stream) End(cause error) error {
	s.writing.Lock()
	defer s.writing.Unlock()
	last := chunk{End: true}
	if cause != nil {
		last.Error = fmt.Sprintf("%.1000s", cause)
	}
	return WriteFrame(s.conn, last, nil)
}

// Close interrupts both ways.
func (s *Stream) Close() error { return s.conn.Close() }

// Exchange sends input, if there is any, and then copies what the peer sends to output.
func (s *Stream) Exchange(input io.Reader, output io.Writer) error {
	if input != nil {
		if err := s.send(input); err != nil {
			return err
		}
	}
	_, err := io.Copy(output, s)
	return err
}

// send writes all of r and ends the stream. If the peer stops reading that is no error here: it says why in its end.
func (s *Stream) send(r io.Reader) error {
	buffer := make([]byte, 4*streamBufferBytes)
	for {
		n, err := r.Read(buffer)
		if _, unheard := s.Write(buffer[:n]); unheard != nil {
			return nil //nolint:nilerr // as above
		}
		if errors.Is(err, io.EOF) {
			_ = s.End(nil)
			return nil
		} else if err != nil {
			_ = s.End(err)
			return err
		}
	}
}
