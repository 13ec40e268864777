//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/envworker/envworker/internal/admin"
	"github.com/envworker/envworker/internal/printable"
	"github.com/envworker/envworker/internal/transfer"
	"github.com/envworker/envworker/tools"
)

func cpCommand(o *operator) *cobra.Command {
	return &cobra.Command{
		Use:   "cp SOURCE DESTINATION",
		Short: "Copy a file or directory into or out of a session",
		Long: "Copy a file or directory into or out of a session, as cp -R would.\n\n" +
			"A path in a session is SESSION:PATH, and starts at /workspace unless it is absolute. " +
			"Write a local path that has a colon as ./a:b. In place of the local path, - is a tar stream.",
		Example: "  envworker cp data.csv SESSION:\n  envworker cp SESSION:out ./results\n  envworker cp SESSION: - | gzip >workspace.tar.gz",
		Args:    cobra.ExactArgs(2),
		ValidArgsFunction: func(_ *cobra.Command, args []string, prefix string) ([]cobra.Completion, cobra.ShellCompDirective) {
			if ids := o.suggest(nil, prefix, ":"); len(ids) > 0 && (len(args) == 0 || !strings.Contains(args[0], ":")) {
				return ids, cobra.ShellCompDirectiveNoSpace
			}
			return nil, cobra.ShellCompDirectiveDefault
		},
		RunE: o.run(func(ctx context.Context, client admin.Client, args []string) error {
			// The first signal lets the copy remove a file that it has half written.
			ctx, stop := signal.NotifyContext(ctx, syscall.SIGINT, syscall.SIGTERM)
			defer stop()
			context.AfterFunc(ctx, stop)
			if err := copyFiles(ctx, client, args[0], args[1]); err != nil {
				return errors.New(printable.Line(err.Error())) // it may hold names from the sandbox
			}
			return nil
		}),
	}
}

func copyFiles(ctx context.Context, client admin.Client, source, destination string) error {
	dir, err := syscall.Getwd() // os.Getwd may give a path with links, in which .. leads elsewhere
	if err != nil {
		return err
	}
	inSessions := 0
	place := func(arg string) transfer.Place {
		if session, path, ok := strings.Cut(arg, ":"); ok && tools.CheckID("session ID", session) == nil {
			inSessions++
			return transfer.InSandbox(client.Files(session, source+" to "+destination), path)
		}
		return transfer.Place{Tree: transfer.Local{}, Dir: dir, Path: arg}
	}
	from, to := place(source), place(destination)
	switch {
	case source == "" || destination == "":
		return errors.New("a path is empty")
	case inSessions != 1:
		return errors.New("one path must be in a session, as SESSION:PATH, and the other on this host (write a:b as ./a:b)")
	case destination == "-" && term.IsTerminal(int(os.Stdout.Fd())), source == "-" && term.IsTerminal(int(os.Stdin.Fd())):
		return errors.New("- is a tar stream, so redirect it or use a pipe")
	case destination == "-":
		return transfer.Export(ctx, os.Stdout, from)
	}
	var progress transfer.Progress
	defer showProgress(&progress)()
	if source == "-" {
		return transfer.Import(ctx, os.Stdin, to, &progress)
	}
	return transfer.Copy(ctx, from, to, &progress)
}

// showProgress keeps a line on the terminal, if there is one, until stop is called.
func showProgress(progress *transfer.Progress) (stop func()) {
	if !term.IsTerminal(int(os.Stderr.Fd())) {
		return func() {}
	}
	const clearLine = "\r\x1b[K"
	done := make(chan struct{})
	var showing sync.WaitGroup
	showing.Go(func() {
		for ticks := time.Tick(250 * time.Millisecond); ; {
			select {
			case <-ticks:
				fmt.Fprintf(os.Stderr, "%s%d files, %s", clearLine, progress.Entries.Load(), humanize.IBytes(uint64(progress.Bytes.Load())))
			case <-done:
				fmt.Fprint(os.Stderr, clearLine)
				return
			}
		}
	})
	return func() {
		close(done)
		showing.Wait()
	}
}
