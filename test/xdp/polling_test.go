package xdp_test

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv/simnet"
	"github.com/xroce/xroce/verbs"
)

func TestOneSpentFrameOfThePeerKnocks(t *testing.T) {
	rig.InKernel(t).Each(t, "WRITE", func(c *rig.Case) {
		const port = 40000
		p := probeResponder(c, verbs.RC)
		p.qp.Node.Sim.State().QPs[int(p.qp.Number())%verbs.MaxQPs].KnockPort = port
		write := func() []byte {
			h := p.header(0x0a, 64)
			h.AckReq = false
			return p.frame(h, message(1, 64))
		}
		stranger := *p
		stranger.envelope.Source = p.envelope.Source.Prev()
		p.wantVerdict(p.inject(stranger.frame(stranger.header(0x0a, 0), nil)), simnet.Drop)

		frame := write()
		verdict, out := p.qp.Node.Sim.Host.Inject(frame)
		p.wantVerdict(verdict, simnet.Pass)
		want, be := slices.Clone(frame), binary.BigEndian
		be.PutUint64(want[p.udpAt():], wire.UDPPort<<48|port<<32|8<<16)
		if c.IPv6 {
			be.PutUint16(want[ipAt+4:], 8)
		} else {
			be.PutUint16(want[ipAt+2:], 28)
		}
		if headers := p.udpAt() + 8; !bytes.Equal(out[:headers], p.reseal(want)[:headers]) {
			c.Errorf("the knock starts with\n% x, want\n% x", out[:headers], want[:headers])
		}
		p.wantVerdict(p.inject(write()), simnet.Drop)
		c.Settle()
		c.Holds(p.qp.Bytes(0, 64), 1)
		c.WantCount(c.B, "knocks", 1)
	})
}

func TestPollingLibraryAcknowledgesWhenReceivesRunLow(t *testing.T) {
	rig.InKernel(t).Each(t, "SEND", func(c *rig.Case) {
		p := probeResponder(c, verbs.RC)
		inbox := &p.qp.Node.Sim.State().Inbox
		for _, want := range []simnet.Verdict{simnet.Drop, simnet.Reply} {
			p.qp.Recv(1, 0, 64)
			inbox.SetPolling(want == simnet.Drop)
			h := p.header(0x04, 64)
			p.wantVerdict(p.send(h, message(2, 64)), want)
			p.wantAnswer(wire.Ack, h.PSN)
			p.qp.Received(1, verbs.Success)
			c.Holds(p.qp.Bytes(0, 64), 2)
		}
	})
}
