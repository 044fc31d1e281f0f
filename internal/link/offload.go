package link

import (
	"encoding/binary"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// offloadHeaderLen is that of a struct virtio_net_hdr.
const offloadHeaderLen = 10

// Trains sends trains whose headers are the caller's, by segmentation offload on a packet
// socket. It never blocks or allocates, and is not safe for concurrent use.
type Trains struct {
	packetSocket
	headers  [MaxTrains][offloadHeaderLen + longestHeaders]byte
	vectors  [MaxTrains][2]unix.Iovec
	messages [MaxTrains]unix.Mmsghdr
	// Counts of trains: sent <= count.
	sent, count int
	// queues is set once trains go by the queueing discipline.
	queues  bool
	refused bool
	taken   int
}

// BindTrains is BindPacket for NewTrains.
func BindTrains(ifindex int) (*os.File, error) {
	socket, err := BindPacket(ifindex)
	if err != nil {
		return nil, err
	}
	if err := unix.SetsockoptInt(int(socket.Fd()), unix.SOL_PACKET, unix.PACKET_VNET_HDR, 1); err != nil {
		_ = socket.Close()
		return nil, fmt.Errorf("ask for segmentation offload: %w", err)
	}
	return socket, nil
}

// NewTrains takes a socket from BindTrains, which is Refused from the start unless it is usable.
func NewTrains(socket *os.File, usable bool) *Trains {
	l := &Trains{packetSocket: newPacketSocket(socket), refused: !usable}
	for i := range l.messages {
		l.vectors[i][0].Base = &l.headers[i][0]
		l.messages[i].Hdr.Iov = &l.vectors[i][0]
		l.messages[i].Hdr.SetIovlen(len(l.vectors[i]))
	}
	return l
}

// Refused reports whether the kernel has turned out to take no trains this way, as before
// Linux 6.2.
func (l *Trains) Refused() bool { return l.refused }

// Taken returns how many trains of the batch that showed it had gone by then.
func (l *Trains) Taken() int { return l.taken }

// Offloaded reports whether the device has taken every train uncut. A veth does so only
// if no ring lies ahead, in which each packet would take a place.
func (l *Trains) Offloaded() bool { return !l.refused && !l.queues }

// Headers returns the buffer for the next train's link, IP and UDP headers.
func (l *Trains) Headers() []byte { return l.headers[l.count][offloadHeaderLen:] }

// Queue adds a train behind the first n bytes of that buffer, whose UDP checksum holds the
// pseudo-header's sum. The packets must stay as they are until Flush reports true.
func (l *Trains) Queue(n int, packets []byte, stride int) {
	const udpLen, checksumAt = 8, 6
	offload := l.headers[l.count][:offloadHeaderLen]
	offload[0], offload[1] = unix.VIRTIO_NET_HDR_F_NEEDS_CSUM, unix.VIRTIO_NET_HDR_GSO_NONE
	if len(packets) > stride {
		offload[1] = unix.VIRTIO_NET_HDR_GSO_UDP_L4
	}
	binary.NativeEndian.PutUint16(offload[2:], uint16(n))
	binary.NativeEndian.PutUint16(offload[4:], uint16(stride))
	binary.NativeEndian.PutUint16(offload[6:], uint16(n-udpLen))
	binary.NativeEndian.PutUint16(offload[8:], checksumAt)
	vectors := &l.vectors[l.count]
	vectors[0].SetLen(offloadHeaderLen + n)
	vectors[1].Base = unsafe.SliceData(packets)
	vectors[1].SetLen(len(packets))
	l.count++
}

// Flush is as in Link.
func (l *Trains) Flush() bool {
	if !l.keepsOrder() {
		return false
	}
	for l.sent < l.count {
		n, errno := l.send(l.messages[l.sent:l.count])
		switch {
		case errno == 0:
			l.sent += n
		case errno == unix.EINVAL:
			l.refused = true
			l.taken = l.sent
			l.sent = l.count
		case errno == unix.ENOBUFS && !l.queues && !l.kernelHoldsFrames():
			// Only that way does the kernel segment for a device that cannot.
			l.queues = true
			_ = unix.SetsockoptInt(int(l.fd), unix.SOL_PACKET, unix.PACKET_QDISC_BYPASS, 0) // It has been set before.
		case errno == unix.EAGAIN, errno == unix.ENOBUFS && !l.queues && l.expectsRoom():
			return false
		default:
			// An error speaks of the first train alone, which is lost.
			l.sent++
		}
	}
	l.sent, l.count = 0, 0
	return true
}

// Drained is as in Link.
func (l *Trains) Drained() bool { return l.count == 0 && !l.kernelHoldsFrames() }
