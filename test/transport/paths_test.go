package transport_test

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
)

func secondAddress(n *rig.Node) netip.Addr { return n.Sim.Host.SecondIPv4 }

// arm gives both ends an alternate path, and sends enough for each to hear of the other's.
func arm(c *rig.Case, a, b *rig.End, address func(*rig.Node) netip.Addr) {
	for _, ends := range [][2]*rig.End{{a, b}, {b, a}} {
		alternate := verbs.Path{Local: address(ends[0].Node), Peer: address(ends[1].Node)}
		c.Check(ends[0].Modify(verbs.Attr{AltPath: alternate, Migration: verbs.Rearm}, verbs.AttrAltPath|verbs.AttrMigration))
	}
	a.Do(verbs.SendWR{Op: verbs.Write})
	wantMigration(c, verbs.Armed, a, b)
}

func wantMigration(c *rig.Case, want verbs.MigrationState, ends ...*rig.End) {
	c.Helper()
	for _, e := range ends {
		if got := rig.Must(e.Query()).Migration; got != want {
			c.Fatalf("migration state %d, want %d", got, want)
		}
	}
}

func wantMigrated(c *rig.Case, address func(*rig.Node) netip.Addr, ends ...*rig.End) {
	c.Helper()
	for _, e := range ends {
		c.WantEvents(e.Node, e.Event(verbs.EventPathMigrated))
		e.WantState(verbs.ReadyToSend)
		if got := rig.Must(e.Query()).Path.Local; got != address(e.Node) {
			c.Errorf("the QP sends from %s", got)
		}
	}
	wantMigration(c, verbs.Migrated, ends...)
}

func TestMigration(t *testing.T) {
	w := rig.Simulated(t)
	for _, op := range []verbs.Op{verbs.Write, verbs.Send, verbs.Read} {
		for _, service := range []verbs.QPType{verbs.RC, verbs.XRCInitiator} {
			w.Each(t, fmt.Sprint(service, " ", op, " loses its path"), func(c *rig.Case) {
				c.Size = 1 << 20
				a, b := c.Connect(service)
				arm(c, a, b, secondAddress)
				packets := 0
				c.Tap(func(from *rig.Node, p *wire.Packet) bool {
					packets++
					return packets < 300 || p.Source == secondAddress(from)
				})
				move(c, a, b, op, c.Size-64)
				wantMigrated(c, secondAddress, a, b)
			})
		}
	}
	w.Each(t, "on request, and back", func(c *rig.Case) {
		c.Size = 1 << 20
		a, b := c.Connect(verbs.RC)
		for i, address := range []func(*rig.Node) netip.Addr{secondAddress, c.Addr} {
			arm(c, a, b, address)
			a.Post(write(a, b, uint64(i), 0, c.Size))
			c.Net.Run(4 * c.Net.Delay)
			c.Check(a.Modify(verbs.Attr{Migration: verbs.Migrated}, verbs.AttrMigration))
			c.Tap(func(from *rig.Node, p *wire.Packet) bool { return p.Source == address(from) })
			a.Sent(uint64(i), verbs.Success)
			c.Holds(b.MR.Bytes(), pattern.Seed(i))
			wantMigrated(c, address, a, b)
		}
		c.WantCount(c.A, "ack_timeouts", 0)
	})
	w.Each(t, "requested by the end that has nothing to send", func(c *rig.Case) {
		a, b := c.Connect(verbs.RC)
		arm(c, a, b, secondAddress)
		c.Check(b.Modify(verbs.Attr{Migration: verbs.Migrated}, verbs.AttrMigration))
		move(c, a, b, verbs.Write, 3000)
		wantMigrated(c, secondAddress, a, b)
		c.WantCount(c.A, "ack_timeouts", 0)
	})
	w.Once(t, "not unless both ends are armed", func(c *rig.Case) {
		a, b := c.Connect(verbs.RC)
		c.Is("Rearm with no path", a.Modify(verbs.Attr{Migration: verbs.Rearm}, verbs.AttrMigration), verbs.ErrInvalid)
		alternate := verbs.Path{Local: secondAddress(c.A), Peer: secondAddress(c.B)}
		c.Check(a.Modify(verbs.Attr{AltPath: alternate, Migration: verbs.Rearm}, verbs.AttrAltPath|verbs.AttrMigration))
		move(c, a, b, verbs.Write, 8)
		wantMigration(c, verbs.Rearm, a)
		c.Tap(func(from *rig.Node, p *wire.Packet) bool { return p.Source == secondAddress(from) })
		a.Post(write(a, b, 1, 0, 8))
		a.Sent(1, verbs.ErrRetryExceeded)
	})
	w.Once(t, "both paths are lost", func(c *rig.Case) {
		a, b := c.Connect(verbs.RC)
		arm(c, a, b, secondAddress)
		c.Tap(func(*rig.Node, *wire.Packet) bool { return false })
		a.Post(write(a, b, 1, 0, 8))
		a.Sent(1, verbs.ErrRetryExceeded)
	})
}

func TestMarking(t *testing.T) {
	rig.Simulated(t).Each(t, "of requests and answers", func(c *rig.Case) {
		c.Attr.Path = verbs.Path{TrafficClass: 26 << 2, HopLimit: 9, FlowLabel: 0x12345}
		a, b := c.Connect(verbs.RC)
		c.Tap(func(_ *rig.Node, p *wire.Packet) bool {
			if p.TrafficClass>>2 != 26 || p.HopLimit != 9 || p.SourcePort != 0xe341 || c.IPv6 && p.FlowLabel != 0x12345 {
				c.Errorf("%s has the envelope %+v", p.Opcode, p.Envelope)
			}
			return true
		})
		move(c, a, b, verbs.Write, 3000)
		move(c, a, b, verbs.Read, 3000)
	})
}
