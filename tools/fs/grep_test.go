package fs

import (
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func (t Tools) matches(f failer, pattern, path string) string {
	f.Helper()
	if text := t.ok(f, "grep", input{"pattern": pattern, "path": path}); !strings.HasPrefix(text, noMatches) {
		return text
	}
	return ""
}

// patterns makes regular expressions from atoms.
func patterns(atoms ...string) *rapid.Generator[string] {
	piece := rapid.Custom(func(t *rapid.T) string {
		return "(" + rapid.SampledFrom(atoms).Draw(t, "atom") + ")" + rapid.SampledFrom([]string{"", "", "", "*", "+", "?", "{2,3}"}).Draw(t, "repeat")
	})
	branch := rapid.Custom(func(t *rapid.T) string {
		return rapid.SampledFrom([]string{"", "", "^", `\b`}).Draw(t, "start") + strings.Join(rapid.SliceOfN(piece, 1, 3).Draw(t, "pieces"), "") +
			rapid.SampledFrom([]string{"", "", "$", `\b`}).Draw(t, "end")
	})
	return rapid.Custom(func(t *rapid.T) string {
		return rapid.SampledFrom([]string{"", "(?i)"}).Draw(t, "flags") + strings.Join(rapid.SliceOfN(branch, 1, 3).Draw(t, "branches"), "|")
	})
}

func texts(least, most int, words ...string) *rapid.Generator[string] {
	return rapid.Map(rapid.SliceOfN(rapid.SampledFrom(words), least, most), func(s []string) string { return strings.Join(s, "") })
}

func TestGrepAgreesWithRipgrep(t *testing.T) {
	t.Parallel()
	ts := newTools(t)
	pattern := patterns("a", "Qz", "jazz", "kZ", "é", "Жук", "世", ".", `\w`, `\W`, `\d`, `\s`, `\S`, `[^a\d]`, `[\w-]`, `[^\S]`, `\p{Han}`, "a|Qz")
	text := texts(10, 120, "\n", "a", "A", "Qz", "qZ", "jazz", "\u212az", "é", "É", "жук", "Жук", "世", "7", "٣", "_", "-", " ", "\u00a0", "\n")
	rapid.Check(t, func(t *rapid.T) {
		for _, name := range []string{".dot", "a/b", "a/c/d", "a.txt"} {
			ts.put(t, name, text.Draw(t, name))
		}
		ts.put(t, "binary", "\x00"+text.Draw(t, "binary"))
		p := pattern.Draw(t, "pattern")
		want := ts.sh(t, `rg --no-config --hidden --sort path -n -e "$1" . || test $? = 1`, p)
		equal(t, ts.matches(t, p, ""), strings.ReplaceAll(want, "./", ""))
	})
}

func agreeWithRegexp(f failer, pattern, text string) {
	e, err := compile(pattern)
	must(f, err)
	var got, want []int
	a := newAutomaton(e)
	defer a.close()
	for _, hit := range a.find([]byte(text), nil) {
		got = append(got, strings.Count(text[:hit], "\n"))
	}
	re := regexp.MustCompile(pattern)
	for i, line := range strings.Split(strings.TrimSuffix(text, "\n"), "\n") {
		if re.MatchString(line) {
			want = append(want, i)
		}
	}
	equal(f, fmt.Sprint(got), fmt.Sprint(want))
}

func TestAutomatonAgreesWithRegexpOnInvalidText(t *testing.T) {
	t.Parallel()
	pattern := patterns("a", "Qz", "Q\ufffdz", "€", ".", "[^a]", `\B`, `\A`, `\z`, `(?s:.)`, `\Q.\E`, `[]a]`, `[[:upper:]]`, "")
	text := texts(10, 120, "\n", "a", "Q", "z", "Qz", ".", "]", "€", "\xe2\x82", "\xf0", "\xff", " ")
	rapid.Check(t, func(t *rapid.T) { agreeWithRegexp(t, pattern.Draw(t, "pattern"), text.Draw(t, "text")+"\n") })
}

func TestAutomatonWithMoreStatesThanItKeeps(t *testing.T) {
	t.Parallel()
	random, letters := rand.New(rand.NewPCG(1, 2)), strings.Repeat("QZ", 20)+"\n"
	var text strings.Builder
	for range 60_000 {
		text.WriteByte(letters[random.IntN(len(letters))])
	}
	agreeWithRegexp(t, "Q[QZ]{15}$", text.String()+"\n")
	agreeWithRegexp(t, "[Q-R][QZ]{15}$", text.String()+"\n")
}

// Some characters have three cases, or one in ASCII.
func TestNeedlesFindEveryCase(t *testing.T) {
	for _, pattern := range []string{"(?i)σ", "(?i)ǆ", "(?i)\u212a", "(?i)привет", "(?i)é\ufffd"} {
		agreeWithRegexp(t, pattern, "Σ\nς\nσ\nǄ\nǅ\nk\nK\n\u212a\nПрИвЕт\nпривед\nÉ\xff\n")
	}
}

func TestGrepOnFilesAsPeopleSaveThem(t *testing.T) {
	ts := newTools(t)
	ts.put(t, "crlf", "x\r\nword\r\n")
	ts.put(t, "mark", utf8Mark+"word")
	ts.put(t, "utf16", "\xfe\xff\x00\n\x00w\x00o\x00r\x00d")
	ts.put(t, "zip", "\x00\nword\n")
	ts.sh(t, "mkfifo pipe; ln -s . loop; ln -s crlf link")
	equal(t, ts.matches(t, "^word$", ""), "crlf:2:word\nmark:1:word\nutf16:2:word")
	equal(t, ts.matches(t, "^word$", "zip"), "zip:2:word")
	equal(t, ts.matches(t, "word", "link"), "link:2:word")
}

func TestGrepLongLines(t *testing.T) {
	t.Parallel()
	ts := newTools(t)
	for _, size := range []int{2000, sniffBytes, chunkBytes, maxLineBytes - 6, maxLineBytes + 2000} {
		long := strings.Repeat("é", size/2) + "<word>"
		ts.put(t, "f", long+"\nword\n"+long[:size]+"\n"+long)
		clipped := fmt.Sprintf("%s [clipped: the line has %d bytes]", long[len(long)-maxShownBytes:], len(long))
		equal(t, ts.matches(t, `^é*<?word`, ""), "f:1:"+clipped+"\nf:2:word\nf:4:"+clipped)
	}
}

func TestLongGrepSpillsInOrder(t *testing.T) {
	t.Parallel()
	ts := newTools(t)
	ts.sh(t, "mkdir {100..199}; seq 50 | tee $(echo {100..199}/f); seq 90000 > 100/f; cp 100/f 101/f")
	want := ts.sh(t, `grep -n . "$PWD"/*/f`) + "\n"
	ts.SpillDir = ts.Dir + "/spill" // the search must not come upon its own output
	must(t, os.Mkdir(ts.SpillDir, 0o777))
	contains(t, ts.ok(t, "grep", input{"pattern": "."}), "saved to: spill/call.txt ")
	equal(t, ts.get(t, "spill/call.txt"), want)
}

func TestAMissNamesGNUSyntax(t *testing.T) {
	ts := newTools(t)
	ts.put(t, "f", "foo\n")
	contains(t, ts.ok(t, "grep", input{"pattern": `foo\|bar`}), noMatches, `\| is a plain |`)
	contains(t, ts.ok(t, "grep", input{"pattern": `\<foo\>`}), noMatches, `\< is a plain <`)
	equal(t, ts.ok(t, "grep", input{"pattern": `x\\|y`}), noMatches)
}
