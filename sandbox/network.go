package sandbox

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/envworker/envworker/internal/guestwire"
)

// divertNetwork sends the sandbox's DNS queries and outgoing TCP to its guest. It is done from outside, since nothing
// inside may change the network. It is not what confines a sandbox: that has no interface but loopback.
func (s *Sandbox) divertNetwork() error {
	namespace, err := os.Open("/proc/" + strconv.Itoa(s.PID) + "/ns/net")
	if err != nil {
		return err
	}
	defer namespace.Close()
	if err := routeToLoopback(int(namespace.Fd())); err != nil {
		return fmt.Errorf("set the sandbox's routes: %w", err)
	}
	if err := redirectToGuest(int(namespace.Fd())); err != nil {
		return fmt.Errorf("set the sandbox's nftables rules: %w (the host needs the modules: modprobe -a nf_tables nft_chain_nat nft_nat)", err)
	}
	return nil
}

// routeToLoopback gives every IPv4 address a route, without which no packet would reach the rules.
func routeToLoopback(namespace int) error {
	handle, err := netlink.NewHandleAt(netns.NsHandle(namespace), unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer handle.Close()
	lo := &netlink.Device{Index: 1, Name: "lo"}
	own := net.ParseIP(guestwire.OwnAddress)
	if err := handle.LinkSetUp(lo); err != nil {
		return err
	}
	if err := handle.AddrReplace(lo, &netlink.Addr{IPNet: netlink.NewIPNet(own)}); err != nil {
		return err
	}
	return handle.RouteReplace(&netlink.Route{LinkIndex: lo.Index, Scope: netlink.SCOPE_LINK, Src: own})
}

func redirectToGuest(namespace int) error {
	conn, err := nftables.New(nftables.WithNetNSFd(namespace), nftables.AsLasting())
	if err != nil {
		return err
	}
	// Closing this socket can wait many milliseconds for the kernel to free the transaction.
	defer func() { go conn.CloseLasting() }() //nolint:errcheck // the rules are in place by then

	guest := netip.MustParseAddrPort(guestwire.Diverted)
	equals := func(load expr.Any, value ...byte) []expr.Any {
		return []expr.Any{load, &expr.Cmp{Register: 1, Data: value}}
	}
	protocol := func(number byte) []expr.Any { return equals(&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1}, number) }
	addressStarts := func(prefix ...byte) []expr.Any {
		return equals(&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: 16, Len: uint32(len(prefix))}, prefix...)
	}
	port53 := equals(&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2}, 0, 53)
	accept := &expr.Verdict{Kind: expr.VerdictAccept}
	toGuest := []expr.Any{
		&expr.Immediate{Register: 1, Data: guest.Addr().AsSlice()},
		&expr.Immediate{Register: 2, Data: binary.BigEndian.AppendUint16(nil, guest.Port())},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: 1, RegProtoMin: 2},
	}

	table := conn.AddTable(&nftables.Table{Family: nftables.TableFamilyIPv4, Name: "envworker"})
	chain := conn.AddChain(&nftables.Chain{Table: table, Name: "output", Type: nftables.ChainTypeNAT,
		Hooknum: nftables.ChainHookOutput, Priority: nftables.ChainPriorityNATDest})
	for _, rule := range [][]expr.Any{
		slices.Concat(addressStarts(guest.Addr().AsSlice()...), protocol(unix.IPPROTO_UDP), port53, toGuest),
		append(addressStarts(127), accept),
		append(addressStarts(netip.MustParseAddr(guestwire.OwnAddress).AsSlice()...), accept),
		append(protocol(unix.IPPROTO_TCP), toGuest...),
		{&expr.Verdict{Kind: expr.VerdictDrop}}, // on the way out, this fails the send at once
	} {
		conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: rule})
	}
	return conn.Flush()
}
