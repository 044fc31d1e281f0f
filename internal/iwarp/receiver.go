package iwarp

import (
	"errors"
	"time"

	"github.com/xroce/xroce/internal/iwarp/wire"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/rdma"
)

// receiveGrace is how long a SEND waits for a receive before the connection is terminated.
// iWARP has no RNR NAK, but one read may bring thousands of messages that hardware would
// have taken one by one, while the program posted receives again.
const receiveGrace = 500 * time.Millisecond

// errNoReceiveYet says to offer the segment again later.
var errNoReceiveYet = errors.New("no receive is posted yet")

// receiver checks each segment that arrives with a good CRC, and carries it out. No byte
// of one is placed before it has passed every check.
type receiver struct {
	qp *QP
	// finished counts the messages of each queue, and so is its last MSN.
	finished [wire.Queues]uint32

	// filling is set while a SEND has slot, and has put so many bytes in it.
	filling bool
	slot    rdma.RecvSlot
	offset  uint32
	opcode  wire.Opcode
	// While a message lacks a receive, it is tried again at retryAt, up to giveUpAt.
	retryAt, giveUpAt mono.Time

	// writing counts the bytes of a WRITE so far, and written those of the last one,
	// which Immediate Data reports.
	writing, written int
}

func newReceiver(qp *QP) receiver {
	return receiver{qp: qp, retryAt: mono.Never, giveUpAt: mono.Never}
}

// handle returns errNoReceiveYet or a wire.Cause.
func (r *receiver) handle(segment []byte, now mono.Time) error {
	var h wire.Header
	payload, err := h.Parse(segment)
	if err != nil {
		return err
	}
	qp := r.qp
	skipsSend := qp.startup.skipsSend
	qp.startup.end()
	switch {
	case h.Opcode == wire.Write:
		return r.write(&h, payload, now)
	case h.Opcode == wire.ReadResponse:
		return qp.sender.takeReadResponse(&h, payload)
	case h.Opcode == wire.Terminate:
		qp.terminated(payload)
		return nil
	case h.MSN != r.finished[h.Opcode.Queue()]+1:
		return wire.BadMSN
	case skipsSend && h.Opcode == wire.Send && h.Last && len(payload) == 0:
	default:
		err = r.untagged(&h, payload, now)
	}
	if err == nil && h.Last {
		r.finished[h.Opcode.Queue()]++
	}
	return err
}

func (r *receiver) untagged(h *wire.Header, payload []byte, now mono.Time) error {
	qp := r.qp
	switch h.Opcode {
	case wire.ReadRequest:
		read := wire.ParseRead(payload)
		if read.Length > 0 {
			qp.dev.engine.Policy.UnsortedWork(now)
		}
		return qp.responder.takeRead(h.MSN, read)
	case wire.AtomicRequest:
		qp.dev.engine.Policy.UnsortedWork(now)
		return qp.responder.takeAtomic(wire.ParseAtomic(payload))
	case wire.AtomicResponse:
		return qp.sender.takeAtomicResponse(wire.ParseAtomicResult(payload))
	case wire.Immediate, wire.ImmediateSolicited:
		return r.immediate(h, payload, now)
	default:
		return r.send(h, payload, now)
	}
}

func (r *receiver) write(h *wire.Header, payload []byte, now mono.Time) error {
	d := r.qp.dev
	if len(payload) > 0 {
		span, refusal := d.keys.Reach(r.qp.QP, rdma.Remote{Addr: h.TO, Key: h.STag}, uint64(len(payload)), rdma.RemoteWrite)
		if refusal != rdma.Granted {
			return writeCauses[refusal]
		}
		if !span.Write(0, payload, h.Last) {
			return wire.TaggedBadSTag
		}
	}
	r.writing += len(payload)
	if h.Last {
		r.written, r.writing = r.writing, 0
	}
	if h.Last && r.written > 0 {
		d.engine.Placed(now)
		d.engine.Policy.UnsortedWork(now)
	}
	return nil
}

// claim gives the message that begins its receive.
func (r *receiver) claim(h *wire.Header, now mono.Time) error {
	q := r.qp.receives
	switch {
	case r.filling && h.Opcode != r.opcode:
		return wire.BadOpcode
	case h.MO != r.offset:
		return wire.BadMO
	case r.filling:
		return nil
	case q.posted.len() > 0:
		r.filling, r.slot, r.opcode = true, q.posted.pop(), h.Opcode
		r.retryAt, r.giveUpAt = mono.Never, mono.Never
		return nil
	case now >= r.giveUpAt:
		return wire.NoBuffer
	case r.giveUpAt == mono.Never:
		r.giveUpAt = now.Add(receiveGrace)
		r.qp.dev.counters.ReceiveWaits++
	}
	r.retryAt = r.giveUpAt
	q.await(r.qp)
	return errNoReceiveYet
}

func (r *receiver) send(h *wire.Header, payload []byte, now mono.Time) error {
	if err := r.claim(h, now); err != nil {
		return err
	}
	qp, q, keys := r.qp, r.qp.receives, r.qp.dev.keys
	receive := q.At(r.slot)
	switch {
	case uint32(len(payload)) > receive.Length-r.offset:
		receive.Status = rdma.ErrLocalLength
		return wire.TooLong
	case h.Last && h.Opcode.Invalidates() && !keys.Invalidate(qp.QP, h.STag):
		receive.Status = rdma.ErrLocalAccess
		return wire.CannotInvalidate
	case len(receive.Buffers) > 1 && r.offset == 0 && !keys.Usable(q.PD, receive.Buffers, rdma.LocalWrite),
		!keys.Scatter(q.PD, receive.Buffers, r.offset, payload):
		receive.Status = rdma.ErrLocalProtection
		return wire.LocalFailure
	}
	r.offset += uint32(len(payload))
	if !h.Last {
		return nil
	}
	if c := r.complete(int(r.offset), now); c != nil && h.Opcode.Invalidates() {
		c.Flags, c.Invalidated = rdma.HasInvalidated, h.STag
	}
	return nil
}

func (r *receiver) immediate(h *wire.Header, payload []byte, now mono.Time) error {
	if err := r.claim(h, now); err != nil {
		return err
	}
	if c := r.complete(r.written, now); c != nil {
		c.Op, c.Flags, c.Imm = rdma.RecvWriteImm, rdma.HasImm, uint32(wire.ParseImmediate(payload))
	}
	return nil
}

// complete returns nil if the CQ has overflowed.
func (r *receiver) complete(length int, now mono.Time) *rdma.Completion {
	r.filling, r.offset, r.written = false, 0, 0
	c := r.qp.CompleteReceive(r.qp.receives.RecvQueue, r.slot, rdma.Success, r.opcode.Solicited())
	if c != nil {
		c.Len, c.Time = length, now
	}
	return c
}
