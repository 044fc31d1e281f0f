// Package loss_test runs random work over a link that misbehaves, and checks the
// outcome against a model that executes the same work in order.
package loss_test

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv/fabric"
	"github.com/xroce/xroce/testenv/simnet"
	"github.com/xroce/xroce/verbs/congestion"
)

func TestSeededRuns(t *testing.T) { seededRuns(t, simnet.New(t), "placed_in_xdp", false) }

func TestSeededRunsWithSpraying(t *testing.T) { seededRuns(t, simnet.New(t), "placed_in_xdp", true) }

func TestSeededRunsOnSockets(t *testing.T) {
	net := simnet.New(t)
	net.Sockets = true
	seededRuns(t, net, "passed_to_library", false)
}

// seededRuns also insists on a counter that only this kind of host has much of.
func seededRuns(t *testing.T, net *simnet.Network, typical string, sprays bool) {
	const runs = 1000
	nodes := [2]*rig.Node{rig.StartSimulated(net.AddHost()), rig.StartSimulated(net.AddHost())}
	w := newWorld(simulated{net, nodes, sprays}, nodes)
	if w.sprays = sprays; sprays {
		// A fifth of round trips may fail, which would else bring a flow nearly to a halt.
		for _, node := range nodes {
			node.SetCongestion(congestion.Delay{MinWindow: 4}.Algorithm())
		}
	}
	for seed := range uint64(runs) {
		if !t.Run(fmt.Sprint("seed", seed), func(t *testing.T) { w.run(t, seed) }) {
			return
		}
	}
	if w.runs < runs {
		return // one seed was picked with -run
	}

	// The runs prove something only if they met what they are about.
	counters := nodes[1].Sim.Host.Counters()
	for _, name := range []string{
		typical, "placed_by_library", "retransmits", "ack_timeouts", "duplicate_requests",
		"nak_sequence", "nak_rnr", "drop_bad_icrc", "stale_responses", "early_kept", "tail_probes", "rx_bundled",
	} {
		if counters[name] < runs/50 && (!sprays || name != "nak_sequence") {
			t.Errorf("%s = %d after %d runs", name, counters[name], runs)
		}
	}
	if w.wraps != 2*runs {
		t.Errorf("only %d of %d flows crossed the PSN wrap", w.wraps, 2*runs)
	}
	t.Logf("%d work requests, %d flows across the wrap, %d packets resent by one end", w.requests, w.wraps, counters["retransmits"])
}

type simulated struct {
	net   *simnet.Network
	nodes [2]*rig.Node
	// routed puts routes of unequal delay between them.
	routed bool
}

func (s simulated) misbehave(_ *testing.T, seed uint64, random *rand.Rand) {
	s.net.SetFaults(seed, faults(random))
	for _, node := range s.nodes {
		if s.routed {
			port := fabric.Port{Delay: s.net.Delay, Faults: faults(random), Routes: make([]fabric.Route, 2+random.IntN(6))}
			for i := range port.Routes {
				port.Routes[i].Delay = time.Duration(random.IntN(200)) * time.Microsecond
			}
			node.Sim.Host.SetPort(port)
		}
		node.Sim.Latency = time.Duration(1+random.IntN(30)) * time.Microsecond
		node.Sim.Host.SetReplies(random.IntN(8) > 0)
	}
}

func (simulated) timeout(random *rand.Rand) uint8 { return []uint8{7, 11}[random.IntN(2)] }

func (s simulated) pass(step time.Duration, steps int) bool {
	s.net.Run(step)
	return time.Duration(steps)*step < 2*time.Second
}

// faults draws a link with up to 10% loss.
func faults(random *rand.Rand) simnet.Faults {
	return simnet.Faults{
		Loss:      0.10 * random.Float64(),
		Reorder:   0.10 * random.Float64(),
		Duplicate: 0.05 * random.Float64(),
		Corrupt:   0.02 * random.Float64(),
	}
}
