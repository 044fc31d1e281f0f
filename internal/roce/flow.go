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
	// A congestion controller's rate does not: that burst would be the congestion.
	limitCatchUp      = 5 * time.Millisecond
	controllerCatchUp = 50 * time.Microsecond
	// pausePoll is how often a paused QP looks for a frame that ends the pause early.
	pausePoll = 20 * time.Microsecond
	// Past this round trip the window is what limits a QP, and bundles must not
	// make its ACKs scarce.
	longRoundTrip = 300 * time.Microsecond
)

// flow decides how much one QP may send, and when.
type flow struct {
	qp                *QP
	controller        congestion.Controller
	limit, controlled pacer.Pacer
	// window is the controller's, as last asked.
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
	flow := congestion.Flow{PacketBytes: int(cmp.Or(mtu, d.port.mtu)) + headers, MaxWindow: requester.Window}
	if !d.intake.hooked { // an ACK waits in the socket until this process runs
		flow.BusyHostWindow = min(burstBytes/int(cmp.Or(mtu, d.port.mtu)), requester.Window/2)
	}
	return algorithm(flow)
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
	f.window = requester.Window
	if f.controller != nil {
		limits := f.controller.Limits(time.Duration(now))
		f.window = min(cmp.Or(limits.Window, requester.Window), requester.Window)
		f.controlled.SetRate(limits.Rate, now)
		a.controlled = kind == requests || !limits.RequestsOnly
	}
	a.bytes = f.pace(p, dest, a.controlled, now)
	if kind == responses {
		return a
	}

	mtu, reads := int(f.qp.sender.MTU), max(f.qp.Attr.MaxReads, 1)
	if f.qp.sender.RoundTrip() > longRoundTrip {
		a.payload = frameBurst * mtu
	}
	a.window = min(f.window, f.qp.dev.out.linkFor(p).Window(mtu))
	if f.share.peerFull() {
		a.window = 1
	}
	// MaxReads requests must be able to fill the window.
	a.readPackets = min(a.bytes/mtu, max(a.payload/mtu, f.window/reads))
	if f.window < requester.Window {
		// A controller is at work, and requests wait behind holes. The pacer repays it.
		a.readPackets = max(a.readPackets, (3*f.window+reads-1)/reads)
	}
	return a
}

// pace returns how many bytes the rate limits, the controller and the link's pauses let start now.
func (f *flow) pace(p *path, dest rdma.QPN, controlled bool, now mono.Time) int {
	d := f.qp.dev
	own, ownAt := f.limit.Allowance(now, limitCatchUp)
	shared, sharedAt := d.scheduler.limit.Allowance(now, limitCatchUp)
	granted, grantedAt := math.MaxInt, mono.Time(0)
	if controlled {
		granted, grantedAt = f.controlled.Allowance(now, controllerCatchUp)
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
		f.controlled.Spend(b.wireBytes, more)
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
		qp.dev.budget.join(&f.share, peerContext{qp.paths.current().vector.Peer, maps.SlotOf(qp.Attr.PeerQPN)})
	}
}

// charge brings the QP's share of the budget up to date.
func (f *flow) charge() {
	r := &f.qp.sender.Requester
	f.qp.dev.budget.charge(&f.share, r.InFlight(), r.Outstanding())
}

// crowded reports whether other QPs are using up the budget, and so wait for this one's ACKs.
func (f *flow) crowded() bool { return f.qp.dev.budget.crowds(&f.share) }

func (f *flow) reset() {
	f.qp.dev.budget.leave(&f.share)
	*f = flow{qp: f.qp}
}
