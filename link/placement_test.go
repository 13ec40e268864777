package link_test

import (
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"github.com/envworker/envworker/internal/linktest"
	"github.com/envworker/envworker/link"
	"github.com/envworker/envworker/tools"
)

func workerOf(t *testing.T, session *link.RemoteSession) string {
	t.Helper()
	id, err := link.WorkerOf(session.ID())
	if err != nil || tools.CheckID("ID", session.ID()) != nil {
		t.Fatalf("%s: %v", session.ID(), err)
	}
	return id
}

func TestPlacementFollowsLabelsAndRoom(t *testing.T) {
	t.Parallel()
	p := newPlane(t, link.ServerConfig{Wait: 100 * time.Millisecond})
	_, err := p.Create(t.Context(), link.CreateRequest{})
	wantError(t, err, link.Unavailable, "no worker is connected")

	plain, gpu := linktest.NewWorker(t, "plain"), linktest.NewWorker(t, "gpu")
	p.join(plain)
	p.dial.Labels = map[string]string{"gpu": "yes", "zone": "a"}
	p.join(gpu)
	count := map[string]int{}
	for range 20 {
		count[workerOf(t, p.create(link.CreateRequest{}))]++
	}
	if count[plain.ID()] < 5 || count[gpu.ID()] < 5 {
		t.Errorf("the sessions are spread as %v", count)
	}

	wantGPU := link.CreateRequest{WorkerLabels: map[string]string{"gpu": "yes"}}
	for range 5 {
		if workerOf(t, p.create(wantGPU)) != gpu.ID() {
			t.Error("a session went to a worker without the label")
		}
	}
	_, err = p.Create(t.Context(), link.CreateRequest{WorkerLabels: map[string]string{"gpu": "yes", "zone": ""}})
	wantError(t, err, link.Unavailable, `no connected worker has the labels gpu="yes", zone=""`)

	gpu.SetStatus(link.Status{Reason: "the disk is low"})
	p.until(gpu, "it is full", func(info link.WorkerInfo) bool { return info.Room == 0 })
	_, err = p.Create(t.Context(), wantGPU)
	wantError(t, err, link.Unavailable, "gpu: the disk is low")
	if workerOf(t, p.create(link.CreateRequest{})) != plain.ID() {
		t.Error("a session went to the full worker")
	}
}

func TestANewSessionWaitsForRoom(t *testing.T) {
	t.Parallel()
	p, w := newPlane(t, link.ServerConfig{}), linktest.NewWorker(t, "w")
	w.SetStatus(link.Status{})
	p.join(w)
	time.AfterFunc(100*time.Millisecond, func() { w.SetStatus(link.Status{Room: 1}) })
	p.create(link.CreateRequest{})
	if state, _ := w.State(); state.Room != 1 {
		t.Error("the session did not wait")
	}
}

func TestANewSessionAvoidsAWorkerThatHasJustBegunToDrain(t *testing.T) {
	t.Parallel()
	p, roomy, other := newPlane(t, link.ServerConfig{}), linktest.NewWorker(t, "roomy"), linktest.NewWorker(t, "other")
	roomy.SetStatus(link.Status{Room: 100})
	p.join(other)
	p.join(roomy)
	roomy.SetStatus(link.Status{Draining: true})
	if workerOf(t, p.create(link.CreateRequest{})) != other.ID() {
		t.Error("the session went to the draining worker")
	}
}

func TestAKeyFindsItsSessionAgain(t *testing.T) {
	t.Parallel()
	p, workers := newPlane(t, link.ServerConfig{}), []*linktest.Worker{linktest.NewWorker(t, "a"), linktest.NewWorker(t, "b")}
	stops := []func(){p.join(workers[0]), p.join(workers[1])}
	request := link.CreateRequest{Key: "secret"}
	first := p.create(request).ID()
	if again := p.create(request).ID(); again != first {
		t.Errorf("got %s, then %s", first, again)
	}

	restarted := newPlane(t, link.ServerConfig{})
	for i, w := range workers {
		stops[i]()
		restarted.join(w)
	}
	if again := restarted.create(request).ID(); again != first {
		t.Errorf("got %s, and after a restart %s", first, again)
	}
	_, err := restarted.Create(t.Context(), link.CreateRequest{Tools: json.RawMessage("7")})
	wantError(t, err, link.Invalid, "not a list")
	if all := restarted.Sessions(t.Context()); len(all) != 1 || all[0].ID != first {
		t.Errorf("the sessions are %v", all)
	}
}

func TestAKeyFindsItsSessionOnAWorkerThatDrains(t *testing.T) {
	t.Parallel()
	f, request := newFixture(t, link.ServerConfig{}), link.CreateRequest{Key: "secret"}
	first := f.create(request).ID()
	f.stop()
	f.worker.SetStatus(link.Status{Draining: true})
	restarted := newPlane(t, link.ServerConfig{})
	restarted.join(f.worker)
	restarted.join(linktest.NewWorker(t, "other"))
	if again := restarted.create(request).ID(); again != first {
		t.Errorf("got %s, and then %s", first, again)
	}
}

func TestAKeyIsTiedToALostWorkerOnlyOnceItsSessionIsOpen(t *testing.T) {
	t.Parallel()
	f := newFixture(t, link.ServerConfig{Wait: 100 * time.Millisecond})
	open, unanswered := link.CreateRequest{Key: "open"}, link.CreateRequest{Key: "unanswered"}
	f.create(open)
	f.relay.Swallow()
	f.stop()
	time.AfterFunc(100*time.Millisecond, f.relay.Cut)
	_, err := f.Create(t.Context(), unanswered)
	wantError(t, err, link.Unavailable, "connected")

	f.join(linktest.NewWorker(t, "other"))
	f.create(unanswered)
	for range 2 {
		_, err = f.Create(t.Context(), open)
		wantError(t, err, link.Unavailable, f.worker.ID())
	}
}

func TestStatusStaysSmallWithManySessions(t *testing.T) {
	t.Parallel()
	p, w := newPlane(t, link.ServerConfig{}), linktest.NewWorker(t, "w")
	for i := range 5000 {
		if err := w.Open(t.Context(), fmt.Sprintf("s_%s_%026d", w.ID(), i), link.SessionSpec{}); err != nil {
			t.Fatal(err)
		}
	}
	p.join(w)
	before := p.relay.Bytes.Load()
	session := p.create(link.CreateRequest{})
	p.until(w, "the session is announced", func(info link.WorkerInfo) bool { return info.Sessions == 5001 && len(info.Tools) == 1 })
	if err := session.Delete(t.Context()); err != nil {
		t.Fatal(err)
	}
	p.until(w, "the session has gone", func(info link.WorkerInfo) bool { return info.Sessions == 5000 })
	if sent := p.relay.Bytes.Load() - before; sent > 2000 {
		t.Errorf("making and deleting a session took %d bytes", sent)
	}
	if got := len(p.Sessions(t.Context())); got != 5000 {
		t.Errorf("%d sessions are listed", got)
	}
}
