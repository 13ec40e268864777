package managed

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/anthropics/anthropic-sdk-go/v2/option"
	"github.com/anthropics/anthropic-sdk-go/v2/packages/ssestream"
)

// maxPatienceFactor bounds how far the wait for a silent stream grows, as a multiple of Config.RecheckAfter.
const maxPatienceFactor = 8

var errRecheck = errors.New("time to read the session afresh")

// stream is the body of an event stream as the runner sees it: each event has passed through the feed. A stream can
// stay open yet lose events, or fall silent when its session is archived. So one that is silent for long ends, which
// makes the runner connect again and read the session's status and history.
type stream struct {
	feed    *feed
	source  ssestream.Decoder
	ctx     context.Context
	cut     context.CancelCauseFunc
	silence *time.Timer
	pending bytes.Buffer
	err     error
}

func (f *feed) openStream(r *http.Request, next option.MiddlewareNext) (*http.Response, error) {
	ctx, cut := context.WithCancelCause(r.Context())
	response, err := f.send(r.WithContext(ctx), next)
	if err != nil || response.StatusCode >= http.StatusBadRequest {
		cut(nil) // the runner needs only the status and headers of a failure
		return response, err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.stream = &stream{feed: f, source: ssestream.NewDecoder(response), ctx: ctx, cut: cut, silence: time.AfterFunc(f.patience, f.recheck)}
	edited := *response
	edited.Body = f.stream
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

func (s *stream) Read(p []byte) (int, error) {
	for s.pending.Len() == 0 {
		if s.err != nil {
			return 0, s.err
		}
		s.err = s.fill()
	}
	return s.pending.Read(p)
}

// fill reads one frame.
func (s *stream) fill() error {
	if !s.source.Next() {
		if errors.Is(context.Cause(s.ctx), errRecheck) {
			// The runner waits longer after each stream that carried nothing. This one did not fail.
			s.pending.WriteString("event: recheck\ndata: {\"type\":\"recheck\"}\n\n")
		} else if s.ctx.Err() == nil {
			s.feed.item.log.Debug("the event stream ended; connecting again", "error", s.source.Err())
		}
		return cmp.Or(s.source.Err(), io.EOF)
	}
	frame := s.source.Event()
	data := bytes.TrimSpace(frame.Data)
	switch {
	case frame.Type == "error":
		s.feed.item.log.Warn("the event stream failed; connecting again", "error", fmt.Sprintf("%.500s", data))
		return io.EOF
	case frame.Type == "ping" || frame.Type == "" || len(data) == 0:
		return nil
	}

	f := s.feed
	f.mu.Lock()
	defer f.mu.Unlock()
	f.patience = f.item.config.RecheckAfter
	s.silence.Reset(f.patience)
	// JSON has line ends only between values.
	fmt.Fprintf(&s.pending, "event: %s\ndata: %s\n\n", frame.Type, bytes.ReplaceAll(f.translateLocked(data), []byte("\n"), nil))
	f.reportLocked()
	return nil
}

func (s *stream) Close() error {
	s.silence.Stop()
	s.cut(nil)
	return s.source.Close()
}
