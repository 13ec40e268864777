//go:build linux

package main

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/envworker/envworker/e2e/rig"
)

// processes is a set of process IDs. One that has ended counts for nothing.
type processes []int

func procFile(pid int, name string) []byte {
	data, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, name))
	return data
}

// field returns the number after a label in a file of /proc, or 0.
func field(file []byte, label string) (number int64) {
	_, rest, _ := bytes.Cut(file, []byte(label))
	_, _ = fmt.Sscan(string(rest), &number)
	return number
}

func parentOf(pid int) int { return int(field(procFile(pid, "status"), "\nPPid:")) }

// family returns the processes that isRoot picks, and all their descendants.
func family(isRoot func(pid int) bool) (found processes) {
	children := map[int][]int{}
	dirs, _ := filepath.Glob("/proc/[0-9]*")
	for _, dir := range dirs {
		if pid, _ := strconv.Atoi(filepath.Base(dir)); isRoot(pid) {
			found = append(found, pid)
		} else {
			parent := parentOf(pid)
			children[parent] = append(children[parent], pid)
		}
	}
	for i := 0; i < len(found); i++ {
		found = append(found, children[found[i]]...)
	}
	return found
}

// memory is their proportional set size, which shares each page out among the processes that map it.
func (p processes) memory() (total int64) {
	for _, pid := range p {
		total += rig.Memory(pid, "Pss")
	}
	return total
}

// cpuOver returns the share of one core that they use in the next while.
func (p processes) cpuOver(while time.Duration) float64 {
	used := func(pid int) int64 {
		var now unix.Timespec
		_ = unix.ClockGettime(int32(^pid<<3|2), &now) // the clock that clock_getcpuclockid(3) gives
		return now.Nano()
	}
	before := make([]int64, len(p))
	for i, pid := range p {
		before[i] = used(pid)
	}
	time.Sleep(while)
	var total int64
	for i, pid := range p {
		total += max(0, used(pid)-before[i])
	}
	return float64(total) / float64(while)
}
