package agent_test

import (
	"testing"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/testenv"
)

func TestForcedModesStay(t *testing.T) {
	t.Parallel()
	pair, a := attached(t, agent.Config{Mode: loader.Native})
	awaitMode(t, a, "native", false, "applications send all answers")
	b := xrocetest.Attach(t, pair.B, agent.Config{Mode: loader.Native})
	awaitMode(t, a, "native", true, "--mode")
	check(t, b.Close())
	awaitMode(t, a, "native", false, "applications send all answers")

	b = xrocetest.Attach(t, pair.B, agent.Config{Mode: loader.Generic})
	awaitMode(t, b, "generic", true, "--mode")
}

func TestTCFacingGenericXDP(t *testing.T) {
	t.Parallel()
	pair, a := attached(t, agent.Config{})
	b := xrocetest.Attach(t, pair.B, agent.Config{Mode: loader.Generic})
	exchange(t, pair.A, pair.B)
	awaitMode(t, a, "tc", false, "peer is in generic mode")
	check(t, b.Close())
	awaitMode(t, a, "tc", true, "segmentation offload")
}

func TestMovingAnInterfaceAwayStopsItsAgent(t *testing.T) {
	t.Parallel()
	pair := testenv.StartPair(t, testenv.Options{})
	xrocetest.IP(t, pair.A.Namespace, "link add nomad type veth")
	a := start(t, pair.A, agent.Config{Interface: "nomad"})
	xrocetest.IP(t, pair.A.Namespace, "link set nomad netns "+pair.B.Path())
	<-a.Done()
	wantError(t, a.Close(), "interface")
}
