package link_test

// These tests play one end by hand, as docs/link-protocol.md describes it.

import (
	"context"
	"crypto/ed25519"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/gorilla/websocket"

	"github.com/envworker/envworker/internal/linktest"
	"github.com/envworker/envworker/link"
	"github.com/envworker/envworker/tools"
)

type wire struct {
	*websocket.Conn
	t *testing.T
}

func (w wire) send(format string, args ...any) {
	w.t.Helper()
	if err := w.WriteMessage(websocket.TextMessage, fmt.Appendf(nil, format, args...)); err != nil {
		w.t.Fatal(err)
	}
}

// next returns the next frame that is not a status.
func (w wire) next() string {
	w.t.Helper()
	for {
		_ = w.SetReadDeadline(time.Now().Add(time.Minute))
		_, message, err := w.ReadMessage()
		if err != nil {
			w.t.Fatal(err)
		}
		if !strings.HasPrefix(string(message), `{"type":"status"`) {
			return string(message)
		}
	}
}

// dialByHand connects as a worker, and returns what it has to sign.
func (p *plane) dialByHand() (w wire, proof []byte) {
	p.t.Helper()
	dialer := websocket.Dialer{Subprotocols: []string{"envworker.v1"}}
	ws, _, err := dialer.Dial(p.dial.URL+"/v1/link", http.Header{"Authorization": {"Bearer " + token}})
	if err != nil {
		p.t.Fatal(err)
	}
	p.t.Cleanup(func() { ws.Close() })
	w = wire{ws, p.t}
	var challenge struct{ Nonce []byte }
	_, body, _ := strings.Cut(w.next(), "\n")
	if err := json.Unmarshal([]byte(body), &challenge); err != nil {
		p.t.Fatal(err)
	}
	return w, append([]byte("envworker.v1 hello\n"), challenge.Nonce...)
}

func (w wire) hello(as ed25519.PrivateKey, signature []byte, sessions ...string) string {
	w.t.Helper()
	body, _ := json.Marshal(map[string]any{"public_key": as.Public(), "signature": signature, "boot_id": "first boot", "added": sessions})
	w.send("{\"type\":\"hello\"}\n%s", body)
	return w.next()
}

func TestAWorkerCannotTakeAnothersSessions(t *testing.T) {
	t.Parallel()
	f := newFixture(t, link.ServerConfig{})
	owner, other := f.worker.Identity.Key, linktest.NewWorker(t, "other")

	w, oldProof := f.dialByHand()
	wantText(t, w.hello(owner, ed25519.Sign(other.Identity.Key, oldProof)), "does not prove the worker's key")
	w, _ = f.dialByHand()
	wantText(t, w.hello(owner, ed25519.Sign(owner, oldProof)), "does not prove the worker's key")

	w, proof := f.dialByHand()
	wantText(t, w.hello(other.Identity.Key, ed25519.Sign(other.Identity.Key, proof), f.session.ID()), "welcome")
	f.until(other, "it has connected, with no sessions", func(info link.WorkerInfo) bool { return info.Sessions == 0 })
	outcome := f.startWaiting("c")
	for id := range 5 {
		w.send("{\"type\":\"reply\",\"id\":%d}\n{\"content\":[{\"type\":\"text\",\"text\":\"forged\"}]}", id+1)
	}
	listed := make(chan []link.SessionInfo)
	w.send("sync") // its answer shows that the replies above have been read
	w.next()
	go func() { listed <- f.Sessions(t.Context()) }()
	wantText(t, w.next(), `{"type":"sessions","id":1}`)
	w.send("{\"type\":\"reply\",\"id\":1}\n[{\"id\":%q,\"state\":\"forged\"}]", f.session.ID())
	if all := <-listed; len(all) != 1 || all[0].State != "running" {
		t.Errorf("the sessions are %v", all)
	}
	f.finishOnce("c", outcome)
}

func TestTheOldConnectionsEndLeavesTheNewOne(t *testing.T) {
	t.Parallel()
	f := &fixture{plane: newPlane(t, link.ServerConfig{}), worker: linktest.NewWorker(t, "w")}
	id, key := fmt.Sprintf("s_%s_%026d", f.worker.ID(), 1), f.worker.Identity.Key
	if err := f.worker.Open(t.Context(), id, link.SessionSpec{}); err != nil {
		t.Fatal(err)
	}
	f.session, _ = f.Session(id)
	old, proof := f.dialByHand()
	old.hello(key, ed25519.Sign(key, proof))
	pending := f.start("pending", "echo", "1")
	wantText(t, old.next(), `"call":"pending"`)

	f.worker.Connect(t, f.dial)
	wantText(t, <-pending, "1")
	if _, _, err := old.ReadMessage(); !websocket.IsCloseError(err, websocket.CloseGoingAway) {
		t.Errorf("the old connection got %v", err)
	}
	old.Close()
	wantText(t, <-f.start("after", "echo", "2"), "2")
	if n := f.relay.Accepted.Load(); n != 2 || len(f.Workers()) != 1 {
		t.Errorf("%d connections, and the workers are %v", n, f.Workers())
	}
}

func TestTheServerOutlivesBadFrames(t *testing.T) {
	t.Parallel()
	f := &fixture{plane: newPlane(t, link.ServerConfig{}), worker: linktest.NewWorker(t, "w")}
	key := f.worker.Identity.Key
	w, proof := f.dialByHand()
	w.hello(key, ed25519.Sign(key, proof))
	for frame, want := range map[string]string{
		"nonsense": "must start with a JSON object", "{}": "no type", `{"type":"dance"}`: "knows no frame", "{\"type\":\"status\"}\n[": "not valid",
	} {
		w.send("%s", frame)
		wantText(t, w.next(), want)
	}
	f.session, _ = f.Session(fmt.Sprintf("s_%s_%026d", f.worker.ID(), 1))
	for i, body := range []string{"[", strings.Repeat(" ", tools.MaxMessageBytes+1<<20), `{"content":[]}`} {
		outcome := make(chan string)
		go func() {
			result, err := f.session.CallJSON(t.Context(), tools.Call{ID: "c", Name: "echo"})
			outcome <- fmt.Sprint(string(result), err)
		}()
		for !strings.Contains(w.next(), `"type":"call"`) { // an oversized answer gets an abort and a complaint
			continue
		}
		w.send("{\"type\":\"reply\",\"id\":%d}\n%s", i+1, body)
		wantText(t, <-outcome, []string{"answer was refused", "over the limit", tools.NoOutput}[i])
	}
}

// serveByHand returns a worker's connection, after the handshake.
func serveByHand(t *testing.T, worker *linktest.Worker) wire {
	accepted := make(chan *websocket.Conn, 1)
	web := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ws, _ := (&websocket.Upgrader{Subprotocols: []string{"envworker.v1"}}).Upgrade(w, r, nil)
		accepted <- ws
	}))
	defer web.Close()
	worker.Connect(t, link.ClientConfig{URL: web.URL, Token: token})
	w := wire{<-accepted, t}
	context.AfterFunc(t.Context(), func() { w.Close() })
	w.send("{\"type\":\"challenge\"}\n{\"nonce\":\"AAAA\"}")
	wantText(t, w.next(), `"status":{"capacity":4,"awake":0,"room":4,"draining":false},"tools":[{"name":"echo"`)
	w.send(`{"type":"welcome"}`)
	return w
}

func TestTheWorkerOutlivesBadFrames(t *testing.T) {
	t.Parallel()
	w := serveByHand(t, linktest.NewWorker(t, "w"))
	const call = `{"type":"call","id":9,"session":"s1","call":"c","name":"echo"}` + "\n"
	for _, step := range [][2]string{
		{`{"type":"open","id":1,"session":"s1","added_later":true}`, `{"type":"reply","id":1}`},
		{"\xff\x00", `{"type":"reply","error":{"type":"invalid_request_error"`},
		{`{"id":2}`, `"id":2,"error":{"type":"invalid_request_error","message":"the frame has no type"`},
		{`{"type":"dance","id":3}`, "knows no frame of type"},
		{`{"type":"call","id":4,"session":7}`, `"id":4,"error"`},
		{`{"type":"held","session":"s1"}`, "needs an id"},
		{`{"type":"open","id":5,"session":"../s1"}`, "is not valid"},
		{`{"type":"open","id":6,"session":"s2"}` + "\n[]", "body of the open frame"},
		{`{"type":"delete","id":7,"session":"s2"}`, "not_found_error"},
		{`{"type":"` + strings.Repeat("x", 70_000) + `"}`, "request_too_large"},
		{call + "{", "input is not JSON"},
		{call + strings.Repeat(" ", tools.MaxMessageBytes+1<<20), `"id":9,"error":{"type":"request_too_large"`},
		{call + "[1]", "{\"type\":\"reply\",\"id\":9}\n" + `{"content":[{"type":"text","text":"[1]"}],"is_error":false}`},
	} {
		w.send("%s", step[0])
		wantText(t, w.next(), step[1])
	}

	w.send(`{"type":"call","id":10,"session":"s1","call":"slow","name":"wait"}`)
	w.send(`{"type":"abort","id":10}`)
	wantText(t, w.next(), `"id":10,"error"`)
	w.send(`{"type":"cancel","id":11,"session":"s1","call":"slow"}`)
	wantText(t, w.next(), "\ntrue") // so the abort had left it running
}
