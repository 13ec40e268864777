package mcpbridge

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"
	"sync"
	"time"

	"github.com/mark3labs/mcp-go/client/transport"
	"github.com/mark3labs/mcp-go/mcp"
)

// What an error quotes of a server's log.
const (
	quotedLines = 20
	quotedWidth = 240
)

// stdio joins a process to the library's transport, which by itself bounds neither lines nor writes.
type stdio struct {
	conn     *conn
	process  *process
	messages *bufio.Reader
	unread   []byte // of the last message
	logEnded chan struct{}

	mu   sync.Mutex
	tail []string
}

func (c *conn) openStdio(config Server) error {
	p, err := startProcess(config)
	if err != nil {
		return err
	}
	s := &stdio{conn: c, process: p, logEnded: make(chan struct{})}
	s.messages = bufio.NewReader(&lineWatcher{ReadCloser: &output{pipe: p.stdout}, bounded: true, onLine: func(line []byte) {
		if line[0] != '{' { // the library drops these without a word
			s.note(line)
		}
	}})
	go func() {
		defer close(s.logEnded)
		_, _ = io.Copy(io.Discard, &lineWatcher{ReadCloser: &output{pipe: p.stderr}, onLine: s.note})
	}()
	c.cleanUp = p.stop
	err = c.handshake(transport.NewIO(s, s, io.NopCloser(strings.NewReader(""))))
	if _, exited := errors.AsType[exitError](c.blame(err)); err != nil && !exited {
		return fmt.Errorf("%w%s", c.blame(err), s.quote())
	}
	return c.blame(err)
}

type exitError string

func (e exitError) Error() string { return string(e) }

func (s *stdio) note(line []byte) {
	text := s.conn.server.bridge.secrets.mask(string(line))
	s.conn.server.log.Debug("MCP server printed", "line", clip(text, 2000))
	s.mu.Lock()
	defer s.mu.Unlock()
	s.tail = append(s.tail[max(0, len(s.tail)+1-quotedLines):], clip(text, quotedWidth))
}

func (s *stdio) quote() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.tail) == 0 {
		return ""
	}
	return "; it printed:\n" + strings.Join(s.tail, "\n")
}

// Read gives the connection a reason before the library sees the end.
func (s *stdio) Read(p []byte) (int, error) {
	if len(s.unread) == 0 {
		line, err := s.messages.ReadBytes('\n') // the watcher ends the last line too
		if err != nil {
			if !errors.Is(err, errTooLarge) {
				err = s.farewell()
			}
			s.conn.abort(err)
			return 0, io.EOF
		}
		s.unread = s.mend(line)
	}
	n := copy(p, s.unread)
	if s.unread = s.unread[n:]; len(s.unread) == 0 {
		s.unread = nil // it may be large
	}
	return n, nil
}

var replyStart = regexp.MustCompile(`^\{\s*"jsonrpc":\s*"2\.0",\s*"id":\s*(\d+),\s*"(?:result|error)"`)

// mend turns a reply that the library would drop, such as one with Python's NaN, into an error. Its call would otherwise
// wait for the timeout.
func (s *stdio) mend(line []byte) []byte {
	start := replyStart.FindSubmatch(line[:min(len(line), 100)])
	if start == nil {
		return line
	}
	var reply struct{ Error *mcp.JSONRPCErrorDetails }
	err := json.Unmarshal(line, &reply)
	if err == nil {
		return line
	}
	message, _ := json.Marshal(fmt.Sprintf("the server's reply is malformed (%v), and the call may have run: %s", err,
		clip(s.conn.server.bridge.secrets.mask(string(bytes.TrimSpace(line))), 2000)))
	return fmt.Appendf(nil, `{"jsonrpc":"2.0","id":%s,"error":{"code":%d,"message":%s}}`+"\n", start[1], mcp.PARSE_ERROR, message)
}

func (s *stdio) farewell() error {
	select {
	case <-s.process.exited:
		<-s.logEnded
	case <-time.After(2 * stopGrace):
		return exitError("it closed its input or output" + s.quote())
	}
	hint, quote := "", s.quote()
	if lower := strings.ToLower(quote); strings.Contains(lower, "permission denied") || strings.Contains(lower, "eacces") ||
		strings.Contains(lower, "cannot find module") {
		hint = s.process.account.hint()
	}
	return exitError(fmt.Sprintf("it ended with %v%s%s", s.process.state, hint, quote))
}

// Write gives up on a server that has not taken a message in the time that a call may last.
func (s *stdio) Write(p []byte) (int, error) {
	_ = s.process.stdin.SetWriteDeadline(time.Now().Add(s.conn.server.config.Timeout))
	n, err := s.process.stdin.Write(p)
	if err == nil {
		return n, nil
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		s.conn.abort(errors.New("it stopped reading its input"))
	} else if s.conn.ctx.Err() == nil {
		reason := s.farewell()
		if isClosed(s.process.exited) {
			select {
			case <-s.conn.ctx.Done(): // Read gives the better reason, once it has had the last of the output
			case <-time.After(s.conn.server.config.Timeout):
			}
		}
		s.conn.retire(reason)
	}
	if reason := s.conn.reason(); reason != nil {
		err = reason
	}
	if n < len(p)-1 { // with only the newline missing, it may yet be read
		err = notRun{err}
	}
	return n, err
}

func (s *stdio) Close() error { return s.process.stdin.Close() }
