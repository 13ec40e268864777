//go:build linux

package main

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"

	"github.com/spf13/cobra"

	"github.com/envworker/envworker/internal/config"
	"github.com/envworker/envworker/internal/hub"
	"github.com/envworker/envworker/internal/linked"
	"github.com/envworker/envworker/link"
	"github.com/envworker/envworker/tools"
)

func devCommand(g *globals) *cobra.Command {
	var flags hubFlags
	command := &cobra.Command{
		Use:   "dev",
		Short: "Try envworker: a hub and a worker in one process, which leave nothing behind",
		Long: "Run a hub and a worker in one process, joined by a websocket on loopback. It needs no config, and from one\n" +
			"it takes no state_dir, workspace_store or control plane. Its sessions are deleted when it exits.\n\n" +
			"The tokens are random, unless " + config.APITokenVariable + " and " + config.LinkTokenVariable + " are set.",
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			return dev(cleanUpOnSignal(command.Context()), g, flags)
		},
	}
	flags.add(command)
	return command
}

func dev(ctx context.Context, g *globals, flags hubFlags) (err error) {
	cfg, err := g.load()
	if err != nil {
		return err
	}
	settings, err := flags.server(config.Hub{})
	if err != nil {
		return err
	}
	shownToken := "$" + config.APITokenVariable // the user's own stays out of logs
	if len(settings.APITokens) == 0 {
		shownToken = rand.Text()
		settings.APITokens = link.Tokens{shownToken}
	}
	if len(settings.Link.Tokens) == 0 {
		settings.Link.Tokens = link.Tokens{rand.Text()}
	}
	server, err := hub.Listen(settings, g.log)
	if err != nil {
		return err
	}

	remove, err := useTemporaryState(ctx, g, cfg)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, remove()) }()
	cfg.Drain, cfg.WorkspaceStore = 0, config.WorkspaceStore{} // nothing is to be kept
	s, err := openService(ctx, g, cfg)
	if err != nil && ctx.Err() != nil {
		return interrupted
	} else if err != nil {
		return err
	}
	defer s.close()
	client, err := linked.New(s.worker, link.ClientConfig{
		URL: server.URL(), Token: settings.Link.Tokens[0], Labels: cfg.Link.Labels, AllowPlaintext: true,
		Proxy: func(*http.Request) (*url.URL, error) { return nil, nil },
	}, g.log)
	if err != nil {
		return err
	}
	s.parts = append(s.parts, part{run: server.Run}, part{run: client.Run}, part{run: func(context.Context) error {
		if err := demonstrate(ctx, server.URL(), settings.APITokens[0], shownToken); ctx.Err() == nil {
			return err
		}
		return nil
	}})
	return s.run(ctx)
}

// demonstrate makes one call as an agent would, and then prints how to make more in the same session.
func demonstrate(ctx context.Context, hubURL, token, shownToken string) error {
	client, err := hub.NewClient(hub.ClientConfig{URL: hubURL, Token: token})
	if err != nil {
		return err
	}
	defer client.Close()
	session, err := client.Create(ctx, link.CreateRequest{})
	if err != nil {
		return fmt.Errorf("make a session: %w", err)
	}
	offered, err := session.Tools(ctx, "")
	if err != nil {
		return fmt.Errorf("list the tools: %w", err)
	}
	call := trialCall(offered)
	result, err := session.Call(ctx, call)
	if err == nil && result.IsError {
		err = errors.New(result.Text())
	}
	if err != nil {
		return fmt.Errorf("the first call failed: %w", err)
	}
	return printOutput(fmt.Sprintf(`
A call went through the hub, the websocket and a sandbox:
  %[1]s %[2]s
  %[3]s
Make your own, in another terminal:
  curl %[4]s/calls -H "Authorization: Bearer %[5]s" -d '{"name":"%[1]s","input":%[2]s}'

Or give an MCP client this address, with the same header:
  %[4]s/mcp

For envworker exec, envworker call and the example agent:
  export ENVWORKER_HUB_URL=%[6]s ENVWORKER_API_TOKEN=%[5]s

Ctrl-C stops it and deletes every session.
`, call.Name, call.Input, describe(result), session.URL(), shownToken, hubURL))
}

// trialCall uses bash, unless the config has switched it off.
func trialCall(offered []tools.Definition) tools.Call {
	if slices.ContainsFunc(offered, func(tool tools.Definition) bool { return tool.Name == "bash" }) {
		return hub.BashCall("echo Hello from $PWD")
	}
	return tools.Call{Name: "glob", Input: json.RawMessage(`{"pattern":"*"}`)}
}
