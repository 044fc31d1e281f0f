package verbs

import (
	"net/netip"
	"time"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/maps"
)

const (
	// flightBudget stops new turns. With the turn that crosses it, all that the
	// context has in flight fits a veth's ring of 256.
	flightBudget = 160
	// Packets unanswered for this long are in no ring, and stop counting against
	// the budget, so that a dead peer cannot hold up the other QPs.
	flightExpiry = 10 * time.Millisecond
	// inboxBudget is about half of what a peer's inbox holds of full packets. Past
	// it, each QP to that peer has one packet outstanding at a time.
	inboxBudget = 384
)

// budget keeps all of a context's QPs together from overrunning what lies ahead.
type budget struct {
	inFlight     int
	flightEpoch  uint64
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

func (qp *QP) joinPeer() {
	context, peers := peerContext{qp.path().Peer, maps.SlotOf(qp.attr.PeerQPN)}, qp.dev.peers
	if peers[context] == nil {
		peers[context] = &peerLoad{context: context}
	}
	qp.peer = peers[context]
	qp.peer.qps++
}

func (qp *QP) leavePeer() {
	if qp.peer == nil {
		return
	}
	if qp.peer.qps--; qp.peer.qps == 0 {
		delete(qp.dev.peers, qp.peer.context)
	}
	qp.peer = nil
}

// windowLeft narrows the QP's window while its peer's inbox may be filling up.
func (qp *QP) windowLeft() int {
	if qp.peer != nil && qp.peer.outstanding >= inboxBudget {
		return 1
	}
	return qp.window
}

func (d *Device) withinBudget(now mono.Time) bool {
	switch {
	case d.inFlight < flightBudget:
	case d.blockedSince == 0:
		d.blockedSince = now
		return false
	case now.Sub(d.blockedSince) < flightExpiry:
		return false
	default:
		d.inFlight = 0
		d.flightEpoch++
	}
	d.blockedSince = 0
	return true
}

// charge brings the QP's share of the budgets up to date.
func (qp *QP) charge() {
	d := qp.dev
	if qp.flightEpoch != d.flightEpoch {
		qp.flightEpoch, qp.charged = d.flightEpoch, 0
	}
	inFlight := qp.requester.InFlight()
	d.inFlight += inFlight - qp.charged
	qp.charged = inFlight
	if qp.peer != nil {
		owed := qp.requester.Outstanding()
		qp.peer.outstanding += owed - qp.owed
		qp.owed = owed
	}
}
