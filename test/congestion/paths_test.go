package congestion_test

import (
	"fmt"
	"math"
	"testing"
	"time"

	"github.com/xroce/xroce/test/scenario"
	"github.com/xroce/xroce/testenv/fabric"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/congestion"
)

func TestWindowsFollowThePath(t *testing.T) {
	w := newWorld(t, 1)
	w.pollEvery = ms
	for _, c := range []struct {
		op                verbs.Op
		qps               int
		roundTrip, length time.Duration
		want              float64
	}{
		{verbs.Write, 1, 8 * ms, time.Second, 0.8},
		{verbs.Write, 1, 40 * ms, 3 * time.Second, 0.75},
		{verbs.Read, 1, 8 * ms, time.Second, 0.8},
		{verbs.Write, 64, 10 * ms, time.Second, 0.8},
	} {
		for _, standard := range []bool{false, true} {
			traffic := scenario.Ordinary
			traffic.Op, traffic.Standard = c.op, standard
			share, err := scenario.FromTheStart(w, scenario.LongPath(400*congestion.Mbps, c.roundTrip), c.qps, traffic, c.length)
			check(t, err)
			if t.Logf("%+v, standard %t: %.3f", c, standard, share); share < c.want {
				t.Error("that is too little")
			}
		}
	}
}

func TestAFarOrDeadPeerHoldsUpNoOther(t *testing.T) {
	w := newWorld(t, 2)
	for name, link := range map[string]scenario.Link{
		"far":  {Rate: 400 * congestion.Mbps, Delay: 10 * ms},
		"dead": {Faults: fabric.Faults{Loss: 1}},
	} {
		share, err := scenario.BesideBulk(w, link, 100*ms)
		if check(t, err); share < 0.9 {
			t.Errorf("beside a %s peer, a QP makes %.3f of its round trips", name, share)
		}
	}
}

// cubic is RFC 9438, and stands for a TCP connection.
type cubic struct {
	window, peak, reno float64
	cutAt, roundTrip   time.Duration
}

func (c *cubic) Limits(time.Duration) congestion.Limits { return paced(c.window, c.roundTrip) }
func (c *cubic) Sent(time.Duration, int)                {}
func (c *cubic) Notified(time.Duration)                 {}

func (c *cubic) Acked(now time.Duration, ack congestion.Ack) {
	if ack.RoundTrip > 0 {
		c.roundTrip = ack.RoundTrip
	}
	if c.peak == 0 {
		c.window += float64(ack.Packets)
		return
	}
	c.reno += 0.53 * float64(ack.Packets) / c.window
	c.window = max(c.reno, c.peak+0.4*math.Pow((now-c.cutAt).Seconds()-math.Cbrt(c.peak*0.3/0.4), 3))
}

func (c *cubic) Lost(now time.Duration, _ bool) {
	if now-c.cutAt > 2*c.roundTrip {
		c.peak, c.cutAt = c.window, now
		c.window = max(0.7*c.window, 2)
		c.reno = c.window
	}
}

// steady keeps one window whatever happens, as BBR does on a short path.
type steady struct{ cubic }

func (c *steady) Acked(_ time.Duration, ack congestion.Ack) {
	c.roundTrip = max(ack.RoundTrip, c.roundTrip/2)
}
func (c *steady) Lost(time.Duration, bool) {}

func paced(window float64, roundTrip time.Duration) congestion.Limits {
	return congestion.Limits{Window: int(window), Rate: congestion.RateOf(int(1.2*1082*window), max(roundTrip, 100*µs))}
}

var competitor = scenario.Traffic{Op: verbs.Write, Size: 64 << 10, MTU: 1024, Congestion: named("compete")}

func TestSharesALinkWithTrafficThatFillsTheQueue(t *testing.T) {
	const length = 3 * time.Second
	w := newWorld(t, 2)
	w.pollEvery = ms
	for _, queue := range []time.Duration{2 * ms, 20 * ms} {
		link := scenario.Link{Rate: 200 * congestion.Mbps, Delay: 10 * µs}
		link.QueueLimit = int(queue.Seconds() * float64(link.Rate) / 8)
		for name, rival := range map[string]congestion.Algorithm{
			"CUBIC": func(congestion.Flow) congestion.Controller { return &cubic{window: 10} },
			"a steady window": func(congestion.Flow) congestion.Controller {
				return &steady{cubic{window: float64(link.QueueLimit / 1082 / 3)}}
			},
		} {
			for late := range 2 {
				t.Run(fmt.Sprintf("%v of queue, %s, flow %d late", queue, name, late), func(t *testing.T) {
					scenario.Prepare(w, link)
					other := scenario.Ordinary
					other.Congestion = rival
					flows := scenario.Flows{scenario.NewFlow(w.hosts[1], w.hosts[0], competitor), scenario.NewFlow(w.hosts[2], w.hosts[0], other)}
					trace := scenario.Record(w, flows, length, func(at time.Duration) { flows[late].Idle = at < 200*ms })
					check(t, flows.Close())
					rates := trace.Goodputs(time.Second, length)
					share := float64(rates[0]) / float64(link.Rate)
					if t.Logf("%.2f: %v", share, rates); share < 0.25 || share > 0.75 {
						t.Error("want a quarter to three quarters")
					}
				})
			}
		}
	}
}

// Flows that compete must not take each other for the rival, once that has gone.
func TestTheQueueGoesWithTheRival(t *testing.T) {
	w := newWorld(t, 5)
	w.pollEvery = ms
	scenario.Prepare(w, scenario.Link{Rate: 200 * congestion.Mbps, Delay: 10 * µs, QueueLimit: 250e3})
	other := scenario.Ordinary
	other.Congestion = func(congestion.Flow) congestion.Controller { return &cubic{window: 10} }
	flows := scenario.Flows{scenario.NewFlow(w.hosts[1], w.hosts[0], other)}
	for _, sender := range w.hosts[2:] {
		flows = append(flows, scenario.NewFlow(sender, w.hosts[0], competitor))
	}
	const leaves, settled, end = 3 * time.Second, 5 * time.Second, 6 * time.Second
	trace := scenario.Record(w, flows, end, func(at time.Duration) {
		for i, f := range flows {
			f.Idle = at < 130*ms*time.Duration(i) || i == 0 && at >= leaves
		}
	})
	check(t, flows.Close())
	rival, queue := trace.Goodputs(time.Second, leaves)[0], trace.QueuePercentile(settled, 0.99)
	if t.Logf("the rival had %v, and the queue is now %d bytes", rival, queue); rival < 20*congestion.Mbps || queue > 50e3 {
		t.Error("want at least 20 Mbit/s, and at most 50 kB")
	}
}
