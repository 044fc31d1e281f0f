package udp

import (
	"bytes"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// backlogTime is how long a full socket is waited for. Packets for a neighbour that
// does not answer stay in it for seconds, and must not hold up the rest.
const backlogTime = 100 * time.Millisecond

// Sender is a driver.Sender of trains.
type Sender struct {
	ports      ports
	ifindex    int
	peerBuffer int

	batch    link.TrainBatch[route]
	vectors  [link.MaxTrains]unix.Iovec
	messages [link.MaxTrains]unix.Mmsghdr
	// Counts of the batch's trains: sent <= flushed.
	sent, flushed int
	fullSince     mono.Time

	// template and route are those of the packet that Next has started.
	template wire.Template
	route    route
	slot     maps.Slot
}

// A route is what the packets of a train have in common.
type route struct {
	port       *port
	flow       wire.Flow
	name       name
	nameLength uint32
	control    control
}

// NewSender returns a sender to peers that can hold so many bytes of packets, as a socket
// counts them. The calling thread must be in the network namespace of the interface.
func NewSender(ifindex, peerBuffer int) (*Sender, error) {
	s := &Sender{ifindex: ifindex, peerBuffer: peerBuffer, batch: link.NewTrainBatch[route]()}
	if err := s.ports.start(); err != nil {
		return nil, err
	}
	return s, nil
}

// Room implements driver.Sender.
func (s *Sender) Room() int { return link.MaxTrains - s.batch.Queued() }

// Burst implements driver.Sender.
func (s *Sender) Burst() int { return link.TrainPackets }

// Window implements driver.Sender. A socket is charged for a lone packet's whole buffer,
// a power of two, and gives back what has been read only by quarters.
func (s *Sender) Window(mtu int) int {
	const skbuff = 512
	return max(s.peerBuffer*3/4/(2*mtu+skbuff), 1)
}

// Next implements driver.Sender.
func (s *Sender) Next(t *wire.Template, dest wire.QPN) []byte {
	if port := s.ports.to(dest, t.Lane()); port != s.route.port || !bytes.Equal(t.IP(), s.template.IP()) {
		envelope, r := t.ParseIP(), &s.route
		r.port = port
		r.flow.Set(envelope.Source, envelope.Dest, port.number)
		r.nameLength = r.name.set(envelope.Dest)
		r.control.setEnvelope(&envelope, s.ifindex)
		s.template = *t
		s.batch.Uncouple()
	}
	// A train goes to one socket, and contexts may share a port.
	if slot := maps.SlotOf(dest); slot != s.slot {
		s.slot = slot
		s.batch.Uncouple()
	}
	return s.batch.Packet()
}

// Uncouple implements driver.Sender.
func (s *Sender) Uncouple() { s.batch.Uncouple() }

// Queue implements driver.Sender.
func (s *Sender) Queue(n int) {
	t := s.batch.Queue(n+wire.ICRCLen, &s.route)
	s.route.flow.Seal(t.Packet(t.Packets-1), uint16(t.Packets-1))
}

// Flush implements driver.Sender.
func (s *Sender) Flush() bool {
	s.batch.Uncouple()
	trains := s.batch.Trains()
	for ; s.flushed < len(trains); s.flushed++ {
		s.describe(s.flushed, trains[s.flushed].Bytes)
	}
	for s.sent < len(trains) {
		port, end := trains[s.sent].Route.port, s.sent+1
		for end < len(trains) && trains[end].Route.port == port {
			end++
		}
		n, errno := port.send(s.messages[s.sent:end])
		switch {
		case errno == 0:
			s.sent += n
			s.fullSince = 0
		case errno == unix.EAGAIN && s.expectsRoom():
			return false
		case errno == unix.EIO, errno == unix.EINVAL:
			s.sendApart(s.sent)
			s.sent++
		default:
			// An error speaks of the first train alone, which is lost.
			s.sent++
		}
	}
	s.batch.Clear()
	s.sent, s.flushed = 0, 0
	return true
}

// describe has the i'th message send some of that train's packets.
func (s *Sender) describe(i int, packets []byte) {
	t, h, vector := &s.batch.Trains()[i], &s.messages[i].Hdr, &s.vectors[i]
	vector.Base = unsafe.SliceData(packets)
	vector.SetLen(len(packets))
	h.Name, h.Namelen = &t.Route.name[0], t.Route.nameLength
	h.Iov = vector
	h.SetIovlen(1)
	control := &t.Route.control
	envelope := control.length
	if len(packets) > t.Stride {
		control.addStride(t.Stride)
	}
	h.Control = &control.bytes[0]
	h.SetControllen(control.length)
	control.length = envelope
}

func (p *port) send(messages []unix.Mmsghdr) (int, unix.Errno) {
	n, _, errno := unix.RawSyscall6(unix.SYS_SENDMMSG, uintptr(p.fd), uintptr(unsafe.Pointer(&messages[0])), uintptr(len(messages)), unix.MSG_DONTWAIT, 0, 0)
	return int(n), errno
}

// expectsRoom reports whether a full socket is worth another try. Once it is not, no
// later one is, until the kernel takes a train.
func (s *Sender) expectsRoom() bool {
	now := mono.Now()
	if s.fullSince == 0 {
		s.fullSince = now
	}
	return now.Sub(s.fullSince) < backlogTime
}

// sendApart sends a refused train's packets one by one. IPsec takes no trains, nor before
// Linux 6.11 does an interface that cannot compute checksums.
func (s *Sender) sendApart(i int) {
	t := &s.batch.Trains()[i]
	for at := 0; at < t.Packets && t.Packets > 1; at++ {
		t.Route.flow.Seal(t.Packet(at), 0)
		s.describe(i, t.Packet(at))
		if _, errno := t.Route.port.send(s.messages[i:][:1]); errno != 0 {
			return
		}
		s.batch.Longest = 1
	}
}

// Drained implements driver.Sender.
func (s *Sender) Drained() bool { return s.sent == s.flushed }

// Close implements driver.Sender.
func (s *Sender) Close() error { return s.ports.close() }
