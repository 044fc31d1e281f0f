package iwarp

import (
	"errors"
	"fmt"
	"io"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/engine"
	"github.com/xroce/xroce/internal/iwarp/wire"
	"github.com/xroce/xroce/internal/mono"
)

const (
	// bufferSize holds a batch, or the longest FPDU and a batch's worth behind it.
	bufferSize = batchSize + wire.MaxFPDU
	// spareBuffers is how many a device keeps for its next connections in need.
	spareBuffers = 16
)

// bufferPool lends a stream a buffer only while that holds something, so an idle
// connection has none, and no peer can make one hold more than two.
type bufferPool struct {
	spare [spareBuffers][]byte
	count int
}

func (p *bufferPool) take() (b []byte) {
	if p.count == 0 {
		return make([]byte, 0, bufferSize)
	}
	p.count--
	b, p.spare[p.count] = p.spare[p.count], nil
	return b
}

func (p *bufferPool) give(b *[]byte) {
	if *b != nil && p.count < spareBuffers {
		p.spare[p.count] = (*b)[:0]
		p.count++
	}
	*b = nil
}

// A stream is a TCP connection that carries FPDUs. It outlives its QP, because closing
// a socket that still receives would reset it, and lose what it had yet to send.
type stream struct {
	dev *Device
	fd  int
	// qp is nil once the stream is closing. Its FIN is due at finishAt, and it ends at closeBy.
	qp                *QP
	finishAt, closeBy mono.Time
	// probed says that whatever arrives next makes the FIN due.
	probed  bool
	timer   engine.Timer
	watched uint32
	// heardAt is when the peer last began an FPDU or finished one.
	heardAt mono.Time
	// quietAt is when the peer is taken to be done with what it last sent.
	quietAt mono.Time

	// inbound[parsed:] has arrived and not been handled.
	inbound   []byte
	parsed    int
	inFraming wire.Framing
	// paused is set while the next segment waits for a receive.
	paused bool
	peeker peeker

	writer
}

func (d *Device) newStream(qp *QP, fd int, terms Terms, now mono.Time) (*stream, error) {
	s := &stream{dev: d, fd: fd, qp: qp, finishAt: mono.Never, closeBy: mono.Never, heardAt: now, inFraming: wire.Framing{CRC: terms.CRC}}
	mss, err := unix.GetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_MAXSEG)
	if err != nil {
		return nil, fmt.Errorf("read the connection's MSS: %w", err)
	}
	s.peeker = newPeeker(fd)
	s.writer = newWriter(wire.Framing{CRC: terms.CRC, Markers: terms.Markers}, mss)
	if err := d.poller.add(s); err != nil {
		return nil, err
	}
	d.engine.Timers.Add(&s.timer, s)
	return s, nil
}

// read makes one call, so that no connection keeps the others waiting.
func (s *stream) read(now mono.Time) (arrived bool) {
	if s.inbound == nil {
		s.inbound = s.dev.buffers.take()
	} else if cap(s.inbound)-len(s.inbound) < wire.MaxFPDU {
		s.inbound = s.inbound[:copy(s.inbound, s.inbound[s.parsed:])]
		s.parsed = 0
	}
	had := len(s.inbound)
	room := s.inbound[had:cap(s.inbound)]
	flags := s.peeker.prepare(s.fd, s == s.dev.poller.direct && s.qp != nil)
	n, errno := transfer(unix.SYS_RECVFROM, s.fd, unsafe.Pointer(&room[0]), len(room), flags)
	switch {
	case errno == unix.EAGAIN || errno == unix.EINTR:
		s.returnBuffer()
		return false
	case errno != 0:
		s.end(errno)
	case n == 0:
		s.end(io.EOF)
	case s.qp == nil:
		s.returnBuffer()
		if s.probed {
			s.finishAt = min(s.finishAt, now)
			s.finishIfDue(now)
		}
	default:
		if had == 0 {
			s.heardAt = now
		}
		s.quietAt = now.Add(finishGrace)
		s.peeker.arrived(n, flags)
		s.inbound = s.inbound[:had+n]
		s.parse(now)
	}
	return true
}

func (s *stream) returnBuffer() {
	if s.parsed == len(s.inbound) {
		s.dev.buffers.give(&s.inbound)
		s.parsed = 0
	}
}

// parse gives the QP each whole FPDU, until it fails or lacks a receive.
func (s *stream) parse(now mono.Time) {
	qp := s.qp
	s.dev.keys.Space.Recheck()
	for s.paused = false; qp.State.Sending(); {
		segment, n, err := s.inFraming.Next(s.inbound[s.parsed:])
		if n == 0 {
			break
		}
		if err == nil {
			err = qp.receiver.handle(segment, now)
		}
		if err != nil && errors.Is(err, errNoReceiveYet) {
			s.paused = true
			break
		}
		s.parsed += n
		s.heardAt = now
		qp.traffic.received(n)
		if err != nil {
			qp.takeTurn(now) // what came before is still owed its responses
			qp.refuse(err, segment)
		}
	}
	s.returnBuffer()
	s.dev.poller.watch(s)
	qp.advance(now)
}

// midFPDU reports whether the peer owes the rest of one.
func (s *stream) midFPDU() bool { return s.inbound != nil && !s.paused }

// end follows the last byte from the peer.
func (s *stream) end(cause error) {
	s.returnBuffer()
	switch {
	case s.qp == nil:
		s.destroy()
	case s.broken != nil:
		s.qp.lose(s.broken)
	case errors.Is(cause, io.EOF) && s.midFPDU():
		s.qp.lose(errCutShort)
	default:
		s.qp.lose(cause)
	}
}
