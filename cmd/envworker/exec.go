package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/envworker/envworker/tools"
)

func execCommand(g *globals) *cobra.Command {
	var flags callFlags
	var timeout time.Duration
	command := &cobra.Command{
		Use:   "exec [flags] -- COMMAND [ARG...]",
		Short: "Run a command in a sandbox through a hub, and pass on its exit code",
		Long: "Run a command in a sandbox through a hub, and pass on its exit code.\n\n" +
			"Each argument arrives as it is. For pipes and variables, run bash -c. Standard input is empty.",
		Example: "  envworker exec -- uname -a\n  envworker exec -- bash -c 'ls /usr/bin | wc -l'",
		Args:    cobra.MinimumNArgs(1),
		RunE: func(command *cobra.Command, args []string) error {
			if timeout < time.Millisecond || timeout > time.Hour {
				return errors.New("--timeout must be from 1ms to 1h")
			}
			input, err := json.Marshal(struct {
				Command   string `json:"command"`
				TimeoutMS int64  `json:"timeout_ms"`
			}{shellWords(args), timeout.Milliseconds()})
			if err != nil {
				return err
			}
			result, err := flags.call(command, g, tools.Call{Name: "bash", Input: input})
			if err != nil {
				return err
			}
			output, code := splitExitCode(result)
			if err := printOutput(output); err != nil || code == 0 {
				return err
			}
			return exitCode(code)
		},
	}
	flags.add(command)
	command.Flags().DurationVar(&timeout, "timeout", time.Hour, "end the command after this long")
	command.Flags().SetInterspersed(false)
	return command
}

// shellWords quotes each argument for bash, so that none is expanded or split.
func shellWords(args []string) string {
	words := make([]string, len(args))
	for i, arg := range args {
		if utf8.ValidString(arg) {
			words[i] = "'" + strings.ReplaceAll(arg, "'", `'\''`) + "'"
			continue
		}
		// JSON cannot carry these bytes as they are.
		words[i] = "$'" + strings.ReplaceAll(fmt.Sprintf(" % x", arg), " ", `\x`) + "'"
	}
	return strings.Join(words, " ")
}

// splitExitCode returns what a command printed and its exit code. A failure without a code, such as a timeout, is 1.
func splitExitCode(result tools.Result) (output string, code int) {
	const marker = "[exit code "
	output, code = result.Text(), 0
	if result.IsError {
		at := strings.LastIndex(output, marker)
		if at < 0 {
			return describe(result), 1
		}
		var err error
		if code, err = strconv.Atoi(strings.TrimSuffix(output[at+len(marker):], "]")); err != nil || code < 1 || code > 255 {
			return describe(result), 1
		}
		output = output[:at]
	}
	if strings.TrimSpace(output) == tools.NoOutput {
		return "", code
	}
	return output, code
}
