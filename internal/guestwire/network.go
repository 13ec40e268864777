//go:build linux

package guestwire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// Addresses inside a sandbox.
const (
	// Nameserver is where programs send DNS queries.
	Nameserver = "127.0.0.53"
	// Diverted is where the guest gets those queries and all outgoing TCP. The port is above the ephemeral ones, and
	// leaves 53 to the workload.
	Diverted = Nameserver + ":61053"
	// OwnAddress is the source of outgoing connections. Names get the addresses after it, in 198.18.0.0/15.
	OwnAddress = "198.18.0.1"
)

// A request on a Network connection is the port, the host's length and the host, padded to one size so that a read
// never takes in the next request's socket. With a socket attached it hands over a connection, and has no reply.
// Without one it is a lookup, and the reply is one byte: 1 if the name is allowed.
const (
	maxNetworkHost     = 255
	networkRequestSize = 3 + maxNetworkHost
)

func networkRequest(host string, port uint16) []byte {
	request := make([]byte, networkRequestSize)
	binary.BigEndian.PutUint16(request, port)
	request[2] = byte(copy(request[3:], host)) // DNS has no longer names
	return request
}

// LookUp asks the worker whether a name is allowed. Only one may be under way on a connection.
func LookUp(worker *net.UnixConn, name string) (allowed bool, err error) {
	if _, err := worker.Write(networkRequest(name, 0)); err != nil {
		return false, err
	}
	var reply [1]byte
	_, err = io.ReadFull(worker, reply[:])
	return reply[0] == 1, err
}

// HandOver gives the worker a connection that was made to host and port. The caller still closes its own copy.
func HandOver(worker *net.UnixConn, client *net.TCPConn, host string, port uint16) error {
	raw, err := client.SyscallConn()
	if err != nil {
		return err
	}
	controlErr := raw.Control(func(fd uintptr) {
		_, _, err = worker.WriteMsgUnix(networkRequest(host, port), unix.UnixRights(int(fd)), nil)
	})
	return errors.Join(controlErr, err)
}

// NetworkHandler is the worker's end of a Network connection. Hosts are as the guest sent them, and can be any bytes.
type NetworkHandler struct {
	LookUp func(name string) (allowed bool)
	// Carry must close the client. No further request is read until it returns.
	Carry func(client *net.TCPConn, host string, port uint16)
}

// Serve handles a guest's requests until the connection fails or the guest breaks the protocol.
func (h NetworkHandler) Serve(guest *net.UnixConn) error {
	request, control := make([]byte, networkRequestSize), make([]byte, unix.CmsgSpace(4))
	for {
		n, controlSize, flags, _, err := guest.ReadMsgUnix(request, control)
		if err != nil {
			return err
		}
		client, err := attachedConn(control[:controlSize])
		if err == nil && (n != len(request) || flags&unix.MSG_CTRUNC != 0) {
			err = errors.New("a network request came in part, or this process has no file descriptor to spare")
		}
		if err != nil {
			if client != nil {
				client.Close()
			}
			return err
		}
		host := string(request[3:][:request[2]])
		if client != nil {
			h.Carry(client, host, binary.BigEndian.Uint16(request))
			continue
		}
		reply := []byte{0}
		if h.LookUp(host) {
			reply[0] = 1
		}
		if _, err := guest.Write(reply); err != nil {
			return err
		}
	}
}

// attachedConn returns the TCP connection in a control message, or nil if there is no message. It closes anything else.
func attachedConn(control []byte) (*net.TCPConn, error) {
	messages, err := unix.ParseSocketControlMessage(control)
	if len(messages) == 0 {
		return nil, err
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil {
		return nil, err
	}
	var file *os.File
	for _, fd := range fds {
		file = os.NewFile(uintptr(fd), "connection")
		defer file.Close()
	}
	if len(fds) != 1 {
		return nil, fmt.Errorf("a network request came with %d files", len(fds))
	}
	conn, err := net.FileConn(file)
	if err != nil {
		return nil, err
	}
	client, ok := conn.(*net.TCPConn)
	if !ok {
		conn.Close()
		return nil, errors.New("a network request came with a socket that is not TCP")
	}
	return client, nil
}
