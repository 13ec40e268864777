//go:build linux

package main

import (
	"slices"
	"time"

	"github.com/envworker/envworker/e2e/rig"
)

const (
	// A job that is quick gets more rounds than it asks for, up to this time or this number.
	roundsTime = 3 * time.Second
	maxRounds  = 1000
	runLength  = 50
)

// A timer does a job once, and returns how long the part that counts took.
type timer func() time.Duration

func timed(do func()) time.Duration {
	start := time.Now()
	do()
	return time.Since(start)
}

// compare runs the timers in turn, so that a change in the machine's speed falls on all alike. The first round is not
// counted. It returns each one's mean.
func (b *bench) compare(rounds int, timers ...timer) []time.Duration {
	samples, enough := make([][]time.Duration, len(timers)), time.Now().Add(roundsTime)
	if b.quick {
		rounds, enough = 1, time.Time{}
	}
	for round := 0; round <= rounds || round <= maxRounds && time.Now().Before(enough); round++ {
		rig.Check(b, b.ctx.Err())
		for i, run := range timers {
			samples[i] = append(samples[i], run())
		}
	}
	means := make([]time.Duration, len(timers))
	for i := range means {
		means[i] = middleMean(samples[i][1:])
	}
	return means
}

// inRuns makes a round of many calls in a row. A worker goes on working after its caller has the result, and with one call
// to a round that work would be charged to the next contender.
func inRuns(run timer) timer {
	return func() time.Duration {
		samples := make([]time.Duration, runLength)
		for i := range samples {
			samples[i] = run()
		}
		return middleMean(samples)
	}
}

// middleMean is the mean of the middle eight tenths.
func middleMean(samples []time.Duration) (mean time.Duration) {
	cut := len(samples) / 10
	middle := slices.Sorted(slices.Values(samples))[cut : len(samples)-cut]
	for _, sample := range middle {
		mean += sample
	}
	return mean / time.Duration(len(middle))
}

func percentile99(samples []time.Duration) time.Duration {
	return slices.Sorted(slices.Values(samples))[(len(samples)*99+99)/100-1]
}

// scaled is n, or less in a quick run.
func (b *bench) scaled(n int) int {
	if b.quick {
		return max(1, n/20)
	}
	return n
}

func (b *bench) pause(d time.Duration) {
	select {
	case <-time.After(time.Duration(b.scaled(int(d)))):
	case <-b.ctx.Done():
		b.Fatalf("%v", b.ctx.Err())
	}
}
