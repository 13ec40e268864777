package mcpbridge

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"
)

func shell(script string) Server { return Server{Command: []string{"sh", "-c", script}} }

func TestAFloodOnStderrBlocksNothing(t *testing.T) {
	t.Parallel()
	h := start(t, stdioServer("plain"))
	for range 3 {
		h.gives("s_noisy", "", "ran noisy")
	}
}

func TestAFailedStartGivesItsCause(t *testing.T) {
	t.Parallel()
	secretive := shell(`echo "bad key $KEY" >&2; exit 1`)
	secretive.Env, secretive.Secrets = map[string]string{"KEY": "hunter2-hunter2"}, []string{"hunter2-hunter2"}
	mute := shell("echo Usage: serve --stdio; exec sleep 60")
	mute.ConnectTimeout = 2 * time.Second
	h := startAll(t, map[string]Server{
		"exits": shell("printf 'missing token' >&2; exit 2"), "secretive": secretive, "mute": mute,
		"absent": {Command: []string{"no-such-program"}}, "spaced": {Command: []string{"npx -y server"}},
		"nouser": {Command: []string{"true"}, User: "no-such-user"}, "nodir": {Command: []string{"true"}, Dir: "/no/such/dir"},
		"good": stdioServer("plain"),
	})
	h.fails("exits_x", "", "did not run", "exit status 2", "missing token")
	h.fails("secretive_x", "", "bad key [secret]")
	eventually(t, "a start that prints in time", func() bool {
		return strings.Contains(h.fails("mute_x", "", "connect_timeout of 2s"), "Usage: serve --stdio")
	})
	h.fails("absent_x", "", `no program "no-such-program" on the PATH`)
	h.fails("spaced_x", "", "each argument as an item")
	h.fails("nouser_x", "", `no user "no-such-user"`)
	h.fails("nodir_x", "", "/no/such/dir")
	h.gives("good_echo", "")
	contains(t, h.log(), "missing token")
	lacks(t, h.log(), "hunter2")
}

func TestADeathInMidCallIsNotReplayed(t *testing.T) {
	t.Parallel()
	h := start(t, stdioServer("plain"))
	for range 2 {
		h.fails("s_cut", "", "exit status 3", "out of memory", "may have run")
		equal(t, h.gives("s_count", `{"of":"cut"}`), "0")
	}
}

func TestRestartsBackOff(t *testing.T) {
	t.Parallel()
	const handshake = `; read l; id=${l#*'"id":'}; echo '{"id":'"${id%%,*}"',"result":{"protocolVersion":"2025-06-18"}}'; read l; echo '{"method":"notifications/tools/list_changed"}'`
	for _, script := range []string{"", handshake} {
		starts := filepath.Join(t.TempDir(), "starts")
		server := shell("echo >> " + starts + script)
		server.User = "root"
		began := time.Now()
		h := start(t, server)
		eventually(t, "four starts", func() bool {
			if script == "" {
				h.fails("s_x", "", "not available")
			}
			lines, _ := os.ReadFile(starts)
			return len(lines) >= 4
		})
		if took := time.Since(began); took < time.Second {
			t.Errorf("four starts of %q took only %v", script, took)
		}
	}
}

func TestStoppingEndsTheWholeProcessGroup(t *testing.T) {
	t.Parallel()
	server := stdioServer("stubborn")
	server.Command = []string{"sh", "-c", `"$0"; true`, server.Command[0]}
	h := start(t, server)
	pid := h.whoami(Caller{}).PID
	waiting := h.begin("s_wait", "")
	h.awaitCount("wait", 1)
	h.stop()
	expect(t, <-waiting, true, "the worker is stopping", "may have run")
	eventually(t, "the end of the launcher's child", func() bool { return !alive(pid) })
	h.fails("s_echo", "", "did not run", "the worker is stopping")
}

func TestAServerThatStopsReadingIsReplaced(t *testing.T) {
	t.Parallel()
	server := stdioServer("plain")
	server.Timeout = time.Second
	h := start(t, server)
	eventually(t, "deafness", func() bool { return !h.call("s_deafen", "").IsError })
	h.fails("s_echo", fmt.Sprintf(`{"fill":%q}`, strings.Repeat("x", 1<<20)))
	h.awaitCount("deafen", 0)
	h.awaitLog("stopped reading its input")
}

func TestAServerThatStopsAnsweringIsReplaced(t *testing.T) {
	t.Parallel()
	server := stdioServer("plain")
	server.Timeout, server.ConnectTimeout = 500*time.Millisecond, 2*time.Second
	h := start(t, server)
	eventually(t, "the freeze", func() bool { return !h.call("s_freeze", "").IsError })
	h.awaitCount("freeze", 0)
	h.awaitLog("did not list its tools within 2s")
}

func TestAServerHasNeitherRootNorTheWorkersEnvironment(t *testing.T) {
	t.Setenv("ANTHROPIC_ENVIRONMENT_KEY", "not-for-servers")
	closed := t.TempDir()
	must(t, os.Chmod(closed, 0o700))
	must(t, os.WriteFile(filepath.Join(closed, "sh"), []byte("#!/bin/sh\n"), 0o755))
	t.Setenv("PATH", closed+":"+os.Getenv("PATH"))
	as := func(user string) Server {
		server := shell(`id; touch ~/mine && echo "home $HOME"`)
		server.User = user
		return server
	}
	h := startAll(t, map[string]Server{
		"env":     {Command: []string{"env"}, Env: map[string]string{"GIVEN": "a b"}},
		"default": as(""), "numeric": as("1234:5678"), "named": {Command: []string{"id"}, User: "daemon"},
		"hidden": {Command: []string{filepath.Join(closed, "sh")}},
	})
	equal(t, len(regexp.MustCompile(`(?m)^\w+=`).FindAllString(h.fails("env_x", "", "GIVEN=a b", "PATH=", "HOME=", "LANG="), -1)), 4)
	text := h.fails("default_x", "", "uid=65534", "gid=65534", "home /")
	lacks(t, text, "root")
	h.fails("numeric_x", "", "uid=1234 gid=5678 groups=5678", "home /")
	h.fails("named_x", "", "uid=1(daemon)")
	h.fails("hidden_x", "", "permission denied", "runs as the user nobody")
	h.stop()
	if _, err := os.Stat(regexp.MustCompile(`home (/[\w/-]+)`).FindStringSubmatch(text)[1]); err == nil {
		t.Error("its directory is left behind")
	}
}

func TestASweepTakesOnlyAbandonedDirectories(t *testing.T) {
	t.Parallel()
	held, err := makeScratch(account{})
	must(t, err)
	defer held.remove()
	abandoned, err := makeScratch(account{})
	must(t, err)
	must(t, os.WriteFile(abandoned.Name()+"/cache", nil, 0o600))
	must(t, abandoned.Close())
	eventually(t, "the sweep", func() bool {
		sweepScratch()
		_, err := os.Stat(abandoned.Name())
		return err != nil
	})
	_, err = os.Stat(held.Name())
	must(t, err)
}

func TestAMalformedReplyFailsItsCallAtOnce(t *testing.T) {
	t.Parallel()
	h := start(t, shell(`while read -r line; do
		id=${line#*'"id":'}
		case $line in
		*'"initialize"'*) reply='"result": {"protocolVersion": "2025-06-18", "capabilities": {}}';;
		*tools/list*) reply='"result": {"tools": [{"name": "nan"}, {"name": "code"}]}';;
		*'"nan"'*) reply='"result": {"structuredContent": {"mean": NaN}}';;
		*'"code"'*) reply='"error": {"code": "ENOENT", "message": "no such ticket"}';;
		*) continue;;
		esac
		echo "{\"jsonrpc\": \"2.0\", \"id\": ${id%%,*}, $reply}"
	done`))
	h.fails("s_nan", "", "malformed", "may have run", "NaN")
	h.fails("s_code", "", "malformed", "no such ticket")
}

func TestAServerThatEndsBeforeAWriteIsQuotedToItsLastLine(t *testing.T) {
	t.Parallel()
	// The notification that ends the handshake meets a closed pipe, while most of the output is still unread.
	h := start(t, shell(`read l; id=${l#*'"id":'}; exec <&-
		printf '%s\n' '{"id":'"${id%%,*}"',"result":{"protocolVersion":"2025-06-18"}}' "$(yes | head -n 20000)" 'last words'; exit 3`))
	h.fails("s_x", "", "exit status 3", "last words")
}

func TestOutputThatIsReadLateIsNotLost(t *testing.T) {
	t.Parallel()
	for _, text := range []string{"last words", ""} {
		reader, writer, err := os.Pipe()
		must(t, err)
		defer reader.Close()
		defer writer.Close() // until then it is as if a child held it
		fmt.Fprint(writer, text)
		must(t, reader.SetReadDeadline(time.Unix(1, 0)))
		got, err := io.ReadAll(&output{pipe: reader})
		must(t, err)
		equal(t, string(got), text)
	}
}
