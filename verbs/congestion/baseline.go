package congestion

import "time"

const (
	// A round trip within an eighth of the floor shows no queue (HyStart++, RFC 9406 4.2).
	jitterDivisor = 8
	// On a short path a queue is drained once it has stood for this many round trips, so
	// that newcomers see it empty. Copa does that every five.
	standingTrips = 16
	// A drain or a probe takes drainTime or drainTrips, whichever is longer, and comes every
	// drainSpacing times that. BBR's 200 ms and 10 s would starve a QP for seconds.
	drainTime, drainTrips, drainSpacing = 40 * time.Millisecond, 3, 10
	// A drain has failed after BBR's 200 ms or, if that is sooner, four spells of standingTrips.
	proofTime, proofTrips = 200 * time.Millisecond, 4 * standingTrips
)

type phase uint8

const (
	cruising phase = iota
	draining
	// refilling follows a drain that has worked. The flow keeps to its former rate for a moment,
	// or it would fill the queue before the others have seen it empty.
	refilling
)

// baseline finds the round trip of the empty path.
//
// The least round trip so far will not do. A flow that starts behind a queue of its own
// kind would take that for distance, aim above everyone else, and starve them. So a flow
// that has long seen a queue slows down and looks again, as in BBR's ProbeRTT. Flows at one
// bottleneck last saw it empty together, so they drain together, and it empties. Only a
// round trip that stays the same through that is a floor.
type baseline struct {
	// floor is 0 until one is known. path is the least sample ever.
	floor, path time.Duration
	// Below doubt, a sample shows that the floor was a queue after all.
	doubt time.Duration
	// since is when the phase began, or the queue was last empty.
	since time.Duration
	// before is the sample that led to the drain, and lowest the least in it.
	before, lowest time.Duration
	// steady is how many more of the drain's rounds were near lowest than not.
	steady int8
	phase  phase
	// presumed is set while the floor rests on one sample.
	presumed bool
}

func withJitter(roundTrip time.Duration) time.Duration { return roundTrip + roundTrip/jitterDivisor }

func near(sample, floor time.Duration) bool { return sample <= withJitter(withJitter(floor)) }

func drainLength(roundTrip time.Duration) time.Duration { return max(drainTime, drainTrips*roundTrip) }

// empty returns the round trip up to which there is taken to be no queue.
func (b *baseline) empty(target time.Duration) time.Duration { return max(target, withJitter(b.floor)) }

func (b *baseline) accept(floor time.Duration, presumed bool) {
	b.floor, b.doubt, b.presumed = floor, floor-2*floor/jitterDivisor, presumed
}

// lower takes any sample.
func (b *baseline) lower(sample, target time.Duration) {
	if sample < b.doubt {
		b.accept(0, false)
	}
	if b.path == 0 || sample < b.path {
		b.path = sample
	}
	if sample < b.floor || b.floor == 0 && sample <= target {
		b.floor = sample
	}
}

func (b *baseline) rest(now time.Duration) { b.phase, b.since = cruising, now }

// observe takes a round's sample. Up to low, that shows that the queue has given way. It
// reports whether lowest has proved to be a floor.
func (b *baseline) observe(now, sample, target, low time.Duration) (proved bool) {
	patience := min(standingTrips*sample, drainTime)
	if b.floor > target {
		patience = drainSpacing * drainLength(b.floor)
	}
	switch {
	case b.phase == draining:
		return b.drain(now, sample, target, low)
	case b.phase == refilling:
		if now-b.since >= 2*b.before {
			b.phase = cruising
		}
	case sample <= max(b.empty(target), low):
		b.since = now
	case now-b.since > patience:
		b.startDrain(now, sample)
	}
	return false
}

func (b *baseline) startDrain(now, sample time.Duration) {
	b.phase, b.since = draining, now
	b.before, b.lowest, b.steady = sample, sample, 0
}

func (b *baseline) drain(now, sample, target, low time.Duration) (proved bool) {
	switch {
	case withJitter(sample) < b.lowest:
		b.steady = 0
	case sample <= withJitter(b.lowest), sample <= min(b.lowest+target/2, 3*target):
		b.steady = min(b.steady+1, proofTrips)
	default:
		b.steady = max(b.steady-1, -proofTrips)
	}
	b.lowest = min(b.lowest, sample)
	proof := max(proofTime, 2*drainLength(b.lowest))
	if b.lowest > withJitter(b.path)+target/2 { // Paths seldom grow longer.
		proof = 4 * proofTime
	} else if b.lowest < 3*target { // Only a few flows keep so short a queue, and they drain it often.
		proof = proofTrips * b.lowest
	}
	switch {
	case sample <= max(target, low), sample <= b.empty(target) && b.steady > 0:
		b.phase, b.since, b.presumed = refilling, now, false
	case now-b.since < proof:
	case b.steady >= standingTrips, b.steady >= drainTrips && now-b.since > 4*proofTime:
		b.rest(now)
		return true
	case b.steady < 0: // The round trip has grown since.
		b.startDrain(now, sample)
	}
	return false
}
