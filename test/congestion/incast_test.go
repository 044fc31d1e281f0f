package congestion_test

import (
	"testing"
	"time"

	"github.com/xroce/xroce/test/scenario"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/congestion"
)

type incast struct {
	name, algorithm string
	link            scenario.Link
	op              verbs.Op
}

func (w *world) checkIncasts(senders int, length time.Duration, cases ...incast) {
	// Uncontrolled QPs may well fail. Only their queue is of interest.
	uncontrolled, _ := scenario.Incast(w, scenario.Bottleneck, senders, verbs.Write, congestion.None, 100*ms)
	if uncontrolled.Overflows == 0 {
		w.t.Fatal("without control the queue does not overflow")
	}
	for _, c := range cases {
		w.t.Run(c.name, func(t *testing.T) {
			r, err := scenario.Incast(w, c.link, senders, c.op, named(c.algorithm), length)
			check(t, err)
			t.Logf("utilization %.3f, fairness %.3f, queue %d bytes against %d", r.Utilization, r.Fairness, r.Queue99, uncontrolled.Queue99)
			if r.Utilization < 0.9 || r.Fairness < 0.95 || r.Queue99 >= uncontrolled.Queue99/4 {
				t.Error("want at least 0.9, at least 0.95, and under a quarter")
			}
		})
	}
}

var defaultIncasts = []incast{
	{"default", "", scenario.Bottleneck, verbs.Write},
	{"default with ECN", "", scenario.Marking, verbs.Write},
}

func TestIncastOf8(t *testing.T) {
	newWorld(t, 8).checkIncasts(8, 500*ms, append([]incast{
		{"READ", "", scenario.Bottleneck, verbs.Read},
		{"READ with ECN", "", scenario.Marking, verbs.Read},
		{"DCQCN", "dcqcn", scenario.Marking, verbs.Write},
	}, defaultIncasts...)...)
}

func TestIncastOf256(t *testing.T) {
	// A context takes longer to make than to run. The full suite has 256 of them.
	checkIncastOf256(newWorld(t, 16))
}

func checkIncastOf256(w *world) {
	w.pollEvery = 2 * ms
	w.checkIncasts(256, 3*time.Second, defaultIncasts...)
}

// Each newcomer finds a queue that is not its own, and must not take it for distance.
func TestFlowsThatComeOneByOneKeepTheQueueShort(t *testing.T) {
	w := newWorld(t, 16)
	w.pollEvery = ms
	for _, count := range []int{24, 128} {
		scenario.Prepare(w, scenario.Bottleneck)
		var flows scenario.Flows
		for i := range count {
			flows = append(flows, scenario.NewFlow(w.hosts[1+i%16], w.hosts[0], scenario.Traffic{Op: verbs.Write, Size: 8 << 10, Depth: 32}))
		}
		trace := scenario.Record(w, flows, 2*time.Second, func(at time.Duration) {
			for i, f := range flows {
				f.Idle = at < 500*ms*time.Duration(i)/time.Duration(count)
			}
		})
		check(t, flows.Close())
		fairness, queue := scenario.Fairness(trace.Goodputs(time.Second, 2*time.Second)), trace.QueuePercentile(time.Second, 0.99)
		if t.Logf("%d flows: fairness %.3f, queue %d bytes", count, fairness, queue); fairness < 0.95 || queue > 500e3 {
			t.Error("want at least 0.95, and at most 500 kB")
		}
	}
}

func TestSharesSettleAfterAChange(t *testing.T) {
	w := newWorld(t, 5)
	for name, link := range map[string]scenario.Link{"without ECN": scenario.Bottleneck, "with ECN": scenario.Marking} {
		_, changes, err := scenario.Churn(w, link, 5, named(""))
		check(t, err)
		for _, change := range changes {
			if change.Settled > 50*ms {
				t.Errorf("%s: %+v", name, change)
			}
		}
	}
}

// A buffer that fills long before the delay shows it leaves only loss to go by.
func TestIncastIntoAShallowBuffer(t *testing.T) {
	w, link := newWorld(t, 8), scenario.Bottleneck
	link.QueueLimit = 48 << 10
	r, err := scenario.Incast(w, link, 8, verbs.Write, named(""), 1500*ms)
	check(t, err)
	dropped := float64(r.Overflows) / float64(r.Overflows+w.hosts[0].PortStats().Frames)
	t.Logf("utilization %.3f, fairness %.3f, %.3f dropped", r.Utilization, r.Fairness, dropped)
	if r.Utilization < 0.9 || r.Fairness < 0.9 || dropped > 0.15 {
		t.Error("want at least 0.9, at least 0.9, and at most 0.15")
	}
}

func TestDelayFollowsAPathThatGrowsLonger(t *testing.T) {
	w, link := newWorld(t, 1), scenario.Bottleneck
	scenario.Prepare(w, link)
	flows := scenario.Flows{w.flow(t, scenario.Traffic{Op: verbs.Write, Size: 64 << 10})}
	w.Run(20*ms, flows.Step)
	link.Delay = ms
	scenario.Prepare(w, link)
	if rate := scenario.Record(w, flows, 1500*ms, nil).Goodput(1300*ms, 1500*ms); rate < link.Rate/10*9 {
		t.Errorf("%v on the longer path", rate)
	}
}
