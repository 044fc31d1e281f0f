package iwarp

import (
	"slices"

	"github.com/xroce/xroce/internal/provider"
	"github.com/xroce/xroce/internal/rdma"
)

// recvQueue keeps the order of an rdma.RecvQueue's receives.
type recvQueue struct {
	*rdma.RecvQueue
	dev    *Device
	posted fifo[rdma.RecvSlot]
	// waiting QPs have a message that lacks a receive.
	waiting []*QP
}

func (d *Device) newRecvQueue(common *rdma.RecvQueue) *recvQueue {
	q := &recvQueue{RecvQueue: common, dev: d, waiting: make([]*QP, 0, 1)}
	q.posted.reserve(common.Depth())
	return q
}

// PostedReceives implements provider.RecvQueue. The messages that wait are left to the
// engine's next pass, so that they find all the receives that are posted until then.
func (q *recvQueue) PostedReceives(slots []rdma.RecvSlot) {
	for _, slot := range slots {
		q.posted.push(slot)
	}
	if len(q.waiting) == 0 {
		return
	}
	e := q.dev.engine
	for _, qp := range q.waiting {
		qp.receiver.retryAt = e.Latest()
		e.Timers.Ensure(&qp.timer, e.Latest())
	}
	clear(q.waiting)
	q.waiting = q.waiting[:0]
	e.Rest()
}

func (q *recvQueue) await(qp *QP) {
	if !slices.Contains(q.waiting, qp) {
		q.waiting = append(q.waiting, qp)
	}
}

// PostedReceives implements provider.RecvQueue.
func (qp *QP) PostedReceives(slots []rdma.RecvSlot) {
	qp.receives.PostedReceives(slots)
	if qp.State == rdma.Error {
		qp.flushReceives()
	}
}

// takeReceives yields a QP's receives. It leaves an SRQ's to its other QPs, but for one
// that a message had begun to fill.
func (qp *QP) takeReceives(yield func(rdma.RecvSlot) bool) {
	q, r := qp.receives, &qp.receiver
	q.waiting = slices.DeleteFunc(q.waiting, func(other *QP) bool { return other == qp })
	if r.filling {
		r.filling = false
		if !yield(r.slot) {
			return
		}
	}
	for !q.Shared() && q.posted.len() > 0 {
		if !yield(q.posted.pop()) {
			return
		}
	}
}

func (qp *QP) flushReceives() {
	for slot := range qp.takeReceives {
		qp.CompleteReceive(qp.Recvs, slot, rdma.ErrFlushed, false)
	}
}

func (qp *QP) dropReceives() {
	for slot := range qp.takeReceives {
		qp.DropReceive(qp.Recvs, slot)
	}
}

// SRQ is a provider.SRQ.
type SRQ struct {
	*recvQueue
	index int
}

// NewSRQ implements provider.Device.
func (d *Device) NewSRQ(q *rdma.RecvQueue, _ provider.Block) (_ provider.SRQ, err error) {
	if q.XRC != 0 {
		return nil, errOnlyRC
	}
	srq := &SRQ{recvQueue: d.newRecvQueue(q)}
	if srq.index, err = d.srqs.Add(srq); err != nil {
		return nil, err
	}
	return srq, nil
}

// Number implements provider.SRQ.
func (srq *SRQ) Number() rdma.SRQN { return rdma.SRQN(srq.index) }

// Unclaimed implements provider.SRQ.
func (srq *SRQ) Unclaimed() int { return srq.posted.len() }

// Resize implements provider.SRQ.
func (srq *SRQ) Resize(provider.Block) { srq.posted.reserve(srq.Depth()) }

// Close implements provider.SRQ.
func (srq *SRQ) Close() { srq.dev.srqs.Remove(srq.index) }
