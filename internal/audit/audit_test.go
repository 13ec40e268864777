package audit

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
	"unicode/utf8"

	"go.uber.org/goleak"
	"pgregory.net/rapid"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func open(t testing.TB, config Config) *Log {
	t.Helper()
	if config.File == "" {
		config.File = filepath.Join(t.TempDir(), "new", "audit.jsonl")
	}
	l, err := Open(config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { l.Close() })
	return l
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Error(err)
	}
}

func record(t testing.TB, l *Log, session string, call any) {
	t.Helper()
	check(t, l.Record(Event{Type: Call, Session: session, Call: fmt.Sprint(call)}))
}

func calls(t *testing.T, l *Log, session string) (ids []string) {
	t.Helper()
	err := l.Read(t.Context(), session, func(line []byte) error {
		var entry Entry
		err := json.Unmarshal(line, &entry)
		ids = append(ids, entry.Call)
		return err
	}, nil)
	if err != nil {
		t.Fatal(err)
	}
	return ids
}

func TestLineFormat(t *testing.T) {
	line, _ := encode(Event{
		Type: Result, Session: "s", Call: "c", Profile: "p", Image: "host", Tool: "bash",
		Input: json.RawMessage("{\n \"command\": \"a && b > c\"}"), IsError: true, Duration: 1500 * time.Microsecond, Output: "\x1b\n",
	}, time.Date(2026, 1, 2, 4, 4, 5, 0, time.FixedZone("", 3600)))
	want := `{"v":1,"time":"2026-01-02T03:04:05Z","type":"result","session":"s","call":"c","profile":"p","image":"host","tool":"bash",` +
		`"input":{"command":"a && b > c"},"is_error":true,"output":"\u001b\n","duration_ms":1.5,"output_bytes":2}` + "\n"
	if string(line) != want {
		t.Errorf("got  %swant %s", line, want)
	}
}

func TestAnyEventIsOneBoundedLineThatSaysWhatWasCut(t *testing.T) {
	pieces := rapid.SampledFrom([]string{"a", `"`, "\n", "\x00", "\xff", "😀", "1", "{}"})
	rapid.Check(t, func(t *rapid.T) {
		text := strings.Join(rapid.SliceOfN(pieces, 1, 3).Draw(t, "unit"), "")
		text = strings.Repeat(text, rapid.SampledFrom([]int{1, 1, 1, 2, 700, 3000}).Draw(t, "times"))
		checkLine(t, text)
	})
	checkLine(t, strings.Repeat("1", maxInputBytes))
	checkLine(t, strings.Repeat("\x00", maxInputBytes+1))
}

func checkLine(t rapid.TB, text string) {
	line, err := encode(Event{Input: []byte(text), Output: text, Detail: text, Tool: text, Target: text}, time.Now())
	var entry Entry
	switch {
	case err != nil || json.Unmarshal(line, &entry) != nil || !utf8.Valid(line):
		t.Fatalf("not JSON: %v", err)
	case bytes.IndexByte(line, '\n') != len(line)-1 || len(line) > MaxLineBytes:
		t.Fatalf("not one line within the limit")
	case string(entry.Input) != strings.TrimSpace(text) && (entry.InputBytes != len(text) || entry.InputStart == "" || len(entry.InputSHA256) != 64):
		t.Fatalf("the input is neither kept nor described")
	case entry.OutputBytes != len(text) || utf8.ValidString(text) && !strings.HasPrefix(text, entry.Output):
		t.Fatalf("the output's size or start is wrong")
	}
}

func TestReadable(t *testing.T) {
	entry := Entry{Time: time.Date(2026, 1, 2, 3, 4, 5, 0, time.Local), DurationMS: 1234.567, OutputBytes: 9000, Event: Event{
		Type: Result, Session: "s", Call: "c", Tool: "bash", Target: "a\nb", IsError: true,
		Input: json.RawMessage(`{"command":"ls\rrm\npwd","timeout_ms":5}`), Output: "\x1b[2J\n2026-01-02 03:04:05 forged\n",
	}}
	const want = `2026-01-02 03:04:05 s result bash a\nb call=c FAILED took=1.2346s
  > ls\rrm
  > pwd
  < \x1b[2J
  < 2026-01-02 03:04:05 forged
  … 9000 bytes in all
`
	if got := entry.Readable(true); got != want {
		t.Errorf("got\n%s", got)
	}
}

func TestRotationKeepsTheNewestInOrder(t *testing.T) {
	l := open(t, Config{MaxSize: 400, MaxFiles: 3})
	for i := range 100 {
		record(t, l, "s", i)
	}
	files, _ := filepath.Glob(l.config.File + "*")
	for _, file := range files {
		if info, _ := os.Stat(file); info.Size() > 400 || info.Mode() != 0o600 {
			t.Errorf("%s: %d bytes, mode %v", file, info.Size(), info.Mode())
		}
	}
	ids := calls(t, l, "s")
	if len(files) != 4 || len(ids) < 12 {
		t.Fatalf("%d lines in %v", len(ids), files)
	}
	for i, id := range ids {
		if id != strconv.Itoa(100-len(ids)+i) {
			t.Fatalf("got %v", ids)
		}
	}
}

func TestFollowingHasNoGapAndNoRepeat(t *testing.T) {
	const total = 1000
	l := open(t, Config{MaxSize: 20_000, MaxFiles: 100})
	var writer sync.WaitGroup
	defer writer.Wait()
	begun := make(chan struct{})
	writer.Go(func() {
		for i := range total {
			if i == total/4 {
				close(begun)
			}
			record(t, l, "s", i)
			check(t, l.Record(Event{Session: "s2", Input: json.RawMessage(`{"session":"s"}`)}))
		}
	})
	<-begun
	next := 0
	err := l.Read(t.Context(), "s", func(line []byte) error {
		if !bytes.Contains(line, fmt.Appendf(nil, `"call":"%d"`, next)) {
			return fmt.Errorf("want %d, got %s", next, line)
		}
		if next++; next == total {
			return io.EOF
		}
		return nil
	}, func() error { return nil })
	if !errors.Is(err, io.EOF) {
		t.Error(err)
	}
}

func TestFollowingEnds(t *testing.T) {
	for want, end := range map[error]func(*Log, func()){
		context.Canceled: func(_ *Log, cancel func()) { cancel() },
		errClosed:        func(l *Log, _ func()) { l.Close() },
		errBehind: func(l *Log, _ func()) {
			for i := range maxBehind + 1 {
				record(t, l, "s", i)
			}
		},
	} {
		l := open(t, Config{})
		ctx, cancel := context.WithCancel(t.Context())
		err := l.Read(ctx, "", func([]byte) error { return nil }, func() error { end(l, cancel); return nil })
		if cancel(); !errors.Is(err, want) {
			t.Errorf("got %v, want %v", err, want)
		}
	}
}

func TestFollowerGetsWhatWasRecordedBeforeItsEnd(t *testing.T) {
	const total = 100
	l, got := open(t, Config{}), 0
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	err := l.Read(ctx, "", func([]byte) error { got++; return nil }, func() error {
		for i := range total {
			record(t, l, "s", i)
		}
		cancel()
		return nil
	})
	if got != total || !errors.Is(err, context.Canceled) {
		t.Errorf("got %d lines, and %v", got, err)
	}
}

func TestFileThatIsTornMovedOrBlocked(t *testing.T) {
	file := filepath.Join(t.TempDir(), "audit.jsonl")
	check(t, os.WriteFile(file, []byte(`{"v":1,"session":"s","ca`), 0o600))
	l := open(t, Config{File: file})
	record(t, l, "s", "after a crash")
	if got := calls(t, l, "s"); !slices.Equal(got, []string{"after a crash"}) {
		t.Errorf("got %q", got)
	}

	os.Remove(file)
	check(t, os.Mkdir(file, 0o700))
	if err := l.Record(Event{}); err == nil || !strings.Contains(err.Error(), "not a regular file") {
		t.Errorf("with nowhere to write: %v", err)
	}
	os.Remove(file)
	record(t, l, "s", "again")
	if got := calls(t, l, ""); !slices.Equal(got, []string{"again"}) {
		t.Errorf("got %q", got)
	}
	if l.Close(); l.Record(Event{}) == nil {
		t.Error("a closed log took an event")
	}
}

func TestWriteThatStopsHalfwayLeavesNoTrace(t *testing.T) {
	l := open(t, Config{})
	var limit syscall.Rlimit
	check(t, syscall.Getrlimit(syscall.RLIMIT_FSIZE, &limit))
	check(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: 20, Max: limit.Max}))
	err := l.Record(Event{Session: "s", Call: "refused"})
	check(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &limit))
	record(t, l, "s", "next")
	if got := calls(t, l, "s"); err == nil || !slices.Equal(got, []string{"next"}) {
		t.Errorf("got %v, and then %q", err, got)
	}
}

func TestStandardOutputThatStallsOrCloses(t *testing.T) {
	reader, writer, _ := os.Pipe()
	defer writer.Close()
	l := open(t, Config{})
	l.stdout, _ = newStream(writer)
	l.stdout.timeout = 10 * time.Millisecond
	big := Event{Input: json.RawMessage(strings.Repeat("1", maxInputBytes))}
	for range 2 {
		if err := l.Record(big); !errors.Is(err, errStalled) {
			t.Fatalf("with no reader: %v", err)
		}
	}

	l.stdout.timeout = time.Minute
	lines := bufio.NewReader(reader)
	_, _ = lines.ReadString('\n')
	for deadline := time.Now().Add(time.Minute); l.Record(Event{Call: "seen"}) != nil; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("the log did not recover")
		}
	}
	if line, _ := lines.ReadString('\n'); !strings.Contains(line, "seen") || !slices.Equal(calls(t, l, ""), []string{"seen"}) {
		t.Errorf("the pipe has %.80q, and the file %q", line, calls(t, l, ""))
	}
	if reader.Close(); l.Record(Event{}) == nil {
		t.Error("a closed pipe took an event")
	}
}

func BenchmarkRecord(b *testing.B) {
	l := open(b, Config{MaxSize: 1 << 20, MaxFiles: 1})
	for b.Loop() {
		check(b, l.Record(Event{Type: Call, Session: "session", Call: "call", Tool: "bash", Input: json.RawMessage(`{"command":"true"}`)}))
	}
}
