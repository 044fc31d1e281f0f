package roce

import (
	"cmp"
	"net/netip"
	"time"

	"github.com/xroce/xroce/internal/engine"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/maps"
)

const (
	// Packets unanswered for this long are in no ring, and stop counting against it.
	flightExpiry = 10 * time.Millisecond
	// inboxBudget is about half of what a peer's inbox holds of full packets. Past
	// it, each QP to that peer has one packet outstanding at a time.
	inboxBudget = 384
)

// peerContext names the owner of one inbox, if the peer is xroce.
type peerContext struct {
	addr netip.Addr
	slot maps.Slot
}

// budgets has one for each peer, so that a far or dead one holds up no other.
type budgets map[peerContext]*budget

// A budget keeps all of a context's QPs to one peer together from overrunning it.
type budget struct {
	peer  peerContext
	timer engine.Timer
	qps   int
	// limit stops new bursts. It is the newest that a QP has worked out.
	limit, inFlight, outstanding int
	// epoch rises when what is in flight expires.
	epoch uint64

	// waiting QPs take turns as room comes. called is the one whose turn it is.
	waiting turnQueue
	called  *QP
	// expiresAt is 0 unless QPs are waiting.
	expiresAt mono.Time
	engine    *engine.Engine
}

// budgetShare is what one QP has been charged. Its zero value belongs to no budget.
type budgetShare struct {
	*budget
	// place outlives the share if that leaves while waiting, and then has no QP.
	place                       *turn
	ownInFlight, ownOutstanding int
	ownEpoch                    uint64
}

func (all budgets) join(qp *QP, peer peerContext) budgetShare {
	b := all[peer]
	if b == nil {
		b = &budget{peer: peer, engine: qp.dev.engine}
		b.engine.Timers.Add(&b.timer, b)
		all[peer] = b
	}
	b.qps++
	return budgetShare{budget: b, place: &turn{qp: qp}}
}

func (all budgets) leave(s *budgetShare) {
	if s.budget == nil {
		return
	}
	if s.called == s.place.qp {
		s.called = nil
	}
	s.place.qp = nil
	s.charge(0, 0)
	s.qps--
	if s.qps == 0 {
		s.engine.Timers.Remove(&s.timer)
		delete(all, s.peer)
	}
}

func (s *budgetShare) charge(inFlight, outstanding int) {
	if s.budget == nil {
		return
	}
	if s.ownEpoch != s.epoch {
		s.ownEpoch, s.ownInFlight = s.epoch, 0
	}
	s.inFlight += inFlight - s.ownInFlight
	s.outstanding += outstanding - s.ownOutstanding
	s.ownInFlight, s.ownOutstanding = inFlight, outstanding
	if s.expiresAt != 0 {
		s.callNext()
	}
}

// admit reports whether the QP may start a burst. If not, it waits in line.
func (s *budgetShare) admit(limit int, now mono.Time) bool {
	if s.budget == nil {
		return true
	}
	s.limit = limit
	called := s.called == s.place.qp
	if called {
		s.called = nil
	}
	admitted := s.inFlight < limit && (called || s.waiting.empty())
	if !admitted {
		s.waiting.push(s.place)
	}
	if s.waiting.empty() {
		s.expiresAt = 0
	} else if admitted || s.expiresAt == 0 {
		s.expiresAt = now.Add(flightExpiry)
		s.engine.Timers.Ensure(&s.timer, s.expiresAt)
	}
	return admitted
}

// callNext gives the room that there is to the QP that has waited longest.
func (b *budget) callNext() {
	for b.inFlight < b.limit && !b.waiting.empty() && (b.called == nil || !b.called.sender.booked()) {
		b.called = b.waiting.pop()
		if b.called != nil {
			b.called.flow.proceed()
		}
	}
}

// Deadline implements engine.Timed.
func (b *budget) Deadline() mono.Time { return cmp.Or(b.expiresAt, mono.Never) }

// Expire implements engine.Timed.
func (b *budget) Expire(now mono.Time) {
	if b.waiting.empty() {
		b.expiresAt = 0
	} else if now >= b.expiresAt {
		b.inFlight = 0
		b.epoch++
		b.expiresAt = now.Add(flightExpiry)
		b.callNext()
	}
	b.engine.Timers.Ensure(&b.timer, b.Deadline())
}

// crowded reports whether other QPs are using up the budget, and so wait for this one's ACKs.
func (s *budgetShare) crowded() bool {
	return s.budget != nil && s.inFlight-s.ownInFlight >= s.limit/2
}

func (s *budgetShare) peerFull() bool {
	return s.budget != nil && s.outstanding >= max(inboxBudget, 2*s.limit)
}
