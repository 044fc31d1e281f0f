package link

import (
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/mono"
)

// The kernel says ENOBUFS both for a full ring and for a frame that it will
// never take, as on a link with no carrier. Only time tells them apart.
const (
	// ownBacklogTime is how long to wait behind the socket's own frames. By then
	// a requester would resend anyway.
	ownBacklogTime = 100 * time.Millisecond
	// otherBacklogTime is how long to wait when it has none queued. A NIC that
	// others have filled frees a part of its ring sooner, even at 1 Gbit/s.
	otherBacklogTime = 2 * time.Millisecond
)

// reorderTime is the longest wait for one transmit queue to empty before another
// is used. Any longer would cost more than the resend that it saves.
const reorderTime = 10 * time.Millisecond

// packetSocket sends frames in order, and knows when they have left.
type packetSocket struct {
	socket *os.File
	fd     uintptr
	// inFlight is false once the kernel is known to hold no frame.
	inFlight bool
	// cpu is where the last frame was sent from.
	cpu uint32

	ownBacklog, otherBacklog, reorder wait
}

func newPacketSocket(socket *os.File) packetSocket {
	return packetSocket{socket: socket, fd: socket.Fd()}
}

type packetLink struct {
	batch
	packetSocket
	vectors  [batchSize]unix.Iovec
	messages [batchSize]unix.Mmsghdr
	// Two counts of the batch's frames: those flushed, and those that have gone.
	flushed, sent int
}

// NewPacket returns the link over a socket from BindPacket, which it owns.
func NewPacket(socket *os.File) Link {
	l := &packetLink{batch: newBatch(), packetSocket: newPacketSocket(socket)}
	for i := range l.messages {
		l.messages[i].Hdr.Iov = &l.vectors[i]
		l.messages[i].Hdr.SetIovlen(1)
	}
	return l
}

func (l *packetLink) Flush() bool {
	if l.count == 0 {
		return true
	}
	for ; l.flushed < l.count; l.flushed++ {
		frame := l.frame(l.flushed, 0)
		l.vectors[l.flushed].Base = unsafe.SliceData(frame)
		l.vectors[l.flushed].SetLen(len(frame))
	}
	if !l.keepsOrder() {
		return false
	}
	for l.sent < l.count {
		n, errno := l.send(l.messages[l.sent:l.count])
		switch {
		case errno == 0:
			l.sent += n
		case errno == unix.EAGAIN, errno == unix.ENOBUFS && l.expectsRoom():
			return false
		default:
			// An error speaks of the first frame alone, which is lost.
			l.sent++
		}
	}
	l.flushed, l.sent = 0, 0
	l.clear()
	return true
}

func (l *packetLink) Drained() bool { return l.sent == l.flushed && !l.kernelHoldsFrames() }

func (l *packetSocket) send(messages []unix.Mmsghdr) (int, unix.Errno) {
	n, _, errno := unix.RawSyscall6(unix.SYS_SENDMMSG, l.fd, uintptr(unsafe.Pointer(&messages[0])), uintptr(len(messages)), unix.MSG_DONTWAIT, 0, 0)
	if errno == 0 {
		l.inFlight = true
		l.ownBacklog.end()
		l.otherBacklog.end()
	}
	return int(n), errno
}

// keepsOrder reports whether a frame sent now stays behind the earlier ones. The
// kernel picks the transmit queue by the current CPU, and a socket cannot pin it.
func (l *packetSocket) keepsOrder() bool {
	var cpu uint32
	_, _, _ = unix.RawSyscall(unix.SYS_GETCPU, uintptr(unsafe.Pointer(&cpu)), 0, 0) // Fails only for a bad pointer.
	if cpu != l.cpu && l.kernelHoldsFrames() && l.reorder.within(reorderTime) {
		return false
	}
	l.cpu = cpu
	l.reorder.end()
	return true
}

// expectsRoom reports whether a refused frame is worth another try. Once it is
// not, neither are later ones, until the kernel takes a frame.
func (l *packetSocket) expectsRoom() bool {
	if l.kernelHoldsFrames() {
		return l.ownBacklog.within(ownBacklogTime)
	}
	return l.otherBacklog.within(otherBacklogTime)
}

// A frame is charged to the socket until the driver has completed it.
func (l *packetSocket) kernelHoldsFrames() bool {
	if l.inFlight {
		var charged int32
		_, _, errno := unix.RawSyscall(unix.SYS_IOCTL, l.fd, unix.SIOCOUTQ, uintptr(unsafe.Pointer(&charged)))
		l.inFlight = errno == 0 && charged > 0
	}
	return l.inFlight
}

// Close closes the socket.
func (l *packetSocket) Close() error { return l.socket.Close() }

// A wait times something that its owner polls for. The zero value is not waiting.
type wait struct{ since mono.Time }

// within starts the wait if need be, and reports whether it has lasted less than limit.
func (w *wait) within(limit time.Duration) bool {
	now := mono.Now()
	if w.since == 0 {
		w.since = now
	}
	return now.Sub(w.since) < limit
}

func (w *wait) end() { w.since = 0 }
