//go:build linux

package main

import (
	"context"
	"errors"

	"github.com/envworker/envworker/internal/config"
	"github.com/envworker/envworker/internal/linked"
)

var errLinkSwitched = errors.New("adding or removing link.url needs a restart")

// addLink adds the link's driver, if the config names a control plane.
func (s *service) addLink(section config.Link) error {
	if !section.IsSet() {
		s.parts = append(s.parts, part{run: func(context.Context) error { return nil }, reload: func(cfg *config.Config) (func(), error) {
			if cfg.Link.IsSet() {
				return nil, errLinkSwitched
			}
			return func() {}, nil
		}})
		return nil
	}
	settings, err := section.Client()
	if err != nil {
		return err
	}
	client, err := linked.New(s.worker, settings, s.log)
	if err != nil {
		return err
	}
	s.parts = append(s.parts, part{run: client.Run, ready: client.Ready, reload: func(cfg *config.Config) (func(), error) {
		if !cfg.Link.IsSet() {
			return nil, errLinkSwitched
		}
		settings, err := cfg.Link.Client()
		return func() { _ = client.Reload(settings) }, err // Client has checked it
	}})
	return nil
}
