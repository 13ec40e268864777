//go:build linux

package guest

import (
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/envworker/envworker/internal/guestwire"
)

// networkWithWorker returns a network whose worker allows example.com and what is under it.
func networkWithWorker(t testing.TB) *network {
	address := &net.UnixAddr{Net: "unix", Name: filepath.Join(t.TempDir(), "s")}
	listener, err := net.ListenUnix("unix", address)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { listener.Close() })
	handler := guestwire.NetworkHandler{LookUp: func(name string) bool { return strings.HasSuffix(strings.ToLower(name), "example.com") }}
	return &network{dial: func() (*net.UnixConn, error) {
		conn, err := net.DialUnix("unix", nil, address)
		if err != nil {
			return nil, err
		}
		accepted, err := listener.AcceptUnix()
		if err == nil {
			go handler.Serve(accepted) //nolint:errcheck // it ends when the test does
		}
		return conn, err
	}}
}

func dnsQuery(t testing.TB, name string, kind dnsmessage.Type) []byte {
	query, err := (&dnsmessage.Message{
		ID: 7, RecursionDesired: true,
		Questions: []dnsmessage.Question{{Name: dnsmessage.MustNewName(name), Type: kind, Class: dnsmessage.ClassINET}},
	}).Pack()
	if err != nil {
		t.Fatal(err)
	}
	return query
}

// dnsAsk returns the address in the reply, or else its code.
func dnsAsk(t *testing.T, n *network, name string, kind dnsmessage.Type) string {
	var reply dnsmessage.Message
	if err := reply.Unpack(n.answer(dnsQuery(t, name, kind))); err != nil || reply.ID != 7 || reply.Questions[0].Name.String() != name {
		t.Fatalf("the reply for %s is %v: %v", name, reply, err)
	}
	if len(reply.Answers) == 0 {
		return reply.RCode.String()
	}
	return netip.AddrFrom4(reply.Answers[0].Body.(*dnsmessage.AResource).A).String()
}

func TestDNSAnswers(t *testing.T) {
	n := networkWithWorker(t)
	for _, test := range []struct {
		name string
		kind dnsmessage.Type
		want string
	}{
		{"example.com.", dnsmessage.TypeA, "198.18.1.0"},
		{"www.example.com.", dnsmessage.TypeA, "198.18.1.1"},
		{"ExAmPlE.cOm.", dnsmessage.TypeA, "198.18.1.0"},
		{"example.com.", dnsmessage.TypeAAAA, "RCodeSuccess"},
		{"example.com.", dnsmessage.TypeTXT, "RCodeSuccess"},
		{"example.org.", dnsmessage.TypeA, "RCodeNameError"},
		{".", dnsmessage.TypeA, "RCodeNameError"},
		{"localhost.", dnsmessage.TypeA, "127.0.0.1"},
		{"app.LOCALHOST.", dnsmessage.TypeA, "127.0.0.1"},
		{"notlocalhost.", dnsmessage.TypeA, "RCodeNameError"},
	} {
		if got := dnsAsk(t, n, test.name, test.kind); got != test.want {
			t.Errorf("%s %v: got %s, want %s", test.name, test.kind, got, test.want)
		}
	}
	n.worker.Close()
	if got := dnsAsk(t, n, "www.example.com.", dnsmessage.TypeA); got != "198.18.1.1" {
		t.Errorf("on a new connection to the worker: got %s", got)
	}
}

func TestDNSGivesUpOnAWorkerThatStaysAway(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, start := &network{dial: func() (*net.UnixConn, error) { return nil, errors.New("away") }}, time.Now()
		if got := dnsAsk(t, n, "example.com.", dnsmessage.TypeA); got != "RCodeServerFailure" || time.Since(start) < networkPatience {
			t.Errorf("got %s after %v", got, time.Since(start))
		}
	})
}

func TestDamagedQueriesGetAWellFormedReplyOrNone(t *testing.T) {
	n, random := networkWithWorker(t), rand.New(rand.NewPCG(1, 2))
	for range 5000 {
		query := dnsQuery(t, "www.example.com.", dnsmessage.TypeA)
		for range 1 + random.IntN(3) {
			query[random.IntN(len(query))] = byte(random.Uint32())
		}
		query = query[:len(query)-random.IntN(2)*random.IntN(len(query))]
		if reply := n.answer(query); reply != nil && new(dnsmessage.Message).Unpack(reply) != nil {
			t.Fatalf("%x got %x", query, reply)
		}
	}
}

func TestAnAddressKeepsItsNameWhileOthersComeAndGo(t *testing.T) {
	var book addressBook
	type lookup struct {
		name string
		addr netip.Addr
	}
	recent, random := make([]lookup, bookSize/2), rand.New(rand.NewPCG(3, 4))
	madeUp, own := netip.MustParsePrefix("198.18.0.0/15"), netip.MustParseAddr(guestwire.OwnAddress)
	for i := 0; book.issued < madeUpCount+bookSize; i++ {
		slot := &recent[i%len(recent)]
		if slot.name != "" && book.host(slot.addr) != slot.name {
			t.Fatalf("%s was given %s, which now is %s", slot.name, slot.addr, book.host(slot.addr))
		}
		slot.name = "n" + strconv.Itoa(random.IntN(3*bookSize))
		if slot.addr = book.address(slot.name); !madeUp.Contains(slot.addr) || slot.addr == own {
			t.Fatalf("made up %s", slot.addr)
		}
	}
	if len(book.names) > bookSize || len(book.serials) > bookSize {
		t.Errorf("it holds %d addresses and %d names", len(book.names), len(book.serials))
	}
	if got := book.host(netip.MustParseAddr("10.1.2.3")); got != "10.1.2.3" {
		t.Errorf("a real address became %q", got)
	}
}
