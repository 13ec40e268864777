package worker

import "net"

// network is the worker's end of one sandbox's network. Nothing is reachable.
type network struct{}

// networkEnv returns the variables that a profile's sandboxes need, as NAME=value.
func (w *Worker) networkEnv(*profile) []string { return nil }

// newNetwork is called before a sandbox starts, and when it is adopted. The profile is nil if the config no longer has it.
func (w *Worker) newNetwork(*box, *profile) (*network, error) { return &network{}, nil }

// reloadNetworks gives each sandbox its profile's policy as it is now.
func (w *Worker) reloadNetworks() {}

// claim names the session whose traffic this is from now on.
func (*network) claim(*Session) {}

// serve takes a connection from the guest, and closes it.
func (*network) serve(conn *net.UnixConn) { _ = conn.Close() }

// notes returns what the agent should know of refusals since the last time.
func (*network) notes() []string { return nil }

// traffic grows whenever bytes pass. The caller holds the worker's mu.
func (*network) traffic() int64 { return 0 }

// close ends every connection.
func (*network) close() {}
