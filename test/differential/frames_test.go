package differential_test

import (
	"encoding/binary"

	"github.com/xroce/xroce/bpf"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// A peer makes frames that are right, or nearly, for the QP as it now is.
type peer struct {
	dice
	*connection
	now *maps.Responder
	// sent is for duplicates.
	sent [][]byte
}

// The low bits of opcodes.
var (
	openers      = []wire.Opcode{0x00, 0x04, 0x05, 0x06, 0x0a, 0x0a, 0x0b, 0x0c, 0x0c, 0x13, 0x14, 0x17, 0x1c, 0x1d}
	sendSequels  = []wire.Opcode{0x01, 0x02, 0x03, 0x16}
	writeSequels = []wire.Opcode{0x07, 0x08, 0x09}
	responses    = []wire.Opcode{0x0d, 0x0e, 0x0f, 0x10, 0x11, 0x12}
)

func (p *peer) header(opcodes []wire.Opcode, ahead int) wire.Header {
	h := wire.Header{
		Opcode: wire.Opcode(p.qp.Service)<<5 | pick(p.dice, opcodes...), MigReq: !p.oneIn(4), AckReq: p.oneIn(2), Solicited: p.oneIn(4),
		PKey: wire.PKey(p.near(uint64(wire.DefaultPKey))), DestQPN: wire.QPN(p.near(uint64(slot.QPN(qpIndex)))) & wire.QPN(wire.MaxPSN),
		PSN: wire.PSN(p.near(uint64(p.now.ExpectedPsn)+uint64(ahead))) & wire.MaxPSN,
	}
	if p.oneIn(40) {
		h.Opcode = pick(p.dice, wire.Opcode(p.Uint32()), wire.Opcode(p.Uint32()), wire.OpcodeOffer)
	}
	return h
}

func (p *peer) requestOpcodes(ahead int) []wire.Opcode {
	switch under := bpf.XDPOperation(p.now.Operation); {
	case wire.Service(p.qp.Service) == wire.UD:
		return []wire.Opcode{0x04, 0x05}
	case ahead == 0 && under == bpf.XDPOperationOP_SEND:
		return sendSequels
	case ahead == 0 && under == bpf.XDPOperationOP_WRITE && p.now.Remaining > p.qp.Mtu:
		return writeSequels[:1]
	case ahead == 0 && under == bpf.XDPOperationOP_WRITE:
		return writeSequels[1:]
	}
	return openers
}

// request returns one that is ahead PSNs past the expected one.
func (p *peer) request(ahead int) (wire.Header, []byte) {
	h, mtu := p.header(p.requestOpcodes(ahead), ahead), int(p.qp.Mtu)
	length := pick(p.dice, 0, p.IntN(16), 8*p.IntN(33), p.IntN(256), p.IntN(mtu+1), mtu)
	l, span := h.Opcode.Layout(), length
	switch {
	case l.Operation == wire.AtomicWrite, l.Has(wire.HasAtomicETH):
		length, span = 8, 8
	case !l.Has(wire.Last):
		length, span = mtu, mtu+1+p.IntN(2*mtu)
	case l.Operation == wire.Write && !l.Has(wire.First):
		length = int(p.now.Remaining)
	}
	if !l.Has(wire.HasPayload) {
		length = 0
	}
	offset := pick(p.dice, 0, regionLen-span, (regionLen-span)/2, p.IntN(regionLen-span+1))
	if span == 8 || p.oneIn(2) {
		offset &^= 7
	}
	h.Key, h.Address, h.Length = p.key(), p.near(iova+uint64(offset)), uint32(p.near(uint64(span)))
	if l.Has(wire.HasIETH) && !p.oneIn(4) {
		h.Key = keyOf(windowKey)
	}
	h.QKey, h.SRQ = wire.QKey(p.near(qkey)), wire.SRQN(p.near(uint64(srqIndex)))&wire.SRQN(wire.MaxPSN)
	h.SourceQPN, h.Imm, h.Operand, h.Compare = 0x654321, p.Uint32(), pick(p.dice, 0, p.Uint64()), pick(p.dice, 0, p.Uint64())
	h.Scope = wire.FlushScope(p.near(pick[uint64](p.dice, 0x01, 0x02, 0x11, 0x13)))
	return h, p.bytes(int(p.near(uint64(length)) % 4200))
}

func (p *peer) response(ahead int) (wire.Header, []byte) {
	h := p.header(responses, ahead)
	h.Syndrome, h.MSN, h.Original = wire.Syndrome(p.Uint32()), p.Uint32()>>8, p.Uint64()
	if p.oneIn(4) {
		h.Opcode = pick(p.dice, wire.OpcodeCNP, wire.OpcodeSelectiveAck)
	}
	length := 0
	if h.Opcode.Layout().Has(wire.HasPayload) {
		length = p.IntN(pick(p.dice, 64, 4100))
	}
	return h, p.bytes(int(p.near(uint64(length)) % 4200))
}

func (p *peer) bundle(opcode wire.Opcode, ahead int, next func(ahead int) (wire.Header, []byte)) (wire.Header, []byte) {
	const room = 8900
	var body []byte
	longest := pick(p.dice, 64, 64, room)
	for count := pick(p.dice, 0, 1, 2, 3, 8, 140); count > 0; count-- {
		h, payload := next(ahead)
		size := wire.PacketLen(h.Opcode, len(payload))
		if size > longest || len(body)+size > room {
			continue
		}
		packet := make([]byte, size)
		copy(wire.PutBundled(packet, &h, len(payload)), payload)
		binary.BigEndian.PutUint32(packet[4:], uint32(p.near(uint64(size))))
		body = append(body, packet...)
		ahead++
	}
	h := p.header(responses, 0)
	h.Opcode, h.PSN = opcode, wire.PSN(p.near(uint64(wire.BundleVersion)))&wire.MaxPSN
	return h, body
}

func (p *peer) packet() (wire.Header, []byte) {
	ahead := pick(p.dice, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 2, -1, -3, 511)
	switch p.IntN(12) {
	case 0:
		return p.response(ahead)
	case 1:
		return p.bundle(wire.OpcodeResponseBundle, ahead, p.response)
	case 2, 3:
		return p.bundle(wire.OpcodeRequestBundle, ahead, p.request)
	}
	return p.request(ahead)
}

func (p *peer) frame() []byte {
	if len(p.sent) > 0 && p.oneIn(8) {
		return pick(p.dice, p.sent...)
	}
	if p.oneIn(100) {
		return p.pause()
	}
	h, payload := p.packet()
	path := int(p.qp.Routing & maps.RoutingCurrent)
	if p.oneIn(10) {
		path ^= 1
	}
	envelope := p.envelopes[path]
	envelope.SourcePort ^= pick[uint16](p.dice, 0, 0, 1, 0x25, 0x140)
	envelope.TrafficClass = pick[uint8](p.dice, 0, 2, 2, 2, 3)
	if p.oneIn(40) || wire.Service(p.qp.Service) == wire.UD && p.oneIn(3) {
		envelope.Dest, h.DestQPN = groups[p.family], wire.QPN(p.near(uint64(wire.MaxPSN)))&wire.QPN(wire.MaxPSN)
	}
	template := envelope.Template()
	frame := template.Frame(&h, payload)
	if p.oneIn(12) {
		frame = p.damage(frame, &template, len(payload))
	}
	p.sent = append(p.sent, frame)
	return frame
}

func (p *peer) longResponse() []byte {
	h, template := p.header([]wire.Opcode{0x0e}, 0), p.envelopes[p.qp.Routing&maps.RoutingCurrent].Template()
	return template.Frame(&h, p.bytes(4096))
}

func (p *peer) damage(frame []byte, template *wire.Template, payload int) []byte {
	const ethernet = 14
	switch p.IntN(5) {
	case 0:
		return frame[:ethernet+p.IntN(len(frame)-ethernet)]
	case 1:
		return append(frame, p.bytes(p.IntN(64))...)
	case 2: // The BTH's flags, with an ICRC to match.
		frame[template.BTHOffset()+1] ^= 1 << p.IntN(8)
		return frame[:template.Seal(frame[:cap(frame)], payload)]
	}
	frame[p.IntN(pick(p.dice, template.BTHOffset(), len(frame)))] ^= 1 << p.IntN(8)
	return frame
}

// pause returns a flow control frame, for all priorities or for some.
func (p *peer) pause() []byte {
	frame := p.bytes(60)
	copy(frame, []byte{0x01, 0x80, 0xc2, 0, 0, 1})
	binary.BigEndian.PutUint32(frame[12:], uint32(p.near(pick[uint64](p.dice, 0x8808_0001, 0x8808_0101))))
	return frame
}
