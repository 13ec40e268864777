//go:build linux

package main

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/e2e/standin"
)

// idleFor is how long sessions are left alone before they count as idle, and then how long they are watched.
const idleFor = 15 * time.Second

// startCrowded starts a worker that keeps n sessions awake, which costs more than frozen ones do.
func (b *bench) startCrowded(n int) *ours {
	return b.startOurs(fmt.Sprintf("max_sessions: %d\nlifecycle: {freeze_after: 1h}", n+1))
}

// crowd opens n sessions, each of which has answered.
func (b *bench) crowd(w way, n int) []*agent {
	agents := make([]*agent, n)
	opening, ctx := errgroup.WithContext(b.ctx)
	opening.SetLimit(4)
	for i := 0; i < n && ctx.Err() == nil; i++ {
		opening.Go(func() (err error) {
			if agents[i], err = w.open(); err == nil {
				_, _, err = agents[i].try(trivial)
			}
			return err
		})
	}
	rig.Check(b, opening.Wait())
	rig.Check(b, b.ctx.Err())
	return agents
}

func memory(b *bench) {
	n := b.scaled(100)
	o := b.startCrowded(n)
	b.crowd(o.managed, n)
	b.pause(idleFor)
	each := o.processes().memory() / int64(n)
	o.Worker.Purge() // its shells would share pages with the peer's

	docker, service := b.startDocker(), b.startService()
	containers := b.officialInContainers(docker, service, n)
	b.crowd(b.managedWay(viaOfficial, service, standin.Spec{}), n)
	b.pause(idleFor)
	var shims []int
	for pid := range strings.FieldsSeq(docker.Must(b, append([]string{"inspect", "--format", "{{.State.Pid}}"}, containers...)...)) {
		shims = append(shims, parentOf(must(strconv.Atoi(pid))))
	}
	peer := family(func(pid int) bool { return slices.Contains(shims, pid) }).memory() / int64(n)
	ratio(b, fmt.Sprintf("Memory for each of %d idle sessions, with their share of the worker, its pool, containerd and shims", n),
		each, "official, a container and a shim each, without Docker's daemons", peer, 4, mebibytes)
}

func (b *bench) live(pick func(*ours) way) {
	n := b.scaled(1000)
	o := b.startCrowded(n)
	w := pick(o)
	slowest := func(agents []*agent) time.Duration {
		samples := make([]time.Duration, 5*n)
		for i := range samples {
			samples[i] = agents[i%len(agents)].do(trivial)
		}
		return percentile99(samples)
	}
	agents := b.crowd(w, 1)
	o.settle()
	alone := slowest(agents)

	opening := timed(func() { agents = append(agents, b.crowd(w, n-1)...) })
	b.pause(idleFor)
	all := o.processes()
	cpu, held := all.cpuOver(time.Duration(b.scaled(int(idleFor)))), all.memory()
	crowded := slowest(agents)

	what := fmt.Sprintf("%s live sessions (%s): ", count(n), w.name)
	b.bound(what+"start them, four at a time", span(opening)+", "+mebibytes(held/int64(n))+" each", "", "all answer", true) // or the job has failed
	b.bound(what+"p99 of a trivial call, to each in turn", span(crowded), "one session: "+span(alone), "within 3x", crowded <= 3*alone)
	b.bound(what+"CPU while idle", figure(100*cpu)+"% of a core", "", "under 2%", cpu < 0.02)
}
