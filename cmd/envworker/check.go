package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/envworker/envworker/internal/config"
	"github.com/envworker/envworker/internal/toolset"
)

func checkCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:   "check [FILE]",
		Short: "Validate the config, or the tools in an agent file",
		Long: "Validate the worker's config, or the tools in an agent file (YAML or JSON), and list every problem with its position.\n" +
			"FILE's keys show which it is. Without FILE it is the config, and - is standard input.\n" +
			"Nothing is contacted, and no secret is read.",
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			name := cmp.Or(g.configPath, config.DefaultPath)
			if len(args) > 0 {
				name = args[0]
			}
			data, err := readChecked(name, cmd.InOrStdin())
			if errors.Is(err, os.ErrNotExist) && len(args) == 0 && g.configPath == "" {
				fmt.Fprintf(cmd.OutOrStdout(), "%s does not exist, so the defaults apply\n", name)
				return nil
			} else if err != nil {
				return err
			}
			what, problems := check(name, data, len(args) > 0)
			if problems != nil {
				fmt.Fprintln(cmd.ErrOrStderr(), problems)
				return exitCode(1)
			}
			fmt.Fprintf(cmd.OutOrStdout(), "%s: %s\n", name, what)
			return nil
		},
	}
}

func readChecked(name string, from io.Reader) ([]byte, error) {
	if name != "-" {
		file, err := os.Open(name)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		from = file
	}
	data, err := io.ReadAll(io.LimitReader(from, toolset.MaxBytes+1))
	if len(data) > toolset.MaxBytes {
		return nil, fmt.Errorf("%s is over %d MiB, which is too large for a config or an agent file", name, toolset.MaxBytes>>20)
	}
	return data, err
}

// check returns what a good file is, or an error with a line for each problem.
func check(name string, data []byte, mayBeAgent bool) (string, error) {
	file, err := toolset.ReadFile(name, data)
	if err != nil {
		return "", err
	}
	if file.IsEmpty() {
		return "an empty file, which as a config leaves the defaults", nil
	}
	if mayBeAgent && file.IsAgent(config.IsKey) {
		entries, err := file.Check()
		return fmt.Sprintf("a valid agent file (entries in tools: %d)", entries), err
	}
	_, err = config.Parse(name, data)
	return "a valid config", err
}
