package congestion

import (
	"math"
	"time"
)

// Delay is Swift (Kumar et al., SIGCOMM 2020), with the floor of its target measured
// as BBR does. It needs nothing from switches or the peer, though it heeds CNPs. A
// zero field takes its default.
//
// Each flow moves its window so that the round trip becomes
//
//	Target + Scale × √(8/window)
//
// and flows that see the same queue so reach the same window, however many they are.
// They yield to other traffic, unless it keeps a longer queue than they ever would, or Compete is set.
//
// It decides once per round trip, by the fastest answer in it. A queue delays every
// packet; a host that was busy for a moment delays only some.
type Delay struct {
	// Target is the round trip up to which there is taken to be no queue. A longer
	// path is measured. The default is 400 µs, which covers the jitter of software.
	Target time.Duration
	// Scale is the queue at which the window is 8 packets. Half the path's round trip
	// is used if that is longer. The default is 500 µs.
	Scale time.Duration
	// InitialWindow defaults to 8 packets, and MinWindow to 1/16. A window below one
	// packet is kept by pacing.
	InitialWindow, MinWindow float64
	// Compete makes a flow compete with traffic that keeps a short queue too: from about a
	// millisecond, in place of six. It then takes a crowd of its own kind for such traffic,
	// so an incast of more than about ten flows can fill the buffer.
	Compete bool
	// Unacknowledged governs what draws no ACKs, and so has no round trip: UC, UD and
	// READ responses.
	Unacknowledged DCQCN
}

// Algorithm returns the algorithm with these parameters.
func (p Delay) Algorithm() Algorithm {
	p.InitialWindow, p.MinWindow = positiveOr(p.InitialWindow, initialWindow), positiveOr(p.MinWindow, 1.0/16)
	p.Target, p.Scale = positiveOr(p.Target, 400*time.Microsecond), positiveOr(p.Scale, 500*time.Microsecond)
	unacknowledged := p.Unacknowledged.withDefaults()
	return func(flow Flow) Controller {
		c := &delay{
			params: &p, maxWindow: float32(flow.MaxWindow), ackedAt: -ackMemory, slowStart: true,
			unacknowledged: dcqcn{params: unacknowledged, packetBytes: int32(flow.PacketBytes)},
		}
		c.resize(p.InitialWindow)
		return c
	}
}

const (
	initialWindow = 8
	// gain is Swift's β, halved because the window also grows in proportion, as in
	// Poseidon (Wang et al., NSDI 2023), and would else ring.
	gain = 0.4
	// deepestCut is Swift's max_mdf, and markCut the answer to ECN of RFC 8511.
	deepestCut, markCut = 0.5, 0.85
	// Loss above heavyLoss is congestion even with no queue, as for BBR's detection of
	// policers. It is judged over lossMemory packets or standingTrips rounds.
	heavyLoss, lossMemory = 0.15, 1024
	// ackMemory is how long after an ACK the window answers for CNPs.
	ackMemory = 250 * time.Millisecond
)

// A round ends with the answer to the first packet that was sent in it.
type round struct {
	// fastest is 0 until there is a sample. silence is the longest time between two ACKs.
	fastest, silence           time.Duration
	remaining, packets, losses int32
	// filled is set if the window was at least half used.
	marked, filled bool
}

type delay struct {
	params *Delay
	limits Limits
	window float64
	// carry is the fraction of a packet that whole windows have left over.
	maxWindow, carry, lossRate float32
	slowStart                  bool
	// alert counts down the rounds, since the last queue, in which every sample is believed.
	alert uint8

	round
	baseline
	contest
	// roundTrip is the rounds' sample. Unless alert, it rises by only a quarter each round:
	// a peer that has lost its CPU makes a few slow rounds, and a queue many.
	roundTrip time.Duration
	ackedAt   time.Duration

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
	c.marked = true
	if now-c.ackedAt >= ackMemory {
		c.unacknowledged.Notified(now)
	}
}

// Lost leaves a whole packet after a timeout: with no round trip to go by, pacing would
// only hold up the next try.
func (c *delay) Lost(_ time.Duration, timedOut bool) {
	c.losses++
	if c.presumed && c.window < initialWindow*initialWindow { // It may have been a full buffer.
		c.accept(0, false)
	}
	switch {
	case !timedOut:
	case c.floor == 0 && !c.competing():
		c.resize(min(c.window, 1))
	default:
		c.resize(min(c.window, max(c.window*deepestCut, 1)))
	}
}

func (c *delay) Acked(now time.Duration, ack Ack) {
	c.silence = max(c.silence, now-c.ackedAt)
	c.ackedAt = now
	filled := 2*ack.InFlight >= c.limits.Window
	if ack.RoundTrip > 0 {
		c.sample(ack.RoundTrip)
		if c.slowStart && filled && ack.RoundTrip <= c.unqueued() {
			c.resize(c.window + min(float64(ack.Packets), c.window))
		}
	}
	c.filled = c.filled || filled
	c.packets += int32(ack.Packets)
	c.remaining -= int32(ack.Packets)
	if c.remaining <= 0 {
		c.endRound(now)
		c.round = round{remaining: int32(ack.InFlight-ack.Packets) + 1}
	}
}

func (c *delay) sample(roundTrip time.Duration) {
	if c.path == 0 && c.losses == 0 && c.lossRate == 0 && roundTrip > c.longestQueue() {
		c.accept(roundTrip, true)
	}
	c.lower(roundTrip, c.params.Target)
	if c.fastest == 0 || roundTrip < c.fastest {
		c.fastest = roundTrip
	}
}

func (c *delay) endRound(now time.Duration) {
	factor := 1.0
	if c.fastest != 0 && !c.stalled() {
		c.follow()
		// What a flow sees while it holds back is no sign of room.
		heldBack := c.phase != cruising || c.probing()
		c.survey(now)
		if factor = c.towardsTarget(); heldBack {
			factor = min(factor, 1)
		}
	}
	if cut := c.cutForSignals(); cut < 1 {
		// Below one packet, only the target keeps the flows' windows alike.
		if c.losses > 0 || c.window >= 1 {
			factor = min(factor, 1)
		}
		factor, c.slowStart = max(factor*cut, deepestCut), false
	}
	switch {
	case c.competing() && c.lossRate <= heavyLoss:
		factor = max(factor, c.params.InitialWindow/c.window)
	case c.lossRate > heavyLoss/2 && c.alert == 0 && c.roundTrip <= c.bare() && !c.marked: // It takes a queue to keep a flow under one packet.
		factor = max(factor, min(1/c.window, 1+gain))
	}
	c.resize(c.window * factor)
}

// stalled reports whether the round was slow because a host had lost its CPU. Many packets
// are then answered at once, after a silence, while a bottleneck would have spread them out.
// BBR allows for the same, as ACK aggregation.
func (c *delay) stalled() bool {
	return c.packets >= 4*initialWindow && c.fastest > c.unqueued() && c.fastest-c.silence < c.params.Target/2 && !c.competing()
}

func (c *delay) follow() {
	if c.roundTrip == 0 || c.alert > 0 {
		c.roundTrip = c.fastest
	}
	c.roundTrip = min(c.fastest, c.roundTrip+c.roundTrip/4+1)
	if c.roundTrip > c.empty(c.params.Target) {
		c.alert = standingTrips
	} else if c.alert > 0 && c.phase == cruising {
		c.alert--
	}
	// A queue that has gone for some rounds may have left much room, as for Copa's velocity.
	if c.alert == standingTrips-2*drainTrips && c.lossRate == 0 && c.floor <= c.params.Target {
		c.slowStart = true
	}
}

// survey finds out how much of the round trip is path, and how much is other traffic.
func (c *delay) survey(now time.Duration) {
	p := c.params
	// A shorter queue than bound could be that of many flows of this kind.
	empty, bound, patience := c.empty(p.Target), c.longestQueue(), drainSpacing*drainTime
	if p.Compete {
		empty, bound, patience = p.Target, p.Target+p.Scale, drainTime
	}
	switch {
	case c.competing():
		if c.compete(now, c.fastest, empty); !c.competing() {
			c.window = p.InitialWindow
		}
		c.rest(now)
		return
	case c.watch(now, c.fastest, bound, patience) && (p.Compete || c.floor != 0 || !near(c.mean, c.path)),
		p.Compete && c.phase == draining && now-c.since > patience:
		c.enter(now, c.mean)
		c.rest(now)
	case c.marked && c.floor <= p.Target: // Marks tell a newcomer that this is a queue.
		c.rest(now)
		return
	case !c.observe(now, c.fastest, p.Target, time.Duration(c.target()*gain)):
		return
	default:
		c.accept(c.lowest, false)
	}
	c.window, c.slowStart = max(c.window, p.InitialWindow), true
}

// unqueued returns the round trip up to which the flow's own packets have not begun to queue.
func (c *delay) unqueued() time.Duration { return max(c.empty(c.params.Target), withJitter(c.rivals)) }

// longestQueue returns the longest round trip that flows of this kind make.
func (c *delay) longestQueue() time.Duration { return time.Duration(c.targetAt(c.params.MinWindow)) }

func (c *delay) targetAt(window float64) float64 {
	scale := max(c.params.Scale, c.floor/2)
	return float64(c.empty(c.params.Target)) + float64(scale)*math.Sqrt(initialWindow/window)
}

func (c *delay) target() float64 {
	return max(c.targetAt(c.window), float64(c.params.Target+rivalry*c.rivals))
}

// towardsTarget returns the factor by which the round's delay changes the window.
func (c *delay) towardsTarget() float64 {
	if c.slowStart && c.roundTrip <= c.unqueued() {
		return 1
	}
	c.slowStart = false
	target, roundTrip, step := c.target(), float64(c.roundTrip), gain
	if c.competing() {
		step = weight(c.roundTrip)
	} else if c.window < 1 && roundTrip < 2*target {
		step *= gain // Its samples are several round trips apart.
	}
	switch {
	case roundTrip > target:
		return 1 - step*(roundTrip-target)/roundTrip
	case !c.filled || float64(c.fastest) > target:
		return 1
	}
	// A buffer too shallow to reach the target shows only by its losses.
	room := float64(max(1-c.lossRate/heavyLoss, 0))
	return 1 + step*(target-roundTrip)/target*room*room
}

// cutForSignals returns what the round's CNPs and losses leave of the window. A loss takes
// away only what is queued, as in TCP Westwood, so one that is the link's fault costs nothing.
func (c *delay) cutForSignals() float64 {
	packets := float32(max(c.packets, 1))
	c.lossRate += min(max(packets/lossMemory, 1.0/standingTrips), 1) * (min(float32(c.losses)/packets, 1) - c.lossRate)
	if c.lossRate < 0.1/lossMemory {
		c.lossRate = 0
	}
	cut := 1.0
	if c.marked {
		cut = markCut
	}
	switch {
	case c.losses == 0:
		return cut
	case c.lossRate > heavyLoss, c.floor == 0 && !c.competing():
		return deepestCut
	case c.competing():
		return min(cut, 1-weight(c.roundTrip))
	}
	return min(cut, float64(c.bare())/float64(max(c.roundTrip, 1)))
}

// bare is more sensitive to a queue than the target, which a shallow buffer never reaches.
func (c *delay) bare() time.Duration { return max(withJitter(c.floor), c.floor+c.params.Target/4) }
