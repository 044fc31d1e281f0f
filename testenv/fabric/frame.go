package fabric

import "encoding/binary"

const (
	ethernetLen = 14
	vlanLen     = 4
	ipv4Len     = 20

	etherTypeIPv4 = 0x0800
	etherTypeIPv6 = 0x86dd
	etherTypeVLAN = 0x8100

	// ecnBits are both set in a marked packet, and both clear in one that may not be marked.
	ecnBits = 3
)

var be = binary.BigEndian

func isMulticast(frame []byte) bool { return frame[0]&1 != 0 }

// isLinkLocal reports whether IEEE 802.1Q forbids forwarding the frame, as it does pause frames.
func isLinkLocal(frame []byte) bool {
	return [5]byte(frame) == [5]byte{0x01, 0x80, 0xc2, 0x00, 0x00} && frame[5] < 0x10
}

func isTagged(frame []byte) bool {
	return len(frame) >= ethernetLen+vlanLen && be.Uint16(frame[12:]) == etherTypeVLAN
}

// trafficClass finds the IP header, if there is one, and how far the traffic
// class is from the low end of its first 16 bits.
func trafficClass(frame []byte) (ip []byte, shift int, ok bool) {
	rest := frame[12:]
	if isTagged(frame) {
		rest = rest[vlanLen:]
	}
	switch etherType, ip := be.Uint16(rest), rest[2:]; {
	case len(ip) < ipv4Len:
		return nil, 0, false
	case etherType == etherTypeIPv4:
		return ip, 0, true
	default:
		return ip, 4, etherType == etherTypeIPv6
	}
}

func priorityOf(frame []byte) uint8 {
	if isTagged(frame) {
		return frame[ethernetLen] >> 5
	}
	if ip, shift, ok := trafficClass(frame); ok {
		return uint8(be.Uint16(ip)>>shift) >> 5
	}
	return 0
}

// Mark sets CE, and reports whether the packet allows that.
func Mark(frame []byte) bool {
	ip, shift, ok := trafficClass(frame)
	if !ok || be.Uint16(ip)>>shift&ecnBits == 0 {
		return false
	}
	old := be.Uint16(ip)
	marked := old | ecnBits<<shift
	be.PutUint16(ip, marked)
	if isIPv4 := shift == 0; isIPv4 {
		// RFC 1624, equation 3. A checksum that was wrong stays wrong.
		sum := uint32(^be.Uint16(ip[10:])) + uint32(^old) + uint32(marked)
		sum = sum>>16 + sum&0xffff
		be.PutUint16(ip[10:], ^uint16(sum+sum>>16))
	}
	return true
}
