package fs

import (
	"errors"
	"fmt"
	"regexp/syntax"
	"slices"
	"strings"
	"unicode"
)

const (
	maxPatternBytes = 64 << 10
	maxInstructions = 100_000
)

// An expression is a compiled grep pattern. It is never changed, so searches share it.
type expression struct {
	prog    *syntax.Prog
	needles []needle // every match holds one of these; nil if looking for them would not pay
}

// compile takes RE2 syntax. As in ripgrep, \w, \d, \s and \b know about all of Unicode.
func compile(pattern string) (*expression, error) {
	if len(pattern) > maxPatternBytes {
		return nil, fmt.Errorf("the pattern is longer than %d KiB; use grep -f in bash", maxPatternBytes>>10)
	}
	re, err := syntax.Parse(pattern, syntax.Perl) // so that an error quotes the pattern as it was written
	if err == nil {
		re, err = syntax.Parse(widenClasses(pattern), syntax.Perl)
	}
	if err != nil {
		return nil, fmt.Errorf(`%.500w; the syntax is RE2, with no look-around or back-references; put \ before a literal ( [ { or *`, err)
	}
	if err := fitToLines(re); err != nil {
		return nil, err
	}
	prog, err := syntax.Compile(re.Simplify())
	if err != nil || len(prog.Inst) > maxInstructions {
		return nil, errors.New("the pattern is too complex; use smaller repeat counts")
	}
	return &expression{prog: prog, needles: chooseNeedles(re)}, nil
}

// gnuEscape returns the first escape that is an operator in GNU grep and a literal here, if there is one.
func gnuEscape(pattern string) string {
	for i := 0; i+1 < len(pattern); i++ {
		if pattern[i] == '\\' {
			if i++; strings.IndexByte("|<>", pattern[i]) >= 0 {
				return pattern[i-1 : i+1]
			}
		}
	}
	return ""
}

func isWord(r rune) bool {
	return unicode.IsLetter(r) || unicode.In(r, unicode.M, unicode.Nd, unicode.Pc)
}

// widenClasses rewrites \w, \d and \s, which RE2 keeps to ASCII, in a pattern that is known to parse.
func widenClasses(pattern string) string {
	var out strings.Builder
	class := -1 // the offset of the first member of the class that we are in
	for i := 0; i < len(pattern); {
		rest := pattern[i:]
		token := rest[:1]
		switch {
		case strings.HasPrefix(rest, `\Q`):
			token = through(rest, `\E`)
		case token == `\`:
			token = rest[:2]
		case class >= 0 && strings.HasPrefix(rest, "[:") && strings.Contains(rest, ":]"):
			token = through(rest, ":]")
		case class < 0 && token == "[":
			if strings.HasPrefix(rest, "[^") {
				token = "[^"
			}
			class = i + len(token)
		case token == "]" && i > class:
			class = -1
		}
		i += len(token)
		out.WriteString(widen(token, class >= 0))
	}
	return out.String()
}

func through(text, end string) string {
	if i := strings.Index(text, end); i >= 0 {
		return text[:i+len(end)]
	}
	return text
}

func widen(token string, inClass bool) string {
	const word, space = `\pL\pM\p{Nd}\p{Pc}`, `\t-\r\x{85}\pZ`
	members := ""
	switch token {
	case `\d`:
		members = `\p{Nd}`
	case `\D`:
		members = `\P{Nd}`
	case `\w`:
		members = word
	case `\W`: // a class cannot hold a negated one, so these are the other categories
		members = `\pC\pS\pZ\p{Nl}\p{No}\p{Pd}\p{Pe}\p{Pf}\p{Pi}\p{Po}\p{Ps}`
	case `\s`:
		members = space
	case `\S`:
		members = `\x00-\x08\x0e-\x1f\x7f-\x{84}\x{86}-\x{9f}\p{Cf}\p{Cn}\p{Co}\pL\pM\pN\pP\pS`
	default:
		return token
	}
	if inClass {
		return members
	}
	return "[" + members + "]"
}

// fitToLines lets $ match before the CR of a CRLF, and refuses a pattern that needs two lines.
func fitToLines(re *syntax.Regexp) error {
	if needsNewline(re) {
		return errors.New(`the pattern has a line break, but lines are matched one at a time; use ^ and $, or grep -Pzo in bash`)
	}
	var visit func(*syntax.Regexp)
	visit = func(re *syntax.Regexp) {
		for _, sub := range re.Sub {
			visit(sub)
		}
		if re.Op == syntax.OpEndLine || re.Op == syntax.OpEndText {
			cr := &syntax.Regexp{Op: syntax.OpQuest, Sub: []*syntax.Regexp{{Op: syntax.OpLiteral, Rune: []rune{'\r'}}}}
			*re = syntax.Regexp{Op: syntax.OpConcat, Sub: []*syntax.Regexp{cr, {Op: syntax.OpEndLine}}}
		}
	}
	visit(re)
	return nil
}

func needsNewline(re *syntax.Regexp) bool {
	switch re.Op {
	case syntax.OpLiteral:
		return slices.Contains(re.Rune, '\n')
	case syntax.OpConcat, syntax.OpCapture, syntax.OpPlus:
		return slices.ContainsFunc(re.Sub, needsNewline)
	}
	return false
}
