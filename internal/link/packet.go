package link

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

type packetLink struct {
	batch
	socket   *os.File
	fd       uintptr
	sent     int  // How many frames of the batch have gone.
	refused  bool // The last Flush left frames behind.
	inFlight bool // The kernel may still hold a frame.
	vectors  [batchSize]unix.Iovec
	messages [batchSize]unix.Mmsghdr
}

// NewPacket returns the link over a socket from BindPacket, which it owns.
func NewPacket(socket *os.File) Link {
	l := &packetLink{batch: newBatch(), socket: socket, fd: socket.Fd()}
	for i := range l.messages {
		l.messages[i].Hdr.Iov = &l.vectors[i]
		l.messages[i].Hdr.SetIovlen(1)
	}
	return l
}

func (l *packetLink) Flush() bool {
	for i := l.sent; i < l.count; i++ {
		frame := l.frame(i, 0)
		l.vectors[i].Base = unsafe.SliceData(frame)
		l.vectors[i].SetLen(len(frame))
	}
	for l.sent < l.count {
		n, _, errno := unix.RawSyscall6(unix.SYS_SENDMMSG, l.fd, uintptr(unsafe.Pointer(&l.messages[l.sent])),
			uintptr(l.count-l.sent), unix.MSG_DONTWAIT, 0, 0)
		switch errno {
		case 0:
			l.sent += int(n)
			l.inFlight = true
		case unix.EAGAIN:
			l.refused = true
			return false
		default:
			// An error speaks of the first frame alone, which is lost.
			l.sent++
		}
	}
	l.sent = 0
	l.refused = false
	l.clear()
	return true
}

// A frame is charged to the socket until the driver has completed it.
func (l *packetLink) Drained() bool {
	if l.inFlight {
		var charged int32
		_, _, errno := unix.RawSyscall(unix.SYS_IOCTL, l.fd, unix.SIOCOUTQ, uintptr(unsafe.Pointer(&charged)))
		l.inFlight = errno == 0 && charged > 0
	}
	return !l.inFlight && !l.refused
}

func (l *packetLink) Close() error { return l.socket.Close() }
