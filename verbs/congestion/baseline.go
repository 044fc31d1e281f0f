package congestion

import "time"

const (
	// A floor is believed after so many more rounds near it than not, over this long.
	// That outlasts drainPeriod, so a queue that a few flows keep is seen to empty.
	firstEvidence, firstPatience = 12, 32 * time.Millisecond
	// To replace a base that was believed takes more: paths seldom change.
	laterEvidence, laterPatience = 128, time.Second
)

// baseline finds the round trip of the empty path.
//
// The least round trip so far will not do. A flow that starts behind a standing
// queue would take the queue for distance, aim above everyone else, and starve
// them. So a round trip over the target counts as queue until it has proved to be a
// floor: one that samples keep returning to, and never fall well below.
type baseline struct {
	// base is 0 while none is believed.
	base time.Duration
	// floor is the least sample since the queue was last empty, or 0. It has stood since floorAt.
	floor, floorAt time.Duration
	evidence       int32
}

// empty returns the round trip up to which there is taken to be no queue.
func (b *baseline) empty(target time.Duration) time.Duration { return max(target, b.base+b.base/8) }

// observe takes the fastest sample of a round, and reports whether a floor has
// just become the base.
func (b *baseline) observe(now, sample, target time.Duration) (believed bool) {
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
		b.floor, b.floorAt, b.evidence = sample, now, 0
	}
	if b.floor = min(b.floor, sample); sample > b.floor+b.floor/8 {
		b.evidence = max(b.evidence-1, 0)
		return false
	}
	b.evidence = min(b.evidence+1, laterEvidence)
	evidence, patience := int32(firstEvidence), firstPatience
	if b.base != 0 {
		evidence, patience = laterEvidence, laterPatience
	}
	if b.evidence < evidence || now-b.floorAt < patience {
		return false
	}
	b.base, b.floor = b.floor, 0
	return true
}
