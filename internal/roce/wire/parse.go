package wire

import (
	"encoding/binary"
	"errors"
	"net/netip"

	"github.com/xroce/xroce/bpf/abi"
)

// The reasons why Parse fails.
var (
	ErrNotRoCE   = errors.New("not a RoCEv2 packet")
	ErrMalformed = errors.New("RoCEv2 packet is shorter than its headers say")
)

// Packet is a decoded frame, for tools and tests. The data path never parses in
// Go: XDP does.
type Packet struct {
	Envelope
	Header
	// Payload points into the frame.
	Payload []byte
	ICRCOK  bool
}

// Parse decodes an Ethernet frame into p. The frame must be writable, though it
// is unchanged on return.
func (p *Packet) Parse(frame []byte) error {
	if len(frame) < ethernetLen+vlanLen {
		return ErrNotRoCE
	}
	p.Envelope = Envelope{DestMAC: MAC(frame), SourceMAC: MAC(frame[6:])}
	rest := frame[12:]
	if be.Uint16(rest) == etherTypeVLAN {
		p.VLAN, p.Priority = VLAN(be.Uint16(rest[2:])&abi.VLAN_ID), rest[2]>>5
		rest = rest[vlanLen:]
	}
	etherType, ip := be.Uint16(rest), rest[2:]
	if len(ip) > 0 && (etherType == etherTypeIPv4 && ip[0]>>4 == 4 || etherType == etherTypeIPv6 && ip[0]>>4 == 6) {
		return p.ParseIP(ip)
	}
	return ErrNotRoCE
}

// ParseIP is Parse for a packet that starts at its IP header. It leaves the
// link's part of the Envelope alone.
func (p *Packet) ParseIP(ip []byte) error {
	ipLen := p.getIP(ip)
	overIPv4 := ipLen == ipv4Len && ip[9] == protocolUDP
	overIPv6 := ipLen == ipv6Len && ip[6] == protocolUDP
	udp := ip[ipLen:]
	if !overIPv4 && !overIPv6 || len(udp) < udpLen || be.Uint16(udp[2:]) != UDPPort {
		return ErrNotRoCE
	}
	p.SourcePort = be.Uint16(udp)

	// Ethernet pads short frames, so only the UDP length finds the ICRC.
	end := int(be.Uint16(udp[4:])) - ICRCLen
	if end < udpLen+BTHLen || end+ICRCLen > len(udp) {
		return ErrMalformed
	}
	p.ICRCOK = ICRC(ip[:ipLen+end]) == binary.LittleEndian.Uint32(udp[end:])
	return p.getTransport(udp[udpLen:end])
}

// getTransport reads a packet from its BTH through its pad.
func (p *Packet) getTransport(transport []byte) error {
	if len(transport) < BTHLen {
		return ErrMalformed
	}
	l := Opcode(transport[0]).Layout()
	payloadEnd := len(transport) - int(transport[1]>>4&3)
	if payloadEnd < int(l.Payload) {
		return ErrMalformed
	}
	p.get(transport, l)
	p.Payload = transport[l.Payload:payloadEnd]
	return nil
}

// getIP reads an IP header and returns its length, or 0 if RoCEv2 cannot use it.
func (e *Envelope) getIP(ip []byte) int {
	switch {
	case len(ip) >= ipv4Len && ip[0] == 0x45 && be.Uint16(ip[6:])&^dontFragment == 0:
		e.TrafficClass, e.HopLimit = ip[1], ip[8]
		e.Source, e.Dest = netip.AddrFrom4([4]byte(ip[12:])), netip.AddrFrom4([4]byte(ip[16:]))
		return ipv4Len
	case len(ip) >= ipv6Len && ip[0]>>4 == 6:
		e.TrafficClass, e.FlowLabel, e.HopLimit = uint8(be.Uint16(ip)>>4), be.Uint32(ip)&0xfffff, ip[7]
		e.Source, e.Dest = netip.AddrFrom16([16]byte(ip[8:])), netip.AddrFrom16([16]byte(ip[24:]))
		return ipv6Len
	default:
		return 0
	}
}

// ParseGRH reads the IP header at the start of a UD receive buffer. An IPv4
// header fills the second half (RoCEv2 A17.4.5.2), after zeros.
func ParseGRH(grh []byte) (e Envelope, ok bool) {
	if len(grh) < GRHLen {
		return e, false
	}
	if grh[0]>>4 != 6 {
		grh = grh[GRHLen-ipv4Len:]
	}
	ok = e.getIP(grh) != 0
	return e, ok
}
