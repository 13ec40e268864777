package worker

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/envworker/envworker/internal/audit"
	"github.com/envworker/envworker/internal/egress"
	"github.com/envworker/envworker/internal/guestwire"
)

// maxCarried bounds the sockets that the worker holds for a sandbox: the open connections, and those that wait to be
// refused. Further ones wait inside.
const maxCarried = egress.MaxConnections + 64

// network is the worker's end of one sandbox's network.
type network struct {
	w         *Worker
	sharedDir string
	relay     *egress.Relay
	life      context.Context
	close     context.CancelFunc // ends every connection
	carried   chan struct{}      // holds one for each socket

	claimed chan struct{} // closed once session is set
	session *Session

	mu      sync.Mutex // is held while the policy changes, and is taken before the session's
	applied *profile
}

// networkEnv returns the variables that a profile's sandboxes need, as NAME=value.
func (w *Worker) networkEnv(p *profile) []string { return p.Gate.Env() }

// newNetwork is called before a sandbox starts, and when it is adopted. The profile is nil if the config no longer has it.
func (w *Worker) newNetwork(b *box, p *profile) (*network, error) {
	n := &network{w: w, sharedDir: b.SharedDir(), carried: make(chan struct{}, maxCarried), claimed: make(chan struct{})}
	n.relay = egress.NewRelay(new(egress.Gate), w.authority, n.record)
	if err := n.apply(p); err != nil {
		return nil, err
	}
	n.life, n.close = context.WithCancel(w.life)
	return n, nil
}

// apply gives the sandbox a profile's policy. Its rules hold even if there is an error.
func (n *network) apply(p *profile) error {
	if p == n.applied {
		return nil
	}
	if n.applied = p; p == nil {
		n.relay.SetGate(new(egress.Gate))
		return nil
	}
	defer n.relay.SetGate(p.Gate)
	if err := n.w.shareBundle(p, n.sharedDir); err != nil {
		return fmt.Errorf("give the sandbox its certificate authorities: %w", err)
	}
	return nil
}

// reloadNetworks gives each sandbox its profile's policy as it is now. One without a session gets it when it is claimed.
func (w *Worker) reloadNetworks() {
	w.mu.Lock()
	boxes := slices.Collect(maps.Keys(w.boxes))
	w.mu.Unlock()
	for _, b := range boxes {
		b.network.mu.Lock()
		b.network.refreshLocked()
		b.network.mu.Unlock()
	}
}

func (n *network) refreshLocked() {
	if n.session == nil {
		return
	}
	p, _ := n.session.profile() // without one it has no network
	if err := n.apply(p); err != nil {
		n.session.log.Error("cannot apply all of the network policy", "error", err)
	}
}

// claim names the session whose traffic this is. Nothing is served before.
func (n *network) claim(s *Session) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.session = s
	n.refreshLocked()
	close(n.claimed)
}

// serve takes a connection from the guest, and closes it.
func (n *network) serve(conn *net.UnixConn) {
	defer conn.Close()
	defer context.AfterFunc(n.life, func() { conn.Close() })()
	select {
	case <-n.claimed:
	case <-n.life.Done():
		return
	}
	err := guestwire.NetworkHandler{
		LookUp: func(name string) bool { return n.relay.Lookup(n.life, name) },
		Carry: func(client *net.TCPConn, host string, port uint16) {
			n.carried <- struct{}{} // when life ends, every connection does, and makes room
			go func() {
				defer func() { <-n.carried }()
				n.relay.Serve(n.life, client, host, port)
			}()
		},
	}.Serve(conn)
	n.session.log.Debug("the guest's network connection ended", "error", err) // it dials again when it needs to
}

// record writes a relay's event to the audit log. No byte of the sandbox's has been sent yet.
func (n *network) record(e egress.Event) error {
	if e.Err == nil && n.session.syncStarts() != nil {
		return errors.New("the worker cannot record the call")
	}
	event := n.session.Event(audit.Network)
	event.Call, event.Thread = n.session.soleCommand()
	return n.session.recordEgress(event, e)
}

// recordEgress adds what the gate decided to an event, and writes that.
func (s *Session) recordEgress(event audit.Event, e egress.Event) error {
	event.Action, event.Target, event.Rule = "allow", e.Host, e.Rule
	if e.Port != 0 {
		event.Target = net.JoinHostPort(e.Host, strconv.Itoa(int(e.Port)))
	}
	if e.Address.IsValid() {
		event.Address = e.Address.String()
	}
	switch refusal, refused := errors.AsType[*egress.Refusal](e.Err); {
	case refused:
		event.Action, event.Rule, event.Detail = "deny", "", refusal.Reason
	case e.Err != nil:
		event.IsError, event.Detail = true, e.Err.Error()
	case len(e.Secrets) > 0:
		event.Type, event.Action, event.Secret = audit.Secret, "", strings.Join(e.Secrets, ",")
	}
	if err := s.w.audit.Record(event); err != nil {
		s.log.Error("cannot write the audit log", "error", err)
		return errors.New("the worker cannot write its audit log")
	}
	return nil
}

// soleCommand names the bash call that is running, if just one is.
func (s *Session) soleCommand() (id, thread string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range s.running {
		if r.inside && r.Name == "bash" {
			if id != "" {
				return "", ""
			}
			id, thread = r.ID, r.Thread
		}
	}
	return id, thread
}

// notes returns what the agent should know of refusals since the last time.
func (n *network) notes() []string { return n.relay.Notes() }

// traffic grows whenever bytes pass. The caller holds the worker's mu.
func (n *network) traffic() int64 { return n.relay.Traffic() }
