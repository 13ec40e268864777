package sandbox

import (
	"bufio"
	"crypto/rand"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

// Otherwise a script would go on to its next step, and a guest would report the kill as its program's exit code.
func TestNoProcessSeesAnotherDieAsItsGroupIsKilled(t *testing.T) {
	group, err := parentCgroup("envworker-test-" + rand.Text())
	if err != nil {
		t.Fatal(err)
	}
	procs := []string{group.file("pids.max", "pids.max"), group.file("freezer.state", "cgroup.freeze")}
	for i, file := range procs {
		if err := os.MkdirAll(filepath.Dir(file), 0o755); err != nil {
			t.Fatal(err)
		}
		procs[i] = filepath.Join(filepath.Dir(file), "cgroup.procs")
	}
	defer func() {
		if err := group.remove(t.Context()); err != nil {
			t.Error(err)
		}
	}()
	for round := range 10 {
		// The watcher is far behind the watched in the order of IDs. It spins, so that it has a CPU when the time comes.
		script := exec.CommandContext(t.Context(), "bash", "-ec", `echo $$ | tee "$@" >/dev/null
			exec 3< <(exec sleep 600)
			for i in {1..100}; do sleep 600 & done >/dev/null
			(echo ready; until read -u 3 -t 0; do :; done; echo went on) &`, "bash", procs[0], procs[1])
		printed, err := script.StdoutPipe()
		if err == nil {
			err = script.Start()
		}
		if err != nil {
			t.Fatal(err)
		}
		lines := bufio.NewReader(printed)
		ready, _ := lines.ReadString('\n')
		err = group.kill(t.Context())
		rest, _ := io.ReadAll(lines)
		_ = script.Wait() // it may have been killed
		if err != nil || ready+string(rest) != "ready\n" {
			t.Fatalf("round %d printed %q: %v", round, ready+string(rest), err)
		}
	}
}
