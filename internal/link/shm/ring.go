package shm

import (
	"sync/atomic"
	"unsafe"
)

const (
	cacheLine = 64
	// ringSize holds a burst that is being read, one that waits and one that is being written.
	ringSize = 256<<10 - 2*cacheLine
	// trainSize is what is published at a time, so that both ends copy at once.
	trainSize = 16 << 10
)

// ring is one direction of a channel. Either end may scribble on any of it, so each keeps
// its own position, and copies out what it then checks.
type ring struct {
	// consumed is the reader's position. Positions count bytes and never wrap.
	consumed atomic.Uint64
	_        [cacheLine - 8]byte
	// wake is set by a reader that wants the bell rung, and cleared by the writer that rings it.
	wake atomic.Uint32
	_    [cacheLine - 4]byte
	// bytes holds records, each a head and a body. The head after the newest is 0, so the
	// reader polls the very cache line that a short packet arrives in.
	bytes [ringSize]byte
}

func (r *ring) headAt(offset int) *atomic.Uint32 {
	return (*atomic.Uint32)(unsafe.Pointer(&r.bytes[offset:][:headLen][0]))
}

// A head has the length of the body and the stride of its packets, in words, and flags.
type head uint32

const (
	headLen = 4
	// aligned puts the next record at the start of a cache line.
	aligned head = 1 << 0
	// wraps puts it at the start of the ring.
	wraps head = 1 << 1
	// oddLap keeps a ring that is left full of records from being read for ever.
	oddLap head = 1 << 2

	strideShift, lengthShift = 4, 16
)

// newHead describes a train, or if stride is 0, the GRH of the trains that follow.
// Each packet has a spare word behind it, and the last of those is the next head.
func newHead(length, stride int) head { return head(length/4<<lengthShift | stride/4<<strideShift) }

func (h head) length() int { return int(h>>lengthShift) * 4 }
func (h head) stride() int { return int(h%(1<<lengthShift)>>strideShift) * 4 }

// A position is a place in a ring.
type position struct {
	// lap is the position of the ring's first byte.
	lap    uint64
	offset int
}

func (p position) total() uint64 { return p.lap + uint64(p.offset) }

func (p position) lapFlag() head { return head(p.lap/ringSize%2) * oddLap }

// after returns the position of the record that follows one at p. It may be out of bounds.
func (p position) after(h head) position {
	p.offset += h.length()
	switch {
	case h&wraps != 0:
		return position{lap: p.lap + ringSize}
	case h&aligned != 0:
		p.offset = (p.offset + cacheLine - 1) &^ (cacheLine - 1)
	}
	return p
}
