package xdp_test

import (
	"math/rand/v2"
	"testing"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv/simnet"
	"github.com/xroce/xroce/verbs"
)

// The reader first lags, so that the ring wraps, and then often catches up, so that
// it starts over. Bundles make XDP claim the lines ahead of it.
func TestInboxKeepsEveryEntry(t *testing.T) {
	rig.InKernel(t).Once(t, "WRITEs", func(c *rig.Case) {
		c.Ordinary = true
		c.Attr.Extensions = verbs.Bundles
		p, random := probeResponder(c, verbs.RC), rand.New(rand.NewPCG(1, 2))
		state := p.qp.Node.Sim.State()
		p.qp.Node.Sim.Stop()

		var lengths []int
		var read, bytes int
		write := func() {
			var packets []byte
			for range 1 + random.IntN(8) {
				length := 1 + random.IntN(mtu>>random.IntN(3))
				packets = append(packets, bundled(p.header(0x0a, length), message(pattern.Seed(len(lengths)), length))...)
				lengths, bytes = append(lengths, length), bytes+length
			}
			p.wantVerdict(p.inject(p.frame(p.bundleHeader(wire.OpcodeRequestBundle), packets)), simnet.Drop)
		}
		readAllBut := func(lag int) {
			for inbox := &state.Inbox; read < len(lengths)-lag; read++ {
				record, payload := inbox.Next(inbox.End())
				if record == nil || wire.PSN(record.Psn) != rig.FirstPSN.Add(uint32(read)) {
					c.Fatalf("entry %d is %+v", read, record)
				}
				p.wantData(payload, pattern.Seed(read), lengths[read])
			}
			state.Inbox.Release()
		}
		for bytes < maps.InboxSize {
			write()
			readAllBut(1 + random.IntN(2000)*random.IntN(2))
		}
		wrapped := state.Inbox.End()
		for range 200 {
			write()
			readAllBut(20 * random.IntN(2))
		}
		readAllBut(0)
		if end := state.Inbox.End(); wrapped < uint64(maps.InboxSize) || end-wrapped < uint64(maps.InboxSize) || !state.Inbox.Empty() {
			c.Errorf("the ring was at %d and is at %d, so it has not both wrapped and started over", wrapped, end)
		}
		p.qp.Node.Sim.Resume()
	})
}
