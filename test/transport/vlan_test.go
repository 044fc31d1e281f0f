//go:build full

package transport_test

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gopacket/gopacket/pcapgo"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/wire"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/testenv/guest"
	"github.com/xroce/xroce/verbs"
)

// It runs in the guest, whose kernel is known to have 802.1Q.
func TestServiceLevelIsTheVLANPriority(t *testing.T) {
	const insideGuest = "XROCE_TEST_INSIDE_GUEST"
	if os.Getenv(insideGuest) == "" {
		command := fmt.Sprintf("%s=1 %s -test.v -test.run %s", insideGuest, rig.Must(os.Executable()), t.Name())
		if result, err := guest.Boot(t, guest.Options{}).Run(t.Context(), command); err != nil || !strings.Contains(result.Stdout, "--- PASS") {
			t.Fatal(err, result.Stdout)
		}
		return
	}
	const vlan, level, dscp, hops = 10, 5, 26, 9
	bridge := testenv.StartBridge(t, 2, testenv.Options{})
	var nodes []*rig.Node
	for i, host := range bridge.Hosts {
		ipv4, ipv6 := fmt.Sprint("198.51.100.", i+1), fmt.Sprint("2001:db8:a::", i+1)
		xrocetest.IP(t, host.Namespace, fmt.Sprintf("link add link %s name tagged up type vlan id %d", host.Interface, vlan),
			"address add "+ipv4+"/24 dev tagged", "address add "+ipv6+"/64 dev tagged nodad")
		n := rig.Attach(t, host, agent.Config{})
		n.IPv4, n.IPv6 = netip.MustParseAddr(ipv4), netip.MustParseAddr(ipv6)
		nodes = append(nodes, n)
	}
	w := &rig.World{A: nodes[0], B: nodes[1]}
	w.Each(t, "of a request and its ACK", func(c *rig.Case) {
		var tap *pcapgo.EthernetHandle
		xrocetest.Do(c.T, bridge.Switch, func() (err error) {
			tap, err = pcapgo.NewEthernetHandle(bridge.Hosts[0].Port)
			return err
		})
		defer tap.Close()
		defer time.AfterFunc(xrocetest.Patience, func() { _ = tap.Close() }).Stop()

		c.Attr.Path = verbs.Path{ServiceLevel: level, TrafficClass: dscp << 2, HopLimit: hops}
		a, b := c.Connect(verbs.RC)
		move(c, a, b, verbs.Write, 8)
		for acknowledged := false; !acknowledged; {
			frame, info, err := tap.ReadPacketData()
			c.Check(err)
			var p wire.Packet
			if p.Parse(frame) != nil {
				continue
			}
			// The kernel hands the tag over apart from the frame.
			if !slices.Contains(info.AncillaryData, any(level<<13|vlan)) || p.TrafficClass>>2 != dscp || p.HopLimit != hops {
				c.Errorf("%s has the tag %#x and the envelope %+v", p.Opcode, info.AncillaryData, p.Envelope)
			}
			acknowledged = p.Opcode.Layout().Operation == wire.Acknowledge
		}
	})
}
