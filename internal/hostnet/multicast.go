package hostnet

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"
)

// Join keeps the interface a member of a multicast group until the result is
// closed: the kernel answers IGMP or MLD queries and opens the NIC's filter. The
// membership is on the link that Resolve would send to the group from. The
// calling thread must be in the interface's namespace.
func (n *Network) Join(group netip.Addr) (io.Closer, error) {
	n.mu.Lock()
	index := n.index
	if local, ok := n.view.firstAddress(group, nil); ok {
		index = local.link.index
	}
	n.mu.Unlock()

	family := unix.AF_INET6
	if group.Is4() {
		family = unix.AF_INET
	}
	// A socket for each group, as one holds only 20 by default. It is never
	// bound, so it receives nothing.
	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("join %s: %w", group, err)
	}
	socket := os.NewFile(uintptr(fd), group.String())
	if group.Is4() {
		err = unix.SetsockoptIPMreqn(fd, unix.IPPROTO_IP, unix.IP_ADD_MEMBERSHIP,
			&unix.IPMreqn{Multiaddr: group.As4(), Ifindex: int32(index)})
	} else {
		err = unix.SetsockoptIPv6Mreq(fd, unix.IPPROTO_IPV6, unix.IPV6_JOIN_GROUP,
			&unix.IPv6Mreq{Multiaddr: group.As16(), Interface: uint32(index)})
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("join %s: %w", group, err), socket.Close())
	}
	return socket, nil
}
