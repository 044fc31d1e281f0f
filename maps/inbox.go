package maps

import (
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Inbox reads the ring buffer from XDP in place, where cilium/ebpf's reader
// would copy each entry and make a system call whenever the ring is empty.
// It is not safe for concurrent use.
type Inbox struct {
	consumer *atomic.Uint64 // written by Release
	producer *atomic.Uint64 // written by the kernel, as it reserves
	ring     []byte
	file     *os.File
	next     uint64
}

const recordSize = uint64(unsafe.Sizeof(Record{}))

// FD returns a descriptor that epoll reports when XDP asks for a wake-up.
func (in *Inbox) FD() int { return int(in.file.Fd()) }

// End returns the position after the newest entry, to give to Next.
func (in *Inbox) End() uint64 { return in.producer.Load() }

// Empty reports whether every entry has been read.
func (in *Inbox) Empty() bool { return in.next == in.End() }

// Next returns the oldest unread entry before end, or nil. Record and payload
// are read-only, and valid until Release.
func (in *Inbox) Next(end uint64) (*Record, []byte) {
	for in.next < end {
		entry := in.ring[in.next%uint64(InboxSize):]
		header := atomic.LoadUint32((*uint32)(unsafe.Pointer(&entry[0])))
		if header&unix.BPF_RINGBUF_BUSY_BIT != 0 {
			continue // XDP is filling it on another CPU, and cannot be preempted
		}
		size := unix.BPF_RINGBUF_HDR_SZ + uint64(header&^unix.BPF_RINGBUF_DISCARD_BIT)
		in.next += (size + 7) &^ 7
		if header&unix.BPF_RINGBUF_DISCARD_BIT == 0 {
			body := entry[unix.BPF_RINGBUF_HDR_SZ:size]
			return (*Record)(unsafe.Pointer(&body[0])), body[recordSize:]
		}
	}
	return nil, nil
}

// Release gives the space of all entries read so far back to XDP.
func (in *Inbox) Release() { in.consumer.Store(in.next) }
