package fuzz_test

import (
	"bytes"
	"encoding/binary"

	"github.com/xroce/xroce/bpf"
	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/roce/wire"
)

type packet struct {
	wire.Header
	length int
}

// The low bits of opcodes.
var (
	openers      = []wire.Opcode{0x00, 0x04, 0x05, 0x06, 0x06, 0x0a, 0x0a, 0x0b, 0x0c, 0x0c, 0x13, 0x14, 0x17, 0x1c, 0x1d}
	sendSequels  = []wire.Opcode{0x01, 0x02, 0x03, 0x16}
	writeSequels = []wire.Opcode{0x07, 0x08, 0x09}
	responses    = []wire.Opcode{0x11, 0x11, 0x11, 0x0d, 0x0e, 0x0f, 0x10, 0x10, 0x12}
)

func (q *target) header(t *tape, opcodes []wire.Opcode, psn wire.PSN) wire.Header {
	h := wire.Header{
		Opcode: wire.Opcode(q.service)<<5 | pick(t, opcodes...), MigReq: true, AckReq: t.oneIn(2), Solicited: t.oneIn(4),
		PKey: wire.DefaultPKey, DestQPN: q.Number(), PSN: wire.PSN(t.near(uint64(psn))) & wire.MaxPSN,
	}
	if t.oneIn(48) {
		h.Opcode = wire.Opcode(t.uint(1))
	}
	return h
}

// request returns one that the responder is likely to accept, ahead PSNs from now.
func (q *target) request(t *tape, ahead int) packet {
	state, opcodes := &q.shared.Responder, openers
	switch {
	case q.service == wire.UD:
		opcodes = []wire.Opcode{0x04, 0x05}
	case ahead == 0 && state.Operation == uint8(bpf.XDPOperationOP_SEND):
		opcodes = sendSequels
	case ahead == 0 && state.Operation == uint8(bpf.XDPOperationOP_WRITE):
		opcodes = writeSequels
		if state.Remaining <= uint32(q.mtu) {
			opcodes = opcodes[1:]
		}
	}
	p := packet{Header: q.header(t, opcodes, wire.PSN(int(state.ExpectedPsn)+ahead)), length: t.below(q.mtu + 1)}
	p.QKey, p.SourceQPN, p.Imm = wire.QKey(t.near(qkey)), peerQPN, 7
	p.Operand, p.Scope = uint64(t.below(3)), wire.FlushScope(t.near(uint64(wire.FlushGlobal)))
	if q.srq != nil {
		p.SRQ = wire.SRQN(t.near(uint64(q.srq.Number())))
	}

	l, span := p.Opcode.Layout(), p.length
	switch {
	case l.Operation == wire.AtomicWrite, l.Has(wire.HasAtomicETH):
		p.length, span = 8, 8
	case !l.Has(wire.Last):
		p.length, span = q.mtu, q.mtu+1+t.below(regionLen-q.mtu)
	case l.Operation == wire.Write && !l.Has(wire.First):
		p.length = int(state.Remaining)
	case l.Operation == wire.Read:
		span = t.below(pick(t, 260, regionLen))
	}
	if !l.Has(wire.HasPayload) {
		p.length = 0
	}
	p.length = int(t.near(uint64(p.length)) % 4200)
	q.aim(t, &p.Header, span)
	return p
}

// aim fills in a key and a range.
func (q *target) aim(t *tape, h *wire.Header, span int) {
	a := pick(t, q.node.arenas...)
	mr := a.open
	if t.oneIn(12) {
		mr = pick(t, a.readOnly, a.local, a.foreign)
	}
	to := buffer(t, mr, span)
	if span == 8 {
		to.Addr &^= 7
	}
	if h.Opcode.Layout().Has(wire.HasIETH) || t.oneIn(24) {
		to.Key = q.windowKey
	}
	h.Key, h.Address, h.Length = wire.Key(t.near(uint64(to.Key))), t.near(to.Addr), uint32(t.near(uint64(span)))
}

// response returns one for a PSN at or soon after psn.
func (q *target) response(t *tape, psn wire.PSN) packet {
	p := packet{Header: q.header(t, responses, psn+wire.PSN(pick(t, 0, 0, 0, 1, t.below(24))))}
	p.Syndrome, p.MSN, p.Original = wire.Ack, uint32(t.below(8)), 1
	switch t.below(16) {
	case 12:
		p.Syndrome = wire.Syndrome(pick(t, 0x60, 0x60, 0x21, t.uint(1)))
	case 13:
		p.Opcode = wire.OpcodeCNP
	case 14, 15:
		last := (uint64(psn) + t.near(uint64(t.below(24)))) & uint64(wire.MaxPSN)
		p.Opcode, p.PSN = wire.OpcodeSelectiveAck, (p.PSN-1)&wire.MaxPSN
		p.Original = t.near(1)<<56 | last<<32 | uint64(uint32(t.near(uint64(t.below(8)))))
	}
	if l := p.Opcode.Layout(); l.Has(wire.HasPayload) {
		if p.length = q.mtu; l.Has(wire.Last) {
			p.length = pick(t, workLengths...) % q.mtu
		}
		p.length = int(t.near(uint64(p.length)) % 4200)
	}
	return p
}

var filler = bytes.Repeat([]byte{0x33}, link.MaxFrame)

// maxPayload leaves room in a frame for any headers.
const maxPayload = 8900

// frame wraps a packet.
func (q *target) frame(t *tape, h wire.Header, payload []byte) []byte {
	envelope := q.envelope
	envelope.TrafficClass = pick[uint8](t, 0, 2, 2, 3)
	if q.service == wire.UD && t.oneIn(3) {
		envelope.Source, envelope.Dest, h.DestQPN = q.node.peer.IPv4, group, wire.QPN(wire.MaxPSN)
	}
	template := envelope.Template()
	frame := template.Frame(&h, payload)
	if t.oneIn(8) {
		frame = mutate(t, frame, template.BTHOffset())
	}
	return frame
}

func (q *target) single(t *tape, p packet) []byte { return q.frame(t, p.Header, filler[:p.length]) }

// bundle wraps as many packets from next as the tape likes, and as fit.
func (q *target) bundle(t *tape, opcode wire.Opcode, next func(i int) packet) []byte {
	var body []byte
	for i := range pick(t, 2, 2, 3, 5, 1, 0, 200) {
		p := next(i)
		size := wire.PacketLen(p.Opcode, p.length)
		if len(body)+size > maxPayload {
			break
		}
		body = append(body, make([]byte, size)...)
		inner := body[len(body)-size:]
		copy(wire.PutBundled(inner, &p.Header, p.length), filler)
		if t.oneIn(32) {
			binary.BigEndian.PutUint32(inner[4:], uint32(size+4*int(int8(t.uint(1)))))
		}
	}
	h := q.header(t, responses, wire.BundleVersion)
	h.Opcode = opcode
	return q.frame(t, h, body)
}

// mutate changes a frame's headers or length, and mostly makes its checks right again.
func mutate(t *tape, frame []byte, bth int) []byte {
	const ethernet, udp = 14, 8
	for range 1 + t.below(3) {
		frame[pick(t, bth+t.below(48), t.below(bth))%len(frame)] ^= byte(t.uint(1))
	}
	if t.oneIn(3) {
		frame = append(frame, filler[:64]...)[:max(ethernet, len(frame)+pick(t, 4, 1)*(t.below(32)-16))]
	}
	if len(frame) < bth+wire.BTHLen+wire.ICRCLen || frame[ethernet]>>4 != 4 && bth == ethernet+20+udp || t.oneIn(8) {
		return frame
	}
	ip, be := frame[ethernet:], binary.BigEndian
	be.PutUint16(frame[bth-4:], uint16(len(frame)-bth+udp))
	if bth == ethernet+20+udp {
		be.PutUint16(ip[2:], uint16(len(ip)))
		be.PutUint16(ip[10:], 0)
		var sum uint32
		for i := 0; i < 20; i += 2 {
			sum += uint32(be.Uint16(ip[i:]))
		}
		be.PutUint16(ip[10:], ^uint16(sum%0xffff))
	} else {
		be.PutUint16(ip[4:], uint16(len(frame)-bth+udp))
	}
	end := len(ip) - wire.ICRCLen
	binary.LittleEndian.PutUint32(ip[end:], wire.ICRC(ip[:end]))
	return frame
}
