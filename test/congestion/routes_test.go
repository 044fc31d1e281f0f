package congestion_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/test/scenario"
	"github.com/xroce/xroce/testenv/fabric"
	"github.com/xroce/xroce/testenv/simnet"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/congestion"
)

const routeRate = 100 * congestion.Mbps

// routes returns one for each delay, or a dead one if that is negative.
func routes(delays ...time.Duration) (all []fabric.Route) {
	for _, delay := range delays {
		all = append(all, fabric.Route{Rate: routeRate, Delay: max(delay, 0), Dead: delay < 0})
	}
	return all
}

// sprayed has a flow label, so that its ports, and their routes, are the same in each run.
func sprayed(paths int) scenario.Traffic {
	traffic := scenario.Ordinary
	traffic.Paths, traffic.Path.FlowLabel = paths, 0x1230
	return traffic
}

// setRoutes has the same ones lead both ways.
func (w *world) setRoutes(port fabric.Port) {
	scenario.Prepare(w, scenario.Link{})
	for _, h := range w.hosts {
		h.SetPort(port)
	}
}

func TestOneQPFillsManyRoutes(t *testing.T) {
	const length = time.Second
	w := newWorldAt(t, 1, 1500)
	for _, c := range []struct {
		name   string
		routes []fabric.Route
		loss   float64
		// READs are executed in order, 16 at a time, so one that is late holds up the rest.
		want, wantRead congestion.Rate
		resent         float64
	}{
		{"equal", routes(0, 0, 0, 0), 0, 350, 300, 0.01},
		{"2 ms apart", routes(0, 0, ms, ms), 0, 330, 200, 0.01},
		{"one dead", routes(0, -1, 0, 0), 0, 250, 200, 0.02},
		{"lossy", routes(0, 0, 0, 0), 0.01, 320, 140, 0.05},
	} {
		for _, op := range []verbs.Op{verbs.Write, verbs.Send, verbs.Read} {
			t.Run(fmt.Sprint(c.name, ",", op), func(t *testing.T) {
				w.setRoutes(fabric.Port{Routes: c.routes, Delay: 20 * µs, Faults: fabric.Faults{Loss: c.loss}})
				traffic := sprayed(32)
				traffic.Op = op
				f := w.flow(t, traffic)
				rate := scenario.Record(w, scenario.Flows{f}, length, nil).Goodput(length/4, length)
				resent := float64(must(f.QP.Query()).Resends) / float64(f.Bytes/int(traffic.MTU)+1)
				want := c.want * congestion.Mbps
				if op == verbs.Read {
					want = c.wantRead * congestion.Mbps
				}
				if t.Logf("%v, %.2f%% resent", rate, 100*resent); rate < want || resent > c.resent {
					t.Errorf("want at least %v, and at most %v%%", want, 100*c.resent)
				}
			})
		}
	}
}

// A crowd that sprays is no greedier, and keeps no longer a queue, than one that does not.
func TestSprayingSharesOneBottleneck(t *testing.T) {
	const length = time.Second
	w := newWorldAt(t, 8, 1500)
	scenario.Prepare(w, scenario.Link{Rate: congestion.Gbps, Delay: 10 * µs})
	var flows scenario.Flows
	for i, sender := range w.hosts[1:] {
		traffic := sprayed(1 + i%2*31)
		traffic.Size = 8 << 10
		flows = append(flows, scenario.NewFlow(sender, w.hosts[0], traffic))
	}
	trace := scenario.Record(w, flows, length, nil)
	check(t, flows.Close())
	rates, queue := trace.Goodputs(length/2, length), trace.QueuePercentile(length/2, 0.99)
	if t.Log(rates, queue); slices.Max(rates) > 2*slices.Min(rates) || queue > 250e3 {
		t.Error("want rates within a factor of two, and at most 250 kB")
	}
}

// framesByPort sprays over four ports, of which the first has every eighth frame spoilt.
func (w *world) framesByPort(t *testing.T, port fabric.Port, spoil func(frame []byte) (keep bool)) map[uint16]int {
	w.setRoutes(port)
	frames := map[uint16]int{}
	w.Tap = func(from *simnet.Host, frame []byte) bool {
		var p wire.Packet
		if check(t, p.Parse(frame)); from != w.hosts[1].Host {
			return true
		}
		frames[p.SourcePort%4]++
		return p.SourcePort%4 != 0 || frames[0]%8 != 0 || spoil(frame)
	}
	t.Cleanup(func() { w.Tap = nil })
	scenario.Record(w, scenario.Flows{w.flow(t, sprayed(4))}, 200*ms, nil)
	return frames
}

func TestAPortThatLosesOrMarksIsUsedLess(t *testing.T) {
	w := newWorldAt(t, 1, 1500)
	for name, spoil := range map[string]func(frame []byte) (keep bool){
		"loses": func([]byte) bool { return false },
		"marks": fabric.Mark,
	} {
		t.Run(name, func(t *testing.T) {
			frames := w.framesByPort(t, fabric.Port{Rate: 4 * routeRate, Delay: 100 * µs}, spoil)
			if t.Log(frames); frames[0] == 0 || 3*frames[0] > 2*min(frames[1], frames[2], frames[3]) {
				t.Error("want port 0 to send at most two thirds as much as any other")
			}
		})
	}
}

func TestOnePathLeavesADeadRoute(t *testing.T) {
	w := newWorldAt(t, 1, 1500)
	for _, back := range []bool{false, true} {
		for _, standard := range []bool{false, true} {
			t.Run(fmt.Sprintf("back %t, standard %t", back, standard), func(t *testing.T) {
				var ports []uint16
				w.tap(t, func(from *simnet.Host, p *wire.Packet) bool {
					if back != (from == w.hosts[0].Host) {
						return true
					}
					if !slices.Contains(ports, p.SourcePort) {
						ports = append(ports, p.SourcePort)
					}
					return p.SourcePort != ports[0]
				})
				traffic := scenario.Ordinary
				traffic.Standard, traffic.Depth = standard, 1
				f := w.flow(t, traffic)
				if w.Run(200*ms, f.Step); f.Bytes < 10*traffic.Size || len(ports) != 2 {
					t.Errorf("%d bytes have gone, by ports %v", f.Bytes, ports)
				}
			})
		}
	}
}

// Over half of all round trips fail, so some QPs hear nothing until they resend.
func TestASprayedQPStartsPastDeadRoutes(t *testing.T) {
	w := newWorldAt(t, 1, 1500)
	w.setRoutes(fabric.Port{Routes: routes(0, -1, 0), Delay: 20 * µs})
	var slowest time.Duration
	for label := range uint32(200) {
		traffic := sprayed(verbs.MaxPaths)
		traffic.Path.FlowLabel += label * verbs.MaxPaths
		f := scenario.NewFlow(w.hosts[1], w.hosts[0], traffic)
		var took time.Duration
		for ; f.Bytes < 200<<10 && took < 10*time.Second; took += 10 * ms {
			w.Run(10*ms, f.Step)
		}
		slowest = max(slowest, took)
		check(t, f.Close())
	}
	if t.Log(slowest); slowest > time.Second {
		t.Error("want 200 KiB within a second")
	}
}
