package transport_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
)

func TestSwitchLearnsOfMembership(t *testing.T) {
	bridge := testenv.StartBridge(t, 2, testenv.Options{})
	port := bridge.Hosts[1].Port
	xrocetest.IP(t, bridge.Switch, "link set br0 type bridge mcast_snooping 1", "link set "+port+" type bridge_slave fastleave on")
	w := &rig.World{A: rig.Attach(t, bridge.Hosts[0], agent.Config{}), B: rig.Attach(t, bridge.Hosts[1], agent.Config{})}
	w.Each(t, "join and leave", func(c *rig.Case) {
		listed := func() bool {
			return strings.Contains(xrocetest.Run(c.T, bridge.Switch, "bridge", "mdb", "show"), fmt.Sprintf("port %s grp %s ", port, c.Group()))
		}
		sender, leaving, closing := member(c, c.A), member(c, c.B), member(c, c.B)
		c.Await("a membership report", listed)
		multicast(c, sender, sender, leaving, closing)
		c.Check(leaving.Leave(c.Group()))
		multicast(c, sender, sender, closing)
		if !listed() {
			c.Error("the interface left the group before its last QP")
		}
		c.Check(closing.Close())
		c.Await("the interface to leave", func() bool { return !listed() })
	})
}
