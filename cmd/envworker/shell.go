//go:build linux

package main

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/envworker/envworker/internal/admin"
	"github.com/envworker/envworker/internal/guestwire"
)

// endOfInput is Ctrl-D twice, since the first only ends a line that has no newline.
const endOfInput = "\x04\x04"

func shellCommand(o *operator) *cobra.Command {
	return &cobra.Command{
		Use:   "shell SESSION [-- COMMAND [ARG...]]",
		Short: "Open a terminal in a session's sandbox",
		Long: "Open a terminal in a session's sandbox, with bash or a command, and pass on its exit code.\n\n" +
			"It has the agent's user, files, network and limits, but is apart from the agent's shell.",
		Args:              cobra.MinimumNArgs(1),
		ValidArgsFunction: o.completeOneSession,
		RunE: o.run(func(ctx context.Context, client admin.Client, args []string) error {
			ctx = cleanUpOnSignal(ctx) // the terminal must be put back as it was
			sizes := watchSize(ctx)
			spec := guestwire.Terminal{Term: cmp.Or(os.Getenv("TERM"), "xterm"), Size: windowSize(), Command: args[1:]}
			keys := io.MultiReader(os.Stdin, strings.NewReader(endOfInput))
			if stdin := int(os.Stdin.Fd()); term.IsTerminal(stdin) {
				saved, err := term.MakeRaw(stdin)
				if err != nil {
					return err
				}
				defer term.Restore(stdin, saved) //nolint:errcheck // it fails only if the terminal has gone
			} else if len(spec.Command) == 0 {
				return errors.New("standard input is not a terminal; give docker or kubectl exec -it, or put a command after --")
			}
			code, err := client.Shell(ctx, args[0], spec, keys, sizes, os.Stdout)
			if err != nil || code == 0 {
				return err
			}
			return exitCode(code)
		}),
	}
}

func windowSize() guestwire.Size {
	columns, rows, _ := term.GetSize(int(os.Stdin.Fd())) // zero without a terminal
	return guestwire.Size{Rows: uint16(cmp.Or(rows, 24)), Columns: uint16(cmp.Or(columns, 80))}
}

// watchSize sends each new size of the window until ctx ends.
func watchSize(ctx context.Context) <-chan guestwire.Size {
	sizes, changes := make(chan guestwire.Size), make(chan os.Signal, 1)
	signal.Notify(changes, syscall.SIGWINCH)
	go func() {
		for range changes {
			select {
			case sizes <- windowSize():
			case <-ctx.Done():
				return
			}
		}
	}()
	return sizes
}
