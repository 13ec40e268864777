//go:build linux

package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/envworker/envworker/internal/worker"
	"github.com/envworker/envworker/sandbox"
)

func purgeCommand(g *globals) *cobra.Command {
	var yes, keepFiles bool
	command := &cobra.Command{
		Use:   "purge --yes",
		Short: "Remove every session, sandbox, mount and daemon that the state directory owns",
		Long: "Remove every session with its files, and every sandbox, image, mount and daemon that the state directory owns.\n" +
			"The worker must be stopped. The audit log and the workspace store stay.",
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			cfg, err := g.load()
			if err != nil {
				return err
			}
			if !yes && !keepFiles {
				return fmt.Errorf("this deletes the files of every session in %s; add --yes to go ahead", cfg.StateDir)
			}
			// A mistyped state_dir must not cost another program its files.
			if _, err := os.Stat(filepath.Join(string(cfg.StateDir), "version")); errors.Is(err, fs.ErrNotExist) {
				fmt.Fprintf(command.OutOrStdout(), "%s holds no worker's state\n", cfg.StateDir)
				return nil
			}
			if keepFiles {
				return sandbox.Halt(command.Context(), runtimeSettings(cfg))
			}
			return worker.Purge(command.Context(), runtimeSettings(cfg))
		},
	}
	command.Flags().BoolVar(&yes, "yes", false, "go ahead")
	command.Flags().BoolVar(&keepFiles, "keep-files", false, "only end the sandboxes, as a restart of the host would; needs no --yes")
	return command
}
