package transport_test

import (
	"testing"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv/fabric"
	"github.com/xroce/xroce/verbs"
)

func TestNilArguments(t *testing.T) {
	rig.Simulated(t).Once(t, "RC", func(c *rig.Case) {
		c.A.SetCongestion(nil)
		a, b := c.Connect(verbs.RC)
		c.Is("Notify with no channel", a.SendCQ.Notify(nil, false), verbs.ErrInvalid)
		c.Is("Reregister with no PD", a.MR.Reregister(nil, nil, 0, 0), verbs.ErrInvalid)
		c.A.Spin(nil)
		a.Do(write(a, b, 1, 0, 8))
	})
}

func testOnlyItsOwnQPInvalidatesAWindow(t *testing.T, w *rig.World) {
	w.Each(t, "type 2", func(c *rig.Case) {
		a, b := c.Connect(verbs.RC)
		_, other := c.Connect(verbs.RC)
		lent := b.Bind(b.NewWindow(verbs.Type2), 0, 8, verbs.RemoteWrite).At(0)
		other.Post(verbs.SendWR{Op: verbs.Invalidate, Remote: lent})
		other.Sent(0, verbs.ErrLocalOperation)
		reach(a, verbs.Write, lent, verbs.Success)
	})
}

func TestEachDatagramHeedsItsOwnPause(t *testing.T) {
	rig.Simulated(t).Once(t, "UD", func(c *rig.Case) {
		const paused = 3
		a, b := c.Connect(verbs.UD)
		stopped := send(a, 2, 8)
		stopped.To.AH = rig.Keep(c, rig.Must(c.A.PD.NewAH(verbs.Path{Peer: c.Addr(b.Node), TrafficClass: paused << 5})))
		sent := 0
		c.Tap(func(*rig.Node, *wire.Packet) bool {
			sent++
			return true
		})
		pause := fabric.PauseFrame(paused, 0xffff)
		c.A.Sim.Host.Inject(pause[:])
		a.Post(send(a, 1, 8), stopped)
		if c.Settle(); sent != 1 {
			c.Errorf("%d datagrams left during the pause", sent)
		}
		a.Sent(1, verbs.Success)
		a.Sent(2, verbs.Success)
	})
}

func testArmedCQDoesNotAllocate(t *testing.T, w *rig.World) {
	w.Once(t, "WRITE", func(c *rig.Case) {
		a, b := c.Connect(verbs.RC)
		channel := rig.Keep(c, rig.Must(verbs.NewChannel()))
		var done [1]verbs.Completion
		allocations := testing.AllocsPerRun(200, func() {
			c.Check(a.SendCQ.Notify(channel, false))
			rig.Must(a.PostSend(verbs.SendWR{Op: verbs.Write, Local: a.MR.Slice(0, 8), Remote: b.At(0)}))
			for n := 0; n == 0; {
				c.B.Progress()
				n = rig.Must(a.SendCQ.Poll(done[:]))
			}
			if cq, _ := channel.Next(); cq != a.SendCQ {
				c.Fatal("the channel has no event")
			}
		})
		if allocations != 0 {
			c.Errorf("%v allocations a round", allocations)
		}
	})
}

func TestLimitsAreTheDocumentedOnes(t *testing.T) {
	want := verbs.Limits{
		MaxMessage: 2 << 30, MaxQPs: 16384, MaxSRQs: 4096, MaxKeys: 65536, MaxQueueDepth: 65536, MaxCQDepth: 4194304,
		MaxBuffers: 32, MaxInline: 1024, MaxReads: 16, MaxAlloc: 4094 << 20, MaxGroups: 1024, MaxGroupMembers: 64,
	}
	if got := rig.Simulated(t).A.Limits(); got != want {
		t.Errorf("the limits are %+v", got)
	}
}
