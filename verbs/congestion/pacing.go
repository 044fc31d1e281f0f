package congestion

import (
	"math"
	"time"
)

const (
	// These are BBR's gains for pacing, as it probes and as it drains.
	pacingGain, drainGain = 1.25, 0.75
	// sampleWeight is the part that the last sample has in pacing a window below one packet.
	// The target has the rest, or a crowd of flows would swing together.
	sampleWeight = 0.2
)

// resize sets the window, and the limits that follow from it and from the phase.
func (c *delay) resize(window float64) {
	c.window = min(max(window, c.params.MinWindow), float64(c.maxWindow))
	whole, fraction := math.Modf(c.window + float64(c.carry))
	c.limits, c.carry = Limits{Window: max(int(whole), 1)}, float32(fraction)
	switch {
	case c.probing():
		c.limits.Window = max(c.limits.Window/probeDivisor, 2)
		c.pace(float64(probeDivisor * c.rivals))
	case c.phase == draining:
		c.pace(c.drainingTrip())
	case c.window < 1:
		c.pace(c.crowdTrip())
	case c.competing():
		c.pace(float64(c.rivals) / rivalry)
	case c.phase == refilling:
		c.pace(float64(c.before))
	case c.slowStart && c.floor > c.params.Target:
		c.pace(float64(c.floor) / 2)
	case c.roundTrip > c.params.Target:
		// The packets of a burst queue behind each other, which would pass for congestion.
		c.pace(float64(max(c.floor, c.path)) / pacingGain)
	}
}

func (c *delay) crowdTrip() float64 {
	target := c.target()
	return target + sampleWeight*(float64(c.roundTrip)-target)
}

// drainingTrip slows the flow down, and ever more if the queue does not give way. It leaves
// enough packets to see that by.
func (c *delay) drainingTrip() float64 {
	length := float64(drainLength(c.before))
	trip, grace := max(float64(c.before), c.target())/deepestCut, length/2
	if c.window < 1 {
		trip, grace = c.crowdTrip()/drainGain, 3*length/2
	}
	trip *= max(float64(c.ackedAt-c.since)/grace, 1)
	return min(trip, c.window*float64(max(drainTime, 2*c.before)))
}

// pace spreads the window over a time.
func (c *delay) pace(over float64) {
	rate := c.window * float64(c.unacknowledged.packetBytes) * 8 * float64(time.Second) / max(over, 1)
	c.limits.Rate, c.limits.RequestsOnly = Rate(min(max(rate, 1), math.MaxInt64/2)), true
}
