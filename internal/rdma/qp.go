package rdma

import "github.com/xroce/xroce/internal/mono"

// QP is the part of a queue pair that package verbs and a provider both see.
type QP struct {
	// Package verbs sets these before the provider sees the QP.
	Type QPType
	PD   DomainID
	// XRC is the domain of an XRC target.
	XRC            DomainID
	SendCQ, RecvCQ *CQ
	Sends          SendQueue
	// Recvs is the QP's own queue, its SRQ, or nil.
	Recvs *RecvQueue
	// Standard keeps extensions off the wire, unless Attr has them. Paths is 0 for the default.
	Standard bool
	Paths    int
	// Raise reports an asynchronous event about the QP.
	Raise func(EventType)

	// The provider writes the rest.
	Number QPN
	State  State
	Attr   Attr
	// Err is why the QP failed, if it has.
	Err error
	// Fail moves the QP to the Error state.
	Fail func(cause error)
	// Lacks holds the operations of the QP's type that its transport does not have.
	Lacks OpSet

	// windows counts the type 2 windows that are bound through the QP.
	windows int
}

// Has reports whether the QP can post the operation.
func (qp *QP) Has(op Op) bool { return qp.Type.Has(op) && qp.Lacks&(1<<op) == 0 }

// CompleteSend completes the oldest request of the send queue.
func (qp *QP) CompleteSend(status Status, at mono.Time) {
	r := qp.Sends.pop()
	if status == Success && r.Flags&Unsignaled != 0 {
		return
	}
	if c := qp.SendCQ.add(qp, status != Success); c != nil {
		c.ID, c.Op, c.Len = r.ID, r.Op, int(r.Length)
		c.Status = status
		c.Time = at
		c.sender = qp
		qp.Sends.unpolled++
	}
}

// FlushSends completes every request of the send queue with ErrFlushed, and clears it.
func (qp *QP) FlushSends(at mono.Time) {
	for qp.Sends.Outstanding() > 0 {
		qp.CompleteSend(ErrFlushed, at)
	}
	qp.Sends.Clear()
}

// CompleteReceive frees a slot and returns its completion for the caller to add
// to, or nil if the CQ has overflowed.
func (qp *QP) CompleteReceive(q *RecvQueue, slot RecvSlot, status Status, solicited bool) *Completion {
	r := q.At(slot)
	q.Free(slot)
	if q.Shared() {
		q.Completed()
	}
	if r.Status != Success {
		status = r.Status
	}
	cq := q.CQ
	if cq == nil {
		cq = qp.RecvCQ
	}
	entry := cq.add(qp, solicited || status != Success)
	if entry == nil {
		return nil
	}
	if !q.Shared() {
		entry.receiver = qp
	}
	entry.ID, entry.Op, entry.Status = r.ID, Recv, status
	return &entry.Completion
}

// DropReceive frees the slot of a QP that is being reset. An SRQ lives on, so its owner
// gets the buffer back by a completion.
func (qp *QP) DropReceive(q *RecvQueue, slot RecvSlot) {
	if q.Shared() {
		qp.CompleteReceive(q, slot, ErrFlushed, false)
	} else {
		q.Free(slot)
	}
}

// PurgeCompletions withdraws those that would be taken for the QP's next life's.
func (qp *QP) PurgeCompletions() {
	qp.SendCQ.purge(qp)
	qp.RecvCQ.purge(qp)
	qp.Sends.unpolled = 0
}
