package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/tools"
)

// writeRunRead is the main job: write a program, run it, and read its output back.
func writeRunRead(t *testing.T, s *rig.Session) {
	t.Helper()
	if result := s.Tool("write", rig.Input{"file_path": "bin/sum.sh", "content": "echo $(($1 + $2)) > sum.txt\n"}); result.IsError {
		t.Fatal(result.Text())
	}
	s.Must("bash bin/sum.sh 40 2")
	if got := s.Tool("read", rig.Input{"file_path": "/workspace/sum.txt"}).Text(); got != "42\n" {
		t.Errorf("read gave %q", got)
	}
}

func TestSandboxOnTheHostImage(t *testing.T) {
	t.Parallel()
	s := rig.Shared().Session(t)
	writeRunRead(t, s)
	s.Expect(`pwd; echo $LANG; test -w "$HOME" && id -un`, "/workspace\nC.UTF-8\nroot")
	s.Expect(`getent hosts localhost >/dev/null && getent hosts "$(uname -n)" >/dev/null && echo known`, "known")
	s.Expect(`for i in $(seq 30); do (sleep 0.1 &); done
		while grep -qs sleep /proc/[0-9]*/comm && ((n++ < 600)); do read -t 0.1 <> <(:); done
		echo $(cat /proc/[0-9]*/status 2>/dev/null | grep -c '^State:.Z')`, "0")
}

func TestSandboxHonoursTheImagesUserAndVariables(t *testing.T) {
	t.Parallel()
	s := rig.SharedNonRoot().Session(t)
	writeRunRead(t, s)
	s.Expect(`id -un; echo $HOME $FROM_IMAGE; touch ~/x /tmp/x; stat -c %U sum.txt; touch /etc/x 2>/dev/null || echo refused`,
		"builder\n/home/builder yes\nbuilder\nrefused")
	s.Expect(`grep CapEff /proc/self/status`, "CapEff:\t0000000000000000")
}

func TestSandboxesShareNothingWithTheHostOrEachOther(t *testing.T) {
	t.Parallel()
	stack := rig.Shared()
	a, b := stack.Session(t), stack.Session(t)
	a.Must(`echo a | tee mine /tmp/mine /dev/shm/mine ~/mine; sleep 600 >/dev/null &`)
	b.Expect(`ls mine /tmp/mine /dev/shm/mine ~/mine 2>/dev/null; grep -ls sleep /proc/[0-9]*/comm; echo none`, "none")

	for _, kind := range []string{"user", "pid", "mnt", "net", "ipc", "uts", "cgroup"} {
		host, err := os.Readlink("/proc/self/ns/" + kind)
		rig.Check(t, err)
		if first, second := a.Must("readlink /proc/self/ns/"+kind), b.Must("readlink /proc/self/ns/"+kind); first == host || first == second {
			t.Errorf("namespaces: the host has %s, and the sandboxes %s and %s", host, first, second)
		}
	}
	const hostID = `read _ id _ </proc/self/uid_map; echo $id`
	if first, second := a.Must(hostID), b.Must(hostID); first == "0" || first == second {
		t.Errorf("root is the host's user %s in one sandbox, and %s in the other", first, second)
	}
	a.Expect(`grep -E '^(Seccomp|NoNewPrivs):' /proc/self/status`, "NoNewPrivs:\t1\nSeccomp:\t2")
	a.Expect(`ls /sys/class/net; ls `+stack.Worker.Dir+` /etc/shadow /etc/ssh 2>/dev/null; true`, "lo")
	for _, command := range []string{"touch /usr/x", "touch /.envworker/x", "mount -t tmpfs x /mnt", "unshare -U true", "cat /proc/1/environ",
		"mknod /tmp/disk b 7 0", "echo 1 >/proc/sys/vm/drop_caches", "mkdir /sys/fs/cgroup/x"} {
		if result := a.Bash(command); !result.IsError || strings.Contains(result.Text(), "not found") {
			t.Errorf("%s gave %s", command, result.Text())
		}
	}
	everything := a.Must(`env; cat /proc/[0-9]*/{environ,cmdline} 2>/dev/null | tr '\0' ' '`)
	if strings.Contains(everything, stack.Hub.LinkToken) || strings.Contains(everything, stack.Hub.APIToken) {
		t.Error("a token is in the sandbox")
	}
}

func TestOnlyTheGuestMayUseItsSocket(t *testing.T) {
	t.Parallel()
	s := rig.Shared().Session(t)
	s.Expect(`V=kept; perl -MIO::Socket::UNIX -e '
		$s = IO::Socket::UNIX->new("/.envworker/sock") or die $!;
		$SIG{PIPE} = "IGNORE"; $hello = q({"version":1,"kind":"control"});
		print $s pack("NN", length $hello, 0), $hello;
		print "heard ", 0 + sysread($s, $_, 1), "\n"'`, "heard 0")
	s.Expect(`for signal in $(seq 64); do kill -$signal 1; done; echo $V`, "kept")
}

func TestSpillStartsAboveOneHundredThousandCharacters(t *testing.T) {
	t.Parallel()
	s := rig.Shared().Session(t)
	const lines = `for i in $(seq 10000); do printf 'é%08d\n' $i; done`
	if whole := s.Bash(lines).Text(); utf8.RuneCountInString(whole) != tools.MaxChars || !strings.HasSuffix(whole, "é00010000\n") {
		t.Errorf("got %d characters", utf8.RuneCountInString(whole))
	}
	const path = tools.SpillDir + "/long.txt"
	preview := s.Begin(rig.BashCall("long", lines+"; printf x"))().Text()
	rig.Contains(t, preview, "é00000001\n", "saved to: "+path+" ", "10001 lines", "é00010000\nx")
	if n := utf8.RuneCountInString(preview); n > 12_000 {
		t.Errorf("the preview has %d characters", n)
	}
	for _, line := range []int{1, 5000, 10000} {
		if got := s.Tool("read", rig.Input{"file_path": path, "view_range": []int{line, line}}).Text(); strings.TrimSpace(got) != fmt.Sprintf("é%08d", line) {
			t.Errorf("line %d is %q", line, got)
		}
	}
}

func TestSpillOfThreeHundredMegabytesTakesLittleMemory(t *testing.T) {
	t.Parallel()
	stack := rig.NewStack(t, "sandbox: {warm: 0}")
	s := stack.Session(t)
	s.Must("true")
	var guests []int
	rig.Eventually(t, "one guest", func() bool { guests = rig.Processes(stack.Worker.StateDir, "/guest"); return len(guests) == 1 })
	before := map[int]int64{}
	for _, pid := range []int{stack.Worker.PID, guests[0]} {
		rig.Check(t, os.WriteFile(fmt.Sprintf("/proc/%d/clear_refs", pid), []byte("5"), 0)) // resets the peak
		before[pid] = rig.Memory(pid, "VmHWM")
	}
	const output = "yes 0123456789abcdefghi | head -c 300000000"
	rig.Contains(t, s.Begin(rig.BashCall("big", output))().Text(), "300000000 bytes, 15000000 lines. All of it is saved")
	for pid, was := range before {
		if grown := rig.Memory(pid, "VmHWM") - was; was == 0 || grown >= 20<<20 {
			t.Errorf("process %d had %d bytes and grew by %d", pid, was, grown)
		}
	}
	s.Must(output + " | cmp - " + tools.SpillDir + "/big.txt")
}

func TestCallRunsOnceAndCanBeCancelled(t *testing.T) {
	t.Parallel()
	s := rig.Shared().Session(t)
	call := rig.BashCall("once", "echo x >> count; touch begun; sleep 600")
	first, second := s.Begin(call), s.Begin(call)
	s.AwaitFile("begun")
	if cancelled, err := s.Cancel(t.Context(), call.ID); err != nil || !cancelled {
		t.Fatal(cancelled, err)
	}
	result := first()
	rig.Contains(t, result.Text(), "cancelled")
	if !result.IsError || second().Text() != result.Text() || s.Begin(call)().Text() != result.Text() {
		t.Errorf("the three results differ, or this is no error: %s", result.Text())
	}
	s.Expect("cat count; grep -ls sleep /proc/[0-9]*/comm; true", "x")
}
