//go:build linux

package bash

import (
	"bytes"
	"io"
)

const (
	escape = 0x1b
	bell   = 0x07
	// maxSequenceBytes leaves room for a hyperlink. Anything longer is not taken for a sequence.
	maxSequenceBytes = 2048
)

// uncolourer removes colour codes and the other sequences meant for a terminal from a stream. Only a whole, well-formed
// sequence is removed, so a stray escape character swallows nothing.
type uncolourer struct {
	to   io.Writer // never fails
	held []byte    // the start of what may be a sequence
}

// write may overwrite data.
func (u *uncolourer) write(data []byte) {
	if len(u.held) > 0 {
		data, u.held = append(u.held, data...), nil
	}
	if i := bytes.IndexByte(data, escape); i >= 0 {
		data = u.strip(data, i)
	}
	_, _ = u.to.Write(data)
}

// strip works in place from i on.
func (u *uncolourer) strip(data []byte, i int) []byte {
	kept := i
	for i < len(data) {
		if data[i] == escape {
			n, unfinished := sequenceLength(data[i:min(len(data), i+maxSequenceBytes)])
			if i += n; n > 0 {
				continue
			}
			if unfinished && len(data)-i < maxSequenceBytes {
				u.held = bytes.Clone(data[i:])
				break
			}
		}
		data[kept] = data[i]
		kept, i = kept+1, i+1
		// Sequences often come so close together that a search would cost more than it saves.
		if i < len(data) && data[i] != escape {
			plain := bytes.IndexByte(data[i:], escape)
			if plain < 0 {
				plain = len(data) - i
			}
			copy(data[kept:], data[i:i+plain])
			kept, i = kept+plain, i+plain
		}
	}
	return data[:kept]
}

// flush ends the stream.
func (u *uncolourer) flush() {
	_, _ = u.to.Write(u.held)
	u.held = nil
}

// sequenceLength measures the sequence at the start of data, which is an escape character. It returns 0 if there is
// none, and also says whether more bytes could change that.
func sequenceLength(data []byte) (n int, unfinished bool) {
	if len(data) < 2 {
		return 0, true
	}
	end := 2
	var closed bool
	switch data[1] {
	case '[': // colours, erasing and cursor movement
		for end < len(data) && data[end] >= ' ' && data[end] <= '?' {
			end++
		}
		closed = end < len(data) && data[end] >= '@' && data[end] <= '~'
	case '(': // part of what tput sgr0 prints
		closed = end < len(data) && data[end] == 'B'
	case ']': // titles and hyperlinks, which end in a bell or in escape and backslash
		for end < len(data) && data[end] >= ' ' {
			end++
		}
		last := byte(bell)
		if end < len(data) && data[end] == escape {
			end, last = end+1, '\\'
		}
		closed = end < len(data) && data[end] == last
	default:
		return 0, false
	}
	if closed {
		return end + 1, false
	}
	return 0, end == len(data)
}
