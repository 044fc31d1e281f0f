package link

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// smallestBudget is how many descriptors one system call sends on a kernel
// without XDP_MAX_TX_SKB_BUDGET.
const smallestBudget = 32

// longestHeaders is what drivers and filters expect to find in one piece.
const longestHeaders = 128

type xskLink struct {
	socket *os.File
	fd     uintptr
	frames []byte
	slots  slots
	// zeroCopy is set if the driver reads the ring, in its own time.
	zeroCopy bool

	tx ring[unix.XDPDesc] // The link produces and the kernel consumes.
	// Three indices into tx, in falling order: where the next descriptor goes,
	// how far the kernel may have read, and how far it is known to have sent.
	queued, offered, sent uint32
	// unflushed counts the frames queued since the last Flush.
	unflushed int

	completions ring[uint64] // The kernel produces and the link consumes.
	reaped      uint32
}

// NewXSK returns the link over a socket from BindXSK, which it owns unless it
// fails. Frames is a mapping of the first FrameArea bytes of that socket's UMEM.
func NewXSK(socket *os.File, frames []byte) (Link, error) {
	if len(frames) < FrameArea {
		return nil, fmt.Errorf("a frame area of %d bytes is too small: it takes %d", len(frames), FrameArea)
	}
	l := &xskLink{socket: socket, fd: socket.Fd(), frames: frames}
	l.slots.reset()
	fd := int(l.fd)
	options, err := unix.GetsockoptInt(fd, unix.SOL_XDP, unix.XDP_OPTIONS)
	if err != nil {
		return nil, fmt.Errorf("read the AF_XDP socket's options: %w", err)
	}
	l.zeroCopy = options&unix.XDP_OPTIONS_ZEROCOPY != 0
	layouts, err := ringLayouts(fd)
	if err != nil {
		return nil, err
	}
	if l.tx, err = mapRing[unix.XDPDesc](fd, unix.XDP_PGOFF_TX_RING, layouts.Tx); err != nil {
		return nil, err
	}
	if l.completions, err = mapRing[uint64](fd, unix.XDP_UMEM_PGOFF_COMPLETION_RING, layouts.Cr); err != nil {
		return nil, errors.Join(err, l.tx.unmap())
	}
	return l, nil
}

func (l *xskLink) Room() int {
	l.reap()
	return l.slots.count
}

func (l *xskLink) Frame() []byte {
	start := l.slots.next()
	return l.frames[start : start+MaxFrame : start+MaxFrame]
}

func (l *xskLink) Queue(n int) {
	start := l.slots.next()
	end := start + n
	first := l.queued
	for boundary := start + l.firstPiece(start, n); boundary < end; boundary += chunkSize {
		l.describe(start, boundary, unix.XDP_PKT_CONTD)
		start = boundary
	}
	l.describe(start, end, 0)
	l.slots.take(uint8(l.queued - first))
	l.unflushed++
}

// firstPiece returns how much of a frame its first descriptor may cover. In copy
// mode the kernel allocates and zeroes a page for each later one, and for the first
// up to twice its length. So the first is as short as it can be.
func (l *xskLink) firstPiece(start, length int) int {
	if l.zeroCopy {
		return chunkSize - start%chunkSize
	}
	return max((length-1)%chunkSize+1, longestHeaders)
}

func (l *xskLink) describe(start, end int, options uint32) {
	*l.tx.at(l.queued) = unix.XDPDesc{Addr: uint64(start), Len: uint32(end - start), Options: options}
	l.queued++
}

func (l *xskLink) Flush() bool {
	if l.sent == l.queued {
		return true
	}
	l.unflushed = 0
	l.tx.producer.Store(l.queued)
	l.kick()
	l.sent = l.tx.consumer.Load()
	return l.sent == l.queued
}

// A frame keeps its slot until the driver has completed it.
func (l *xskLink) Drained() bool { return l.Room()+l.unflushed == slotCount }

// kick has the kernel send what the ring holds.
func (l *xskLink) kick() {
	// EAGAIN means a spent budget or a busy driver, and older kernels do not
	// show their progress meanwhile. So allow the calls that the budget explains.
	retries := (l.queued - l.sent) / smallestBudget
	for {
		_, _, errno := unix.RawSyscall6(unix.SYS_SENDTO, l.fd, 0, 0, unix.MSG_DONTWAIT, 0, 0)
		if l.zeroCopy {
			return // The call only wakes the driver, and no frame can be taken back from it.
		}
		switch errno {
		case unix.ENETDOWN:
			l.withdraw()
			return
		case unix.ENXIO:
			l.abandon()
			return
		}
		l.offered = l.queued
		switch {
		case errno == unix.EBUSY:
			// One frame was dropped and completed, so this cannot go on for ever.
		case errno == unix.EAGAIN && retries > 0:
			retries--
		default:
			return
		}
	}
}

// withdraw drops the frames that were queued while the interface was down. The
// kernel refuses before it reads the ring, so it has not seen them.
func (l *xskLink) withdraw() {
	for l.queued != l.offered {
		l.queued--
		l.slots.release(l.tx.at(l.queued).Addr)
	}
	l.tx.producer.Store(l.queued)
}

// abandon drops every frame. The interface is gone, and the kernel will never
// read the ring again.
func (l *xskLink) abandon() {
	l.queued = l.tx.consumer.Load()
	l.offered = l.queued
	l.slots.reset()
}

// reap frees the slots of completed frames, which may finish in any order.
func (l *xskLink) reap() {
	end := l.completions.producer.Load()
	if l.reaped == end {
		return
	}
	for ; l.reaped != end; l.reaped++ {
		l.slots.release(*l.completions.at(l.reaped))
	}
	l.completions.consumer.Store(end)
}

func (l *xskLink) Close() error {
	return errors.Join(l.tx.unmap(), l.completions.unmap(), l.socket.Close())
}
