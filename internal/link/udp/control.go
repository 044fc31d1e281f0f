package udp

import (
	"encoding/binary"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
)

// A socket takes and gives a packet's IP header as a name and control messages.

var native = binary.NativeEndian

// name is a sockaddr_in or a sockaddr_in6.
type name [unix.SizeofSockaddrInet6]byte

func (n *name) set(addr netip.Addr) (length uint32) {
	*n = name{}
	binary.BigEndian.PutUint16(n[2:], wire.UDPPort)
	if addr.Is4() {
		native.PutUint16(n[:], unix.AF_INET)
		*(*[4]byte)(n[4:]) = addr.As4()
		return unix.SizeofSockaddrInet4
	}
	native.PutUint16(n[:], unix.AF_INET6)
	*(*[16]byte)(n[8:]) = addr.As16()
	return unix.SizeofSockaddrInet6
}

func (n *name) get() (addr netip.Addr, port uint16) {
	port = binary.BigEndian.Uint16(n[2:])
	if native.Uint16(n[:]) == unix.AF_INET {
		return netip.AddrFrom4([4]byte(n[4:])), port
	}
	return netip.AddrFrom16([16]byte(n[8:])).Unmap(), port
}

// control holds the most that a message has: its address, four numbers, and no more.
type control struct {
	_      [0]uint64
	bytes  [40 + 4*24]byte
	length int
}

func (c *control) add(level, kind int32, size int) (data []byte) {
	header := (*unix.Cmsghdr)(unsafe.Pointer(&c.bytes[c.length]))
	header.Level, header.Type = level, kind
	header.SetLen(unix.CmsgLen(size))
	data = c.bytes[c.length+unix.SizeofCmsghdr:][:size]
	clear(data)
	c.length += unix.CmsgSpace(size)
	return data
}

func (c *control) addNumber(level, kind int32, value uint32) {
	native.PutUint32(c.add(level, kind, 4), value)
}

// setEnvelope leaves the choice of interface to the routing table, if that can make it.
func (c *control) setEnvelope(e *wire.Envelope, ifindex int) {
	c.length = 0
	if !e.Dest.IsMulticast() && !e.Dest.IsLinkLocalUnicast() && !e.Source.IsLinkLocalUnicast() {
		ifindex = 0
	}
	if e.Dest.Is4() {
		info := (*unix.Inet4Pktinfo)(unsafe.Pointer(&c.add(unix.SOL_IP, unix.IP_PKTINFO, unix.SizeofInet4Pktinfo)[0]))
		info.Ifindex, info.Spec_dst = int32(ifindex), e.Source.As4()
		c.addNumber(unix.SOL_IP, unix.IP_TOS, uint32(e.TrafficClass))
		c.addNumber(unix.SOL_IP, unix.IP_TTL, uint32(e.HopLimit))
		return
	}
	info := (*unix.Inet6Pktinfo)(unsafe.Pointer(&c.add(unix.SOL_IPV6, unix.IPV6_PKTINFO, unix.SizeofInet6Pktinfo)[0]))
	info.Ifindex, info.Addr = uint32(ifindex), e.Source.As16()
	c.addNumber(unix.SOL_IPV6, unix.IPV6_TCLASS, uint32(e.TrafficClass))
	c.addNumber(unix.SOL_IPV6, unix.IPV6_HOPLIMIT, uint32(e.HopLimit))
	if e.FlowLabel != 0 {
		binary.BigEndian.PutUint32(c.add(unix.SOL_IPV6, ipv6FlowInfo, 4), e.FlowLabel)
	}
}

func (c *control) addStride(stride int) {
	native.PutUint16(c.add(unix.SOL_UDP, unix.UDP_SEGMENT, 2), uint16(stride))
}

// askForEnvelope has the socket give what control.read takes.
func (s socket) askForEnvelope() error {
	dest := option{unix.SOL_IP, unix.IP_PKTINFO, 1}
	if s.ipv6 {
		dest = option{unix.SOL_IPV6, unix.IPV6_RECVPKTINFO, 1} // for both families
	}
	return s.set(dest,
		option{unix.SOL_IP, unix.IP_RECVTOS, 1}, option{unix.SOL_IP, unix.IP_RECVTTL, 1},
		option{unix.SOL_IPV6, unix.IPV6_RECVTCLASS, 1}, option{unix.SOL_IPV6, unix.IPV6_RECVHOPLIMIT, 1},
		option{unix.SOL_IPV6, ipv6FlowInfo, 1})
}

// read fills in what the kernel has said of a train.
func (c *control) read(t *driver.Train) {
	type kind struct{ level, name int32 }
	for at := 0; at+unix.SizeofCmsghdr < c.length; {
		header := (*unix.Cmsghdr)(unsafe.Pointer(&c.bytes[at]))
		data := c.bytes[at+unix.SizeofCmsghdr:]
		switch (kind{header.Level, header.Type}) {
		case kind{unix.SOL_UDP, unix.UDP_GRO}:
			t.Stride = int(native.Uint32(data))
		case kind{unix.SOL_IP, unix.IP_PKTINFO}:
			t.Dest = netip.AddrFrom4((*unix.Inet4Pktinfo)(unsafe.Pointer(&data[0])).Addr)
		case kind{unix.SOL_IPV6, unix.IPV6_PKTINFO}:
			t.Dest = netip.AddrFrom16([16]byte(data)).Unmap()
		case kind{unix.SOL_IP, unix.IP_TOS}:
			t.TrafficClass = data[0]
		case kind{unix.SOL_IPV6, unix.IPV6_TCLASS}:
			t.TrafficClass = uint8(native.Uint32(data))
		case kind{unix.SOL_IP, unix.IP_TTL}, kind{unix.SOL_IPV6, unix.IPV6_HOPLIMIT}:
			t.HopLimit = uint8(native.Uint32(data))
		case kind{unix.SOL_IPV6, ipv6FlowInfo}:
			t.FlowLabel = binary.BigEndian.Uint32(data) & 0xfffff
		}
		at += unix.CmsgSpace(int(header.Len) - unix.SizeofCmsghdr)
	}
}
