package rdma

import "slices"

// Receive is a posted receive.
type Receive struct {
	ID      uint64
	Buffers []Buffer
	Length  uint32
	// Status is set if the receive failed before its message ended.
	Status Status
}

// RecvSlot is where a Receive is in its queue.
type RecvSlot uint32

// RecvQueue is a QP's own receive queue, or an SRQ. The QPs of an SRQ complete
// receives in any order, so they are kept in slots, and the provider keeps their order.
type RecvQueue struct {
	PD DomainID
	// XRC and CQ are set for an XRC SRQ. Other receives complete on their QP's CQ.
	XRC DomainID
	CQ  *CQ
	// Completed is set for an SRQ, and follows each completion.
	Completed func()

	slots             []Receive
	free              []RecvSlot
	depth, maxBuffers int
}

// NewRecvQueue returns an empty queue whose receives have room for so many buffers.
func NewRecvQueue(pd DomainID, depth, maxBuffers int) *RecvQueue {
	q := &RecvQueue{PD: pd, maxBuffers: maxBuffers}
	q.Resize(depth)
	return q
}

// Resize changes the depth, to no less than Outstanding.
func (q *RecvQueue) Resize(depth int) {
	q.depth = depth
	missing := max(depth-len(q.slots), 0)
	buffers := make([]Buffer, missing*q.maxBuffers)
	q.slots = slices.Grow(q.slots, missing)
	q.free = slices.Grow(q.free, len(q.slots)+missing-len(q.free))
	for i := range missing {
		q.free = append(q.free, RecvSlot(len(q.slots)))
		q.slots = append(q.slots, Receive{Buffers: buffers[i*q.maxBuffers:][:0:q.maxBuffers]})
	}
}

// Depth returns how many receives may be outstanding.
func (q *RecvQueue) Depth() int { return q.depth }

// MaxBuffers returns how many buffers a receive may have.
func (q *RecvQueue) MaxBuffers() int { return q.maxBuffers }

// Outstanding returns how many receives have not completed.
func (q *RecvQueue) Outstanding() int { return len(q.slots) - len(q.free) }

// Shared reports whether the queue is an SRQ.
func (q *RecvQueue) Shared() bool { return q.Completed != nil }

// At returns the receive in a slot.
func (q *RecvQueue) At(slot RecvSlot) *Receive { return &q.slots[slot] }

// Reserve returns a slot to fill in, with stale contents, unless the queue is full.
func (q *RecvQueue) Reserve() (slot RecvSlot, ok bool) {
	if q.Outstanding() >= q.depth {
		return 0, false
	}
	slot = q.free[len(q.free)-1]
	q.free = q.free[:len(q.free)-1]
	return slot, true
}

// Free gives a slot back, with no completion.
func (q *RecvQueue) Free(slot RecvSlot) { q.free = append(q.free, slot) }
