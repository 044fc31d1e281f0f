package wire

import (
	"encoding/binary"
	"net/netip"

	"github.com/xroce/xroce/bpf/abi"
)

const (
	ethernetLen = abi.ETH_LEN
	vlanLen     = abi.VLAN_LEN
	ipv4Len     = abi.IPV4_LEN
	ipv6Len     = abi.IPV6_LEN
	udpLen      = abi.UDP_LEN

	etherTypeIPv4 = abi.ETHERTYPE_IPV4
	etherTypeIPv6 = abi.ETHERTYPE_IPV6
	etherTypeVLAN = abi.ETHERTYPE_VLAN
	protocolUDP   = abi.PROTOCOL_UDP
	dontFragment  = 0x4000
)

// MinFrame is the length to which Ethernet pads a frame.
const MinFrame = 60

// Envelope holds what a frame says before its BTH (RoCEv2 A17.3.1, A17.3.2).
type Envelope struct {
	SourceMAC, DestMAC MAC
	VLAN               VLAN
	// Priority is the VLAN tag's. An untagged frame has none.
	Priority     uint8
	Source, Dest netip.Addr
	TrafficClass uint8
	HopLimit     uint8
	FlowLabel    uint32
	SourcePort   uint16
}

// SourcePort spreads flows over paths as Linux does, from the flow label or,
// without one, from the two QP numbers. A connection keeps one (RoCEv2 A17.3.2.1).
func SourcePort(flowLabel uint32, local, peer QPN) uint16 {
	if flowLabel == 0 {
		v := uint64(local) * uint64(peer)
		v ^= v >> 20
		v ^= v >> 40
		flowLabel = uint32(v & 0xfffff)
	}
	return uint16(0xc000 | (flowLabel^flowLabel>>14)&0x3fff)
}

// A Lane is one of a QP's source ports, and so one of the ways that a network may pick for
// it. It is the bits in which the port differs from the QP's first.
type Lane uint8

// MaxLanes is how many there are.
const MaxLanes = abi.MAX_LANES

// Template is an Envelope in wire form, with its lengths and checksum left 0.
type Template struct {
	bytes        [ethernetLen + vlanLen + ipv6Len + udpLen]byte
	network, bth uint8 // offsets in bytes
	ipv6         bool
	multicast    bool
	lane         Lane
	partialSum   uint32 // of the IPv4 header
}

// Template encodes the envelope.
func (e *Envelope) Template() Template {
	t := Template{ipv6: e.Source.Is6(), multicast: e.Dest.IsMulticast()}
	b := append(append(t.bytes[:0], e.DestMAC[:]...), e.SourceMAC[:]...)
	if e.VLAN != 0 {
		b = be.AppendUint32(b, etherTypeVLAN<<16|uint32(e.Priority&7)<<13|uint32(e.VLAN))
	}
	t.network = uint8(len(b) + 2)
	if t.ipv6 {
		b = be.AppendUint16(b, etherTypeIPv6)
		b = be.AppendUint32(b, 6<<28|uint32(e.TrafficClass)<<20|e.FlowLabel&0xfffff)
		b = append(b, 0, 0, protocolUDP, e.HopLimit)
	} else {
		b = be.AppendUint16(b, etherTypeIPv4)
		b = append(b, 0x45, e.TrafficClass, 0, 0, 0, 0, dontFragment>>8, 0, e.HopLimit, protocolUDP, 0, 0)
	}
	b = append(append(b, e.Source.AsSlice()...), e.Dest.AsSlice()...)
	t.partialSum = sum16(b[t.network:])
	b = be.AppendUint64(b, uint64(e.SourcePort)<<48|UDPPort<<32)
	t.bth = uint8(len(b))
	return t
}

// SetLane changes the source port.
func (t *Template) SetLane(lane Lane) {
	t.bytes[t.bth-udpLen+1] ^= byte(t.lane ^ lane)
	t.lane = lane
}

// Lane returns what SetLane has set.
func (t *Template) Lane() Lane { return t.lane }

// Link returns the Ethernet header and any VLAN tag.
func (t *Template) Link() []byte { return t.bytes[:t.network] }

// Network returns the IP and UDP headers.
func (t *Template) Network() []byte { return t.bytes[t.network:t.bth] }

// IP returns the IP header.
func (t *Template) IP() []byte { return t.bytes[t.network : t.bth-udpLen] }

// ParseIP returns the part of the envelope that is in the IP header.
func (t *Template) ParseIP() (e Envelope) {
	e.getIP(t.IP())
	return e
}

// Begin writes a packet's headers to frame and returns where its payload of
// the given length goes. Seal finishes the frame once the payload is there.
func (t *Template) Begin(frame []byte, h *Header, length int) (payload []byte) {
	return PutPacket(t.Put(frame), h, length)
}

// Put starts a frame, and returns the rest of it, from its BTH on.
func (t *Template) Put(frame []byte) (packet []byte) {
	*(*[len(t.bytes)]byte)(frame) = t.bytes
	return frame[t.bth:]
}

// Multicast reports whether the frames go to a group.
func (t *Template) Multicast() bool { return t.multicast }

// BTHOffset returns where in a frame the BTH is.
func (t *Template) BTHOffset() int { return int(t.bth) }

// AskForAck sets the AckReq bit of a BTH in a frame that is not yet sealed.
func AskForAck(bth []byte) { bth[8] |= ackReqBit >> 24 }

// Seal adds the lengths and both checks to a frame that Begin started,
// and returns the frame's length.
func (t *Template) Seal(frame []byte, length int) int {
	return t.SealPacket(frame, PacketLen(Opcode(frame[t.bth]), length))
}

// SealPacket is Seal for a packet that is whole, and has size bytes from its BTH through its pad.
func (t *Template) SealPacket(frame []byte, size int) int {
	end := int(t.bth) + size
	ip := frame[t.network:end]
	putLengths(ip, size, t.ipv6)
	if !t.ipv6 {
		be.PutUint16(ip[10:], checksum(t.partialSum+uint32(len(ip)+ICRCLen)))
	}
	binary.LittleEndian.PutUint32(frame[end:], ICRC(ip))
	end += ICRCLen
	if end < MinFrame {
		clear(frame[end:MinFrame])
		return MinFrame
	}
	return end
}

// PutTrain writes the headers of a train of size bytes, as segmentation offload takes them,
// and returns their length.
func (t *Template) PutTrain(headers []byte, size int) int {
	t.Put(headers)
	ip := headers[t.network:t.bth]
	putLengths(ip, size-ICRCLen, t.ipv6)
	addresses := ip[8 : len(ip)-udpLen]
	if !t.ipv6 {
		be.PutUint16(ip[10:], checksum(t.partialSum+uint32(len(ip)+size)))
		addresses = ip[12:ipv4Len]
	}
	be.PutUint16(ip[len(ip)-2:], ^checksum(sum16(addresses)+protocolUDP+uint32(udpLen+size)))
	return len(t.Link()) + len(ip)
}

// putLengths fills in the IP and UDP headers of a packet of size bytes, from BTH through pad.
func putLengths(ip []byte, size int, ipv6 bool) {
	length := uint16(udpLen + size + ICRCLen)
	if ipv6 {
		be.PutUint16(ip[4:], length)
		be.PutUint16(ip[ipv6Len+4:], length)
	} else {
		be.PutUint16(ip[2:], ipv4Len+length)
		be.PutUint16(ip[ipv4Len+4:], length)
	}
}

// Frame returns a whole new frame. The data path uses Begin and Seal instead.
func (t *Template) Frame(h *Header, payload []byte) []byte {
	frame := make([]byte, ethernetLen+vlanLen+MaxOverhead+atomicETHLen+len(payload))
	copy(t.Begin(frame, h, len(payload)), payload)
	return frame[:t.Seal(frame, len(payload))]
}

func sum16(b []byte) (sum uint32) {
	for ; len(b) >= 2; b = b[2:] {
		sum += uint32(be.Uint16(b))
	}
	return sum
}

func checksum(sum uint32) uint16 {
	sum = sum>>16 + sum&0xffff
	return ^uint16(sum + sum>>16)
}
