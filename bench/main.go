//go:build linux

// Command bench times envworker beside Anthropic's Go worker and Docker, and prints Markdown. Run it with make bench.
package main

import (
	"context"
	"flag"
	"fmt"
	"go/build"
	"os"
	"os/signal"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/mark3labs/mcp-go/server"

	"github.com/envworker/envworker/e2e/rig"
)

const (
	usage = `Usage: make bench ARGS='[flags] [NAME...]'

A name can be a pattern, such as 'grep*', or a group: goals or wide. With none, every job runs.

goals: %s

wide: %s

`
	// asMCPServer is the argument with which a worker starts this program as a stdio server.
	asMCPServer = "serve-mcp"
)

// A job starts what it needs, and adds rows to a table.
type job struct {
	name string
	run  func(*bench)
}

type options struct {
	quick            bool
	tree, glob, grep string
}

// bench is the run of one job. Any failure panics, and ends that job alone.
type bench struct {
	rig.Scope
	options
	ctx         context.Context
	name        string
	goals, wide *table
}

func main() {
	if len(os.Args) == 2 && os.Args[1] == asMCPServer {
		_ = server.ServeStdio(mcpServer()) // the worker reports it
		return
	}
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run() (err error) {
	var o options
	flag.BoolVar(&o.quick, "quick", false, "use one round, few sessions and short pauses, only to see that the jobs work")
	flag.StringVar(&o.tree, "tree", goSource(), "the `directory` that the jobs glob and grep search")
	flag.StringVar(&o.glob, "glob", "**/*_test.go", "the `pattern` of the job glob")
	flag.StringVar(&o.grep, "grep", `func \(\w+ \*Server\) Shutdown`, "the `pattern` of the job grep")
	groups := map[string][]job{"goals": goalJobs, "wide": slices.Concat(toolJobs(), flowJobs)}
	flag.Usage = func() {
		fmt.Fprintf(os.Stderr, usage, names(groups["goals"]), names(groups["wide"]))
		flag.PrintDefaults()
	}
	flag.Parse()
	jobs, err := pick(groups, flag.Args())
	if err != nil {
		return err
	}
	if o.tree, err = filepath.Abs(o.tree); err != nil {
		return err
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	goals, wide := goalsTable(), wideTable()
	var failed []job
	for _, j := range jobs {
		if ctx.Err() != nil || !(&bench{options: o, ctx: ctx, name: j.name, goals: goals, wide: wide}).run(j) {
			failed = append(failed, j)
		}
	}
	printMethod(os.Stdout, o.quick)
	goals.print(os.Stdout)
	wide.print(os.Stdout)
	if len(failed) > 0 {
		return fmt.Errorf("these jobs did not finish: %s", names(failed))
	}
	return nil
}

func goSource(names ...string) string {
	return filepath.Join(build.Default.GOROOT, "src", filepath.Join(names...))
}

func names(jobs []job) string {
	var names []string
	for _, j := range jobs {
		names = append(names, j.name)
	}
	return strings.Join(names, " ")
}

func pick(groups map[string][]job, patterns []string) (picked []job, err error) {
	all := slices.Concat(groups["goals"], groups["wide"])
	if len(patterns) == 0 {
		return all, nil
	}
	for _, pattern := range patterns {
		found := groups[pattern]
		for _, j := range all {
			if match, _ := path.Match(pattern, j.name); match {
				found = append(found, j)
			}
		}
		if len(found) == 0 {
			return nil, fmt.Errorf("no job is named %q; flags go first, and the jobs are: %s", pattern, names(all))
		}
		picked = append(picked, found...)
	}
	return picked, nil
}

// run reports whether the job, and the removal of all that it started, went well.
func (b *bench) run(j job) bool {
	b.Logf("running %s", j.name)
	for _, step := range []func(){func() { j.run(b) }, b.Close} {
		func() {
			defer func() {
				if failure := recover(); failure != nil && !b.Failed() {
					b.Errorf("%s: %v", j.name, failure)
				}
			}()
			step()
		}()
	}
	return !b.Failed()
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
