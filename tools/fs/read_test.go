package fs

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"image"
	"image/png"
	"os"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"pgregory.net/rapid"

	"github.com/envworker/envworker/tools"
)

func TestBadInput(t *testing.T) {
	ts := newTools(t)
	ts.put(t, "f", "a\nb\n")
	ts.sh(t, "mkdir d; mkfifo pipe; ln -s loop loop; ln -s nowhere/x dangling")
	for _, c := range []struct {
		tool string
		in   input
		want string
	}{
		{"read", input{}, "file_path is required"},
		{"read", input{"file_path": 1}, "file_path needs a string"},
		{"read", input{"file_path": ""}, "file_path is empty"},
		{"read", input{"file_path": "a\x00b"}, "NUL"},
		{"read", input{"file_path": strings.Repeat("a/", 3000)}, "too long"},
		{"read", input{"file_path": "missing"}, "missing: no such file"},
		{"read", input{"file_path": "d"}, "is a directory"},
		{"read", input{"file_path": "f/x"}, "a part of the path is a file"},
		{"read", input{"file_path": "pipe"}, "named pipe"},
		{"read", input{"file_path": "/dev/zero"}, "device"},
		{"read", input{"file_path": "loop"}, "loop;"},
		{"read", input{"file_path": "dangling"}, "link to nowhere/x"},
		{"read", input{"file_path": "f", "view_range": []int{1}}, "two numbers"},
		{"read", input{"file_path": "f", "view_range": "1-2"}, "view_range needs an array"},
		{"read", input{"file_path": "f", "view_range": []int{2, 1}}, "ends before it starts"},
		{"read", input{"file_path": "f", "view_range": []int{3, 4}}, "has 2 lines"},
		{"write", input{"file_path": "f"}, "content is required"},
		{"write", input{"file_path": "new/", "content": ""}, "names a directory"},
		{"write", input{"file_path": "d", "content": ""}, "is a directory"},
		{"write", input{"file_path": "pipe", "content": "x"}, "named pipe"},
		{"write", input{"file_path": "f/x/y", "content": "x"}, "not a directory"},
		{"write", input{"file_path": "dangling", "content": "x"}, "link to nowhere/x"},
		{"edit", input{"file_path": "f", "old_string": "a"}, "new_string is required"},
		{"edit", input{"file_path": "f", "old_string": "", "new_string": "x"}, "old_string is empty"},
		{"edit", input{"file_path": "f", "old_string": "b\n  c", "new_string": "x"}, "at line 2"},
		{"edit", input{"file_path": "f", "old_string": "\n", "new_string": "x"}, "2 times"},
		{"edit", input{"file_path": "pipe", "old_string": "a", "new_string": "x"}, "named pipe"},
		{"glob", input{"pattern": ""}, "pattern is empty"},
		{"glob", input{"pattern": "[a"}, "unclosed ["},
		{"glob", input{"pattern": "*/../f"}, "use path"},
		{"glob", input{"pattern": strings.Repeat("{a,b}", 40)}, "alternatives"},
		{"glob", input{"pattern": "*", "path": "f"}, "not a directory"},
		{"glob", input{"pattern": "*", "path": "missing"}, "no such file"},
		{"grep", input{"pattern": `\w(`}, "missing closing ): `\\w(`"},
		{"grep", input{"pattern": "a(?=b)"}, "look-around"},
		{"grep", input{"pattern": `a\nb`}, "one at a time"},
		{"grep", input{"pattern": "a", "path": "pipe"}, "named pipe"},
		{"grep", input{"pattern": "a", "path": "missing"}, "no such file"},
		{"cat", input{}, "no such file tool"},
	} {
		ts.fails(t, c.tool, c.in, c.want)
	}
	equal(t, ts.get(t, "f"), "a\nb\n")
}

func TestPaths(t *testing.T) {
	ts := newTools(t)
	t.Setenv("HOME", ts.Dir+"/deep")
	ts.put(t, "deep/er/f", "inner")
	ts.put(t, "deep/f", "outer")
	ts.sh(t, "ln -s deep/er link")
	equal(t, ts.ok(t, "read", input{"file_path": "link/../f"}), "outer")
	equal(t, ts.ok(t, "read", input{"file_path": "~/er/f"}), "inner")
	contains(t, ts.ok(t, "read", input{"file_path": "/proc/self/status"}), "VmRSS")

	must(t, os.RemoveAll(ts.Dir))
	ts.fails(t, "grep", input{"pattern": "x"}, ts.Dir)
	ts.ok(t, "write", input{"file_path": "again", "content": "x"})
	equal(t, ts.ok(t, "glob", input{"pattern": "*"}), "again")
}

func TestReadKinds(t *testing.T) {
	ts := newTools(t)
	var picture bytes.Buffer
	must(t, png.Encode(&picture, image.NewGray(image.Rect(0, 0, 3000, 30))))
	for content, want := range map[string]string{
		"":                             tools.NoOutput,
		"a\r\n\tb":                     "a\r\n\tb",
		"na\xefve":                     "would not.]\nna\ufffdve",
		"\xff\xfeh\x00\xe9\x00\n\x00":  "hé\n",
		"\x7fELF\x02\x00\x00":          `binary file of 7 bytes, starting with "\x7fELF`,
		"GIF89a is a format from 1989": "GIF89a is a format from 1989",
		picture.String():               "shown at 2000x20",
	} {
		ts.put(t, "f.png", content)
		contains(t, ts.ok(t, "read", input{"file_path": "f.png"}), want)
	}
	for content, want := range map[string]string{picture.String(): "image", "%PDF-1.4\n%%EOF\n": "document"} {
		ts.put(t, "f.txt", content)
		blocks := ts.do("read", input{"file_path": "f.txt"}).Content
		equal(t, blocks[len(blocks)-1].Type, want)
	}
	ts.put(t, "cut", picture.String()[:60])
	ts.fails(t, "read", input{"file_path": "cut"}, "cannot be decoded")

	must(t, os.WriteFile(ts.SpillDir+"/out.txt", []byte("a\x00b\nc\n"), 0o666))
	equal(t, ts.ok(t, "read", input{"file_path": ts.SpillDir + "/out.txt", "view_range": []int{2, 2}}), "c\n")
}

func TestReadLimitCountsCharacters(t *testing.T) {
	ts := newTools(t)
	for _, char := range []string{"x", "𝄞"} {
		most := strings.Repeat(char, tools.MaxChars)
		ts.put(t, "f", most)
		equal(t, ts.ok(t, "read", input{"file_path": "f"}), most)
		ts.put(t, "f", most+"!")
		preview := ts.ok(t, "read", input{"file_path": "f"})
		contains(t, preview, "one line", char+"!")
		if utf8.RuneCountInString(preview) > 12_000 || strings.ContainsRune(preview, utf8.RuneError) {
			t.Errorf("the preview is too long, or cuts a character: %d bytes", len(preview))
		}
	}
	ts.sh(t, "seq 300000 > f")
	contains(t, ts.ok(t, "read", input{"file_path": "f", "view_range": []int{11, 200000}}),
		"11\n12\n", "lines 11 to 200000 of f", "view_range", "199999\n200000\n")
	equal(t, ts.sh(t, `ls "$1"`, ts.SpillDir), "")
}

func TestExcerptUnderAnyChunking(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		text := rapid.StringOf(rapid.RuneFrom([]rune("ab\n\n\r"))).Draw(t, "text")
		first := rapid.IntRange(1, 12).Draw(t, "first")
		last := rapid.IntRange(first, 14).Draw(t, "last")
		e, err := newExcerpt([]int64{int64(first), int64(last)})
		must(t, err)
		for rest, more := []byte(text), true; more && len(rest) > 0; {
			n := rapid.IntRange(1, len(rest)).Draw(t, "chunk")
			more, rest = e.take(rest[:n]), rest[n:]
		}
		want, lines := "", 0
		for line := range strings.Lines(text) {
			if lines++; first <= lines && lines <= last {
				want += line
			}
		}
		equal(t, string(e.head), want)
		if _, err := e.result("f"); first > max(lines, 1) {
			contains(t, fmt.Sprint(err), fmt.Sprintf("has %d line", lines))
		}
	})
}

func TestCancelStopsLongWork(t *testing.T) {
	ts := newTools(t)
	ts.sh(t, "seq 20000 > endless; truncate -s 1T endless")
	for name, in := range map[string]string{"read": `{"file_path":"endless"}`, "grep": `{"pattern":"^7$"}`} {
		ctx, cancel := context.WithTimeoutCause(t.Context(), 50*time.Millisecond, errTimeLimit)
		result := ts.Call(ctx, tools.Call{ID: "call", Name: name, Input: json.RawMessage(in)})
		cancel()
		if !result.IsError || !strings.Contains(result.Text(), "timed out") {
			t.Errorf("%s: %.200q", name, result.Text())
		}
	}
}
