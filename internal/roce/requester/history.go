package requester

import (
	"math/bits"
	"time"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/verbs/congestion"
)

// mark is what is known of one PSN that has been sent.
type mark uint8

const (
	// fetch: only its own response acknowledges it.
	fetch mark = 1 << iota
	endsRequest
	// untimed: the time to its answer is no round trip.
	untimed
	// The rest are for selective retransmission, and exclude each other.
	lost
	// arrived: the responder has the packet or, for a fetch, the caller has the response.
	arrived
	// held: the responder keeps the request of this fetch, behind a hole.
	held
	// onLane: it counts among its lane's packets in flight.
	onLane

	statuses = lost | arrived | held
)

// history is what the requester remembers of the packets from unacked to sent.
type history struct {
	ring
	lastSent mono.Time
	// retransmittedAt is when packets were last resent for want of an answer. The
	// answer to one that left before then may have been drawn by a later one, so
	// it is no sample of the round trip.
	retransmittedAt                    mono.Time
	roundTrip, deviation, minRoundTrip time.Duration

	// lost and arrived count those marks.
	lost, arrived int
	// executed is how far cumulative ACKs have got, past any missing response.
	executed seq
	probeAt  mono.Time
	probes   uint8
	probing  bool
}

// A ring has a place for each PSN that is unacknowledged. It grows with their number.
type ring struct {
	// sentAt is unique to each packet, so it also gives the order of sending.
	sentAt []mono.Time
	marks  []mark
	// laneOf has indices into lanes.all, and is nil unless the requester sprays.
	laneOf []uint8
	mask   seq
}

func newRing(size int) ring {
	return ring{sentAt: make([]mono.Time, size), marks: make([]mark, size), mask: seq(size - 1)}
}

// extend makes room for the PSNs before end.
func (r *Requester) extend(end seq) {
	old := r.ring
	r.ring = newRing(1 << bits.Len(uint(end-r.unacked)))
	if r.spraying() {
		r.laneOf = make([]uint8, len(r.marks))
	}
	for s := r.unacked; s < r.sent; s++ {
		r.sentAt[s&r.mask], r.marks[s&r.mask] = old.sentAt[s&old.mask], old.marks[s&old.mask]
		if r.spraying() {
			r.laneOf[s&r.mask] = old.laneOf[s&old.mask]
		}
	}
}

func (h *history) stamp(now mono.Time) mono.Time {
	h.lastSent = max(now, h.lastSent+1)
	return h.lastSent
}

// requestEnd returns the PSN after those of the request that s belongs to.
func (r *Requester) requestEnd(s seq) seq {
	for r.marks[s&r.mask]&endsRequest == 0 {
		s++
	}
	return s + 1
}

// requestStart returns the first PSN of the request that s belongs to, that is unacknowledged.
func (r *Requester) requestStart(s seq) seq {
	for s > r.unacked && r.marks[(s-1)&r.mask]&endsRequest == 0 {
		s--
	}
	return s
}

// delivered follows news that packets have got through, of which s is the newest.
// It runs before their marks change.
func (r *Requester) delivered(s seq, packets int, response *Response, now mono.Time) {
	var sample time.Duration
	if sent := r.sentAt[s&r.mask]; r.marks[s&r.mask]&(untimed|arrived) == 0 && sent > r.retransmittedAt {
		sample = max(response.ArrivedAt.Sub(sent), 1)
		if r.roundTrip == 0 {
			r.roundTrip, r.deviation, r.minRoundTrip = sample, sample/2, sample
		}
		r.deviation += ((sample - r.roundTrip).Abs() - r.deviation) / 4
		r.roundTrip += (sample - r.roundTrip) / 8
		r.minRoundTrip = min(r.minRoundTrip, sample)
		// Only now, or a round trip that has grown would never be measured again.
		r.probes = 0
		if l := r.laneAt(s); l != nil {
			r.lanes.answered(l, sample, packets)
		}
	}
	// The READs of a short route wait for those of a long one, so only their ACKs can time it.
	if r.Controller != nil && (packets > 0 || sample > 0 && r.spraying()) {
		r.Controller.Acked(time.Duration(now), congestion.Ack{Packets: packets, RoundTrip: sample, InFlight: r.InFlight()})
	}
}

func (r *Requester) reportLoss(now mono.Time, timedOut bool) {
	if r.Controller != nil {
		r.Controller.Lost(time.Duration(now), timedOut)
	}
}
