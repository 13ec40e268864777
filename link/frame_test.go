package link

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/envworker/envworker/tools"
)

// FuzzFrame gives a message to the parser, and then to all that a control plane does with one.
func FuzzFrame(f *testing.F) {
	for _, seed := range []string{
		"", "\n", "null", `{"type":"abort","id":18446744073709551615}`, `{"type":"credit","id":1}`,
		`{"type":"call","id":1,"session":"s","call":"c","name":"bash","recall":true}` + "\n" + `{"command":"ls"}`,
		`{"type":"reply","id":1,"error":{"type":"api_error","message":"no"}}`,
		`{"type":"reply","id":1}` + "\n" + `{"content":[{"type":"image","source":{"data":"AA=="}}]}`,
		`{"type":"data","id":1}` + "\n\x00\n\xff",
		`{"type":"status"}` + "\n" + `{"status":{"room":1},"tools":[],"added":["s_a_b"],"removed":["x"]}`,
		`{"type":"hello"}` + "\n" + `{"public_key":"AAAA","signature":"AAAA"}`,
	} {
		f.Add([]byte(seed))
	}
	server := NewServer(ServerConfig{}, slog.New(slog.DiscardHandler))
	f.Fuzz(func(t *testing.T, message []byte) {
		parsed, bad := parseFrame(message)
		if bad != nil {
			refusal := failure(parsed.ID, bad)
			if _, err := refusal.header(); err != nil || TypeOf(bad) == Internal {
				t.Fatalf("%v cannot be told to the peer: %v", bad, err)
			}
		} else if header, err := parsed.header(); err == nil {
			if again, err := parseFrame(append(header, parsed.body...)); err != nil || !reflect.DeepEqual(again, parsed) {
				t.Fatalf("%+v became %+v: %v", parsed, again, err)
			}
		}

		var h hello
		if parsed.decode(&h) == nil {
			if _, err := h.verify([]byte("nonce")); err == nil {
				t.Fatal("a made-up signature was accepted")
			}
		}
		p := &peer{conn: &conn{ctx: t.Context(), exchanges: map[uint64]*exchange{}}, sessions: map[string]bool{}, info: WorkerInfo{ID: digest(nil)}}
		x, _ := p.conn.begin(context.Background(), frame{Type: typeCall, ID: 1})
		defer x.end()
		_ = server.dispatch(p, parsed, bad)
		if len(x.inbox) > 0 {
			body, _ := x.reply()
			if result, err := decodeResult(body); err == nil && len(result.Content) == 0 {
				t.Fatal("a result is empty")
			}
		}
		for id := range p.sessions {
			if !strings.Contains(id, p.info.ID) {
				t.Fatalf("the worker was given %s", id)
			}
		}
	})
}

func TestAnyErrorFitsInAFrame(t *testing.T) {
	reply := failure(1, errors.New(strings.Repeat("\x01", 1<<20)))
	if _, err := reply.header(); err != nil || !strings.HasSuffix(reply.Error.Message, "[the rest is cut]") {
		t.Errorf("got %v", err)
	}
}

func TestUpdatesRebuildTheWorkersState(t *testing.T) {
	worker := digest(nil)
	session := rapid.Map(rapid.ByteMax(9), func(b byte) string { return sessionID(worker, digest([]byte{b})) })
	tool := rapid.Map(rapid.IntRange(0, 2), func(i int) tools.Definition {
		return tools.Definition{Name: "t", InputSchema: json.RawMessage(strconv.Itoa(i))}
	})
	rapid.Check(t, func(t *rapid.T) {
		var told announced
		p := &peer{sessions: map[string]bool{}, info: WorkerInfo{ID: worker, Tools: []tools.Definition{}}}
		for range 10 {
			state := State{Sessions: rapid.SliceOfDistinct(session, rapid.ID).Draw(t, "sessions"), Tools: rapid.SliceOfN(tool, 0, 2).Draw(t, "tools")}
			body, _ := encode(told.advance(state))
			var change update
			if err := json.Unmarshal(body, &change); err != nil {
				t.Fatal(err)
			}
			p.apply(change)
			slices.Sort(state.Sessions)
			if !slices.Equal(slices.Sorted(maps.Keys(p.sessions)), state.Sessions) || !reflect.DeepEqual(p.info.Tools, list(state.Tools)) {
				t.Fatalf("%+v arrived as %v and %v", state, p.sessions, p.info.Tools)
			}
		}
	})
}

func TestRecentKeepsTheLatestAndStaysBounded(t *testing.T) {
	var r recent
	const total = 2*recentEntries + 10
	for i := range total {
		r.set(strconv.Itoa(i), "v")
	}
	_, oldest := r.get("0")
	_, kept := r.get(strconv.Itoa(total - recentEntries))
	if oldest || !kept {
		t.Errorf("the oldest is there: %v; the recent one is: %v", oldest, kept)
	}
}
