package main

import (
	"github.com/spf13/cobra"

	"github.com/envworker/envworker/sandbox"
)

// hostCommands are the commands that need sandboxes on this host.
func hostCommands(g *globals) []*cobra.Command {
	sandbox.RunDaemonIfAsked()
	return append([]*cobra.Command{
		runCommand(g),
		devCommand(g),
		doctorCommand(g),
		purgeCommand(g),
	}, operatorCommands(g)...)
}
