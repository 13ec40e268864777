//go:build linux

package main

import (
	"bufio"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/link"
)

var goalJobs = []job{
	{"first-result", firstResult},
	{"burst", burst},
	{"call", func(b *bench) {
		b.race("A trivial bash call", 0.9, 20, func(w way) timer { return inRuns(w.prepared("true").timer(trivial)) })
	}},
	{"hub-call", hubCall},
	{"spill", spill},
	{"read", func(b *bench) {
		b.versus("Ten lines near the end of a 22 MB file", 3, 50, "seq 3000000 >lines",
			use{"read", rig.Input{"file_path": "lines", "view_range": []int{2_950_001, 2_950_010}}, "2950007"})
	}},
	{"glob", func(b *bench) { b.search("glob", b.glob, 2) }},
	{"grep", func(b *bench) { b.search("grep", b.grep, 1) }},
	{"cold", cold},
	{"wake", wake},
	{"memory", memory},
	{"live", func(b *bench) { b.live(func(o *ours) way { return o.hub }) }},
	{"live-managed", func(b *bench) { b.live(func(o *ours) way { return o.managed }) }},
	{"egress", egress},
}

func goalsTable() *table {
	return &table{
		title:   "Goals",
		method:  "Calls go over Managed Agents unless the job says otherwise. A ratio is the peer's figure over envworker's.",
		columns: []string{"Name", "Job", "envworker", "Peer", "Ratio", "Goal", "Met"},
	}
}

// bound adds a row whose goal is not a ratio.
func (b *bench) bound(what, ours, peer, goal string, met bool) {
	b.goals.add(row{"Name": b.name, "Job": what, "envworker": ours, "Peer": peer, "Goal": goal, "Met": verdict(met)})
}

// ratio adds a row whose goal is that the peer's figure is some times ours. A goal of 0 is none.
func ratio[N ~int64](b *bench, what string, ours N, peerName string, peer N, goal float64, format func(N) string) {
	times := float64(peer) / float64(ours)
	r := row{"Name": b.name, "Job": what, "envworker": format(ours), "Peer": peerName + ": " + format(peer), "Ratio": figure(times) + "x"}
	if goal > 0 {
		r["Goal"], r["Met"] = fmt.Sprintf("%gx", goal), verdict(times >= goal)
	}
	b.goals.add(r)
}

// race times a job on both workers. Each sees the tree at $SOURCE.
func (b *bench) race(what string, goal float64, rounds int, prepare func(way) timer) {
	o := b.startOurs(fmt.Sprintf("sandbox: {mounts: {/source: %q}, env: {SOURCE: /source}}", b.tree))
	_, official := b.startOfficial("SOURCE=" + b.tree)
	timers := []timer{prepare(o.managed), prepare(official)}
	o.settle()
	times := b.compare(rounds, timers...)
	ratio(b, what, times[0], "official", times[1], goal, span)
}

// versus is a race of one call, in sessions that have run a script.
func (b *bench) versus(what string, goal float64, rounds int, script string, u use) {
	b.race(what, goal, rounds, func(w way) timer { return w.prepared(script).timer(u) })
}

func (b *bench) search(tool, pattern string, goal float64) {
	where := "Go's source tree"
	if b.tree != goSource() {
		where = b.tree
	}
	b.versus(fmt.Sprintf("%s `%s` over %s", tool, pattern, where), goal, 15, `cp -R "$SOURCE/." searched`,
		use{tool, rig.Input{"pattern": pattern}, "searched/"})
}

func firstResult(b *bench) {
	b.race("A new session to its first result, on an idle worker", 30, 30, func(w way) timer {
		return func() time.Duration {
			b.pause(time.Second + rand.N(2*time.Second)) // to meet a poller at any point of its cycle
			return must(w.once(trivial))
		}
	})
}

func burst(b *bench) {
	sessions := max(2, b.scaled(16))
	b.race(fmt.Sprintf("%d sessions at once, each `sleep 1`", sessions), 10, 3, func(w way) timer {
		return func() time.Duration {
			b.pause(3 * time.Second) // for the last round's sessions to end
			return timed(func() {
				var all errgroup.Group
				for range sessions {
					all.Go(func() error {
						_, err := w.once(bash("sleep 1 && echo slept", "slept"))
						return err
					})
				}
				rig.Check(b, all.Wait())
			})
		}
	})
}

func spill(b *bench) {
	savedTo := regexp.MustCompile(`saved to: (\S+)`)
	b.race("Spill 31 MB, of which the official worker saves only 8 MiB", 5, 10, func(w way) timer {
		a := w.prepared("seq 4000000 >lines")
		return func() time.Duration {
			text, took, err := a.try(bash("cat lines", "saved to: "))
			rig.Check(b, err)
			check := "cmp lines $saved"
			if w.name == viaOfficial {
				check = "test -s $saved" // it keeps only 8 MiB
			}
			a.do(bash("saved="+savedTo.FindStringSubmatch(text)[1]+"; "+check+" && rm $saved && echo saved", "saved"))
			return took
		}
	})
}

func hubCall(b *bench) {
	const what = "A trivial bash call through the hub and its websocket"
	docker, o := b.startDocker(), b.startOurs("")
	_, official := b.startOfficial()
	container := docker.Must(b, "run", "--detach", dockerImage, "sleep", "infinity")
	timers := []timer{inRuns(o.hub.prepared("true").timer(trivial)), inRuns(official.prepared("true").timer(trivial))}
	o.settle()
	times := b.compare(20, timers...)
	// Apart, since Docker goes on working after its client has the answer.
	exec := b.compare(30, func() time.Duration { return b.dockerEcho(docker, "exec", container) })
	ratio(b, what, times[0], "`docker exec`", exec[0], 100, span)
	ratio(b, what, times[0], "official", times[1], 2, span)
}

// dockerEcho times a docker command that runs echo, up to its output.
func (b *bench) dockerEcho(docker *rig.Docker, args ...string) time.Duration {
	command := docker.Command(append(args, "bash", "-c", "echo hi")...)
	output := bufio.NewReader(must(command.StdoutPipe()))
	var line string
	took := timed(func() {
		rig.Check(b, command.Start())
		line, _ = output.ReadString('\n')
	})
	if err := command.Wait(); err != nil || line != "hi\n" {
		b.Fatalf("%s printed %q: %v", command, line, err)
	}
	return took
}

func cold(b *bench) {
	const what = "A cold sandbox to its first output, through the hub"
	docker, o := b.startDocker(), b.startOurs(fmt.Sprintf("sandbox: {warm: 0, image: %s}", rig.DebianImage(b, "")))
	rested := func(run timer) timer {
		return func() time.Duration {
			b.pause(500 * time.Millisecond) // for the last one to be removed
			return run()
		}
	}
	times := b.compare(20,
		rested(func() time.Duration { return must(o.hub.once(trivial)) }),
		rested(func() time.Duration { return b.dockerEcho(docker, "run", "--rm", dockerImage) }),
		rested(func() time.Duration { return b.dockerEcho(docker, "run", "--rm", "--network", "none", dockerImage) }))
	ratio(b, what, times[0], "`docker run`", times[1], 3, span)
	ratio(b, what, times[0], "`docker run --network none`", times[2], 0, span)
}

func wake(b *bench) {
	o := b.startOurs("lifecycle: {freeze_after: 200ms}")
	a := o.hub.prepared("true")
	took := b.compare(30, func() time.Duration {
		rig.Eventually(b, "the session to freeze", func() bool {
			return slices.ContainsFunc(must(o.Hub.Client.Sessions(b.ctx)), func(s link.SessionInfo) bool { return s.State == "frozen" })
		})
		return a.do(trivial)
	})[0]
	b.bound("A trivial call that wakes a frozen session, through the hub", span(took), "", "under 5 ms", took < 5*time.Millisecond)
}

func egress(b *bench) {
	ways := b.startLineup().only(viaManaged, viaOfficial)
	inside, outside := ways[0].prepared("true"), ways[1].prepared("true")
	size, connections := b.scaled(1e9), b.scaled(1000)

	times := b.compare(5, inside.timer(download(plainURL, size)), outside.timer(download(plainURL, size)))
	rate := func(i int) float64 { return float64(size) / 1e6 / times[i].Seconds() }
	b.bound("Download "+byteCount(size)+" through the sandbox's network", figure(rate(0))+" MB/s", "no sandbox: "+figure(rate(1))+" MB/s",
		"300 MB/s", rate(0) >= 300)

	times = b.compare(5, inside.timer(connect(connections)), outside.timer(connect(connections)))
	each := func(i int) time.Duration { return times[i] / time.Duration(connections) }
	b.bound("Look up a name, connect and read a line", span(each(0)), "no sandbox: "+span(each(1)), "adds under 2 ms", each(0)-each(1) < 2*time.Millisecond)
}
