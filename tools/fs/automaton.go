package fs

import (
	"bytes"
	"encoding/binary"
	"regexp/syntax"
	"slices"
	"unicode/utf8"
	"unsafe"

	"golang.org/x/sys/unix"
)

// An automaton finds the lines that match an expression, at one table look-up for each byte. Package regexp is tens
// of times slower on a pattern with no literal start. States are made when the text first needs them, and all are
// dropped when there are too many, so time stays linear and memory bounded. It is not safe for concurrent use.
type automaton struct {
	*expression
	usesWords bool

	next     *table
	mapped   []byte // its memory
	states   []state
	numbers  map[state]transition
	keyBytes int

	lanes   [4]lane
	visited []bool // for each instruction, during a step
}

// A transition is a state's number with flags. Where known is clear, the number is that of the state it leaves.
type transition uint16

const (
	maxStates   = 1 << 12
	maxKeyBytes = 4 << 20

	number  transition = maxStates - 1
	known   transition = 1 << 15 // the byte leads to this state
	matches transition = 1 << 14 // the byte shows that the line matches

	lineStart transition = 0
)

type state struct {
	threads  string // the instructions that come next, in order, as uint32s
	partial  string // the bytes so far of an unfinished character
	previous rune   // '\n' at the start of a line, 'a' after a word character, and otherwise 0
}

// A lane is a stretch of whole lines, and how far the search of it has come.
type lane struct {
	at, end int
	state   transition
}

type table [maxStates][256]transition

// newAutomaton returns one that must be closed. Its table is mapped outside the heap: most searches touch a few pages of
// it, and on the heap it would start the collector, whose own memory an idle sandbox then keeps.
func newAutomaton(e *expression) *automaton {
	a := &automaton{expression: e, visited: make([]bool, len(e.prog.Inst))}
	var err error
	if a.mapped, err = unix.Mmap(-1, 0, int(unsafe.Sizeof(table{})), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON); err == nil {
		a.next = (*table)(unsafe.Pointer(&a.mapped[0]))
	} else {
		a.next = new(table)
	}
	a.usesWords = slices.ContainsFunc(e.prog.Inst, func(inst syntax.Inst) bool {
		return inst.Op == syntax.InstEmptyWidth && syntax.EmptyOp(inst.Arg)&(syntax.EmptyWordBoundary|syntax.EmptyNoWordBoundary) != 0
	})
	a.forget()
	return a
}

func (a *automaton) close() { _ = unix.Munmap(a.mapped) } // it fails only if nothing was mapped

// find returns, for each line of text that matches, the offset of the byte that showed it: about where the first
// match ends. The offsets are in order, and reuse the space of hits. Every line must end with a newline.
func (a *automaton) find(text []byte, hits []int) []int {
	hits = hits[:0]
	if a.needles != nil {
		var ok bool
		if hits, ok = a.findByNeedles(text, hits); ok {
			return hits
		}
	}
	start := 0
	for i := range a.lanes {
		end := max(len(text)*(i+1)/len(a.lanes)-1, start)
		end += bytes.IndexByte(text[end:], '\n') + 1
		a.lanes[i], start = lane{at: start, end: end}, end
	}
	for a.runLanes(text) {
		for i := range a.lanes {
			hits = a.settle(text, &a.lanes[i], hits)
		}
	}
	for i := range a.lanes {
		hits = a.finish(text, &a.lanes[i], hits)
	}
	slices.Sort(hits)
	return hits
}

// runLanes takes the lanes forward together, since a processor can overlap their look-ups but not those of one lane.
// It stops after a byte whose transition is not known, or when a lane is at its end, and reports whether it moved.
func (a *automaton) runLanes(text []byte) bool {
	l := &a.lanes
	n := min(l[0].end-l[0].at, l[1].end-l[1].at, l[2].end-l[2].at, l[3].end-l[3].at)
	t0, t1, t2, t3 := text[l[0].at:][:n], text[l[1].at:][:n], text[l[2].at:][:n], text[l[3].at:][:n]
	s0, s1, s2, s3 := l[0].state, l[1].state, l[2].state, l[3].state
	next, i := a.next, 0
	_ = next[0]
	for uint(i) < uint(n) {
		s0, s1, s2, s3 = next[s0&number][t0[i]], next[s1&number][t1[i]], next[s2&number][t2[i]], next[s3&number][t3[i]]
		if i++; s0&s1&s2&s3&known == 0 {
			break
		}
	}
	l[0].state, l[1].state, l[2].state, l[3].state = s0, s1, s2, s3
	for j := range l {
		l[j].at += i
	}
	return n > 0
}

// finish searches the rest of one lane.
func (a *automaton) finish(text []byte, l *lane, hits []int) []int {
	for l.at < l.end {
		next, s, at := a.next, l.state, l.at
		for _, b := range text[at:l.end] {
			at++
			if s = next[s&number][b]; s&known == 0 {
				break
			}
		}
		l.state, l.at = s, at
		hits = a.settle(text, l, hits)
	}
	return hits
}

// settle deals with the byte that a lane has just passed, if its transition was new or a match.
func (a *automaton) settle(text []byte, l *lane, hits []int) []int {
	last := l.at - 1
	if l.state&(known|matches) == 0 {
		l.state = a.learn(l.state, text[last])
	}
	if l.state&matches != 0 {
		hits = append(hits, last)
		l.at, l.state = min(last+indexOrEnd(text[last:l.end], '\n')+1, l.end), lineStart
	}
	return hits
}

// learn works out a transition, and enters it in the table.
func (a *automaton) learn(from transition, b byte) transition {
	s := a.states[from]
	if len(a.states) >= maxStates || a.keyBytes > maxKeyBytes {
		a.forget()
		from = a.intern(s)
	}
	partial := s.partial + string([]byte{b})
	for matched := false; utf8.FullRuneInString(partial); {
		r, size := utf8.DecodeRuneInString(partial)
		if s, matched = a.step(s, r); matched {
			a.next[from][b] = from | matches
			return from | matches
		}
		partial = partial[size:]
	}
	s.partial = partial
	a.next[from][b] = a.intern(s) | known
	return a.next[from][b]
}

// step reports whether a match ends before r, and otherwise gives the state after r.
func (a *automaton) step(s state, r rune) (_ state, matched bool) {
	after := state{}
	if r == '\n' {
		after.previous = '\n'
	} else if a.usesWords && isWord(r) {
		after.previous = 'a'
	}
	holds := syntax.EmptyOpContext(s.previous, after.previous)
	if s.previous == '\n' {
		holds |= syntax.EmptyBeginText
	}
	todo, threads := []uint32{uint32(a.prog.Start)}, []uint32(nil)
	for rest := []byte(s.threads); len(rest) > 0; rest = rest[4:] {
		todo = append(todo, binary.NativeEndian.Uint32(rest))
	}
	clear(a.visited)
	for len(todo) > 0 {
		pc := todo[len(todo)-1]
		if todo = todo[:len(todo)-1]; a.visited[pc] {
			continue
		}
		a.visited[pc] = true
		switch inst := &a.prog.Inst[pc]; inst.Op {
		case syntax.InstMatch:
			return state{}, true
		case syntax.InstFail:
		case syntax.InstAlt, syntax.InstAltMatch:
			todo = append(todo, inst.Out, inst.Arg)
		case syntax.InstCapture, syntax.InstNop:
			todo = append(todo, inst.Out)
		case syntax.InstEmptyWidth:
			if syntax.EmptyOp(inst.Arg)&^holds == 0 {
				todo = append(todo, inst.Out)
			}
		default:
			if r != '\n' && inst.MatchRune(r) {
				threads = append(threads, inst.Out)
			}
		}
	}
	slices.Sort(threads)
	var key []byte
	for _, pc := range slices.Compact(threads) {
		key = binary.NativeEndian.AppendUint32(key, pc)
	}
	after.threads = string(key)
	return after, false
}

func (a *automaton) intern(s state) transition {
	n, ok := a.numbers[s]
	if !ok {
		n = transition(len(a.states))
		a.states, a.numbers[s] = append(a.states, s), n
		a.keyBytes += len(s.threads)
		for b := range a.next[n] {
			a.next[n][b] = n
		}
	}
	return n
}

// forget drops every state but the start and those that the lanes are in.
func (a *automaton) forget() {
	old := a.states
	a.states, a.numbers, a.keyBytes = nil, map[state]transition{}, 0
	a.intern(state{previous: '\n'})
	for i := range a.lanes {
		if l := &a.lanes[i]; l.state&number != lineStart {
			l.state = l.state&^number | a.intern(old[l.state&number])
		}
	}
}
