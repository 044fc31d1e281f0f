package iwarp

import (
	"github.com/xroce/xroce/internal/engine"
	"github.com/xroce/xroce/internal/mono"
)

// scheduler gives QPs their turns to send.
type scheduler struct {
	// booked has room for every QP.
	booked fifo[*QP]
	// posted counts the bytes of the work that has been posted since the last round.
	posted int
	// failing QPs have yet to be flushed.
	failing []*QP
}

func (s *scheduler) book(qp *QP) {
	if !qp.booked {
		qp.booked = true
		s.booked.push(qp)
	}
}

func (s *scheduler) cancel(qp *QP) {
	if !qp.booked {
		return
	}
	for range s.booked.len() {
		if other := s.booked.pop(); other != qp {
			s.booked.push(other)
		}
	}
	qp.booked = false
}

// round gives each booked QP one turn, and reports whether any wants another.
func (s *scheduler) round(now mono.Time) (more bool) {
	s.posted = 0
	for range s.booked.len() {
		qp := s.booked.pop()
		qp.booked = false
		qp.takeTurn(now)
	}
	s.flushFailed()
	return s.booked.len() > 0
}

func (s *scheduler) flushFailed() {
	for i := 0; i < len(s.failing); i++ { //nolint:intrange // flushing may overflow a CQ, which adds to the list
		s.failing[i].flush()
	}
	clear(s.failing)
	s.failing = s.failing[:0]
}

// source is the Device as an engine.Source.
type source Device

// Pending need not look at the sockets, since arming rings for what is already there.
func (s *source) Pending() bool { return len(s.scheduler.failing) > 0 }

func (s *source) Receive(now mono.Time) bool {
	arrived := s.poller.poll(now)
	s.scheduler.flushFailed()
	return arrived
}

func (s *source) Transmit(now mono.Time) (due mono.Time) {
	if s.scheduler.round(now) {
		return now
	}
	return mono.Never
}

func (s *source) Arm(wake engine.Wake) (changed bool) {
	s.poller.arm(wake >= engine.WakeOnLikelyWork)
	return false
}
