package transport_test

import (
	"strings"
	"testing"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
)

func newSRQ(c *rig.Case, config verbs.SRQConfig) *verbs.SRQ {
	return rig.Keep(c, rig.Must(c.B.PD.NewSRQ(config)))
}

func connectToSRQ(c *rig.Case, kind verbs.QPType, srq *verbs.SRQ) (a, b *rig.End) {
	a, b = c.NewEnd(c.A, verbs.QPConfig{Type: kind}), c.NewEnd(c.B, verbs.QPConfig{Type: kind, SRQ: srq})
	c.Join(a, b)
	return a, b
}

func testSRQ(t *testing.T, w *rig.World) {
	w.Each(t, "serves every service in turn", func(c *rig.Case) {
		srq := newSRQ(c, verbs.SRQConfig{Depth: 1})
		for _, kind := range []verbs.QPType{verbs.RC, verbs.UC, verbs.UD} {
			a, b := connectToSRQ(c, kind, srq)
			move(c, a, b, verbs.SendImm, 3000)
			_, err := b.PostRecv(verbs.RecvWR{})
			c.Is("a receive on the QP", err, verbs.ErrInvalid)
		}
		c.Is("closing it under its QPs", srq.Close(), verbs.ErrBusy)
	})
	w.Each(t, "messages interleave", func(c *rig.Case) {
		srq := newSRQ(c, verbs.SRQConfig{})
		slow, first := connectToSRQ(c, verbs.RC, srq)
		fast, second := connectToSRQ(c, verbs.RC, srq)
		first.Recv(1, 0, 4000)
		second.Recv(2, 0, 4000)
		c.Tap(func(_ *rig.Node, p *wire.Packet) bool { return p.DestQPN != first.Number() || p.PSN == rig.FirstPSN })
		slow.Post(send(slow, 1, 3000))
		fast.Do(send(fast, 2, 3000))
		second.Received(2, verbs.Success)
		first.Quiet()
		c.Net.Tap = nil
		first.Received(1, verbs.Success)
		c.Holds(first.Bytes(0, 3000), 1)
		c.Holds(second.Bytes(0, 3000), 2)
	})
	w.Each(t, "a failed QP takes only the receive that it held", func(c *rig.Case) {
		srq := newSRQ(c, verbs.SRQConfig{})
		a, b := connectToSRQ(c, verbs.RC, srq)
		other, survivor := connectToSRQ(c, verbs.RC, srq)
		b.Recv(1, 0, 4000)
		survivor.Recv(2, 0, 4000)
		c.Tap(func(_ *rig.Node, p *wire.Packet) bool { return p.PSN == rig.FirstPSN })
		a.Post(send(a, 1, 3000))
		c.Settle()
		b.Move(verbs.Error)
		b.Received(1, verbs.ErrFlushed)
		b.Quiet()
		c.WantEvents(c.B, b.Event(verbs.EventLastReceive))
		other.Do(send(other, 2, 8))
		survivor.Received(2, verbs.Success)
	})
	w.Each(t, "limit", func(c *rig.Case) {
		srq := newSRQ(c, verbs.SRQConfig{Depth: 4})
		a, b := connectToSRQ(c, verbs.RC, srq)
		for range 4 {
			b.Recv(0, 0, 8)
		}
		c.Is("a limit past the depth", srq.SetLimit(5), verbs.ErrInvalid)
		c.Check(srq.SetLimit(3))
		for _, events := range [][]verbs.Event{nil, {{Type: verbs.EventSRQLimit, SRQ: srq}}, nil} {
			a.Do(send(a, 1, 8))
			c.WantEvents(c.B, events...)
		}
		if info := rig.Must(srq.Query()); info.Limit != 0 {
			c.Errorf("the limit is still %d", info.Limit)
		}
	})
	w.Each(t, "resizing keeps the receives in order", func(c *rig.Case) {
		srq := newSRQ(c, verbs.SRQConfig{Depth: 3})
		a, b := connectToSRQ(c, verbs.RC, srq)
		posted, received := 0, 0
		for _, depth := range []int{3, 5, 100, 2, 9} {
			c.Check(srq.Resize(depth))
			for ; posted < received+depth; posted++ {
				b.Recv(uint64(posted), 8*posted, 8)
			}
			_, err := srq.PostRecv(verbs.RecvWR{})
			c.Is("a receive past the depth", err, verbs.ErrQueueFull)
			c.Is("shrinking below the receives", srq.Resize(depth-1), verbs.ErrInvalid)
			for ; received < posted-2; received++ {
				a.Do(send(a, uint64(received), 8))
				b.Received(uint64(received), verbs.Success)
				c.Holds(b.Bytes(8*received, 8), pattern.Seed(received))
			}
		}
	})
}

func TestXRC(t *testing.T) {
	w := rig.Simulated(t)
	w.Each(t, "each message picks its SRQ and PD", func(c *rig.Case) {
		a, b := c.Connect(verbs.XRCInitiator)
		pd, cq := rig.Keep(c, rig.Must(c.B.NewPD())), rig.Keep(c, rig.Must(c.B.NewCQ(4)))
		srq := rig.Keep(c, rig.Must(pd.NewSRQ(verbs.SRQConfig{Domain: b.Config().Domain, CQ: cq})))
		mr := c.NewMR(pd, 8000, rig.Rights)
		rig.Must(srq.PostRecv(verbs.RecvWR{ID: 5, Local: mr.Slice(0, 4000)}))
		move(c, a, b, verbs.Send, 3000)

		wr := send(a, 1, 3000)
		wr.SRQ = srq.Number()
		a.Do(wr)
		if got := c.Next(cq, 5, verbs.Success); got.QPN != b.Number() {
			c.Errorf("completion %+v", got)
		}
		wr.Op, wr.Remote = verbs.Write, mr.Region().At(4000)
		a.Do(wr)
		c.Holds(mr.Bytes()[:3000], 1)
		c.Holds(mr.Bytes()[4000:7000], 1)

		wr.SRQ = b.SRQ.Number()
		a.Post(wr)
		a.Sent(1, verbs.ErrRemoteAccess)
	})
	for name, number := range map[string]func(*rig.Case) verbs.SRQN{
		"of another domain": func(c *rig.Case) verbs.SRQN { return c.NewEnd(c.B, verbs.QPConfig{Type: verbs.XRCTarget}).SRQ.Number() },
		"of no domain":      func(c *rig.Case) verbs.SRQN { return newSRQ(c, verbs.SRQConfig{}).Number() },
		"that is a QP's": func(c *rig.Case) verbs.SRQN {
			return verbs.SRQN(c.NewEnd(c.B, verbs.QPConfig{}).Number()) % verbs.SRQN(verbs.MaxQPs)
		},
		"out of range": func(*rig.Case) verbs.SRQN { return 0xffffff },
		"that is closed": func(c *rig.Case) verbs.SRQN {
			srq := c.NewEnd(c.B, verbs.QPConfig{Type: verbs.XRCTarget}).SRQ
			c.Check(srq.Close())
			return srq.Number()
		},
	} {
		w.Once(t, "an SRQ "+name, func(c *rig.Case) {
			a, b := c.Connect(verbs.XRCInitiator)
			a.Post(verbs.SendWR{ID: 1, Op: verbs.Send, SRQ: number(c)})
			a.Sent(1, verbs.ErrRemoteInvalidSRQ)
			c.WantEvents(c.B, b.Event(verbs.EventInvalidRequest))
		})
	}
	w.Each(t, "an SRQ closes within a message", func(c *rig.Case) {
		a, b := c.Connect(verbs.XRCInitiator)
		b.Recv(1, 0, 4000)
		c.Tap(func(_ *rig.Node, p *wire.Packet) bool { return p.PSN == rig.FirstPSN })
		a.Post(send(a, 1, 3000))
		c.Settle()
		c.Check(b.SRQ.Close())
		c.Net.Tap = nil
		a.Sent(1, verbs.ErrRetryExceeded)
		b.WantState(verbs.Error)
		c.Untouched(b.MR.Bytes()[1024:])
	})
	w.Once(t, "a domain is not shared", func(c *rig.Case) {
		domain := rig.Keep(c, rig.Must(c.A.NewXRCDomain()))
		_, qpErr := c.B.PD.NewQP(verbs.QPConfig{Type: verbs.XRCTarget, Domain: domain})
		_, srqErr := c.B.PD.NewSRQ(verbs.SRQConfig{Domain: domain, CQ: rig.Keep(c, rig.Must(c.B.NewCQ(1)))})
		for _, err := range []error{qpErr, srqErr} {
			if err == nil || !strings.Contains(err.Error(), "cannot be shared") {
				c.Errorf("got %v", err)
			}
		}
	})
}
