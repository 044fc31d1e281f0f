package roce

import (
	"github.com/xroce/xroce/internal/provider"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/maps"
)

// recvQueue offers an rdma.RecvQueue's receives to the responder, in a ring in device memory.
type recvQueue struct {
	*rdma.RecvQueue
	keys   *rdma.Keys
	index  maps.RecvQueueIndex
	ring   maps.ReceiveRing
	memory provider.Block
}

func (d *Device) newRecvQueue(index maps.RecvQueueIndex, q *rdma.RecvQueue, memory provider.Block) *recvQueue {
	return &recvQueue{q, d.keys, index, d.state.OpenRing(index, q, memory.Bytes(), maps.Address(memory.Address())), memory}
}

func (d *Device) recvQueue(index maps.RecvQueueIndex) *recvQueue {
	if int(index) < MaxQPs {
		return d.qps.At(int(index)).own
	}
	return d.srqs.At(int(index) - MaxQPs).recvQueue
}

// PostedReceives implements provider.RecvQueue.
func (q *recvQueue) PostedReceives(slots []rdma.RecvSlot) {
	for _, slot := range slots {
		r, entry := q.At(slot), q.ring.Add()
		entry.Length = r.Length
		entry.Slot = uint32(slot)
		switch {
		case len(r.Buffers) == 1:
			entry.Kind = maps.ReceiveSingle
			entry.Address = r.Buffers[0].Addr
			entry.Key = uint32(r.Buffers[0].Key)
		case q.keys.Usable(q.PD, r.Buffers, rdma.LocalWrite):
			entry.Kind = maps.ReceiveScattered
		default:
			entry.Kind = maps.ReceiveInvalid
		}
	}
	q.ring.Publish()
}

// PostedReceives implements provider.RecvQueue.
func (qp *QP) PostedReceives(slots []rdma.RecvSlot) {
	qp.own.PostedReceives(slots)
	if qp.State == rdma.Error {
		qp.flushReceives()
	}
}

// takeReceives yields the receives of a QP that the responder has let go of. It leaves
// an SRQ's to its other QPs, but for one that a message had begun to fill.
func (qp *QP) takeReceives(yield func(*recvQueue, rdma.RecvSlot) bool) {
	if index, slot, ok := qp.record.TakeReceive(); ok && !yield(qp.dev.recvQueue(index), slot) {
		return
	}
	for qp.own != nil {
		if slot, ok := qp.own.ring.Take(); !ok || !yield(qp.own, slot) {
			return
		}
	}
}

func (qp *QP) flushReceives() {
	for q, slot := range qp.takeReceives {
		qp.CompleteReceive(q.RecvQueue, slot, rdma.ErrFlushed, false)
	}
}

func (qp *QP) dropReceives() {
	for q, slot := range qp.takeReceives {
		qp.DropReceive(q.RecvQueue, slot)
	}
}

// SRQ is a provider.SRQ.
type SRQ struct {
	*recvQueue
	dev *Device
}

// NewSRQ implements provider.Device.
func (d *Device) NewSRQ(q *rdma.RecvQueue, ring provider.Block) (provider.SRQ, error) {
	srq := &SRQ{dev: d}
	index, err := d.srqs.Add(srq)
	if err != nil {
		return nil, err
	}
	srq.recvQueue = d.newRecvQueue(maps.RecvQueueIndex(MaxQPs+index), q, ring)
	return srq, nil
}

// Number implements provider.SRQ.
func (srq *SRQ) Number() rdma.SRQN { return rdma.SRQN(srq.index) }

// Unclaimed implements provider.SRQ.
func (srq *SRQ) Unclaimed() int { return srq.ring.Unclaimed() }

// Resize implements provider.SRQ.
func (srq *SRQ) Resize(ring provider.Block) {
	srq.ring.Move(ring.Bytes(), maps.Address(ring.Address()))
	srq.dev.fence()
	srq.memory.Release()
	srq.memory = ring
}

// Close implements provider.SRQ.
func (srq *SRQ) Close() {
	d := srq.dev
	srq.ring.Close()
	d.fence()
	if srq.XRC != 0 {
		for qp := range d.qps.All {
			if qp.record.Fills(srq.index) {
				qp.Raise(rdma.EventQPFatal)
				qp.fail(rdma.Errorf(rdma.ErrClosed, "the SRQ was closed in the middle of a message"))
			}
		}
	}
	d.fence() // for a message that the responder has failed since the first
	d.flushFailed()
	d.srqs.Remove(int(srq.index) - MaxQPs)
	srq.memory.Release()
}
