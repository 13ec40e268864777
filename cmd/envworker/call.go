package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/envworker/envworker/internal/config"
	"github.com/envworker/envworker/internal/hub"
	"github.com/envworker/envworker/internal/printable"
	"github.com/envworker/envworker/link"
	"github.com/envworker/envworker/tools"
)

const (
	// tidyTimeout bounds cancelling a call and deleting a session of our own.
	tidyTimeout = 30 * time.Second
	// interrupted is a shell's status for a command that SIGINT ended.
	interrupted = exitCode(130)
)

// callFlags say where call and exec send their one call.
type callFlags struct {
	url, caFile, session string
	labels, metadata     map[string]string
}

func (f *callFlags) add(command *cobra.Command) {
	flags := command.Flags()
	flags.StringVar(&f.url, "hub", "", "the hub's `URL` (default $ENVWORKER_HUB_URL, or http://"+hub.DefaultAddress+")")
	flags.StringVar(&f.caFile, "ca-file", "", "a `FILE` of further CAs to trust (default $"+config.CAFileVariable+")")
	flags.StringVar(&f.session, "session", "", "use the session with this `ID`, not a new one that is deleted afterwards")
	flags.StringToStringVar(&f.labels, "label", nil, "a `NAME=VALUE` that the new session's worker must have")
	flags.StringToStringVar(&f.metadata, "metadata", nil, "a `NAME=VALUE` for the new session, such as envworker.profile=data")
	command.MarkFlagsMutuallyExclusive("session", "label")
	command.MarkFlagsMutuallyExclusive("session", "metadata")
}

func (f *callFlags) client(g *globals) (*hub.Client, error) {
	token, err := apiToken(g)
	if err != nil {
		return nil, err
	}
	trust, err := config.TLS{CAFile: config.Path(cmp.Or(f.caFile, os.Getenv(config.CAFileVariable)))}.Load()
	if err != nil {
		return nil, err
	}
	return hub.NewClient(hub.ClientConfig{URL: cmp.Or(f.url, os.Getenv("ENVWORKER_HUB_URL"), "http://"+hub.DefaultAddress), Token: token, TLS: trust})
}

// apiToken reads the config only if the variable is not set, since the config is often root's alone.
func apiToken(g *globals) (string, error) {
	if tokens := strings.Fields(os.Getenv(config.APITokenVariable)); len(tokens) > 0 {
		return tokens[0], nil
	}
	cfg, err := g.load()
	if err == nil {
		var tokens link.Tokens
		if tokens, err = cfg.Hub.APITokens(); len(tokens) > 0 {
			return tokens[0], nil
		}
	}
	return "", errors.Join(errors.New("set "+config.APITokenVariable+" to the hub's API token; `envworker dev` prints one"), err)
}

// call makes one call. An interrupt stops it in the sandbox too.
func (f *callFlags) call(command *cobra.Command, g *globals, call tools.Call) (tools.Result, error) {
	if f.session == "" && command.Flags().Changed("session") {
		return tools.Result{}, errors.New("--session is empty; give an ID, or leave the flag out for a new session")
	}
	client, err := f.client(g)
	if err != nil {
		return tools.Result{}, err
	}
	ctx, impatient := signals(command.Context())
	tidy := func(what string, do func(context.Context) error) {
		ctx, cancel := context.WithTimeout(impatient, tidyTimeout)
		defer cancel()
		if err := do(ctx); err != nil && link.TypeOf(err) != link.NotFound {
			fmt.Fprintf(os.Stderr, "envworker: could not %s: %v\n", what, err)
		}
	}
	session := client.Session(f.session)
	if f.session == "" {
		spec := link.CreateRequest{Metadata: f.metadata, WorkerLabels: f.labels}
		if session, err = client.Create(ctx, spec); ctx.Err() != nil && err != nil {
			return tools.Result{}, interrupted
		} else if err != nil {
			return tools.Result{}, err
		}
		defer tidy("delete the session "+session.ID, session.Delete)
	}
	call.ID = hub.NewCallID()
	result, err := session.Call(ctx, call)
	if err != nil && ctx.Err() != nil {
		tidy("stop the call", func(ctx context.Context) error {
			_, err := session.Cancel(ctx, call.ID)
			return err
		})
		return result, interrupted
	}
	return result, err
}

func callCommand(g *globals) *cobra.Command {
	var flags callFlags
	var asJSON bool
	command := &cobra.Command{
		Use:   "call TOOL [JSON]",
		Short: "Make one tool call through a hub",
		Long:  "Make one tool call through a hub. With - for JSON, the input is read from standard input.\nThe exit code is 1 for an error result.",
		Example: `  envworker call bash '{"command": "uname -a"}'` + "\n" +
			`  envworker call --session "$SESSION" read '{"file_path": "notes.txt"}'`,
		Args: cobra.RangeArgs(1, 2),
		RunE: func(command *cobra.Command, args []string) error {
			input, err := readInput(args[1:])
			if err != nil {
				return err
			}
			result, err := flags.call(command, g, tools.Call{Name: args[0], Input: input})
			if err != nil {
				return err
			}
			if asJSON {
				err = json.NewEncoder(os.Stdout).Encode(result)
			} else {
				err = printOutput(describe(result))
			}
			if err == nil && result.IsError {
				return exitCode(1)
			}
			return err
		},
	}
	flags.add(command)
	command.Flags().BoolVar(&asJSON, "json", false, "print the result as JSON")
	return command
}

func readInput(args []string) (json.RawMessage, error) {
	if len(args) == 0 {
		return json.RawMessage("{}"), nil
	}
	input := []byte(args[0])
	if args[0] == "-" {
		var err error
		if input, err = io.ReadAll(http.MaxBytesReader(nil, os.Stdin, tools.MaxMessageBytes)); err != nil {
			return nil, fmt.Errorf("read the input, of at most %d MiB: %w", tools.MaxMessageBytes>>20, err)
		}
	}
	input = bytes.TrimPrefix(input, []byte("\ufeff"))
	if err := json.Unmarshal(input, new(map[string]json.RawMessage)); err != nil {
		return nil, fmt.Errorf(`the input must be a JSON object, such as '{"command": "ls"}': %w`, err)
	}
	return input, nil
}

// describe returns a result's text, and a line for each block that is not text.
func describe(result tools.Result) string {
	var out strings.Builder
	for _, block := range result.Content {
		text := block.Text
		if block.Source != nil {
			text = fmt.Sprintf("[%s, %d bytes; --json shows the data]", block.Source.MediaType, len(block.Source.Data))
		}
		out.WriteString(strings.TrimSuffix(text, "\n") + "\n")
	}
	return out.String()
}

// printOutput writes what a sandbox printed. A terminal is not sent control characters, which it would obey.
func printOutput(text string) error {
	if term.IsTerminal(int(os.Stdout.Fd())) {
		text = printable.Text(text)
	}
	_, err := io.WriteString(os.Stdout, text)
	return err
}
