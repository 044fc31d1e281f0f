package safety_test

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/cilium/ebpf"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/maps"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

// XDP alone serves atomics, so they succeed until the agent disables the context.
// The median keeps a busy machine from failing the test.
func TestKeysDieWithTheirProcess(t *testing.T) {
	pair := attachProcesses(t)
	device := xrocetest.Open(t, pair.A)
	const rounds = 7
	killed, served := make([]time.Time, rounds), make([]time.Time, rounds)
	var peers []*traffic
	for i := range rounds {
		server, e := startServer(t, pair.B, device)
		tr := startTraffic(t, func() error {
			asked, err := time.Now(), e.count()
			if err == nil {
				served[i] = asked
			}
			return err
		})
		tr.flows(t)
		killed[i] = time.Now()
		check(t, server.Kill())
		awaitContexts(t, pair.B, 0)
		peers = append(peers, tr)
	}
	var delays []time.Duration
	for i, tr := range peers {
		if <-tr.done; !errors.Is(tr.stop(), verbs.ErrRetryExceeded) {
			t.Errorf("the peer got %v", tr.stop())
		}
		delays = append(delays, served[i].Sub(killed[i]))
	}
	slices.Sort(delays)
	t.Log("the last atomic to succeed was posted this long after the kill:", delays)
	if delays[rounds/2] > 100*time.Millisecond {
		t.Error("keys outlive their process by more than 100 ms")
	}
}

func TestRestartsLeakNothing(t *testing.T) { restart(t, 25) }

func restart(t *testing.T, times int) {
	pair := attachHooks(t, "--user-contexts 4")
	device, agent := xrocetest.Open(t, pair.A), status(t, pair.B).AgentPID
	contexts := deviceMap(t, pair.B, "xr_contexts")
	var used []ebpf.MapID
	cycle := func(t *testing.T) {
		server, e := startServer(t, pair.B, device)
		// With one queue, a queue that stayed busy would show as a packet socket.
		c := status(t, pair.B).Contexts[0]
		if c.Transmit != protocol.XSKCopy {
			t.Errorf("the context sends by %s", c.Transmit)
		}
		var id uint32
		check(t, contexts.Lookup(uint32(c.Slot), &id))
		used = append(used, ebpf.MapID(id))
		check(t, errors.Join(server.Kill(), e.Close(), e.mr.Close(), e.cq.Close()))
		awaitContexts(t, pair.B, 0)
	}
	for range 3 {
		t.Run("warm", cycle)
	}
	files, memory := xrocetest.Descriptors(t, agent), rig.Must(xrocetest.AnonymousKiB(agent))
	for range times {
		if !t.Run("restart", cycle) {
			t.FailNow()
		}
	}
	xrocetest.Eventually(t, "the agent's descriptors to be closed", func() bool { return xrocetest.Descriptors(t, agent) <= files })
	now := rig.Must(xrocetest.AnonymousKiB(agent))
	t.Logf("after %d restarts the agent has %d KiB, and had %d", times, now, memory)
	if now > memory+32<<10 { // garbage that has yet to be collected
		t.Error("the agent has grown")
	}
	for _, id := range used {
		if next, err := ebpf.MapGetNextID(id - 1); err == nil && next == id {
			t.Errorf("map %d is still in the kernel", id)
		}
	}
	wantNoMapsBut(t, pair.B, maps.AgentSlot)
}

// wantNoMapsBut requires that XDP can reach the maps of only one context.
func wantNoMapsBut(t *testing.T, host *testenv.Host, slot maps.Slot) {
	for _, name := range []string{"xr_contexts", "xr_qps", "xr_keys", "xr_recv_queues", "xr_memory", "xr_inboxes", "xr_doorbells"} {
		outer := deviceMap(t, host, name)
		var index, id uint32
		entries := outer.Iterate()
		for entries.Next(&index, &id) {
			if maps.Slot(index/(outer.MaxEntries()/uint32(maps.MaxContexts))) != slot {
				t.Errorf("%s still has entry %d", name, index)
			}
		}
		check(t, entries.Err())
	}
}
