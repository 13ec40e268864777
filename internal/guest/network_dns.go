//go:build linux

package guest

import (
	"encoding/binary"
	"net"
	"net/netip"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/envworker/envworker/internal/guestwire"
)

const (
	dnsTTL = 30 // seconds

	// The made-up addresses are those of 198.18.0.0/15 (RFC 2544) from 198.18.1.0 on.
	firstMadeUp, madeUpCount = 198<<24 | 18<<16 | 1<<8, 1<<17 - 1<<8
	// bookSize bounds the memory for names. An address stays good until half as many other names have been looked up.
	bookSize = 16384
)

func (n *network) serveDNS(queries *net.UDPConn) {
	buffer := make([]byte, 512) // any question fits, and what follows it is not read
	for {
		size, from, err := queries.ReadFromUDPAddrPort(buffer)
		if err != nil {
			time.Sleep(networkPause)
		} else if reply := n.answer(buffer[:size]); reply != nil {
			_, _ = queries.WriteToUDPAddrPort(reply, from) // the client asks again
		}
	}
}

// answer returns the reply to a DNS query, or nil for what is not one. Only A records exist, so only they are asked about.
func (n *network) answer(query []byte) []byte {
	var parser dnsmessage.Parser
	header, err := parser.Start(query)
	if err != nil || header.Response {
		return nil
	}
	reply := dnsmessage.Header{ID: header.ID, Response: true, OpCode: header.OpCode, Authoritative: true,
		RecursionDesired: header.RecursionDesired, RecursionAvailable: true}
	question, malformed := parser.Question()
	var addr netip.Addr
	switch {
	case malformed != nil:
		reply.RCode = dnsmessage.RCodeFormatError
	case header.OpCode != 0:
		reply.RCode = dnsmessage.RCodeNotImplemented
	case question.Type == dnsmessage.TypeA && question.Class == dnsmessage.ClassINET:
		addr, reply.RCode = n.resolve(strings.TrimSuffix(question.Name.String(), "."))
	}
	// A Builder, since Message.Pack would link in every kind of record. It fails only on a name that did not parse.
	builder := dnsmessage.NewBuilder(nil, reply)
	builder.EnableCompression()
	if malformed == nil {
		_, _ = builder.StartQuestions(), builder.Question(question)
	}
	if addr.IsValid() {
		record := dnsmessage.ResourceHeader{Name: question.Name, Class: question.Class, TTL: dnsTTL}
		_, _ = builder.StartAnswers(), builder.AResource(record, dnsmessage.AResource{A: addr.As4()})
	}
	packed, _ := builder.Finish()
	return packed
}

func (n *network) resolve(name string) (netip.Addr, dnsmessage.RCode) {
	if strings.HasSuffix("."+strings.ToLower(name), ".localhost") { // RFC 6761
		return netip.AddrFrom4([4]byte{127, 0, 0, 1}), dnsmessage.RCodeSuccess
	}
	var allowed bool
	err := n.request(func(worker *net.UnixConn) (err error) {
		allowed, err = guestwire.LookUp(worker, name)
		return err
	})
	switch {
	case err != nil:
		return netip.Addr{}, dnsmessage.RCodeServerFailure
	case !allowed:
		return netip.Addr{}, dnsmessage.RCodeNameError
	}
	return n.names.address(strings.ToLower(name)), dnsmessage.RCodeSuccess
}

// addressBook makes up an address for each name, so that a connection shows which name it is for. It goes through
// the whole range before it uses an address again. The zero value is ready.
type addressBook struct {
	mu      sync.Mutex
	issued  int
	serials map[string]int
	names   map[netip.Addr]string
}

func madeUpAddress(serial int) netip.Addr {
	return netip.AddrFrom4([4]byte(binary.BigEndian.AppendUint32(nil, firstMadeUp+uint32(serial%madeUpCount))))
}

func (b *addressBook) address(name string) netip.Addr {
	b.mu.Lock()
	defer b.mu.Unlock()
	if serial, known := b.serials[name]; known && b.issued-serial < bookSize/2 {
		return madeUpAddress(serial)
	}
	if b.names == nil {
		b.serials, b.names = map[string]int{}, map[netip.Addr]string{}
	}
	if oldest := b.issued - bookSize; oldest >= 0 {
		if name := b.names[madeUpAddress(oldest)]; b.serials[name] == oldest {
			delete(b.serials, name)
		}
		delete(b.names, madeUpAddress(oldest))
	}
	addr := madeUpAddress(b.issued)
	b.serials[name], b.names[addr] = b.issued, name
	b.issued++
	return addr
}

// host returns the name that an address stands for, or else the address as text.
func (b *addressBook) host(addr netip.Addr) string {
	b.mu.Lock()
	defer b.mu.Unlock()
	if name, known := b.names[addr]; known {
		return name
	}
	return addr.String()
}
