package fs

import (
	"bytes"
	"regexp/syntax"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

// What the steps of a search cost, in the time that the automaton takes for one byte.
const (
	passCost   = 0.04 // for each byte that bytes.IndexByte passes
	probeCost  = 20   // for each one that it stops at
	verifyCost = 300  // for each line that holds a needle
)

// A needle is text that a match must hold. It is found by its rarest byte, with the processor's vector instructions.
type needle struct {
	text []byte
	fold bool // text is in lower case, and matches either case of ASCII
	at   int  // the offset of the rarest byte
	rare byte
}

// chooseNeedles returns nil if the automaton would be quicker by itself.
func chooseNeedles(re *syntax.Regexp) []needle {
	if needles := required(re); cost(needles) < 1 {
		return needles
	}
	return nil
}

// required returns the cheapest set of needles of which every match of re holds one, or nil.
func required(re *syntax.Regexp) (best []needle) {
	switch re.Op {
	case syntax.OpLiteral:
		fold := re.Flags&syntax.FoldCase != 0
		for piece := range strings.FieldsFuncSeq(string(re.Rune), func(r rune) bool { return !searchable(r, fold) }) {
			best = cheaper(best, newNeedles(piece, fold))
		}
		for _, r := range re.Rune {
			if fold && r >= utf8.RuneSelf && r != utf8.RuneError {
				best = cheaper(best, everyCase(r))
			}
		}
	case syntax.OpRepeat, syntax.OpConcat, syntax.OpCapture, syntax.OpPlus:
		if re.Op == syntax.OpRepeat && re.Min == 0 {
			return nil
		}
		for _, sub := range re.Sub {
			best = cheaper(best, required(sub))
		}
	case syntax.OpAlternate:
		for _, sub := range re.Sub {
			needles := required(sub)
			if needles == nil {
				return nil
			}
			best = append(best, needles...)
		}
	}
	return best
}

// searchable reports whether r can be matched by comparing bytes. U+FFFD stands for any invalid byte, and some letters,
// k and s among them, have a case outside ASCII.
func searchable(r rune, fold bool) bool {
	if other := unicode.SimpleFold(r); fold && other != r {
		return max(r, other, unicode.SimpleFold(other)) < utf8.RuneSelf
	}
	return r != utf8.RuneError && r != '\n'
}

// newNeedles returns one needle, or one for each case of its rarest byte.
func newNeedles(text string, fold bool) (best []needle) {
	if fold {
		text = strings.ToLower(text)
	}
	for i := range min(len(text), 64) {
		n := needle{text: []byte(text[:min(len(text), 64)]), fold: fold, at: i, rare: text[i]}
		needles := []needle{n}
		if fold && 'a' <= n.rare && n.rare <= 'z' {
			n.rare -= 'a' - 'A'
			needles = append(needles, n)
		}
		best = cheaper(best, needles)
	}
	return best
}

// everyCase returns a needle for each case of one character.
func everyCase(r rune) []needle {
	needles := newNeedles(string(r), false)
	for other := unicode.SimpleFold(r); other != r; other = unicode.SimpleFold(other) {
		needles = append(needles, newNeedles(string(other), false)...)
	}
	return needles
}

func cheaper(a, b []needle) []needle {
	if cost(b) < cost(a) {
		return b
	}
	return a
}

func cost(needles []needle) (total float64) {
	if needles == nil {
		return 1e9
	}
	for _, n := range needles {
		whole := frequency(n.rare)
		for range min(len(n.text), 6) - 1 {
			whole /= 5 // bytes that stand together in a pattern often do so in text
		}
		total += passCost + probeCost*frequency(n.rare) + verifyCost*whole
	}
	return total
}

// frequency is the share of a byte in a mix of source code and prose, roughly.
func frequency(b byte) float64 {
	for i, class := range [...]string{" ", "et", "0ainrs\t,o", "cdlux()", "fmp./1\"g", "hbv_=:2AT-", "yk{}SECIRw346", "LMNOPDF8*5[]"} {
		if strings.IndexByte(class, b) >= 0 {
			return [...]float64{0.14, 0.055, 0.035, 0.02, 0.015, 0.009, 0.006, 0.004}[i]
		}
	}
	if b >= 0xc0 {
		return 0.02 // it starts most characters of some script
	}
	return 0.002
}

func (n *needle) isAt(text []byte, start int) bool {
	if start < 0 || len(text)-start < len(n.text) {
		return false
	}
	for i, want := range n.text {
		if b := text[start+i]; b != want && (!n.fold || b|0x20 != want) { // a false alarm only costs a verification
			return false
		}
	}
	return true
}

// findByNeedles is find for the lines that hold a needle. It gives up on text where the rare bytes are common.
func (a *automaton) findByNeedles(text []byte, hits []int) (_ []int, ok bool) {
	budget := 1000 + 2*len(text)
	for i := range a.needles {
		n := &a.needles[i]
		for at := 0; ; at++ {
			gap := bytes.IndexByte(text[at:], n.rare)
			if gap < 0 {
				break
			}
			if budget -= probeCost; budget < 0 {
				return hits[:0], false
			}
			if at += gap; !n.isAt(text, at-n.at) {
				continue
			}
			line := lane{at: bytes.LastIndexByte(text[:at], '\n') + 1}
			at += bytes.IndexByte(text[at:], '\n')
			line.end = at + 1
			hits = a.finish(text, &line, hits)
		}
	}
	slices.Sort(hits)
	return slices.Compact(hits), true
}
