package verbs

import (
	"math/bits"
	"slices"
	"sync/atomic"
	"unsafe"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// RecvWR offers buffers for one message.
type RecvWR struct {
	// ID comes back in the completion.
	ID uint64
	// The message fills Local, and then More. With only Local, in device memory,
	// XDP places it.
	Local Buffer
	More  []Buffer
}

// recvQueue is a QP's own receive queue, or an SRQ's. XDP claims receives from a
// ring in order, but the QPs of an SRQ complete them in any, so the requests
// themselves are in slots.
type recvQueue struct {
	pd     *PD
	cq     *CQ // for an XRC SRQ; otherwise the QP has it
	srq    *SRQ
	shared *maps.RecvQueue

	block  *block
	ring   []maps.Receive
	posted uint32

	slots      []receive
	free       []uint32
	depth      int
	maxBuffers int
}

type receive struct {
	id      uint64
	buffers []Buffer
	// status is set if the receive failed before its message ended.
	status Status
}

// recvQueue returns the queue with an index in the shared array.
func (d *Device) recvQueue(index uint32) *recvQueue {
	if int(index) < MaxQPs {
		return d.qps.entries[index].recv
	}
	return &d.srqs.entries[int(index)-MaxQPs].queue
}

// allocRing returns the device memory for a queue of some depth.
func (d *Device) allocRing(depth int) (*block, error) {
	return d.memory.alloc(int(unsafe.Sizeof(maps.Receive{})) << bits.Len(uint(depth-1)))
}

// resize moves the queue to a new ring and returns the old one, which XDP may
// still be reading.
func (q *recvQueue) resize(b *block, depth int) (old *block) {
	ring := unsafe.Slice((*maps.Receive)(unsafe.Pointer(&b.bytes[0])), len(b.bytes)/int(unsafe.Sizeof(maps.Receive{})))
	for n := atomic.LoadUint32(&q.shared.Claimed); n != q.posted; n++ {
		ring[int(n)%len(ring)] = q.ring[int(n)%len(q.ring)]
	}
	old, q.block, q.ring, q.depth = q.block, b, ring, depth
	atomic.StoreUint64(&q.shared.Ring, uint64(b.address())+uint64(bits.TrailingZeros(uint(len(ring)))))

	if missing := depth - len(q.slots); missing > 0 {
		q.addSlots(newReceives(missing, q.maxBuffers))
	}
	return old
}

// addSlots takes over the slice.
func (q *recvQueue) addSlots(slots []receive) {
	q.free = slices.Grow(q.free, len(slots))
	for i := range slots {
		q.free = append(q.free, uint32(len(q.slots)+i))
	}
	if q.slots != nil {
		slots = slices.Concat(q.slots, slots)
	}
	q.slots = slots
}

func (q *recvQueue) outstanding() int { return len(q.slots) - len(q.free) }

func (q *recvQueue) post(wrs []RecvWR) (n int, err error) {
	for ; n < len(wrs) && err == nil; n++ {
		err = q.add(&wrs[n])
	}
	atomic.StoreUint32(&q.shared.Posted, q.posted)
	if err != nil {
		n--
	}
	return n, err
}

func (q *recvQueue) add(wr *RecvWR) error {
	if q.outstanding() >= q.depth {
		return ErrQueueFull
	}
	slot := q.free[len(q.free)-1]
	r := &q.slots[slot]
	length, err := collect(&r.buffers, wr.Local, wr.More)
	if err != nil {
		return err
	}
	q.free = q.free[:len(q.free)-1]
	r.id, r.status = wr.ID, Success

	entry := &q.ring[int(q.posted)&(len(q.ring)-1)]
	entry.Length, entry.Slot, entry.Kind = length, slot, maps.ReceiveScattered
	if len(r.buffers) == 1 {
		entry.Kind, entry.Address, entry.Key = maps.ReceiveSingle, r.buffers[0].Addr, uint32(r.buffers[0].Key)
	} else if !q.pd.usable(r.buffers, LocalWrite) {
		entry.Kind = maps.ReceiveInvalid
	}
	q.posted++
	return nil
}

// takeUnclaimed removes the oldest receive of a queue that XDP is not using.
func (q *recvQueue) takeUnclaimed() (slot uint32, ok bool) {
	if q.shared.Claimed == q.posted {
		return 0, false
	}
	slot = q.ring[int(q.shared.Claimed)%len(q.ring)].Slot
	q.shared.Claimed++
	return slot, true
}

// PostRecv queues receives and returns how many it took. If that is not all, the
// error says why the next one was refused.
func (qp *QP) PostRecv(wrs ...RecvWR) (int, error) {
	d := qp.dev
	if err := d.enterOpen(&qp.closed); err != nil {
		return 0, err
	}
	defer d.mu.Unlock()
	switch {
	case qp.recv == nil:
		return 0, errNoRecvQueue
	case qp.attr.State == Reset:
		return 0, errRecvInReset
	}
	n, err := qp.recv.post(wrs)
	if qp.attr.State == Error {
		qp.flushReceives()
	}
	return n, err
}

var (
	errNoRecvQueue = errorf(ErrInvalid, "the QP has no receive queue of its own; post to its SRQ")
	errRecvInReset = errorf(ErrInvalid, "a QP in the Reset state takes no receives; call Init or Connect first")
)

// finishReceive frees a slot and returns its completion for the caller to add
// to, or nil if the CQ has overflowed.
func (qp *QP) finishReceive(q *recvQueue, slot uint32, status Status, solicited bool) *Completion {
	r := &q.slots[slot]
	q.free = append(q.free, slot)
	if q.srq != nil {
		q.srq.checkLimit()
	}
	if r.status != Success {
		status = r.status
	}
	cq := q.cq
	if cq == nil {
		cq = qp.config.RecvCQ
	}
	entry := cq.add(qp, solicited || status != Success)
	if entry == nil {
		return nil
	}
	if q.srq == nil {
		entry.receiver = qp
	}
	entry.ID, entry.Op, entry.Status = r.id, Recv, status
	return &entry.Completion
}

func (qp *QP) completeReceive(record *maps.Record, payload []byte, status Status) {
	d, layout := qp.dev, wire.Opcode(record.Opcode).Layout()
	invalidated := status == Success && layout.Has(wire.HasIETH)
	if g := d.keys.entries[maps.KeyIndex(Key(record.Immediate))]; invalidated && g != nil && g.window != nil {
		g.window.unbind()
	}
	q := d.recvQueue(record.RecvQueue)
	d.intake.noteReceives(q, qp.attr.MTU.Packets(record.MessageLength))
	c := qp.finishReceive(q, record.RecvSlot, status, record.Flags&maps.FlagSolicited != 0)
	if c == nil || c.Status != Success {
		return
	}
	c.Len, c.Time, c.SourceQPN = int(record.MessageLength), int64(record.ArrivedAt), qp.attr.PeerQPN
	if cq := qp.config.RecvCQ; record.Flags&maps.FlagAnswered != 0 && cq != nil && cq.channel != nil {
		qp.recentAck = recentAck{PSN(record.Psn), record.Msn, mono.Time(record.ArrivedAt).Add(ackUnderWay)}
	}
	if layout.Operation == wire.Write {
		c.Op = RecvWriteImm
	}
	if layout.Has(wire.HasDETH) {
		c.Flags, c.SourceQPN = HasGRH, QPN(record.SourceQpn)
		if payload[0] == 0 {
			c.Flags |= OverIPv4
		}
	}
	if layout.Has(wire.HasImm) {
		c.Flags, c.Imm = c.Flags|HasImm, record.Immediate
	}
	if invalidated {
		c.Flags, c.Invalidated = HasInvalidated, Key(record.Immediate)
	}
}
