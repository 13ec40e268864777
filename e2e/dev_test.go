package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/internal/linktest"
)

// devStart starts dev in a process group of its own, as a shell would, and returns its state directory.
func devStart(t *testing.T, tmp string, env ...string) (dev *rig.Process, stateDir string) {
	t.Helper()
	cmd := rig.Command(t, append(env, "TMPDIR="+tmp), "dev", "--listen", "127.0.0.1:0")
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	dev = rig.Start(t, cmd)
	t.Cleanup(func() { dev.Stop() })
	dev.Await(`Hello from /workspace\n(?s:.*)Ctrl-C`)
	dirs, _ := filepath.Glob(filepath.Join(tmp, "*"))
	if len(dirs) != 1 {
		t.Fatalf("TMPDIR holds %v", dirs)
	}
	return dev, dirs[0]
}

func devEnds(t *testing.T, dev *rig.Process, stateDir string, signal syscall.Signal) {
	t.Helper()
	rig.Contains(t, strings.Join(rig.Traces(stateDir), "\n"), "process ", "loop ", "cgroup ")
	rig.Check(t, syscall.Kill(-dev.PID, signal))
	dev.Await("draining")
	dev.Signal(signal) // people press it twice
	if code := dev.Wait(); code != 0 {
		t.Errorf("the exit code is %d", code)
	}
	if left, _ := os.ReadDir(filepath.Dir(stateDir)); len(left)+len(rig.Traces(stateDir)) > 0 {
		t.Errorf("left behind: %v %v", left, rig.Traces(stateDir))
	}
}

func TestDevPrintsWhatWorksAndLeavesNothing(t *testing.T) {
	t.Parallel()
	dev, stateDir := devStart(t, rig.TempDir(t))
	output, _ := rig.Run(t, exec.Command("bash", "-c", dev.Await(`curl .*`)[0]))
	rig.Contains(t, output, `"text":"Hello from /workspace\n"}],"is_error":false`)

	client, err := linktest.DialMCP(t, dev.Await(`\S+/mcp`)[0], dev.Await(`Bearer (\w+)`)[1], "")
	rig.Check(t, err)
	result, err := client.CallTool(t.Context(), &mcp.CallToolParams{Name: "bash", Arguments: rig.Input{"command": "sleep 600 &"}})
	if rig.Check(t, err); result.IsError {
		t.Errorf("the result is %+v", result.Content[0])
	}
	env := strings.Fields(dev.Await(`export (.*)`)[1])
	session := dev.Await(`sessions/(\w+)/mcp`)[1]
	rig.Start(t, rig.Command(t, env, "exec", "--session", session, "bash", "-c", "touch running; sleep 600"))
	rig.Eventually(t, "the command", func() bool {
		_, code := rig.Run(t, rig.Command(t, env, "call", "--session", session, "read", `{"file_path": "running"}`))
		return code == 0
	})
	devEnds(t, dev, stateDir, syscall.SIGINT)
}

func TestDevCleansUpAfterOneThatWasKilled(t *testing.T) {
	t.Parallel()
	tmp := rig.TempDir(t)
	killed, abandoned := devStart(t, tmp)
	killed.Kill()

	config := filepath.Join(rig.TempDir(t), "config.yaml")
	rig.Check(t, os.WriteFile(config, []byte("state_dir: state\naudit: {file: audit.jsonl}\nsandbox: {warm: 0}"), 0o600))
	dev, stateDir := devStart(t, tmp, "ENVWORKER_CONFIG="+config, "ENVWORKER_API_TOKEN=my-own-token")
	rig.CheckClean(t, abandoned)
	if output := dev.Output(); strings.Contains(output, "my-own-token") || !strings.Contains(output, "Bearer $ENVWORKER_API_TOKEN") {
		t.Errorf("dev printed:\n%s", output)
	}
	devEnds(t, dev, stateDir, syscall.SIGHUP) // its terminal has closed
	if made, _ := os.ReadDir(filepath.Dir(config)); len(made) != 1 {
		t.Errorf("beside the config are %v", made)
	}
}
