//go:build linux

package guestwire

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// strangerPause keeps a workload that dials the socket in a loop from costing the worker any time.
	strangerPause = 2 * time.Millisecond
	// maxConnections bounds those that are being greeted, the control connection and those for the network.
	maxConnections = 1100
)

// Listen serves the guest whose process ID on the host is pid, on a socket at path. Network is called, in a goroutine of
// its own, with each connection of that kind, and must close it.
func Listen(path string, pid int, network func(*net.UnixConn)) (*Client, error) {
	_ = os.Remove(path) // an earlier worker's
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	if err != nil {
		return nil, err
	}
	listener.SetUnlinkOnClose(false)
	if err := os.Chmod(path, 0o666); err != nil { // the guest may be any user
		return nil, errors.Join(err, listener.Close())
	}
	c := newClient()
	context.AfterFunc(c.life, func() { _ = listener.Close() })
	go func() {
		open := make(chan struct{}, maxConnections)
		for c.life.Err() == nil {
			conn, err := listener.AcceptUnix()
			if err == nil && peerOf(conn) == pid {
				select {
				case open <- struct{}{}:
					go func() {
						defer func() { <-open }()
						c.greet(conn, network)
					}()
					continue
				case <-c.life.Done():
				}
			}
			if err == nil {
				_ = conn.Close()
			}
			time.Sleep(strangerPause)
		}
	}()
	return c, nil
}

// peerOf returns the ID of the process that dialled, or 0.
func peerOf(conn *net.UnixConn) (pid int) {
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			if peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
				pid = int(peer.Pid)
			}
		})
	}
	return pid
}

func (c *Client) greet(conn *net.UnixConn, network func(*net.UnixConn)) {
	stop := context.AfterFunc(c.life, func() { _ = conn.Close() })
	hello, _, err := readHeader[Hello](conn)
	stop()
	switch {
	case err != nil:
		c.fail(fmt.Errorf("it sent no greeting: %w", err))
	case hello.Version != Version:
		c.fail(fmt.Errorf("it speaks version %d of the protocol, and this worker speaks %d", hello.Version, Version))
	case hello.Kind == Control:
		c.fail(c.serve(conn))
	case hello.Kind == Work && c.startJob(hello.Seq, conn):
		return
	case hello.Kind == Network:
		network(conn)
		return
	}
	_ = conn.Close()
}
