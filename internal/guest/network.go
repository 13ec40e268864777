//go:build linux

package guest

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/envworker/envworker/internal/guestwire"
)

const (
	// networkPatience is how long a lookup or a new connection waits for a worker that is restarting.
	networkPatience = 30 * time.Second
	networkPause    = 50 * time.Millisecond
)

// network answers the sandbox's DNS queries, and hands its outgoing connections to the worker. It decides nothing.
type network struct {
	dial  func() (*net.UnixConn, error)
	names addressBook

	mu     sync.Mutex    // held for the whole of a request
	worker *net.UnixConn // nil until it is needed, which in many sandboxes is never
}

// serveNetwork listens, and serves in the background for as long as the process lives. Dial makes one attempt at a
// Network connection to the worker, and returns it with the Hello sent.
func serveNetwork(dial func() (*net.UnixConn, error)) error {
	address := netip.MustParseAddrPort(guestwire.Diverted)
	queries, err := net.ListenUDP("udp4", net.UDPAddrFromAddrPort(address))
	if err != nil {
		return err
	}
	listener, err := net.ListenTCP("tcp4", net.TCPAddrFromAddrPort(address))
	if err != nil {
		return errors.Join(err, queries.Close())
	}
	n := &network{dial: dial}
	go n.serveDNS(queries)
	go n.serveTCP(listener)
	return nil
}

// request runs one request on the connection to the worker, and again on a new one if that has failed.
func (n *network) request(send func(worker *net.UnixConn) error) (err error) {
	deadline := time.Now().Add(networkPatience)
	n.mu.Lock()
	defer n.mu.Unlock()
	for attempt := 0; attempt == 0 || time.Now().Before(deadline); attempt++ {
		if attempt > 1 {
			time.Sleep(networkPause)
		}
		if n.worker == nil {
			if n.worker, err = n.dial(); err != nil {
				n.worker = nil
				continue
			}
		}
		if err = send(n.worker); err == nil {
			break
		}
		n.worker.Close()
		n.worker = nil
	}
	return err
}

func (n *network) serveTCP(listener *net.TCPListener) {
	for {
		client, err := listener.AcceptTCP()
		if err != nil {
			time.Sleep(networkPause) // the sandbox is short of memory or files, for now
			continue
		}
		if err := n.handOver(client); err != nil {
			_ = client.SetLinger(0) // a reset, so that it does not pass for an empty reply
		}
		client.Close()
	}
}

func (n *network) handOver(client *net.TCPConn) error {
	target, err := originalDestination(client)
	if err != nil {
		return err
	}
	host := n.names.host(target.Addr())
	return n.request(func(worker *net.UnixConn) error { return guestwire.HandOver(worker, client, host, target.Port()) })
}

// originalDestination returns where a connection was going before it was diverted.
func originalDestination(conn *net.TCPConn) (netip.AddrPort, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return netip.AddrPort{}, err
	}
	var option *unix.IPv6Mreq // only for its size: the kernel writes a sockaddr_in there
	controlErr := raw.Control(func(fd uintptr) { option, err = unix.GetsockoptIPv6Mreq(int(fd), unix.SOL_IP, unix.SO_ORIGINAL_DST) })
	if err = errors.Join(controlErr, err); err != nil {
		return netip.AddrPort{}, err
	}
	sockaddr := option.Multiaddr
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte(sockaddr[4:])), binary.BigEndian.Uint16(sockaddr[2:])), nil
}
