package egress

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"

	"pgregory.net/rapid"
)

// fakeNetwork resolves from a table and connects to nothing.
type fakeNetwork struct {
	mu               sync.Mutex
	answers          []string // one for each lookup, the last for all later ones; each a list of addresses
	lookups, dialled []string
}

func (n *fakeNetwork) resolve(_ context.Context, host string) (addrs []netip.Addr, _ error) {
	answer := n.answers[min(len(n.lookups), len(n.answers)-1)]
	n.lookups = append(n.lookups, host)
	for text := range strings.FieldsSeq(answer) {
		addrs = append(addrs, netip.MustParseAddr(text))
	}
	return addrs, nil
}

func (n *fakeNetwork) dial(_ context.Context, address string) (net.Conn, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.dialled = append(n.dialled, address)
	conn, _ := net.Pipe()
	return conn, nil
}

func rules(t rapid.TB, texts string) (parsed []Rule) {
	t.Helper()
	for text := range strings.FieldsSeq(texts) {
		var rule Rule
		if err := rule.UnmarshalText([]byte(text)); err != nil {
			t.Fatal(err)
		}
		parsed = append(parsed, rule)
	}
	return parsed
}

// fakeGate is on a host whose own addresses are 10.9.9.9 and 93.184.0.9.
func fakeGate(t rapid.TB, allow string, answers ...string) (*Gate, *fakeNetwork) {
	t.Helper()
	network := &fakeNetwork{answers: answers}
	gate, err := New(Config{
		Allow:   rules(t, allow),
		Hosts:   map[string]netip.Addr{"loop.corp": netip.MustParseAddr("127.0.0.1"), "Ten.corp": netip.MustParseAddr("10.1.0.7")},
		Resolve: network.resolve, Dial: network.dial,
	})
	if err != nil {
		t.Fatal(err)
	}
	gate.own = func() ([]netip.Addr, error) {
		return []netip.Addr{netip.MustParseAddr("10.9.9.9"), netip.MustParseAddr("93.184.0.9")}, nil
	}
	return gate, network
}

func TestCovers(t *testing.T) {
	for host, want := range map[string]bool{
		"kit.com": true, "KIT.com.": true, "a.b.kit.com": true,
		"com": false, "akit.com": false, "kit.com.evil.org": false, "\u212ait.com": false, "": false,
	} {
		if got := Covers("Kit.com", host); got != want {
			t.Errorf("Covers(Kit.com, %q) = %v", host, got)
		}
	}
}

func TestPolicy(t *testing.T) {
	const unasked = "" // the name must not be looked up
	for _, c := range []struct{ allow, address, answer, dials string }{
		{"", "a.com:443", unasked, ""},
		{"a.com", "a.com:443", "93.184.0.1", "93.184.0.1:443"},
		{"a.com", "Sub.A.com.:80", "93.184.0.1", "93.184.0.1:80"},
		{"a.com", "a.com:22", unasked, ""},
		{"a.com:22", "a.com:443", unasked, ""},
		{"a.com:22 b.com", "a.com:443", unasked, ""},
		{"a.com", "ba.com:443", unasked, ""},
		{"a.com", "93.184.0.1:443", unasked, ""},
		{"a.com", "x y.a.com:443", unasked, ""},
		{"a.com", "a.com:443", "10.0.0.1", "10.0.0.1:443"},
		{"a.com", "a.com:443", "127.0.0.1", ""},
		{"a.com", "a.com:443", "169.254.169.254", ""},
		{"a.com", "a.com:443", "10.9.9.9", ""},
		{"a.com", "a.com:443", "127.0.0.1 93.184.0.1", "93.184.0.1:443"},
		{"a.com 127.0.0.0/8", "a.com:443", "127.0.0.1", ""},
		{"a.com 10.9.9.9", "a.com:443", "10.9.9.9", "10.9.9.9:443"},
		{"loop.corp:81", "loop.corp:81", unasked, "127.0.0.1:81"},
		{"loop.corp:81", "sub.loop.corp:81", "127.0.0.1", ""},
		{"10.1.0.0/16:81", "10.1.2.3:81", unasked, "10.1.2.3:81"},
		{"10.1.0.0/16:81", "[::ffff:10.1.2.3]:81", unasked, "10.1.2.3:81"},
		{"10.1.0.0/16:81", "10.2.0.0:81", unasked, ""},
		{"10.1.0.0/16:81", "ten.corp:81", unasked, "10.1.0.7:81"},
		{"10.1.0.0/16:81", "other.corp:81", unasked, ""},
		{"10.0.0.0/8", "10.9.9.9:80", unasked, ""},
		{"0.0.0.0/0", "169.254.169.254:80", unasked, ""},
		{"0.0.0.0/0", "loop.corp:80", unasked, ""},
		{"::/0", "[64:ff9b::a9fe:a9fe]:80", unasked, ""},
		{"[fd12::/32]:81", "[fd12::1]:81", unasked, "[fd12::1]:81"},
		{"fd12::/32:81", "[fd12::1%eth0]:81", unasked, ""},
		{"::ffff:10.1.0.0/112", "10.1.0.1:80", unasked, "10.1.0.1:80"},
		{"preset:internet", "any.org:443", "93.184.0.1", "93.184.0.1:443"},
		{"preset:internet", "93.184.0.1:80", unasked, "93.184.0.1:80"},
		{"preset:internet", "any.org:22", unasked, ""},
		{"preset:internet:22", "any.org:22", "2606:4700::1", "[2606:4700::1]:22"},
		{"preset:internet", "any.org:443", "10.0.0.1", ""},
		{"preset:internet", "any.org:443", "93.184.0.9", ""},
		{"preset:internet", "loop.corp:80", unasked, ""},
		{"preset:internet", "ten.corp:80", unasked, ""},
		{"preset:internet", "2130706433:80", unasked, ""},
		{"preset:internet", "0x7f.1:80", unasked, ""},
		{"preset:internet 10.0.0.0/24", "any.org:443", "10.0.0.1", "10.0.0.1:443"},
		{"preset:registries", "pypi.org:443", "93.184.0.1", "93.184.0.1:443"},
		{"preset:registries", "pypi.org:443", "10.0.0.1", ""},
		{"preset:registries", "github.com:443", unasked, ""},
	} {
		gate, network := fakeGate(t, c.allow, c.answer)
		_, err := dialThrough(t.Context(), gate, c.address)
		if got := strings.Join(network.dialled, " "); got != c.dials {
			t.Errorf("%+v: dialled %q: %v", c, got, err)
		}
		if _, refused := errors.AsType[*Refusal](err); refused != (c.dials == "") || refused && !strings.Contains(err.Error(), "sandbox.network.allow") {
			t.Errorf("%+v: the error is %v", c, err)
		}
		if asked := len(network.lookups) > 0; asked != (c.answer != unasked) {
			t.Errorf("%+v: looked up %q", c, network.lookups)
		}
	}
}

func TestOnlyANameAsListedGetsSearchDomains(t *testing.T) {
	for host, want := range map[string]string{
		"db": "db", "db.prod": "db.prod", "A.com.": "a.com",
		"x.a.com": "x.a.com.", "x.db": "x.db.", "pypi.org": "pypi.org.", "any.org": "any.org.",
	} {
		gate, network := fakeGate(t, "db db.prod a.com preset:registries preset:internet", "93.184.0.1")
		if _, err := dialThrough(t.Context(), gate, host+":443"); err != nil || !slices.Equal(network.lookups, []string{want}) {
			t.Errorf("%s: looked up %q, want %q: %v", host, network.lookups, want, err)
		}
	}
}

func TestClasses(t *testing.T) {
	for want, addrs := range map[class]string{
		local: `0.0.0.0 0.1.2.3 127.0.0.1 127.255.255.255 169.254.0.0 169.254.169.254 100.100.100.200 168.63.129.16 192.0.0.192
			224.0.0.1 255.255.255.255 :: ::1 ::127.0.0.1 ::ffff:127.0.0.1 ::ffff:0:7f00:1 64:ff9b::7f00:1 64:ff9b::a9fe:a9fe
			64:ff9b:1::1 2002:7f00:1::1 2001:0:1::1 fd00:ec2::254 fe80::1 fe80::1%eth0 febf::1 ff02::1`,
		private: `10.0.0.0 10.255.255.255 172.16.0.0 172.31.255.255 192.168.0.1 100.64.0.0 100.127.255.255 198.18.0.0 198.19.255.255
			240.0.0.1 203.0.113.1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:c0a8:1::1 fc00::1 fd12::1 fec0::1 2001:db8::1`,
		public: `1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 126.255.255.255 128.0.0.0 169.253.255.255 169.255.0.0
			172.15.255.255 172.32.0.0 192.169.0.0 198.20.0.0 223.255.255.255 64:ff9b::808:808 2606:4700::1`,
	} {
		for text := range strings.FieldsSeq(addrs) {
			if got := classify(netip.MustParseAddr(text), nil); got != want {
				t.Errorf("%s is of class %d, want %d", text, got, want)
			}
		}
	}
}

func TestOwnAddressesAreListed(t *testing.T) {
	if addrs, err := new(ownAddresses).list(); !slices.Contains(addrs, netip.MustParseAddr("127.0.0.1")) {
		t.Errorf("got %v, %v", addrs, err)
	}
}

func TestRebindingGetsNowhere(t *testing.T) {
	gate, network := fakeGate(t, "preset:internet", "93.184.0.1", "127.0.0.1")
	if _, err := dialThrough(t.Context(), gate, "flip.org:80"); err != nil {
		t.Fatal(err)
	}
	if _, err := dialThrough(t.Context(), gate, "flip.org:80"); err == nil {
		t.Error("the second answer was dialled")
	}
	if len(network.lookups) != 2 || !slices.Equal(network.dialled, []string{"93.184.0.1:80"}) {
		t.Errorf("looked up %q and dialled %q", network.lookups, network.dialled)
	}
}

func TestNoWildcardReachesALocalAddressInAnyForm(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		v4 := [4]byte{127, rapid.Byte().Draw(t, "b"), rapid.Byte().Draw(t, "c"), rapid.Byte().Draw(t, "d")}
		if rapid.Bool().Draw(t, "link-local") {
			v4[0], v4[1] = 169, 254
		}
		addr := rapid.SampledFrom([]string{"", "::", "::ffff:", "::ffff:0:", "64:ff9b::", "64:ff9b:1::"}).Draw(t, "form") + netip.AddrFrom4(v4).String()
		gate, network := fakeGate(t, "preset:internet preset:registries 0.0.0.0/0 ::/0 127.0.0.0/8 169.254.0.0/16 org", addr)
		for _, host := range []string{addr, "pypi.org"} {
			if _, err := dialThrough(context.Background(), gate, net.JoinHostPort(host, "80")); err == nil {
				t.Fatalf("dialled %q", network.dialled)
			}
		}
	})
}

func TestALaterAddressServesWhenEarlierOnesFail(t *testing.T) {
	gate, network := fakeGate(t, "a.com", "93.184.0.1 93.184.0.2 93.184.0.3")
	gate.config.Dial = func(ctx context.Context, address string) (net.Conn, error) {
		switch address {
		case "93.184.0.1:80":
			<-ctx.Done()
			return nil, ctx.Err()
		case "93.184.0.2:80":
			return nil, errors.New("refused")
		}
		return network.dial(ctx, address)
	}
	if _, err := dialThrough(t.Context(), gate, "a.com:80"); err != nil {
		t.Fatal(err)
	}
}

func TestBadRulesNameTheFix(t *testing.T) {
	for text, want := range map[string]string{
		"*":                  "preset:internet",
		"preset:pypi":        "preset:registries",
		"*.a.com":            "write a.com",
		"https://a.com":      "no scheme",
		"a.com/path":         "no scheme or path",
		"a.com:0":            "1 to 65535",
		"a.com:80-90":        "its own entry",
		"10.1.2.3/16":        "write 10.1.0.0/16",
		"10.1.2":             "an address or a range",
		"bücher.de":          "xn--",
		"":                   "write a host",
		"[fe80::1%eth0]:443": "write a host",
	} {
		if err := new(Rule).UnmarshalText([]byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func dialThrough(ctx context.Context, gate *Gate, address string) (net.Conn, error) {
	conn, event := gate.Dial(ctx, address)
	return conn, event.Err
}
