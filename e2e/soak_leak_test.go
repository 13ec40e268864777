//go:build soak

package e2e

import (
	"fmt"
	"io"
	"io/fs"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/sandbox"
)

// soakName matches what differs between two sandboxes, or two connections, in the name of a file.
var soakName = regexp.MustCompile(`[A-Za-z0-9]{16,}|[0-9]+`)

// census counts, by kind, all that the worker and the hub hold.
func (s *soak) census() map[string]int {
	s.Hub.Client.Close()
	counts := map[string]int{"goroutines of the worker": s.goroutines()}
	for _, trace := range rig.Traces(s.Worker.StateDir) {
		words := strings.Fields(trace)
		if counts["host: "+words[0]]++; words[0] == "process" {
			counts["host: process "+words[len(words)-1]]++
		}
	}
	processes := map[string][]int{
		"the worker": {s.Worker.PID}, "the hub": {s.Hub.PID}, "containerd": rig.Processes(s.Worker.StateDir, sandbox.DaemonName),
	}
	for name, pids := range processes {
		for _, pid := range pids {
			descriptors, _ := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))
			counts["descriptors of "+name] += len(descriptors)
		}
	}
	for name, root := range map[string]string{"state": s.Worker.StateDir, "run": sandbox.RunDirOf(s.Worker.StateDir)} {
		_ = filepath.WalkDir(root, func(path string, _ fs.DirEntry, _ error) error { // files come and go meanwhile
			counts["file: "+name+soakName.ReplaceAllString(path[len(root):], "*")]++
			if parent := filepath.Base(filepath.Dir(path)); parent == "snapshots" || parent == "layers" {
				counts[parent]++
				return fs.SkipDir
			}
			return nil
		})
	}
	return counts
}

func (s *soak) goroutines() int {
	request, err := http.NewRequest(http.MethodGet, s.Worker.Await(`msg="serving metrics" url=(\S+)`)[1]+"/metrics", nil)
	rig.Check(s.t, err)
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	rig.Check(s.t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	rig.Check(s.t, err)
	_, rest, _ := strings.Cut(string(body), "\ngo_goroutines ")
	number, _, _ := strings.Cut(rest, "\n")
	n, err := strconv.Atoi(number)
	rig.Check(s.t, err)
	return n
}

// settle returns once the one warm sandbox is there, and the census has stopped changing.
func (s *soak) settle() (counts map[string]int) {
	rig.Eventually(s.t, "the worker to be at rest", func() bool {
		counts = s.census()
		time.Sleep(time.Second)
		return counts["host: loop"] == 1 && maps.Equal(counts, s.census())
	})
	return counts
}

// compare fails the test unless nothing has grown, and the warm pool is full again.
func (s *soak) compare(before map[string]int) {
	s.countLog()
	var after map[string]int
	var wrong []string
	for deadline := time.Now().Add(rig.Patience); after == nil || len(wrong) > 0 && time.Now().Before(deadline); time.Sleep(time.Second) {
		after, wrong = s.census(), nil
		for kind, n := range after {
			if n > before[kind] || kind == "host: loop" && n != before[kind] {
				wrong = append(wrong, fmt.Sprintf("%s: %d at first, and %d now", kind, before[kind], n))
			}
		}
	}
	if slices.Sort(wrong); len(wrong) > 0 {
		s.t.Errorf("left behind:\n%s", strings.Join(wrong, "\n"))
	}
	for kind := range before {
		if !strings.HasPrefix(kind, "file: ") {
			s.tally[fmt.Sprintf("left: %s (%d at first)", kind, before[kind])] = after[kind]
		}
	}
}

func soakTable(counts map[string]int) string {
	var table strings.Builder
	for _, what := range slices.Sorted(maps.Keys(counts)) {
		fmt.Fprintf(&table, "%6d  %s\n", counts[what], what)
	}
	return table.String()
}
