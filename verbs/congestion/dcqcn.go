package congestion

import (
	"cmp"
	"math"
	"time"
)

// DCQCN is the rate-based controller of Zhu et al., "Congestion Control for
// Large-Scale RDMA Deployments" (SIGCOMM 2015). It needs switches that mark, and a peer
// that answers marks with CNPs (RoCEv2 A17.9.3).
//
// A zero field takes its default. The defaults are for round trips of tens to
// hundreds of microseconds and rates of a few Gbit/s; the paper's are for 40
// Gbit/s in hardware.
type DCQCN struct {
	// LineRate is the most that a QP is taken to send at. A QP starts unpaced, and
	// is again when it has climbed back to this. The default is 25 Gbit/s.
	LineRate Rate
	// MinRate defaults to 1 Mbit/s.
	MinRate Rate
	// Gain is g, the weight of each period in α. The default is 1/64, the paper's 1/256.
	Gain float64
	// AlphaPeriod is K: α decays after each such time without a CNP. The default is
	// 1 ms, the paper's 55 µs.
	AlphaPeriod time.Duration
	// CutInterval is the least time between two cuts, as NVIDIA's devices have it.
	// The default is the QP's round trip, and at least AlphaPeriod/2.
	CutInterval time.Duration
	// IncreasePeriod and IncreaseBytes each bring a step of increase. The defaults
	// are 1 ms and 250 kB, the paper's 55 µs and 10 MB.
	IncreasePeriod time.Duration
	IncreaseBytes  int
	// FastRecoverySteps is F. The default is 2, the paper's 5.
	FastRecoverySteps int
	// AdditiveIncrease and HyperIncrease are R_AI and R_HAI. The defaults are 15 and
	// 50 Mbit/s; the paper's R_AI is 40.
	AdditiveIncrease, HyperIncrease Rate
}

func (p DCQCN) withDefaults() *DCQCN {
	return &DCQCN{
		LineRate:          cmp.Or(p.LineRate, 25*Gbps),
		MinRate:           cmp.Or(p.MinRate, Mbps),
		Gain:              min(positiveOr(p.Gain, 1.0/64), 1),
		AlphaPeriod:       positiveOr(p.AlphaPeriod, time.Millisecond),
		CutInterval:       p.CutInterval,
		IncreasePeriod:    positiveOr(p.IncreasePeriod, time.Millisecond),
		IncreaseBytes:     positiveOr(p.IncreaseBytes, 250e3),
		FastRecoverySteps: positiveOr(p.FastRecoverySteps, 2),
		AdditiveIncrease:  cmp.Or(p.AdditiveIncrease, 15*Mbps),
		HyperIncrease:     cmp.Or(p.HyperIncrease, 50*Mbps),
	}
}

func positiveOr[T ~int | ~int64 | ~float64](value, otherwise T) T {
	if value > 0 {
		return value
	}
	return otherwise
}

// Algorithm returns the algorithm with these parameters.
func (p DCQCN) Algorithm() Algorithm {
	params := p.withDefaults()
	return func(flow Flow) Controller {
		return &windowedDCQCN{
			dcqcn:  dcqcn{params: params, packetBytes: int32(flow.PacketBytes)},
			window: initialWindow, maxWindow: flow.MaxWindow,
		}
	}
}

// windowedDCQCN bounds what is in flight, like the "DCQCN+win" of Li et al., "HPCC"
// (SIGCOMM 2019). With a rate alone, flows that start together fill the buffer before
// the first CNP, and so do flows whose CNPs come late.
type windowedDCQCN struct {
	dcqcn
	// window doubles each round trip while the QP is unpaced.
	window, maxWindow int
	minRoundTrip      time.Duration
}

func (c *windowedDCQCN) Limits(now time.Duration) Limits {
	limits := c.dcqcn.Limits(now)
	if limits.Rate != 0 {
		// The rate fills this only behind a queue of two AlphaPeriods.
		packets := (c.minRoundTrip + 2*c.params.AlphaPeriod) / max(limits.Rate.Time(int(c.packetBytes)), 1)
		c.window = min(int(packets)+1, c.maxWindow)
	}
	limits.Window = c.window
	return limits
}

func (c *windowedDCQCN) Acked(now time.Duration, ack Ack) {
	c.dcqcn.Acked(now, ack)
	if ack.RoundTrip > 0 {
		c.minRoundTrip = min(cmp.Or(c.minRoundTrip, ack.RoundTrip), ack.RoundTrip)
	}
	if 2*ack.InFlight >= c.window {
		c.window = min(c.window+ack.Packets, c.maxWindow)
	}
}

// maxCatchUp bounds the work for timer periods that passed while a QP was idle.
const maxCatchUp = 64

// dcqcn runs its timers when it is next asked, and so needs none.
type dcqcn struct {
	params *DCQCN
	// current is R_C, or 0 while the QP is unpaced; target is R_T.
	current, target Rate
	alpha           float64
	// roundTrip and inFlight are those of the last ACK.
	roundTrip             time.Duration
	inFlight, packetBytes int32

	cutAt, notifiedAt, stepAt time.Duration
	timeSteps, byteSteps      int32
	// bytes counts towards the next step or, while unpaced, those sent since stepAt.
	bytes int
}

func (c *dcqcn) Limits(now time.Duration) Limits {
	if c.current != 0 {
		c.runTimer(now)
	}
	return Limits{Rate: c.current}
}

func (c *dcqcn) runTimer(now time.Duration) {
	period := c.stretch(c.params.IncreasePeriod)
	c.stepAt = max(c.stepAt, now-maxCatchUp*period)
	for c.current != 0 && now-c.stepAt >= period {
		c.stepAt += period
		c.timeSteps++
		c.increase()
	}
}

// stretch lengthens a period for a slow QP. Between two of its packets no CNP can
// come, and that silence must not pass for room.
func (c *dcqcn) stretch(period time.Duration) time.Duration {
	return min(max(period, c.current.Time(2*int(c.packetBytes))), 3*period)
}

func (c *dcqcn) Sent(now time.Duration, bytes int) {
	if c.current == 0 && now-c.stepAt > 8*c.params.AlphaPeriod {
		c.stepAt, c.bytes = now, 0
	}
	for c.bytes += bytes; c.current != 0 && c.bytes >= c.params.IncreaseBytes; {
		c.bytes -= c.params.IncreaseBytes
		c.byteSteps++
		c.increase()
	}
}

func (c *dcqcn) increase() {
	p := c.params
	switch recovery := int32(p.FastRecoverySteps); {
	case min(c.timeSteps, c.byteSteps) > recovery:
		c.target += p.HyperIncrease * Rate(min(c.timeSteps, c.byteSteps)-recovery)
	case max(c.timeSteps, c.byteSteps) > recovery:
		c.target += p.AdditiveIncrease
	}
	if c.current = (c.current + c.target + 1) / 2; c.current >= p.LineRate {
		c.current, c.bytes = 0, 0
	}
}

func (c *dcqcn) Acked(_ time.Duration, ack Ack) {
	if ack.RoundTrip > 0 {
		c.roundTrip, c.inFlight = ack.RoundTrip, int32(ack.InFlight)
	}
}

func (c *dcqcn) Notified(now time.Duration) {
	p := c.params
	if c.runTimer(now); c.current == 0 {
		// Software seldom reaches the line rate, so start from what the QP did send.
		sending := RateOf(c.bytes, max(now-c.stepAt, p.AlphaPeriod/4))
		c.current, c.alpha = max(min(sending, p.LineRate), p.MinRate), 1
	} else {
		quietPeriods := (now - c.notifiedAt) / p.AlphaPeriod
		c.alpha *= math.Pow(1-p.Gain, float64(quietPeriods))
		if c.notifiedAt = now; now-c.cutAt < positiveOr(p.CutInterval, max(c.roundTrip, p.AlphaPeriod/2)) {
			c.stepAt = now
			return
		}
	}
	if c.roundTrip > 0 {
		// A rate above what the window lets through would take many cuts to bite.
		c.current = min(c.current, RateOf(int(c.inFlight+1)*int(c.packetBytes), c.roundTrip))
	}
	c.target = max(c.current, p.MinRate)
	c.current = max(Rate(float64(c.current)*(1-c.alpha/2)), p.MinRate)
	c.alpha += p.Gain * (1 - c.alpha)
	c.cutAt, c.notifiedAt, c.stepAt = now, now, now
	c.timeSteps, c.byteSteps, c.bytes = 0, 0, 0
}

// Lost takes a timeout for congestion that no CNP could report.
func (c *dcqcn) Lost(now time.Duration, timedOut bool) {
	if timedOut && c.current != 0 {
		c.Notified(now)
	}
}
