package link

import "github.com/xroce/xroce/bpf/abi"

// MaxFrame is the capacity of every buffer that Link.Frame returns.
const MaxFrame = abi.MAX_DATAGRAM

// A Link sends Ethernet frames in batches. It never blocks and never
// allocates. A frame that the kernel refuses for good is lost, as on a wire.
// A Link is not safe for concurrent use.
type Link interface {
	// Room returns how many more frames may be queued now.
	Room() int
	// Frame returns the buffer for the next frame, with stale contents. Until
	// Queue is called it returns the same one. Room must be positive.
	Frame() []byte
	// Queue adds the first n bytes of that buffer to the batch.
	Queue(n int)
	// Flush hands the batch to the kernel and reports whether all of it went.
	// If not, the caller tries again shortly.
	Flush() bool
	// Drained reports whether every frame flushed so far has left the
	// interface's transmit queue, so that none sent later by another queue can
	// overtake it. Nothing signals the change: the caller asks again shortly.
	Drained() bool
	// Close releases the link.
	Close() error
}
