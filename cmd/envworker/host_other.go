//go:build !linux

package main

import (
	"errors"

	"github.com/spf13/cobra"
)

// hostCommands stand in for the commands that need sandboxes, and say where to run them.
func hostCommands(*globals) []*cobra.Command {
	var commands []*cobra.Command
	for _, name := range []string{"run", "dev", "doctor", "purge", "ps", "logs", "shell", "cp", "rm"} {
		commands = append(commands, &cobra.Command{
			Use:                name,
			Short:              "(Linux only)",
			DisableFlagParsing: true,
			RunE: func(*cobra.Command, []string) error {
				return errors.New("sandboxes need Linux; on this system, run `docker compose -f deploy/compose.yaml up` in the repository")
			},
		})
	}
	return commands
}
