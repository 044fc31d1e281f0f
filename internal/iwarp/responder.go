package iwarp

import (
	"math/bits"

	"github.com/xroce/xroce/internal/iwarp/wire"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/rdma/memory"
)

// requestCauses and writeCauses say how RDMAP and DDP each name a refusal.
var (
	requestCauses = [...]wire.Cause{
		rdma.UnknownKey: wire.BadSTag, rdma.ForeignKey: wire.ForeignSTag, rdma.NoRights: wire.BadRights,
		rdma.AddressWraps: wire.TOWraps, rdma.OutOfBounds: wire.BadBounds,
	}
	writeCauses = [...]wire.Cause{
		rdma.UnknownKey: wire.TaggedBadSTag, rdma.ForeignKey: wire.TaggedForeignSTag, rdma.NoRights: wire.BadRights,
		rdma.AddressWraps: wire.TaggedTOWraps, rdma.OutOfBounds: wire.TaggedBadBounds,
	}
)

// A response is owed for a READ, or for an atomic that has been carried out.
type response struct {
	msn    uint32
	read   wire.Read
	atomic bool
	result wire.AtomicResult
}

// responder serves a peer's READs and atomics, in order.
type responder struct {
	qp    *QP
	owed  fifo[response]
	depth int
	// offset is how much of the first response has been sent.
	offset  uint32
	results uint32 // the last MSN
	// hadTurn says that the last FPDU was a response.
	hadTurn bool
}

func newResponder(qp *QP, terms Terms) responder {
	r := responder{qp: qp}
	if terms.IRD > 0 {
		// siw rounds its ORD up to a power of two.
		r.depth = 1 << bits.Len(uint(terms.IRD-1))
	}
	r.owed.reserve(r.depth)
	return r
}

func (r *responder) ready() bool { return r.owed.len() > 0 }

func (r *responder) reach(at rdma.Remote, length uint32, need rdma.Access) (memory.Span, error) {
	span, refusal := r.qp.dev.keys.Reach(r.qp.QP, at, uint64(length), need)
	if refusal != rdma.Granted {
		return span, requestCauses[refusal]
	}
	return span, nil
}

func (r *responder) takeRead(msn uint32, read wire.Read) error {
	if r.owed.len() >= r.depth {
		return wire.NoBuffer
	}
	if read.Length > 0 {
		if _, err := r.reach(read.Source, read.Length, rdma.RemoteRead); err != nil {
			return err
		}
	}
	r.owed.push(response{msn: msn, read: read})
	return nil
}

func (r *responder) takeAtomic(a wire.Atomic) error {
	const wordLen = 8
	switch {
	case r.owed.len() >= r.depth:
		return wire.NoBuffer
	case a.Op != wire.FetchAdd && a.Op != wire.CompareSwap:
		return wire.BadOpcode
	case a.Target.Addr%wordLen != 0:
		return wire.StreamFailed
	}
	word, err := r.reach(a.Target, wordLen, rdma.RemoteAtomic)
	if err != nil {
		return err
	}
	if memory.Address(word.Bytes)%wordLen != 0 {
		return wire.StreamFailed
	}
	for guess := uint64(0); ; {
		original, ok := word.CompareSwap(0, guess, a.Apply(guess))
		if !ok {
			return wire.BadSTag
		}
		if original == guess {
			r.owed.push(response{atomic: true, result: wire.AtomicResult{ID: a.ID, Original: original}})
			return nil
		}
		guess = original
	}
}

func (r *responder) emit(now mono.Time) {
	r.hadTurn = true
	if next := r.owed.first(); next.atomic {
		r.emitResult(next.result, now)
	} else {
		r.emitRead(next.msn, &next.read, now)
	}
}

func (r *responder) emitResult(result wire.AtomicResult, now mono.Time) {
	out, b := r.qp.stream, &r.qp.dev.batch
	if out.begin(&wire.Header{Opcode: wire.AtomicResponse, Last: true, MSN: r.results + 1}, wire.AtomicResultLen, now) {
		b.stage = result.Append(b.stage)
		out.seal()
		r.results++
		r.owed.pop()
	}
}

func (r *responder) emitRead(msn uint32, read *wire.Read, now mono.Time) {
	out := r.qp.stream
	n := out.fit(read.Length - r.offset)
	h := wire.Header{Opcode: wire.ReadResponse, STag: read.Sink.Key, TO: read.Sink.Addr + uint64(r.offset), Last: r.offset+uint32(n) == read.Length}
	if !out.begin(&h, n, now) {
		return
	}
	if err := r.fill(r.qp.dev.batch.extend(n), read.Source); err != nil {
		out.discard()
		r.qp.refuse(err, wire.Segment(&wire.Header{Opcode: wire.ReadRequest, Last: true, MSN: msn}, read.Append(nil)))
		return
	}
	out.seal()
	r.offset += uint32(n)
	if h.Last {
		r.offset = 0
		r.owed.pop()
	}
}

// fill looks the key up again, which may have been revoked. It always copies: the program
// may change the memory at any time, and the CRC must be of the bytes that are sent.
func (r *responder) fill(payload []byte, source rdma.Remote) error {
	if len(payload) == 0 {
		return nil
	}
	source.Addr += uint64(r.offset)
	span, err := r.reach(source, uint32(len(payload)), rdma.RemoteRead)
	if err == nil && !span.Read(payload, 0) {
		return wire.BadSTag
	}
	return err
}
