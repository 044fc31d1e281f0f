//go:build full

package transport_test

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/testenv/guest"
	"github.com/xroce/xroce/verbs"
)

// It runs in the guest, whose kernel is known to have 802.1Q.
func TestServiceLevelIsTheVLANPriority(t *testing.T) {
	if !guest.Inside() {
		guest.Boot(t, guest.Options{}).Rerun(t)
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
		read := tap(c, bridge.Switch, bridge.Hosts[0].Port)
		c.Attr.Path = verbs.Path{ServiceLevel: level, TrafficClass: dscp << 2, HopLimit: hops}
		a, b := c.Connect(verbs.RC)
		move(c, a, b, verbs.Write, 8)
		for acknowledged := false; !acknowledged; {
			frame, tag := read()
			var p wire.Packet
			if p.Parse(frame) != nil {
				continue
			}
			if tag != level<<13|vlan || p.TrafficClass>>2 != dscp || p.HopLimit != hops {
				c.Errorf("%s has the tag %#x and the envelope %+v", p.Opcode, tag, p.Envelope)
			}
			acknowledged = p.Opcode.Layout().Operation == wire.Acknowledge
		}
	})
}

// tap returns a function that reads a port's next frame and its VLAN tag. The kernel
// hands the tag over apart from the frame, and pcapgo would keep only the ID.
func tap(c *rig.Case, ns *testenv.Namespace, port string) (read func() ([]byte, uint16)) {
	var fd int
	xrocetest.Do(c.T, ns, func() error {
		fd = rig.Must(unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0))
		all := binary.NativeEndian.Uint16([]byte{0, unix.ETH_P_ALL})
		return unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: all, Ifindex: rig.Must(net.InterfaceByName(port)).Index})
	})
	c.Cleanup(func() { c.Check(unix.Close(fd)) })
	c.Check(unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_AUXDATA, 1))
	return func() ([]byte, uint16) {
		if !readable(c, fd, xrocetest.Patience) {
			c.Fatal("no frame came")
		}
		frame, control := make([]byte, 2048), make([]byte, 128)
		n, controlLen, _, _, err := unix.Recvmsg(fd, frame, control, 0)
		c.Check(err)
		var aux unix.TpacketAuxdata
		rig.Must(binary.Decode(rig.Must(unix.ParseSocketControlMessage(control[:controlLen]))[0].Data, binary.NativeEndian, &aux))
		return frame[:n], aux.Vlan_tci
	}
}
