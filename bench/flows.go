//go:build linux

package main

import (
	"crypto/rand"
	"fmt"
	"maps"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/e2e/standin"
	"github.com/envworker/envworker/internal/store/storetest"
	"github.com/envworker/envworker/link"
)

// flowJobs are the wide jobs that are more than one call.
var flowJobs = []job{
	{"skills", skills},
	{"memory-mount", memoryMount},
	{"memory-sync", memorySync},
	{"hand-over", handOver},
	{"cp-file", func(b *bench) { b.copy(b.scaled(20e6), byteCount, oneFile) }},
	{"cp-tree", func(b *bench) { b.copy(b.scaled(1000), fileCount, manyFiles) }},
	{"start-up", startUp},
}

func wideTable() *table {
	return &table{
		title: "Every job, at two sizes",
		method: "A cell has the time at the usual size, and at ten times that. Growth is the greatest ratio of the two for envworker, " +
			"so over 10x is worse than linear. The hub's MCP column includes mcp-go's client.",
		columns: []string{"Name", "Job", "Sizes", viaManaged, viaHub, viaHubMCP, viaHost, viaOfficial, "Growth"},
	}
}

// grow adds a row to the wide table. Prepare returns a timer for each column.
func (b *bench) grow(what string, usual int, unit func(int) string, prepare func(size int) map[string]timer) {
	times := map[string][]time.Duration{}
	for _, size := range []int{usual, 10 * usual} {
		byColumn := prepare(size)
		columns := slices.Sorted(maps.Keys(byColumn))
		var timers []timer
		for _, column := range columns {
			timers = append(timers, byColumn[column])
		}
		for i, took := range b.compare(5, timers...) {
			times[columns[i]] = append(times[columns[i]], took)
		}
	}
	r, growth := row{"Name": b.name, "Job": what, "Sizes": unit(usual) + " / " + unit(10*usual)}, 0.0
	for column, pair := range times {
		if r[column] = span(pair[0]) + " / " + span(pair[1]); column != viaOfficial {
			growth = max(growth, float64(pair[1])/float64(pair[0]))
		}
	}
	r["Growth"] = figure(growth) + "x"
	b.wide.add(r)
}

func fileCount(n int) string { return count(n) + " files" }

// notes returns n files of 2 KB, by path.
func notes(prefix string, n int) map[string]string {
	files := map[string]string{}
	for i := range n {
		files[fmt.Sprintf("%s%d/%d.md", prefix, i/20, i)] = fmt.Sprintln("note", i) + prose(2000)
	}
	return files
}

// sessionsWith times new sessions with n files, to a first result that counts them in dir. The official worker sleeps
// after an empty poll, so it is left out.
func (b *bench) sessionsWith(what string, usual int, dir string, spec func(*standin.Service, int) standin.Spec) {
	o := b.startOurs("")
	b.grow(what, usual, fileCount, func(n int) map[string]timer {
		return map[string]timer{viaManaged: func() time.Duration {
			w := b.managedWay(viaManaged, o.service, spec(o.service, n))
			o.settle()
			return must(w.once(bash("echo found $(find "+dir+" -name '[0-9]*.md' | wc -l).", fmt.Sprintf("found %d.", n))))
		}}
	})
}

func skills(b *bench) {
	b.sessionsWith("A new session to its first result, with a skill that is not cached", 20, "skills", func(service *standin.Service, n int) standin.Spec {
		files := notes("", n)
		files["SKILL.md"] = "---\nname: guide\ndescription: A guide.\n---\n"
		return standin.Spec{Skills: []*standin.Skill{service.NewSkill("guide", files)}}
	})
}

func memoryMount(b *bench) {
	b.sessionsWith("A new session to its first result, with a memory store", 50, "/mnt/memory", func(service *standin.Service, n int) standin.Spec {
		return standin.Spec{Stores: []*standin.Store{service.NewStore("notes", notes("/", n))}}
	})
}

func memorySync(b *bench) {
	official, _ := b.startOfficial()
	services := map[string]*standin.Service{viaManaged: b.startOurs("").service, viaOfficial: official}
	var agents []*agent
	b.grow("A bash call that changes a tenth of a memory store, until it is saved", 50, fileCount, func(n int) map[string]timer {
		for _, a := range agents {
			a.end() // the official worker serves one at a time
		}
		timers := map[string]timer{}
		for column, service := range services {
			store, round := service.NewStore(fmt.Sprint("notes", n), notes("/", n)), 0
			a := b.managedWay(column, service, standin.Spec{Stores: []*standin.Store{store}}).prepared("true")
			agents = append(agents, a)
			timers[column] = func() time.Duration {
				round++
				mark := fmt.Sprintln("round", round)
				return timed(func() {
					a.do(bash(fmt.Sprintf("for f in %s/*/*0.md; do echo round %d >$f; done; echo changed", store.MountPath, round), "changed"))
					rig.Eventually(b, "the store to be saved", func() bool {
						return strings.Count(strings.Join(slices.Collect(maps.Values(store.Contents())), ""), mark) == n/10
					})
				})
			}
		}
		return timers
	})
}

// handOver moves a session to a new worker in each round. The stand-in for S3 takes archives of up to 8 MiB.
func handOver(b *bench) {
	service, bucket := b.startService(), httptest.NewTLSServer(storetest.NewServer(nil))
	b.Cleanup(bucket.Close)
	config := fmt.Sprintf("sandbox: {mounts: {/source: %q}}\n"+
		"workspace_store: {endpoint: %s, bucket: %s, tls: {ca_file: %s}, access_key: {env: KEY}, secret_key: {env: KEY}}",
		goSource(), bucket.URL, storetest.Bucket, b.caFile(bucket))
	start := func() *rig.Worker {
		w := rig.NewWorker(b, config, append(service.Env(), "KEY="+secret)...).Start()
		settle(w)
		return w
	}
	worker := start()
	b.grow("Hand source files to another worker: stop the first, which uploads them, and call on the second", b.scaled(200), fileCount, func(n int) map[string]timer {
		session := service.NewSession(standin.Spec{})
		a := b.managedAgent(session)
		a.do(bash(fmt.Sprintf("(cd /source; find cmd -name '*.go' -size -64k | sort | head -%d | xargs cp --parents -t /workspace)", n), ""))
		return map[string]timer{viaManaged: func() time.Duration {
			mark := rand.Text()
			a.do(bash("echo "+mark+" >changed", ""))
			session.EndTurn()
			settle(worker) // one that has not seen the turn end keeps its lease, which the next would have to wait out
			upload := timed(func() { worker.Stop() })
			worker.Purge()
			worker = start()
			return upload + a.do(bash("echo $(<changed) $(find . -name '*.go' | wc -l).", fmt.Sprintf("%s %d.", mark, n)))
		}}
	})
}

func oneFile(size int) map[string]string { return map[string]string{"noise": string(noise(size))} }
func manyFiles(n int) map[string]string  { return notes("", n) }

// copy times cp into a session and out again.
func (b *bench) copy(usual int, unit func(int) string, contents func(int) map[string]string) {
	o := b.startOurs("")
	a := o.hub.prepared("true")
	for _, direction := range []string{"into", "out of"} {
		b.grow("`envworker cp` "+direction+" a session", usual, unit, func(size int) map[string]timer {
			dir := rig.TempDir(b)
			original, back := filepath.Join(dir, "original"), filepath.Join(dir, "back")
			for name, content := range contents(size) {
				rig.Check(b, os.MkdirAll(filepath.Dir(filepath.Join(original, name)), 0o755))
				rig.Check(b, os.WriteFile(filepath.Join(original, name), []byte(content), 0o644))
			}
			cp := func(from, to string) time.Duration {
				return timed(func() { rig.Must(b, o.Worker.Command("cp", from, to)) })
			}
			return map[string]timer{viaHost: func() time.Duration {
				a.do(bash("rm -rf copied; sync -f .", ""))
				rig.Check(b, os.RemoveAll(back))
				took := map[string]time.Duration{"into": cp(original, a.id+":copied"), "out of": cp(a.id+":copied", back)}
				rig.Must(b, exec.Command("diff", "-rq", original, back))
				return took[direction]
			}}
		})
	}
}

func startUp(b *bench) {
	first := b.compare(5, func() time.Duration {
		hub := rig.NewHub(b)
		worker := rig.NewWorker(b, "", hub.Env()...)
		defer worker.Purge()
		return timed(func() {
			worker.Process = rig.Start(b, worker.Command("run"))
			must(b.hubWay(hub, link.SessionSpec{}).open()).do(trivial) // the hub holds it until the worker has linked
		})
	})
	b.wide.add(row{"Name": b.name, "Job": "Start a worker on an empty state directory, to a first result", viaHub: span(first[0])})

	usual := b.scaled(20)
	o := b.startCrowded(10 * usual)
	var agents []*agent
	b.grow("Start a worker that takes back live sessions, to a result", usual, func(n int) string { return count(n) + " sessions" }, func(n int) map[string]timer {
		agents = append(agents, b.crowd(o.hub, n-len(agents))...)
		return map[string]timer{viaHub: func() time.Duration {
			o.settle()
			o.Worker.Stop()
			return timed(func() {
				o.Worker.Process = rig.Start(b, o.Worker.Command("run"))
				agents[n-1].do(trivial) // the hub holds it until the worker is back
			})
		}}
	})
}
