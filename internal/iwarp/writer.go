package iwarp

import (
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/iwarp/wire"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/rdma/memory"
)

const (
	// longPayload makes an FPDU's own costs vanish, and lets the peer check one while
	// the next arrives.
	longPayload = 32 << 10
	// From inPlaceFrom bytes on, gathering by the kernel beats a copy.
	inPlaceFrom = 2 << 10
	// optionRoom is the most that TCP's options can take from a segment.
	optionRoom = 40
	minSegment = 128
)

// writer is the sending half of a stream.
//
// Linux's siw finds a CRC wrong if a TCP segment ends inside the padding and the CRC.
// With an MSS of whole words, segments end between words, and only a padded FPDU is
// at risk. So such an FPDU is kept short, and within the first segment after an MSG_EOR.
// With any other MSS, or with markers, all are (RFC 5044 section 5.1).
type writer struct {
	framing wire.Framing
	// segment is what one surely holds, and shortPayload that of an FPDU that fills it.
	segment, shortPayload int
	allShort              bool
	// record counts the bytes since the last MSG_EOR.
	record int
	// start is where the FPDU that is being built is on the stage.
	start int
	// backlog[sent:] is the end of a batch that the socket had no room for. The stream
	// takes nothing more until that has gone.
	backlog []byte
	sent    int
	broken  error
	// wroteAt is when the socket last took bytes.
	wroteAt mono.Time
}

func newWriter(framing wire.Framing, mss int) writer {
	w := writer{framing: framing, segment: min(max(mss-optionRoom, minSegment), longPayload)}
	w.allShort = framing.Markers || framing.CRC && wire.Padded(mss)
	if framing.Markers {
		w.segment -= wire.MarkerRoom(w.segment)
	}
	w.shortPayload = wire.Unpadded(w.segment - wire.MaxOverhead)
	return w
}

func (w *writer) blocked() bool { return len(w.backlog) > 0 || w.broken != nil }

func (w *writer) keptWhole(payload int) bool {
	return w.allShort || w.framing.CRC && wire.Padded(payload)
}

// fit returns how much of the rest of a message its next FPDU carries.
func (w *writer) fit(rest uint32) int {
	n := int(min(rest, longPayload))
	switch {
	case n <= w.shortPayload || !w.keptWhole(n):
		return n
	case w.allShort:
		return w.shortPayload
	default:
		return wire.Unpadded(n)
	}
}

// begin starts an FPDU with so much payload, unless the socket is full. The caller adds
// the payload, and then calls seal or discard.
func (s *stream) begin(h *wire.Header, payload int, now mono.Time) bool {
	b := &s.dev.batch
	if whole := s.keptWhole(payload); whole && s.record+wire.MaxOverhead+payload > s.segment {
		s.write(unix.MSG_EOR, now)
	} else if b.full() {
		s.write(unix.MSG_MORE, now)
	}
	if s.blocked() {
		return false
	}
	s.start = len(b.stage)
	b.stage = wire.Begin(b.stage, h, payload)
	return true
}

func (s *stream) discard() { s.dev.batch.stage = s.dev.batch.stage[:s.start] }

func (s *stream) seal() {
	b := &s.dev.batch
	b.stage = s.framing.Seal(b.stage, s.start)
	s.count(len(b.stage) - s.start)
}

func (s *stream) count(fpdu int) {
	s.record += fpdu
	s.qp.traffic.sent(fpdu)
}

// sealWith adds a payload from the buffers of a request, and seals or discards the FPDU.
func (s *stream) sealWith(buffers []rdma.Buffer, offset uint32, payload int) bool {
	if payload >= inPlaceFrom && !s.framing.Markers {
		return s.sealInPlace(buffers, offset, payload)
	}
	if !s.dev.keys.Gather(s.qp.PD, s.dev.batch.extend(payload), buffers, offset) {
		s.discard()
		return false
	}
	s.seal()
	return true
}

func (s *stream) sealInPlace(buffers []rdma.Buffer, offset uint32, payload int) bool {
	b := &s.dev.batch
	var room [rdma.MaxBuffers]memory.Span
	spans, ok := s.dev.keys.Locate(s.qp.PD, room[:0], buffers, offset, payload)
	sum := s.framing.Sum(0, b.stage[s.start:])
	for _, span := range spans {
		ok = ok && span.Visit(func(part []byte) { sum = s.framing.Sum(sum, part) })
	}
	if !ok {
		s.discard()
		return false
	}
	b.add(spans)
	b.stage = s.framing.AppendTrailer(b.stage, payload, sum)
	s.count(len(b.stage) - s.start + payload)
	return true
}

// endFlag is for a write with nothing behind it. With no CRC to protect, TCP may join
// it to the next.
func (w *writer) endFlag() uintptr {
	if w.framing.CRC || w.framing.Markers {
		return unix.MSG_EOR
	}
	return 0
}

// write empties the batch, into the socket or else the backlog.
func (s *stream) write(flags uintptr, now mono.Time) {
	b := &s.dev.batch
	if b.size() == 0 {
		return
	}
	n, errno := b.send(s.fd, flags)
	s.wrote(n, errno, now)
	if flags == unix.MSG_EOR {
		s.record = 0
	}
	if n < b.size() && s.broken == nil {
		var ok bool
		if s.backlog, ok = b.appendFrom(s.dev.buffers.take(), n); !ok {
			s.giveUp(rdma.ErrLocalProtection)
		}
		s.dev.poller.watch(s)
	}
	b.reset()
}

func (s *stream) wrote(n int, errno unix.Errno, now mono.Time) {
	s.dev.counters.Writes++
	if errno != 0 {
		s.giveUp(errno)
	} else if n > 0 {
		s.wroteAt = now
		s.peeker.wrote(s.fd, n)
	}
}

// giveUp has reading end the connection, after what has arrived. That may be a
// Terminate, which says more.
func (s *stream) giveUp(cause error) {
	s.broken = cause
	s.dev.buffers.give(&s.backlog)
	_ = unix.Shutdown(s.fd, unix.SHUT_RD) // fails only if it has ended already
}

// queue adds bytes to the backlog, which has room for a Terminate behind any batch.
func (s *stream) queue(b []byte) {
	if s.broken != nil || len(b) == 0 {
		return
	}
	if s.backlog == nil {
		s.backlog = s.dev.buffers.take()
	}
	s.backlog = append(s.backlog, b...)
}

func (s *stream) writeBacklog(now mono.Time) {
	if len(s.backlog) > 0 {
		n, errno := send(s.fd, s.backlog[s.sent:], unix.MSG_EOR)
		s.sent += n
		s.wrote(n, errno, now)
	}
	if s.sent >= len(s.backlog) {
		s.dev.buffers.give(&s.backlog)
		s.sent, s.record = 0, 0
	}
	s.dev.poller.watch(s)
	if s.qp != nil {
		s.qp.advance(now)
	} else {
		s.finishIfDue(now)
	}
}
