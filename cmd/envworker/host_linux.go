package main

import "github.com/spf13/cobra"

// hostCommands are the commands that need sandboxes on this host.
func hostCommands(_ *globals) []*cobra.Command {
	return []*cobra.Command{}
}
