package mad

import (
	"encoding/binary"
	"net/netip"
)

// PortSpace is a set of 65,535 ports, apart from the kernel's TCP and UDP ports.
type PortSpace uint16

// The port spaces. The values are those of librdmacm.
const (
	SpaceIPoIB PortSpace = 0x0002
	SpaceTCP   PortSpace = 0x0106
	SpaceUDP   PortSpace = 0x0111
	SpaceIB    PortSpace = 0x013f
)

// Valid reports whether s is one of the four.
func (s PortSpace) Valid() bool {
	return s == SpaceIPoIB || s == SpaceTCP || s == SpaceUDP || s == SpaceIB
}

// Service is a service ID: what a request asks to reach.
type Service uint64

// Service returns the ID of one of the space's ports.
func (s PortSpace) Service(port uint16) Service { return Service(s)<<16 | Service(port) }

// Port returns the port of a Service that belongs to a PortSpace.
func (s Service) Port() uint16 { return uint16(s) }

// IPHeaderLen is how much of a request's private data the IPHeader takes.
const IPHeaderLen = 36

// IPHeader starts the private data of a REQ or SIDR_REQ to a port (IBA Annex A11).
type IPHeader struct {
	Source netip.AddrPort
	Dest   netip.Addr
}

// Prepend returns the header followed by the application's private data.
func (h IPHeader) Prepend(private []byte) []byte {
	b := make([]byte, IPHeaderLen, IPHeaderLen+len(private))
	b[1] = 6 << 4
	if h.Dest.Is4() {
		b[1] = 4 << 4
	}
	binary.BigEndian.PutUint16(b[2:], h.Source.Port())
	// An IPv4 address follows zeros, and is not mapped.
	source, dest := h.Source.Addr().AsSlice(), h.Dest.AsSlice()
	copy(b[20-len(source):], source)
	copy(b[36-len(dest):], dest)
	return append(b, private...)
}

// CutIPHeader undoes Prepend, and reports whether there was a valid header.
func CutIPHeader(private []byte) (h IPHeader, rest []byte, ok bool) {
	if len(private) < IPHeaderLen || private[0] != 0 {
		return h, nil, false
	}
	var size int
	switch private[1] >> 4 {
	case 4:
		size = 4
	case 6:
		size = 16
	default:
		return h, nil, false
	}
	source, _ := netip.AddrFromSlice(private[20-size : 20])
	h.Dest, _ = netip.AddrFromSlice(private[36-size : 36])
	h.Source = netip.AddrPortFrom(source, binary.BigEndian.Uint16(private[2:]))
	return h, private[IPHeaderLen:], true
}
