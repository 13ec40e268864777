//go:build linux

package bash

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// maxSweeps bounds the search for processes that fork while we look. It usually takes two.
	maxSweeps = 100
	// deathWait bounds the wait for killed processes to go, since one may be stuck in the kernel.
	deathWait = 2 * time.Second
)

// A tag marks the processes of one command. It is kept in the soft RLIMIT_LOCKS, which Linux does not enforce and which
// survives fork, exec, setsid and an emptied environment. Under a fixed top, it has a random owner and a count.
type tag uint64

const (
	countBits = 24
	ownerBits = 38
	tagTop    = 1 << (ownerBits + countBits)
)

func newTag() tag { return tagTop | rand.N[tag](1<<ownerBits)<<countBits }

func (t tag) valid() bool   { return t>>(ownerBits+countBits) == 1 }
func (t tag) owner() uint64 { return uint64(t >> countBits) }
func (t tag) next() tag     { return t>>countBits<<countBits | (t+1)&(1<<countBits-1) }

// put tags a process, and so the children that it has from now on. If a command has lowered the limit this fails, and
// they are known by their ancestry instead.
func (t tag) put(pid int) {
	_ = unix.Prlimit(pid, unix.RLIMIT_LOCKS, &unix.Rlimit{Cur: uint64(t), Max: unix.RLIM_INFINITY}, nil)
}

func tagOf(pid int) tag {
	var limit unix.Rlimit
	if unix.Prlimit(pid, unix.RLIMIT_LOCKS, nil, &limit) == nil {
		return tag(limit.Cur)
	}
	// Another user's limits can only be read as text. A process that has gone has no tag.
	limits, _ := os.ReadFile(procPath(pid, "limits"))
	_, line, _ := bytes.Cut(limits, []byte("Max file locks"))
	var t tag
	_, _ = fmt.Sscan(string(line), &t)
	return t
}

// endProcesses kills the processes whose tags match, and the session leader unless that is 0. A process without a tag
// goes with its parent, or with the leader's session. All are stopped before any is killed: otherwise a script would
// see its child die and go on to its next step, and a fork bomb would refill each slot.
func endProcesses(leader int, matches func(tag) bool) {
	doomed, groups := map[int]bool{}, map[int]bool{}
	// Stopping a whole group is atomic, so it catches what forks faster than we can look.
	stopGroup := func(group int) {
		if group > 1 && !groups[group] {
			groups[group] = true
			_ = unix.Kill(-group, unix.SIGSTOP)
		}
	}
	stopGroup(leader)
	for sweep, found := 0, true; found && sweep < maxSweeps; sweep++ {
		found = false
		for _, pid := range processIDs() {
			if doomed[pid] {
				continue
			}
			t := tagOf(pid)
			if t.valid() && !matches(t) && pid != leader {
				continue
			}
			p, ok := inspect(pid)
			if ok && (t.valid() || doomed[p.parent] || leader != 0 && p.session == leader) {
				doomed[pid], found = true, true
				stopGroup(p.group)
				_ = unix.Kill(pid, unix.SIGSTOP)
			}
		}
	}
	// Here and above, a signal fails only if its target has gone.
	for pid := range doomed {
		_ = unix.Kill(pid, unix.SIGKILL)
	}
	// A child whose fork spans both signals inherits the stop but not its end, so each fork must finish first.
	deadline := time.Now().Add(deathWait)
	for anyBusy(groups) && time.Now().Before(deadline) {
		time.Sleep(time.Millisecond)
	}
	for group := range groups {
		_ = unix.Kill(-group, unix.SIGCONT) // for the earlier jobs in it
	}
	deadline = time.Now().Add(deathWait)
	for pid := range doomed {
		for unix.Kill(pid, 0) == nil && time.Now().Before(deadline) {
			time.Sleep(time.Millisecond)
		}
	}
}

// anyBusy reports whether a thread in one of the process groups runs, or waits in the kernel.
func anyBusy(groups map[int]bool) bool {
	return slices.ContainsFunc(processIDs(), func(pid int) bool {
		p, _ := inspect(pid)
		return groups[p.group] && slices.ContainsFunc(idsIn(procPath(pid, "task")), func(id int) bool {
			thread, _ := inspect(id)
			return thread.busy
		})
	})
}

func processIDs() []int { return idsIn("/proc") }

func idsIn(dir string) (pids []int) {
	proc, err := os.Open(dir)
	if err != nil {
		return nil
	}
	defer proc.Close()
	names, _ := proc.Readdirnames(0) // those read before an error are still of use
	for _, name := range names {
		if pid, err := strconv.Atoi(name); err == nil {
			pids = append(pids, pid)
		}
	}
	return pids
}

type process struct {
	stopped, busy          bool
	parent, group, session int
}

func inspect(pid int) (p process, ok bool) {
	stat, err := os.ReadFile(procPath(pid, "stat"))
	if err != nil {
		return p, false
	}
	var state string
	afterName := stat[bytes.LastIndexByte(stat, ')')+1:]
	_, err = fmt.Sscan(string(afterName), &state, &p.parent, &p.group, &p.session)
	p.stopped, p.busy = state == "T", state == "R" || state == "D"
	return p, err == nil
}

func procPath(pid int, file string) string { return "/proc/" + strconv.Itoa(pid) + "/" + file }
