package hostnet

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// A solicitor sends ARP requests and neighbour solicitations. It receives
// nothing: the answers go to the kernel's neighbour table.
type solicitor struct {
	arp, icmp int
	icmpErr   error // why there is no ICMPv6 socket, as on a kernel without IPv6
}

func newSolicitor() (*solicitor, error) {
	arp, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, os.NewSyscallError("packet socket", err)
	}
	s := &solicitor{arp: arp}
	s.icmp, s.icmpErr = openICMPv6()
	return s, nil
}

func openICMPv6() (int, error) {
	fd, err := unix.Socket(unix.AF_INET6, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.IPPROTO_ICMPV6)
	if err != nil {
		return -1, os.NewSyscallError("ICMPv6 socket", err)
	}
	var blockAll unix.ICMPv6Filter
	for i := range blockAll.Data {
		blockAll.Data[i] = ^uint32(0)
	}
	const requiredHopLimit = 255 // RFC 4861, 7.1.1
	if err := errors.Join(
		unix.SetsockoptICMPv6Filter(fd, unix.IPPROTO_ICMPV6, unix.ICMPV6_FILTER, &blockAll),
		unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_HOPS, requiredHopLimit),
	); err != nil {
		return -1, errors.Join(err, unix.Close(fd))
	}
	return fd, nil
}

func (s *solicitor) close() {
	_ = unix.Close(s.arp)
	if s.icmpErr == nil {
		_ = unix.Close(s.icmp)
	}
}

func (s *solicitor) solicit(from address, target netip.Addr) error {
	if target.Is4() {
		return s.requestARP(from, target)
	}
	return s.solicitNeighbor(from, target)
}

// requestARP broadcasts a request in the format of RFC 826.
func (s *solicitor) requestARP(from address, target netip.Addr) error {
	ethernetIPv4Request := []byte{0, 1, 0x08, 0x00, 6, 4, 0, 1}
	unknownMAC := make([]byte, 6)
	packet := slices.Concat(ethernetIPv4Request, from.link.mac[:], from.AsSlice(), unknownMAC, target.AsSlice())
	return unix.Sendto(s.arp, packet, 0, &unix.SockaddrLinklayer{
		Protocol: binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ARP)),
		Ifindex:  from.link.index,
		Halen:    6,
		Addr:     [8]byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff},
	})
}

// solicitNeighbor sends the message of RFC 4861, 4.3, to the target's
// solicited-node group. The kernel fills in the checksum.
func (s *solicitor) solicitNeighbor(from address, target netip.Addr) error {
	if s.icmpErr != nil {
		return s.icmpErr
	}
	header := []byte{135, 0, 0, 0, 0, 0, 0, 0}
	sourceMACOption := []byte{1, 1}
	packet := slices.Concat(header, target.AsSlice(), sourceMACOption, from.link.mac[:])
	group := [16]byte{0: 0xff, 1: 0x02, 11: 0x01, 12: 0xff}
	copy(group[13:], target.AsSlice()[13:])
	index := uint32(from.link.index)
	source := unix.PktInfo6(&unix.Inet6Pktinfo{Addr: from.As16(), Ifindex: index})
	return unix.Sendmsg(s.icmp, packet, source, &unix.SockaddrInet6{Addr: group, ZoneId: index}, 0)
}
