package scenario

import (
	"cmp"
	"math"
	"time"

	"github.com/xroce/xroce/testenv/fabric"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/congestion"
)

var (
	// Bottleneck is slow enough that two cores are not the limit.
	Bottleneck = Link{Rate: congestion.Gbps, QueueLimit: 2 << 20, Delay: 10 * time.Microsecond}
	// Marking is the Bottleneck with ECN.
	Marking = Link{
		Rate: Bottleneck.Rate, QueueLimit: Bottleneck.QueueLimit, Delay: Bottleneck.Delay,
		ECN: fabric.ECN{Min: 40e3, Max: 400e3, Probability: 0.5},
	}
)

// Lossy returns a link with a round trip of 1 ms that loses frames both ways.
func Lossy(loss float64) Link {
	return Link{Rate: congestion.Gbps, Delay: 500 * time.Microsecond, Faults: fabric.Faults{Loss: loss}}
}

// Small messages show a flow's progress finely.
const smallMessage = 8 << 10

func converge(n Network, senders int, op verbs.Op, algorithm congestion.Algorithm) (flows Flows) {
	hosts := n.Hosts()
	for i := range senders {
		sender := hosts[1+i%(len(hosts)-1)]
		flows = append(flows, NewFlow(sender, hosts[0], Traffic{Op: op, Size: smallMessage, Depth: 128, Congestion: algorithm}))
	}
	return flows
}

// IncastResult has the figures of an Incast, after its first fifth.
type IncastResult struct {
	*Trace
	// Utilization is completed payload as a share of the link's rate.
	Utilization, Fairness float64
	// Queue99 is the 99th percentile of the queue's depth, in bytes.
	Queue99 int
	// Overflows counts the frames that the switch dropped, from the very start.
	Overflows uint64
}

// Incast has several QPs, spread over the other hosts, start at the same moment to
// send to the first. The error is that of the first QP to fail.
func Incast(n Network, link Link, senders int, op verbs.Op, algorithm congestion.Algorithm, length time.Duration) (IncastResult, error) {
	Prepare(n, link)
	flows, before := converge(n, senders, op, algorithm), n.Hosts()[0].PortStats()
	t := Record(n, flows, length, nil)
	from := (length / 5).Truncate(Tick)
	return IncastResult{
		Trace: t, Utilization: float64(t.Goodput(from, length)) / float64(link.Rate), Fairness: Fairness(t.Goodputs(from, length)),
		Queue99: t.QueuePercentile(from, 0.99), Overflows: n.Hosts()[0].PortStats().Overflows - before.Overflows,
	}, flows.Close()
}

const (
	// Phase is the time between two changes in Churn.
	Phase = 200 * time.Millisecond
	// ShareWindow is the time over which Churn compares shares.
	ShareWindow = 20 * time.Millisecond
)

// A Change is a flow joining or leaving.
type Change struct {
	Joined bool
	// Flows is how many run after it.
	Flows int
	// Settled is the end of the first ShareWindow in which, as in all the rest of the
	// phase taken together, the flows have a Fairness of 0.95 and 90% of the link. If
	// there is none, it is Phase.
	Settled time.Duration
}

// Churn starts with one flow. Others join it, one a Phase, and then the oldest leave.
func Churn(n Network, link Link, senders int, algorithm congestion.Algorithm) (t *Trace, changes []Change, err error) {
	Prepare(n, link)
	flows, phases := converge(n, senders, verbs.Write, algorithm), 2*senders-1
	for _, f := range flows {
		f.Idle = true
	}
	t = Record(n, flows, time.Duration(phases)*Phase, func(at time.Duration) {
		switch phase := int(at / Phase); {
		case at%Phase != 0:
		case phase < senders:
			flows[phase].Idle = false
		default:
			err = cmp.Or(err, flows[phase-senders].Close())
		}
	})
	for phase := 1; phase < phases; phase++ {
		first, end, start := max(phase-senders+1, 0), min(phase+1, senders), time.Duration(phase)*Phase
		fair := func(from, to time.Duration) bool {
			from, to = start+from, start+to
			return Fairness(t.Goodputs(from, to)[first:end]) >= 0.95 && t.Goodput(from, to) >= link.Rate/10*9
		}
		settled := ShareWindow
		for settled < Phase && (!fair(settled-ShareWindow, settled) || !fair(settled, Phase)) {
			settled += Tick
		}
		changes = append(changes, Change{Joined: phase < senders, Flows: end - first, Settled: settled})
	}
	return t, changes, cmp.Or(err, flows[senders-1].Close())
}

// LimitWindow is the time over which a rate limit must hold.
const LimitWindow = 100 * time.Millisecond

// Limited sends under a rate limit, on a link that has none. It returns by what
// fraction the rate at the switch missed it on average, and in the worst LimitWindow.
func Limited(n Network, limit congestion.Rate, algorithm congestion.Algorithm, length time.Duration) (average, worst float64, err error) {
	Prepare(n, Link{})
	// The limit counts the bytes of the standard wire.
	traffic := Traffic{Op: verbs.Write, Size: 64 << 10, Standard: true, Congestion: algorithm}
	if limit < 100*congestion.Mbps {
		traffic.MTU = 1024 // or one packet would be 3% of a window
	}
	f := NewFlow(n.Hosts()[1], n.Hosts()[0], traffic)
	if f.Err == nil {
		f.Err = f.QP.SetRateLimit(limit)
	}
	t := Record(n, Flows{f}, length, nil)
	miss := func(from, to time.Duration) float64 { return float64(t.Wire(from, to))/float64(limit) - 1 }
	for from := time.Duration(0); from+LimitWindow <= length; from += Tick {
		if m := miss(from, from+LimitWindow); math.Abs(m) > math.Abs(worst) {
			worst = m
		}
	}
	return miss(0, length), worst, f.Close()
}

// Goodput runs one flow, and returns its goodput after the first tenth of the time.
func Goodput(n Network, link Link, traffic Traffic, length time.Duration) (congestion.Rate, error) {
	Prepare(n, link)
	flows := Flows{NewFlow(n.Hosts()[1], n.Hosts()[0], traffic)}
	t := Record(n, flows, length, nil)
	return t.Goodput((length / 10).Truncate(Tick), length), flows.Close()
}
