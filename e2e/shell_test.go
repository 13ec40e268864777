package e2e

import (
	"regexp"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/tools"
)

// shellOnEachImage runs a test as root on the host's image, and as another user on a Debian image.
func shellOnEachImage(t *testing.T, test func(*testing.T, *rig.Session)) {
	t.Parallel()
	for name, stack := range map[string]func() *rig.Stack{"host": rig.Shared, "non-root": rig.SharedNonRoot} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, stack().Session(t))
		})
	}
}

// shellWant checks a result against a pattern for all of its text, less the last newline, and returns the submatches.
func shellWant(t *testing.T, result tools.Result, isError bool, pattern string) []string {
	t.Helper()
	match := regexp.MustCompile(`(?s)^(?:` + pattern + `)$`).FindStringSubmatch(strings.TrimSuffix(result.Text(), "\n"))
	if match == nil || result.IsError != isError {
		t.Fatalf("got error=%v %.1500q\nwant error=%v %s", result.IsError, result.Text(), isError, pattern)
	}
	return match
}

func TestShellKeepsItsState(t *testing.T) {
	shellOnEachImage(t, func(t *testing.T, s *rig.Session) {
		s.Expect(`echo $PWD $LANG; touch ~/f; mkdir d; cd d; export A=1; B=2; f() { echo é; }`, "/workspace C.UTF-8")
		s.Expect(`echo $PWD $A $B $(f)`, "/workspace/d 1 2 é")
		s.Expect(`echo`, tools.NoOutput)
		s.Expect(`echo 1; echo 2 >&2; echo 3 >/dev/stderr; echo 4 >/dev/stdout; cat; cat <(echo 5)`, "1\n2\n3\n4\n5")
		s.Expect(`printf '\033[31mred\033[0m \377\0'`, "red \uFFFD\uFFFD")
		s.Expect("printf %s '"+strings.Repeat("x", 200_000)+"' | wc -c", "200000")
		shellWant(t, s.Bash(`printf oops; (exit 3)`), true, `oops\n\[exit code 3\]`)
		shellWant(t, s.Bash(`echo "$(`), true, `.*unexpected EOF.*`)
		shellWant(t, s.Bash(`read -r x </dev/tty`), true, `.*/dev/tty.*`)
		s.Must(`exec >/dev/null 2>&1`)
		s.Expect(`echo $B`, "2")
		shellWant(t, s.Tool("bash", rig.Input{"command": "true", "timeout_ms": []int{1}}), true, `.*timeout_ms.*`)

		for _, end := range []string{`exit 7`, `set -e; false`, `kill -KILL $$`} {
			shellWant(t, s.Bash(end), true, `\[The shell .*\[exit code \d+\]`)
			s.Expect(`echo $PWD $A $B`, "/workspace/d 1")
		}
	})
}

func TestShellTimeoutSparesEarlierJobsAndRestartDoesNot(t *testing.T) {
	shellOnEachImage(t, func(t *testing.T, s *rig.Session) {
		s.Must(`export A=1; { until [[ -e go ]]; do sleep 0.01; done; echo from the job; touch told; exec sleep 600; } & echo $! >job`)
		const stubborn = `echo begun; setsid bash -c 'trap "" TERM INT HUP; echo $$ >victim; exec sleep 600' | cat; touch late`
		rig.Eventually(t, "a command that got under way before its timeout", func() bool {
			result := s.Tool("bash", rig.Input{"command": stubborn, "timeout_ms": 300})
			shellWant(t, result, true, `.*\[timed out after 300ms.*\]`)
			return strings.Contains(result.Text(), "begun\n") && !s.Bash(`test -s victim`).IsError
		})
		s.Expect(`[[ ! -e late && ! -e /proc/$(<victim) && -e /proc/$(<job) ]] && echo $A`, "1")
		s.Tool("write", rig.Input{"file_path": "go", "content": ""})
		s.AwaitFile("told")
		s.Expect(`echo next`, "from the job\nnext")

		shellWant(t, s.Tool("bash", rig.Input{"restart": true}), false, `The shell was restarted.*`)
		s.Expect(`[[ ! -e /proc/$(<job) ]] && echo "$PWD [$A]"`, "/workspace []")
	})
}

func TestShellSpills(t *testing.T) {
	shellOnEachImage(t, func(t *testing.T, s *rig.Session) {
		const emoji = `yes 😀 | head -n 100000 | tr -d '\n'`
		s.Expect(emoji, strings.Repeat("😀", 100_000))
		result := s.Bash(`printf a; ` + emoji + `; (exit 2)`)
		file := shellWant(t, result, true, `a😀+\n\n\[.*400001 bytes.*saved to: (/mnt/session/tool_outputs/\w+\.txt) .*\]\n\n😀+\n\[exit code 2\]`)[1]
		if n := utf8.RuneCountInString(result.Text()); n > 12_000 {
			t.Errorf("the preview has %d characters", n)
		}
		numbers := shellWant(t, s.Bash(`seq 1000000`), false, `1\n2\n.*1000000 lines.*saved to: (\S+) .*\n1000000`)[1]
		s.Expect(`seq 1000000 | cmp - `+numbers+` && wc -c <`+file, "400001")
		shellWant(t, s.Tool("read", rig.Input{"file_path": numbers, "view_range": []int{999_999, 1_000_000}}), false, `999999\n1000000`)
		shellWant(t, s.Tool("bash", rig.Input{"command": "yes", "timeout_ms": 50}), true, `.*\[timed out after 50ms.*\]`)
		s.Expect(`echo next`, "next")
	})
}

func TestShellOnAFullDisk(t *testing.T) {
	shellOnEachImage(t, func(t *testing.T, s *rig.Session) {
		// fallocate takes the blocks without writing them, and the loop takes what is left over.
		s.Must(`export A=1; fallocate -l $(($(df --output=avail -B1 . | tail -1) - 1000000)) big
			for i in {1..100}; do cat /dev/zero >rest$i; [[ -s rest$i ]] || break; done 2>/dev/null; :`)
		shellWant(t, s.Bash(`head -c 1000000 /dev/zero >more`), true, `.*No space left.*`)
		shellWant(t, s.Bash("cat <<E\n$A\nE"), false, `(\[.*\]\n)?1`)
		shellWant(t, s.Bash(`seq 1000000`), false, `(\[.*\]\n)?1\n2\n.*1000000 lines.*(?i:no space left).*\n1000000`)
		shellWant(t, s.Bash(`exit 3`), true, `.*\[exit code 3\]`)
		shellWant(t, s.Bash(`rm big; echo $A >more; cat more`), false, `(\[.*\]\n)?1`)
	})
}

func TestShellWithoutItsDirectories(t *testing.T) {
	shellOnEachImage(t, func(t *testing.T, s *rig.Session) {
		s.Must(`touch /tmp/f; export A=1; mkdir d; cd d`)
		s.Bash(`rm -rf /tmp /workspace /mnt/session ~`) // what is a mount point, or not this user's, is only emptied
		shellWant(t, s.Bash(`echo $A; exit`), false, `.*\n1`)
		shellWant(t, s.Bash(`ls -A /workspace; touch new; pwd`), false, `\[The directory "/workspace/d" is gone.*\]\n/workspace`)
		file := shellWant(t, s.Bash(`seq 100000`), false, `.*All of it is saved to: (\S+) .*`)[1]
		s.Expect(`wc -l <`+file, "100000")
	})
}

func TestShellSurvivesItsWorkload(t *testing.T) {
	shellOnEachImage(t, func(t *testing.T, s *rig.Session) {
		s.Must(`export A=1`)
		shellWant(t, s.Bash(`tail /dev/zero`), true, `.*memory.*\[exit code 137\]`)
		s.Bash(`sleep 600 & kill -KILL -1 $$`)
		s.Expect(`echo $A`, "1")
	})
}
