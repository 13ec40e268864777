package main

import (
	"cmp"

	"github.com/spf13/cobra"

	"github.com/envworker/envworker/internal/config"
	"github.com/envworker/envworker/internal/hub"
)

// hubFlags override the config's hub section.
type hubFlags struct {
	listen         string
	allowPlaintext bool
}

func (f *hubFlags) add(command *cobra.Command) {
	command.Flags().StringVar(&f.listen, "listen", "", "the `ADDRESS` to listen on (default hub.listen, or "+hub.DefaultAddress+")")
	command.Flags().BoolVar(&f.allowPlaintext, "allow-plaintext", false, "listen beyond loopback without TLS, as behind a proxy that ends it")
}

func (f *hubFlags) server(section config.Hub) (hub.Config, error) {
	section.Listen = cmp.Or(f.listen, section.Listen)
	section.AllowPlaintext = section.AllowPlaintext || f.allowPlaintext
	return section.Server()
}

func hubCommand(g *globals) *cobra.Command {
	var flags hubFlags
	command := &cobra.Command{
		Use:   "hub",
		Short: "Run the control plane that agents call and workers dial",
		Long: "Run the control plane that agents call and workers dial.\n\n" +
			"It needs two tokens: " + config.APITokenVariable + " for agents and " + config.LinkTokenVariable + " for workers.\n" +
			"SIGHUP reloads the config, with its tokens and certificate.",
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			cfg, err := g.load()
			if err != nil {
				return err
			}
			settings, err := flags.server(cfg.Hub)
			if err != nil {
				return err
			}
			server, err := hub.Listen(settings, g.log)
			if err != nil {
				return err
			}
			ctx, _ := signals(command.Context())
			g.reloadOnHangup(ctx, func(cfg *config.Config) error {
				settings, err := flags.server(cfg.Hub)
				if err != nil {
					return err
				}
				return server.Reload(settings)
			})
			g.log.Info("hub listening", "url", server.URL())
			return server.Run(ctx)
		},
	}
	flags.add(command)
	return command
}
