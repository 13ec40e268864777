package link_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gorilla/websocket"

	"github.com/envworker/envworker/internal/linktest"
	"github.com/envworker/envworker/link"
	"github.com/envworker/envworker/tools"
)

func TestInputArrivesByteForByte(t *testing.T) {
	t.Parallel()
	const input = "{\"id\": 9007199254740993123,\n \"text\": \"<é>\"}"
	if got := <-newFixture(t, link.ServerConfig{}).start("c", "echo", input); got != input {
		t.Errorf("got %q", got)
	}
}

func TestMessagesOfEverySizeAroundABuffersEnd(t *testing.T) {
	t.Parallel()
	f := newFixture(t, link.ServerConfig{})
	for size := 129<<10 - 150; size < 129<<10-50; size++ {
		input := strings.Repeat(strconv.Itoa(size%9+1), size)
		if got := <-f.start(strconv.Itoa(size), "echo", input); got != input {
			t.Fatalf("%d bytes came back as %d: %.100s", size, len(got), got)
		}
	}
}

func TestCutLinkRunsACallOnce(t *testing.T) {
	t.Parallel()
	f := newFixture(t, link.ServerConfig{})
	running, finished := f.startWaiting("running"), f.startWaiting("finished")
	f.relay.Swallow()
	f.worker.Finish("finished", tools.Text("lost on the way"))
	f.relay.Cut()
	wantText(t, <-finished, "lost on the way")
	f.finishOnce("running", running)
	if runs := f.worker.Runs("finished"); runs != 1 {
		t.Errorf("the call ran %d times", runs)
	}
}

func TestRandomCutsLoseAndRepeatNothing(t *testing.T) {
	t.Parallel()
	f := newFixture(t, link.ServerConfig{})
	var callers sync.WaitGroup
	for caller := range 8 {
		callers.Go(func() {
			random := rand.New(rand.NewPCG(1, uint64(caller)))
			cutAt := random.IntN(100)
			for i := range 100 {
				id := fmt.Sprintf("c%d-%d", caller, i)
				outcome := f.start(id, "echo", strconv.Quote(id))
				if i == cutAt && caller%2 == 0 {
					f.relay.Cut()
				}
				if got := <-outcome; got != strconv.Quote(id) || f.worker.Runs(id) != 1 {
					t.Errorf("%s ran %d times and gave %q", id, f.worker.Runs(id), got)
				}
			}
		})
	}
	callers.Wait()
}

// Each end gives up on silence sooner than a proxy does, so a link that lasts has had traffic both ways.
func TestPingsHoldAQuietLink(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		log := slog.New(slog.DiscardHandler)
		server := link.NewServer(link.ServerConfig{Tokens: link.Tokens{token}}, log)
		defer server.Close()
		network := httptest.NewTestServer(t, server).Client().Transport.(*http.Transport)
		dialer := websocket.Dialer{NetDialContext: network.DialContext, Subprotocols: []string{link.Subprotocol}}
		ws, _, err := dialer.Dial("ws://localhost", http.Header{"Authorization": {"Bearer " + token}})
		if err != nil {
			t.Fatal(err)
		}
		w := linktest.NewWorker(t, "w")
		client, _ := link.NewClient(w, w.Identity, link.ClientConfig{URL: "ws://localhost", Token: token}, log)
		ended := make(chan error, 1)
		go func() { ended <- client.ServeOn(t.Context(), ws) }()
		select {
		case err := <-ended:
			t.Errorf("the quiet link ended: %v", err)
		case <-time.After(time.Hour):
		}
	})
}

func TestADeadLinkIsReplaced(t *testing.T) {
	t.Parallel()
	f := newFixture(t, link.ServerConfig{Ping: 100 * time.Millisecond})
	outcome := f.startWaiting("c")
	f.relay.Swallow()
	f.finishOnce("c", outcome)
	if f.relay.Accepted.Load() < 2 {
		t.Error("the result came without a new connection")
	}
}

func TestOnlyTheOversizedCallFails(t *testing.T) {
	link.BePatient(t)
	f := newFixture(t, link.ServerConfig{Ping: 10 * time.Millisecond})
	f.relay.Delay.Store(int64(2 * time.Millisecond))
	large := f.start("large", "big", "5000000")
	overResult := f.start("result", "big", strconv.Itoa(tools.MaxMessageBytes))
	overInput := f.start("input", "echo", `"`+strings.Repeat("x", tools.MaxMessageBytes)+`"`)
	overName := f.start("name", strings.Repeat("x", 100_000), "{}")
	var small []<-chan string
	for i := range 20 {
		small = append(small, f.start(fmt.Sprint("small", i), "echo", fmt.Sprint(i)))
	}
	if got := len(<-large); got != 5_000_000 {
		t.Errorf("the large result has %d bytes", got)
	}
	wantText(t, <-overResult, "The call ran, but its result cannot be sent: the message is over the limit of 32 MiB")
	wantText(t, <-overInput, "request_too_large")
	wantText(t, <-overName, "request_too_large")
	for i, outcome := range small {
		wantText(t, <-outcome, fmt.Sprint(i))
	}
	if n := f.relay.Accepted.Load(); n != 1 {
		t.Errorf("the link was dialled %d times", n)
	}
}

func TestACallIsNotStartedAgainAfterAReboot(t *testing.T) {
	t.Parallel()
	f := newFixture(t, link.ServerConfig{})
	stillAsking := f.startWaiting("asking")
	// This caller gives up, as one does after a 503, and comes back later.
	ctx, giveUp := context.WithCancel(t.Context())
	go func() {
		linktest.Eventually(t, "the call has started", func() bool { return f.worker.Runs("later") > 0 })
		giveUp()
	}()
	if _, err := f.session.Call(ctx, tools.Call{ID: "later", Name: "wait"}); !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	}
	f.relay.Swallow()
	f.worker.Finish("asking", tools.Text("lost with the host"))
	f.worker.Finish("later", tools.Text("lost with the host"))
	f.stop()
	f.worker.Reboot()
	f.join(f.worker)

	wantText(t, <-stillAsking, "may have run")
	wantText(t, <-f.start("later", "wait", "{}"), "may have run")
	wantText(t, <-f.start("new", "echo", "7"), "7")
	if f.worker.Runs("asking") != 1 || f.worker.Runs("later") != 1 {
		t.Error("a call ran twice")
	}
}

func TestDrainDeliversResultsAndDefersNewCalls(t *testing.T) {
	t.Parallel()
	f := newFixture(t, link.ServerConfig{})
	running := f.startWaiting("running")
	f.worker.SetStatus(link.Status{Draining: true})
	deferred := f.start("deferred", "echo", "42")
	linktest.Eventually(t, "the call is refused", func() bool { return f.worker.Refused() == 1 })
	go f.stop()
	f.finishOnce("running", running)
	f.stop()

	// A call that was refused never started, so it runs even if the host has restarted.
	f.worker.Reboot()
	f.worker.SetStatus(link.Status{Room: 1})
	f.join(f.worker)
	wantText(t, <-deferred, "42")
	if f.worker.Refused() != 1 {
		t.Errorf("the call was sent to the draining worker %d times", f.worker.Refused())
	}
}

func TestACallThatIsCancelledWhileItWaitsForItsWorkerNeverStarts(t *testing.T) {
	t.Parallel()
	f := newFixture(t, link.ServerConfig{})
	f.worker.SetStatus(link.Status{Draining: true})
	deferred := f.start("deferred", "echo", "42")
	linktest.Eventually(t, "the call is refused", func() bool { return f.worker.Refused() == 1 })
	linktest.Eventually(t, "the refusal has arrived", func() bool { return !f.Unheard(f.session, "deferred") })
	for id, want := range map[string]bool{"deferred": true, "later": false} {
		if stopped, err := f.session.Cancel(t.Context(), id); stopped != want || err != nil {
			t.Errorf("cancelling %s gave %v, %v", id, stopped, err)
		}
	}
	f.stop()
	f.worker.SetStatus(link.Status{Room: 1})
	f.join(f.worker)
	if got := <-deferred; f.worker.Runs("deferred") != 0 {
		t.Errorf("the call ran, and gave %q", got)
	}
	wantText(t, <-f.start("later", "echo", "7"), "7")
}

func TestACancelledCallThatWasLostOnTheWayIsNotSentAnew(t *testing.T) {
	t.Parallel()
	f := newFixture(t, link.ServerConfig{Wait: 100 * time.Millisecond})
	f.relay.Swallow()
	lost := f.start("lost", "echo", "42")
	linktest.Eventually(t, "the call is sent", func() bool { return f.Unheard(f.session, "lost") })
	f.stop()
	f.relay.Cut()
	wantText(t, <-lost, "unavailable_error")
	_, err := f.session.Cancel(t.Context(), "lost")
	wantError(t, err, link.Unavailable, "not connected")
	f.join(f.worker)
	wantText(t, <-f.start("lost", "echo", "42"), "may have run")
}

func TestAnAbsentWorkerIsUnavailableAndAnUnknownSessionIsNotFound(t *testing.T) {
	t.Parallel()
	f := newFixture(t, link.ServerConfig{Wait: 100 * time.Millisecond})
	if err := f.session.Delete(t.Context()); err != nil {
		t.Fatal(err)
	}
	wantText(t, <-f.start("c", "echo", "{}"), "not_found_error")
	f.stop()
	wantText(t, <-f.start("c", "echo", "{}"), "unavailable_error: the session's worker, "+f.worker.ID())

	_, err := f.Session("nothing")
	wantError(t, err, link.NotFound, "no session nothing")
	_, err = f.Session("../etc")
	wantError(t, err, link.Invalid, "is not valid")
}

func TestCloseEndsOpenRequests(t *testing.T) {
	t.Parallel()
	f := newFixture(t, link.ServerConfig{})
	outcome := f.startWaiting("c")
	f.Close()
	wantText(t, <-outcome, "unavailable_error: the control plane is stopping")
}
