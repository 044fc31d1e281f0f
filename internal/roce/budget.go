package roce

import (
	"net/netip"
	"time"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/maps"
)

const (
	// flightBudget stops new bursts. With the one that crosses it, all that the
	// context has in flight fits a veth's ring of 256.
	flightBudget = 160
	// Packets unanswered for this long are in no ring, and stop counting against it.
	flightExpiry = 10 * time.Millisecond
	// inboxBudget is about half of what a peer's inbox holds of full packets. Past
	// it, each QP to that peer has one packet outstanding at a time.
	inboxBudget = 384
)

// budget keeps all of a context's QPs together from overrunning what lies ahead.
type budget struct {
	// limit is flightBudget, or less if a peer's link holds less.
	limit, inFlight int
	// epoch rises when what is in flight expires.
	epoch        uint64
	blockedSince mono.Time // 0 unless the flight budget is spent
	peers        map[peerContext]*peerLoad
}

// peerContext names the owner of one inbox, if the peer is xroce.
type peerContext struct {
	addr netip.Addr
	slot maps.Slot
}

type peerLoad struct {
	context          peerContext
	qps, outstanding int
}

// budgetShare is what one QP has been charged.
type budgetShare struct {
	peer                  *peerLoad
	inFlight, outstanding int
	epoch                 uint64
}

func newBudget() budget { return budget{limit: flightBudget, peers: map[peerContext]*peerLoad{}} }

// fit keeps what is in flight within what a link holds.
func (b *budget) fit(window int) { b.limit = min(flightBudget, window) }

func (b *budget) join(s *budgetShare, context peerContext) {
	if b.peers[context] == nil {
		b.peers[context] = &peerLoad{context: context}
	}
	s.peer = b.peers[context]
	s.peer.qps++
}

func (b *budget) leave(s *budgetShare) {
	b.charge(s, 0, 0)
	if s.peer == nil {
		return
	}
	s.peer.qps--
	if s.peer.qps == 0 {
		delete(b.peers, s.peer.context)
	}
}

func (b *budget) charge(s *budgetShare, inFlight, outstanding int) {
	if s.epoch != b.epoch {
		s.epoch, s.inFlight = b.epoch, 0
	}
	b.inFlight += inFlight - s.inFlight
	s.inFlight = inFlight
	if s.peer != nil {
		s.peer.outstanding += outstanding - s.outstanding
		s.outstanding = outstanding
	}
}

// blockedUntil returns until when no QP may start a burst of requests, or 0.
func (b *budget) blockedUntil(now mono.Time) mono.Time {
	if b.inFlight >= b.limit {
		if b.blockedSince == 0 {
			b.blockedSince = now
		}
		if until := b.blockedSince.Add(flightExpiry); now < until {
			return until
		}
		b.inFlight = 0
		b.epoch++
	}
	b.blockedSince = 0
	return 0
}

func (b *budget) crowds(s *budgetShare) bool { return b.inFlight-s.inFlight >= b.limit/2 }

func (s *budgetShare) peerFull() bool { return s.peer != nil && s.peer.outstanding >= inboxBudget }
