package rsocket

import "github.com/xroce/xroce/verbs"

// sendWindow is what the peer has allowed: a number of data messages, and buffers
// to be filled one after the other.
type sendWindow struct {
	// credits is the most by which limit may be ahead of sent.
	credits, sent, limit uint16
	// buffers[current] is what is left of the one being filled, and the next that
	// the peer offers comes in entry next of the target SGL.
	buffers       [sglEntries]verbs.Region
	current, next int
}

func newSendWindow(peer greeting) sendWindow {
	return sendWindow{credits: peer.credits, limit: peer.credits, buffers: [sglEntries]verbs.Region{peer.buffer}, next: 1}
}

// spareCredits stay unused. rdma-core has no receive beyond its credits, so the end
// of the stream would otherwise have to wait for its program's next call.
const spareCredits = 4

// room returns the most that the next data message may carry.
func (w *sendWindow) room() int {
	if w.limit-w.sent <= min(spareCredits, w.credits/4) {
		return 0
	}
	return int(w.buffers[w.current].Len)
}

// take accounts for a data message, and returns where it goes.
func (w *sendWindow) take(size int) verbs.Remote {
	buffer := &w.buffers[w.current]
	to := buffer.At(0)
	buffer.Addr += uint64(size)
	buffer.Len -= uint64(size)
	if buffer.Len == 0 {
		w.current = (w.current + 1) % sglEntries
	}
	w.sent++
	return to
}

// credit takes a new limit, and reports whether it keeps to the rules.
func (w *sendWindow) credit(limit uint16) bool {
	if ahead := limit - w.sent; ahead < w.limit-w.sent || ahead > w.credits {
		return false
	}
	w.limit = limit
	return true
}

// offer takes a new buffer, and reports whether it keeps to the rules.
func (w *sendWindow) offer(buffer verbs.Region) bool {
	if buffer.Len == 0 || w.buffers[w.next].Len != 0 {
		return false
	}
	w.buffers[w.next] = buffer
	w.next = (w.next + 1) % sglEntries
	return true
}

// recvWindow is what this end has allowed. Its two buffers are the halves of a ring.
type recvWindow struct {
	half uint64
	// These count bytes from the start of the stream.
	read, arrived, offered uint64
	// credits is the most by which limit is ahead of messages.
	credits, messages, limit uint16
}

func newRecvWindow(size int, credits uint16) recvWindow {
	half := uint64(size / 2)
	return recvWindow{half: half, offered: half, credits: credits, limit: credits}
}

func (w *recvWindow) size() int   { return int(2 * w.half) }
func (w *recvWindow) unread() int { return int(w.arrived - w.read) }

// offset returns where in the ring a byte of the stream is.
func (w *recvWindow) offset(position uint64) int { return int(position % (2 * w.half)) }

// arrive accounts for a data message, and reports whether it keeps to the rules.
func (w *recvWindow) arrive(size int) bool {
	left := min(w.offered-w.arrived, w.half-w.arrived%w.half)
	if w.messages == w.limit || uint64(size) > left {
		return false
	}
	w.messages++
	w.arrived += uint64(size)
	return true
}

// owesBuffer reports whether a half is free.
func (w *recvWindow) owesBuffer() bool { return w.offered-w.read <= w.half }

// owesCredit reports whether the peer has used half of its messages.
func (w *recvWindow) owesCredit() bool { return w.limit-w.messages <= w.credits/2 }

// offer returns the offset of the free half, and how many were offered before it.
func (w *recvWindow) offer() (offset int, earlier uint64) {
	start := w.offered
	w.offered += w.half
	return w.offset(start), start / w.half
}

// credit returns the message that gives back all that have arrived.
func (w *recvWindow) credit() message {
	w.limit = w.messages + w.credits
	return creditMessage | message(w.limit)
}

// sendRing is this end's own limit: requests, and the bytes that they send, are kept
// until they complete. Only a few are signalled, and each of those stands for all before it.
type sendRing struct {
	size, depth int
	// head is the offset of the next byte to be posted.
	head                         int
	posted, signalled, completed mark
}

// A mark counts requests and bytes from the start of the stream, modulo 2^32.
type mark struct{ requests, bytes uint32 }

func (m mark) id() uint64     { return uint64(m.requests)<<32 | uint64(m.bytes) }
func markOf(id uint64) mark   { return mark{uint32(id >> 32), uint32(id)} }
func (r *sendRing) used() int { return int(r.posted.requests - r.completed.requests) }

// Beyond the depth, which is for data, the send queue has room for credit and
// mappings, and then for bytes that were held, a shutdownMessage and a disconnectMessage.
const controlRequests, finalRequests = 8, 3

func (r *sendRing) hasControlRoom() bool { return r.used() < r.depth+controlRequests }

// room returns how many bytes from head the next request may send.
func (r *sendRing) room() int {
	if r.used() >= r.depth {
		return 0
	}
	return min(r.size-r.head, r.size-int(r.posted.bytes-r.completed.bytes))
}

// push accounts for a request with so many of the ring's bytes, and reports whether
// it must be signalled. So a ring that is full always has a completion to come.
func (r *sendRing) push(size int) (signal bool) {
	r.head += size
	if r.head == r.size {
		r.head = 0
	}
	r.posted.requests++
	r.posted.bytes += uint32(size)
	if int(r.posted.requests-r.signalled.requests) < r.depth/4 && int(r.posted.bytes-r.signalled.bytes) < r.size/4 {
		return false
	}
	r.signalled = r.posted
	return true
}
