//go:build linux

package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/envworker/envworker/internal/admin"
	"github.com/envworker/envworker/internal/printable"
)

func psCommand(o *operator) *cobra.Command {
	var asJSON bool
	command := &cobra.Command{
		Use:               "ps",
		Short:             "List the sessions on this host",
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: o.run(func(ctx context.Context, client admin.Client, _ []string) error {
			sessions, err := client.Sessions(ctx)
			if err != nil {
				return err
			}
			if !asJSON {
				return printSessions(sessions)
			}
			encoded, err := json.MarshalIndent(sessions, "", "  ")
			if err == nil {
				_, err = fmt.Printf("%s\n", printable.JSON(encoded))
			}
			return err
		}),
	}
	command.Flags().BoolVar(&asJSON, "json", false, "print JSON, with each session's image and metadata")
	return command
}

func printSessions(sessions []admin.Session) error {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "SESSION\tSTATE\tPROFILE\tAGE\tLAST CALL\tCALLS\tMEMORY\tDISK")
	for _, s := range sessions {
		if s.Ended {
			s.State = "ended"
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%d\t%s\t%s\n", s.ID, s.State, s.Profile, age(s.Created), age(s.LastCall), s.Calls,
			humanize.IBytes(uint64(s.MemoryBytes)), humanize.IBytes(uint64(s.DiskBytes)))
	}
	return table.Flush()
}

// age uses the largest unit of which there are at least two.
func age(t time.Time) string {
	const day = 24 * time.Hour
	switch since := max(time.Since(t), 0); {
	case t.IsZero():
		return "-"
	case since >= 2*day:
		return fmt.Sprintf("%dd", since/day)
	case since >= 2*time.Hour:
		return fmt.Sprintf("%dh", since/time.Hour)
	case since >= 2*time.Minute:
		return fmt.Sprintf("%dm", since/time.Minute)
	default:
		return fmt.Sprintf("%ds", since/time.Second)
	}
}
