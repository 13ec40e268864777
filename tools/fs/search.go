package fs

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"strconv"
	"unicode/utf8"
)

const (
	// A line longer than maxShownBytes is clipped around its match.
	maxShownBytes = 1000
	// A line longer than maxLineBytes is searched in pieces.
	maxLineBytes = 4 << 20
	// flushBytes is how much output a searcher gathers before it passes it on.
	flushBytes = 32 << 10
)

// A searcher searches one file after another, and keeps its buffers between them.
type searcher struct {
	*automaton
	buf  []byte
	hits []int
	out  []byte
	emit func([]byte) // takes ownership of a piece of output

	path string
	line int // the number of the first line that has not been counted
}

func newSearcher(e *expression) *searcher {
	return &searcher{automaton: newAutomaton(e), buf: make([]byte, chunkBytes)}
}

// search reports the matching lines of a file, of which start is at the beginning of s.buf. See sniff.
func (s *searcher) search(ctx context.Context, path string, start []byte, rest io.Reader) (err error) {
	s.path, s.line = path, 1
	held := len(start)
	if bytes.HasPrefix(start, []byte(utf8Mark)) {
		held = copy(s.buf, start[len(utf8Mark):])
	}
	for {
		if held, rest, err = s.refill(ctx, held, rest); err != nil {
			return err
		}
		whole := bytes.LastIndexByte(s.buf[:held], '\n') + 1
		switch {
		case whole > 0:
			s.searchLines(s.buf[:whole], rest != nil)
			held = copy(s.buf, s.buf[whole:held])
		case rest == nil:
			return nil
		case held < len(s.buf):
		case len(s.buf) < maxLineBytes:
			s.buf = append(s.buf, s.buf...)
		default:
			if held, rest, err = s.searchLongLine(ctx, held, rest); err != nil {
				return err
			}
		}
	}
}

// refill adds to the bytes that s.buf holds. At the end of the file rest becomes nil, and the last line gets a newline.
func (s *searcher) refill(ctx context.Context, held int, rest io.Reader) (int, io.Reader, error) {
	if rest != nil {
		if err := context.Cause(ctx); err != nil {
			return 0, nil, err
		}
		// Reading no more than is held keeps short lines within the cache, even once the buffer has grown.
		n, ended, err := fill(rest, s.buf[held:min(len(s.buf), max(2*held, chunkBytes))])
		if held += n; !ended {
			return held, rest, err
		}
	}
	if held > 0 && s.buf[held-1] != '\n' {
		s.buf[held] = '\n'
		held++
	}
	return held, nil, nil
}

func (s *searcher) searchLines(text []byte, more bool) {
	counted := 0
	s.hits = s.find(text, s.hits)
	for _, hit := range s.hits {
		start, end := bytes.LastIndexByte(text[:hit], '\n')+1, hit+bytes.IndexByte(text[hit:], '\n')
		s.line += bytes.Count(text[counted:start], newline)
		counted = start
		line := bytes.TrimSuffix(text[start:end], []byte("\r"))
		s.report(around(line, hit-start), len(line))
	}
	if more {
		s.line += bytes.Count(text[counted:], newline)
	}
}

// searchLongLine searches a line that starts s.buf and overflows it, and leaves what follows the line in s.buf.
func (s *searcher) searchLongLine(ctx context.Context, held int, rest io.Reader) (_ int, _ io.Reader, err error) {
	var l lane
	var shown []byte
	for length := 0; ; {
		end := indexOrEnd(s.buf[:held], '\n')
		if l.at, l.end = 0, min(end+1, held); shown == nil {
			if s.hits = s.finish(s.buf, &l, s.hits[:0]); len(s.hits) > 0 {
				shown = append([]byte{}, around(s.buf[:end], s.hits[0])...)
			}
		}
		if length += end; end < held {
			if shown != nil {
				s.report(shown, length)
			}
			s.line++
			return copy(s.buf, s.buf[end+1:held]), rest, nil
		}
		if held, rest, err = s.refill(ctx, 0, rest); err != nil {
			return 0, nil, err
		}
		if held == 0 {
			held = copy(s.buf, newline)
		}
	}
}

// around returns all of a line, or else whole characters from either side of an offset in it.
func around(line []byte, offset int) []byte {
	if len(line) <= maxShownBytes {
		return line
	}
	start := min(max(offset-maxShownBytes/2, 0), len(line)-maxShownBytes)
	end := start + maxShownBytes
	for range utf8.UTFMax - 1 {
		if !utf8.RuneStart(line[start]) {
			start++
		}
		if end < len(line) && !utf8.RuneStart(line[end]) {
			end--
		}
	}
	return line[start:end]
}

func (s *searcher) report(shown []byte, length int) {
	s.out = append(append(s.out, s.path...), ':')
	s.out = append(strconv.AppendInt(s.out, int64(s.line), 10), ':')
	s.out = append(s.out, shown...)
	if len(shown) < length {
		s.out = fmt.Appendf(s.out, " [clipped: the line has %d bytes]", length)
	}
	if s.out = append(s.out, '\n'); len(s.out) >= flushBytes {
		s.flush()
	}
}

func (s *searcher) flush() {
	if len(s.out) > 0 {
		s.emit(bytes.Clone(s.out))
		s.out = s.out[:0]
	}
}
