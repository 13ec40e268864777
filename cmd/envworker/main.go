// Command envworker runs an AI agent's tools in sandboxes inside your network.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"
)

// exitCode ends the process with that status and no message.
type exitCode int

func (c exitCode) Error() string { return fmt.Sprint("exit code ", int(c)) }

func main() {
	var g globals
	root := &cobra.Command{
		Use:           "envworker",
		Short:         "Run an AI agent's tools in sandboxes inside your network",
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	g.addFlags(root)
	root.AddCommand(hostCommands(&g)...)
	root.AddCommand(
		hubCommand(&g),
		callCommand(&g),
		execCommand(&g),
		toolsCommand(&g),
		checkCommand(&g),
		versionCommand(),
	)

	err := root.ExecuteContext(context.Background())
	if code, ok := errors.AsType[exitCode](err); ok {
		os.Exit(int(code))
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "envworker:", err)
		os.Exit(1)
	}
}
