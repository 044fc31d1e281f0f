package roce

import (
	"cmp"
	"math"
	"time"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce/pacer"
	"github.com/xroce/xroce/internal/roce/requester"
	"github.com/xroce/xroce/maps"
	"github.com/xroce/xroce/verbs/congestion"
)

const (
	// A rate limit makes up for a process that was descheduled, to hold its average.
	// A congestion controller's rate makes up for late timers, or for half a round
	// trip, and no more: that burst would be the congestion.
	limitCatchUp      = 5 * time.Millisecond
	controllerCatchUp = 50 * time.Microsecond
	// pausePoll is how often a paused QP looks for a frame that ends the pause early.
	pausePoll = 20 * time.Microsecond
	// Past this round trip the window is what limits a QP, and bundles must not
	// make its ACKs scarce.
	longRoundTrip = 300 * time.Microsecond
	// maxWindowBytes is the most that a QP has in flight.
	maxWindowBytes = 16 << 20
	// A round trip within nearby may all be spent in a host. Each linkTime beyond that
	// is path, which holds as much again as the peer's link does.
	nearby, linkTime = 500 * time.Microsecond, 100 * time.Microsecond
)

// flow decides how much one QP may send, and when.
type flow struct {
	qp                *QP
	controller        congestion.Controller
	limit, controlled pacer.Pacer
	// window is the last that was allowed.
	window int
	// pacedUntil is when the QP gets its next turn, or 0 if it is not waiting.
	pacedUntil mono.Time
	share      budgetShare
}

func (d *Device) newController(mtu rdma.MTU, p *path) congestion.Controller {
	if p != nil && p.route.Loopback {
		return nil
	}
	algorithm := d.algorithm
	if algorithm == nil {
		algorithm = d.port.algorithm
	}
	const headers = 58 // over IPv4
	payload := int(cmp.Or(mtu, d.port.mtu))
	return algorithm(congestion.Flow{PacketBytes: payload + headers, MaxWindow: maxWindowBytes / payload})
}

// traffic is what a burst carries.
type traffic bool

const requests, responses traffic = false, true

// allowance is what one burst may send.
type allowance struct {
	// bytes is on the wire, and is 0 if the QP must wait. payload is in packets.
	bytes, payload int
	// window is how many packets may be in flight, and readPackets how many one READ
	// request may ask for. Nothing else paces its response.
	window, readPackets int
	// controlled is false for READ responses that the controller does not pace.
	controlled bool
}

// allow is the one rule for what the QP's next burst on a path may send. If nothing,
// it books the QP's next turn.
func (f *flow) allow(p *path, dest rdma.QPN, kind traffic, now mono.Time) allowance {
	a := allowance{payload: burstBytes, controlled: true}
	var limits congestion.Limits
	if f.controller != nil {
		limits = f.controller.Limits(time.Duration(now))
		f.controlled.SetRate(limits.Rate, now)
		a.controlled = kind == requests || !limits.RequestsOnly
	}
	a.bytes = f.pace(p, dest, a.controlled, now)
	if kind == responses || a.bytes == 0 {
		return a
	}

	mtu, reads := int(f.qp.sender.MTU), max(f.qp.Attr.MaxReads, 1)
	if f.qp.sender.RoundTrip() > longRoundTrip {
		a.payload = frameBurst * mtu
	}
	room := min(f.qp.dev.out.linkFor(p).Window(mtu), requester.Span) * f.reach(limits)
	if !f.share.admit(room, now) {
		f.pacedUntil = cmp.Or(f.pacedUntil, mono.Never)
		return allowance{}
	}
	f.window = min(cmp.Or(limits.Window, room), room, maxWindowBytes/mtu)
	a.window = f.window
	if f.share.peerFull() {
		a.window = 1
	}
	// MaxReads requests must be able to fill the window.
	a.readPackets = min(a.bytes/mtu, max(a.payload/mtu, f.window/reads))
	if limits.Rate != 0 || f.window < min(room, requester.Window) {
		// A controller is at work, and requests wait behind holes. The pacer repays it.
		a.readPackets = max(a.readPackets, (4*f.window+reads-1)/reads)
	}
	return a
}

// reach returns how many times what the peer's link holds may be in flight. Packets that
// are on a long path, or that are paced over a long time, are not all at that link at once.
// That takes a controller with a window, or nothing would protect the path.
func (f *flow) reach(limits congestion.Limits) int {
	if limits.Window == 0 {
		return 1
	}
	s := &f.qp.sender
	spread := max(s.MinRoundTrip(), min(limits.Rate.Time(limits.Window*int(s.MTU)), s.RoundTrip()))
	return 1 + int(max(spread-nearby, 0)/linkTime)
}

// pace returns how many bytes the rate limits, the controller and the link's pauses let start now.
func (f *flow) pace(p *path, dest rdma.QPN, controlled bool, now mono.Time) int {
	d := f.qp.dev
	own, ownAt := f.limit.Allowance(now, limitCatchUp)
	shared, sharedAt := d.scheduler.limit.Allowance(now, limitCatchUp)
	granted, grantedAt := math.MaxInt, mono.Time(0)
	if controlled {
		granted, grantedAt = f.controlled.Allowance(now, max(controllerCatchUp, f.qp.sender.RoundTrip()/2))
	}
	at := max(ownAt, sharedAt, grantedAt)
	if until := d.state.PausedUntil(p.priority()); until > now && !p.route.Loopback {
		at = max(at, min(until, now.Add(pausePoll)))
		f.limit.Idle()
		f.controlled.Idle()
		d.scheduler.limit.Idle()
	}
	at = max(at, d.out.pausedUntil(p, dest, f.qp.Type.Reliable(), now))
	if at != 0 {
		f.pacedUntil = at
		f.qp.wakeAt(at)
		return 0
	}
	return min(own, shared, granted)
}

// spend pays for a burst. more says whether the QP has packets left.
func (f *flow) spend(b *burst, a *allowance, more bool, now mono.Time) {
	f.limit.Spend(b.wireBytes, more)
	if a.controlled {
		// A wait for the window is not made up for. The next ACK would set off a burst,
		// whose packets queue behind each other, and that would pass for congestion.
		f.controlled.Spend(b.wireBytes, more && (a.window == 0 || f.qp.sender.Ready()))
	}
	f.qp.dev.scheduler.spend(b.wireBytes, more)
	if f.controller != nil {
		f.controller.Sent(time.Duration(now), b.wireBytes)
	}
	report := &f.qp.record.Report
	report.Packets += uint64(b.frames)
	report.Bytes += uint64(b.payload)
}

func (f *flow) deadline() mono.Time { return cmp.Or(f.pacedUntil, mono.Never) }

func (f *flow) resume() { f.pacedUntil = 0 }

// proceed ends a wait for the budget.
func (f *flow) proceed() {
	qp := f.qp
	f.resume()
	qp.answerer.bookIfAny()
	if qp.State.Sending() && qp.sender.Ready() {
		qp.dev.scheduler.requesting.push(&qp.sender.turn)
	}
}

// rate returns the lower of the two, or 0 if nothing paces the QP.
func (f *flow) rate() congestion.Rate {
	limit, controlled := f.limit.Rate, f.controlled.Rate
	return min(cmp.Or(limit, controlled), cmp.Or(controlled, limit))
}

func (f *flow) notified(now mono.Time) {
	if f.controller != nil {
		f.controller.Notified(time.Duration(now))
	}
}

func (f *flow) joinPeer() {
	if qp := f.qp; qp.Type.Reliable() {
		f.share = qp.dev.budgets.join(qp, peerContext{qp.paths.current().vector.Peer, maps.SlotOf(qp.Attr.PeerQPN)})
	}
}

// charge brings the QP's share of the budget up to date.
func (f *flow) charge() {
	r := &f.qp.sender.Requester
	f.share.charge(r.InFlight(), r.Outstanding())
}

func (f *flow) crowded() bool { return f.share.crowded() }

func (f *flow) reset() {
	f.qp.dev.budgets.leave(&f.share)
	*f = flow{qp: f.qp}
}
