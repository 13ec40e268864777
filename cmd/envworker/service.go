//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"golang.org/x/sync/errgroup"

	"github.com/envworker/envworker/internal/admin"
	"github.com/envworker/envworker/internal/config"
	"github.com/envworker/envworker/internal/worker"
)

// toolsWait is how long MCP servers have to list their tools before the first sessions are taken without them.
const toolsWait = 3 * time.Second

// service is a worker with what runs beside it.
type service struct {
	*globals
	worker *worker.Worker
	parts  []part
	drain  atomic.Int64 // a time.Duration

	started atomic.Bool // worker and parts are set, and no longer change
	closers []func()
}

// part is a driver or a listener.
type part struct {
	// run serves until ctx ends, which is after the worker has drained. An error stops the service.
	run func(ctx context.Context) error
	// reload checks a new config, and returns what applies it. It may be nil.
	reload func(*config.Config) (apply func(), err error)
	// ready returns why a driver can get no work, and queueDepth how much waits for it. Both may be nil.
	ready      func() error
	queueDepth func(context.Context) (int, error)
}

// openService starts the worker. The caller adds the parts, and must close the service.
func openService(ctx context.Context, g *globals, cfg *config.Config) (*service, error) {
	settings, err := workerSettings(cfg)
	if err != nil {
		return nil, err
	}
	s := &service{globals: g}
	s.drain.Store(int64(cfg.Drain))
	if err := s.open(ctx, cfg, settings); err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

func (s *service) open(ctx context.Context, cfg *config.Config, settings worker.Config) (err error) {
	if err := s.observe(ctx, cfg.Metrics); err != nil {
		return err
	}
	if s.worker, err = worker.New(ctx, settings, s.log); err != nil {
		return err
	}
	s.closers = append(s.closers, s.worker.Close)
	operators, err := admin.Listen(s.worker, string(cfg.StateDir), s.log)
	if err == nil {
		s.closers = append(s.closers, operators.Close)
		s.log.Info("serving ps, logs, shell, cp and rm", "state_dir", cfg.StateDir)
	}
	return err
}

func (s *service) close() {
	for _, closer := range slices.Backward(s.closers) {
		closer()
	}
	s.closers = nil
}

// run serves until ctx ends or a part fails, and then drains.
func (s *service) run(ctx context.Context) error {
	// Each of these outlasts the one before it.
	serving, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	partsLife, endParts := context.WithCancel(context.WithoutCancel(ctx))
	workerLife, endWorker := context.WithCancel(context.WithoutCancel(ctx))
	var core, parts errgroup.Group
	launch := func(life context.Context, group *errgroup.Group, run func(context.Context) error) {
		group.Go(func() error {
			err := run(life)
			if err != nil {
				stop(err)
			}
			return err
		})
	}
	launch(workerLife, &core, s.worker.Run)
	listing, cancel := context.WithTimeout(serving, toolsWait)
	defer cancel()
	s.worker.AwaitTools(listing)
	for _, part := range s.parts {
		launch(partsLife, &parts, part.run)
	}
	s.started.Store(true)
	_, _ = daemon.SdNotify(false, daemon.SdNotifyReady) // there may be no systemd
	s.log.Info("ready")

	<-serving.Done()
	// However long the drain is set to be, systemd waits for it, and for the last results to be delivered.
	patience := time.Duration(s.drain.Load()) + time.Minute
	_, _ = daemon.SdNotify(false, fmt.Sprintf("%s\nEXTEND_TIMEOUT_USEC=%d", daemon.SdNotifyStopping, patience.Microseconds()))
	grace, cancel := context.WithTimeout(workerLife, time.Duration(s.drain.Load()))
	defer cancel()
	s.worker.Drain(grace)
	endParts()
	err := parts.Wait()
	endWorker()
	return errors.Join(err, core.Wait())
}

// reload applies all of a new config, or none of it.
func (s *service) reload(ctx context.Context, cfg *config.Config) error {
	var applies []func()
	for _, part := range s.parts {
		if part.reload != nil {
			apply, err := part.reload(cfg)
			if err != nil {
				return err
			}
			applies = append(applies, apply)
		}
	}
	settings, err := workerSettings(cfg)
	if err == nil {
		err = s.worker.Reload(ctx, settings)
	}
	if err != nil {
		return fmt.Errorf("worker: %w", err)
	}
	for _, apply := range applies {
		apply()
	}
	s.drain.Store(int64(cfg.Drain))
	return nil
}
