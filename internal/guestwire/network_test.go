//go:build linux

package guestwire

import (
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// networkPair serves a handler, and returns the guest's end and Serve's error.
func networkPair(t *testing.T, handler NetworkHandler) (*net.UnixConn, <-chan error) {
	t.Helper()
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	var ends [2]*net.UnixConn
	for i, fd := range fds {
		file := os.NewFile(uintptr(fd), "end")
		conn, err := net.FileConn(file)
		if file.Close(); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { conn.Close() })
		_ = conn.SetDeadline(time.Now().Add(time.Minute))
		ends[i] = conn.(*net.UnixConn)
	}
	served := make(chan error, 1)
	go func() { served <- handler.Serve(ends[1]) }()
	return ends[0], served
}

func TestEachConnectionArrivesWithItsOwnHost(t *testing.T) {
	queued := make(chan struct{})
	worker, _ := networkPair(t, NetworkHandler{
		LookUp: func(name string) bool { return name == "allowed.test" },
		Carry: func(client *net.TCPConn, host string, port uint16) {
			<-queued // so that requests pile up in the socket
			fmt.Fprint(client, host, ":", port)
			client.Close()
		},
	})
	listener, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	clients := map[string]net.Conn{}
	for i := range 20 {
		client, err := net.Dial("tcp", listener.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		defer client.Close()
		accepted, err := listener.AcceptTCP()
		if err != nil {
			t.Fatal(err)
		}
		host, port := strings.Repeat("h", maxNetworkHost-13*i), uint16(65535-i)
		if err := HandOver(worker, accepted, host, port); err != nil {
			t.Fatal(err)
		}
		accepted.Close()
		clients[fmt.Sprint(host, ":", port)] = client
	}
	close(queued)
	for name, want := range map[string]bool{"allowed.test": true, "other.test": false, "": false} {
		if got, err := LookUp(worker, name); got != want || err != nil {
			t.Errorf("LookUp(%q) = %v, %v", name, got, err)
		}
	}
	for want, client := range clients {
		if got, err := io.ReadAll(client); string(got) != want || err != nil {
			t.Errorf("the connection to %s was taken for %q: %v", want, got, err)
		}
	}
}

func TestBadNetworkRequestEndsTheConnectionAndKeepsNoFile(t *testing.T) {
	for name, test := range map[string]struct{ size, files int }{
		"not TCP": {networkRequestSize, 1}, "two files": {networkRequestSize, 2}, "many files": {networkRequestSize, 9},
		"short": {10, 0}, "short with a file": {10, 1},
	} {
		t.Run(name, func(t *testing.T) {
			worker, served := networkPair(t, NetworkHandler{}) // a call to it would panic
			pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
			if err != nil {
				t.Fatal(err)
			}
			kept := os.NewFile(uintptr(pair[0]), "kept")
			defer kept.Close()
			var control []byte
			if test.files > 0 {
				fds := make([]int, test.files)
				for i := range fds {
					fds[i] = pair[1]
				}
				control = unix.UnixRights(fds...)
			}
			_, _, err = worker.WriteMsgUnix(make([]byte, test.size), control, nil)
			if unix.Close(pair[1]); err != nil {
				t.Fatal(err)
			}
			if err := <-served; err == nil || !strings.Contains(err.Error(), "a network request came") {
				t.Errorf("Serve returned %v", err)
			}
			_ = kept.SetDeadline(time.Now().Add(time.Minute))
			if _, err := io.ReadAll(kept); err != nil {
				t.Errorf("a copy of the file is still open: %v", err)
			}
		})
	}
}
