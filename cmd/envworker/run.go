//go:build linux

package main

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/envworker/envworker/internal/config"
)

func runCommand(g *globals) *cobra.Command {
	command := &cobra.Command{
		Use:   "run",
		Short: "Run the worker, for Managed Agents, a link, or both",
		Long: "Run the worker, for Managed Agents, a link, or both, by what is configured.\n\n" +
			"SIGTERM drains it and leaves the sandboxes for the next start. A second signal stops it at once.\n" +
			"SIGHUP reloads the config, with its keys and certificates.",
		Args: cobra.NoArgs,
	}
	var antFlags managedFlags
	antFlags.add(command.Flags())
	command.RunE = func(command *cobra.Command, _ []string) error {
		cfg, err := g.load()
		if err != nil {
			return err
		}
		ctx, impatient := signals(command.Context())
		context.AfterFunc(ctx, func() { g.log.Info("a second signal stops at once") })
		// This is as safe as a crash, which the next start recovers from.
		context.AfterFunc(impatient, func() { os.Exit(int(interrupted)) })
		signal.Notify(make(chan os.Signal, 1), syscall.SIGHUP, syscall.SIGPIPE) // neither may end the process

		environment, err := antFlags.resolve(ctx, cfg.Managed)
		if err != nil {
			return err
		}
		if environment == nil && !cfg.Link.IsSet() {
			return errors.New("there is nothing to serve: set link.url or ENVWORKER_LINK_URL for a hub, or ANTHROPIC_ENVIRONMENT_ID and " +
				"ANTHROPIC_ENVIRONMENT_KEY for Managed Agents; to try it without either, use envworker dev")
		}
		s, err := openService(ctx, g, cfg)
		if err != nil {
			return err
		}
		defer s.close()
		if err := s.addLink(cfg.Link); err != nil {
			return err
		}
		if err := s.addManaged(ctx, &antFlags, environment); err != nil {
			return err
		}
		g.reloadOnHangup(ctx, func(cfg *config.Config) error { return s.reload(ctx, cfg) })
		return s.run(ctx)
	}
	return command
}
