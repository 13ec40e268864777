//go:build linux

package main

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/envworker/envworker/internal/audit"
	"github.com/envworker/envworker/internal/config"
	"github.com/envworker/envworker/internal/worker"
	"github.com/envworker/envworker/sandbox"
)

func runtimeSettings(cfg *config.Config) sandbox.Config {
	return sandbox.Config{StateDir: string(cfg.StateDir), Address: string(cfg.Containerd.Address), MaxMemory: int64(cfg.MaxMemory)}
}

// workerSettings reads the secrets and files that the config names, as they are now.
func workerSettings(cfg *config.Config) (settings worker.Config, err error) {
	times := cfg.Lifecycle
	settings = worker.Config{
		Runtime:     runtimeSettings(cfg),
		Pull:        sandbox.PullOptions{Registries: map[string]sandbox.Registry{}, Progress: pullProgress()},
		MaxSessions: int(cfg.MaxSessions), DiskReserve: int64(cfg.DiskReserve), DisabledTools: cfg.DisabledTools,
		Lifecycle: worker.Lifecycle{
			FreezeAfter: time.Duration(times.FreezeAfter), MaxBackground: time.Duration(times.MaxBackground), StopAfter: time.Duration(times.StopAfter),
			DeleteAfter: time.Duration(times.DeleteAfter), DeleteEndedAfter: time.Duration(times.DeleteEndedAfter),
		},
		Audit: audit.Config{
			File:    cmp.Or(string(cfg.Audit.File), filepath.Join(string(cfg.StateDir), "audit.jsonl")),
			MaxSize: int64(cfg.Audit.MaxSize), MaxFiles: int(cfg.Audit.MaxFiles), Stdout: cfg.Audit.Stdout,
		},
		Profiles: map[string]worker.Profile{},
		Secrets:  cfg.SecretValues(),
	}
	for _, variable := range []string{"ANTHROPIC_ENVIRONMENT_KEY", "ANTHROPIC_API_KEY", config.LinkTokenVariable, config.APITokenVariable} {
		settings.Secrets = append(settings.Secrets, strings.Fields(os.Getenv(variable))...)
	}
	profiles := map[string]config.Sandbox{worker.DefaultProfile: cfg.Sandbox}
	maps.Copy(profiles, cfg.Profiles)
	for name, section := range profiles {
		if settings.Profiles[name], err = profileSettings(section); err != nil {
			return settings, fmt.Errorf("profile %s: %w", name, err)
		}
	}
	for host, section := range cfg.Registries {
		registry := sandbox.Registry{Mirrors: section.Mirrors, Username: section.Username, PlainHTTP: section.PlainHTTP}
		if registry.Password, err = section.Password.Read(); err == nil {
			registry.TLS, err = section.TLS.Load()
		}
		if err != nil {
			return settings, fmt.Errorf("registries.%s: %w", host, err)
		}
		settings.Pull.Registries[host] = registry
	}
	if settings.Search, err = cfg.WebSearch.Searcher(); err != nil {
		return settings, err
	}
	if settings.Store, err = cfg.WorkspaceStore.Store(); err != nil {
		return settings, err
	}
	settings.MCPServers, err = cfg.MCP()
	return settings, err
}

func profileSettings(section config.Sandbox) (profile worker.Profile, err error) {
	profile = worker.Profile{
		Image: string(section.Image), Warm: section.Warm, Setup: section.Setup, MCPTools: section.MCPTools,
		Spec: sandbox.Spec{Runtime: section.Runtime, Memory: int64(section.Memory), CPUs: section.CPUs, PIDs: section.PIDs,
			DiskSize: int64(section.Disk), Mounts: map[string]string{}},
	}
	for _, name := range slices.Sorted(maps.Keys(section.Env)) {
		profile.Spec.Env = append(profile.Spec.Env, string(name)+"="+section.Env[name])
	}
	for inside, host := range section.Mounts {
		if host == "" { // a profile has taken it away
			continue
		}
		if _, err := os.Stat(string(host)); err != nil {
			return profile, fmt.Errorf("mounts: %w", err)
		}
		profile.Spec.Mounts[string(inside)] = string(host)
	}
	profile.Gate, err = section.Gate()
	return profile, err
}
