package e2e

import (
	"context"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/internal/audit"
	"github.com/envworker/envworker/internal/egress"
)

// networkPins sends every name in these tests to loopback, so that not even a fault could reach further.
const networkPins = `{wiki.example.com: 127.0.0.1, git.example.com: 127.0.0.1, mirror.example.com: 127.0.0.1, db.example.com: 127.0.0.1,
      billing.example.com: 127.0.0.1}`

// networkWorld is a worker and the servers around it. Sandboxes have each port in a variable of the same name.
type networkWorld struct {
	*rig.Stack
	ports  map[string]string
	caFile string
	proxy  *networkProxy
}

func newNetworkWorld(t *testing.T) *networkWorld {
	sites := networkSites(t)
	plain, secure := httptest.NewServer(sites), httptest.NewTLSServer(sites)
	t.Cleanup(plain.Close)
	t.Cleanup(secure.Close)
	w := &networkWorld{caFile: filepath.Join(t.TempDir(), "ca.pem"), proxy: newNetworkProxy(t, plain.Listener.Addr()), ports: map[string]string{
		"HTTP": networkPort(plain.Listener), "HTTPS": networkPort(secure.Listener),
		"ECHO": networkServe(t, func(conn *net.TCPConn) { _, _ = io.Copy(conn, conn) }),
	}}
	rig.Check(t, os.WriteFile(w.caFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: secure.Certificate().Raw}), 0o600))
	return w
}

// expand fills in $CA, $PINS, $PROXY, $PORTS and the ports by name.
func (w *networkWorld) expand(text string) string {
	ports, _ := json.Marshal(w.ports)
	others := map[string]string{"CA": w.caFile, "PINS": networkPins, "PROXY": w.proxy.URL, "PORTS": string(ports)}
	return os.Expand(text, func(name string) string { return w.ports[name] + others[name] })
}

func (w *networkWorld) start(t *testing.T, config string) {
	w.Stack = rig.NewStack(t, w.expand(config),
		"GIT_TOKEN="+networkGitToken, "MIRROR_PASSWORD="+networkMirrorPassword, "PROXY_PASSWORD="+networkProxyPassword)
}

func (w *networkWorld) auditLog(t *testing.T) string {
	return string(networkMust(os.ReadFile(filepath.Join(w.Worker.StateDir, "audit.jsonl")))(t))
}

// events returns a session's network and secret events.
func (w *networkWorld) events(t *testing.T, s *rig.Session) (events []audit.Event) {
	for line := range strings.Lines(w.auditLog(t)) {
		var event audit.Event
		if json.Unmarshal([]byte(line), &event) == nil && event.Session == s.ID && (event.Type == audit.Network || event.Type == audit.Secret) {
			events = append(events, event)
		}
	}
	return events
}

// networkRefused expects a command to fail, and its result to have the parts.
func networkRefused(t *testing.T, s *rig.Session, command string, parts ...string) {
	t.Helper()
	result := s.Bash(command)
	if rig.Contains(t, result.Text(), parts...); !result.IsError || strings.Contains(result.Text(), "this is") {
		t.Errorf("%s got through:\n%s", command, result.Text())
	}
}

func TestNetwork(t *testing.T) {
	t.Parallel()
	w := newNetworkWorld(t)
	w.ports["SSH"], w.ports["PGPORT"] = networkSSH(t), networkPostgres(t)
	held := networkMust(net.Dial("tcp4", w.expand("127.0.0.1:$ECHO")))(t) // its own port is ours, and nothing listens there
	t.Cleanup(func() { held.Close() })
	_, w.ports["CLOSED"], _ = net.SplitHostPort(held.LocalAddr().String())
	w.start(t, `
sandbox:
  warm: 1
  env: $PORTS
  network:
    allow: ["wiki.example.com:$HTTP", "wiki.example.com:$HTTPS", "wiki.example.com:$ECHO", "wiki.example.com:$CLOSED",
      "git.example.com:$HTTPS", "git.example.com:$SSH", "mirror.example.com:$HTTPS", "db.example.com:$PGPORT"]
    hosts: $PINS
    ca_file: $CA
  secrets:
    GIT_TOKEN: {value: {env: GIT_TOKEN}, hosts: ["git.example.com:$HTTPS"]}
    MIRROR_PASSWORD: {value: {env: MIRROR_PASSWORD}, hosts: ["mirror.example.com:$HTTPS"]}
profiles:
  closed: {warm: 0, network: {allow: []}}
  builder: {warm: 0, image: `+rig.DebianImage(t, "builder")+`}
  proxied:
    warm: 0
    network:
      allow: [wiki.example.com, 192.0.2.0/25, "db.example.com:$HTTP"]
      hosts: {wiki.example.com: 192.0.2.9}
      proxy: {url: "$PROXY", username: agents, password: {env: PROXY_PASSWORD}, bypass: [db.example.com]}
`)
	run := func(name, profile string, test func(*testing.T, *rig.Session)) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, w.Session(t, "envworker.profile", profile))
		})
	}

	run("clients need no settings", "default", func(t *testing.T, s *rig.Session) {
		s.Expect(`env | grep -ci proxy= || true`, "0")
		s.Expect(`curl -fsS http://wiki.example.com:$HTTP https://WIKI.example.com:$HTTPS`, "this is wiki.example.com\nthis is WIKI.example.com")
		s.Expect(`node -e 'for (const host of ["wiki", "git"])
			console.log((await (await fetch("https://" + host + ".example.com:" + process.env.HTTPS)).text()).trim())' --input-type=module`,
			"this is wiki.example.com\nthis is git.example.com")
		s.Expect(`ssh -q -o StrictHostKeyChecking=no -p $SSH git@git.example.com uptime`, "ssh ran uptime")
		rig.Eventually(t, "PostgreSQL", func() bool { return !s.Bash(`pg_isready -h db.example.com -U agent`).IsError })
		s.Expect(`psql -h db.example.com -U agent -Atc 'select sum(n) from generate_series(1, 100) n' postgres`, "5050")
	})

	run("git with a token that the sandbox cannot print", "default", func(t *testing.T, s *rig.Session) {
		s.Expect(`git clone -q https://x-access-token:$GIT_TOKEN@git.example.com:$HTTPS/app && cd app && cat README`, "cloned")
		s.Must(`head -c 2M /dev/urandom >big && git add big && git -c user.name=a -c user.email=a@example.com commit -qm big && git push -q origin HEAD:big`)
		networkRefused(t, s, `git ls-remote https://x-access-token:guess@git.example.com:$HTTPS/app`, "Authentication failed")

		seen := s.Must(`echo $GIT_TOKEN; cat .git/config /proc/self/environ | tr -d '\0'
			GIT_TRACE_CURL=1 GIT_TRACE_REDACT=0 git ls-remote
			curl -fsSi -H "Authorization: Bearer $GIT_TOKEN" https://git.example.com:$HTTPS/echo | tee echoed`)
		rig.Contains(t, seen, egress.Placeholder("GIT_TOKEN"), "genuine=true Bearer ****", "Echo: Bearer [secret]")
		s.Expect(`tail -1 echoed | cut -d' ' -f4 | grep -c '\*\*\*\*'`, "1") // in base64 too
		for _, host := range []string{"wiki", "mirror"} {                    // the second has a secret of its own
			s.Expect(`curl -fsS -H "Authorization: Bearer $GIT_TOKEN" https://`+host+`.example.com:$HTTPS/echo | cut -d' ' -f1`, "genuine=false")
		}
		networkRefused(t, s, `curl -sS --fail-with-body -H "Host: wiki.example.com" https://git.example.com:$HTTPS`, "Host header")
		for where, text := range map[string]string{"results": seen, "audit log": w.auditLog(t), "worker's log": w.Worker.Output()} {
			if strings.Contains(text, networkGitToken) {
				t.Errorf("the token is in the %s", where)
			}
		}
		if !slices.ContainsFunc(w.events(t, s), func(e audit.Event) bool {
			return e.Type == audit.Secret && e.Secret == "GIT_TOKEN" && e.Target == w.expand("git.example.com:$HTTPS") && e.Call != ""
		}) {
			t.Errorf("no use of the secret is in the audit log: %+v", w.events(t, s))
		}
	})

	run("TLS ends only for a secret's hosts", "default", func(_ *testing.T, s *rig.Session) {
		s.Expect(`for host in wiki git; do curl -fsSv https://$host.example.com:$HTTPS 2>&1 | grep -Po 'issuer: .*\K(Acme|envworker)'; done`, "Acme\nenvworker")
	})

	run("pip", "default", func(_ *testing.T, s *rig.Session) {
		const install = `pip install -q --disable-pip-version-check --no-input greet --index-url `
		s.Expect(install+`https://agent:$MIRROR_PASSWORD@mirror.example.com:$HTTPS/packages/pypi && greet-pip`, "installed by pip")
	})

	run("npm", "default", func(t *testing.T, s *rig.Session) {
		s.Expect(`mirror=//mirror.example.com:$HTTPS/packages/npm/
			printf '%s\n' registry=https:$mirror "$mirror:_auth=$(printf agent:$MIRROR_PASSWORD | base64 -w0)" >~/.npmrc
			npm install -g --no-audit --no-update-notifier greet >/dev/null && greet-npm`, "installed by npm")
		networkRefused(t, s, `curl -fsS https://mirror.example.com:$HTTPS/packages/npm/greet`, "401")
	})

	run("a refusal is explained in its call, and audited", "default", func(t *testing.T, s *rig.Session) {
		bash := func(id, command string, parts ...string) {
			rig.Contains(t, s.Begin(rig.BashCall(id, command))().Text(), parts...)
		}
		bash("name", `curl -sS http://billing.example.com:$HTTP`, "billing.example.com is blocked", "sandbox.network.allow", "Could not resolve")
		bash("port", `curl -sS http://db.example.com:$HTTP`, w.expand("db.example.com:$HTTP is blocked"), "sandbox.network.allow", "curl: (")
		bash("down", `curl -sS http://wiki.example.com:$CLOSED`, w.expand("wiki.example.com:$CLOSED is allowed, but"), "connection refused")
		s.Expect(`echo said once`, "said once")
		bash("fine", `curl -sS http://wiki.example.com:$HTTP`, "this is")
		var got string
		for _, e := range w.events(t, s) {
			got += fmt.Sprintln(e.Call, e.Action, e.Target, e.Address, e.Rule != "", e.IsError)
		}
		if want := w.expand("name deny billing.example.com  false false\nport deny db.example.com:$HTTP  false false\n" +
			"down allow wiki.example.com:$CLOSED 127.0.0.1 true true\nfine allow wiki.example.com:$HTTP 127.0.0.1 true false\n"); got != want {
			t.Errorf("the audit log has:\n%swant:\n%s", got, want)
		}
	})

	run("no rule, no network", "closed", func(t *testing.T, s *rig.Session) {
		networkRefused(t, s, `curl -sS http://wiki.example.com:$HTTP`, "wiki.example.com is blocked: it is not in sandbox.network.allow")
	})

	run("localhost is the sandbox's own", "default", func(t *testing.T, s *rig.Session) {
		for _, host := range []string{"localhost", "127.0.0.1", "127.0.0.53", "0.0.0.0", "sandbox", "198.18.0.1"} {
			networkRefused(t, s, `curl -sS http://`+host+`:$HTTP`, "curl: (7)")
		}
		s.Expect(`echo own >index.html; python3 -m http.server $HTTP &>/dev/null &
			until curl -fs localhost:$HTTP; do sleep 0.05; done; curl -fsS 198.18.0.1:$HTTP wiki.example.com:$HTTP
			python3 -c 'import socket; socket.socket(type=socket.SOCK_DGRAM).bind(("", 53)); print(socket.gethostbyname("app.localhost"))'`,
			"own\nown\nthis is wiki.example.com\n127.0.0.1")
		if events := w.events(t, s); len(events) != 1 {
			t.Errorf("the worker saw %+v", events)
		}
	})

	run("processes cannot widen the policy", "default", func(t *testing.T, s *rig.Session) {
		s.Expect(`ls /sys/class/net; unshare -rn true 2>/dev/null || echo no namespace`, "lo\nno namespace")
		s.Expect(`python3 -c '
import os, socket, struct
def change(family, kind, body):
    link = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, family)
    link.send(struct.pack("IHHII", 16 + len(body), kind, 5, 0, 0) + body)
    print(os.strerror(-struct.unpack_from("i", link.recv(999), 16)[0]))
change(0, 25, bytes([2]) + bytes(11))  # delete the default route
change(12, 16, bytes([0, 0, 0, 10]))   # begin a change to nftables
'`, "Operation not permitted\nOperation not permitted")
		networkRefused(t, s, `echo x >/dev/udp/wiki.example.com/$ECHO`, "Operation not permitted")
		networkRefused(t, s, `echo x >>`+egress.BundlePath, "Permission denied")
		// Only the guest may ask the worker for a connection.
		s.Expect(`python3 -c '
import glob, os, socket, stat, struct
worker, hello = socket.socket(socket.AF_UNIX), b"{\"version\": 1, \"kind\": \"network\"}"
worker.connect(next(path for path in glob.glob("/.envworker/*") if stat.S_ISSOCK(os.stat(path).st_mode)))
try:
    worker.send(struct.pack(">II", len(hello), 0) + hello + b"\0\0\x10wiki.example.com".ljust(258, b"\0"))
    print(worker.recv(1) or "closed")
except ConnectionError:
    print("closed")
'`, "closed")
		// An address from one name leads to that name, whatever the sandbox calls it.
		s.Must(`echo "$(getent ahostsv4 db.example.com | cut -d' ' -f1 | head -1) billing.example.com" >>/etc/hosts`)
		networkRefused(t, s, `curl -sS http://billing.example.com:$HTTP`, w.expand("db.example.com:$HTTP is blocked"))
	})

	run("bytes pass unchanged, on a bounded number of connections", "default", func(t *testing.T, s *rig.Session) {
		got := s.Must(`ulimit -Sn 4096; python3 -c '
import os, socket, threading
def connect(): return socket.create_connection(("wiki.example.com", int(os.environ["ECHO"])))
data, first = os.urandom(20 << 20), connect()
threading.Thread(target=lambda: (first.sendall(data), first.shutdown(socket.SHUT_WR))).start()
print("same", first.makefile("rb").read() == data)
held = []
try:
    while len(held) < 2000:
        conn = connect()
        conn.send(b"x"), conn.recv(1), held.append(conn)
except ConnectionError:
    print("held", len(held))
'`)
		rig.Contains(t, got, "same True", fmt.Sprint("held ", egress.MaxConnections), "connections open, which is the most")
	})

	run("an image with a user of its own", "builder", func(_ *testing.T, s *rig.Session) {
		s.Expect(`id -un; head -1 $SSL_CERT_FILE; exec 5<>/dev/tcp/wiki.example.com/$ECHO; echo back >&5; head -1 <&5`,
			"builder\n-----BEGIN CERTIFICATE-----\nback")
	})

	run("an upstream proxy", "proxied", func(t *testing.T, s *rig.Session) {
		s.Expect(`curl -fsS http://wiki.example.com http://192.0.2.7 http://db.example.com:$HTTP`,
			"this is wiki.example.com\nthis is 192.0.2.7\nthis is db.example.com")
		networkRefused(t, s, `curl -sS http://192.0.2.200`, "192.0.2.200:80 is blocked: it is not in sandbox.network.allow")
		if got := w.proxy.targets(); !slices.Equal(got, []string{"192.0.2.9:80", "192.0.2.7:80"}) {
			t.Errorf("the proxy was asked for %q", got)
		}
	})
}

func TestNetworkThroughReloadsAndRestarts(t *testing.T) {
	t.Parallel()
	w := newNetworkWorld(t)
	freezeAfter := "500ms"
	config := func(allow, more string) string {
		return `sandbox: {warm: 0, env: $PORTS, network: {hosts: $PINS, allow: [` + allow + `]` + more + "}}\nlifecycle: {freeze_after: " + freezeAfter + "}\n"
	}
	reload := func(allow, more string) {
		if !w.Worker.Reload(w.expand(config(allow, more))) {
			t.Fatal("the reload failed")
		}
	}
	w.start(t, config(`"wiki.example.com:$ECHO", "db.example.com:$ECHO"`, ""))
	s := w.Session(t)
	s.Must(`exec 5<>/dev/tcp/wiki.example.com/$ECHO 6<>/dev/tcp/db.example.com/$ECHO; ask() { echo hi >&$1 && head -1 <&$1; }; ask 5; ask 6`)

	const rules = `"wiki.example.com:$ECHO", "wiki.example.com:$HTTPS"`
	reload(rules, ", ca_file: $CA")
	networkRefused(t, s, `cat <&6`, "Connection reset", w.expand("db.example.com:$ECHO is blocked"))
	s.Expect(`ask 5; curl -fsS --cacert `+egress.BundlePath+` https://wiki.example.com:$HTTPS`, "hi\nthis is wiki.example.com")
	freezeAfter = "1h" // the job below must run while there is no worker to thaw it
	reload(rules, "")
	networkRefused(t, s, `curl -fsS --cacert `+egress.BundlePath+` https://wiki.example.com:$HTTPS`, "curl: (60)")

	// A connection that the worker's death cuts must not look finished. One made meanwhile waits for the next worker.
	s.Must(`address=$(getent ahostsv4 wiki.example.com | cut -d' ' -f1 | head -1)
		{ cat <&5; until [ -e killed ]; do sleep 0.02; done; exec 7<>/dev/tcp/$address/$ECHO; touch dialled; ask 7; touch done; } &>log &`)
	rig.Eventually(t, "the trial sandboxes to go", func() bool { return len(rig.Processes(w.Worker.StateDir, "/guest")) == 1 })
	workspace := fmt.Sprintf("/proc/%d/root/workspace/", rig.Processes(w.Worker.StateDir, "/guest")[0])
	w.Worker.Kill()
	rig.Check(t, os.WriteFile(workspace+"killed", nil, 0o644))
	rig.Eventually(t, "the connection", func() bool { _, err := os.Stat(workspace + "dialled"); return err == nil })
	w.Worker.Start()
	s.AwaitFile("done")
	s.Expect(`cat log`, "cat: -: Connection reset by peer\nhi")
}

func TestNetworkTrafficKeepsASessionAwake(t *testing.T) {
	t.Parallel()
	w, quiet := newNetworkWorld(t), make(chan struct{})
	w.ports["DRIP"] = networkServe(t, func(conn *net.TCPConn) {
		for err := error(nil); err == nil; _, err = conn.Write([]byte("x")) {
			select {
			case <-time.After(50 * time.Millisecond):
			case <-quiet:
				return
			}
		}
	})
	w.start(t, `sandbox: {warm: 0, env: $PORTS, network: {hosts: $PINS, allow: ["wiki.example.com:$DRIP"]}}`+"\nlifecycle: {freeze_after: 1s}\n")
	downloading, idle := w.Session(t), w.Session(t)
	downloading.Must(`exec 5</dev/tcp/wiki.example.com/$DRIP; read -rn1 <&5`) // then nothing reads, so no CPU is used
	idle.Must(`true`)
	frozen := func(s *rig.Session) bool {
		for _, info := range networkMust(w.Hub.Client.Sessions(context.Background()))(t) {
			if info.ID == s.ID {
				return info.State == "frozen"
			}
		}
		return false
	}
	rig.Eventually(t, "the idle session to freeze", func() bool { return frozen(idle) })
	if frozen(downloading) {
		t.Error("a session was frozen while it had traffic")
	}
	close(quiet)
	rig.Eventually(t, "the other to freeze", func() bool { return frozen(downloading) })
}
