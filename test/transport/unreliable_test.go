package transport_test

import (
	"encoding/binary"
	"fmt"
	"slices"
	"testing"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
)

func TestUCLoss(t *testing.T) {
	w := rig.Simulated(t)
	for lost := range uint32(3) {
		lose := func(c *rig.Case) {
			c.Tap(func(from *rig.Node, p *wire.Packet) bool {
				if from == c.B {
					c.Errorf("the receiver sent %s", p.Opcode)
				}
				return p.PSN != rig.FirstPSN.Add(lost)
			})
		}
		w.Each(t, fmt.Sprint("SEND loses packet ", lost), func(c *rig.Case) {
			a, b := c.Connect(verbs.UC)
			lose(c)
			b.Recv(1, 0, 4000)
			b.Recv(2, 4000, 4000)
			a.Do(send(a, 1, 3000))
			b.Quiet()
			a.Do(send(a, 2, 2500))
			if got := b.Received(1, verbs.Success); got.Len != 2500 {
				c.Errorf("the reused receive holds %d bytes", got.Len)
			}
			c.Holds(b.Bytes(0, 2500), 2)
			b.Quiet()
			c.WantCount(c.A, "retransmits", 0)
		})
		w.Each(t, fmt.Sprint("WRITE loses packet ", lost), func(c *rig.Case) {
			a, b := c.Connect(verbs.UC)
			lose(c)
			b.Recv(1, 0, 0)
			for id := range uint64(2) {
				wr := write(a, b, id, 4000*int(id), 3000)
				wr.Op, wr.Imm = verbs.WriteImm, uint32(id)
				a.Do(wr)
			}
			if got := b.Received(1, verbs.Success); got.Imm != 1 {
				c.Errorf("the broken message completed: %+v", got)
			}
			c.Untouched(b.MR.Bytes()[1024*lost : 4000])
			c.Holds(b.Bytes(4000, 3000), 1)
		})
	}
	w.Each(t, "a fault loses only its message", func(c *rig.Case) {
		a, b := c.Connect(verbs.UC)
		a.Do(send(a, 1, 2000))
		c.Settle()
		c.WantCount(c.B, "drop_no_receive", 1)
		b.Recv(1, 0, 100)
		badKey := write(a, b, 2, 0, 2000)
		badKey.Remote.Key ^= 1
		a.Do(badKey)
		a.Do(send(a, 3, 101))
		b.Quiet()
		c.Untouched(b.MR.Bytes())
		a.Do(send(a, 4, 100))
		b.Received(1, verbs.Success)
		c.Holds(b.Bytes(0, 100), 4)
		c.WantEvents(c.B)
	})
}

func TestUD(t *testing.T) {
	w := rig.Simulated(t)
	w.Each(t, "the GRH leads back", func(c *rig.Case) {
		c.Attr.Path = verbs.Path{TrafficClass: 26 << 2, HopLimit: 9, FlowLabel: 0x12345}
		a, b := c.Connect(verbs.UD)
		copy(b.Bytes(0, verbs.GRHLen), slices.Repeat([]byte{0xff}, verbs.GRHLen))
		b.Recv(1, 0, 200)
		a.Do(send(a, 1, 100))
		got := b.Received(1, verbs.Success)
		if got.Flags != c.GRHFlags() || got.SourceQPN != a.Number() {
			c.Errorf("completion %+v", got)
		}
		checkGRH(c, b.Bytes(0, verbs.GRHLen))

		back := rig.Keep(c, rig.Must(c.B.PD.NewAH(rig.Must(verbs.ReplyPath(b.Bytes(0, verbs.GRHLen))))))
		a.Recv(2, 1000, 200)
		b.Do(verbs.SendWR{Op: verbs.Send, Local: b.MR.Slice(verbs.GRHLen, 100), To: verbs.Destination{AH: back, QPN: got.SourceQPN}})
		a.Received(2, verbs.Success)
		c.Holds(a.Bytes(1000+verbs.GRHLen, 100), 1)
	})
	w.Each(t, "drops", func(c *rig.Case) {
		a, b := c.Connect(verbs.UD)
		a.Do(send(a, 1, 8))
		c.Settle()
		b.Recv(1, 0, verbs.GRHLen+8)
		a.Do(verbs.SendWR{Op: verbs.Send, To: verbs.Destination{QKey: rig.QKey + 1}})
		a.Do(send(a, 2, 9))
		b.Quiet()
		c.Untouched(b.MR.Bytes())
		for _, counter := range []string{"drop_no_receive", "drop_bad_qkey", "drop_invalid_unreliable"} {
			c.WantCount(c.B, counter, 1)
		}
		// The top bit stands for the sender's own Q_Key.
		a.Do(verbs.SendWR{Op: verbs.Send, To: verbs.Destination{QKey: 1 << 31}})
		b.Received(1, verbs.Success)
	})
	w.Each(t, "past the MTU", func(c *rig.Case) {
		a, _ := c.Connect(verbs.UD)
		a.Post(send(a, 1, int(c.A.Port().MTU)+1))
		a.Sent(1, verbs.ErrLocalLength)
		a.WantState(verbs.SendQueueError)
		c.WantCount(c.A, "tx_packets", 0)
	})
}

func checkGRH(c *rig.Case, grh []byte) {
	from, to := c.Addr(c.A).AsSlice(), c.Addr(c.B).AsSlice()
	if c.IPv6 {
		if binary.BigEndian.Uint32(grh)&^(3<<20) != 0x66812345 || grh[7] != 9 || !slices.Equal(grh[8:], slices.Concat(from, to)) {
			c.Errorf("the GRH is % x", grh)
		}
		return
	}
	c.Untouched(grh[:20])
	ip, sum := grh[20:], 0
	for word := range slices.Chunk(ip, 2) {
		sum += int(binary.BigEndian.Uint16(word))
	}
	if ip[0] != 0x45 || ip[1]>>2 != 26 || ip[8] != 9 || sum%0xffff != 0 || !slices.Equal(ip[12:], slices.Concat(from, to)) {
		c.Errorf("the GRH is % x", grh)
	}
}

// member returns a UD QP that has joined the case's group and has a receive posted.
func member(c *rig.Case, n *rig.Node) *rig.End {
	e := c.NewEnd(n, verbs.QPConfig{Type: verbs.UD})
	c.Check(e.Activate())
	c.Check(e.Join(c.Group()))
	e.Recv(1, 1000, 200)
	return e
}

// multicast sends to the case's group, and requires that the members get it.
func multicast(c *rig.Case, from *rig.End, members ...*rig.End) {
	c.Helper()
	wr := send(from, 9, 100)
	wr.To = verbs.Destination{AH: rig.Keep(c, rig.Must(from.Node.PD.NewAH(verbs.Path{Peer: c.Group()}))), QKey: rig.QKey}
	from.Do(wr)
	for _, m := range members {
		if got := m.Received(1, verbs.Success); got.SourceQPN != from.Number() {
			c.Errorf("completion %+v", got)
		}
		c.Holds(m.Bytes(1000+verbs.GRHLen, 100), 9)
		clear(m.MR.Bytes())
		m.Recv(1, 1000, 200)
	}
}

func TestMulticast(t *testing.T) {
	w := rig.Simulated(t)
	neighbour := rig.StartSimulated(w.B.Sim.Host)
	w.Each(t, "one copy for each member", func(c *rig.Case) {
		starved, otherKey := c.NewEnd(c.B, verbs.QPConfig{Type: verbs.UD}), member(c, c.B)
		c.Check(starved.Activate())
		c.Check(starved.Join(c.Group()))
		c.Check(otherKey.Modify(verbs.Attr{QKey: 5}, verbs.AttrQKey))
		sender, local, remote, second := member(c, c.A), member(c, c.A), member(c, c.B), member(c, neighbour)
		c.Check(remote.Join(c.Group()))
		c.Tap(func(_ *rig.Node, p *wire.Packet) bool {
			mac := map[bool]string{false: "01:00:5e:01:02:03", true: "33:33:00:02:00:03"}[c.IPv6]
			if p.DestQPN != 0xffffff || p.DestMAC.String() != mac {
				c.Errorf("sent to QP %#x at %s", p.DestQPN, p.DestMAC)
			}
			return true
		})

		multicast(c, sender, sender, local, remote, second)
		c.Check(remote.Leave(c.Group()))
		c.Is("leaving twice", remote.Leave(c.Group()), verbs.ErrInvalid)
		multicast(c, sender, sender, local, second)
		for _, e := range []*rig.End{sender, local, remote, second, starved, otherKey} {
			e.Quiet()
		}
	})
	w.Once(t, "only UD, and only groups", func(c *rig.Case) {
		c.Is("an RC QP", c.NewEnd(c.A, verbs.QPConfig{}).Join(c.Group()), verbs.ErrInvalid)
		c.Is("a unicast address", member(c, c.A).Join(c.B.IPv4), verbs.ErrInvalid)
	})
}
