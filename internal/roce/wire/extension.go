package wire

import "github.com/xroce/xroce/bpf/abi"

// The opcodes of xroce's extensions are in the range that the standard leaves to
// vendors (IBA 9.2.2). docs/extensions.md has their formats.
const (
	OpcodeSelectiveAck   Opcode = abi.OPCODE_SELECTIVE_ACK
	OpcodeRequestBundle  Opcode = 0xc1
	OpcodeResponseBundle Opcode = abi.OPCODE_RESPONSE_BUNDLE
	OpcodeOffer          Opcode = 0xc3

	// BundleVersion goes in the PSN field of a bundle's own BTH.
	BundleVersion PSN = abi.BUNDLE_VERSION
)

// Offered is what an Offer has in the place of a PSN.
type Offered uint32

const (
	// OfferExtensions are the bits for the QP's extensions.
	OfferExtensions Offered = 0xff
	// OfferSignature tells an Offer from another vendor's use of its opcode.
	OfferSignature Offered = 0x7872 << 8
	// OfferAnswers marks the answer to an Offer, which draws none itself.
	OfferAnswers Offered = 1 << 23
)

// Signed reports whether it is xroce's.
func (o Offered) Signed() bool { return o&^(OfferExtensions|OfferAnswers) == OfferSignature }

const selectiveVersion = abi.SELECTIVE_VERSION

// Kept is what a selective ACK adds to its AETH, in the place of Header.Original.
type Kept uint64

// Run returns the early packet that drew the ACK, and how many PSNs the responder
// keeps, without a gap, up to that one. A length of 0 means that it had no room.
func (k Kept) Run() (last PSN, length uint32, ok bool) {
	return PSN(k>>32) & MaxPSN, uint32(k), k>>56 == selectiveVersion
}

// PacketLen returns the length of a packet from its BTH through its pad.
func PacketLen(o Opcode, payload int) int { return int(o.Layout().Payload) + (payload+3)&^3 }

// replyOverhead is all of a response bundle but the responses, with a last ACK.
const replyOverhead = ipv6Len + udpLen + BTHLen + BTHLen + aethLen + ICRCLen

// ReplyRoom is the total ReplyWeight of the fetches that one bundle may hold. The
// responder answers them in the frame that asked, which can grow only so much, and
// only to a certain length.
const ReplyRoom = min(abi.REPLY_GROWTH-vlanLen, (abi.MAX_REPLY-replyOverhead)/2)

// ReplyWeight is for a request whose response has so many bytes after its AETH: the
// larger of the growth that it needs, and half of that response.
func ReplyWeight(data uint32) int {
	response := BTHLen + aethLen + int(data+3)&^3
	return max(response-BTHLen-rethLen, response/2)
}

// PutBundled writes a packet's headers and pad at the start of b, as part of a
// bundle, and returns where its payload goes. The packet has its own length in
// place of the destination QP, which the bundle names.
func PutBundled(b []byte, h *Header, length int) (payload []byte) {
	payload = PutPacket(b, h, length)
	be.PutUint32(b[4:], uint32(PacketLen(h.Opcode, length)))
	return payload
}

// Unbundle returns the packets in a bundle, which share its envelope and its ICRC.
func (p *Packet) Unbundle() ([]Packet, error) {
	var packets []Packet
	for rest := p.Payload; len(rest) > 0; {
		if len(rest) < BTHLen || uint64(be.Uint32(rest[4:])) > uint64(len(rest)) {
			return packets, ErrMalformed
		}
		size, inner := be.Uint32(rest[4:]), *p
		if err := inner.getTransport(rest[:size]); err != nil {
			return packets, err
		}
		inner.DestQPN = p.DestQPN
		packets, rest = append(packets, inner), rest[size:]
	}
	return packets, nil
}
