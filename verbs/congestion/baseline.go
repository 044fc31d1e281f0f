package congestion

import "time"

const (
	// A floor is accepted after so many more rounds near it than not, over this long.
	// That outlasts drainPeriod, so a queue that a few flows keep is seen to empty.
	firstRounds, firstPeriod = 12, 32 * time.Millisecond
	// To replace a base that was accepted takes more: paths seldom change.
	laterRounds, laterPeriod = 128, time.Second
)

// baseline finds the round trip of the empty path.
//
// The least round trip so far will not do. A flow that starts behind a standing
// queue would take the queue for distance, aim above everyone else, and starve
// them. So a round trip over the target counts as queue until it has proved to be a
// floor: one that samples keep returning to, and never fall well below.
type baseline struct {
	// base is 0 while none is accepted.
	base time.Duration
	// floor is the least sample since the queue was last empty, or 0. It has stood since floorAt.
	floor, floorAt time.Duration
	// floorRounds is how many more rounds have been near the floor than not.
	floorRounds int32
}

// empty returns the round trip up to which there is taken to be no queue.
func (b *baseline) empty(target time.Duration) time.Duration { return max(target, b.base+b.base/8) }

// observe takes the fastest sample of a round, and reports whether a floor has
// just become the base.
func (b *baseline) observe(now, sample, target time.Duration) (accepted bool) {
	if sample > target && sample < b.base-b.base/8 {
		b.base = 0
	}
	if sample <= b.empty(target) {
		if b.floor = 0; b.base == 0 || sample < b.base {
			b.base = sample
		}
		return false
	}

	if b.floor == 0 || sample < b.floor-b.floor/8 {
		b.floor, b.floorAt, b.floorRounds = sample, now, 0
	}
	if b.floor = min(b.floor, sample); sample > b.floor+b.floor/8 {
		b.floorRounds = max(b.floorRounds-1, 0)
		return false
	}
	b.floorRounds = min(b.floorRounds+1, laterRounds)
	rounds, period := int32(firstRounds), firstPeriod
	if b.base != 0 {
		rounds, period = laterRounds, laterPeriod
	}
	if b.floorRounds < rounds || now-b.floorAt < period {
		return false
	}
	b.base, b.floor = b.floor, 0
	return true
}
