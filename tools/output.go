package tools

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"unicode/utf8"
)

const (
	// MaxChars is the most characters (code points) that a result carries. Longer output spills to a file.
	MaxChars = 100_000
	// SpillDir is where a sandbox keeps spilled output.
	SpillDir = "/mnt/session/tool_outputs"
	// EndBytes is how much of each end of long output a preview shows. Two ends, the line between them and the
	// worker's notes stay within 12,000 characters.
	EndBytes = 4500

	maxSpillBytes = 1 << 30
	// maxHeldBytes is the most that MaxChars characters can take.
	maxHeldBytes = MaxChars * utf8.UTFMax
	// Writes smaller than batchBytes are gathered before they go to the file.
	batchBytes = 32 << 10
)

// SpillPath names the file in dir for a call's output.
func SpillPath(dir, callID string) string { return filepath.Join(dir, callID+".txt") }

// Output collects a tool's output in constant memory. Up to MaxChars it is kept whole. Beyond that its exact bytes
// go to a file, and Text gives a preview. It is not safe for concurrent use.
type Output struct {
	path  string
	limit int64 // of the file

	pending    []byte // not yet in the file: all of the output until it spills
	spilled    bool
	file       *os.File
	head, tail []byte
	size       int64
	newlines   int64
	saved      int64
	err        error // why the file has less than everything
}

// NewOutput returns an Output that spills to path. It makes no file until then.
func NewOutput(path string) *Output { return &Output{path: path, limit: maxSpillBytes} }

// Write never fails: when the file can take no more, the rest is still counted and its end is still shown.
func (o *Output) Write(p []byte) (int, error) {
	room := maxHeldBytes
	if o.spilled {
		room = batchBytes
	}
	if len(o.pending)+len(p) <= room {
		o.pending = append(o.pending, p...)
	} else {
		o.flush()
		o.save(p)
	}
	return len(p), nil
}

// MoveTo changes the file's path, for output that began before its call was known.
func (o *Output) MoveTo(path string) {
	if o.file == nil || os.Rename(o.path, path) == nil {
		o.path = path
	}
}

// Text ends the output. It returns all of it, or a preview that says where the rest is.
func (o *Output) Text() string {
	if !o.spilled && (len(o.pending) <= MaxChars || utf8.RuneCount(o.pending) <= MaxChars) {
		return string(o.pending)
	}
	o.flush()
	if o.file != nil {
		if err := o.file.Close(); o.err == nil {
			o.err = err
		}
		o.file = nil
	}
	lines := o.newlines
	if !bytes.HasSuffix(o.tail, []byte("\n")) {
		lines++
	}
	line := fmt.Sprintf("Output too long: %d bytes, %d lines. ", o.size, lines)
	switch {
	case o.err == nil:
		line += fmt.Sprintf("All of it is saved to: %s (use read with view_range, or grep)", o.path)
	case o.saved > 0:
		line += fmt.Sprintf("Only the first %d bytes are saved to: %s (%v)", o.saved, o.path, o.err)
	default:
		line += fmt.Sprintf("It could not be saved (%v). Free some space, or ask for less output", o.err)
	}
	return Preview(o.head, line, o.tail)
}

// Preview shows the start of head and the end of tail, cut between characters, around a line in brackets.
func Preview(head []byte, line string, tail []byte) string {
	head, tail = head[:min(len(head), EndBytes)], tail[max(len(tail)-EndBytes, 0):]
	for i := len(head) - 1; i >= max(len(head)-utf8.UTFMax, 0); i-- {
		if utf8.RuneStart(head[i]) {
			if !utf8.FullRune(head[i:]) {
				head = head[:i]
			}
			break
		}
	}
	for i := 1; i < utf8.UTFMax && len(tail) > 0 && !utf8.RuneStart(tail[0]); i++ {
		tail = tail[1:]
	}
	return fmt.Sprintf("%s\n\n[%s]\n\n%s", head, line, tail)
}

func (o *Output) flush() {
	o.save(o.pending)
	o.pending = o.pending[:0]
}

func (o *Output) save(p []byte) {
	if !o.spilled {
		o.spilled = true
		o.file, o.err = create(o.path)
	}
	o.size += int64(len(p))
	o.newlines += int64(bytes.Count(p, []byte("\n")))
	o.head = append(o.head, p[:min(len(p), EndBytes-len(o.head))]...)
	end := p[max(len(p)-EndBytes, 0):]
	kept := copy(o.tail, o.tail[max(len(o.tail)+len(end)-EndBytes, 0):])
	o.tail = append(o.tail[:kept], end...)
	if o.err != nil {
		return
	}
	n, err := o.file.Write(p[:min(int64(len(p)), o.limit-o.saved)])
	o.saved += int64(n)
	if failed, ok := errors.AsType[*fs.PathError](err); ok {
		o.err = failed.Err
	} else if n < len(p) {
		o.err = errors.New("that is the limit for one file")
	}
}

// create replaces whatever is at path, which could be a link or a pipe that would block.
func create(path string) (*os.File, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return nil, err
	}
	_ = os.Remove(path) // if something stays, the open fails
	return os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
}
