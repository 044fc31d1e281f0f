package fabric

import (
	"fmt"
	"time"

	"github.com/xroce/xroce/verbs/congestion"
)

// Limits on a Port.
const (
	MinRate       congestion.Rate = 1000
	MaxDelay                      = 10 * time.Second
	MaxQueueLimit                 = 1 << 30
	MaxRoutes                     = 16
)

// DefaultQueueLimit is the default of Port.QueueLimit.
const DefaultQueueLimit = 2 << 20

// Port says what becomes of the frames on their way out to one host. They wait
// in a queue, leave it at the rate, and then meet the faults and the delay. The
// zero value delivers every frame at once.
type Port struct {
	// Rate counts the bytes of frames, without preamble, gap or FCS. A port with
	// no rate has no queue.
	Rate congestion.Rate
	// QueueLimit is in bytes. A frame that would exceed it is dropped.
	QueueLimit int
	ECN        ECN
	PFC        PFC
	Delay      time.Duration
	Faults
	// Routes, if any, lead side by side to the queue.
	Routes []Route `json:",omitempty"`
}

// ECN marks ECN-capable packets as they leave the queue, by the bytes that wait
// behind them. The chance is 0 up to Min, climbs to Probability at Max, and is 1
// beyond. A Max of 0 marks nothing.
type ECN struct {
	Min, Max    int
	Probability float64
}

// PFC pauses a priority at the port's own host while its frames of that priority
// fill the switch: from more than XOff bytes until at most XOn. An XOff of 0
// pauses nothing. QueueLimit still applies, so leave room for what is under way.
//
// A frame's priority is that of its VLAN tag or, without one, the top three bits
// of its DSCP.
type PFC struct {
	XOff, XOn int
}

// Faults are the chances, from 0 to 1, of each thing befalling a frame. A
// reordered frame is held back for up to eight times the port's delay or its own
// time on the wire, whichever is longer. A corrupted one has one bit flipped.
type Faults struct {
	Loss, Duplicate, Reorder, Corrupt float64
}

// Check reports the first setting that makes no sense.
func (p Port) Check() error {
	for _, chance := range []struct {
		of    string
		value float64
	}{
		{"loss", p.Loss}, {"duplication", p.Duplicate}, {"reordering", p.Reorder},
		{"corruption", p.Corrupt}, {"marking", p.ECN.Probability},
	} {
		if !(chance.value >= 0 && chance.value <= 1) {
			return fmt.Errorf("a chance of %s of %v is out of range: use 0 to 1, or 0%% to 100%%", chance.of, chance.value)
		}
	}
	for _, route := range p.Routes {
		if err := (Port{Rate: route.Rate, Delay: route.Delay}).Check(); err != nil {
			return err
		}
	}
	switch {
	case len(p.Routes) > MaxRoutes:
		return fmt.Errorf("%d routes are too many: use up to %d", len(p.Routes), MaxRoutes)
	case p.Rate != 0 && p.Rate < MinRate:
		return fmt.Errorf("a rate of %v is too low: use at least %v", p.Rate, MinRate)
	case p.Delay < 0 || p.Delay > MaxDelay:
		return fmt.Errorf("a delay of %v is out of range: use 0 to %v", p.Delay, MaxDelay)
	case p.QueueLimit < 0 || p.QueueLimit > MaxQueueLimit:
		return fmt.Errorf("a queue limit of %d bytes is out of range: use up to %d", p.QueueLimit, MaxQueueLimit)
	case p.ECN.Min < 0 || p.ECN.Min > p.ECN.Max:
		return fmt.Errorf("ECN thresholds of %d and %d bytes are out of order: give the lower first", p.ECN.Min, p.ECN.Max)
	case p.PFC.XOn < 0 || p.PFC.XOn > p.PFC.XOff:
		return fmt.Errorf("PFC cannot pause at %d bytes and resume at %d: resume at fewer", p.PFC.XOff, p.PFC.XOn)
	}
	return nil
}

// Stats counts what has befallen the frames for one port's host.
type Stats struct {
	// Frames and Bytes have left the queue, whatever came of them next.
	Frames, Bytes uint64
	// Overflows found the queue full.
	Overflows                              uint64
	Marked                                 uint64
	Lost, Duplicated, Reordered, Corrupted uint64
	// Pauses counts the times that the host was told to stop.
	Pauses uint64
	// Depth is the bytes in the queue now, and PeakDepth the most so far.
	Depth, PeakDepth int
}

type port struct {
	Port
	Stats
	// The queue is empty at idleAt, plus idleFraction/Rate nanoseconds.
	idleAt       time.Duration
	idleFraction uint64
	ingress      [priorities]ingress
	routeIdleAt  [MaxRoutes]time.Duration

	sampleEvery, sampleAt time.Duration
	samples               []int
}

// transmit books the line for a frame, and returns when its last bit has left.
func (p *port) transmit(now time.Duration, bytes int) time.Duration {
	if p.idleAt < now {
		p.idleAt, p.idleFraction = now, 0
	}
	scaled := uint64(bytes)*8*uint64(time.Second) + p.idleFraction
	p.idleAt += time.Duration(scaled / uint64(p.Rate))
	p.idleFraction = scaled % uint64(p.Rate)
	return p.idleAt
}

func (p *port) grow(now time.Duration, bytes int) {
	p.sample(now)
	p.Depth += bytes
	p.PeakDepth = max(p.PeakDepth, p.Depth)
}

// sample records the depth for the instants before now.
func (p *port) sample(now time.Duration) {
	for ; p.sampleEvery > 0 && p.sampleAt < now; p.sampleAt += p.sampleEvery {
		p.samples = append(p.samples, p.Depth)
	}
}

func (e ECN) chance(depth int) float64 {
	switch {
	case e.Max == 0 || depth <= e.Min:
		return 0
	case depth > e.Max:
		return 1
	default:
		return e.Probability * float64(depth-e.Min) / float64(e.Max-e.Min)
	}
}
