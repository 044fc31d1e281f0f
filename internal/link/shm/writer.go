package shm

import (
	"bytes"
	"time"

	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/wire"
)

const (
	// burstPackets and burstPayload are the most that the provider sends in a turn.
	burstPackets, burstPayload = 64, 64 << 10
	// packetRoom is what a packet may take, with a GRH before it and the gap and head behind.
	packetRoom = link.MaxFrame + 3*cacheLine
	// burstRoom allows for headers, for a last packet past the limit, for what wrapping
	// wastes, and for ACKs, which never wait.
	burstRoom = burstPayload + 2*cacheLine*burstPackets + 3*packetRoom + 16<<10
)

// writer is the sending end of a ring.
type writer struct {
	ring *ring
	// at is where the open train's head will go, and length and stride describe it so far.
	at             position
	length, stride int
	// network is the IP header that the reader was last given.
	network []byte
	// consumed is the reader's position, as last seen.
	consumed uint64
	// fullSince is when a burst first found no room, or 0 if the last one did.
	fullSince mono.Time
}

func newWriter(r *ring) writer { return writer{ring: r, network: make([]byte, 0, wire.GRHLen)} }

// fits looks at the reader's cache line only when it must.
func (w *writer) fits(size int) bool {
	end := w.at.total() + uint64(w.length+size)
	if end-w.consumed > ringSize {
		w.look()
	}
	return end-w.consumed <= ringSize
}

func (w *writer) look() {
	if consumed := w.ring.consumed.Load(); consumed > w.consumed && consumed <= w.at.total() {
		w.consumed = consumed
	}
}

// drained reports whether the reader has had everything.
func (w *writer) drained() bool {
	w.look()
	return w.length == 0 && w.consumed == w.at.total()
}

// stalledFor returns for how long a burst has found no room.
func (w *writer) stalledFor(now mono.Time) (_ time.Duration, stalled bool) {
	if w.fits(burstRoom) {
		w.fullSince = 0
		return 0, false
	}
	if w.fullSince == 0 {
		w.fullSince = now
	}
	return now.Sub(w.fullSince), true
}

// next returns the buffer for a packet, or nil if the ring is full.
func (w *writer) next(t *wire.Template) []byte {
	// The record that holds this packet may be the one that wraps.
	if !w.fits(2 * packetRoom) {
		return nil
	}
	if network := t.IP(); !bytes.Equal(network, w.network) {
		w.publish(aligned)
		w.network = append(w.network[:0], network...)
		grh := w.buffer()[:wire.GRHLen]
		clear(grh)
		copy(grh[len(grh)-len(network):], network)
		w.length, w.stride = len(grh)+headLen, 0
		w.publish(aligned)
		return w.next(t)
	}
	return w.buffer()
}

func (w *writer) buffer() []byte {
	return w.ring.bytes[w.at.offset+headLen+w.length:][:link.MaxFrame]
}

// queue adds the first n bytes of the buffer, a whole number of words.
func (w *writer) queue(n int) {
	n += headLen
	if n > w.stride && w.length > 0 {
		// It starts a train of its own, whose head is the spare word before it.
		w.publish(0)
	}
	if w.length == 0 {
		w.stride = n
	}
	w.length += n
	if n < w.stride || w.length >= trainSize || w.nearEnd() {
		w.publish(aligned)
	}
}

func (w *writer) nearEnd() bool { return w.at.offset+w.length+packetRoom > ringSize }

// publish ends the open record, if there is one.
func (w *writer) publish(flags head) {
	if w.length == 0 {
		return
	}
	if w.nearEnd() {
		flags = wraps
	}
	h := newHead(w.length, w.stride) | flags | w.at.lapFlag()
	next := w.at.after(h)
	clear(w.ring.bytes[next.offset:][:headLen])
	w.ring.headAt(w.at.offset).Store(uint32(h))
	w.at, w.length = next, 0
}

// flush publishes all, and reports whether the reader wants its bell rung.
func (w *writer) flush() (ring bool) {
	w.publish(aligned)
	return w.ring.wake.Load() != 0 && w.ring.wake.Swap(0) != 0
}
