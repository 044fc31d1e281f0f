package roce

import (
	"cmp"
	"time"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/requester"
	"github.com/xroce/xroce/internal/roce/wire"
)

const (
	// A QP tries to agree after firstTry, and then at doubling intervals, since the
	// peer's host may be slow to say what it is, or have to be asked again.
	firstTry = 250 * time.Microsecond
	maxTries = 16
	// maxOffers have gone unanswered if the peer's QP keeps to the standard.
	maxOffers = 6
)

// An agreement has the extensions of a connection. If the program has not set them, the
// two QPs find each other: once the peer's host is known to be xroce, one sends an Offer
// and the other answers it. Each takes their packets from the start, so either may be
// the first to use them.
type agreement struct {
	used, offered rdma.Extensions
	// tryAt is 0 unless the QP is seeking.
	tryAt         mono.Time
	connectedAt   mono.Time
	tries, offers uint8
}

// start follows the move to ReadyToReceive. given says whether that has set the extensions.
func (a *agreement) start(qp *QP, given bool) {
	*a = agreement{offered: qp.Attr.Extensions, connectedAt: qp.dev.engine.Now()}
	if !given && !qp.Standard && qp.Type.Reliable() {
		a.offered, a.tryAt = qp.dev.Extensions(), 1
	}
	a.use(qp, qp.Attr.Extensions)
}

func (a *agreement) use(qp *QP, extensions rdma.Extensions) {
	a.used = extensions
	qp.record.SetExtensions(a.used, a.offered)
	e := requester.Extensions{Selective: a.used&Selective != 0, LazyAcks: a.used != 0}
	if p := qp.paths.current(); p != nil && !p.route.Loopback {
		e.Lanes = cmp.Or(qp.Paths, qp.dev.port.Paths)
	}
	qp.sender.Extend(e)
}

// seek follows each response, which shows that the peer's QP is there to answer.
func (a *agreement) seek(qp *QP, now mono.Time) {
	if a.tryAt != 0 && now >= a.tryAt {
		a.try(qp, now)
	}
}

func (a *agreement) try(qp *QP, now mono.Time) {
	a.tryAt = now.Add(firstTry << a.tries)
	a.tries++
	peer := qp.peer()
	if peer == driver.Xroce {
		a.offers++
		a.send(qp, 0)
	}
	if peer == driver.Foreign || a.tries == maxTries || a.offers == maxOffers {
		a.tryAt = 0
	}
}

// hear takes the peer's Offer. Only an answer shows that the peer has heard this QP's.
func (a *agreement) hear(qp *QP, theirs wire.Offered) {
	if a.offered == 0 || !theirs.Signed() {
		return
	}
	a.use(qp, a.used|a.offered&rdma.Extensions(theirs&wire.OfferExtensions))
	if theirs&wire.OfferAnswers == 0 {
		a.send(qp, wire.OfferAnswers)
	} else {
		a.tryAt = 0
	}
}

func (a *agreement) send(qp *QP, flags wire.Offered) {
	p := qp.paths.current()
	if !qp.State.Responding() || !qp.dev.scheduler.makeRoom() {
		return
	}
	var h wire.Header
	qp.address(&h, wire.Offer, wire.Only, rdma.PSN(wire.OfferSignature|wire.Offered(a.offered)|flags))
	b := qp.dev.out.startBurst()
	b.reserve(p, &h, 0, bundling{lane: p.template.Lane(), apart: true})
	b.commit(h.Opcode, 0)
	b.close()
}

// peer says what is at the other end, and has that found out if it is not known.
func (qp *QP) peer() driver.Peer {
	switch route := &qp.paths.current().route; {
	case qp.agreement.used != 0 || route.Loopback:
		return driver.Xroce
	case qp.dev.prober == nil || qp.Standard:
		return driver.Foreign
	default:
		return qp.dev.prober.Identify(route.Ends, qp.agreement.connectedAt)
	}
}
