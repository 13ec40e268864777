package main

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/envworker/envworker/internal/config"
)

// globals are the flags that every command takes.
type globals struct {
	configPath string
	logFormat  string
	verbose    bool
	log        *slog.Logger // set before a command runs
}

func (g *globals) addFlags(root *cobra.Command) {
	flags := root.PersistentFlags()
	flags.StringVar(&g.configPath, "config", os.Getenv("ENVWORKER_CONFIG"), "the config `FILE` (default $ENVWORKER_CONFIG, or "+config.DefaultPath+" if it exists)")
	flags.StringVar(&g.logFormat, "log-format", "text", "text or json")
	flags.BoolVar(&g.verbose, "verbose", false, "log details")
	root.PersistentPreRunE = func(*cobra.Command, []string) error {
		options := &slog.HandlerOptions{}
		if g.verbose {
			options.Level = slog.LevelDebug
		}
		switch g.logFormat {
		case "text":
			g.log = slog.New(slog.NewTextHandler(os.Stderr, options))
		case "json":
			g.log = slog.New(slog.NewJSONHandler(os.Stderr, options))
		default:
			return fmt.Errorf("--log-format is text or json, not %q", g.logFormat)
		}
		slog.SetDefault(g.log)
		return nil
	}
}

func (g *globals) load() (*config.Config, error) { return config.Load(g.configPath) }

// signals returns a context that the first SIGTERM or SIGINT ends, and one that the second ends.
func signals(parent context.Context) (first, second context.Context) {
	first, endFirst := context.WithCancel(parent)
	second, endSecond := context.WithCancel(parent)
	received := make(chan os.Signal, 2)
	signal.Notify(received, syscall.SIGTERM, syscall.SIGINT)
	go func() {
		<-received
		endFirst()
		<-received
		endSecond()
		signal.Stop(received)
	}()
	return first, second
}

// cleanUpOnSignal is for a command that has something to undo. No signal to stop ends the process: it ends the context.
// SIGPIPE ends neither, since a write to any socket can raise it, and the write fails by itself.
func cleanUpOnSignal(parent context.Context) context.Context {
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	ctx, _ := signal.NotifyContext(parent, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	return ctx
}

// reloadOnHangup gives apply the config afresh at each SIGHUP, until ctx ends. If the file or apply fails, the old
// config stays. It returns at once.
func (g *globals) reloadOnHangup(ctx context.Context, apply func(*config.Config) error) {
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	go func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-hangups:
			}
			cfg, err := g.load()
			if err == nil {
				err = apply(cfg)
			}
			if err != nil {
				g.log.Error("reload failed; keeping the old config", "error", err)
			} else {
				g.log.Info("reloaded")
			}
		}
	}()
}
