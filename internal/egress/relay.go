package egress

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
)

const (
	// MaxConnections bounds the connections that one sandbox has open.
	MaxConnections = 1024
	// maxNotes bounds what one result says about the network. The audit log has the rest.
	maxNotes = 10
	// Refusals and failures beyond this rate wait their turn, so that a loop cannot flood the audit log.
	failuresPerSecond, failureBurst = 50, 1000
	// slowDial is how long a dial must have been waiting before a result mentions it.
	slowDial = 500 * time.Millisecond
)

// Event is one decision about a connection or a name, or one request that carried secrets.
type Event struct {
	Host string
	// Port is 0 for a name that was refused when it was looked up.
	Port uint16
	// Address and Rule say what was dialled and why, as far as that is known.
	Address netip.Addr
	Rule    string
	// Secrets names the secrets in a request. It is empty for a decision.
	Secrets []string
	// Err is a *Refusal, or says why an allowed host gave no answer.
	Err error
}

// Relay carries one sandbox's connections. It trusts nothing that it is told about them.
type Relay struct {
	authority *Authority
	record    func(Event) error
	failures  *rate.Limiter
	gate      atomic.Pointer[Gate]
	moved     atomic.Int64 // bytes, in both directions

	mu      sync.Mutex // guards what follows
	flows   map[*flow]struct{}
	notes   []string
	omitted bool
}

// A flow is one connection of the sandbox.
type flow struct {
	target
	cancel context.CancelFunc

	// Guarded by Relay.mu.
	route   route
	dialled time.Time // zero unless a dial is under way
}

// NewRelay returns a relay for one sandbox. Record is called for each event before any byte of the sandbox's is sent,
// and none is if it fails.
func NewRelay(gate *Gate, authority *Authority, record func(Event) error) *Relay {
	r := &Relay{authority: authority, record: record, failures: rate.NewLimiter(failuresPerSecond, failureBurst), flows: map[*flow]struct{}{}}
	r.gate.Store(gate)
	return r
}

// SetGate swaps the policy, and ends the connections that the new one does not allow.
func (r *Relay) SetGate(gate *Gate) {
	r.gate.Store(gate)
	r.mu.Lock()
	routes := make(map[*flow]route, len(r.flows))
	for f := range r.flows {
		routes[f] = f.route
	}
	r.mu.Unlock()
	for f, route := range routes {
		if err := gate.review(f.target, route); err != nil {
			r.explain(f.target, route, err)
			f.cancel()
		}
	}
}

// review judges a connection that another gate allowed.
func (g *Gate) review(old target, route route) error {
	t, err := g.admit(old.host, old.port)
	if err == nil && route.addr.IsValid() {
		if t.addr != route.addr {
			t.addr = netip.Addr{} // a pin to another address does not vouch for this one
		}
		_, err = g.judge(t, route.addr)
	}
	return err
}

// Traffic returns a count that grows whenever bytes pass.
func (r *Relay) Traffic() int64 { return r.moved.Load() }

// Notes returns what the model should know of refusals and failures since the last time.
func (r *Relay) Notes() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	for f := range r.flows {
		if !f.dialled.IsZero() && time.Since(f.dialled) > slowDial {
			r.noteLocked(fmt.Sprintf("%s is allowed, but has not answered the worker yet", f.target))
			f.dialled = time.Time{}
		}
	}
	notes := r.notes
	if r.omitted {
		notes = append(notes, "network: more connections were blocked or failed than are listed here")
	}
	r.notes, r.omitted = nil, false
	return notes
}

func (r *Relay) noteLocked(text string) {
	switch text = "network: " + text; {
	case slices.Contains(r.notes, text):
	case len(r.notes) < maxNotes:
		r.notes = append(r.notes, text)
	default:
		r.omitted = true
	}
}

// explain records a refusal or a failure, and keeps it for the next result. It returns the text.
func (r *Relay) explain(t target, route route, err error) string {
	text := err.Error()
	if _, refused := errors.AsType[*Refusal](err); !refused {
		text = fmt.Sprintf("%s is allowed, but the connection failed: %v", t, err)
	}
	r.mu.Lock()
	r.noteLocked(text)
	r.mu.Unlock()
	_ = r.record(Event{Host: t.host, Port: t.port, Address: route.addr, Rule: route.rule.text, Err: err}) // nothing goes out either way
	return text
}

// fail is explain for what the sandbox brought about, and can repeat at will.
func (r *Relay) fail(ctx context.Context, t target, route route, err error) string {
	if ctx.Err() != nil || r.failures.Wait(ctx) != nil {
		return "the connection was closed"
	}
	return r.explain(t, route, err)
}

// Lookup reports whether a name should resolve in the sandbox, which it does if a rule covers it on any port. It asks
// no DNS server.
func (r *Relay) Lookup(ctx context.Context, name string) bool {
	t, err := r.gate.Load().admitHost(name, 0)
	if err != nil {
		r.fail(ctx, t, route{}, err)
	}
	return err == nil
}

// Serve carries a connection that the sandbox made to host and port, until it ends or ctx does, and closes it. One
// that is refused or fails is reset, after its note is ready.
func (r *Relay) Serve(ctx context.Context, client *net.TCPConn, host string, port uint16) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(ctx, func() { reset(client) })()

	gate := r.gate.Load()
	t, err := gate.admit(host, port)
	f := &flow{target: t, cancel: cancel}
	if err == nil {
		err = r.add(f)
		defer r.remove(f)
	}
	if err != nil {
		r.fail(ctx, t, route{}, err)
		reset(client)
		return
	}
	if scheme, secrets := gate.secretsFor(t); len(secrets) > 0 {
		r.intercept(ctx, f, scheme, client)
		return
	}
	server, route, err := r.dial(ctx, f)
	if err != nil {
		r.fail(ctx, t, route, err)
		reset(client)
		return
	}
	defer server.Close()
	defer context.AfterFunc(ctx, func() { server.Close() })()
	join(client, server, &r.moved)
}

func (r *Relay) add(f *flow) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.flows) >= MaxConnections {
		return f.refuse("the sandbox already has %d connections open, which is the most; close some", MaxConnections)
	}
	r.flows[f] = struct{}{}
	return nil
}

func (r *Relay) remove(f *flow) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.flows, f)
}

// dial connects a flow to its target under the present policy, and records that.
func (r *Relay) dial(ctx context.Context, f *flow) (net.Conn, route, error) {
	gate := r.gate.Load()
	t, err := gate.admit(f.host, f.port)
	if err != nil {
		return nil, route{}, err
	}
	r.mu.Lock()
	f.dialled = time.Now()
	r.mu.Unlock()
	server, route, err := gate.dial(ctx, t)
	r.mu.Lock()
	f.route, f.dialled = route, time.Time{}
	r.mu.Unlock()
	if err != nil {
		return nil, route, err
	}
	if now := r.gate.Load(); now != gate {
		err = now.review(t, route)
	}
	if err == nil {
		err = r.record(Event{Host: t.host, Port: t.port, Address: route.addr, Rule: route.rule.text})
	}
	if err != nil {
		server.Close()
		return nil, route, err
	}
	return server, route, nil
}

// counter adds what is written through it to a total.
type counter struct {
	io.Writer
	total *atomic.Int64
}

func (c counter) Write(p []byte) (int, error) {
	c.total.Add(int64(len(p)))
	return c.Writer.Write(p)
}
