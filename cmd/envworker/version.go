package main

import (
	"fmt"
	"runtime"

	"github.com/spf13/cobra"

	"github.com/envworker/envworker/internal/version"
)

func versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "version",
		Short: "Print the version",
		Args:  cobra.NoArgs,
		Run: func(*cobra.Command, []string) {
			fmt.Printf("envworker %s %s/%s\n", version.Version, runtime.GOOS, runtime.GOARCH)
		},
	}
}
