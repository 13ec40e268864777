package web

import (
	"bytes"
	"slices"
	"strings"

	"golang.org/x/net/html/atom"
)

// writer lays out Markdown. Breaks and markers are owed until text comes, so that empty elements leave nothing.
type writer struct {
	out    []byte
	blocks []block // open, outermost first
	marks  []mark  // open, outermost first; at most one of each kind
	breaks int     // newlines owed
	space  bool    // a space is owed
	linked int     // bytes of base URL that links have been resolved against, written or not
}

// block is an element that shapes whole lines.
type block struct {
	tag     atom.Atom
	gap     int    // newlines around it
	opener  string // starts its first line
	indent  string // starts its other lines
	written bool
	number  int   // of a list's next item
	grid    *grid // shared by a table, its rows and its cells
}

// mark is an element within a line. It is closed at each break and opened again after it.
type mark struct {
	tag            atom.Atom
	opener, closer string
	written        bool
	from           int // where its text starts in out
}

func (w *writer) full() bool { return max(len(w.out), w.linked) > maxMarkdownBytes }

func (w *writer) top() atom.Atom {
	if len(w.blocks) == 0 {
		return 0
	}
	return w.blocks[len(w.blocks)-1].tag
}

// find returns the index of the innermost open block with that tag, or -1.
func (w *writer) find(tag atom.Atom) int {
	for i, open := range slices.Backward(w.blocks) {
		if open.tag == tag {
			return i
		}
	}
	return -1
}

func (w *writer) push(b block) {
	w.breakLine(b.gap)
	if len(w.blocks) < maxNesting {
		w.blocks = append(w.blocks, b)
	}
}

func (w *writer) pop() {
	last := len(w.blocks) - 1
	gap := w.blocks[last].gap
	w.blocks = w.blocks[:last]
	w.breakLine(gap)
}

func (w *writer) breakLine(newlines int) {
	switch {
	case newlines == 0:
	case w.top() == atom.H1 || w.cellGrid() != nil: // these have to stay on one line
		w.space = true
	default:
		w.closeMarks(0)
		w.breaks = max(w.breaks, newlines)
	}
}

func (w *writer) startMark(tag atom.Atom, opener, closer string) {
	if !slices.ContainsFunc(w.marks, func(m mark) bool { return m.tag == tag }) {
		w.marks = append(w.marks, mark{tag: tag, opener: opener, closer: closer})
	}
}

func (w *writer) endMark(tag atom.Atom) {
	if i := slices.IndexFunc(w.marks, func(m mark) bool { return m.tag == tag }); i >= 0 {
		w.closeMarks(i)
		w.marks = slices.Delete(w.marks, i, i+1)
	}
}

// closeMarks writes the ends of the marks from index from on.
func (w *writer) closeMarks(from int) {
	for i := len(w.marks) - 1; i >= from; i-- {
		m := &w.marks[i]
		if !m.written {
			continue
		}
		if m.tag == atom.Code && bytes.IndexByte(w.out[m.from:], '`') >= 0 {
			ticks := bytes.Repeat([]byte("`"), longestTicks(w.out[m.from:]))
			w.out = slices.Insert(w.out, m.from, append(ticks, ' ')...)
			w.out = append(append(w.out, ' '), ticks...)
		}
		w.out = append(w.out, m.closer...)
		m.written = false
	}
}

// words writes text with its white space collapsed.
func (w *writer) words(text []byte) {
	for len(text) > 0 {
		end := bytes.IndexAny(text, " \t\n\r\f")
		if end < 0 {
			w.word(text)
			return
		}
		if end > 0 {
			w.word(text[:end])
		}
		w.space, text = true, text[end+1:]
	}
}

func (w *writer) word(word []byte) {
	grid := w.cellGrid()
	w.settle(grid)
	for i := range w.marks {
		if m := &w.marks[i]; !m.written {
			w.out = append(w.out, m.opener...)
			m.written, m.from = true, len(w.out)
		}
	}
	if grid != nil && bytes.IndexByte(word, '|') >= 0 {
		word = bytes.ReplaceAll(word, []byte("|"), []byte(`\|`))
	}
	w.out = append(w.out, word...)
}

// settle writes the white space and the block markers that are owed.
func (w *writer) settle(grid *grid) {
	switch {
	case len(w.out) == 0:
	case w.breaks > 0:
		for range w.breaks {
			w.out = bytes.TrimRight(w.out, " ")
			w.newline()
		}
	case w.space && (grid == nil || grid.bars > grid.column):
		w.out = append(w.out, ' ')
	}
	w.breaks, w.space = 0, false
	for i := range w.blocks {
		b := &w.blocks[i]
		if !b.written {
			w.out, b.written = append(w.out, b.opener...), true
			if b.tag == atom.Tr && grid != nil {
				w.out, grid.bars = append(w.out, "| "...), 1
			}
		}
		// A cell begins before the markers of the lists and quotes in it.
		for ; b.tag == atom.Td && b.grid == grid && grid.bars <= grid.column; grid.bars++ {
			w.out = append(w.out, " | "...)
		}
	}
}

func (w *writer) newline() {
	w.out = append(w.out, '\n')
	for i := range w.blocks {
		if w.blocks[i].written {
			w.out = append(w.out, w.blocks[i].indent...)
		}
	}
}

// fenced writes a code block, with a fence that its text cannot close.
func (w *writer) fenced(code []byte, language string) {
	code = bytes.TrimRight(bytes.TrimLeft(code, "\n"), " \t\n")
	if len(code) == 0 {
		return
	}
	fence := strings.Repeat("`", max(3, longestTicks(code)+1))
	w.settle(nil)
	w.out = append(w.out, fence+language...)
	for line := range bytes.SplitSeq(code, []byte("\n")) {
		if w.full() {
			break
		}
		w.newline()
		w.out = append(w.out, line...)
	}
	w.newline()
	w.out = append(w.out, fence...)
}

func longestTicks(text []byte) int {
	longest, run := 0, 0
	for _, c := range text {
		if run++; c != '`' {
			run = 0
		}
		longest = max(longest, run)
	}
	return longest
}
