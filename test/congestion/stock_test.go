package congestion_test

import (
	"testing"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/test/scenario"
	"github.com/xroce/xroce/testenv/fabric"
	"github.com/xroce/xroce/testenv/simnet"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/congestion"
)

var byHand = scenario.Traffic{Op: verbs.Write, Size: 64 << 10, MTU: 1024, ByHand: true}

func TestQPsConnectedByHandAgreeOnExtensions(t *testing.T) {
	const length = 200 * ms
	w := newWorld(t, 1)
	var rates [2]congestion.Rate
	for i, loss := range []float64{0, 0.01} {
		scenario.Prepare(w, scenario.Link{Rate: congestion.Gbps, Delay: 100 * µs, Faults: fabric.Faults{Loss: loss}})
		offers := 0
		w.tap(t, func(_ *simnet.Host, p *wire.Packet) bool {
			if p.Opcode == wire.OpcodeOffer { // The first is lost, and so is the answer to the second.
				offers++
				return offers == 2 || offers > 3
			}
			return true
		})
		f := scenario.NewFlow(w.hosts[1], w.hosts[0], byHand)
		rates[i] = scenario.Record(w, scenario.Flows{f}, length, nil).Goodput(0, length)
		for _, qp := range []*verbs.QP{f.QP, f.Peer} {
			if got := must(qp.Query()).Extensions; got != verbs.AllExtensions || offers < 5 || offers > 7 {
				t.Errorf("extensions %#x after %d offers", got, offers)
			}
		}
		check(t, f.Close())
	}
	if t.Log(rates); float64(rates[1]) < 0.85*float64(rates[0]) {
		t.Error("want 85% at 1% loss")
	}
}

// Even unsignalled messages, losses and a silent peer draw only standard packets.
func TestAnyOtherPeerSeesTheStandard(t *testing.T) {
	w := newWorld(t, 1)
	w.hosts[0].Foreign = true
	scenario.Prepare(w, scenario.Link{Rate: congestion.Gbps, Delay: 10 * µs, Faults: fabric.Faults{Loss: 0.01}})
	traffic, dead := byHand, false
	traffic.Size, traffic.Paths = 8, 4
	ports := map[uint16]bool{}
	w.tap(t, func(_ *simnet.Host, p *wire.Packet) bool {
		if operation := p.Opcode.Layout().Operation; operation != wire.Acknowledge && (operation != wire.Write || len(p.Payload) != traffic.Size) {
			t.Fatalf("%v with %d bytes", p.Opcode, len(p.Payload))
		}
		ports[p.SourcePort] = true
		return !dead
	})
	f := scenario.NewFlow(w.hosts[1], w.hosts[0], traffic)
	w.Run(5*ms, f.Step)
	if f.Bytes == 0 || len(ports) != 1 {
		t.Errorf("%d bytes have gone, by %d ports", f.Bytes, len(ports))
	}
	f.Idle = true
	w.Run(500*ms, f.Step)
	for range 3 {
		must(f.QP.PostSend(f.Unsignaled()))
	}
	w.Network.Run(500 * ms)
	dead = true
	must(f.QP.PostSend(f.Unsignaled()))
	if w.Network.Run(5000 * ms); must(f.QP.Query()).Err == nil {
		t.Error("the QP has outlived its peer")
	}
	check(t, f.Close())
}

func TestAStandardQPIsOfferedLittleAndSendsNothing(t *testing.T) {
	w := newWorld(t, 1)
	traffic, offers := byHand, 0
	traffic.StandardPeer, traffic.Size = true, 8
	scenario.Prepare(w, scenario.Link{Rate: 10 * congestion.Mbps})
	w.tap(t, func(from *simnet.Host, p *wire.Packet) bool {
		if p.Opcode == wire.OpcodeOffer && from == w.hosts[1].Host {
			offers++
		} else if p.Opcode.Service() != wire.RC {
			t.Fatal(p.Opcode)
		}
		return true
	})
	w.Run(300*ms, w.flow(t, traffic).Step)
	if dropped := w.hosts[0].Counters()["drop_wrong_service"]; offers != 6 || dropped != 0 {
		t.Errorf("%d offers, of which %d count as faults", offers, dropped)
	}
}

func TestAQPWhoseAnswersWereLostOffersInItsTurn(t *testing.T) {
	w := newWorld(t, 1)
	scenario.Prepare(w, scenario.Link{Rate: 100 * congestion.Mbps})
	deaf := true
	w.tap(t, func(from *simnet.Host, p *wire.Packet) bool {
		return p.Opcode != wire.OpcodeOffer || from == w.hosts[1].Host || !deaf
	})
	f := w.flow(t, byHand)
	w.Run(300*ms, f.Step)
	if got := must(f.QP.Query()).Extensions; got != 0 {
		t.Fatalf("extensions %#x with no answer", got)
	}
	deaf = false
	must(f.Peer.PostSend(verbs.SendWR{Op: verbs.Write}))
	w.Run(50*ms, f.Step)
	if got := must(f.QP.Query()).Extensions; got != verbs.AllExtensions {
		t.Errorf("extensions %#x", got)
	}
}

func TestAStandardQPDoesNotProbeItsSilentPeer(t *testing.T) {
	w := newWorld(t, 1)
	traffic := byHand
	traffic.StandardPeer = true
	psns := map[wire.PSN]int{}
	w.tap(t, func(_ *simnet.Host, p *wire.Packet) bool {
		psns[p.PSN]++
		return false
	})
	f := scenario.NewFlow(w.hosts[1], w.hosts[0], traffic)
	must(f.Peer.PostSend(verbs.SendWR{Op: verbs.Write}))
	if w.Network.Run(10_000 * ms); must(f.Peer.Query()).Err == nil || len(psns) != 1 {
		t.Errorf("it has sent the PSNs %v, and has the error %v", psns, must(f.Peer.Query()).Err)
	}
	check(t, f.Close())
}
