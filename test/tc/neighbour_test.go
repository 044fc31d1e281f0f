package tc_test

import (
	"strings"
	"testing"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
)

func exchange(t *testing.T, a, b *testenv.Host) {
	t.Helper()
	deviceA, deviceB := xrocetest.Open(t, a), xrocetest.Open(t, b)
	xrocetest.Connect(t, deviceA, a.IPv4, deviceB, b.IPv4)
	xrocetest.Connect(t, deviceA, a.IPv6, deviceB, b.IPv6)
}

func TestDefaultModeLeavesOffloadsAlone(t *testing.T) {
	pair := testenv.StartPair(t, testenv.Options{MTU: 1500})
	offloads := func() (text string) {
		for _, host := range pair.Hosts {
			text += xrocetest.Run(t, host.Namespace, "ethtool", "-k", host.Interface)
		}
		return text
	}
	before := offloads()
	xrocetest.AttachPairIn(t, pair, loader.Auto, loader.Auto)
	exchange(t, pair.A, pair.B)
	if after := offloads(); after != before || !strings.Contains(after, "tcp-segmentation-offload: on") {
		t.Errorf("the offloads were\n%s\nand are\n%s", before, after)
	}
}

// Cilium joins pods so. Generic XDP never sees such packets.
func TestNamespacesJoinedByMirred(t *testing.T) {
	bridge := testenv.StartBridge(t, 2, testenv.Options{MTU: 1500})
	xrocetest.IP(t, bridge.Switch, "link delete br0")
	var agents []*agent.Agent
	for i, host := range bridge.Hosts {
		for _, command := range []string{
			"qdisc add dev " + host.Port + " clsact",
			"filter add dev " + host.Port + " ingress protocol all u32 match u32 0 0 action mirred egress redirect dev " + bridge.Hosts[1-i].Port,
		} {
			xrocetest.Run(t, bridge.Switch, "tc", strings.Fields(command)...)
		}
		agents = append(agents, xrocetest.Attach(t, host, agent.Config{}))
	}
	exchange(t, bridge.Hosts[0], bridge.Hosts[1])
	for _, a := range agents {
		if counters := rig.Must(a.Counters()); counters["answered_in_xdp"]+counters["steered"] == 0 {
			t.Errorf("the hook neither answered nor steered: %v", counters)
		}
	}
}
