package scenario

import (
	"slices"
	"time"

	"github.com/xroce/xroce/verbs/congestion"
)

const (
	// Tick is the resolution of a Trace's progress.
	Tick = 5 * time.Millisecond
	// QueueTick is that of its queue.
	QueueTick = 100 * time.Microsecond
)

// A Trace is the course of a scenario. Its methods take times since the start,
// in multiples of Tick.
type Trace struct {
	// Queue is the depth in bytes at the first host's port, every QueueTick.
	Queue  []int
	points []point
}

// A point is the progress at the end of a tick. On a real clock it comes a little late.
type point struct {
	at time.Duration
	// wire is the bytes through the first host's port, and flows those that each has completed.
	wire  int
	flows []int
}

// Record runs flows for a time. Before each tick it calls change, if that is set,
// which may close flows or wake idle ones.
func Record(n Network, flows Flows, length time.Duration, change func(at time.Duration)) *Trace {
	receiver, t := n.Hosts()[0], new(Trace)
	receiver.SampleQueue(QueueTick)
	start := n.Now()
	for at := time.Duration(0); ; at += Tick {
		p := point{wire: int(receiver.PortStats().Bytes), at: n.Now()}
		for _, f := range flows {
			p.flows = append(p.flows, f.Bytes)
		}
		if t.points = append(t.points, p); at >= length {
			break
		}
		if change != nil {
			change(at)
		}
		n.Run(start+at+Tick-n.Now(), flows.Step)
	}
	t.Queue = receiver.QueueSamples()
	receiver.SampleQueue(0)
	return t
}

// Length returns how long the trace is.
func (t *Trace) Length() time.Duration { return time.Duration(len(t.points)-1) * Tick }

func (t *Trace) between(from, to time.Duration) (first, last *point, elapsed time.Duration) {
	first, last = &t.points[from/Tick], &t.points[to/Tick]
	return first, last, max(last.at-first.at, 1)
}

// Wire returns the rate through the first host's port.
func (t *Trace) Wire(from, to time.Duration) congestion.Rate {
	first, last, elapsed := t.between(from, to)
	return congestion.RateOf(last.wire-first.wire, elapsed)
}

// Goodputs returns the rate of each flow's completed payload.
func (t *Trace) Goodputs(from, to time.Duration) []congestion.Rate {
	first, last, elapsed := t.between(from, to)
	rates := make([]congestion.Rate, len(first.flows))
	for i := range rates {
		rates[i] = congestion.RateOf(last.flows[i]-first.flows[i], elapsed)
	}
	return rates
}

// Goodput returns the sum of Goodputs.
func (t *Trace) Goodput(from, to time.Duration) (sum congestion.Rate) {
	for _, rate := range t.Goodputs(from, to) {
		sum += rate
	}
	return sum
}

// QueuePercentile returns the depth that a fraction of the samples from a time on do not exceed.
func (t *Trace) QueuePercentile(from time.Duration, fraction float64) int {
	depths := slices.Sorted(slices.Values(t.Queue[from/QueueTick:]))
	return depths[int(fraction*float64(len(depths)-1))]
}

// Fairness is Jain's index: 1 if all rates are equal, and 1/n if one flow has everything.
func Fairness(rates []congestion.Rate) float64 {
	var sum, squares float64
	for _, rate := range rates {
		sum += float64(rate)
		squares += float64(rate) * float64(rate)
	}
	if sum == 0 {
		return 0
	}
	return sum * sum / squares / float64(len(rates))
}
