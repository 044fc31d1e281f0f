package xdp_test

import (
	"testing"
	"time"

	"github.com/xroce/xroce/bpf/abi"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv/simnet"
	"github.com/xroce/xroce/verbs"
)

// An ACK from the hook could still be on its way out when the program replies.
func TestReplyOfAProgramThatUsesEventsFollowsAnACK(t *testing.T) {
	w := rig.InKernel(t)
	start := func(c *rig.Case) (*probe, wire.Header) {
		p := probeResponder(c, verbs.RC)
		c.Check(p.qp.RecvCQ.Notify(rig.Keep(c, rig.Must(verbs.NewChannel())), false))
		p.qp.Recv(1, 0, 8)
		h := p.header(0x04, 8)
		p.wantVerdict(p.inject(p.frame(h, message(3, 8))), simnet.Drop)
		return p, h
	}
	w.Each(t, "SEND", func(c *rig.Case) {
		p, h := start(c)
		p.qp.Received(1, verbs.Success)
		p.qp.Post(verbs.SendWR{Op: verbs.Send})
		p.qp.Post(verbs.SendWR{Op: verbs.Send})
		if ack := p.take(0x11, 0x04, 0x04)[0]; ack.PSN != h.PSN || ack.Syndrome != wire.Ack || ack.MSN != 1 {
			c.Errorf("the ACK is %+v", ack)
		}
	})
	w.Each(t, "the process is stopped", func(c *rig.Case) {
		c.B.Sim.Stop()
		defer c.B.Sim.Resume()
		p, h := start(c)
		p.wantVerdict(p.send(h, message(3, 8)), simnet.Reply)
		p.wantAnswer(wire.Ack, h.PSN)
	})
}

func TestOneSideAnswersAQPThatMixesFetches(t *testing.T) {
	w := rig.InKernel(t)
	fetchAdd := func(p *probe) wire.Header {
		h := p.header(0x14, 8)
		h.Operand = 1
		return h
	}
	// mix leaves a QP whose atomic the hook has answered, and whose long READ the library.
	mix := func(c *rig.Case) *probe {
		p := probeResponder(c, verbs.RC)
		p.wantVerdict(p.send(fetchAdd(p), nil), simnet.Reply)
		p.wantVerdict(p.send(p.header(0x0c, mtu), nil), simnet.Drop)
		p.take(0x12, 0x10)
		return p
	}
	w.Once(t, "in order", func(c *rig.Case) {
		p := mix(c)
		for _, h := range []wire.Header{fetchAdd(p), p.header(0x0c, 8), p.header(0x0c, mtu)} {
			p.wantVerdict(p.inject(p.frame(h, nil)), simnet.Drop)
		}
		if answers := p.take(0x12, 0x10, 0x10); answers[0].Original != 1 || answers[1].Payload[0] != 2 {
			c.Errorf("the answers are %+v", answers)
		}
		c.WantCount(c.B, "placed_in_xdp", 3)
	})
	w.Once(t, "the hook takes over once the mix has ended", func(c *rig.Case) {
		p := mix(c)
		c.Net.Run(time.Second)
		p.wantVerdict(p.send(fetchAdd(p), nil), simnet.Reply)
		p.take(0x12)
	})
	w.Once(t, "the hook takes over from a stopped process", func(c *rig.Case) {
		p := mix(c)
		c.B.Sim.Stop()
		defer c.B.Sim.Resume()
		h := fetchAdd(p)
		p.wantVerdict(p.send(h, nil), simnet.Drop)
		p.wantVerdict(p.send(h, nil), simnet.Reply)
		p.wantVerdict(p.send(fetchAdd(p), nil), simnet.Reply)
		if answers := p.take(0x12, 0x12); answers[0].Original != 1 || answers[1].Original != 2 {
			c.Errorf("the answers are %+v", answers)
		}
	})
	w.Once(t, "the hook takes over from a full inbox", func(c *rig.Case) {
		p := mix(c)
		c.B.Sim.Stop()
		defer c.B.Sim.Resume()
		for range abi.INBOX_BYTES / abi.ENTRY_ALIGN {
			if p.inject(p.frame(fetchAdd(p), nil)) == simnet.Reply {
				c.WantCount(c.B, "drop_inbox_full", 0)
				return
			}
		}
		c.Errorf("no atomic was answered")
	})
}

func TestHookWaitsUntilTheLibrarysResponseHasLeft(t *testing.T) {
	rig.InKernel(t).Once(t, "READ", func(c *rig.Case) {
		p := probeResponder(c, verbs.RC)
		c.B.Sim.SetDrained(false)
		p.send(p.header(0x0c, mtu), nil)
		p.wantVerdict(p.send(p.header(0x0a, 8), message(1, 8)), simnet.Drop)
		c.B.Sim.SetDrained(true)
		p.take(0x10, 0x11)
		p.wantVerdict(p.send(p.header(0x0a, 8), message(1, 8)), simnet.Reply)
	})
}
