// Package linked is the driver that serves a worker's sessions over a link.
package linked

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"slices"
	"strings"

	"github.com/envworker/envworker/internal/version"
	"github.com/envworker/envworker/internal/worker"
	"github.com/envworker/envworker/link"
)

// New returns a client that serves w. It must run until w has drained, so that the last results are delivered.
func New(w *worker.Worker, config link.ClientConfig, log *slog.Logger) (*link.Client, error) {
	name, _ := os.Hostname() // only people read it
	return link.NewClient(driver{w}, link.Identity{Key: w.Key(), BootID: w.BootID(), Name: name, Version: version.Version}, config, log)
}

// driver shows a control plane the link's sessions, and no other driver's.
type driver struct{ w *worker.Worker }

func (d driver) State() (link.State, <-chan struct{}) {
	changed := d.w.Changed() // first, so that no change falls between the two
	status := d.w.Status()
	state := link.State{
		Capacity: status.Capacity, Awake: status.Awake, Room: status.Room, Reason: status.Reason, Draining: status.Draining,
		Tools: d.w.Tools(),
	}
	for _, info := range d.own() {
		state.Sessions = append(state.Sessions, info.ID)
	}
	return state, changed
}

func (d driver) own() []worker.SessionInfo {
	return slices.DeleteFunc(d.w.Sessions(), func(info worker.SessionInfo) bool { return info.Driver != worker.Link })
}

func (d driver) Sessions() (list []link.SessionInfo) {
	for _, info := range d.own() {
		list = append(list, link.SessionInfo{
			ID: info.ID, State: string(info.State), Profile: info.Profile,
			Created: info.Created.UTC(), LastCall: info.LastCall.UTC(), Calls: info.Calls, Metadata: info.Metadata,
		})
	}
	return list
}

func (d driver) Open(ctx context.Context, id string, spec link.SessionSpec) error {
	_, _, err := d.w.Open(ctx, worker.SessionSpec{ID: id, Driver: worker.Link, Metadata: spec.Metadata, Tools: spec.Tools})
	return classify(err)
}

func (d driver) Session(id string) (link.Session, error) {
	s, err := d.w.Session(id)
	if err != nil || s.Info().Driver != worker.Link {
		return nil, link.Errorf(link.NotFound, "there is no session %s; it may have been deleted, or have expired", id)
	}
	return session{s, d.w}, nil
}

// classify gives a worker's error its class on the wire.
func classify(err error) error {
	var class link.ErrorType
	switch {
	case err == nil:
		return nil
	case errors.Is(err, worker.ErrDraining):
		class = link.Draining
	case errors.Is(err, worker.ErrUnknownSession), errors.Is(err, worker.ErrUnknownCall):
		class = link.NotFound
	case errors.Is(err, worker.ErrInvalid):
		return link.Errorf(link.Invalid, "%s", strings.TrimPrefix(err.Error(), worker.ErrInvalid.Error()+": "))
	case errors.Is(err, worker.ErrBusy):
		class = link.Conflict
	case errors.Is(err, worker.ErrNoCapacity):
		class = link.Unavailable
	default:
		return err
	}
	return link.Errorf(class, "%v", err)
}
