package cm

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/bytestream"
	"github.com/xroce/xroce/verbs"
)

// Stream is a net.Conn over an RC QP. Each end WRITEs into a ring at the other and
// sends only what that has room for, so neither ever sees an RNR NAK.
//
// Whichever call is waiting polls for all of them. A Write is sent at once, except
// that those of a quick burst share messages. Nothing waits for an ACK or a timer.
type Stream struct {
	host        *Host
	conn        *Conn
	queues      *bytestream.Queues
	local, peer Addr

	// Each is held for a whole call, so that concurrent calls do not interleave.
	reading, writing, closing sync.Mutex

	// mu guards the rest, and the rings, which are unmapped once released is set.
	mu       sync.Mutex
	changed  sync.Cond
	window   window
	signals  signals
	handoff  handoff
	burst    *bytestream.Burst
	peerRing verbs.Region
	// polling is set while a call waits on the CQ, which cancelling poll interrupts.
	polling    bool
	poll       context.Context
	cancelPoll context.CancelFunc
	done       [64]verbs.Completion

	readDeadline, writeDeadline deadline
	writeClosed                 bool
	closed, released            bool
	// broken is why the QP has stopped.
	broken error
}

// Addr is the net.Addr of a Stream.
type Addr struct{ netip.AddrPort }

// Network returns "rdma".
func (Addr) Network() string { return "rdma" }

// LocalAddr returns this end's Addr.
func (s *Stream) LocalAddr() net.Addr { return s.local }

// RemoteAddr returns the peer's Addr.
func (s *Stream) RemoteAddr() net.Addr { return s.peer }

func (s *Stream) opError(op string, err error) error {
	if err == nil || errors.Is(err, io.EOF) {
		return err
	}
	return &net.OpError{Op: op, Net: s.local.Network(), Source: s.local, Addr: s.peer, Err: err}
}

// Read returns io.EOF once the peer has closed and everything is read. If the peer
// dies instead, what had arrived is followed by syscall.ECONNRESET.
func (s *Stream) Read(p []byte) (int, error) {
	s.reading.Lock()
	defer s.reading.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.burst.End()
	for w := &s.window; ; s.waitToRead() {
		switch err := s.interrupted(&s.readDeadline); {
		case err != nil || len(p) == 0:
			return 0, s.opError("read", err)
		case w.arrived > w.read:
			start := w.read % ringSize
			n := copy(p, s.queues.Inbound.Bytes()[start:min(start+w.arrived-w.read, ringSize)])
			w.read += uint64(n)
			s.returnCredit()
			s.handoff.read()
			return n, nil
		case w.peerFinished:
			return 0, io.EOF
		case s.broken != nil:
			return 0, s.opError("read", s.broken)
		}
	}
}

// Write returns once p is on its way. It waits while the peer has 512 KiB unread,
// or about 250 messages that no call of its own has yet noticed.
func (s *Stream) Write(p []byte) (n int, err error) {
	s.writing.Lock()
	defer s.writing.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.handoff.wrote()
	for w := &s.window; ; {
		switch err := s.interrupted(&s.writeDeadline); {
		case err != nil:
			return n, s.opError("write", err)
		case s.writeClosed:
			return n, s.opError("write", unix.EPIPE)
		case s.broken != nil:
			return n, s.opError("write", s.broken)
		case len(p) == 0:
			return 0, nil
		}
		size := w.room(len(p) - n)
		if size == 0 && w.held == 0 {
			s.wait()
			continue
		}
		copy(s.queues.Outbound.Bytes()[int(w.written%ringSize)+w.held:], p[n:n+size])
		w.held += size
		if n += size; n == len(p) {
			s.burst.Wrote()
			return n, s.opError("write", s.broken)
		}
		s.flush()
	}
}

func (s *Stream) interrupted(d *deadline) error {
	switch {
	case s.closed:
		return errClosed
	case d.passed:
		return os.ErrDeadlineExceeded
	default:
		return nil
	}
}

// CloseWrite gives the peer io.EOF after all that was written. Reading goes on.
func (s *Stream) CloseWrite() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return s.opError("close", errClosed)
	}
	s.finishWriting()
	return s.opError("close", s.broken)
}

func (s *Stream) finishWriting() {
	if s.writeClosed {
		return
	}
	s.writeClosed = true
	s.interrupt()
	if s.broken == nil {
		s.send(true) // data always leaves room for this
	}
}

// Close waits until the peer's device has all that was written, which needs nothing
// of its application, and then disconnects. It fails if data may have been lost.
func (s *Stream) Close() error {
	s.closing.Lock()
	defer s.closing.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return s.opError("close", errClosed)
	}
	s.closed = true
	s.finishWriting()
	s.interrupt()
	delivered := s.delivered()
	s.released = true
	for s.interrupt(); s.polling; {
		s.changed.Wait()
	}
	s.readDeadline.stop()
	s.writeDeadline.stop()
	s.cancelPoll()
	var lost error
	if delivered < s.window.written+uint64(s.window.held) {
		lost = s.broken
	}
	s.host.disown(s)
	return s.opError("close", errors.Join(lost, s.conn.Close(), s.queues.Close()))
}

func (s *Stream) waitToRead() {
	if !s.handoff.shouldYield() {
		s.wait()
		return
	}
	s.mu.Unlock()
	runtime.Gosched()
	s.mu.Lock()
}

// wait returns when something may have changed. It needs s.mu, and lets go of it meanwhile.
func (s *Stream) wait() {
	if s.polling {
		s.changed.Wait()
		return
	}
	if s.poll.Err() != nil {
		s.poll, s.cancelPoll = context.WithCancel(context.Background())
	}
	s.polling = true
	poll := s.poll
	s.mu.Unlock()
	n, err := s.queues.CQ.Wait(poll, s.done[:])
	s.mu.Lock()
	s.polling = false
	s.changed.Broadcast()
	if err != nil && poll.Err() == nil {
		s.fail(err)
	}
	s.complete(s.done[:n])
}

// interrupt has every waiting call look again.
func (s *Stream) interrupt() {
	s.cancelPoll()
	s.changed.Broadcast()
}

// A deadline is guarded by its Stream's mu.
type deadline struct {
	timer  *time.Timer
	passed bool
}

func (d *deadline) stop() {
	if d.timer != nil {
		d.timer.Stop()
		d.timer = nil
	}
}

// SetDeadline sets both deadlines.
func (s *Stream) SetDeadline(t time.Time) error {
	return s.setDeadlines(t, &s.readDeadline, &s.writeDeadline)
}

// SetReadDeadline makes Read fail with os.ErrDeadlineExceeded from t on. Zero means never.
func (s *Stream) SetReadDeadline(t time.Time) error { return s.setDeadlines(t, &s.readDeadline) }

// SetWriteDeadline does the same for Write. The stream stays usable after either.
func (s *Stream) SetWriteDeadline(t time.Time) error { return s.setDeadlines(t, &s.writeDeadline) }

func (s *Stream) setDeadlines(t time.Time, deadlines ...*deadline) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return s.opError("set", errClosed)
	}
	for _, d := range deadlines {
		d.stop()
		left := time.Until(t)
		if d.passed = !t.IsZero() && left <= 0; d.passed {
			s.interrupt()
		} else if !t.IsZero() {
			s.startTimer(d, left)
		}
	}
	return nil
}

func (s *Stream) startTimer(d *deadline, left time.Duration) {
	var timer *time.Timer
	timer = time.AfterFunc(left, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if d.timer == timer { // or it was replaced while this waited for the lock
			d.passed = true
			s.interrupt()
		}
	})
	d.timer = timer
}
