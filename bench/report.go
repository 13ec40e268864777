//go:build linux

package main

import (
	"fmt"
	"io"
	"math"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
)

// A row maps columns to text.
type row map[string]string

// A table leaves out the columns that none of its rows has.
type table struct {
	title, method string
	columns       []string
	rows          []row
}

// add also shows the row at once, since a whole run is long.
func (t *table) add(r row) {
	t.rows = append(t.rows, r)
	for _, column := range t.columns[1:] {
		if r[column] != "" {
			fmt.Fprintf(os.Stderr, "  %s: %s\n", column, r[column])
		}
	}
}

func (t *table) print(w io.Writer) {
	if len(t.rows) == 0 {
		return
	}
	columns := slices.DeleteFunc(slices.Clone(t.columns), func(column string) bool {
		return !slices.ContainsFunc(t.rows, func(r row) bool { return r[column] != "" })
	})
	fmt.Fprintf(w, "\n## %s\n\n%s\n\n| %s |\n%s|\n", t.title, t.method, strings.Join(columns, " | "), strings.Repeat("|---", len(columns)))
	for _, r := range t.rows {
		for _, column := range columns {
			fmt.Fprintf(w, "| %s ", strings.ReplaceAll(r[column], "|", `\|`))
		}
		fmt.Fprintln(w, "|")
	}
}

// figure gives three significant digits, and never an exponent.
func figure(x float64) string {
	if x == 0 {
		return "0"
	}
	return strconv.FormatFloat(x, 'f', max(0, 2-int(math.Floor(math.Log10(math.Abs(x))))), 64)
}

func span(d time.Duration) string {
	if d >= time.Second {
		return figure(d.Seconds()) + " s"
	}
	return figure(d.Seconds()*1000) + " ms"
}

func mebibytes(size int64) string { return figure(float64(size)/(1<<20)) + " MiB" }
func byteCount(size int) string   { return humanize.Bytes(uint64(size)) }
func count(n int) string          { return humanize.Comma(int64(n)) }

func verdict(met bool) string {
	if met {
		return "yes"
	}
	return "**no**"
}

const method = `envworker runs with its default isolation, limits and audit log. Managed Agents is a stand-in on loopback, the same for both
workers, and so are all other servers. Times are taken by the caller, and every result is checked. The contenders take turns,
round by round, and a round of trivial calls has 50 in a row. A figure is the mean of the rounds, less the first one, the fastest tenth and the slowest tenth. Memory is the
proportional set size of processes, so it leaves out the kernel's own.`

func printMethod(w io.Writer, quick bool) {
	fmt.Fprintf(w, "## Hardware and method\n\n%s\n\n%s\n", machine(), method)
	if quick {
		fmt.Fprintln(w, "\n**This was a quick run, of one round: do not quote its figures.**")
	}
}

// machine describes the hardware and the software that the figures come from.
func machine() string {
	find := func(text []byte, pattern string) string {
		if match := regexp.MustCompile(pattern).FindSubmatch(text); match != nil {
			return string(match[1])
		}
		return "unknown"
	}
	read := func(path string) []byte {
		data, _ := os.ReadFile(path)
		return data
	}
	version := func(program string) string {
		out, _ := exec.Command(program, "--version").Output()
		return find(out, `(\d+\.\d+\.\d+)`)
	}
	cgroups := "v1"
	if read("/sys/fs/cgroup/cgroup.controllers") != nil {
		cgroups = "v2"
	}
	return fmt.Sprintf("%d cores (%s), %s of memory, Linux %s with cgroup %s, %s, runc %s.\n"+
		"The peers are the worker in Anthropic's Go SDK %s (\"official\"), with no sandbox and with ripgrep %s, and Docker %s.",
		runtime.NumCPU(), find(read("/proc/cpuinfo"), `model name\s*: (.*)`), humanize.IBytes(uint64(field(read("/proc/meminfo"), "MemTotal:"))<<10),
		find(read("/proc/sys/kernel/osrelease"), `(\d+\.\d+)`), cgroups, runtime.Version(), version("runc"),
		find(read(officialBinary()), `anthropic-sdk-go/v2\tv(\S+)`), version("rg"), version("dockerd"))
}
