package transport_test

import (
	"fmt"
	"testing"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/congestion"
)

func TestRunOfMiddlePacketsIsCheckedOnce(t *testing.T) {
	w := rig.SimulatedSockets(t)
	w.A.SetCongestion(congestion.None) // a controller would send it in parts
	for _, service := range []verbs.QPType{verbs.RC, verbs.UC, verbs.XRCInitiator} {
		w.Each(t, fmt.Sprint(service), func(c *rig.Case) {
			a, b := c.Connect(service)
			const packets, size = 40, 40*1024 - 3
			for i, op := range []verbs.Op{verbs.Send, verbs.Write} {
				c.ResetCounts()
				b.Recv(2, 0, size)
				id := uint64(i + 1)
				wr := write(a, b, id, 0, size)
				wr.Op = op
				a.Post(wr)
				c.Settle() // polling would take each packet as it comes
				a.Sent(id, verbs.Success)
				c.Holds(b.Bytes(0, size), pattern.Seed(id))
				c.Untouched(b.Bytes(size, 64))
				c.WantCount(c.B, "rx_packets", packets)
				c.WantCount(c.B, "placed_by_library", packets)
				// The first Middle rides behind a longer First, and the Last is apart.
				if got := c.Counted(c.B, "passed_to_library"); got > 4 {
					c.Errorf("%s of %d packets made %d records", op, packets, got)
				}
			}
		})
	}
}

func TestRunOfMiddlePacketsStopsAtItsBounds(t *testing.T) {
	w := rig.SimulatedSockets(t)
	w.Each(t, "the receive", func(c *rig.Case) {
		a, b := c.Connect(verbs.RC)
		b.Recv(2, 0, 5000)
		wr := write(a, b, 1, 0, 20<<10)
		wr.Op = verbs.Send
		a.Post(wr)
		a.Sent(1, verbs.ErrRemoteInvalidRequest)
		b.Received(2, verbs.ErrLocalLength)
		c.Untouched(b.Bytes(5000, 20<<10))
	})
	w.Each(t, "the length that the First claimed", func(c *rig.Case) {
		a, b := c.Connect(verbs.RC)
		c.Tap(func(from *rig.Node, p *wire.Packet) bool {
			if from != c.A || p.Length == 0 {
				return true
			}
			p.Length = 5000
			template := p.Template()
			c.B.Sim.InjectTrain(trainOf(p, template.Frame(&p.Header, p.Payload)[template.BTHOffset():]))
			return false
		})
		a.Post(write(a, b, 1, 0, 20<<10))
		a.Sent(1, verbs.ErrRemoteInvalidRequest)
		c.Untouched(b.Bytes(5000, 20<<10))
	})
}

func trainOf(p *wire.Packet, packet []byte) driver.Train {
	return driver.Train{Source: p.Source, Dest: p.Dest, Bytes: packet, Stride: len(packet), Trailer: wire.ICRCLen}
}
