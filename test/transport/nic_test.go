//go:build full

package transport_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/testenv/guest"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/congestion"
)

// Each guest has two NICs of one model, which the host's bridge joins.
func TestOnNICs(t *testing.T) {
	for _, setup := range []struct {
		nic  guest.NIC
		mtu  int
		mode string
	}{
		{guest.VirtioNet, 1500, "native"},
		{guest.VirtioNet, 9000, "native"},
		{guest.E1000E, 1500, "tc"},
		{guest.E1000E, 9000, "tc"},
		{guest.VMXNet3, 1500, "native"},
		{guest.VMXNet3, 9000, "tc"},
	} {
		t.Run(fmt.Sprint(setup.nic, ",", setup.mtu), func(t *testing.T) {
			options := testenv.Options{MTU: setup.mtu}
			if guest.Inside() {
				useNICs(t, testenv.StartOnNICs(t, "eth0", "eth1", options), setup.mode)
				return
			}
			bridge := testenv.StartBridge(t, 1, options)
			// The guest takes this host's addresses.
			xrocetest.IP(t, bridge.Hosts[0].Namespace, "link set "+bridge.Hosts[0].Interface+" down")
			guest.Boot(t, guest.Options{
				Bridge: bridge, NIC: setup.nic, BareNICs: 2, CPUs: 2, MemoryMiB: 2048, Lifetime: 15 * time.Minute,
			}).Rerun(t)
		})
	}
}

func useNICs(t *testing.T, pair *testenv.Pair, mode string) {
	var nodes [2]*rig.Node
	var agents [2]*agent.Agent
	for i, host := range pair.Hosts {
		agents[i] = xrocetest.Attach(t, host, agent.Config{})
		nodes[i] = rig.Open(t, host, agents[i])
		if status := agents[i].Status(); status.Mode != mode {
			t.Errorf("the mode is %s (%s), want %s", status.Mode, status.ModeReason, mode)
		}
		if !nodes[i].Port().Up {
			t.Fatal("the port is down after attaching")
		}
	}
	t.Run("AF_XDP", func(t *testing.T) { useEveryService(t, &rig.World{A: nodes[0], B: nodes[1]}) })

	// Once every queue is taken, a context sends through a packet socket.
	for i, host := range pair.Hosts {
		for !slices.ContainsFunc(agents[i].Status().Contexts, hasPacketSocket) {
			nodes[i] = rig.Open(t, host, agents[i])
		}
	}
	t.Run("packet socket", func(t *testing.T) { useEveryService(t, &rig.World{A: nodes[1], B: nodes[0]}) })
}

func hasPacketSocket(c protocol.ContextStatus) bool { return c.Transmit == protocol.PacketSocket }

func useEveryService(t *testing.T, w *rig.World) {
	mtu := wire.MTUForLink(w.A.Port().LinkMTU)
	for _, service := range rig.Services {
		reliable := service == verbs.RC || service == verbs.XRCInitiator
		run := func(c *rig.Case) {
			c.Attr.MTU = mtu
			a, b := c.Connect(service)
			for _, size := range []int{0, 1, 256, int(mtu) - 1, int(mtu), int(mtu) + 1, 12_000, 40_000} {
				if service == verbs.UD && size > int(mtu) {
					break
				}
				for _, op := range dataOps[service] {
					move(c, a, b, op, size)
					if service != verbs.XRCInitiator {
						move(c, b, a, op, size)
					}
				}
			}
			if reliable {
				useOtherOperations(c, a, b)
			}
		}
		if reliable {
			wires(t, w, service.String(), run)
		} else {
			w.Each(t, service.String(), run)
		}
	}
	// A controller would take the emulator's stalls for queues, and never fill a ring.
	w.A.SetCongestion(congestion.None)
	w.B.SetCongestion(congestion.None)
	wires(t, w, "more than a ring holds", func(c *rig.Case) {
		c.Size, c.Attr.MTU = 2<<20, mtu
		a, b := c.Connect(verbs.RC)
		for _, op := range []verbs.Op{verbs.Write, verbs.Send, verbs.Read} {
			move(c, a, b, op, c.Size-64)
		}
		c.Logf("%d packets resent, %d timeouts", c.Counted(c.A, "retransmits"), c.Counted(c.A, "ack_timeouts"))
	})
	w.Each(t, "multicast", func(c *rig.Case) {
		awaitFilter(c)
		sender := member(c, c.A)
		multicast(c, sender, sender, member(c, c.B))
	})
}

// awaitFilter waits until B's NIC takes the case's group, which a driver may arrange
// only after the join has returned. Its datagrams have a Q_Key of their own.
func awaitFilter(c *rig.Case) {
	const key = rig.QKey + 1
	from, to := c.NewEnd(c.A, verbs.QPConfig{Type: verbs.UD}), member(c, c.B)
	c.Check(from.Activate())
	c.Check(to.Modify(verbs.Attr{QKey: key}, verbs.AttrQKey))
	wr := send(from, 1, 8)
	wr.To = verbs.Destination{AH: rig.Keep(c, rig.Must(c.A.PD.NewAH(verbs.Path{Peer: c.Group()}))), QKey: key}
	c.Await("a first datagram", func() bool {
		from.Do(wr)
		var done [1]verbs.Completion
		return rig.Must(to.RecvCQ.Poll(done[:])) == 1
	})
}

func useOtherOperations(c *rig.Case, a, b *rig.End) {
	for _, step := range []struct {
		wr            verbs.SendWR
		before, after uint64
	}{
		{verbs.SendWR{Op: verbs.FetchAdd, Operand: 5}, 0, 5},
		{verbs.SendWR{Op: verbs.CompareSwap, Compare: 5, Operand: 9}, 5, 9},
		{verbs.SendWR{Op: verbs.CompareSwap, Compare: 5, Operand: 1}, 9, 9},
	} {
		step.wr.Local, step.wr.Remote = a.MR.Slice(0, 8), b.At(0)
		a.Do(step.wr)
		b.Synchronize()
		if word(a, 0) != step.before || word(b, 0) != step.after {
			c.Errorf("%s returned %d and left %d", step.wr.Op, word(a, 0), word(b, 0))
		}
	}
	reach(a, verbs.AtomicWrite, b.At(0), verbs.Success)
	a.Do(verbs.SendWR{Op: verbs.Flush, FlushScope: verbs.FlushGlobal, FlushLen: 8, Remote: b.At(0)})
	b.Synchronize()
	c.Holds(b.Bytes(0, 8), 1)
	if a.Config().Type != verbs.RC {
		return
	}
	const size = 100
	window := b.Bind(b.NewWindow(verbs.Type2), 0, size, verbs.RemoteWrite)
	wr := send(a, 3, size)
	wr.Op = verbs.SendInvalidate
	wr.Remote = window.At(0)
	b.Recv(3, 0, size)
	a.Do(wr)
	b.Received(3, verbs.Success)
	c.Holds(b.Bytes(0, size), pattern.Seed(3))
	reach(a, verbs.Write, window.At(0), verbs.ErrRemoteAccess)
}
