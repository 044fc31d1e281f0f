package congestion_test

import (
	"math"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/test/scenario"
	"github.com/xroce/xroce/testenv/fabric"
	"github.com/xroce/xroce/testenv/simnet"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/congestion"
)

var bulk = scenario.Traffic{Op: verbs.Write, Size: 64 << 10, Standard: true}

func checkRate(t *testing.T, what string, got, want congestion.Rate) {
	t.Helper()
	if math.Abs(float64(got)/float64(want)-1) > 0.03 {
		t.Errorf("%s is %v, want %v", what, got, want)
	}
}

func TestRateLimitsHold(t *testing.T) {
	w := newWorld(t, 1)
	for _, limit := range []congestion.Rate{10 * congestion.Mbps, 100 * congestion.Mbps, congestion.Gbps, 4 * congestion.Gbps} {
		average, worst, err := scenario.Limited(w, limit, named(""), 300*ms)
		check(t, err)
		if math.Abs(average) > 0.03 || math.Abs(worst) > 0.03 {
			t.Errorf("%v is missed by %.4f on average and %.4f at worst", limit, average, worst)
		}
	}
}

func TestRateLimitIsSmooth(t *testing.T) {
	w := newWorld(t, 1)
	f := w.flow(t, bulk)
	check(t, f.QP.SetRateLimit(100*congestion.Mbps))
	// A port that is barely faster turns any burst into a queue.
	w.hosts[0].SetPort(fabric.Port{Rate: 101 * congestion.Mbps})
	w.Run(100*ms, f.Step)
	if stats := w.hosts[0].PortStats(); stats.PeakDepth > 9000 || stats.Frames < 290 {
		t.Errorf("%d frames made a queue of %d bytes", stats.Frames, stats.PeakDepth)
	}
}

func TestRateLimitCoversReads(t *testing.T) {
	w, traffic := newWorld(t, 1), bulk
	traffic.Op = verbs.Read
	f := w.flow(t, traffic)
	check(t, f.QP.SetRateLimit(500*congestion.Mbps))
	checkRate(t, "the rate of responses", scenario.Record(w, scenario.Flows{f}, 100*ms, nil).Wire(0, 100*ms), 500*congestion.Mbps)
}

func TestContextCapIsSharedEqually(t *testing.T) {
	const limit, own = 800 * congestion.Mbps, 50 * congestion.Mbps
	w := newWorld(t, 1)
	var flows scenario.Flows
	for _, size := range []int{64 << 10, 4 << 10, 16 << 10, 128 << 10} {
		flows = append(flows, w.flow(t, scenario.Traffic{Op: verbs.Write, Size: size, Standard: true}))
	}
	check(t, w.hosts[1].Device().SetRateLimit(limit))
	check(t, flows[0].QP.SetRateLimit(own))
	trace := scenario.Record(w, flows, 500*ms, nil)
	checkRate(t, "the context's rate", trace.Wire(0, 500*ms), limit)
	rates := trace.Goodputs(0, 500*ms)
	if fairness := scenario.Fairness(rates[1:]); fairness < 0.99 || rates[0] > own || rates[0] < own/10*9 {
		t.Errorf("the QPs got %v", rates)
	}
}

func TestQPsOfAContextShareALink(t *testing.T) {
	w := newWorld(t, 1)
	scenario.Prepare(w, scenario.Bottleneck)
	for _, name := range []string{"", "none"} {
		t.Run("algorithm="+name, func(t *testing.T) {
			var flows scenario.Flows
			for _, size := range []int{4 << 10, 64 << 10, 256 << 10} {
				flows = append(flows, w.flow(t, scenario.Traffic{Op: verbs.Write, Size: size, Congestion: named(name)}))
			}
			if rates := scenario.Record(w, flows, 300*ms, nil).Goodputs(50*ms, 300*ms); scenario.Fairness(rates) < 0.95 {
				t.Errorf("the QPs got %v", rates)
			}
		})
	}
}

func TestSmallMessageOvertakesALargeOne(t *testing.T) {
	w := newWorld(t, 1)
	for name, c := range map[string]struct {
		link   scenario.Link
		limit  congestion.Rate
		within time.Duration
	}{
		"at a bottleneck":       {scenario.Bottleneck, 0, 1200 * µs},
		"under a context's cap": {scenario.Link{}, congestion.Gbps, 300 * µs},
	} {
		t.Run(name, func(t *testing.T) {
			scenario.Prepare(w, c.link)
			check(t, w.hosts[1].Device().SetRateLimit(c.limit))
			large := w.flow(t, scenario.Traffic{Op: verbs.Write, Size: 8 << 20, Depth: 1}) // 67 ms
			small := w.flow(t, scenario.Traffic{Op: verbs.Write, Size: 8, Depth: 1})
			w.Run(20*ms, large.Step)
			w.Run(c.within, scenario.Flows{large, small}.Step)
			if small.Bytes == 0 || large.Bytes != 0 {
				t.Errorf("%d bytes of the small message and %d of the large are complete", small.Bytes, large.Bytes)
			}
		})
	}
}

func classOf(priority uint8) verbs.Path { return verbs.Path{TrafficClass: priority << 5} }

func TestPauseStopsOnlyItsPriority(t *testing.T) {
	w := newWorld(t, 1)
	var flows scenario.Flows
	for _, priority := range []uint8{3, 5} {
		traffic := bulk
		traffic.Path = classOf(priority)
		flows = append(flows, w.flow(t, traffic))
		check(t, flows[len(flows)-1].QP.SetRateLimit(congestion.Gbps))
	}
	var sent [8]int
	w.tap(t, func(from *simnet.Host, p *wire.Packet) bool {
		if from == w.hosts[1].Host {
			sent[p.TrafficClass>>5]++
		}
		return true
	})
	expect := func(when string, d time.Duration, running bool) {
		t.Helper()
		clear(sent[:])
		if w.Run(d, flows.Step); (sent[3] > 0) != running || sent[5] == 0 {
			t.Errorf("%s, priority 3 sent %d packets and priority 5 sent %d", when, sent[3], sent[5])
		}
	}
	pause := func(quanta uint16) {
		frame := fabric.PauseFrame(3, quanta)
		w.hosts[1].Inject(frame[:])
	}
	expect("at first", ms, true)
	pause(math.MaxUint16) // 3.36 ms at 10 Gbit/s
	expect("while paused", 3300*µs, false)
	expect("when the pause had run out", 200*µs, true)
	pause(math.MaxUint16)
	expect("while paused again", ms, false)
	pause(0)
	expect("when told to resume", 100*µs, true)
}

func TestPFCMakesIncastLossless(t *testing.T) {
	// Each sender has a program, and so pauses, of its own.
	w := newWorld(t, 0)
	for range 4 {
		w.add(1)
	}
	run := func(pfc fabric.PFC) (overflows uint64, goodput congestion.Rate) {
		link := scenario.Link{Rate: congestion.Gbps, QueueLimit: 512 << 10, Delay: 10 * µs, PFC: pfc}
		scenario.Prepare(w, link)
		var flows scenario.Flows
		for _, sender := range w.hosts[1:] {
			// A simulated host's own link is infinitely fast. The fixed rate stands for a real one.
			line := &recorder{limits: congestion.Limits{Rate: 2 * congestion.Gbps}}
			traffic := scenario.Traffic{Op: verbs.Write, Size: 64 << 10, Path: classOf(3), Congestion: line.algorithm}
			flows = append(flows, scenario.NewFlow(sender, w.hosts[0], traffic))
		}
		goodput = scenario.Record(w, flows, 100*ms, nil).Goodput(0, 100*ms)
		check(t, flows.Close())
		return w.hosts[0].PortStats().Overflows, goodput
	}
	if overflows, goodput := run(fabric.PFC{XOff: 48 << 10, XOn: 24 << 10}); overflows > 0 || goodput < 900*congestion.Mbps {
		t.Errorf("with PFC, %d frames were dropped and %v got through", overflows, goodput)
	}
	if overflows, _ := run(fabric.PFC{}); overflows == 0 {
		t.Error("nothing is dropped without PFC either")
	}
}
