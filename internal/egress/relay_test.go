package egress

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// A bench is a relay with a test in the sandbox's place.
type bench struct {
	*Relay
	t testing.TB

	mu        sync.Mutex
	events    []Event
	recordErr error
}

// loopbackGate pins the names under .test that the tests use. No other name resolves.
func loopbackGate(config Config) *Gate {
	loopback := netip.MustParseAddr("127.0.0.1")
	config.Hosts = map[string]netip.Addr{"a.test": loopback, "b.test": loopback, "example.com": loopback, "sub.example.com": loopback}
	config.Resolve = (&fakeNetwork{answers: []string{""}}).resolve
	return must(New(config))
}

func newBench(t testing.TB, config Config) *bench {
	b := &bench{t: t}
	b.Relay = NewRelay(loopbackGate(config), must(OpenAuthority(filepath.Join(t.TempDir(), "ca.pem"))), func(e Event) error {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.events = append(b.events, e)
		return b.recordErr
	})
	return b
}

func (b *bench) connect(host string, port uint16) *net.TCPConn {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	inside := must(net.Dial("tcp", listener.Addr().String()))
	b.t.Cleanup(func() { inside.Close() })
	_ = inside.SetDeadline(time.Now().Add(time.Minute))
	go b.Serve(b.t.Context(), must(listener.Accept()).(*net.TCPConn), host, port)
	return inside.(*net.TCPConn)
}

func (b *bench) wantNote(parts ...string) {
	b.t.Helper()
	notes := strings.Join(b.Notes(), "\n")
	for _, part := range parts {
		if !strings.Contains(notes, part) {
			b.t.Errorf("the notes lack %q: %s", part, notes)
		}
	}
}

// serve runs handle for each connection to the port that it returns.
func serve(t testing.TB, handle func(*net.TCPConn)) uint16 {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				handle(conn.(*net.TCPConn))
			}()
		}
	}()
	return portOf(listener)
}

func portOf(listener net.Listener) uint16 { return listener.Addr().(*net.TCPAddr).AddrPort().Port() }

func echo(conn *net.TCPConn) { _, _ = io.Copy(conn, struct{ io.Reader }{conn}) }

func allowing(t testing.TB, port uint16, hosts ...string) (config Config) {
	for _, host := range hosts {
		config.Allow = append(config.Allow, rules(t, fmt.Sprintf("%s:%d", host, port))...)
	}
	return config
}

func wantReset(t *testing.T, conn net.Conn) {
	t.Helper()
	if got, err := io.ReadAll(conn); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("got %q and %v, want a reset", got, err)
	}
}

func wantEcho(t *testing.T, conn net.Conn) {
	t.Helper()
	got := []byte("x")
	if _, err := conn.Write([]byte("y")); err != nil || must(conn.Read(got)) != 1 || got[0] != 'y' {
		t.Fatalf("got %q, %v", got, err)
	}
}

func TestServerSpeaksFirstAndAnswersAfterAHalfClose(t *testing.T) {
	port := serve(t, func(conn *net.TCPConn) {
		fmt.Fprint(conn, "hello")
		fmt.Fprint(conn, must(io.Copy(io.Discard, conn)))
	})
	b := newBench(t, allowing(t, port, "a.test"))
	conn := b.connect("a.test", port)
	must(io.ReadFull(conn, make([]byte, len("hello"))))
	must(conn.Write(make([]byte, 3_000_000)))
	_ = conn.CloseWrite()
	if got := string(must(io.ReadAll(conn))); got != "3000000" || b.Traffic() != 3_000_012 {
		t.Errorf("got %q, with %d bytes of traffic", got, b.Traffic())
	}
	if e := b.events[0]; len(b.events) != 1 || e.Host != "a.test" || e.Address.String() != "127.0.0.1" || e.Rule != fmt.Sprint("a.test:", port) {
		t.Errorf("recorded %+v", b.events)
	}
}

func TestClientGoesOnSendingAfterTheServersHalfClose(t *testing.T) {
	received := make(chan []byte, 1)
	port := serve(t, func(conn *net.TCPConn) {
		_ = conn.CloseWrite()
		received <- must(io.ReadAll(conn))
	})
	conn := newBench(t, allowing(t, port, "a.test")).connect("a.test", port)
	must(io.ReadAll(conn))
	fmt.Fprint(conn, "late")
	conn.Close()
	if got := <-received; string(got) != "late" {
		t.Errorf("got %q", got)
	}
}

func TestAServersResetIsPassedOn(t *testing.T) {
	port := serve(t, func(conn *net.TCPConn) {
		must(conn.Read(make([]byte, 1)))
		reset(conn)
	})
	conn := newBench(t, allowing(t, port, "a.test")).connect("a.test", port)
	fmt.Fprint(conn, "x")
	wantReset(t, conn)
}

func TestRefusalsAndFailuresAreExplained(t *testing.T) {
	port := serve(t, echo)
	config := allowing(t, port, "a.test", "gone.test")
	config.Allow = append(config.Allow, rules(t, "a.test:1")...)
	b := newBench(t, config)
	for _, c := range []struct {
		host string
		port uint16
		want []string
	}{
		{"b.test", port, []string{"b.test:", "not in sandbox.network.allow"}},
		{"a.test", 2, []string{"a.test:2", "sandbox.network.allow does not list that port"}},
		{"127.0.0.1", port, []string{"127.0.0.1:", "sandbox.network.allow"}},
		{"a]\n[b", port, []string{`"a]\n[b"`}},
		{"a.test", 1, []string{"a.test:1 is allowed", "connection refused"}},
		{"gone.test", port, []string{"is allowed", "does not know the name"}},
	} {
		wantReset(t, b.connect(c.host, c.port))
		b.wantNote(c.want...)
	}
	if !b.Lookup(t.Context(), "x.A.test.") || b.Lookup(t.Context(), "b.test") {
		t.Error("a lookup does not follow the rules")
	}
	b.wantNote("b.test is blocked")
	if len(b.events) != 7 {
		t.Errorf("recorded %+v", b.events)
	}
}

func TestNotesAreBoundedAndSaidOnce(t *testing.T) {
	b := newBench(t, Config{})
	for i := range 100 {
		b.Lookup(t.Context(), fmt.Sprintf("n%d.test", i/2))
	}
	if notes := b.Notes(); len(notes) != maxNotes+1 || notes[0] == notes[1] || !strings.Contains(notes[maxNotes], "more") || b.Notes() != nil {
		t.Errorf("got %q", notes)
	}
}

func TestConnectionsAreBounded(t *testing.T) {
	port := serve(t, echo)
	b := newBench(t, allowing(t, port, "a.test"))
	for range MaxConnections - 1 {
		b.flows[&flow{}] = struct{}{}
	}
	wantEcho(t, b.connect("a.test", port))
	wantReset(t, b.connect("a.test", port))
	b.wantNote("already has 1024 connections")
}

func TestNothingIsSentUnrecorded(t *testing.T) {
	port := serve(t, echo)
	b := newBench(t, allowing(t, port, "a.test"))
	b.recordErr = errors.New("the audit log is full")
	wantReset(t, b.connect("a.test", port))
	b.wantNote("the audit log is full")
}

func TestANewPolicyEndsOnlyWhatItForbids(t *testing.T) {
	port := serve(t, echo)
	b := newBench(t, allowing(t, port, "a.test", "b.test"))
	kept, ended := b.connect("a.test", port), b.connect("b.test", port)
	wantEcho(t, kept)
	wantEcho(t, ended)
	b.SetGate(loopbackGate(allowing(t, port, "a.test")))
	wantReset(t, ended)
	wantEcho(t, kept)
	b.wantNote("b.test")
}

func TestAuthorityIsKeptAndItsKeyStaysOutOfTheBundle(t *testing.T) {
	path := filepath.Join(t.TempDir(), "ca.pem")
	first := must(OpenAuthority(path))
	t.Setenv("SSL_CERT_FILE", path)
	bundle := string(must(loopbackGate(Config{Secrets: []Secret{{Name: "A", Value: "value"}}}).Bundle(must(OpenAuthority(path)))))
	if !strings.HasPrefix(bundle, string(encode(first.root.Leaf))) || strings.Contains(bundle, "KEY-") {
		t.Errorf("the bundle is %s", bundle)
	}
	if mode := must(os.Stat(path)).Mode(); mode != 0o600 {
		t.Errorf("the key's mode is %v", mode)
	}
}
