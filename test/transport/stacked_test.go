//go:build full

package transport_test

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/testenv/guest"
	"github.com/xroce/xroce/verbs"
)

// It runs in the guest, whose kernel is known to have ipvlan and bonding.
func TestStackedInterfaces(t *testing.T) {
	if !guest.Inside() {
		guest.Boot(t, guest.Options{}).Rerun(t)
		return
	}
	for _, mode := range []string{"l2", "l3"} {
		t.Run("ipvlan "+mode, func(t *testing.T) { useIPVLANs(t, mode) })
	}
	t.Run("ipvlan l3, routed", useRoutedIPVLANs)
	t.Run("bond", useBonds)
}

// attachUpper gives the n'th host's interface "upper" addresses, and attaches to it.
func attachUpper(t *testing.T, host testenv.Host, n int) *rig.Node {
	host.Interface = "upper"
	host.IPv4 = netip.MustParseAddr(fmt.Sprint("198.51.100.", n+1))
	host.IPv6 = netip.MustParseAddr(fmt.Sprint("2001:db8:a::", n+1))
	xrocetest.IP(t, host.Namespace, "link set upper up",
		fmt.Sprintf("address add %s/24 dev upper", host.IPv4), fmt.Sprintf("address add %s/64 dev upper nodad", host.IPv6))
	return rig.Attach(t, &host, agent.Config{})
}

func moveBothWays(c *rig.Case) {
	a, b := c.Connect(verbs.RC)
	for _, op := range dataOps[verbs.RC] {
		move(c, a, b, op, 3000)
		move(c, b, a, op, 8)
	}
}

func attachIPVLAN(t *testing.T, parent, container *testenv.Host, mode string, n int) *rig.Node {
	xrocetest.IP(t, parent.Namespace, fmt.Sprintf("link add upper link %s netns %s type ipvlan mode %s", parent.Interface, container.Path(), mode))
	return attachUpper(t, *container, n)
}

// Two containers share one parent, which switches between them by IP address.
func useIPVLANs(t *testing.T, mode string) {
	parent := testenv.StartPair(t, testenv.Options{}).A
	var nodes [2]*rig.Node
	for i, host := range testenv.StartPair(t, testenv.Options{}).Hosts {
		nodes[i] = attachIPVLAN(t, parent, host, mode, i)
	}
	(&rig.World{A: nodes[0], B: nodes[1]}).Each(t, "RC", moveBothWays)
}

// Each container has a parent of its own, which routes its packets to the other.
func useRoutedIPVLANs(t *testing.T) {
	parents := testenv.StartPair(t, testenv.Options{}).Hosts
	var nodes [2]*rig.Node
	for i, host := range testenv.StartPair(t, testenv.Options{}).Hosts {
		nodes[i] = attachIPVLAN(t, parents[i], host, "l3", i)
		xrocetest.IP(t, parents[1-i].Namespace,
			fmt.Sprintf("route add %s via %s", nodes[i].IPv4, parents[i].IPv4),
			fmt.Sprintf("route add %s via %s", nodes[i].IPv6, parents[i].IPv6))
	}
	(&rig.World{A: nodes[0], B: nodes[1]}).Each(t, "RC", moveBothWays)
}

func useBonds(t *testing.T) {
	pair := testenv.StartPair(t, testenv.Options{})
	slaves := []string{"slave0", "slave1"}
	for _, slave := range slaves {
		xrocetest.IP(t, pair.A.Namespace, fmt.Sprintf("link add %s type veth peer name %[1]s netns %s", slave, pair.B.Path()))
	}
	for _, host := range pair.Hosts {
		xrocetest.IP(t, host.Namespace, "link add upper type bond mode balance-xor xmit_hash_policy layer3+4",
			"link set slave0 master upper", "link set slave1 master upper")
	}
	w := &rig.World{A: attachUpper(t, *pair.A, 0), B: attachUpper(t, *pair.B, 1)}
	sent := func(slave string) (bytes uint64) {
		xrocetest.Do(t, pair.A.Namespace, func() error {
			bytes = rig.Must(netlink.LinkByName(slave)).Attrs().Statistics.TxBytes
			return nil
		})
		return bytes
	}
	w.Each(t, "RC", moveBothWays)
	w.Each(t, "flows use both slaves", func(c *rig.Case) {
		const size = 30_000
		before := []uint64{sent(slaves[0]), sent(slaves[1])}
		for flow := range uint32(16) {
			c.Attr.Path.FlowLabel = 1 + flow*0x111 // It sets the UDP source port.
			a, b := c.Connect(verbs.RC)
			move(c, a, b, verbs.Write, size)
		}
		for i, slave := range slaves {
			if bytes := sent(slave) - before[i]; bytes < size {
				c.Errorf("%s sent only %d bytes", slave, bytes)
			}
		}
	})
}
