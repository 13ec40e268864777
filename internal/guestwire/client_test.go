package guestwire

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"

	"github.com/envworker/envworker/tools"
)

func frame[Header any](header Header, body string) string {
	var buffer bytes.Buffer
	if err := WriteFrame(&buffer, header, []byte(body)); err != nil {
		panic(err)
	}
	return buffer.String()
}

// listenForSelf returns a Client whose guest is this process, and a way to dial it.
func listenForSelf(t *testing.T, pid int) (*Client, func(Hello) net.Conn) {
	t.Helper()
	dir, err := os.MkdirTemp("", "wire") // a socket's path must be short
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	c, err := Listen(filepath.Join(dir, SocketName), pid, func(conn *net.UnixConn) { conn.Close() })
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.Close)
	return c, func(hello Hello) net.Conn {
		conn, err := net.Dial("unix", filepath.Join(dir, SocketName))
		if err != nil {
			t.Error(err)
			runtime.Goexit()
		}
		t.Cleanup(func() { conn.Close() })
		_ = WriteFrame(conn, hello, nil) // a stranger is cut off at once
		return conn
	}
}

func TestWhatAGuestSendsIsChecked(t *testing.T) {
	reply := func(body string, blocks ...Block) string { return frame(Reply{Seq: 1, Blocks: blocks}, body) }
	long := strings.Repeat("x", maxTextChars+1)
	for why, sent := range map[string]string{
		"too large":               "\x00\x00\x00\x02\xff\xff\xff\xff{}",
		"a frame of 1734439522":   "garb\x00\x00\x00\x00",
		"invalid character":       "\x00\x00\x00\x02\x00\x00\x00\x00<>",
		"unexpected EOF":          reply("cut short", Block{Size: 9})[:20],
		"what was not asked":      frame(Reply{Seq: 7}, ""),
		"with 0 blocks":           reply(""),
		"with 65 blocks":          reply("", make([]Block, maxBlocks+1)...),
		"its frame does not hold": reply("ab", Block{Size: 3}),
		"does not hold":           reply("ab", Block{Size: -1}),
		"should have spilled":     reply(long, Block{Size: 10}, Block{Size: len(long) - 10}),
		`of type "text/html"`:     reply("ab", Block{MediaType: "text/html", Size: 2}),
	} {
		t.Run(why, func(t *testing.T) {
			c, dial := listenForSelf(t, os.Getpid())
			guest := dial(Hello{Version: Version, Kind: Control})
			go func() {
				_, _, _ = ReadFrame[Request](guest)
				_, _ = io.WriteString(guest, sent)
				guest.Close()
			}()
			<-c.Connected()
			if _, err := c.Call(t.Context(), tools.Call{ID: "a"}); !errors.Is(err, ErrGone) || !strings.Contains(err.Error(), why) {
				t.Errorf("got %v", err)
			}
		})
	}
}

// Pings for small results would wake every guest that has had a call, all at once.
func TestAnIdleGuestIsWokenOnlyToForgetALargeResult(t *testing.T) {
	for size, wantPing := range map[int]bool{2: false, bulkyBytes: true} {
		synctest.Test(t, func(t *testing.T) {
			c := newClient()
			defer c.Close()
			ours, guest := net.Pipe()
			go func() { c.fail(c.serve(ours)) }()
			go func() {
				_, _, _ = ReadFrame[Request](guest)
				_, _ = io.WriteString(guest, frame(Reply{Seq: 1, Blocks: []Block{{Size: size}}}, strings.Repeat("x", size)))
			}()
			<-c.Connected()
			if _, err := c.Call(t.Context(), tools.Call{ID: "a", Input: []byte("{}")}); err != nil {
				t.Fatal(err)
			}
			c.Forget("a")
			c.Check(time.Second)
			_ = guest.SetReadDeadline(time.Now().Add(time.Second))
			if ping, _, err := ReadFrame[Request](guest); (err == nil && len(ping.Forget) == 1) != wantPing {
				t.Errorf("after a result of %d bytes, the guest got %+v, %v", size, ping, err)
			}
		})
	}
}

func TestOnlyOneGuestOfTheRightVersionIsHeard(t *testing.T) {
	c, dial := listenForSelf(t, os.Getppid())
	if n, _ := dial(Hello{Version: Version, Kind: Control}).Read(make([]byte, 1)); n > 0 || c.Err() != nil || c.control != nil {
		t.Errorf("a stranger was heard: %v", c.Err())
	}
	for why, hellos := range map[string][]Hello{"version 2": {{Version: 2, Kind: Control}}, "twice": {{1, Control, 0}, {1, Control, 0}}} {
		c, dial := listenForSelf(t, os.Getpid())
		for _, hello := range hellos {
			dial(hello)
		}
		if <-c.Context().Done(); !strings.Contains(c.Err().Error(), why) {
			t.Errorf("got %v, want %s", c.Err(), why)
		}
	}
}

func TestStreamThatIsCutOrFailsIsNotTakenForWhole(t *testing.T) {
	for want, ending := range map[string]string{
		"":               frame(chunk{End: true}, ""),
		"unexpected EOF": "",
		`no\x1b[2J room`: frame(chunk{End: true, Error: "no\x1b[2J room"}, ""),
	} {
		c, dial := listenForSelf(t, os.Getpid())
		control := dial(Hello{Version: Version, Kind: Control})
		go func() {
			request, _, _ := ReadFrame[Request](control)
			stream := dial(Hello{Version: Version, Kind: Work, Seq: request.Seq})
			_, _ = io.WriteString(stream, frame(chunk{}, "da")+frame(chunk{}, "")+frame(chunk{}, "ta")+ending)
			stream.Close()
		}()
		<-c.Connected()
		var got strings.Builder
		if err := c.Pack(t.Context(), &got, "/"); got.String() != "data" || (err == nil) != (want == "") || err != nil && err.Error() != want {
			t.Errorf("got %q and %v, want %s", got.String(), err, want)
		}
	}
}

func TestJobThatFailsAsItsGuestIsClosedSaysThatTheSandboxEnded(t *testing.T) {
	c, dial := listenForSelf(t, os.Getpid())
	control := dial(Hello{Version: Version, Kind: Control})
	go func() {
		request, _, _ := ReadFrame[Request](control)
		dial(Hello{Version: Version, Kind: Work, Seq: request.Seq})
	}()
	<-c.Connected()
	if err := c.Do(t.Context(), Job{}, func(*Stream) error {
		c.Close()
		return PeerError("context canceled")
	}); !errors.Is(err, ErrGone) {
		t.Errorf("got %v", err)
	}
}

func TestGuestThatStallsOrIgnoresACancelIsNotWaitedFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newClient()
		ours, theirs := net.Pipe()
		go func() { c.fail(c.serve(ours)) }()
		go io.Copy(io.Discard, theirs) //nolint:errcheck // it ends with the pipe
		<-c.Connected()

		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		began := time.Now()
		if _, err := c.Call(ctx, tools.Call{ID: "a"}); !errors.Is(err, context.DeadlineExceeded) || time.Since(began) != time.Second+cancelGrace {
			t.Errorf("after %v: %v", time.Since(began), err)
		}
		for began = time.Now(); c.Err() == nil && time.Since(began) < time.Hour; time.Sleep(time.Second) {
			c.Check(time.Second)
		}
		if waited := time.Since(began); !errors.Is(c.Err(), ErrGone) || waited < Patience || waited > Patience+2*time.Second {
			t.Errorf("after %v: %v", waited, c.Err())
		}
	})
}

func TestAnnouncedSizeTakesNoMemory(t *testing.T) {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, _, err := ReadFrame[Reply](strings.NewReader("\x00\x00\x00\x02\x02\x00\x00\x00{}and no more"))
	if runtime.ReadMemStats(&after); !errors.Is(err, io.ErrUnexpectedEOF) || after.TotalAlloc-before.TotalAlloc > 1<<20 {
		t.Errorf("it took %d bytes: %v", after.TotalAlloc-before.TotalAlloc, err)
	}
}

// FuzzFrames checks that any bytes are refused, or are a result that is valid and that crosses the wire unchanged.
func FuzzFrames(f *testing.F) {
	reply, body := NewReply(1, tools.Result{IsError: true, Content: []tools.Block{tools.TextBlock("é"), tools.MediaBlock("image/png", []byte{1})}})
	f.Add([]byte(frame(reply, string(body))))
	f.Add([]byte(frame(Reply{Blocks: []Block{{Size: 2}, {}}}, "\xff\x00")))
	f.Add([]byte(frame(chunk{}, "data") + frame(chunk{End: true, Error: "why"}, "")))
	f.Fuzz(func(t *testing.T, data []byte) {
		stream := NewStream(nil)
		stream.reader.Reset(bytes.NewReader(data))
		if got, _ := io.ReadAll(stream); len(got) > len(data) {
			t.Errorf("a stream of %d bytes gave %d", len(data), len(got))
		}
		reply, body, err := ReadFrame[Reply](bytes.NewReader(data))
		if err != nil {
			return
		}
		result, err := reply.result(body)
		if err != nil {
			return
		}
		for _, block := range result.Content {
			if block.Source == nil && (strings.TrimSpace(block.Text) == "" || !utf8.ValidString(block.Text)) {
				t.Errorf("it took the text %q", block.Text)
			}
		}
		reply, body = NewReply(reply.Seq, result)
		if again, err := reply.result(body); utf8.RuneCountInString(result.Text()) <= tools.MaxChars && (err != nil || !reflect.DeepEqual(again, result)) {
			t.Errorf("%v came back as %v: %v", result, again, err)
		}
	})
}
