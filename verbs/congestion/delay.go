package congestion

import (
	"cmp"
	"math"
	"time"
)

// Delay is a window-based controller in the manner of Swift (Kumar et al., SIGCOMM
// 2020). It needs nothing from switches or the peer, though it heeds CNPs. A zero
// field takes its default.
//
// As in Swift, the delay that a flow aims for rises as its window falls. Here that
// curve alone settles the shares: each flow moves its window towards
//
//	MaxWindow / (1 + queue/Scale)⁴
//
// and flows that see the same queue so reach the same window, however many they are.
//
// It decides once per round trip, by the fastest answer in it. A queue delays every
// packet; a host that was busy for a moment delays only some.
type Delay struct {
	// Target is the round trip up to which there is taken to be no queue. A longer
	// path is measured. The default is 400 µs, which covers the jitter of software, or
	// on a slow host the time that it takes to make a window of packets.
	Target time.Duration
	// Scale is the queue at which the window is a sixteenth of the most. Half the
	// path's round trip is used if that is longer. The default is 500 µs, or that same time.
	Scale time.Duration
	// InitialWindow defaults to 8 packets, and MinWindow to 1/16. A window below one
	// packet is kept by pacing.
	InitialWindow, MinWindow float64
	// Unacknowledged governs what draws no ACKs, and so has no round trip: UC, UD and
	// READ responses.
	Unacknowledged DCQCN
}

// Algorithm returns the algorithm with these parameters.
func (p Delay) Algorithm() Algorithm {
	p.InitialWindow, p.MinWindow = positiveOr(p.InitialWindow, 8), positiveOr(p.MinWindow, 1.0/16)
	p.Target, p.Scale = positiveOr(p.Target, 400*time.Microsecond), positiveOr(p.Scale, 500*time.Microsecond)
	unacknowledged := p.Unacknowledged.withDefaults()
	return func(flow Flow) Controller {
		c := &delay{
			params: &p, maxWindow: float64(flow.MaxWindow), busyHostWindow: float32(flow.BusyHostWindow), ackedAt: -ackMemory, uncongestedRounds: slowStartRounds,
			unacknowledged: dcqcn{params: unacknowledged, packetBytes: int32(flow.PacketBytes)},
		}
		c.resize(p.InitialWindow)
		return c
	}
}

const (
	// gain is the part of the way to its goal that a window goes in a round. More
	// would ring, since the answer to a change takes a round and a half.
	gain = 1.0 / 8
	// A paced flow has few rounds, so its gain goes by time: all the way in this long.
	pacedGainTime, maxGain = 100 * time.Millisecond, 0.4

	// After probeRounds in a row with no sign of congestion there may be room. Growth
	// then doubles with each, up to half the window at slowStartRounds.
	probeRounds, slowStartRounds = 4, 7
	// Otherwise a round adds at most so many packets, or far fewer if a buffer may be
	// nearly full: there has been some loss, and a queue too short for the target.
	maxIncrease, nearlyFullIncrease, someLoss = 2, 0.05, 0.01

	markCut, lossCut, deepestCut = 0.9, 0.6, 0.25
	// heavyLoss is more than a link that is merely bad loses. It is judged over lossMemory packets.
	heavyLoss, lossMemory = 0.15, 256

	// A flow that has kept a queue for this long, and for so many round trips, lets
	// it empty for a moment, so that newcomers can measure the path.
	drainPeriod, drainTrips = 15 * time.Millisecond, 16
	// A smaller window than this would lose its share by draining.
	minDrainWindow = 2

	// ackMemory is how long after an ACK the window answers for CNPs.
	ackMemory = 250 * time.Millisecond
)

// A round ends with the answer to the first packet that was sent in it.
type round struct {
	// fastest is 0 until there is a sample.
	fastest                    time.Duration
	remaining, packets, losses int32
	// filled is set if the window was at least half used.
	marked, filled bool
	// wasUnsampled is set if the round before had no sample.
	wasUnsampled bool
}

type delay struct {
	params            *Delay
	limits            Limits
	window, maxWindow float64
	// carry is the fraction of a packet that whole windows have left over.
	carry, lossRate float32

	round
	baseline
	// previous is the sample of the round before, which ended at judgedAt.
	previous, judgedAt time.Duration
	ackedAt, emptyAt   time.Duration

	// uncongestedRounds counts those in a row, up to slowStartRounds.
	uncongestedRounds uint8
	// A drain holds drainTo of the window while draining is over 1, and then waits
	// a round. deepDrains are still to test a new base.
	draining, deepDrains uint8
	drainTo              float32
	busyHostWindow       float32

	unacknowledged dcqcn
}

func (c *delay) Limits(now time.Duration) Limits {
	if c.unacknowledged.current == 0 || now-c.ackedAt < ackMemory {
		return c.limits
	}
	return Limits{Window: c.limits.Window, Rate: c.unacknowledged.Limits(now).Rate}
}

func (c *delay) Sent(now time.Duration, bytes int) {
	if now-c.ackedAt >= ackMemory {
		c.unacknowledged.Sent(now, bytes)
	}
}

func (c *delay) Notified(now time.Duration) {
	if c.marked = true; now-c.ackedAt >= ackMemory {
		c.unacknowledged.Notified(now)
	}
}

func (c *delay) Lost(_ time.Duration, timedOut bool) {
	if c.losses++; timedOut {
		c.halve()
	}
}

// halve leaves a whole packet: with no round trip to go by, pacing would only hold
// up the next try.
func (c *delay) halve() {
	c.uncongestedRounds = 0
	c.resize(min(c.window, max(min(c.window/2, c.params.InitialWindow), 1)))
}

func (c *delay) Acked(now time.Duration, ack Ack) {
	c.ackedAt = now
	if ack.RoundTrip > 0 && (c.fastest == 0 || ack.RoundTrip < c.fastest) {
		c.fastest = ack.RoundTrip
	}
	c.filled = c.filled || 2*ack.InFlight >= c.limits.Window
	c.packets += int32(ack.Packets)
	if c.remaining -= int32(ack.Packets); c.remaining > 0 {
		return
	}
	if c.fastest == 0 {
		c.judgeUnsampled()
	} else {
		if c.observe(now, c.fastest, c.params.Target) {
			c.window, c.deepDrains = max(c.window, 1), 2
		}
		if c.steady() {
			c.emptyAt = now
		} else {
			c.judge(now)
		}
		c.previous, c.judgedAt = c.fastest, now
	}
	c.round = round{remaining: int32(ack.InFlight-ack.Packets) + 1, wasUnsampled: c.fastest == 0}
}

// steady is true of nearly every round on an uncongested path.
func (c *delay) steady() bool {
	return c.uncongestedRounds == slowStartRounds && c.floor == 0 && c.draining == 0 && !c.marked && c.losses == 0 && c.lossRate == 0 &&
		(!c.filled || c.window == c.maxWindow)
}

// judgeUnsampled ends a round in which everything was resent. That is overflow, unless
// the path was last seen empty or the QP is still going back over the same loss.
func (c *delay) judgeUnsampled() {
	if (c.previous == 0 || c.floor != 0) && (c.losses > 0 || !c.wasUnsampled) {
		c.halve()
	}
}

func (c *delay) judge(now time.Duration) {
	queue := max(c.fastest-c.empty(c.params.Target), 0)
	if queue > 0 && c.uncongestedRounds >= probeRounds && c.base != 0 && !c.marked && c.losses == 0 {
		// A single slow round is what a descheduled peer looks like.
		c.uncongestedRounds = probeRounds - 1
		return
	}
	cut := c.cutForSignals()
	nearlyFull := queue == 0 && c.lossRate > someLoss && c.hasSomeQueue()
	if queue > 0 || cut < 1 || nearlyFull {
		c.uncongestedRounds = 0
	} else {
		c.uncongestedRounds = min(c.uncongestedRounds+1, slowStartRounds)
	}

	factor := c.towardsGoal(now, queue)
	if c.uncongestedRounds >= probeRounds {
		factor = max(factor, 1+0.5/float64(int(1)<<(slowStartRounds-c.uncongestedRounds)))
	}
	if c.lossRate == 0 {
		factor = max(factor, min(float64(c.busyHostWindow)/c.window, 1+min(0.5, maxIncrease/c.window)))
	}
	if nearlyFull {
		factor = min(factor, 1+nearlyFullIncrease/max(c.window, 1))
	}
	if wasDraining := c.planDrain(now, queue); wasDraining || cut < 1 || !c.filled {
		factor = min(factor, cut)
	}
	c.resize(c.window * factor)
}

// towardsGoal is linear in the queue, so that noise in the samples averages out.
func (c *delay) towardsGoal(now, queue time.Duration) (factor float64) {
	g := gain
	if c.window < 1 {
		g = min(max(float64(now-c.judgedAt)/float64(pacedGainTime), gain), maxGain)
	}
	excess := (c.scale()+float64(queue))/(c.scale()+c.goalQueue()) - 1
	emptying := min(float64(c.base)/float64(c.fastest), 0.9) // Any deeper would idle the link.
	return min(max(1-4*g*excess, emptying, deepestCut), 1+min(2*g, maxIncrease/c.window))
}

func (c *delay) scale() float64 { return float64(max(c.params.Scale, c.base/2)) }

// goalQueue returns the queue at which the window is where it should be.
func (c *delay) goalQueue() float64 {
	return c.scale() * (math.Sqrt(math.Sqrt(c.maxWindow/c.window)) - 1)
}

// cutForSignals returns what the round's CNPs and losses leave of the window. A
// loss with no queue before it is the link's fault, and slowing down would not help.
func (c *delay) cutForSignals() float64 {
	packets := float32(max(c.packets, 1))
	c.lossRate += min(packets/lossMemory, 1) * (min(float32(c.losses)/packets, 1) - c.lossRate)
	if c.lossRate < 0.001 {
		c.lossRate = 0
	}
	switch {
	case c.losses > 0 && c.lossRate > heavyLoss:
		return lossCut
	case c.losses > 0 && c.hasSomeQueue():
		return max(float64(c.base)/float64(c.fastest), lossCut)
	case c.marked:
		return markCut
	default:
		return 1
	}
}

// hasSomeQueue is more sensitive than the target, which a shallow buffer never reaches.
func (c *delay) hasSomeQueue() bool {
	return c.base != 0 && c.fastest > c.base+c.empty(c.params.Target)/4
}

// planDrain reports whether the round's sample, or the next, is that of a drain.
func (c *delay) planDrain(now, queue time.Duration) (draining bool) {
	// Draining alone would empty nothing, so a flow joins in when it sees the delay fall.
	period, waited := max(drainPeriod, drainTrips*c.fastest), now-c.emptyAt
	due := queue > 0 && waited > period || c.fastest < c.previous*7/10 && waited > period/4 && c.uncongestedRounds < probeRounds
	if queue == 0 {
		c.emptyAt = now
	}
	switch {
	case c.draining > 0:
		if c.draining--; queue == 0 {
			c.draining = min(c.draining, 1)
		}
	case due && c.window >= minDrainWindow && c.window > float64(c.busyHostWindow)+1:
		c.draining, c.emptyAt = 3, now
		if c.drainTo = max(0.75*float32(c.base)/float32(c.fastest), 0.25); c.deepDrains > 0 {
			c.drainTo = 0.125
			c.deepDrains--
		}
	default:
		return false
	}
	return true
}

func (c *delay) resize(window float64) {
	c.window = min(max(window, c.params.MinWindow), c.maxWindow)
	if window = c.window; c.draining > 1 {
		window *= float64(c.drainTo)
	}
	if window >= 1 {
		whole, fraction := math.Modf(window + float64(c.carry))
		c.limits, c.carry = Limits{Window: int(whole)}, float32(fraction)
		// The packets of a burst queue behind each other, which would pass for congestion.
		path := cmp.Or(c.base, c.floor)
		if path != 0 && c.uncongestedRounds < probeRounds || path > c.params.Target && window < c.maxWindow {
			c.limits.Rate, c.limits.RequestsOnly = c.rate(1.25*window, path), true
		}
		return
	}
	// Pacing by the last sample alone would have a crowd of flows swing together.
	goal := float64(c.empty(c.params.Target)) + c.goalQueue()
	roundTrip := time.Duration(0.7*goal + 0.3*float64(c.fastest))
	c.limits = Limits{Window: 1, Rate: c.rate(window, roundTrip), RequestsOnly: true}
}

func (c *delay) rate(window float64, roundTrip time.Duration) Rate {
	return max(Rate(window*float64(RateOf(int(c.unacknowledged.packetBytes), roundTrip))), 1)
}
