package transport_test

import (
	"strings"
	"testing"

	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
)

func testCQ(t *testing.T, w *rig.World) {
	newCQ := func(c *rig.Case, n *rig.Node, depth int) *verbs.CQ { return rig.Keep(c, rig.Must(n.NewCQ(depth))) }
	w.Each(t, "resizing keeps completions in order", func(c *rig.Case) {
		a, b := c.NewEnd(c.A, verbs.QPConfig{SendCQ: newCQ(c, c.A, 3)}), c.NewEnd(c.B, verbs.QPConfig{})
		c.Join(a, b)
		var posted, polled uint64
		for _, depth := range []int{3, 3, 10, 2, 5} {
			c.Check(a.SendCQ.Resize(depth))
			for ; posted < polled+uint64(depth); posted++ {
				a.Post(write(a, b, posted, 0, 8))
			}
			c.Settle()
			c.Is("shrinking below the completions", a.SendCQ.Resize(depth-1), verbs.ErrInvalid)
			for ; polled < posted-2; polled++ {
				a.Sent(polled, verbs.Success)
			}
		}
	})
	for _, side := range []string{"sender", "receiver"} {
		w.Each(t, "overflow at the "+side, func(c *rig.Case) {
			configs := map[string]verbs.QPConfig{}
			node := map[string]*rig.Node{"sender": c.A, "receiver": c.B}[side]
			cq := newCQ(c, node, 2)
			configs[side] = verbs.QPConfig{SendCQ: cq, RecvCQ: cq}
			a, b := c.NewEnd(c.A, configs["sender"]), c.NewEnd(c.B, configs["receiver"])
			c.Join(a, b)
			for id := range uint64(3) {
				b.Recv(id, 0, 8)
				a.Post(send(a, id, 8))
			}
			failed, other := a, b
			if node == c.B {
				failed, other = b, a
			}
			c.Await("the QP to fail", func() bool { return failed.State() == verbs.Error })
			c.WantEvents(node, verbs.Event{Type: verbs.EventCQOverflow, CQ: cq}, failed.Event(verbs.EventQPFatal))
			other.WantStateAfterPeerFailed(verbs.ReadyToSend)
			c.Next(cq, 0, verbs.Success)
			c.Next(cq, 1, verbs.Success)
			_, err := cq.Poll(make([]verbs.Completion, 1))
			c.Is("polling on", err, verbs.ErrOverflow)
		})
	}
	w.Each(t, "a channel hears once of what it asked for", func(c *rig.Case) {
		a, b := c.Connect(verbs.RC)
		channel := rig.Keep(c, rig.Must(verbs.NewChannel()))
		notifies := func(flags verbs.SendFlags, want bool) {
			c.Helper()
			b.Recv(0, 0, 0)
			a.Do(verbs.SendWR{Op: verbs.Send, Flags: flags})
			c.Settle()
			if cq, got := channel.Next(); got != want || got && cq != b.RecvCQ {
				c.Errorf("notified: %t", got)
			}
		}
		c.Check(b.RecvCQ.Notify(channel, false))
		notifies(0, true)
		notifies(verbs.Solicited, false)
		c.Check(b.RecvCQ.Notify(channel, true))
		notifies(0, false)
		notifies(verbs.Solicited, true)

		c.Check(b.RecvCQ.Notify(channel, true))
		b.Recv(0, 0, 0)
		b.Move(verbs.Error)
		if _, ok := channel.Next(); !ok {
			c.Error("an error did not count as solicited")
		}
	})
	w.Once(t, "closing withdraws events", func(c *rig.Case) {
		a, b := c.Connect(verbs.RC)
		reach(a, verbs.Write, verbs.Remote{}, verbs.ErrRemoteAccess)
		b.WantState(verbs.Error)
		c.Is("closing a CQ in use", b.RecvCQ.Close(), verbs.ErrBusy)
		c.Check(b.Close())
		c.WantEvents(c.B)
		_, err := b.PostSend(verbs.SendWR{})
		c.Is("posting to a closed QP", err, verbs.ErrClosed)
	})
}

func failure[T any](_ T, err error) error { return err }

func TestLimitsNameThemselves(t *testing.T) {
	rig.Simulated(t).Once(t, "all", func(c *rig.Case) {
		a, b := c.Connect(verbs.RC)
		pd, srq := c.A.PD, newSRQ(c, verbs.SRQConfig{})
		newQP := func(config verbs.QPConfig) (*verbs.QP, error) {
			config.SendCQ, config.RecvCQ = a.SendCQ, a.RecvCQ
			return pd.NewQP(config)
		}
		// fill makes objects until the device refuses. They go with the device.
		fill := func(want int, create func() error) (err error) {
			n := -1
			for ; err == nil; n++ {
				err = create()
			}
			if n != want {
				c.Errorf("%v after %d, want %d", err, n, want)
			}
			return err
		}
		other := rig.StartSimulated(c.A.Sim.Host)
		cq := rig.Must(other.NewCQ(1))
		b.Move(verbs.SendQueueDrain)
		buffer := a.MR.Slice(0, 1)

		for _, past := range []struct {
			limit string
			err   error
		}{
			{"MaxCQDepth", failure(c.A.NewCQ(verbs.MaxCQDepth + 1))},
			{"MaxCQDepth", a.SendCQ.Resize(verbs.MaxCQDepth + 1)},
			{"MaxQueueDepth", failure(newQP(verbs.QPConfig{SendDepth: verbs.MaxQueueDepth + 1}))},
			{"MaxQueueDepth", failure(newQP(verbs.QPConfig{RecvDepth: verbs.MaxQueueDepth + 1}))},
			{"MaxQueueDepth", failure(pd.NewSRQ(verbs.SRQConfig{Depth: verbs.MaxQueueDepth + 1}))},
			{"MaxQueueDepth", srq.Resize(verbs.MaxQueueDepth + 1)},
			{"MaxBuffers", failure(newQP(verbs.QPConfig{MaxBuffers: verbs.MaxBuffers + 1}))},
			{"MaxBuffers", failure(a.PostSend(verbs.SendWR{Local: buffer, More: []verbs.Buffer{buffer, buffer, buffer, buffer}}))},
			{"MaxInline", failure(newQP(verbs.QPConfig{MaxInline: verbs.MaxInline + 1}))},
			{"MaxInline", failure(a.PostSend(verbs.SendWR{Inline: make([]byte, a.Config().MaxInline+1)}))},
			{"MaxMessage", failure(a.PostSend(verbs.SendWR{Local: buffer, More: []verbs.Buffer{{Len: verbs.MaxMessage}}}))},
			{"MaxAlloc", failure(pd.Alloc(verbs.MaxAlloc+1, 0))},
			{"MaxReads", b.Modify(verbs.Attr{MaxReads: verbs.MaxReads + 1}, verbs.AttrMaxReads)},
			{"MaxKeys", fill(verbs.MaxKeys, func() error { return failure(other.PD.Register(nil, 0)) })},
			{"MaxSRQs", fill(verbs.MaxSRQs, func() error { return failure(other.PD.NewSRQ(verbs.SRQConfig{Depth: 1})) })},
			{"MaxQPs", fill(verbs.MaxQPs, func() error {
				return failure(other.PD.NewQP(verbs.QPConfig{SendCQ: cq, RecvCQ: cq, SendDepth: 1, RecvDepth: 1}))
			})},
		} {
			if c.Is(past.limit, past.err, verbs.ErrLimit); past.err != nil && !strings.Contains(past.err.Error(), past.limit) {
				c.Errorf("%q does not name %s", past.err, past.limit)
			}
		}
		move(c, a, b, verbs.Send, 8)
	})
}

func TestBadWorkIsRefusedWhenPosted(t *testing.T) {
	rig.Simulated(t).Once(t, "all", func(c *rig.Case) {
		ends := map[verbs.QPType]*rig.End{}
		for _, kind := range rig.Services {
			ends[kind], _ = c.Connect(kind)
		}
		word := ends[verbs.RC].MR.Slice(0, 8)
		for name, bad := range map[string]struct {
			kind verbs.QPType
			wr   verbs.SendWR
		}{
			"READ on UC":          {verbs.UC, verbs.SendWR{Op: verbs.Read}},
			"invalidating on UC":  {verbs.UC, verbs.SendWR{Op: verbs.SendInvalidate}},
			"WRITE on UD":         {verbs.UD, ends[verbs.UD].Address(verbs.SendWR{Op: verbs.Write})},
			"UD with no AH":       {verbs.UD, verbs.SendWR{}},
			"a receive's Op":      {verbs.RC, verbs.SendWR{Op: verbs.Recv}},
			"no Op":               {verbs.RC, verbs.SendWR{Op: 200}},
			"negative length":     {verbs.RC, verbs.SendWR{Local: verbs.Buffer{Len: -1}}},
			"inline READ":         {verbs.RC, verbs.SendWR{Op: verbs.Read, Inline: []byte{1}}},
			"inline and a buffer": {verbs.RC, verbs.SendWR{Local: word, Inline: []byte{1}}},
			"atomic of no bytes":  {verbs.RC, verbs.SendWR{Op: verbs.FetchAdd}},
			"FLUSH with no scope": {verbs.RC, verbs.SendWR{Op: verbs.Flush}},
			"FLUSH with data":     {verbs.RC, verbs.SendWR{Op: verbs.Flush, FlushScope: verbs.FlushGlobal, Local: word}},
			"bind of no window":   {verbs.RC, verbs.SendWR{Op: verbs.Bind}},
		} {
			e := ends[bad.kind]
			good := e.Address(verbs.SendWR{Op: verbs.Write})
			if bad.kind == verbs.UD {
				good.Op = verbs.Send
			}
			n, err := e.PostSend(good, bad.wr, good)
			if c.Is(name, err, verbs.ErrInvalid); n != 1 {
				c.Errorf("%s: %d requests were taken", name, n)
			}
			e.Sent(0, verbs.Success)
			e.Quiet()
		}
	})
}
