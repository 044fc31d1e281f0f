package congestion

import "time"

const (
	// A flow that competes aims for a round trip of rivalry times what other traffic makes
	// alone, and so for half of the queue. It is BBR's window gain.
	rivalry = 2
	// While it probes, it keeps this part of its window.
	probeDivisor = 8
)

// contest is the competitive mode, after Copa's (Arun and Balakrishnan, NSDI 2018). It goes
// by mean round trips, since TCP sends in bursts and its queue is often empty for a moment.
type contest struct {
	// rivals is the round trip without this flow's packets, or 0 unless it competes.
	rivals time.Duration
	// mean is smoothed or, during a probe, is that of its samples so far.
	mean time.Duration
	// changedAt is when a probe last began or ended or, out of the contest, when mean was last short.
	changedAt time.Duration
	// queuedAt is when a sample last showed a queue.
	queuedAt time.Duration
	// samples is 0 except in a probe.
	samples int32
	// calm is set once the queue has stayed empty. A probe still runs to its end, for the others to see that too.
	calm bool
}

func (c *contest) competing() bool { return c.rivals != 0 }
func (c *contest) probing() bool   { return c.samples != 0 }

func (c *contest) enter(now, rivals time.Duration) {
	*c = contest{rivals: rivals, mean: rivals, changedAt: now, queuedAt: now}
}

// weight makes a round count by its length, so that the short ones of an empty moment do not prevail.
func weight(sample time.Duration) float64 { return min(float64(sample)/float64(drainTime/2), gain) }

func (c *contest) smooth(sample time.Duration) {
	c.mean += time.Duration(float64(sample-c.mean) * weight(sample))
}

// watch reports whether round trips have been above a bound for some time.
func (c *contest) watch(now, sample, bound, patience time.Duration) bool {
	c.smooth(sample)
	if c.mean <= bound || c.changedAt == 0 {
		c.changedAt = now
	}
	return now-c.changedAt > patience && sample > bound
}

// compete takes a round's sample, and leaves the contest once the queue stays empty.
func (c *contest) compete(now, sample, empty time.Duration) {
	if sample > empty {
		c.queuedAt = now
	} else if now-c.queuedAt > drainTime/3 {
		c.calm = true
	}
	if c.calm && !c.probing() {
		c.enter(now, 0)
		return
	}
	waited := now - c.changedAt
	if !c.probing() {
		c.smooth(sample)
		// A fall may be another flow's probe. Unless they probe together, each
		// takes the other for a rival.
		if period := drainSpacing * drainTime; waited > period || waited > period/2 && withJitter(sample) < c.mean {
			c.changedAt, c.mean, c.samples = now, c.rivals, 1
		}
		return
	}
	// The first round's packets were sent before the probe.
	if c.samples > 1 {
		c.mean += time.Duration(float64(sample-c.mean) * min(float64(sample)/float64(waited+1), 1))
	}
	c.samples++
	if c.samples > drainTrips && waited > drainTime {
		c.rivals, c.changedAt, c.samples = max(c.mean, c.rivals/2, 1), now, 0
	}
}
