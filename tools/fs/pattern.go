package fs

import (
	"errors"
	"math/bits"
	"strings"
	"unicode/utf8"
)

const (
	anyDepth    = "**"
	maxSegments = 63
	wildcards   = `*?[\`
)

var errBadPattern = errors.New(`it has an unclosed [ or a \ at its end; write \[ for a bracket`)

// A pattern is a path with wildcards, as glob and .gitignore have them. It is matched one name at a time during a
// walk, which lets the walk pass over directories where nothing can match.
type pattern []segment

// progress has bit i set if the names so far can match the first i segments of a pattern.
type progress uint64

// A segment matches one name. Most names are refused by its literal ends alone.
type segment struct {
	text           string
	prefix, suffix string
	orLiteral      bool // it also matches a name that is spelled as it is, such as "[id]"
}

func newPattern(text string) (pattern, error) {
	var p pattern
	for text != "" {
		part, valid := firstSegment(text)
		if !valid {
			return nil, errBadPattern
		}
		text = strings.TrimPrefix(text[len(part):], "/")
		if part == "" || part == anyDepth && len(p) > 0 && p[len(p)-1].text == anyDepth {
			continue
		}
		s := segment{text: part, prefix: part}
		if i := strings.IndexAny(part, wildcards); i >= 0 {
			s.prefix, s.suffix = part[:i], part[strings.LastIndexAny(part, wildcards+"]")+1:]
		}
		p = append(p, s)
	}
	if len(p) > 0 && p[len(p)-1].text == anyDepth {
		p = append(p, segment{text: "*"}) // "a/**" is what is inside a, without a itself
	}
	if len(p) > maxSegments {
		return nil, errors.New("it has too many parts")
	}
	return p, nil
}

func (p pattern) start() progress { return p.reach(0) }

func (p pattern) reach(i int) progress {
	if i < len(p) && p[i].text == anyDepth {
		return 3 << i // it may stand for no directory at all
	}
	return 1 << i
}

// step takes the next name. It reports whether that completes a match, and the progress for what is inside it.
// "**" takes the name only if it is a directory's, so it never follows a link.
func (p pattern) step(at progress, name string, isDir bool) (matched bool, inside progress) {
	for ; at != 0; at &= at - 1 {
		switch i := bits.TrailingZeros64(uint64(at)); {
		case p[i].text == anyDepth:
			if isDir {
				inside |= p.reach(i)
			}
		case !p[i].matches(name):
		case i == len(p)-1:
			matched = true
		default:
			inside |= p.reach(i + 1)
		}
	}
	return matched, inside
}

func (s *segment) matches(name string) bool {
	if !strings.HasPrefix(name, s.prefix) || !strings.HasSuffix(name, s.suffix) {
		return false
	}
	if s.orLiteral && name == s.text {
		return true
	}
	// Only the last star need ever take more, so the time is at worst the product of the lengths.
	text, starText, starName, starred := s.text, "", "", false
	for name != "" {
		if text != "" && text[0] == '*' {
			text = text[1:]
			starText, starName, starred = text, name, true
			continue
		}
		r, size := utf8.DecodeRuneInString(name)
		if ok, rest, _ := matchOne(text, r); ok {
			text, name = rest, name[size:]
		} else if starred {
			_, size = utf8.DecodeRuneInString(starName)
			starName = starName[size:]
			text, name = starText, starName
		} else {
			return false
		}
	}
	return strings.Trim(text, "*") == ""
}

// firstSegment returns text up to its first slash that is not in a class.
func firstSegment(text string) (part string, valid bool) {
	rest := text
	for valid = true; valid && rest != "" && rest[0] != '/'; {
		_, rest, valid = matchOne(rest, 0)
	}
	return text[:len(text)-len(rest)], valid
}

// matchOne matches r with the character, question mark or class that starts text.
func matchOne(text string, r rune) (ok bool, rest string, valid bool) {
	switch {
	case strings.HasPrefix(text, "?"):
		return true, text[1:], true
	case strings.HasPrefix(text, "["):
		return matchClass(text[1:], r)
	}
	want, rest, valid := nextChar(text)
	return valid && want == r, rest, valid
}

func matchClass(text string, r rune) (ok bool, rest string, valid bool) {
	negated := strings.HasPrefix(text, "!") || strings.HasPrefix(text, "^")
	if negated {
		text = text[1:]
	}
	for first := true; first || !strings.HasPrefix(text, "]"); first = false {
		if name, after, found := strings.Cut(text, ":]"); found && strings.HasPrefix(name, "[:") {
			for ranges := namedClass(name[2:]); ranges != ""; ranges = ranges[2:] {
				ok = ok || rune(ranges[0]) <= r && r <= rune(ranges[1])
			}
			text = after
			continue
		}
		var low, high rune
		low, text, valid = nextChar(text)
		if high = low; len(text) > 1 && text[0] == '-' && text[1] != ']' {
			high, text, valid = nextChar(text[1:])
		}
		if !valid {
			return false, "", false
		}
		ok = ok || r == low || low <= r && r <= high
	}
	return ok != negated, text[1:], true
}

func nextChar(text string) (r rune, rest string, valid bool) {
	text = strings.TrimPrefix(text, `\`)
	r, size := utf8.DecodeRuneInString(text)
	return r, text[size:], size > 0
}

// namedClass gives a POSIX class as pairs of first and last characters.
func namedClass(name string) string {
	return map[string]string{
		"alnum": "09AZaz", "alpha": "AZaz", "blank": "\t\t  ", "cntrl": "\x00\x1f\x7f\x7f", "digit": "09", "graph": "!~",
		"lower": "az", "print": " ~", "punct": "!/:@[`{~", "space": "\t\r  ", "upper": "AZ", "xdigit": "09AFaf",
	}[name]
}
