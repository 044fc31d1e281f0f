package firewall

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/roce/wire"
)

const (
	probeBuffer = 64 << 20
	// probeTries allows for an ICMP error or a full queue, either of which hides a verdict.
	probeTries = 4
)

// A Prober learns whether netfilter lets RoCE out. It is safe for concurrent use.
type Prober struct {
	ipv4, ipv6 socket
	netlink    *netlink.Handle
}

// NewProber opens its sockets.
func NewProber() (*Prober, error) {
	handle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("open a socket to ask the firewall: %w", err)
	}
	// UDP reports a drop beneath the IP layer only with RECVERR.
	configure := func(level, multicastLoop, recvErr int) func(int) error {
		return func(fd int) error {
			return errors.Join(unix.SetsockoptInt(fd, level, multicastLoop, 0), unix.SetsockoptInt(fd, level, recvErr, 1))
		}
	}
	ipv4, ipv4Err := openSocket(unix.AF_INET, unix.SOCK_DGRAM, configure(unix.IPPROTO_IP, unix.IP_MULTICAST_LOOP, unix.IP_RECVERR))
	ipv6, ipv6Err := openSocket(unix.AF_INET6, unix.SOCK_DGRAM, configure(unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_LOOP, unix.IPV6_RECVERR))
	p := &Prober{ipv4, ipv6, handle}
	if err := errors.Join(ipv4Err, ipv6Err); err != nil {
		p.Close()
		return nil, fmt.Errorf("open a socket to ask the firewall: %w", err)
	}
	// Datagrams wait there for a neighbour that is gone. A full buffer would hide the verdict.
	for _, s := range []socket{ipv4, ipv6} {
		_ = unix.SetsockoptInt(int(s), unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, probeBuffer) // It may be noSocket.
	}
	return p, nil
}

// Drops sends an empty datagram to the peer's RoCE port, by the link with the given index,
// and reports whether netfilter dropped it. With no BTH, it can reach no QP. known is false
// if it did not get that far, as while the link is down. egress is that of Rules. That hook
// has its say only if the kernel knows the next hop's MAC.
func (p *Prober) Drops(local, peer netip.Addr, link int, egress bool) (drops, known bool) {
	var before uint64
	counted := false
	for range probeTries {
		err := p.send(local, peer, link)
		switch lost := errors.Is(err, unix.ENOBUFS); {
		case errors.Is(err, unix.EPERM):
			return true, true
		case err == nil, lost && !egress:
			return false, true
		case !lost:
			continue
		}
		// The egress hook gives the same error as a queue or a driver, but only those count the loss.
		after, err := p.losses(link)
		if err == nil && counted && after == before {
			return true, true
		}
		before, counted = after, err == nil
	}
	return false, false
}

func (p *Prober) send(local, peer netip.Addr, link int) error {
	if peer.Is4() {
		source := unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: local.As4(), Ifindex: int32(link)})
		return unix.Sendmsg(int(p.ipv4), nil, source, &unix.SockaddrInet4{Port: wire.UDPPort, Addr: peer.As4()}, 0)
	}
	source := unix.PktInfo6(&unix.Inet6Pktinfo{Addr: local.As16(), Ifindex: uint32(link)})
	return unix.Sendmsg(int(p.ipv6), nil, source, &unix.SockaddrInet6{Port: wire.UDPPort, Addr: peer.As16(), ZoneId: uint32(link)}, 0)
}

// losses counts the frames that a link's queues and driver have dropped on their way out.
func (p *Prober) losses(index int) (sum uint64, err error) {
	link, err := p.netlink.LinkByIndex(index)
	if err != nil {
		return 0, err
	}
	queues, err := p.netlink.QdiscList(link)
	if err != nil {
		return 0, err
	}
	for _, q := range queues {
		if stats := q.Attrs().Statistics; stats != nil && stats.Queue != nil {
			sum += uint64(stats.Queue.Drops)
		}
	}
	// A VLAN's driver also counts what the hook of its parent drops. Another namespace's rules are its own.
	if _, ok := link.(*netlink.Vlan); ok && link.Attrs().NetNsID < 0 {
		beneath, err := p.losses(link.Attrs().ParentIndex)
		return sum + beneath, err
	}
	return sum + link.Attrs().Statistics.TxDropped, nil
}

// Close must follow every other call.
func (p *Prober) Close() {
	closeSockets(p.ipv4, p.ipv6)
	p.netlink.Close()
}
