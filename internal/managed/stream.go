package managed

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/anthropics/anthropic-sdk-go/v2/option"

	"github.com/envworker/envworker/tools"
)

const (
	// maxPatienceFactor bounds how far the wait for a silent stream grows, as a multiple of Config.RecheckAfter.
	maxPatienceFactor = 8
	// maxFrameBytes is no limit on calls: a longer frame ends the stream, and its event is read from the history.
	maxFrameBytes = tools.MaxMessageBytes
)

var errRecheck = errors.New("time to read the session afresh")

// stream is the body of an event stream as the runner sees it: each event has passed through the feed. A stream can
// stay open yet lose events, or fall silent when its session is archived. So one that is silent for long ends, which
// makes the runner connect again and read the session's status and history.
type stream struct {
	feed    *feed
	body    io.Closer
	ctx     context.Context
	cut     context.CancelCauseFunc
	silence *time.Timer

	lines  *bufio.Scanner
	unread []byte // what has arrived after the current line
	name   string // of the frame that is being read
	data   []byte

	pending bytes.Buffer // for the runner
	err     error
}

func (f *feed) openStream(r *http.Request, next option.MiddlewareNext) (*http.Response, error) {
	ctx, cut := context.WithCancelCause(r.Context())
	response, err := f.send(r.WithContext(ctx), next)
	if err != nil || response.StatusCode >= http.StatusBadRequest {
		cut(nil) // the runner needs only the status and headers of a failure
		return response, err
	}
	s := &stream{feed: f, body: response.Body, ctx: ctx, cut: cut, lines: bufio.NewScanner(response.Body)}
	s.lines.Buffer(nil, maxFrameBytes)
	s.lines.Split(func(data []byte, atEOF bool) (int, []byte, error) {
		advance, line, err := bufio.ScanLines(data, atEOF)
		s.unread = data[advance:]
		return advance, line, err
	})
	f.mu.Lock()
	defer f.mu.Unlock()
	f.stream, s.silence = s, time.AfterFunc(f.patience, f.recheck)
	edited := *response
	edited.Body = s
	return &edited, nil
}

// recheck has the runner read the session afresh. Each time costs three requests, so the next wait is longer.
func (f *feed) recheck() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.patience = min(2*f.patience, maxPatienceFactor*f.item.config.RecheckAfter)
	if f.stream != nil {
		f.stream.cut(errRecheck)
	}
}

// Read takes in all the events that have arrived together, and only then passes them on.
func (s *stream) Read(p []byte) (int, error) {
	for s.err == nil && (s.pending.Len() == 0 || bytes.IndexByte(s.unread, '\n') >= 0) {
		if s.err = s.readLine(); s.err == nil && len(s.unread)+len(s.name)+len(s.data) == 0 {
			s.feed.caughtUp()
		}
	}
	if s.pending.Len() == 0 {
		return 0, s.err
	}
	return s.pending.Read(p)
}

func (s *stream) readLine() error {
	if !s.lines.Scan() || len(s.data) > maxFrameBytes {
		if errors.Is(context.Cause(s.ctx), errRecheck) {
			// The runner waits longer after each stream that carried nothing. This one did not fail.
			s.pending.WriteString("event: recheck\ndata: {\"type\":\"recheck\"}\n\n")
		} else if s.ctx.Err() == nil {
			s.feed.item.log.Debug("the event stream ended; connecting again", "error", s.lines.Err())
		}
		return cmp.Or(s.lines.Err(), io.EOF)
	}
	switch field, value, isField := bytes.Cut(s.lines.Bytes(), []byte(":")); {
	case string(field) == "event":
		s.name = string(bytes.TrimSpace(value))
	case string(field) == "data":
		s.data = append(s.data, value...) // JSON has line ends only between values
	case len(field) == 0 && !isField:
		name, data := s.name, s.data
		s.name, s.data = "", nil
		return s.take(name, data)
	}
	return nil
}

func (s *stream) take(name string, data []byte) error {
	f := s.feed
	switch {
	case name == "error":
		f.item.log.Warn("the event stream failed; connecting again", "error", fmt.Sprintf("%.500s", data))
		return io.EOF
	case name == "ping" || name == "" || len(data) == 0:
		return nil
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.patience = f.item.config.RecheckAfter
	s.silence.Reset(f.patience)
	fmt.Fprintf(&s.pending, "event: %s\ndata: %s\n\n", name, f.translateLocked(data, true))
	f.reportLocked()
	return nil
}

func (s *stream) Close() error {
	s.silence.Stop()
	s.cut(nil)
	return s.body.Close()
}
