package printable

import (
	"encoding/json"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	"pgregory.net/rapid"
)

func TestExamples(t *testing.T) {
	const text = "\"é\" 😀\t\x1b]0;x\a\r\u009b\u202e\xff\r\n"
	if got, want := Line(text), `"é" 😀\t\x1b]0;x\a\r\u009b\u202e\xff\r\n`; got != want {
		t.Errorf("Line: got %q, want %q", got, want)
	}
	if got, want := Text(text), "\"é\" 😀\t"+`\x1b]0;x\a\r\u009b\u202e\xff`+"\n"; got != want {
		t.Errorf("Text: got %q, want %q", got, want)
	}
}

func TestNothingInvisibleIsLeft(t *testing.T) {
	unsafe := func(text string) bool {
		return !utf8.ValidString(text) || strings.ContainsFunc(text, func(r rune) bool { return unicode.In(r, unicode.Cc, unicode.Bidi_Control) })
	}
	rapid.Check(t, func(t *rapid.T) {
		text := rapid.StringOf(rapid.RuneFrom([]rune("a\\\"\x7f\U000e0041"), unicode.Cc, unicode.Cf, unicode.So)).Draw(t, "text")
		if line := Line(text + string(rapid.SliceOf(rapid.Byte()).Draw(t, "bytes"))); unsafe(line) || Line(line) != line {
			t.Fatalf("Line gave %q", line)
		}
		encoded, _ := json.Marshal(text)
		var decoded string
		if safe := JSON(encoded); unsafe(string(safe)) || json.Unmarshal(safe, &decoded) != nil || decoded != text {
			t.Fatalf("JSON gave %q", safe)
		}
	})
}
