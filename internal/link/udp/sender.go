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

const (
	// trainPackets is UDP_MAX_SEGMENTS, as it was before Linux 6.9.
	trainPackets = 64
	// trainBytes keeps a train and its headers below an interface's gso_max_size.
	trainBytes = 64<<10 - 256
	batchSize  = 2 * trainPackets
	// backlogTime is how long a full socket is waited for. Packets for a neighbour that
	// does not answer stay in it for seconds, and must not hold up the rest.
	backlogTime = 100 * time.Millisecond
)

// Sender is a driver.Sender of trains. It needs no port of its own on the interface, so
// a hook may just as well receive the answers.
type Sender struct {
	ports      ports
	ifindex    int
	peerBuffer int
	// maxPackets is 1 once the kernel has refused a train and taken its packets.
	maxPackets int

	// arena has the batch's packets end to end, each with its ICRC.
	arena        []byte
	used, queued int
	trains       [batchSize]train
	messages     [batchSize]unix.Mmsghdr
	// Counts of trains: sent <= flushed <= count.
	sent, flushed, count int
	fullSince            mono.Time

	// template and route are those of the packet that Next has started.
	template wire.Template
	route    route
	slot     maps.Slot
	// extends says that the newest train has that route.
	extends bool
}

// A route is what the packets of a train have in common.
type route struct {
	port       *port
	flow       wire.Flow
	name       name
	nameLength uint32
	control    control
}

type train struct {
	route
	start, end      int
	stride, packets int
	vector          unix.Iovec
}

// NewSender returns a sender to peers that can hold so many bytes of packets, as a socket
// counts them. The calling thread must be in the network namespace of the interface.
func NewSender(ifindex, peerBuffer int) (*Sender, error) {
	s := &Sender{ifindex: ifindex, peerBuffer: peerBuffer, maxPackets: trainPackets, arena: make([]byte, batchSize*link.MaxFrame)}
	if err := s.ports.start(); err != nil {
		return nil, err
	}
	return s, nil
}

// Room implements driver.Sender.
func (s *Sender) Room() int { return batchSize - s.queued }

// Burst implements driver.Sender.
func (s *Sender) Burst() int { return trainPackets }

// Window implements driver.Sender. A socket is charged for a lone packet's whole buffer,
// a power of two, and gives back what has been read only by quarters.
func (s *Sender) Window(mtu int) int {
	const skbuff = 512
	return max(s.peerBuffer*3/4/(2*mtu+skbuff), 1)
}

// Next implements driver.Sender.
func (s *Sender) Next(t *wire.Template, dest wire.QPN) []byte {
	if port := s.ports.to(dest); port != s.route.port || !bytes.Equal(t.IP(), s.template.IP()) {
		envelope, r := t.ParseIP(), &s.route
		r.port = port
		r.flow.Set(envelope.Source, envelope.Dest, port.number)
		r.nameLength = r.name.set(envelope.Dest)
		r.control.setEnvelope(&envelope, s.ifindex)
		s.template = *t
		s.extends = false
	}
	// A train goes to one socket, and contexts may share a port.
	if slot := maps.SlotOf(dest); slot != s.slot {
		s.slot = slot
		s.extends = false
	}
	return s.arena[s.used:][:link.MaxFrame]
}

// Queue implements driver.Sender.
func (s *Sender) Queue(n int) {
	size := n + wire.ICRCLen
	if !s.extends || !s.trains[s.count-1].takes(size, s.maxPackets) {
		t := &s.trains[s.count]
		t.route = s.route
		t.start, t.stride, t.packets = s.used, size, 0
		s.count++
		s.extends = true
	}
	t := &s.trains[s.count-1]
	s.route.flow.Seal(s.arena[s.used:][:size], uint16(t.packets))
	t.packets++
	s.queued++
	s.used += size
	t.end = s.used
}

// takes reports whether a packet can be the train's next. Only the last may be shorter.
func (t *train) takes(size, maxPackets int) bool {
	length := t.end - t.start
	return size <= t.stride && length == t.packets*t.stride && t.packets < maxPackets && length+size <= trainBytes
}

// Flush implements driver.Sender.
func (s *Sender) Flush() bool {
	s.extends = false
	for ; s.flushed < s.count; s.flushed++ {
		t := &s.trains[s.flushed]
		t.describe(&s.messages[s.flushed].Hdr, s.arena[t.start:t.end])
	}
	for s.sent < s.count {
		port, end := s.trains[s.sent].port, s.sent+1
		for end < s.count && s.trains[end].port == port {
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
			s.sendApart(&s.trains[s.sent])
			s.sent++
		default:
			// An error speaks of the first train alone, which is lost.
			s.sent++
		}
	}
	s.used, s.queued = 0, 0
	s.sent, s.flushed, s.count = 0, 0, 0
	return true
}

func (t *train) describe(h *unix.Msghdr, packets []byte) {
	t.vector.Base = unsafe.SliceData(packets)
	t.vector.SetLen(len(packets))
	h.Name, h.Namelen = &t.name[0], t.nameLength
	h.Iov = &t.vector
	h.SetIovlen(1)
	envelope := t.control.length
	if len(packets) > t.stride {
		t.control.addStride(t.stride)
	}
	h.Control = &t.control.bytes[0]
	h.SetControllen(t.control.length)
	t.control.length = envelope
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
func (s *Sender) sendApart(t *train) {
	message := s.messages[s.sent:][:1]
	for at := t.start; at < t.end && t.packets > 1; at += t.stride {
		packet := s.arena[at:min(at+t.stride, t.end)]
		t.flow.Seal(packet, 0)
		t.describe(&message[0].Hdr, packet)
		if _, errno := t.port.send(message); errno != 0 {
			return
		}
		s.maxPackets = 1
	}
}

// Drained implements driver.Sender.
func (s *Sender) Drained() bool { return s.sent == s.flushed }

// Close implements driver.Sender.
func (s *Sender) Close() error { return s.ports.close() }
