package requester

import (
	"math"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/wire"
)

func (r *Requester) spraying() bool { return r.lanes.all != nil }

// StartBurst comes between Limit and some calls to Next. It returns their lane, and the
// most packets that they should send or ask for.
func (r *Requester) StartBurst(now mono.Time) (_ wire.Lane, packets int) {
	if !r.spraying() {
		return r.lanes.first, math.MaxInt32
	}
	packets = max(r.window/len(r.lanes.all), 2)
	// The READs that wait behind a slow lane's must leave enough to fill the window.
	r.readChunk = min(r.readChunk, max(packets, 4*r.window/max(r.MaxReads, 1)))
	if r.lanes.choose(now, r.lost > 0).silences > 0 {
		packets, r.readChunk = 1, 1
	}
	return (r.lanes.first + wire.Lane(r.lanes.current)) % wire.MaxLanes, packets
}

// laneAt returns the lane on which a packet is in flight, or nil.
func (r *Requester) laneAt(s seq) *lane {
	if r.marks[s&r.mask]&onLane == 0 {
		return nil
	}
	return &r.lanes.all[r.laneOf[s&r.mask]]
}

func (r *Requester) enterLane(from, end seq) {
	for s := from; r.spraying() && s < end; s++ {
		r.laneOf[s&r.mask] = r.lanes.current
		r.rejoinLane(s)
	}
}

func (r *Requester) rejoinLane(s seq) {
	if r.spraying() {
		r.marks[s&r.mask] |= onLane
		r.laneAt(s).inFlight++
	}
}

func (r *Requester) leaveLane(s seq) {
	if l := r.laneAt(s); l != nil {
		l.inFlight--
		r.marks[s&r.mask] &^= onLane
	}
}

// overtaken reports whether a packet should have arrived by the time that s has. Each lane
// keeps its packets in order. Between lanes it goes by when they left, and not by the
// clock, so that a host that has lost its CPU for a while loses nothing else.
func (r *Requester) overtaken(earlier, s seq) bool {
	lead := r.sentAt[s&r.mask].Sub(r.sentAt[earlier&r.mask])
	if l := r.laneAt(earlier); l != nil && !r.sameLane(earlier, s) {
		return lead > r.lanes.reordering(l, r.minRoundTrip)
	}
	return lead >= 0
}

// sameLane is false if s has been resent, since the answer may be to either copy.
func (r *Requester) sameLane(earlier, s seq) bool {
	return r.laneOf[earlier&r.mask] == r.laneOf[s&r.mask] && r.marks[s&r.mask]&untimed == 0
}

// lostOnLane follows overtaken, and reports whether the loss may be from congestion.
func (r *Requester) lostOnLane(earlier, s seq, now mono.Time) (congestion bool) {
	l := r.laneAt(earlier)
	if l == nil {
		return true
	}
	congestion = l.silences == 0
	l.scale(0.5)
	if !r.sameLane(earlier, s) {
		l.silent(now)
	}
	return congestion
}

// Marked says that a switch has marked a recent packet, or its response.
func (r *Requester) Marked(psn wire.PSN) {
	if s := r.unwrap(psn); r.spraying() && s < r.sent && r.sent-s <= r.mask {
		r.lanes.all[r.laneOf[s&r.mask]].scale(0.5)
	}
}
