// Package printable makes text from an agent or a sandbox safe to show. A terminal obeys control characters, and
// invisible ones can hide or reorder what a reader sees.
package printable

import (
	"bytes"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// Line writes what is not visible as in a Go string, such as \n or \x1b. It leaves its own result unchanged.
func Line(text string) string { return escape(text, "") }

// Text is like Line, but keeps newlines and tabs, and takes CRLF for a newline.
func Text(text string) string { return escape(strings.ReplaceAll(text, "\r\n", "\n"), "\n\t") }

func escape(text, keep string) string {
	var out strings.Builder
	for text != "" {
		r, size := utf8.DecodeRuneInString(text)
		part := text[:size]
		if invalid := r == utf8.RuneError && size == 1; invalid || hidden(r) && !strings.ContainsRune(keep, r) {
			part = strings.Trim(strconv.QuoteToASCII(part), `"`)
		}
		out.WriteString(part)
		text = text[size:]
	}
	return out.String()
}

// JSON returns the same JSON value, with escapes for the invisible characters that a string may hold as they are.
func JSON(encoded []byte) []byte {
	if !slices.ContainsFunc(encoded, func(b byte) bool { return b >= unicode.MaxASCII }) {
		return encoded
	}
	out := make([]byte, 0, len(encoded))
	for _, r := range bytes.Runes(encoded) {
		if r < unicode.MaxASCII || !hidden(r) {
			out = utf8.AppendRune(out, r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			out = fmt.Appendf(out, `\u%04x`, unit)
		}
	}
	return out
}

// hidden spares the two joiners, which emoji and some scripts need.
func hidden(r rune) bool { return !unicode.IsGraphic(r) && !unicode.Is(unicode.Join_Control, r) }
