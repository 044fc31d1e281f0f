package congestion_test

import (
	"bytes"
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

const cnpInterval = 50 * µs

// markAll marks every packet that has another behind it, and passes one in 3 µs.
var markAll = fabric.Port{Rate: 10 * congestion.Gbps, ECN: fabric.ECN{Max: 1}}

// recorder is a controller of a user's own, with fixed limits.
type recorder struct {
	limits                                     congestion.Limits
	flow                                       congestion.Flow
	sent, acked, notified, losses, maxInFlight int
	roundTrip                                  time.Duration
}

func (r *recorder) Limits(time.Duration) congestion.Limits { return r.limits }
func (r *recorder) Sent(_ time.Duration, bytes int)        { r.sent += bytes }
func (r *recorder) Notified(time.Duration)                 { r.notified++ }
func (r *recorder) Lost(time.Duration, bool)               { r.losses++ }

func (r *recorder) Acked(_ time.Duration, ack congestion.Ack) {
	r.acked += ack.Packets
	r.maxInFlight, r.roundTrip = max(r.maxInFlight, ack.InFlight), max(r.roundTrip, ack.RoundTrip)
}

func (r *recorder) algorithm(flow congestion.Flow) congestion.Controller {
	r.flow = flow
	return r
}

// watchCNPs checks the form and spacing of CNPs, and counts them by the QP that they slow.
func (w *world) watchCNPs(t *testing.T, standard bool) map[verbs.QPN]int {
	counts, last := map[verbs.QPN]int{}, map[verbs.QPN]time.Duration{}
	w.tap(t, func(from *simnet.Host, p *wire.Packet) bool {
		if p.Opcode != wire.OpcodeCNP {
			return true
		}
		want := wire.Header{Opcode: wire.OpcodeCNP, PKey: wire.DefaultPKey, DestQPN: p.DestQPN}
		if !standard {
			want.PSN = p.PSN
		}
		if p.Header != want || len(p.Payload) > 0 || from != w.hosts[0].Host || p.Dest != w.hosts[1].IPv4 {
			t.Errorf("CNP %+v", p)
		}
		if gap := w.Now() - last[p.DestQPN]; gap < cnpInterval {
			t.Errorf("two CNPs for QP %d came %v apart", p.DestQPN, gap)
		}
		counts[p.DestQPN]++
		last[p.DestQPN] = w.Now()
		return true
	})
	return counts
}

func TestCNPsComeOncePerIntervalAndQP(t *testing.T) {
	const length = 5 * ms
	w := newWorld(t, 1)
	for name, traffic := range map[string]scenario.Traffic{
		"WRITE":          {Op: verbs.Write, Standard: true},
		"bundled SEND":   {Op: verbs.Send},
		"READ responses": {Op: verbs.Read, Standard: true},
	} {
		t.Run(name, func(t *testing.T) {
			scenario.Prepare(w, markAll)
			// Small windows interleave the two QPs finely.
			controllers := [2]recorder{{limits: congestion.Limits{Window: 4}}, {limits: congestion.Limits{Window: 4}}}
			var flows scenario.Flows
			for i := range controllers {
				traffic.Size, traffic.Congestion = 8<<10, controllers[i].algorithm
				flows = append(flows, w.flow(t, traffic))
			}
			counts := w.watchCNPs(t, traffic.Standard)
			w.Run(length, flows.Step)
			for i, f := range flows {
				source := f.QP
				if traffic.Op == verbs.Read {
					source = f.Peer
				}
				if n := counts[source.Number()]; n < int(length/cnpInterval)/2 || controllers[i].notified < n-1 {
					t.Errorf("QP %d was sent %d CNPs, and its controller heard of %d", i, n, controllers[i].notified)
				}
			}
		})
	}
}

func TestDatagramsDrawCNPsAndSlowDown(t *testing.T) {
	const qkey, size, depth = 7, 4096, 1024
	w := newWorld(t, 1)
	scenario.Prepare(w, scenario.Marking)
	var (
		pds     [2]*verbs.PD
		cqs     [2]*verbs.CQ
		qps     [2]*verbs.QP
		buffers [2]verbs.Buffer
	)
	for i, h := range w.hosts {
		pds[i], cqs[i] = must(h.Device().NewPD()), must(h.Device().NewCQ(depth))
		qps[i] = must(pds[i].NewQP(verbs.QPConfig{Type: verbs.UD, SendCQ: cqs[i], RecvCQ: cqs[i], RecvDepth: depth, QKey: qkey}))
		buffers[i] = must(pds[i].Alloc(2*size, verbs.LocalWrite)).Slice(0, size+(1-i)*wire.GRHLen)
		check(t, qps[i].Activate())
	}
	check(t, qps[1].SetRateLimit(4*congestion.Gbps))
	send := verbs.SendWR{Op: verbs.Send, Local: buffers[1], To: verbs.Destination{
		AH: must(pds[1].NewAH(verbs.Path{Peer: w.hosts[0].IPv4})), QPN: qps[0].Number(), QKey: qkey,
	}}
	sends, receives := slices.Repeat([]verbs.SendWR{send}, 64), slices.Repeat([]verbs.RecvWR{{Local: buffers[0]}}, 64)
	counts := w.watchCNPs(t, true)
	step := func() {
		var done [64]verbs.Completion
		must(cqs[0].Poll(done[:]))
		must(cqs[1].Poll(done[:]))
		// Each takes as many as it has room for.
		_, _ = qps[0].PostRecv(receives...)
		_, _ = qps[1].PostSend(sends...)
	}
	w.Run(200*ms, step)
	stats := w.hosts[0].PortStats()
	if rate := congestion.RateOf(int(stats.Bytes), 200*ms); counts[qps[1].Number()] == 0 || stats.Overflows > 0 || rate < 700*congestion.Mbps {
		t.Errorf("CNPs %v; %v got through and %d frames overflowed", counts, rate, stats.Overflows)
	}
}

func TestOnlyControlledQPsClaimECN(t *testing.T) {
	w := newWorld(t, 1)
	for name, want := range map[string]uint8{"": 2, "dcqcn": 2, "none": 0} {
		t.Run("algorithm="+name, func(t *testing.T) {
			f := w.flow(t, scenario.Traffic{Op: verbs.Write, Size: 8, Depth: 1, Congestion: named(name)})
			w.tap(t, func(from *simnet.Host, p *wire.Packet) bool {
				if from == w.hosts[1].Host && p.TrafficClass&3 != want {
					t.Errorf("the ECN field is %d", p.TrafficClass&3)
				}
				return true
			})
			if w.Run(ms, f.Step); f.Bytes == 0 {
				t.Error("nothing was sent")
			}
		})
	}
}

// ConnectX devices set BECN, use UDP source port 0 and DSCP 48, and fill in the
// IP identification.
func TestCNPOfAConnectX(t *testing.T) {
	w, controller := newWorld(t, 1), new(recorder)
	f := w.flow(t, scenario.Traffic{Op: verbs.Write, Size: 8, Congestion: controller.algorithm})
	from, to := w.hosts[0], w.hosts[1]
	e := wire.Envelope{SourceMAC: from.MAC, DestMAC: to.MAC, Source: from.IPv4, Dest: to.IPv4, TrafficClass: 48<<2 | 2, HopLimit: 64}
	template := e.Template()
	frame := template.Frame(&wire.Header{Opcode: wire.OpcodeCNP, PKey: wire.DefaultPKey, DestQPN: f.QP.Number()}, nil)
	const identification, checksum, becn = 14 + 4, 14 + 10, 14 + 20 + 8 + 4
	// Adding 0xffff leaves the header's checksum as it is.
	frame[identification], frame[identification+1], frame[becn] = 0xff, 0xff, 0x40
	sum := bytes.Clone(frame[checksum:][:2])
	if template.Seal(frame, 0); len(frame) != 74 || !bytes.Equal(sum, frame[checksum:][:2]) {
		t.Fatalf("the frame is %x", frame)
	}
	verdict, _ := to.Inject(frame)
	w.Network.Run(ms)
	if verdict != simnet.Drop || controller.notified != 1 || to.Counters()["cnp_received"] != 1 {
		t.Errorf("verdict %v, %d notifications, counters %v", verdict, controller.notified, to.Counters())
	}
}

func TestControllerOfOnesOwn(t *testing.T) {
	w := newWorld(t, 1)
	scenario.Prepare(w, scenario.Link{Delay: 100 * µs})
	controller, traffic := &recorder{limits: congestion.Limits{Window: 5}}, bulk
	traffic.Congestion = controller.algorithm
	flows := scenario.Flows{w.flow(t, traffic)}
	if want := (congestion.Flow{PacketBytes: 4154, MaxWindow: 4096}); controller.flow != want {
		t.Errorf("it was made for %+v", controller.flow)
	}
	w.Run(10*ms, flows.Step)
	if controller.maxInFlight != 5 || controller.roundTrip.Round(µs) != 200*µs || controller.acked < flows[0].Bytes/4096 ||
		controller.sent != int(w.hosts[0].PortStats().Bytes) || controller.losses+controller.notified > 0 {
		t.Errorf("it heard %+v of %d bytes", controller, flows[0].Bytes)
	}

	controller.limits = congestion.Limits{Rate: 200 * congestion.Mbps}
	checkRate(t, "its rate", scenario.Record(w, flows, 100*ms, nil).Wire(0, 100*ms), controller.limits.Rate)
	w.hosts[0].SetPort(fabric.Port{Faults: fabric.Faults{Loss: 0.1}})
	if w.Run(20*ms, flows.Step); controller.losses == 0 {
		t.Error("it heard of no loss")
	}
}
