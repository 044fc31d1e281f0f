package congestion_test

import (
	"slices"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/test/scenario"
	"github.com/xroce/xroce/testenv/simnet"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/congestion"
)

func TestGoodputOnALossyLink(t *testing.T) {
	w := newWorld(t, 1)
	goodput := func(op verbs.Op, mtu verbs.MTU, standard bool, loss float64) float64 {
		traffic := scenario.Traffic{Op: op, Size: 64 << 10, MTU: mtu, Standard: standard, Congestion: named("")}
		length := 500 * ms
		if standard {
			length = 3 * time.Second // for its timeouts, which are rare and long, to average out
		}
		rate, err := scenario.Goodput(w, scenario.Lossy(loss), traffic, length)
		check(t, err)
		t.Logf("%v, MTU %d, standard %t, loss %v: %v", op, mtu, standard, loss, rate)
		return float64(rate)
	}
	// Going back N wastes a round trip for each loss, so how far behind it falls
	// depends on the packets in one: 115 at an MTU of 1024, and 30 at 4096.
	for _, c := range []struct {
		op     verbs.Op
		mtu    verbs.MTU
		losses []float64
		lead   float64
	}{
		{verbs.Write, 1024, []float64{0.01}, 3},
		{verbs.Write, 4096, []float64{0.001, 0.01, 0.05}, 1.5},
		{verbs.Send, 4096, []float64{0.01}, 0},
		{verbs.Read, 4096, []float64{0.01}, 0},
	} {
		clean := goodput(c.op, c.mtu, false, 0)
		if clean < 0.85*float64(scenario.Lossy(0).Rate) {
			t.Errorf("%v leaves a clean link idle", c.op)
		}
		for _, loss := range c.losses {
			got := goodput(c.op, c.mtu, false, loss)
			if got < 0.85*clean {
				t.Errorf("%v keeps %.2f at a loss of %v", c.op, got/clean, loss)
			}
			if c.lead == 0 || loss != 0.01 {
				continue
			}
			// The lead must not come of a controller that fails the standard wire.
			if standard := goodput(c.op, c.mtu, true, loss); got < c.lead*standard || standard < got/10 {
				t.Errorf("that is %.1f times going back N, want %v to 10", got/standard, c.lead)
			}
		}
	}
}

func TestSmallPacketsUnderHeavyLoss(t *testing.T) {
	w := newWorld(t, 1)
	for _, op := range []verbs.Op{verbs.Write, verbs.Send, verbs.Read} {
		traffic := scenario.Ordinary
		traffic.Op = op
		clean, err := scenario.Goodput(w, scenario.Lossy(0), traffic, 500*ms)
		check(t, err)
		lossy, err := scenario.Goodput(w, scenario.Lossy(0.05), traffic, 500*ms)
		check(t, err)
		if t.Logf("%v: %v of %v", op, lossy, clean); lossy < clean/10*7 {
			t.Error("want 70%")
		}
	}
}

const (
	roundTrip = 200 * µs
	packets   = 64
)

// dropOnce sends one message of 64 packets after one that measures the path, and
// drops the first copy of some. It returns how often each was sent, and the time taken.
func (w *world) dropOnce(t *testing.T, op verbs.Op, standard bool, drop ...int) (copies [packets]int, took time.Duration) {
	scenario.Prepare(w, scenario.Link{Delay: roundTrip / 2})
	f := w.flow(t, scenario.Traffic{Op: op, Size: packets * 4096, Depth: 1, Standard: standard, Congestion: congestion.None})
	transfer := func() {
		before, start := f.Bytes, w.Now()
		f.Idle = false
		f.Step()
		f.Idle = true
		if !w.RunUntil(time.Second, func() bool { f.Step(); return f.Bytes > before }) {
			t.Fatal("the message does not complete")
		}
		took = w.Now() - start
	}
	transfer()
	first := must(f.QP.Query()).SendPSN
	w.tap(t, func(from *simnet.Host, p *wire.Packet) (keep bool) {
		inner := []wire.Packet{*p}
		if p.Opcode == wire.OpcodeRequestBundle || p.Opcode == wire.OpcodeResponseBundle {
			inner = must(p.Unbundle())
		}
		keep = true
		for _, q := range inner {
			if i := int(q.PSN.Sub(first)); from == w.hosts[1].Host && len(q.Payload) > 0 {
				copies[i]++
				keep = keep && (copies[i] > 1 || !slices.Contains(drop, i))
			}
		}
		return keep
	})
	transfer()
	return copies, took
}

func TestOnlyHolesAreResent(t *testing.T) {
	w := newWorld(t, 1)
	// Frames carry two packets each, and are lost whole.
	holes := []int{0, 1, 20, 21, 22, 23, 50, 51}
	for _, op := range []verbs.Op{verbs.Write, verbs.Send, verbs.Read} {
		t.Run(op.String(), func(t *testing.T) {
			copies, took := w.dropOnce(t, op, false, holes...)
			for i, n := range copies {
				if n > 2 || (n == 2) != slices.Contains(holes, i) {
					t.Errorf("packet %d was sent %d times", i, n)
				}
			}
			if took > 5*roundTrip/2 {
				t.Errorf("it took %v", took)
			}
		})
	}
	t.Run("going back N", func(t *testing.T) {
		if copies, _ := w.dropOnce(t, verbs.Write, true, 20); copies[19] != 1 || slices.Min(copies[20:]) != 2 {
			t.Errorf("the packets were sent %v times", copies)
		}
	})
}

func TestLostTailIsProbed(t *testing.T) {
	w := newWorld(t, 1)
	for _, op := range []verbs.Op{verbs.Write, verbs.Send, verbs.Read} {
		t.Run(op.String(), func(t *testing.T) {
			if _, took := w.dropOnce(t, op, false, 60, 61, 62, 63); took > 6*roundTrip {
				t.Errorf("it took %v", took)
			}
		})
	}
	t.Run("going back N", func(t *testing.T) {
		if _, took := w.dropOnce(t, verbs.Write, true, 63); took < 67*ms {
			t.Errorf("the ACK timeout was not waited out: it took %v", took)
		}
	})
}

func TestStandardPeerSeesOnlyTheStandardWire(t *testing.T) {
	w := newWorld(t, 1)
	link := scenario.Marking
	link.Loss, link.Reorder = 0.01, 0.01
	for _, c := range []struct {
		name              string
		requester, target bool // whether it is standard
	}{{"requester", true, false}, {"responder", false, true}, {"neither", false, false}} {
		t.Run(c.name, func(t *testing.T) {
			scenario.Prepare(w, link)
			var flows scenario.Flows
			for _, op := range []verbs.Op{verbs.Write, verbs.Send, verbs.Read} {
				flows = append(flows, w.flow(t, scenario.Traffic{Op: op, Size: 20_000, Standard: c.requester, StandardPeer: c.target}))
			}
			extensions, naks := 0, 0
			w.tap(t, func(_ *simnet.Host, p *wire.Packet) bool {
				if p.Opcode.Service() != wire.RC && p.Opcode != wire.OpcodeCNP || len(p.Payload) > 4096 {
					extensions++
				}
				if p.Syndrome == wire.NakSequence {
					naks++
				}
				return true
			})
			w.Run(100*ms, flows.Step)
			if standard := c.requester || c.target; standard != (extensions == 0) || standard && naks == 0 {
				t.Errorf("%d frames were not standard, and %d were NAKs", extensions, naks)
			}
		})
	}
}

// A loss has a whole window answered at once, and at 5% many take a timeout. Neither is congestion.
func TestGoingBackNOnALossyLink(t *testing.T) {
	w := newWorld(t, 1)
	traffic := scenario.Traffic{Op: verbs.Write, Size: 64 << 10, MTU: 4096, Standard: true, Congestion: named("")}
	for _, c := range []struct {
		loss   float64
		length time.Duration
		want   congestion.Rate
	}{
		{0.001, time.Second, 800 * congestion.Mbps},
		{0.05, 10 * time.Second, 35 * congestion.Mbps},
	} {
		rate, err := scenario.Goodput(w, scenario.Lossy(c.loss), traffic, c.length)
		check(t, err)
		if t.Logf("%v at a loss of %v", rate, c.loss); rate < c.want {
			t.Errorf("want %v", c.want)
		}
	}
}
