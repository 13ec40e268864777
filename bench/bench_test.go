//go:build linux

package main

import (
	"context"
	"strings"
	"testing"
	"time"
)

func TestStatistics(t *testing.T) {
	var samples []time.Duration
	for i := range 200 {
		samples = append(samples, time.Duration(2*(200-i)))
	}
	samples[0] = time.Hour
	if mean, slow := middleMean(samples), percentile99(samples); mean != 201 || slow != 396 {
		t.Errorf("the mean is %d and the 99th percentile %d", mean, slow)
	}
	first := time.Hour
	b := &bench{ctx: context.Background(), quick: true}
	if got := b.compare(5, func() (took time.Duration) { took, first = first, time.Second; return took }); got[0] != time.Second {
		t.Errorf("the first round was counted: %v", got)
	}
}

func TestPick(t *testing.T) {
	groups := map[string][]job{"goals": {{name: "call"}, {name: "grep"}}, "wide": {{name: "grep-tiny"}, {name: "edit"}}}
	for patterns, want := range map[string]string{
		"": "call grep grep-tiny edit", "grep": "grep", "grep*": "grep grep-tiny", "wide call": "grep-tiny edit call", "call nothing": "", "[": "",
	} {
		if jobs, err := pick(groups, strings.Fields(patterns)); names(jobs) != want || (err == nil) != (want != "") {
			t.Errorf("%q picked %q: %v", patterns, names(jobs), err)
		}
	}
}

func TestTable(t *testing.T) {
	b := &bench{name: "grep", goals: goalsTable()}
	ratio(b, "a|b", 1234*time.Microsecond, "peer", 2*time.Second, 2000, span)
	var got strings.Builder
	b.goals.print(&got)
	if want := "| grep | a\\|b | 1.23 ms | peer: 2.00 s | 1621x | 2000x | **no** |\n"; !strings.HasSuffix(got.String(), want) {
		t.Errorf("got %s", &got)
	}
}
