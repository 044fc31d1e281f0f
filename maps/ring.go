package maps

import (
	"math/bits"
	"sync/atomic"
	"unsafe"

	"github.com/xroce/xroce/internal/rdma"
)

// RecvQueueIndex names a receive queue. A QP's own has the QP's index, and the SRQs follow.
type RecvQueueIndex uint32

// ReceiveRing is the library's end of a queue from which the responder claims receives
// in order. It is not safe for concurrent use.
type ReceiveRing struct {
	queue   *RecvQueue
	entries []Receive
	added   uint32
}

const receiveSize = int(unsafe.Sizeof(Receive{}))

// RingSize returns the device memory that a ring of some depth takes.
func RingSize(depth int) int { return receiveSize << bits.Len(uint(depth-1)) }

// OpenRing starts a queue on RingSize bytes of device memory.
func (s *State) OpenRing(index RecvQueueIndex, q *rdma.RecvQueue, mem []byte, at Address) ReceiveRing {
	r := ReceiveRing{queue: &s.RecvQueues[index]}
	*r.queue = RecvQueue{Shared: word(q.Shared()), Pd: uint32(q.PD), XrcDomain: uint32(q.XRC)}
	r.Move(mem, at)
	return r
}

// Move takes the ring to other memory. The responder may be reading the old until the
// next State.Quiesce.
func (r *ReceiveRing) Move(mem []byte, at Address) {
	entries := unsafe.Slice((*Receive)(unsafe.Pointer(&mem[0])), len(mem)/receiveSize)
	for n := atomic.LoadUint32(&r.queue.Claimed); n != r.added; n++ {
		entries[int(n)%len(entries)] = *r.at(n)
	}
	r.entries = entries
	atomic.StoreUint64(&r.queue.Ring, uint64(at)+uint64(bits.TrailingZeros(uint(len(entries)))))
}

func (r *ReceiveRing) at(n uint32) *Receive { return &r.entries[int(n)&(len(r.entries)-1)] }

// Add returns the next entry to fill in, with stale contents.
func (r *ReceiveRing) Add() *Receive {
	r.added++
	return r.at(r.added - 1)
}

// Publish shows the responder the entries that have been added.
func (r *ReceiveRing) Publish() { atomic.StoreUint32(&r.queue.Posted, r.added) }

// Unclaimed returns how many receives the responder has yet to claim.
func (r *ReceiveRing) Unclaimed() int { return int(r.added - atomic.LoadUint32(&r.queue.Claimed)) }

// Take removes the oldest receive of a queue that the responder has let go of.
func (r *ReceiveRing) Take() (slot rdma.RecvSlot, ok bool) {
	if r.queue.Claimed == r.added {
		return 0, false
	}
	slot = rdma.RecvSlot(r.at(r.queue.Claimed).Slot)
	r.queue.Claimed++
	return slot, true
}

// Close ends the queue. The responder has let go of it after the next State.Quiesce.
func (r *ReceiveRing) Close() { atomic.StoreUint64(&r.queue.Ring, 0) }
