package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/tools"
)

func wantFailure(t *testing.T, result tools.Result, parts ...string) {
	t.Helper()
	if rig.Contains(t, result.Text(), parts...); !result.IsError {
		t.Errorf("this is no error: %.2000s", result.Text())
	}
}

// withNeighbour checks that another session does not notice what the test does to the one that it is given.
func withNeighbour(t *testing.T) *rig.Session {
	t.Helper()
	t.Parallel()
	s, neighbour := rig.Shared().Session(t), rig.Shared().Session(t)
	neighbour.Must("V=kept")
	t.Cleanup(func() {
		neighbour.Expect("head -c 20M /dev/zero | tee f | tail -n 1 | wc -c; echo $V", "20971520\nkept")
	})
	return s
}

func TestMemoryLimitCostsOnlyTheCommand(t *testing.T) {
	s := withNeighbour(t)
	s.Must("V=kept")
	wantFailure(t, s.Bash("head -c 900M /dev/zero | tail -n 1 >/dev/null"), "ran out of memory", "256 MiB", "[exit code 137]")
	s.Expect("echo $V", "kept")
	// The shell itself is the largest.
	wantFailure(t, s.Bash("x=1; while :; do x=$x$x; done"), "ran out of memory")
	s.Expect("echo on", "on")
}

func TestProcessLimitHoldsAFlood(t *testing.T) {
	s := withNeighbour(t)
	s.Must("for i in $(seq 105); do sleep 600 & done") // so that a slow machine too meets the limit in time
	wantFailure(t, s.Tool("bash", rig.Input{"command": "for i in $(seq 500); do sleep 600 & done", "timeout_ms": 4000}), "limit of 128 processes")
	s.Expect("echo on", "on")
	s.Tool("bash", rig.Input{"restart": true})
	wantFailure(t, s.Tool("bash", rig.Input{"command": "f() { f | f & }; f 2>/dev/null; read -t 60 <> <(:)", "timeout_ms": 1500}), "timed out")
	s.Tool("bash", rig.Input{"restart": true})
	s.Expect("ls -d /proc/[0-9]* >n; wc -l <n", "2")
	s.Bash("sleep 600 & kill -9 -1; wait")
	s.Expect("echo on", "on")
}

func TestDiskLimitHoldsOnEveryWritablePath(t *testing.T) {
	t.Parallel()
	stack := rig.NewStack(t, "sandbox: {warm: 0, disk: 32MiB, memory: 128MiB}")
	s := stack.Session(t)
	for _, dir := range []string{"/workspace", "/tmp", "/var/tmp", "/root", "/etc", "/dev/shm", "/dev"} {
		wantFailure(t, s.Bash("head -c 100M /dev/zero >"+dir+"/fill"), "No space left")
		s.Must("rm " + dir + "/fill; sync -f .; echo room >" + dir + "/f")
	}
	rig.Contains(t, s.Bash("yes | head -c 100M").Text(), "104857600 bytes", "Only the first")
	wantFailure(t, s.Bash("head -c 10M /dev/zero >more"), "The sandbox's disk is full")

	// A full disk can be started again.
	s.Bash("for i in $(seq 2000); do echo x >/tmp/$i || break; done")
	killSandboxes(t, stack)
	rig.Contains(t, s.Must("cat f; rm "+tools.SpillDir+"/*; sync -f .; echo again | tee g"), "room\nagain")
}

func TestCPULimit(t *testing.T) {
	t.Parallel()
	s := rig.NewStack(t, "sandbox: {warm: 0, cpus: 0.2}").Session(t)
	share, err := strconv.ParseFloat(s.Must(`TIMEFORMAT=%P; SECONDS=0; time (for i in 1 2 3 4; do (while ((SECONDS < 3)); do :; done) & done; wait)`), 64)
	if err != nil || share > 30 {
		t.Errorf("four busy loops got %v%% of a core: %v", share, err)
	}
}

// onSmallDisk starts a worker on a disk of 1 GiB with a reserve of 600 MiB. makeRoom frees 200 MiB of it.
func onSmallDisk(t *testing.T, config string) (stack *rig.Stack, makeRoom func()) {
	t.Helper()
	host, hub := rig.TempDir(t), rig.NewHub(t)
	shell := func(script string) {
		t.Helper()
		cmd := exec.Command("sh", "-ec", script)
		cmd.Dir = host
		if output, code := rig.Run(t, cmd); code != 0 {
			t.Fatalf("%s: %s", script, output)
		}
	}
	shell("truncate -s 1G disk; mkfs.ext4 -q -m 0 disk; mkdir small; mount -o loop disk small; fallocate -l 200M small/ballast")
	t.Cleanup(func() { rig.Check(t, exec.Command("umount", "--lazy", filepath.Join(host, "small")).Run()) })
	w := rig.NewWorker(t, "", hub.Env()...)
	w.StateDir = filepath.Join(host, "small", "state")
	w.Configure("disk_reserve: 600MiB\n" + config)
	return &rig.Stack{Hub: hub, Worker: w.Start()}, func() {
		t.Helper()
		shell("rm small/ballast")
		w.Await("the disk has room again")
	}
}

func TestSetUpCommandThatALowDiskPausedCarriesOn(t *testing.T) {
	t.Parallel()
	signals := rig.TempDir(t)
	stack, makeRoom := onSmallDisk(t, "sandbox: {warm: 0, mounts: {/signals: "+signals+"}, setup: 'fallocate -l 180M first; "+
		"until test -e /signals/go; do fallocate -l 512K $((++i)); sleep 0.1; done; echo whole >done'}")
	s := stack.Session(t)
	wantFailure(t, s.Bash("true"), "did not run", "disk_reserve")
	rig.Check(t, os.WriteFile(filepath.Join(signals, "go"), nil, 0o644))
	makeRoom()
	s.Expect("cat done", "whole")
}

func TestLowHostDiskPausesWritesIntoSpaceThatWasSetAside(t *testing.T) {
	t.Parallel()
	stack, _ := onSmallDisk(t, "sandbox: {warm: 0}")
	s := stack.Session(t)
	// Under the full reserve, setting the space aside could itself be paused.
	keep := func(reserve string) { reload(t, stack, "sandbox: {warm: 0}\ndisk_reserve: "+reserve) }
	keep("50MiB")
	s.Must("fallocate -l 500M table")
	keep("600MiB")
	wantFailure(t, s.Bash("for i in $(seq 0 124); do dd if=/dev/zero of=table bs=4M seek=$i count=1 conv=notrunc,fsync status=none; ((i < 50)) || sleep 0.2; done"),
		"paused", "disk_reserve")
}

func TestLowHostDiskPausesWritersAndLosesNothing(t *testing.T) {
	t.Parallel()
	stack, makeRoom := onSmallDisk(t, "sandbox: {warm: 0}")
	writer, reader := stack.Session(t), stack.Session(t)
	reader.Must("echo kept >f")

	const chunk = "yes $i | head -c 4M"
	// It slows down near the reserve, so that a late pause does not leave more than makeRoom makes up for.
	wantFailure(t, writer.Bash("for i in $(seq 500); do "+chunk+" >$i && echo $i >>confirmed; ((i < 40)) || sleep 0.3; done"), "paused", "disk_reserve")
	wantFailure(t, writer.Bash("true"), "did not run", "disk_reserve")
	reader.Expect("cat f", "kept")
	awaitNoRoom(t, stack, "disk_reserve")

	makeRoom()
	writer.Must("true")     // it is thawed in the background
	killSandboxes(t, stack) // so that the files are read from the host's disk
	rig.Contains(t, writer.Must("for i in $(<confirmed); do "+chunk+" | cmp - $i || exit; done; echo whole; test $i -gt 5"), "whole")
	writeRunRead(t, stack.Session(t))
}
