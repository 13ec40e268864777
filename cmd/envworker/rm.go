//go:build linux

package main

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/envworker/envworker/internal/admin"
)

func rmCommand(o *operator) *cobra.Command {
	return &cobra.Command{
		Use:   "rm SESSION...",
		Short: "End sessions on this host, and delete their files",
		Args:  cobra.MinimumNArgs(1),
		ValidArgsFunction: func(_ *cobra.Command, args []string, prefix string) ([]cobra.Completion, cobra.ShellCompDirective) {
			return o.suggest(args, prefix, ""), cobra.ShellCompDirectiveNoFileComp
		},
		RunE: o.run(func(ctx context.Context, client admin.Client, sessions []string) (err error) {
			for _, session := range sessions {
				err = errors.Join(err, client.Remove(ctx, session))
			}
			return err
		}),
	}
}
