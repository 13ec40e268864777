//go:build linux

package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path/filepath"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/envworker/envworker/internal/doctor"
	"github.com/envworker/envworker/internal/worker"
	"github.com/envworker/envworker/sandbox"
)

// diagnosis is doctor's output. Sizes are in bytes.
type diagnosis struct {
	Findings []doctor.Finding `json:"findings"`
	Memory   usage            `json:"memory"`
	Disk     usage            `json:"disk"`
}

// usage is the most of something that a config can take.
type usage struct {
	Session int64 `json:"session"` // of the largest profile
	Awake   int64 `json:"awake"`   // max_sessions of those
	Total   int64 `json:"total"`   // the cap on all sessions together
}

func doctorCommand(g *globals) *cobra.Command {
	var asJSON bool
	command := &cobra.Command{
		Use:   "doctor",
		Short: "Prove that this host can enforce every limit",
		Long: "Start real sandboxes with the config's image and runtime, and prove each limit and each kind of isolation.\n" +
			"Then print the most memory and disk that the config can use. It leaves nothing behind, and can run beside a worker.",
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) (err error) {
			ctx := cleanUpOnSignal(command.Context())
			cfg, err := g.load()
			if err != nil {
				return err
			}
			stateDir := string(cfg.StateDir)
			remove, err := useTemporaryState(ctx, g, cfg)
			if err != nil {
				return err
			}
			defer func() { err = errors.Join(err, remove()) }()
			settings, err := workerSettings(cfg)
			if err != nil {
				return err
			}
			out, text := command.OutOrStdout(), command.OutOrStdout()
			if asJSON {
				text = io.Discard
			}
			result, healthy := diagnose(settings, stateDir), true
			doctor.Examine(ctx, settings, g.log, func(finding doctor.Finding) {
				result.Findings, healthy = append(result.Findings, finding), healthy && finding.OK
				printFinding(text, finding)
			})
			if ctx.Err() != nil {
				return interrupted
			}
			size := func(bytes int64) string { return humanize.IBytes(uint64(bytes)) }
			fmt.Fprintf(text, "\nMemory: up to %s a session, or %s for %d that are awake. All sandboxes together are held to %s (max_memory).\n",
				size(result.Memory.Session), size(result.Memory.Awake), settings.MaxSessions, size(result.Memory.Total))
			fmt.Fprintf(text, "Disk: up to %s a session, or %s for %d. All kept sessions together can take %s more (free in %s, less disk_reserve).\n",
				size(result.Disk.Session), size(result.Disk.Awake), settings.MaxSessions, size(result.Disk.Total), stateDir)
			if asJSON {
				err = json.NewEncoder(out).Encode(result)
			}
			if err == nil && !healthy {
				return exitCode(1)
			}
			return err
		},
	}
	command.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return command
}

func printFinding(w io.Writer, finding doctor.Finding) {
	if finding.OK {
		fmt.Fprintln(w, "ok    "+finding.Check)
		return
	}
	fmt.Fprintf(w, "FAIL  %s\n      %s\n", finding.Check, finding.Problem)
	if finding.Fix != "" {
		fmt.Fprintln(w, "      Fix: "+finding.Fix)
	}
}

// diagnose works out the most that the config can use.
func diagnose(settings worker.Config, stateDir string) (d diagnosis) {
	for _, profile := range settings.Profiles {
		d.Memory.Session, d.Disk.Session = max(d.Memory.Session, profile.Spec.Memory), max(d.Disk.Session, profile.Spec.DiskSize)
	}
	d.Memory.Awake, d.Disk.Awake = d.Memory.Session*int64(settings.MaxSessions), d.Disk.Session*int64(settings.MaxSessions)
	d.Memory.Total = sandbox.MemoryCap(settings.Runtime.MaxMemory)
	var stat unix.Statfs_t
	for unix.Statfs(stateDir, &stat) != nil && stateDir != filepath.Dir(stateDir) { // it may not have been made yet
		stateDir = filepath.Dir(stateDir)
	}
	d.Disk.Total = max(int64(stat.Bavail)*stat.Bsize-settings.DiskReserve, 0)
	return d
}
