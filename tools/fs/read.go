package fs

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"unicode/utf8"

	"github.com/envworker/envworker/internal/media"
	"github.com/envworker/envworker/tools"
)

type readInput struct {
	FilePath  string  `json:"file_path"`
	ViewRange []int64 `json:"view_range"`
}

func (t Tools) read(ctx context.Context, call tools.Call) (tools.Result, error) {
	in, err := tools.Decode[readInput](call.Input, "file_path")
	if err != nil {
		return tools.Result{}, err
	}
	path, err := t.resolve("file_path", in.FilePath)
	if err != nil {
		return tools.Result{}, err
	}
	lines, err := newExcerpt(in.ViewRange)
	if err != nil {
		return tools.Result{}, err
	}
	result, err := t.readFile(ctx, path, lines)
	if err != nil {
		return tools.Result{}, explain(path, err)
	}
	return result, nil
}

func (t Tools) readFile(ctx context.Context, path string, lines *excerpt) (tools.Result, error) {
	file, info, err := openRegular(path, os.O_RDONLY)
	if err != nil {
		return tools.Result{}, err
	}
	defer file.Close()
	buf := make([]byte, min(max(info.Size(), sniffBytes), chunkBytes))
	changing.RLock()
	chunk, rest, err := sniff(descriptor(file.Fd()), buf)
	changing.RUnlock()
	if err != nil {
		return tools.Result{}, err
	}
	// A spill file is output that was shown as text, whatever bytes it holds.
	if filepath.Dir(path) != t.SpillDir {
		if media.Type(chunk) != "" {
			// Text that merely starts with "GIF89a" is still text.
			if result, err := t.readMedia(file, info.Size()); err == nil || chunk[0] != 'G' || isBinary(chunk) {
				return result, err
			}
		}
		if isBinary(chunk) {
			return tools.Text(fmt.Sprintf("%s is a binary file of %s, starting with %q. Look at it with bash (file, od, strings).",
				path, count(info.Size(), "byte"), chunk[:min(len(chunk), 16)])), nil
		}
	}
	for lines.take(chunk) && rest != nil {
		if err := context.Cause(ctx); err != nil {
			return tools.Result{}, err
		}
		n, ended, err := fill(rest, buf)
		if err != nil {
			return tools.Result{}, err
		}
		if chunk = buf[:n]; ended {
			rest = nil
		}
	}
	return lines.result(path)
}

func (t Tools) readMedia(file *os.File, size int64) (tools.Result, error) {
	const copies = 4 // the bytes, and what it takes to send them as JSON
	if limit := min(media.MaxBytes, t.spare()/copies); size > limit {
		return tools.Result{}, fmt.Errorf("it has %d bytes, and the limit for an image or a PDF is %d; make a smaller one with bash", size, limit)
	}
	data := make([]byte, size)
	if _, err := file.ReadAt(data, 0); err != nil {
		return tools.Result{}, err
	}
	block, note, err := media.BlockWithin(data, t.spare()-size)
	result := tools.Result{Content: []tools.Block{block}}
	if note != "" {
		result = result.WithNotes(note)
	}
	return result, err
}

// excerpt picks a range of lines out of a stream, in bounded memory.
type excerpt struct {
	first, last int64
	line        int64 // that the next byte belongs to
	midLine     bool  // some of that line has gone by

	size       int64
	head, tail []byte // head has all of an excerpt that could fit in a result
}

func newExcerpt(viewRange []int64) (*excerpt, error) {
	e := &excerpt{first: 1, last: math.MaxInt64 - 1, line: 1}
	if len(viewRange) == 0 {
		return e, nil
	}
	if len(viewRange) != 2 {
		return nil, errors.New("invalid input: view_range needs two numbers, the first line and the last")
	}
	if e.first = max(viewRange[0], 1); viewRange[1] > 0 {
		e.last = min(e.last, viewRange[1])
	}
	if e.first > e.last {
		return nil, fmt.Errorf("invalid input: view_range %v ends before it starts; give the first line and the last, not a length", viewRange)
	}
	return e, nil
}

// take reports whether the range goes on after chunk.
func (e *excerpt) take(chunk []byte) bool {
	chunk = chunk[e.advance(chunk, e.first):]
	chunk = chunk[:e.advance(chunk, e.last+1)]
	e.size += int64(len(chunk))
	e.head = append(e.head, chunk[:min(len(chunk), tools.MaxChars*utf8.UTFMax+1-len(e.head))]...)
	e.tail = append(e.tail[max(len(e.tail)-tools.EndBytes, 0):], chunk[max(len(chunk)-tools.EndBytes, 0):]...)
	return e.line <= e.last
}

// advance passes over chunk up to the start of a line, and returns how many bytes that took.
func (e *excerpt) advance(chunk []byte, to int64) (n int) {
	if e.line >= to || len(chunk) == 0 {
		return 0
	}
	if ends := int64(bytes.Count(chunk, newline)); ends < to-e.line {
		e.line += ends
		e.midLine = !bytes.HasSuffix(chunk, newline)
		return len(chunk)
	}
	for e.midLine = false; e.line < to; e.line++ {
		n += bytes.IndexByte(chunk[n:], '\n') + 1
	}
	return n
}

func (e *excerpt) result(path string) (tools.Result, error) {
	lastSeen := e.line
	if !e.midLine {
		lastSeen--
	}
	switch {
	case e.size == 0 && e.first > 1:
		return tools.Result{}, fmt.Errorf("view_range starts at line %d, but the file has %s", e.first, count(lastSeen, "line"))
	case len(e.head) > tools.MaxChars && utf8.RuneCount(e.head) > tools.MaxChars:
		advice := "Read fewer lines with view_range, or search it with grep"
		if lastSeen == e.first {
			advice = "It is one line, which view_range cannot split: use bash (cut -c, head -c)"
		}
		line := fmt.Sprintf("Too long to show: lines %d to %d of %s have %d bytes, %s. %s",
			e.first, lastSeen, path, e.size, count(lastSeen-e.first+1, "line"), advice)
		return tools.Text(tools.Preview(e.head, line, e.tail)), nil
	case !utf8.Valid(e.head):
		return tools.Text(string(e.head)).WithNotes("Some bytes are not UTF-8, and are shown as U+FFFD. edit keeps them; write would not."), nil
	}
	return tools.Text(string(e.head)), nil
}
