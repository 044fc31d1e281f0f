package iwarp

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/mono"
)

const (
	// siw fails a SEND or a WRITE, though it has arrived, if a FIN comes before its own
	// call to TCP has returned. So a FIN follows the last arrival by finishGrace, or else
	// the answer to an empty READ, which siw sends only after that call.
	finishGrace = 100 * time.Millisecond
	// lingerTime is how long a closed connection waits for the peer to close too.
	lingerTime = 5 * time.Second
	// closeTime is how long a device that closes, or a process that exits, waits for its peers.
	closeTime = time.Second
)

// close sends what is left and then a FIN, and discards what still arrives.
func (s *stream) close(now mono.Time) {
	s.qp, s.paused, s.parsed = nil, false, 0
	s.dev.buffers.give(&s.inbound)
	s.finishAt, s.closeBy = s.quietAt, now.Add(lingerTime)
	s.writeBacklog(now)
	s.dev.engine.Timers.Ensure(&s.timer, s.Deadline())
	s.read(now)
}

func (s *stream) finishIfDue(now mono.Time) {
	if now >= s.finishAt && len(s.backlog) == 0 {
		s.finishAt, s.probed = mono.Never, false
		_ = unix.Shutdown(s.fd, unix.SHUT_WR) // fails only if it has ended already
	}
}

// delivered reports whether the peer's kernel has all that was sent, but perhaps a FIN.
func (s *stream) delivered() bool {
	unacknowledged, err := unix.IoctlGetInt(s.fd, unix.SIOCOUTQ)
	return len(s.backlog) == 0 && (err != nil || unacknowledged <= 1)
}

// settled reports whether closing the socket would cost the peer nothing. What has
// arrived since the given time does not count.
func (s *stream) settled(since, now mono.Time) bool {
	finished := s.qp == nil && s.finishAt == mono.Never
	return now >= since.Add(closeTime) || (finished || now >= min(s.quietAt, since.Add(finishGrace))) && s.delivered()
}

func (s *stream) destroy() {
	d := s.dev
	d.poller.remove(s)
	d.engine.Timers.Remove(&s.timer)
	d.buffers.give(&s.inbound)
	d.buffers.give(&s.backlog)
	_ = unix.Close(s.fd) // nobody is left to tell
}

// Deadline implements engine.Timed. A FIN that waits for the backlog needs no timer.
func (s *stream) Deadline() mono.Time {
	if len(s.backlog) > 0 && s.finishAt <= s.dev.engine.Latest() {
		return s.closeBy
	}
	return min(s.finishAt, s.closeBy)
}

// Expire implements engine.Timed.
func (s *stream) Expire(now mono.Time) {
	if now >= s.closeBy {
		s.destroy()
		return
	}
	s.finishIfDue(now)
	s.dev.engine.Timers.Ensure(&s.timer, s.Deadline())
}

// drain follows the engine's end, when every stream is closing.
func (p *poller) drain() {
	for since := mono.Now(); len(p.streams) > 0; {
		now := mono.Now()
		p.poll(now)
		for _, s := range p.streams {
			if s.settled(since, now) {
				s.destroy()
			}
		}
		if len(p.streams) > 0 {
			time.Sleep(time.Millisecond)
		}
	}
}

// Settle is for a process that is about to exit, and needs no lock. Work completes once
// TCP has it, and a socket that is closed with input unread loses what it has yet to send.
func Settle() {
	since := mono.Now()
	for _, d := range devices.all() {
		for !d.settled(since) {
			time.Sleep(time.Millisecond)
		}
	}
}

func (d *Device) settled(since mono.Time) bool {
	if !d.engine.Enter() {
		return true
	}
	defer d.engine.Leave()
	now := d.engine.Now()
	d.engine.Pass(now)
	for _, s := range d.poller.streams {
		if !s.settled(since, now) {
			return false
		}
	}
	return true
}
