//go:build linux

package main

import (
	"context"
	"errors"

	"github.com/envworker/envworker/internal/config"
	"github.com/envworker/envworker/internal/telemetry"
	"github.com/envworker/envworker/internal/worker"
)

var errStarting = errors.New("the worker is starting")

// observe turns on traces, metrics and the health endpoints until the service is closed. It comes before the worker,
// whose start can include a long pull, so they look at the worker only once s.started is set.
func (s *service) observe(ctx context.Context, metrics config.Metrics) error {
	stopTraces, err := telemetry.StartTraces(ctx, s.log)
	if err != nil {
		return err
	}
	s.closers = append(s.closers, stopTraces)
	s.parts = append(s.parts, part{reload: func(cfg *config.Config) (func(), error) {
		if cfg.Metrics != metrics {
			return nil, errors.New("a change to metrics needs a restart")
		}
		return func() {}, nil
	}, run: func(context.Context) error { return nil }})
	if metrics.Listen == "" {
		return nil
	}
	server, err := telemetry.Listen(metrics.Listen, telemetry.Source{State: s.state, Ready: s.ready, QueueDepth: s.queueDepth})
	if err != nil {
		return err
	}
	s.closers = append(s.closers, func() { _ = server.Close() })
	s.log.Info("serving metrics", "url", "http://"+server.Addr().String())
	return nil
}

func (s *service) state() telemetry.State {
	if !s.started.Load() {
		return telemetry.State{}
	}
	status := s.worker.Status()
	sessions := map[string]int{string(worker.Fresh): 0, string(worker.Running): 0, string(worker.Frozen): 0, string(worker.Stopped): 0}
	for _, info := range s.worker.Sessions() {
		sessions[string(info.State)]++
	}
	return telemetry.State{Capacity: status.Capacity, Awake: status.Awake, Room: status.Room, Sessions: sessions}
}

// ready does not ask for room: a full worker still serves its sessions, and must not be replaced for it.
func (s *service) ready() (err error) {
	if !s.started.Load() {
		return errStarting
	}
	if s.worker.Status().Draining {
		return worker.ErrDraining
	}
	for _, part := range s.parts {
		if part.ready != nil {
			err = errors.Join(err, part.ready())
		}
	}
	return err
}

func (s *service) queueDepth(ctx context.Context) (int, error) {
	if !s.started.Load() {
		return 0, errStarting
	}
	for _, part := range s.parts {
		if part.queueDepth != nil {
			return part.queueDepth(ctx)
		}
	}
	return 0, nil
}
