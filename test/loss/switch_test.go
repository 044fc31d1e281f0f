//go:build full

package loss_test

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/testenv/fabric"
)

// The same runs, through the kernel, in whichever mode the test run has chosen.
func TestSeededRunsOnASwitch(t *testing.T) {
	const runs = 8
	s := testenv.StartSwitch(t, testenv.SwitchConfig{Ports: make([]fabric.Port, 2)}, testenv.Options{})
	var nodes [2]*rig.Node
	for i, host := range s.Hosts {
		// A damaged ARP packet is believed.
		for _, addr := range []fmt.Stringer{s.Hosts[1-i].IPv4, s.Hosts[1-i].IPv6} {
			xrocetest.IP(t, host.Namespace, fmt.Sprintf("neighbour add %s lladdr %s dev %s", addr, s.Hosts[1-i].MAC, host.Interface))
		}
		nodes[i] = rig.Attach(t, host, xrocetest.Config(t, host))
	}
	w := newWorld(switched{s}, nodes)
	(&rig.World{A: nodes[0], B: nodes[1]}).Once(t, xrocetest.Mode(t, s.Hosts[0]).String(), func(c *rig.Case) {
		for seed := range uint64(runs) {
			w.sprays = seed%4 == 3
			c.Run(fmt.Sprint("seed", seed), func(t *testing.T) { w.run(t, seed) })
		}
		if w.runs == runs && (c.Counted(c.A, "retransmits") == 0 || c.Counted(c.B, "duplicate_requests") == 0) {
			c.Error("the runs met no loss")
		}
	})
}

type switched struct{ *testenv.Switch }

func (s switched) misbehave(t *testing.T, _ uint64, random *rand.Rand) {
	port := fabric.Port{Delay: 20 * time.Microsecond, Faults: faults(random)}
	port.Loss /= 2 // each loss may cost a real timeout
	for _, host := range s.Hosts {
		check(t, s.SetPort(host, port))
	}
}

// Seven of these take about 2 s.
func (switched) timeout(*rand.Rand) uint8 { return 14 }

func (switched) pass(step time.Duration, steps int) bool {
	time.Sleep(step)
	return time.Duration(steps)*step < xrocetest.Patience/10 // a sleep takes many times as long
}
