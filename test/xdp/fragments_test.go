package xdp_test

import (
	"bytes"
	"os"
	"testing"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/testenv/simnet"
	"github.com/xroce/xroce/verbs"
)

// A test run puts at most a page in the first buffer, and the rest in fragments.
func TestFragmentsStayAsZeroedPadding(t *testing.T) {
	rig.InKernel(t).Each(t, "SEND", func(c *rig.Case) {
		c.Attr.MTU = wire.MaxMTU
		p := probeResponder(c, verbs.RC)
		for _, trailer := range []int{0, link.MaxFrame / 2} {
			p.qp.Recv(1, 0, int(wire.MaxMTU))
			h := p.header(0x04, int(wire.MaxMTU))
			frame := append(p.frame(h, message(1, int(wire.MaxMTU))), bytes.Repeat([]byte{0xff}, trailer)...)
			c.ResetCounts()
			verdict, out := c.B.Sim.Host.Inject(frame)
			p.wantVerdict(verdict, simnet.Reply)
			c.Net.Tap(c.B.Sim.Host, out)
			p.wantAnswer(wire.Ack, h.PSN)
			p.qp.Received(1, verbs.Success)

			ack := p.udpAt() + 8 + wire.PacketLen(0x11, 0) + wire.ICRCLen
			if len(out) < ack+len(frame)-os.Getpagesize() || len(out) > len(frame) {
				c.Errorf("a frame of %d bytes became one of %d", len(frame), len(out))
			}
			c.Untouched(out[ack:])
			c.WantCount(c.B, "rx_bytes", len(frame)-trailer)
			c.WantCount(c.B, "tx_bytes", ack)
		}
	})
}

// The last packet of each message, which draws the ACK, is too long for one buffer.
func TestJumboFramesAreAnsweredInXDP(t *testing.T) {
	const size, rounds = 12_000, 20
	run := func(c *rig.Case) {
		c.Attr.MTU = wire.MaxMTU
		a, b := c.Connect(verbs.RC)
		for seed := range pattern.Seed(2 * rounds) {
			seed.Fill(a.Bytes(0, size))
			if seed%2 == 0 {
				a.Do(verbs.SendWR{Op: verbs.Write, Local: a.MR.Slice(0, size), Remote: b.At(0)})
			} else {
				b.Recv(1, 0, size)
				a.Do(verbs.SendWR{Op: verbs.Send, Local: a.MR.Slice(0, size)})
				b.Received(1, verbs.Success)
			}
			c.Holds(b.Bytes(0, size), seed)
		}
		if answered := c.Counted(c.B, "answered_in_xdp"); answered < rounds {
			c.Errorf("XDP answered %d messages", answered)
		}
		c.WantCount(c.A, "drop_bad_length", 0)
		c.WantCount(c.A, "drop_bad_icrc", 0)
	}
	options := testenv.Options{MTU: 9000}
	pair, generic := testenv.StartPair(t, options), agent.Config{Mode: loader.Generic}
	w := &rig.World{A: rig.Attach(t, pair.A, generic), B: rig.Attach(t, pair.B, generic)}
	w.Once(t, "generic", run)
	(&rig.World{A: w.A, B: w.A}).Once(t, "local", func(c *rig.Case) {
		// During a capture, local packets take the hook and not shared memory.
		xrocetest.Do(c.T, pair.A.Namespace, func() error {
			session, err := client.Dial(pair.A.Interface, protocol.AdminSession)
			if err == nil {
				c.Cleanup(session.Close)
				_, err = client.Call(session, protocol.StartCapture, ipc.None{})
			}
			return err
		})
		run(c)
	})

	pair = testenv.StartPair(t, options)
	rig.OnPair(t, pair, loader.Native, loader.Native).Once(t, "native", run)
}
