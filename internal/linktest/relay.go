package linktest

import (
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// Relay passes TCP connections from a loopback port to a target, as a network with faults would.
type Relay struct {
	// Address is where the relay listens.
	Address string
	// Delay is a pause, in nanoseconds, after each read.
	Delay atomic.Int64
	// Accepted counts connections, and Bytes what they have carried.
	Accepted, Bytes atomic.Int64

	mu    sync.Mutex
	paths []*path
}

type path struct {
	near, far net.Conn
	dead      atomic.Bool
}

func (p *path) close() {
	p.near.Close()
	p.far.Close()
}

// NewRelay starts a relay that lasts as long as the test.
func NewRelay(t testing.TB, target string) *Relay {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	r := &Relay{Address: listener.Addr().String()}
	var accepting, pumping sync.WaitGroup
	accepting.Go(func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			far, err := net.Dial("tcp", target)
			if err != nil {
				near.Close()
				continue
			}
			p := &path{near: near, far: far}
			r.mu.Lock()
			r.paths = append(r.paths, p)
			r.mu.Unlock()
			r.Accepted.Add(1)
			pumping.Go(func() { r.pump(p, near, far) })
			pumping.Go(func() { r.pump(p, far, near) })
		}
	})
	t.Cleanup(func() {
		listener.Close()
		accepting.Wait()
		r.Cut()
		pumping.Wait()
	})
	return r
}

func (r *Relay) pump(p *path, from, to net.Conn) {
	buffer := make([]byte, 64<<10)
	for {
		n, err := from.Read(buffer)
		if err == nil && !p.dead.Load() {
			r.Bytes.Add(int64(n))
			_, err = to.Write(buffer[:n])
		}
		if err != nil {
			if !p.dead.Load() {
				p.close()
			}
			return
		}
		time.Sleep(time.Duration(r.Delay.Load()))
	}
}

// Cut closes the connections that are open.
func (r *Relay) Cut() { r.each((*path).close) }

// Swallow makes the connections that are open discard everything, without closing.
func (r *Relay) Swallow() { r.each(func(p *path) { p.dead.Store(true) }) }

func (r *Relay) each(do func(*path)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, p := range r.paths {
		do(p)
	}
}
