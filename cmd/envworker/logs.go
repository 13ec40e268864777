//go:build linux

package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/envworker/envworker/internal/admin"
	"github.com/envworker/envworker/internal/audit"
	"github.com/envworker/envworker/tools"
)

func logsCommand(o *operator) *cobra.Command {
	var follow, asJSON bool
	command := &cobra.Command{
		Use:               "logs [SESSION]",
		Short:             "Show what a session did, or all sessions, from the audit log",
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: o.completeOneSession,
		RunE: o.run(func(ctx context.Context, client admin.Client, args []string) error {
			var session string
			if len(args) > 0 {
				session = args[0]
				if err := tools.CheckID("session ID", session); err != nil {
					return err
				}
			}
			return client.Logs(ctx, session, follow, func(line []byte) (err error) {
				var entry audit.Entry
				if asJSON {
					_, err = os.Stdout.Write(line)
				} else if err = json.Unmarshal(line, &entry); err == nil {
					_, err = fmt.Print(entry.Readable(session == ""))
				}
				return err
			})
		}),
	}
	command.Flags().BoolVarP(&follow, "follow", "f", false, "go on showing what happens")
	command.Flags().BoolVar(&asJSON, "json", false, "print the audit log's own lines")
	return command
}
