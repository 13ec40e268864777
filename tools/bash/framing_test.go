//go:build linux

package bash

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/envworker/envworker/tools"
)

// FuzzFraming gives a real shell any text, as data within a command and as noise on the report pipe. The text must
// arrive unchanged, survive as an export in the next shell, and leave the status right.
func FuzzFraming(f *testing.F) {
	for i, seed := range []string{"", "'", `\`, "\n\n", "$(", "\x01\x7f", "\xe2\x82'", "\ndeclare -x A=1\n", "k,0,,", "é!!"} {
		f.Add(seed, uint8(i), i%2 == 0)
	}
	s := newSession(f)
	f.Fuzz(func(t *testing.T, text string, status uint8, replace bool) {
		text = strings.ReplaceAll(text, "\x00", "")
		s.bulkBytes = bulkBytes * int(status/2%2)
		run := func(command string) (result tools.Result) { // not through JSON, which would mend bad UTF-8
			if err := s.use(t.Context(), "", func(ctx context.Context, thread *thread) (err error) {
				result, err = thread.run(ctx, "fuzz", command, patience)
				return err
			}); err != nil {
				t.Fatal(err)
			}
			return result
		}
		run("export T=" + quote(text) + `; printf '%s\0' "$T" >&242`)
		if replace {
			run("exit")
		}
		got := run(fmt.Sprintf(`printf %%s "$T" >got; (exit %d)`, status)).Text()
		if saved, _ := os.ReadFile(s.path("got")); string(saved) != text {
			t.Errorf("the shell has %q, not %q", saved, text)
		}
		if want := cmp.Or(exitLine(int(status)), tools.NoOutput); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	})
}

// FuzzReportParser checks that a report is found after any noise, however the bytes are split.
func FuzzReportParser(f *testing.F) {
	f.Add([]byte("noise\x00\x00key,1"), "/a\nb", uint8(3), uint8(1))
	f.Fuzz(func(t *testing.T, noise []byte, dir string, status, chunk uint8) {
		if bytes.Contains(noise, []byte("key,")) {
			noise = bytes.ReplaceAll(noise, []byte("y"), []byte("Y"))
		}
		dir = strings.NewReplacer("\x00", "/", "declare", "/").Replace(dir)
		want := report{status: int(status), tracing: true, dir: dir, exports: "declare -x A\n"}
		stream := fmt.Appendf(noise, "\x00key,%d,x,\x00%s\n%s\x00", status, dir, want.exports)
		parser := reportParser{key: "key"}
		var got report
		var whole bool
		for part := range slices.Chunk(stream, int(chunk)+1) {
			if whole {
				t.Fatal("the report ended early")
			}
			got, whole = parser.feed(part)
		}
		if got != want {
			t.Errorf("got %+v, want %+v", got, want)
		}
	})
}

func TestUncolourerAgreesWithAPatternUnderAnyChunking(t *testing.T) {
	t.Parallel()
	sequence := regexp.MustCompile(`\x1b(\[[ -?]*[@-~]|\(B|\][^\x00-\x1f]*(\x07|\x1b\\))`)
	pieces := []string{"\x1b", "\x1b[", "\x1b]", "\x1b[0m", "[", "(", "B", "31;1", "m", "\a", `\`, "\n", "é", "text"}
	rapid.Check(t, func(t *rapid.T) {
		text := strings.Join(rapid.SliceOfN(rapid.SampledFrom(pieces), 0, 60).Draw(t, "pieces"), "")
		var got bytes.Buffer
		u := uncolourer{to: &got}
		for part := range slices.Chunk([]byte(text), rapid.IntRange(1, 40).Draw(t, "chunk")) {
			u.write(part)
		}
		u.flush()
		if want := sequence.ReplaceAllString(text, ""); got.String() != want {
			t.Fatalf("%q became %q, want %q", text, &got, want)
		}
	})
}

func TestUnclosedSequenceSwallowsNothing(t *testing.T) {
	t.Parallel()
	text := "\x1b]" + strings.Repeat("x", 3*maxSequenceBytes) + "\a"
	var got bytes.Buffer
	u := uncolourer{to: &got}
	for part := range slices.Chunk([]byte(text), 100) {
		u.write(part)
	}
	if got.String() != text {
		t.Errorf("got %d bytes of %d", got.Len(), len(text))
	}
}

func BenchmarkUncolour(b *testing.B) {
	for name, line := range map[string]string{
		"dense":  strings.Repeat("\x1b[01;31m\x1b[K7\x1b[m\x1b[K", 6) + "\n",
		"sparse": "\x1b[32mPASS\x1b[0m " + strings.Repeat("some words ", 8) + "\n",
	} {
		b.Run(name, func(b *testing.B) {
			text := strings.Repeat(line, len(floodBuffer{})/len(line))
			buffer, u := make([]byte, len(text)), uncolourer{to: io.Discard}
			b.SetBytes(int64(len(text)))
			for b.Loop() {
				u.write(buffer[:copy(buffer, text)])
			}
		})
	}
}
