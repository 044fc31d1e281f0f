package agent_test

import (
	"errors"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/maps"
	"github.com/xroce/xroce/testenv"
)

func TestContextsTakeFreeQueuesThenPacketSockets(t *testing.T) {
	pair := testenv.StartPair(t, testenv.Options{Queues: 2})
	a := xrocetest.Attach(t, pair.A, agent.Config{})
	first, _, _ := open(t, pair.A), open(t, pair.A), open(t, pair.A)
	var got []protocol.Transmit
	for _, c := range a.Status().Contexts {
		got = append(got, c.Transmit)
		if c.PID != os.Getpid() || c.DeviceMemory != maps.FirstSegmentSize {
			t.Errorf("wrong description: %+v", c)
		}
	}
	if want := []protocol.Transmit{protocol.XSKCopy, protocol.XSKCopy, protocol.PacketSocket}; !slices.Equal(got, want) {
		t.Errorf("contexts send by %v, want %v", got, want)
	}

	check(t, first.close())
	slot := first.context.State.Slot
	xrocetest.Eventually(t, "the first queue to be used again", func() bool {
		next := open(t, pair.A)
		defer func() { check(t, next.close()) }()
		if next.context.State.Slot <= slot {
			t.Fatalf("slot %d was handed out after %d", next.context.State.Slot, slot)
		}
		slot = next.context.State.Slot
		queue := a.Status().Contexts[2].Queue
		return queue != nil && *queue == 0
	})
}

func contextCost(t *testing.T) int {
	pair, a := attached(t, agent.Config{})
	open(t, pair.A)
	return a.Status().Contexts[0].Memory
}

func TestUserLimits(t *testing.T) {
	const spare = 2 * maps.PageSize
	pair, _ := attached(t, agent.Config{UserContexts: 2, UserMemory: 2*contextCost(t) + loader.SegmentCost(spare)})
	first, second := open(t, pair.A), open(t, pair.A)
	_, err := tryOpen(t, pair.A)
	wantNoMemory(t, err, "2 contexts", "--user-contexts")

	add := func(c *program, segment maps.Segment, size int) error {
		file, err := c.AddSegment(segment, size)
		if err != nil {
			return err
		}
		return file.Close()
	}
	wantError(t, add(first, 1, -maps.PageSize), "cannot be")
	wantError(t, add(first, 0, spare), "not free")
	check(t, add(first, 1, spare))
	wantNoMemory(t, add(second, 1, maps.PageSize), "--user-memory")
	check(t, first.RemoveSegment(1))
	check(t, add(second, 1, spare))

	check(t, second.close())
	check(t, add(open(t, pair.A), 1, spare))
}

func TestMulticastMembership(t *testing.T) {
	pair, _ := attached(t, agent.Config{})
	first, second := open(t, pair.A), open(t, pair.A)
	qpn := func(c *program) wire.QPN { return wire.QPN(int(c.context.State.Slot)*maps.MaxQPs + 7) }
	member := func(group string) bool {
		return strings.Contains(xrocetest.Run(t, pair.A.Namespace, "ip", "maddress", "show", "dev", pair.A.Interface), group)
	}
	groups := []string{"239.1.2.3", "ff0e::123"}
	for _, group := range groups {
		for _, c := range []*program{first, first, second} {
			check(t, c.Join(addr(group), qpn(c)))
		}
		wantError(t, first.Leave(addr(group), qpn(second)), "another context")
		check(t, first.Leave(addr(group), qpn(first)))
		wantError(t, first.Leave(addr(group), qpn(first)), "has not joined")
		if !member(group) {
			t.Errorf("the interface left %s while a QP was in it", group)
		}
	}
	wantError(t, first.Join(pair.B.IPv4, qpn(first)), "not a multicast group")
	check(t, second.close())
	if slices.ContainsFunc(groups, member) {
		t.Error("a membership outlived its last context")
	}
}

func TestPortCarriesTheConfiguration(t *testing.T) {
	pkeys := []wire.PKey{0x8001, wire.DefaultPKey}
	pair, _ := attached(t, agent.Config{PKeys: pkeys, Congestion: "none"})
	if got := open(t, pair.A).Port(); !slices.Equal(got.PKeys, pkeys) || got.Congestion != "none" {
		t.Errorf("got %+v", got)
	}
}

func TestOtherVersionsAreRefused(t *testing.T) {
	pair, _ := attached(t, agent.Config{})
	xrocetest.Do(t, pair.A.Namespace, func() error {
		_, err := client.Dial("", "a kind from the future")
		wantError(t, err, "another version")
		session, err := client.Dial("", protocol.ContextSession)
		check(t, err)
		defer session.Close()
		_, err = client.Call(session, protocol.OpenContext, protocol.OpenRequest{Layout: maps.LayoutVersion + 1})
		wantError(t, err, "another version")
		_, err = client.Call(session, protocol.GetStatus, ipc.None{})
		wantError(t, err, "unknown request")
		return nil
	})
}

func TestChoosingADevice(t *testing.T) {
	pair := testenv.StartPair(t, testenv.Options{})
	if _, err := tryOpen(t, pair.A); !errors.Is(err, client.ErrNoAgent) {
		t.Errorf("with no agent: %v", err)
	}
	xrocetest.IP(t, pair.A.Namespace, "link add second type veth")
	xrocetest.Attach(t, pair.A, agent.Config{})
	xrocetest.Attach(t, pair.A, agent.Config{Interface: "second"})
	_, err := tryOpen(t, pair.A)
	wantError(t, err, "several", pair.A.Interface, "second")
	if _, err := tryOpen(t, pair.B); !errors.Is(err, client.ErrNoAgent) {
		t.Errorf("in another namespace: %v", err)
	}
}

func TestContextsHearOfRemoval(t *testing.T) {
	for reason, command := range map[string]string{
		"interface":   "link delete xr0",
		"XDP program": "link set xr0 xdpgeneric off",
	} {
		t.Run(reason, func(t *testing.T) {
			pair := testenv.StartPair(t, testenv.Options{})
			a := start(t, pair.A, agent.Config{Interface: pair.A.Interface, Mode: loader.Generic})
			c := open(t, pair.A)
			xrocetest.IP(t, pair.A.Namespace, command)
			c.await(t, "the notice of removal", func() bool { return c.removed })
			<-a.Done()
			wantError(t, a.Close(), reason)
		})
	}
}

func TestNothingLeaks(t *testing.T) {
	pair := testenv.StartPair(t, testenv.Options{})
	cycle := func() {
		t.Run("cycle", func(t *testing.T) {
			xrocetest.Attach(t, pair.A, agent.Config{})
			for range 3 {
				open(t, pair.A).resolve(t, pair.B.IPv4)
			}
		})
	}
	descriptors := func() int {
		entries, err := os.ReadDir("/proc/self/fd")
		check(t, err)
		return len(entries)
	}
	defer debug.SetGCPercent(debug.SetGCPercent(-1)) // finalizers would hide a leak
	cycle()
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	before := descriptors()
	cycle()
	if after := descriptors(); after > before {
		t.Errorf("%d descriptors grew to %d", before, after)
	}
}
