package rdma

import "math/bits"

// Request is a posted work request of the send queue.
type Request struct {
	ID      uint64
	Buffers []Buffer
	Inline  []byte
	Remote  Remote
	// Length is that of the local data, and RemoteLength that of the range at Remote.
	Length, RemoteLength uint32
	Compare, Operand     uint64
	Imm                  uint32
	SRQ                  SRQN

	// To, DestQPN and QKey are for UD.
	To      Address
	DestQPN QPN
	QKey    QKey

	Op    Op
	Flags SendFlags
	Scope FlushScope
	// Status is set once the request has failed at this end.
	Status Status
}

// SendQueue is a ring of requests, which complete in order. A request's slot is its
// number since the last Clear, modulo Slots.
type SendQueue struct {
	ring []Request
	// bindings is beside ring, and is made for the first Bind. Few QPs ever bind.
	bindings []Binding
	// head <= taken <= tail. The provider has seen the requests before taken.
	head, taken, tail uint
	depth             int
	// unpolled counts completed requests that hold their place until they are polled.
	unpolled int
}

// NewSendQueue returns a queue whose requests have room for so many buffers and inline bytes.
func NewSendQueue(depth, maxBuffers, maxInline int) SendQueue {
	ring := make([]Request, 1<<bits.Len(uint(max(depth, 1)-1)))
	buffers, inline := make([]Buffer, len(ring)*maxBuffers), make([]byte, len(ring)*maxInline)
	for i := range ring {
		ring[i].Buffers = buffers[i*maxBuffers:][:0:maxBuffers]
		ring[i].Inline = inline[i*maxInline:][:0:maxInline]
	}
	return SendQueue{ring: ring, depth: depth}
}

// Slots returns the size of the ring, a power of two.
func (q *SendQueue) Slots() int { return len(q.ring) }

// Outstanding returns how many requests have not completed.
func (q *SendQueue) Outstanding() int { return int(q.tail - q.head) }

// Room returns how many more requests fit.
func (q *SendQueue) Room() int { return q.depth - q.Outstanding() - q.unpolled }

func (q *SendQueue) slot(n uint) int { return int(n) & (len(q.ring) - 1) }

// At returns the request in a slot.
func (q *SendQueue) At(slot int) *Request { return &q.ring[slot] }

// Next returns the request to fill in before Push, with stale contents. Room must be positive.
func (q *SendQueue) Next() *Request { return q.At(q.slot(q.tail)) }

// SetBinding gives the Next request its binding.
func (q *SendQueue) SetBinding(b Binding) {
	if q.bindings == nil {
		q.bindings = make([]Binding, len(q.ring))
	}
	q.bindings[q.slot(q.tail)] = b
}

// Binding returns that of the Bind in a slot.
func (q *SendQueue) Binding(slot int) *Binding { return &q.bindings[slot] }

// Push posts the Next request.
func (q *SendQueue) Push() { q.tail++ }

// Take returns the slot of the oldest request that it has not yet returned.
func (q *SendQueue) Take() (slot int, ok bool) {
	if q.taken == q.tail {
		return 0, false
	}
	q.taken++
	return q.slot(q.taken - 1), true
}

func (q *SendQueue) pop() *Request {
	q.head++
	return q.At(q.slot(q.head - 1))
}

// Clear drops the outstanding requests.
func (q *SendQueue) Clear() { q.head, q.taken, q.tail = 0, 0, 0 }
