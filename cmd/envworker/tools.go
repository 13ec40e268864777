package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/envworker/envworker/internal/agenttools"
	"github.com/envworker/envworker/internal/config"
	"github.com/envworker/envworker/internal/declaration"
	"github.com/envworker/envworker/mcpbridge"
	"github.com/envworker/envworker/tools"
)

func toolsCommand(g *globals) *cobra.Command {
	var agentID, profile string
	var check, asJSON bool
	cmd := &cobra.Command{
		Use:   "tools [--sync AGENT_ID | --check AGENT_ID]",
		Short: "Print the agent's tool declarations, or sync them to an agent",
		Long: "Connect to the config's MCP servers, and print the tools list for an agent file. It needs no root and no sandbox.\n" +
			"--sync and --check read ANTHROPIC_API_KEY, so run them on a laptop or in CI, not on the worker's host.",
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			remote := check || cmd.Flags().Changed("sync")
			if len(args) > 0 && (!check || agentID != "") {
				return fmt.Errorf("%q is not expected here; an agent's ID goes after --sync or --check", args[0])
			} else if len(args) > 0 {
				agentID = args[0]
			}
			if remote && (agentID == "" || strings.HasPrefix(agentID, "-")) {
				return errors.New("name the agent: --sync AGENT_ID or --check AGENT_ID")
			} else if remote && asJSON {
				return errors.New("--json is for printing the list; leave it out with --sync and --check")
			}
			cfg, err := g.load()
			if err != nil {
				return err
			}
			if remote && len(cfg.MCPServers) == 0 {
				return errors.New("the config has no mcp_servers; name the worker's file with --config")
			}
			ctx, _ := signals(cmd.Context())
			agent, err := listTools(ctx, g, cfg, profile)
			if err != nil {
				return err
			}
			if !remote {
				return agenttools.Print(cmd.OutOrStdout(), agent.Offered, asJSON)
			}
			agent.ID = agentID
			return syncTools(ctx, cmd.OutOrStdout(), agent, check)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&agentID, "sync", "", "update our tools in the agent `AGENT_ID`, and leave its others alone")
	flags.BoolVar(&check, "check", false, "change nothing, and exit 1 if the agent's tools differ")
	flags.StringVar(&profile, "profile", "", "only the tools that sessions of the profile `NAME` get")
	flags.BoolVar(&asJSON, "json", false, "print JSON in place of YAML")
	return cmd
}

// listTools fails if any server does: a list without its tools would take them from the agent.
func listTools(ctx context.Context, g *globals, cfg *config.Config, profile string) (agent agenttools.Agent, err error) {
	sandbox, known := cfg.Profiles[profile]
	if profile == "" {
		sandbox = cfg.Sandbox
	} else if !known {
		return agent, fmt.Errorf("there is no profile %q; the config has %v", profile, slices.Sorted(maps.Keys(cfg.Profiles)))
	}
	servers, err := cfg.MCP()
	if err != nil {
		return agent, err
	}
	bridge, err := mcpbridge.New(servers, g.log)
	if err != nil {
		return agent, err
	}
	offered, err := bridge.List(ctx)
	agent.Offered = slices.DeleteFunc(offered, func(tool tools.Definition) bool {
		return declaration.Matches(cfg.DisabledTools, tool.Name) || !bridge.Selects(sandbox.MCPTools, tool.Name)
	})
	agent.Owns = func(name string) bool {
		_, ours := bridge.ServerOf(name)
		return ours
	}
	return agent, err
}

func syncTools(ctx context.Context, out io.Writer, agent agenttools.Agent, check bool) error {
	do := agent.Sync
	if check {
		do = agent.Check
	}
	differences, err := do(ctx)
	if err != nil {
		return err
	}
	for _, difference := range differences {
		fmt.Fprintln(out, difference)
	}
	switch {
	case len(differences) == 0:
		fmt.Fprintf(out, "%s is up to date\n", agent.ID)
	case check:
		return fmt.Errorf("%s has drifted; update it with --sync", agent.ID)
	default:
		fmt.Fprintf(out, "updated %s; sessions that have begun keep the tools they had\n", agent.ID)
	}
	return nil
}
