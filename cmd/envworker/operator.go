//go:build linux

package main

import (
	"context"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/envworker/envworker/internal/admin"
)

const completionTimeout = 2 * time.Second

// operator is what the commands that look after this host's sessions share.
type operator struct {
	*globals
	stateDir string
}

func operatorCommands(g *globals) []*cobra.Command {
	o := &operator{globals: g}
	commands := []*cobra.Command{psCommand(o), logsCommand(o), shellCommand(o), cpCommand(o), rmCommand(o)}
	for _, command := range commands {
		command.Flags().StringVar(&o.stateDir, "state-dir", "", "the worker's state `DIRECTORY`, in place of the config's")
		_ = command.MarkFlagDirname("state-dir") // the flag exists
	}
	return commands
}

func (o *operator) client() (admin.Client, error) {
	if o.stateDir != "" {
		dir, err := filepath.Abs(o.stateDir)
		return admin.Client{StateDir: dir}, err
	}
	cfg, err := o.load()
	if err != nil {
		return admin.Client{}, err
	}
	return admin.Client{StateDir: string(cfg.StateDir)}, nil
}

// run adapts a command's body for cobra.
func (o *operator) run(body func(context.Context, admin.Client, []string) error) func(*cobra.Command, []string) error {
	return func(command *cobra.Command, args []string) error {
		client, err := o.client()
		if err != nil {
			return err
		}
		return body(command.Context(), client, args)
	}
}

// suggest returns the IDs that start with prefix and are not among args, each followed by suffix.
func (o *operator) suggest(args []string, prefix, suffix string) (ids []cobra.Completion) {
	ctx, cancel := context.WithTimeout(context.Background(), completionTimeout)
	defer cancel()
	client, err := o.client()
	if err != nil {
		return nil
	}
	sessions, _ := client.Suggest(ctx) // the command itself will say what is wrong
	for _, s := range sessions {
		if strings.HasPrefix(s.ID, prefix) && !slices.Contains(args, s.ID) {
			ids = append(ids, cobra.CompletionWithDesc(s.ID+suffix, s.State+", "+s.Profile))
		}
	}
	return ids
}

func (o *operator) completeOneSession(_ *cobra.Command, args []string, prefix string) ([]cobra.Completion, cobra.ShellCompDirective) {
	if len(args) > 0 {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	return o.suggest(nil, prefix, ""), cobra.ShellCompDirectiveNoFileComp
}
