package transport_test

import (
	"slices"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/congestion"
)

// longestWait is how long a post may wait for company.
const longestWait = 100 * time.Microsecond

// watch returns the operations that a node has sent since it was last called.
func watch(c *rig.Case, n *rig.Node) func() []wire.Operation {
	var sent []wire.Operation
	c.Tap(func(from *rig.Node, p *wire.Packet) bool {
		if from == n {
			sent = append(sent, p.Opcode.Layout().Operation)
		}
		return true
	})
	return func() (since []wire.Operation) {
		since, sent = sent, nil
		return since
	}
}

func TestPostsOfABurstWaitForCompany(t *testing.T) {
	start := func(c *rig.Case) (a *rig.End, post func(count int), want func(count int, when string)) {
		c.A.SetCongestion(congestion.None)
		a, b := c.Connect(verbs.RC)
		sent := watch(c, c.A)
		post = func(count int) {
			for range count {
				a.Post(write(a, b, 1, 0, 64))
			}
		}
		return a, post, func(count int, when string) {
			c.Helper()
			if got := len(sent()); got != count {
				c.Fatalf("%s, %d packets have left, not %d", when, got, count)
			}
		}
	}
	rig.SimulatedSockets(t).Once(t, "until a poll or a full train", func(c *rig.Case) {
		a, post, want := start(c)
		post(10)
		want(2, "after a first burst")
		rig.Must(a.SendCQ.Poll(nil))
		want(8, "after a poll")
		post(64)
		want(1, "after the next burst")
		post(1)
		want(64, "with a train full")
	})
	rig.SimulatedSockets(t).Once(t, "for no longer than the limit", func(c *rig.Case) {
		_, post, want := start(c)
		c.B.Sim.Stop() // no ACK is to wake the sender
		post(10)
		want(2, "after the burst")
		c.Net.Run(longestWait)
		want(8, "with no further call")
		c.Net.Run(longestWait)
		post(10)
		want(10, "once waiting has been in vain")
	})
	for name, end := range map[string]func(*rig.End){
		"the QP fails":  func(a *rig.End) { a.Move(verbs.Error) },
		"the QP closes": func(a *rig.End) { rig.Must(0, a.Close()) },
		"the MR closes": func(a *rig.End) { rig.Must(0, a.MR.Close()) },
	} {
		rig.SimulatedSockets(t).Once(t, "or until "+name, func(c *rig.Case) {
			a, post, want := start(c)
			post(10)
			end(a)
			want(10, "afterwards")
		})
	}
	rig.SimulatedSockets(t).Once(t, "but never a lone one", func(c *rig.Case) {
		a, post, want := start(c)
		post(10)
		rig.Must(a.SendCQ.Poll(nil))
		want(10, "after a burst")
		for range 5 {
			post(1)
			want(1, "after a post that follows a poll")
			rig.Must(a.SendCQ.Poll(nil))
		}
		for range 5 {
			post(1)
			want(1, "after a post that follows a pause")
			c.Net.Run(longestWait / 2)
		}
	})
}

func TestAckGoesWithTheReply(t *testing.T) {
	// Each has a send a message, and b poll for it.
	start := func(c *rig.Case, oneCQ bool) (b *rig.End, ask, reply func(), want func(string, ...wire.Operation)) {
		var config verbs.QPConfig
		if oneCQ {
			config.SendCQ = rig.Keep(c, rig.Must(c.B.NewCQ(64)))
			config.RecvCQ = config.SendCQ
		}
		a, b := c.NewEnd(c.A, verbs.QPConfig{}), c.NewEnd(c.B, config)
		c.Join(a, b)
		sent := watch(c, c.B)
		ask = func() {
			b.Recv(1, 0, 8)
			a.Recv(2, 0, 8)
			a.Post(send(a, 1, 8))
			b.Received(1, verbs.Success)
		}
		reply = func() {
			wr := send(b, 2, 8)
			wr.Flags = verbs.Unsignaled
			b.Post(wr)
			a.Received(2, verbs.Success)
			a.Sent(1, verbs.Success)
		}
		for range 8 {
			ask()
			reply()
		}
		sent()
		return b, ask, reply, func(when string, operations ...wire.Operation) {
			c.Helper()
			if got := sent(); !slices.Equal(got, operations) {
				c.Fatalf("%s, %v have left, not %v", when, got, operations)
			}
		}
	}
	rig.SimulatedSockets(t).Once(t, "or by itself within the limit", func(c *rig.Case) {
		_, ask, reply, want := start(c, false)
		ask()
		want("after the message")
		reply()
		want("after the reply", wire.Send, wire.Acknowledge)
		ask()
		c.Net.Run(time.Millisecond)
		want("with no further call", wire.Acknowledge)
		ask()
		want("once waiting has been in vain", wire.Acknowledge)
	})
	rig.SimulatedSockets(t).Once(t, "or as the QP closes", func(c *rig.Case) {
		b, ask, _, want := start(c, false)
		ask()
		c.Check(b.Close())
		want("after closing", wire.Acknowledge)
	})
	rig.SimulatedSockets(t).Once(t, "unless one CQ would show the order", func(c *rig.Case) {
		_, ask, _, want := start(c, true)
		ask()
		want("after the message", wire.Acknowledge)
	})
}
