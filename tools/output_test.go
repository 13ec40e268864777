package tools

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"unicode/utf8"

	"pgregory.net/rapid"
)

func TestOutputKeepsEveryByteUnderAnyChunking(t *testing.T) {
	dir := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		unit := strings.Join(rapid.SliceOfN(rapid.SampledFrom([]string{"a", "\n", "é", "€", "😀", "\xff", "\x00"}), 1, 9).Draw(t, "unit"), "")
		chars := rapid.SampledFrom([]int{0, 7, MaxChars - 9, MaxChars, MaxChars + 9, 5 * MaxChars}).Draw(t, "chars")
		data := []byte(strings.Repeat(unit, chars/utf8.RuneCountInString(unit)))
		sizes := rapid.SliceOfN(rapid.IntRange(1, 90_000), 1, 9).Draw(t, "sizes")

		path := filepath.Join(dir, "out.txt")
		out := NewOutput(path)
		for i, rest := 0, data; len(rest) > 0; i++ {
			n, _ := out.Write(rest[:min(len(rest), sizes[i%len(sizes)])])
			rest = rest[n:]
		}
		text := out.Text()
		if utf8.RuneCount(data) <= MaxChars {
			if text != string(data) {
				t.Fatal("short output was changed")
			}
			return
		}
		if saved, _ := os.ReadFile(path); !bytes.Equal(saved, data) {
			t.Fatal("the file differs from the output")
		}
		switch {
		case utf8.RuneCountInString(text) > 12_000:
			t.Fatal("the preview is too long")
		case utf8.Valid(data) && !utf8.ValidString(text):
			t.Fatal("the preview cuts a character")
		case !strings.HasPrefix(text, string(data[:4000])) || !strings.HasSuffix(text, string(data[len(data)-4000:])):
			t.Fatal("the preview lacks an end")
		case !strings.Contains(text, "saved to: "+path+" ") || !strings.Contains(text, fmt.Sprint(len(data), " bytes")):
			t.Fatal("the preview lacks the path or the size")
		}
	})
}

func TestOutputSaysWhatItCouldNotSave(t *testing.T) {
	long := strings.Repeat("line\n", 200_000) + "LAST"
	capped := NewOutput(filepath.Join(t.TempDir(), "out.txt"))
	capped.limit = 500_000
	for want, out := range map[string]*Output{
		"Only the first 500000 bytes are saved to: ": capped,
		"could not be saved":                         NewOutput("/dev/null/out.txt"),
	} {
		_, _ = out.Write([]byte(long))
		if text := out.Text(); !strings.Contains(text, want) || !strings.Contains(text, "200001 lines") || !strings.HasSuffix(text, "LAST") {
			t.Errorf("want %q, the line count and the end, got %q", want, text[EndBytes:len(text)-EndBytes+4])
		}
	}
}

func TestOutputReplacesAPipeAndCanMove(t *testing.T) {
	first, second := SpillPath(t.TempDir(), "a"), SpillPath(t.TempDir(), "b")
	if err := syscall.Mkfifo(first, 0o600); err != nil {
		t.Fatal(err)
	}
	out := NewOutput(first)
	_, _ = out.Write(make([]byte, 500_000))
	out.MoveTo(second)
	_, _ = out.Write([]byte("end"))
	text := out.Text()
	if saved, _ := os.ReadFile(second); len(saved) != 500_003 || !strings.Contains(text, second) {
		t.Errorf("saved %d bytes to the new path", len(saved))
	}
}
