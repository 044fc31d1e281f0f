package iwarp

import (
	"encoding/binary"

	"github.com/xroce/xroce/internal/iwarp/wire"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/rdma"
)

// emptyKey is in messages that reach no memory. Some hardware takes 0 for something else.
const emptyKey rdma.Key = 1

// A fetch is a READ or an atomic that awaits its response. They are answered in order.
type fetch struct {
	// number is the request's. That of an RTR, which has none, is 0.
	number uint
	rtr    bool
	atomic bool
	// msn is also an atomic's ID. sink is where a READ's response must say that it goes.
	msn          uint32
	sink         rdma.Remote
	length, done uint32
}

// sender works through a QP's send queue. A SEND or a WRITE is complete once TCP has it.
type sender struct {
	qp *QP
	// Requests count from the connection's start. Those before retired have completed,
	// those before written are in the socket, and those before next in FPDUs.
	retired, written, next, taken uint
	// midMessage is set once the next request has begun, and offset is how far it has got.
	midMessage bool
	offset     uint32
	// wroteData is set when only the immediate of a WRITE is left.
	wroteData bool

	sends, requests uint32 // the last MSNs
	fetches         fifo[fetch]
	// empty is an empty message of the provider's own that goes next.
	empty         wire.RTR
	notifyDrained bool
}

func newSender(qp *QP, terms Terms) sender {
	s := sender{qp: qp}
	s.fetches.reserve(terms.ORD + 1)
	if terms.Initiator {
		s.empty = terms.RTR
	}
	return s
}

func (s *sender) nudge() {
	if s.empty == 0 && !s.midMessage {
		s.empty = wire.RTRWrite
	}
}

// probe queues an empty READ behind all else, if the peer is sure to have room for it.
func (s *sender) probe() bool {
	terms, out := &s.qp.terms, s.qp.stream
	if s.midMessage || s.empty != 0 || s.fetches.len() > 0 || terms.ORD == 0 && terms.RTR != wire.RTRRead {
		return false
	}
	read := wire.Read{Sink: rdma.Remote{Key: emptyKey}, Source: rdma.Remote{Key: emptyKey}}
	out.queue(out.framing.Append(nil, &wire.Header{Opcode: wire.ReadRequest, Last: true, MSN: s.requests + 1}, read.Append(nil)))
	return true
}

func (s *sender) slot(number uint) int { return int(number) & (s.qp.Sends.Slots() - 1) }

func (s *sender) request(number uint) *rdma.Request { return s.qp.Sends.At(s.slot(number)) }

// take returns about how many bytes the new requests will put on the wire, either way.
func (s *sender) take() (size int) {
	for slot, ok := s.qp.Sends.Take(); ok; slot, ok = s.qp.Sends.Take() {
		s.taken++
		size += wire.MaxOverhead + int(s.qp.Sends.At(slot).Length)
	}
	return size
}

func (s *sender) drained() bool { return s.retired == s.next && !s.midMessage }

// ready reports whether emit has something to send.
func (s *sender) ready() bool {
	if s.empty != 0 || s.next == s.taken {
		return s.empty != 0
	}
	switch r := s.request(s.next); {
	case r.Status != rdma.Success:
		return false
	case s.midMessage:
		return true
	case s.qp.State == rdma.SendQueueDrain:
		return false
	case r.Op == rdma.Invalidate:
		return s.retired == s.next
	case r.Flags&rdma.Fence != 0:
		return s.fetches.len() == 0
	default:
		return !r.Op.Fetches() || s.fetches.len() < s.qp.terms.ORD
	}
}

func (s *sender) emit(now mono.Time) {
	qp := s.qp
	qp.responder.hadTurn = false
	if s.empty != 0 {
		s.emitEmpty(now)
		return
	}
	var finished bool
	switch r := s.request(s.next); {
	case s.wroteData:
		finished = s.emitImmediate(r, now)
	case r.Op.CarriesData():
		finished = s.emitData(r, now)
	case r.Op == rdma.Read:
		finished = s.emitRead(fetch{number: s.next, sink: sinkOf(r), length: r.Length}, r.Remote, now)
	case r.Op.Fetches():
		finished = s.emitAtomic(r, now)
	case r.Op == rdma.Bind:
		finished = succeed(r, qp.dev.keys.Bind(qp.QP, qp.Sends.Binding(s.slot(s.next))), rdma.ErrBind)
	default:
		finished = succeed(r, qp.dev.keys.Invalidate(qp.QP, r.Remote.Key), rdma.ErrLocalOperation)
	}
	if finished {
		s.next++
		s.midMessage, s.offset, s.wroteData = false, 0, false
	}
}

func succeed(r *rdma.Request, ok bool, otherwise rdma.Status) bool {
	if !ok {
		r.Status = otherwise
	}
	return ok
}

// sinkOf names a READ's buffers as one range. The response is matched against the
// request, and its key is never looked up, so the buffers need no remote rights.
func sinkOf(r *rdma.Request) rdma.Remote {
	if len(r.Buffers) == 0 {
		return rdma.Remote{Key: emptyKey}
	}
	return rdma.Remote{Addr: r.Buffers[0].Addr, Key: r.Buffers[0].Key}
}

func (s *sender) emitEmpty(now mono.Time) {
	if s.empty == wire.RTRRead {
		nowhere := rdma.Remote{Key: emptyKey}
		if s.emitRead(fetch{rtr: true, sink: nowhere}, nowhere, now) {
			s.empty = 0
		}
		return
	}
	h := wire.Header{Opcode: wire.Write, Last: true, STag: emptyKey}
	if s.empty == wire.RTRSend {
		h = wire.Header{Opcode: wire.Send, Last: true, MSN: 1}
	}
	if out := s.qp.stream; out.begin(&h, 0, now) {
		out.seal()
		s.sends += h.MSN
		s.empty = 0
	}
}

func (s *sender) dataHeader(r *rdma.Request) wire.Header {
	if r.Op == rdma.Write || r.Op == rdma.WriteImm {
		return wire.Header{Opcode: wire.Write, STag: r.Remote.Key, TO: r.Remote.Addr + uint64(s.offset)}
	}
	h := wire.Header{Opcode: wire.Send, MSN: s.sends + 1, MO: s.offset}
	if r.Op == rdma.SendInvalidate {
		h.Opcode, h.STag = wire.SendInvalidate, r.Remote.Key
	}
	if r.Flags&rdma.Solicited != 0 {
		h.Opcode += wire.SendSolicited - wire.Send
	}
	return h
}

func (s *sender) emitData(r *rdma.Request, now mono.Time) (finished bool) {
	out := s.qp.stream
	h, n := s.dataHeader(r), out.fit(r.Length-s.offset)
	h.Last = s.offset+uint32(n) == r.Length
	if !out.begin(&h, n, now) {
		return false
	}
	if len(r.Inline) > 0 {
		copy(s.qp.dev.batch.extend(n), r.Inline[s.offset:])
		out.seal()
	} else if !succeed(r, out.sealWith(r.Buffers, s.offset, n), rdma.ErrLocalProtection) {
		return false
	}
	s.midMessage = true
	s.offset += uint32(n)
	s.wroteData = h.Last && r.Op == rdma.WriteImm
	if h.Last && !h.Opcode.Tagged() {
		s.sends++
	}
	return h.Last && !s.wroteData
}

func (s *sender) emitImmediate(r *rdma.Request, now mono.Time) bool {
	out, b := s.qp.stream, &s.qp.dev.batch
	h := wire.Header{Opcode: wire.Immediate, Last: true, MSN: s.sends + 1}
	if r.Flags&rdma.Solicited != 0 {
		h.Opcode = wire.ImmediateSolicited
	}
	if !out.begin(&h, wire.ImmediateLen, now) {
		return false
	}
	b.stage = wire.AppendImmediate(b.stage, uint64(r.Imm))
	out.seal()
	s.sends++
	return true
}

func (s *sender) emitRead(f fetch, source rdma.Remote, now mono.Time) bool {
	out, b := s.qp.stream, &s.qp.dev.batch
	if !out.begin(&wire.Header{Opcode: wire.ReadRequest, Last: true, MSN: s.requests + 1}, wire.ReadLen, now) {
		return false
	}
	read := wire.Read{Sink: f.sink, Length: f.length, Source: source}
	b.stage = read.Append(b.stage)
	out.seal()
	s.requests++
	f.msn = s.requests
	s.fetches.push(f)
	return true
}

func (s *sender) emitAtomic(r *rdma.Request, now mono.Time) bool {
	out, b, msn := s.qp.stream, &s.qp.dev.batch, s.requests+1
	if !out.begin(&wire.Header{Opcode: wire.AtomicRequest, Last: true, MSN: msn}, wire.AtomicLen, now) {
		return false
	}
	atomic := wire.NewFetchAdd(msn, r.Remote, r.Operand)
	if r.Op == rdma.CompareSwap {
		atomic = wire.NewCompareSwap(msn, r.Remote, r.Compare, r.Operand)
	}
	b.stage = atomic.Append(b.stage)
	out.seal()
	s.requests++
	s.fetches.push(fetch{number: s.next, atomic: true, msn: msn})
	return true
}

// takeReadResponse places a segment that continues the oldest READ exactly.
func (s *sender) takeReadResponse(h *wire.Header, payload []byte) error {
	if s.fetches.len() == 0 || s.fetches.first().atomic {
		return wire.BadOpcode
	}
	f, n := s.fetches.first(), uint32(len(payload))
	switch {
	case n > 0 && h.STag != f.sink.Key:
		return wire.TaggedBadSTag
	case n > 0 && h.TO != f.sink.Addr+uint64(f.done), n > f.length-f.done:
		return wire.TaggedBadBounds
	case h.Last && n != f.length-f.done:
		return wire.StreamFailed
	}
	return s.deliver(f, payload, h.Last)
}

func (s *sender) takeAtomicResponse(result wire.AtomicResult) error {
	if s.fetches.len() == 0 || !s.fetches.first().atomic {
		return wire.BadOpcode
	}
	if result.ID != s.fetches.first().msn {
		return wire.StreamFailed
	}
	var word [8]byte
	binary.NativeEndian.PutUint64(word[:], result.Original)
	return s.deliver(s.fetches.first(), word[:], true)
}

func (s *sender) deliver(f *fetch, payload []byte, last bool) error {
	if !f.rtr && !s.qp.dev.keys.Scatter(s.qp.PD, s.request(f.number).Buffers, f.done, payload) {
		s.blameFetch(rdma.ErrLocalProtection)
		return wire.LocalFailure
	}
	f.done += uint32(len(payload))
	if last {
		s.fetches.pop()
	}
	return nil
}

// awaited returns the number of the oldest request that awaits a response, or else next.
func (s *sender) awaited() uint {
	for n := s.fetches.head; n != s.fetches.tail; n++ {
		if f := s.fetches.at(n); !f.rtr {
			return f.number
		}
	}
	return s.next
}

// blameFetch gives the oldest fetch the status with which it ends, and reports whether
// there is one.
func (s *sender) blameFetch(status rdma.Status) bool {
	number := s.awaited()
	if number == s.next {
		return false
	}
	s.request(number).Status = status
	s.written = max(s.written, number)
	return true
}

// retire completes what is finished, and then a request that has failed.
func (s *sender) retire(now mono.Time) {
	qp := s.qp
	if !qp.stream.blocked() {
		s.written = s.next
	}
	for done := min(s.written, s.awaited()); s.retired < done && qp.Sends.Outstanding() > 0; s.retired++ {
		qp.CompleteSend(rdma.Success, now)
	}
	if qp.Sends.Outstanding() > 0 {
		if status := s.request(s.retired).Status; status != rdma.Success {
			s.retired++
			qp.terminate(wire.LocalFailure, nil, status)
			qp.CompleteSend(status, now)
		}
	}
	if s.notifyDrained && s.drained() {
		s.notifyDrained = false
		qp.Raise(rdma.EventSendQueueDrained)
	}
}
