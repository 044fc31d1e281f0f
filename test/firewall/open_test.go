package firewall_test

import (
	"encoding/binary"
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

func wantNoDrops(c *rig.Case) {
	c.Helper()
	for _, n := range []*rig.Node{c.A, c.B} {
		for _, counter := range []string{"drop_out_of_sequence", "early_kept", "drop_bad_icrc", "drop_bad_length"} {
			c.WantCount(n, counter, 0)
		}
	}
	c.Await("every packet to come through", func() bool { return c.Counted(c.B, "drop_firewall") == 0 })
	if c.Counted(c.B, "firewall_checked") == 0 {
		c.Error("no packet was put to the firewall")
	}
}

// datagrams sends a burst, the first that the receiver has of this sender, and requires all in order.
func datagrams(c *rig.Case, a, b *rig.End, to verbs.Destination) {
	const count, size = 100, 64
	var burst []verbs.SendWR
	for i := range count {
		b.Recv(uint64(i), i*(verbs.GRHLen+size), verbs.GRHLen+size)
		pattern.Seed(i).Fill(a.Bytes(i*size, size))
		burst = append(burst, verbs.SendWR{ID: uint64(i), Op: verbs.Send, Local: a.MR.Slice(i*size, size), To: to})
	}
	a.Post(burst...)
	for i := range count {
		a.Sent(uint64(i), verbs.Success)
		b.Received(uint64(i), verbs.Success)
		c.Holds(b.Bytes(i*(verbs.GRHLen+size)+verbs.GRHLen, size), pattern.Seed(i))
	}
}

func TestAnOpenPortLosesNothing(t *testing.T) {
	inEachHook(t, func(t *testing.T, mode loader.Mode) {
		w := rig.VethIn(t, mode)
		eachVersion(t, w, "first datagrams", func(c *rig.Case) {
			a, b := c.Connect(verbs.UD)
			setRules(c, c.A, strict)
			setRules(c, c.B, strict)
			datagrams(c, a, b, verbs.Destination{})
			c.Check(b.Join(c.Group()))
			datagrams(c, a, b, verbs.Destination{AH: rig.Keep(c, rig.Must(a.Node.PD.NewAH(verbs.Path{Peer: c.Group()})))})
			wantNoDrops(c)
		})
		eachVersion(t, w, "a stream that is looked at again", stream)
	})
}

// stream keeps WRITEs and atomics in flight, with no timer, while the rules change.
func stream(c *rig.Case) {
	const looks, depth = 5, 8
	c.Attr.Timeout = 0
	a, b := c.Connect(verbs.RC)
	changes := xrocetest.Start(c.T, c.B.Host.Namespace, "sh", "-c",
		strings.Repeat("nft add table inet other; nft delete table inet other; sleep 0.03; ", looks)+"echo done")
	for sum := uint64(0); changes.Stdout() == ""; sum += depth {
		for i := range depth {
			a.Post(verbs.SendWR{Op: verbs.Write, Local: a.MR.Slice(1024, 4096), Remote: b.At(1024)},
				verbs.SendWR{Op: verbs.FetchAdd, Local: a.MR.Slice(8*i, 8), Remote: b.At(0), Operand: 1})
		}
		for i := range depth {
			a.Sent(0, verbs.Success)
			a.Sent(0, verbs.Success)
			if got := binary.NativeEndian.Uint64(a.Bytes(8*i, 8)); got != sum+uint64(i) {
				c.Fatalf("atomic %d returned %d", sum+uint64(i), got)
			}
		}
	}
	c.Check(changes.Wait())
	change(c, c.B, "nft", "add table inet last; delete table inet last")
	wantOpen(c)
	wantNoDrops(c)
	c.Await("the hook to serve the peer again", func() bool {
		before := c.Counted(c.B, "firewall_checked")
		return write(c, a, b, 0) && c.Counted(c.B, "firewall_checked") == before
	})
}

func TestThePortMayBeAnothers(t *testing.T) {
	t.Parallel()
	rig.VethIn(t, loader.TC).Once(t, "as Soft-RoCE's", func(c *rig.Case) {
		xrocetest.Do(c.T, c.B.Host.Namespace, func() error {
			rig.Keep(c, rig.Must(net.ListenUDP("udp", &net.UDPAddr{Port: wire.UDPPort})))
			return nil
		})
		setRules(c, c.B, strict)
		wantOpen(c)
		wantNoDrops(c)
	})
}

// The kernel would drop these packets for their source, which is the host's own address.
func TestBothEndsInOneNamespace(t *testing.T) {
	t.Parallel()
	host := testenv.StartPair(t, testenv.Options{}).A
	xrocetest.IP(t, host.Namespace, "link add left up type veth peer name right", "link set right up",
		"address add 10.0.0.1/24 dev left", "address add 10.0.0.2/24 dev right")
	xrocetest.Run(t, host.Namespace, "nft", onHook("input", "tcp dport 23 drop"))
	open := func(name string) *verbs.Device {
		xrocetest.Attach(t, host, agent.Config{Interface: name})
		return xrocetest.OpenInterface(t, host, name)
	}
	xrocetest.Connect(t, open("left"), netip.MustParseAddr("10.0.0.1"), open("right"), netip.MustParseAddr("10.0.0.2"))
}

func TestVerdictsOutliveTheAgent(t *testing.T) {
	t.Parallel()
	rig.VethApart(t).Once(t, "IPv4 is open and IPv6 closed", func(c *rig.Case) {
		host := c.B.Host
		setRules(c, c.B, onHook("input", "meta nfproto ipv6 udp dport 4791 drop"))
		c.Attr.Timeout = 0
		a, b := c.Connect(verbs.RC)
		c.IPv6 = true
		impatient(c)
		var closed [3][2]*rig.End
		for i := range closed {
			closed[i][0], closed[i][1] = c.Connect(verbs.RC)
		}
		wantClosed(c, closed[0][0], closed[0][1])
		stands := func(round int) {
			if !write(c, a, b, 0) {
				c.Error("the open peer's WRITE failed")
			}
			wantClosed(c, closed[round][0], closed[round][1])
		}

		xrocetest.KillAgent(c.T, status(c, c.B))
		stands(1)
		xrocetest.Run(c.T, host.Namespace, xrocetest.Binary(c.T), xrocetest.AttachCommand(host, xrocetest.Mode(c.T, host))...)
		stands(2)
	})
}
