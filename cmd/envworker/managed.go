//go:build linux

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"golang.org/x/net/http/httpguts"

	"github.com/envworker/envworker/internal/config"
	"github.com/envworker/envworker/internal/managed"
	"github.com/envworker/envworker/tools"
)

// managedFlags are those of `ant beta:worker poll`.
type managedFlags struct {
	environmentID, key, workerID, baseURL string
	maxIdle                               time.Duration
}

const onePerItem = "belongs to `ant beta:worker run`, which serves one item. envworker polls for items itself, " +
	"and gives each session a sandbox: set only the environment's ID and key"

func (m *managedFlags) add(flags *pflag.FlagSet) {
	flags.StringVar(&m.environmentID, "environment-id", "", "the Managed Agents environment to serve (default $ANTHROPIC_ENVIRONMENT_ID)")
	flags.StringVar(&m.key, "environment-key", "", "its key (default managed.key in the config, or $ANTHROPIC_ENVIRONMENT_KEY)")
	flags.StringVar(&m.workerID, "worker-id", "", "this worker's name in the queue (default $ANTHROPIC_WORKER_ID, or one made from the host's)")
	flags.StringVar(&m.baseURL, "base-url", "", "the API's address (default $ANTHROPIC_BASE_URL, or Anthropic's)")
	flags.DurationVar(&m.maxIdle, "max-idle", time.Minute, "how long to keep a work item after its turn has ended; 0 for no limit")

	retire := func(name, advice string, harmless func(value string) bool) {
		flags.Func(name, "", func(value string) error {
			if harmless != nil && harmless(value) {
				return nil
			}
			return errors.New(advice)
		})
		flags.Lookup(name).Hidden = true
	}
	retire("workdir", "each session works in /workspace, in a sandbox of its own. Leave it out; "+
		"to give sessions files from this host, use sandbox.mounts or sandbox.setup in the config",
		func(dir string) bool { return path.Clean(dir) == tools.Workspace })
	retire("on-work", "envworker starts a sandbox for each session itself. Leave it out; "+
		"choose the image with sandbox.image in the config, and prepare a session with sandbox.setup",
		func(script string) bool { return script == "" || script == "in-process" })
	retire("unrestricted-paths", "file tools already reach everything in the sandbox, and nothing outside it. Leave it out; "+
		"to show sessions a directory of this host, use sandbox.mounts in the config", nil)
	flags.Lookup("unrestricted-paths").NoOptDefVal = "true"
	for _, name := range []string{"session-id", "work-id", "work-secret-file"} {
		retire(name, "it "+onePerItem, nil)
	}
}

// resolve returns the driver's config, with a key that the service does not refuse, or nil if no environment is named.
func (m *managedFlags) resolve(ctx context.Context, cfg config.Managed) (*managed.Config, error) {
	setting := func(variable string, given ...string) string {
		return strings.TrimSpace(cmp.Or(append(given, os.Getenv(variable))...))
	}
	keyInConfig, err := cfg.Key.Read()
	if err != nil {
		return nil, err
	}
	c := &managed.Config{
		EnvironmentID: setting("ANTHROPIC_ENVIRONMENT_ID", m.environmentID), Key: setting("ANTHROPIC_ENVIRONMENT_KEY", m.key, keyInConfig),
		WorkerID: setting("ANTHROPIC_WORKER_ID", m.workerID), BaseURL: setting("ANTHROPIC_BASE_URL", m.baseURL),
		MaxIdle: m.maxIdle, MemorySync: time.Duration(cfg.MemorySync), RecheckAfter: time.Duration(cfg.RecheckAfter),
	}
	for _, variable := range []string{"ANTHROPIC_SESSION_ID", "ANTHROPIC_WORK_ID", "ANTHROPIC_WORK_SECRET", "ANTHROPIC_WORK_SECRET_FILE"} {
		if setting(variable) != "" {
			return nil, fmt.Errorf("%s %s", variable, onePerItem)
		}
	}
	address, err := url.Parse(c.BaseURL)
	switch {
	case c.EnvironmentID == "" && c.Key == "":
		return nil, nil
	case c.EnvironmentID == "":
		return nil, errors.New("there is an environment key but no environment: set ANTHROPIC_ENVIRONMENT_ID or --environment-id")
	case c.Key == "":
		return nil, errors.New("the environment needs its key: set ANTHROPIC_ENVIRONMENT_KEY, or managed.key in the config")
	case !httpguts.ValidHeaderFieldValue(c.Key) || !httpguts.ValidHeaderFieldValue(c.WorkerID):
		return nil, errors.New("the environment key and the worker's ID must each be one line of text")
	case c.BaseURL != "" && (err != nil || address.Host == "" || address.Scheme != "https" && address.Scheme != "http"):
		return nil, errors.New("the base URL must be like https://api.anthropic.com: check ANTHROPIC_BASE_URL or --base-url")
	case c.MaxIdle < 0:
		return nil, errors.New("--max-idle must not be negative")
	}
	if err := tools.CheckID("the environment ID", c.EnvironmentID); err != nil {
		return nil, err
	}
	return c, c.Check(ctx)
}

// addManaged has the service serve an environment, if one is named.
func (s *service) addManaged(ctx context.Context, flags *managedFlags, settings *managed.Config) error {
	if settings == nil {
		return nil
	}
	driver, err := managed.New(*settings, s.worker, s.log)
	if err != nil {
		return err
	}
	s.parts = append(s.parts, part{run: driver.Run, ready: driver.Ready, queueDepth: driver.QueueDepth, reload: func(cfg *config.Config) (func(), error) {
		fresh, err := flags.resolve(ctx, cfg.Managed)
		if err != nil {
			return nil, err
		}
		if fresh.MemorySync != settings.MemorySync || fresh.RecheckAfter != settings.RecheckAfter {
			return nil, errors.New("a change to managed.memory_sync or managed.recheck_after needs a restart")
		}
		return func() { driver.SetKey(fresh.Key) }, nil
	}})
	return nil
}
