package conform

import (
	"context"
	"encoding/binary"
	"net/netip"
	"slices"
	"time"

	"github.com/xroce/xroce/cmd/xroce/rawport"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/verbs"
)

const (
	modelMTU     wire.MTU = 256
	modelTimeout          = 67 * time.Millisecond
)

var (
	modelBuffer = verbs.Region{Addr: 0x10000, Key: 0x1234, Len: 4096}
	toModel     = wire.Envelope{Source: netip.MustParseAddr("192.0.2.1"), Dest: netip.MustParseAddr("192.0.2.2")}
	fromModel   = wire.Envelope{Source: toModel.Dest, Dest: toModel.Source}
)

// A model is a device on a clock of its own, which keeps every rule but one. It shares no
// code with xroce's transport, and is its own Setup and Link.
type model struct {
	// flaw names the case whose rule it breaks.
	flaw string
	now  time.Time
	out  []*rawport.Packet

	needs  needs
	failed bool
	modelResponder
	modelRequester
}

func (m *model) breaks(cases ...string) bool { return slices.Contains(cases, m.flaw) }

func (m *model) lacks(*needs) string { return "" }
func (m *model) shares(*needs) bool  { return false }
func (m *model) Now() time.Time      { return m.now }

func (m *model) connect(_ context.Context, n *needs) (*connection, error) {
	psn := wire.PSN(5000)
	if n.wrap {
		psn = wrapPSN
	}
	m.needs, m.failed = *n, false
	m.modelResponder = modelResponder{expected: psn, memory: make([]byte, modelBuffer.Len), results: map[wire.PSN]uint64{}}
	for i := range m.memory {
		m.memory[i] = byte(i % 251)
	}
	m.post(psn)
	access := (verbs.RemoteWrite | verbs.RemoteRead | verbs.RemoteAtomic) &^ n.denied
	return &connection{qpn: 0x11, peerQPN: 0x22, psn: psn, peerPSN: psn, mtu: modelMTU, access: access, buffer: modelBuffer}, nil
}

func (m *model) emit(h wire.Header, payload []byte) {
	h.DestQPN, h.PKey = 0x11, wire.DefaultPKey
	p, _ := rawport.Parse(rawport.Frame(fromModel, rawport.Encode(&h, payload), rawport.Marks{}), m.now)
	m.out = append(m.out, p)
}

func (m *model) Receive(_ context.Context, deadline time.Time) (*rawport.Packet, error) {
	for len(m.out) == 0 && m.outstanding && !m.failed && !m.due.After(deadline) {
		m.now = m.due
		m.expire()
	}
	if len(m.out) == 0 {
		m.now = slices.MaxFunc([]time.Time{m.now, deadline}, time.Time.Compare)
		return nil, nil
	}
	p := m.out[0]
	m.out = m.out[1:]
	return p, nil
}

func (m *model) Send(packet []byte, marks rawport.Marks) ([]byte, error) {
	frame := rawport.Frame(toModel, packet, marks)
	p, _ := rawport.Parse(frame, m.now)
	switch operation := operationOf(p); {
	case m.failed, !m.admits(p):
	case operation == wire.CNP:
		m.failed = m.breaks("requester-cnp")
		if m.breaks("cnp-outside-sequence") {
			m.answer(wire.Ack, before(m.expected))
		}
	case operation >= wire.ReadResponse:
		m.takeResponse(p)
	default:
		m.takeRequest(p)
	}
	return frame, nil
}

func (m *model) admits(p *rawport.Packet) bool {
	return (p.ICRCOK || m.breaks("bad-icrc", "requester-bad-icrc")) &&
		(p.Bytes[1]&0xf == 0 || m.breaks("bad-version")) &&
		(p.PKey == wire.DefaultPKey || m.breaks("bad-pkey")) &&
		(p.Opcode.Service() != wire.UC || m.breaks("wrong-service")) &&
		(p.Bytes[4] == 0 || !m.breaks("icrc-variant-fields"))
}

func before(psn wire.PSN) wire.PSN { return psn.Add(uint32(wire.MaxPSN)) }

type modelResponder struct {
	expected wire.PSN
	msn      uint32
	nakSent  bool
	memory   []byte
	results  map[wire.PSN]uint64

	// The message under way.
	operation wire.Operation
	address   uint64
	remaining int
}

func (m *model) answer(syndrome wire.Syndrome, psn wire.PSN) {
	var payload []byte
	if m.breaks("ack-format") {
		payload = make([]byte, 4)
	}
	m.emit(wire.Header{Opcode: wire.OpcodeFor(wire.RC, wire.Acknowledge, wire.Only), Syndrome: syndrome, PSN: psn, MSN: m.msn}, payload)
}

func (m *model) takeRequest(p *rawport.Packet) {
	if p.TrafficClass&3 == 3 {
		cnp := wire.Header{Opcode: wire.OpcodeCNP}
		if m.breaks("cnp-for-mark") {
			cnp.PSN = p.PSN
		}
		m.emit(cnp, nil)
	}
	ahead := p.PSN.Sub(m.expected)
	if m.breaks("duplicate-oldest") && ahead < -1<<22 || m.breaks("gap-widest") && ahead > 1<<22 {
		ahead = -ahead
	}
	switch {
	case ahead < 0:
		m.takeDuplicate(p)
	case ahead > 0:
		m.takeEarly(p)
	default:
		m.takeExpected(p)
	}
}

func (m *model) takeEarly(p *rawport.Packet) {
	switch {
	case m.breaks("gap-nak"):
		m.answer(wire.NakSequence, p.PSN)
	case !m.nakSent || m.breaks("gap-one-nak"):
		m.answer(wire.NakSequence, m.expected)
	}
	m.nakSent = true
	if m.breaks("gap-inside-message") {
		m.operation = wire.Undefined
	}
}

func (m *model) takeDuplicate(p *rawport.Packet) {
	switch operation := operationOf(p); {
	case m.breaks("duplicate-acked", "read-replayed"):
	case operation == wire.Read && m.breaks("read-resumed"):
		m.serveRead(p.PSN, modelBuffer.Addr, int(p.Length))
	case operation == wire.Read:
		m.serveRead(p.PSN, p.Address, int(p.Length))
	case operation == wire.FetchAdd && m.breaks("atomic-replayed"):
		m.executeAtomic(p)
	case operation == wire.FetchAdd:
		m.answerAtomic(p.PSN)
	case m.breaks("duplicate-not-executed"):
		copy(m.memory, p.Payload)
	case m.breaks("duplicate-keeps-state"):
		m.msn++
	case m.breaks("duplicate-inside-message"):
		m.operation = wire.Undefined
	default:
		m.answer(wire.Ack, before(m.expected))
	}
}

func (m *model) takeExpected(p *rawport.Packet) {
	layout := p.Opcode.Layout()
	m.nakSent = m.nakSent && m.breaks("gap-again")
	if m.lacksReceive(layout) {
		m.answer(wire.RNR|12, p.PSN)
		m.failed = m.breaks("rnr-keeps-psn")
		return
	}
	if nak := m.check(p, layout); nak != 0 {
		m.answer(nak, p.PSN)
		m.failed = !m.breaks("failed-qp-stops")
		return
	}
	m.expected = p.PSN.Add(1)
	if m.breaks("psn-wrap") {
		m.expected = max(m.expected, 1)
	}
	m.operation = layout.Operation
	if layout.Has(wire.Last) {
		m.operation = wire.Undefined
	}
	if layout.Has(wire.Last) && !m.breaks("msn-counts-messages") || m.breaks("msn-ignores-packets") {
		m.msn++
	}
	m.execute(p, layout)
}

func (m *model) lacksReceive(l *wire.Layout) bool {
	if m.needs.receives != noReceives {
		return m.breaks("send-only") && l.Operation == wire.Send || m.breaks("send-segmented") && l.Operation == wire.Send && !l.Has(wire.First)
	}
	return l.Operation == wire.Send && !m.breaks("rnr-send") || l.Has(wire.HasImm) && !m.breaks("rnr-write-immediate")
}

// check returns the NAK that a request draws, or 0.
func (m *model) check(p *rawport.Packet, l *wire.Layout) wire.Syndrome {
	first, last, length, mtu := l.Has(wire.First), l.Has(wire.Last), len(p.Payload), int(modelMTU)
	if first {
		m.address, m.remaining = p.Address, int(p.Length)
	}
	if l.Has(wire.HasAtomicETH) {
		m.remaining = 8
	}
	idle, writes := m.operation == wire.Undefined, l.Operation == wire.Write
	keyed := l.Has(wire.HasAtomicETH) || l.Has(wire.HasRETH) && (p.Length > 0 || m.breaks("write-empty", "read-empty"))
	end, limit := m.address+uint64(m.remaining), modelBuffer.Addr+modelBuffer.Len
	name := map[wire.Operation]string{wire.Write: "write", wire.Read: "read", wire.FetchAdd: "atomic"}[l.Operation]
	right := map[string]verbs.Access{"write": verbs.RemoteWrite, "read": verbs.RemoteRead, "atomic": verbs.RemoteAtomic}[name]
	for _, c := range []struct {
		applies bool
		rule    string
		nak     wire.Syndrome
	}{
		{l.Operation == wire.Undefined, "reserved-opcode", wire.NakInvalidRequest},
		{idle && !first && !last && l.Operation != wire.Undefined, "middle-without-first", wire.NakInvalidRequest},
		{idle && !first && last, "last-without-first", wire.NakInvalidRequest},
		{!idle && first, "only-inside-message", wire.NakInvalidRequest},
		{!idle && !first && l.Operation != m.operation, "send-inside-write", wire.NakInvalidRequest},
		{first && !last && length != mtu, "first-too-short", wire.NakInvalidRequest},
		{length > mtu, "payload-over-mtu", wire.NakInvalidRequest},
		{writes && last && length < m.remaining, "write-too-short", wire.NakInvalidRequest},
		{writes && first && length > m.remaining, "write-too-long", wire.NakInvalidRequest},
		{m.needs.receives == shortReceives && length > shortLength, "send-too-long", wire.NakInvalidRequest},
		{l.Has(wire.HasAtomicETH) && p.Address%8 != 0, "atomic-misaligned", wire.NakInvalidRequest},
		{m.needs.denied&right != 0, name + "-no-right", wire.NakAccess},
		{keyed && p.Key != modelBuffer.Key, name + "-bad-key", wire.NakAccess},
		{keyed && end < m.address, "write-address-wraps", wire.NakAccess},
		{keyed && end > limit+8, name + "-out-of-range", wire.NakAccess},
		{keyed && end > limit && end <= limit+8, "write-past-end", wire.NakAccess},
		{m.breaks("write-last-byte") && end == limit, "", wire.NakAccess},
		{m.breaks("write-full-packet") && first && last && length == mtu, "", wire.NakInvalidRequest},
	} {
		if c.applies && (c.rule == "" || !m.breaks(c.rule)) {
			return c.nak
		}
	}
	return 0
}

// at returns memory from an address on. A wrong one, which a flaw has let in, gets some too.
func (m *model) at(address uint64) []byte {
	return m.memory[(address-modelBuffer.Addr)%modelBuffer.Len:]
}

func (m *model) execute(p *rawport.Packet, l *wire.Layout) {
	switch l.Operation {
	case wire.Read:
		if psns := modelMTU.Packets(p.Length); !m.breaks("read-takes-psns") {
			m.expected = p.PSN.Add(psns)
		}
		m.serveRead(p.PSN, p.Address, int(p.Length))
		return
	case wire.FetchAdd, wire.CompareSwap:
		m.executeAtomic(p)
		return
	case wire.Write:
		m.executeWrite(p, l)
	default:
	}
	switch {
	case !p.AckReq && m.breaks("ack-coalesced"):
		m.expected = p.PSN
	case !p.AckReq, m.breaks("ack-inside-message") && !l.Has(wire.Last):
	case m.breaks("ack-on-request"):
		m.answer(wire.Ack, m.expected)
	default:
		m.answer(wire.Ack, p.PSN)
	}
}

func (m *model) executeWrite(p *rawport.Packet, l *wire.Layout) {
	data := p.Payload
	switch {
	case m.breaks("write-padded"):
		data = p.Bytes[l.Payload:]
	case m.breaks("write-immediate"):
		data = p.Bytes[l.RETH+16:]
	case m.breaks("read-after-write") && !p.AckReq: // still in a queue when the READ comes
		data = nil
	}
	copy(m.at(m.address), data)
	m.remaining -= len(p.Payload)
	if !m.breaks("write-segmented") {
		m.address += uint64(len(p.Payload))
	}
}

func positionOf(offset, length int) (traits wire.Trait) {
	if offset == 0 {
		traits |= wire.First
	}
	if length-offset <= int(modelMTU) {
		traits |= wire.Last
	}
	return traits
}

func (m *model) serveRead(psn wire.PSN, address uint64, length int) {
	if m.breaks("read-only") {
		length = (length + 3) &^ 3
	}
	for offset := 0; offset == 0 || offset < length; offset += int(modelMTU) {
		h := wire.Header{Opcode: wire.OpcodeFor(wire.RC, wire.ReadResponse, positionOf(offset, length)), Syndrome: wire.Ack, PSN: psn, MSN: m.msn}
		m.emit(h, m.at(address)[offset:min(length, offset+int(modelMTU))])
		if !m.breaks("read-segmented") {
			psn = psn.Add(1)
		}
	}
}

func (m *model) executeAtomic(p *rawport.Packet) {
	target := m.at(p.Address)
	old := binary.LittleEndian.Uint64(target)
	value := old + p.Operand
	switch equal := old == p.Compare || m.breaks("compare-swap-unequal") && uint32(old) == uint32(p.Compare); {
	case m.breaks("fetch-add"):
		value = old&^0xffffffff | value&0xffffffff
	case operationOf(p) == wire.FetchAdd:
	case equal && !m.breaks("compare-swap-equal"):
		value = p.Operand
	default:
		value = old
	}
	binary.LittleEndian.PutUint64(target, value)
	m.results[p.PSN] = old
	m.answerAtomic(p.PSN)
}

func (m *model) answerAtomic(psn wire.PSN) {
	m.emit(wire.Header{Opcode: wire.OpcodeFor(wire.RC, wire.AtomicAcknowledge, wire.Only), Syndrome: wire.Ack, PSN: psn, Original: m.results[psn]}, nil)
}
