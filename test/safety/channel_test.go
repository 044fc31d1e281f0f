package safety_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/link/shm"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/maps"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

// rawChannel is a member's channel to one context, with no transport around it.
type rawChannel struct {
	*shm.Link
	host   *testenv.Host
	memory []byte
	bell   int
}

func (m *member) meet(t *testing.T, host *testenv.Host, victim verbs.QPN) *rawChannel {
	side, files, err := protocol.Meet.CallForFiles(t.Context(), m.Conn, maps.SlotOf(victim))
	check(t, err)
	size := int(rig.Must(files[0].Stat()).Size())
	c := &rawChannel{host: host, bell: int(files[1].Fd())}
	c.memory = rig.Must(unix.Mmap(int(files[0].Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))
	c.Link = rig.Must(shm.New(m.Slot, func(context.Context, maps.Slot) (shm.End, error) {
		return shm.End{Memory: files[0], Bell: files[1], Second: side.Second}, nil
	}))
	t.Cleanup(func() { check(t, errors.Join(c.Close(), unix.Munmap(c.memory))) })
	xrocetest.Eventually(t, "the channel", func() bool {
		c.Receive(ignore{})
		return c.PausedUntil(victim, mono.Now()) == 0 && c.Reaches(victim, true)
	})
	return c
}

// write sends a WRITE in which everything is right, but for what spoil changes.
func (c *rawChannel) write(victim *end, spoil func(*wire.Header)) {
	h := wire.Header{
		Opcode: 0x0a, PKey: wire.DefaultPKey, DestQPN: victim.Number(), PSN: rig.Must(victim.Query()).RecvPSN,
		Key: victim.mr.Key(), Address: victim.mr.Addr(), Length: 4,
	}
	spoil(&h)
	template := (&wire.Envelope{Source: c.host.IPv4, Dest: c.host.IPv4, HopLimit: 64}).Template()
	copy(wire.PutPacket(c.Next(&template, h.DestQPN), &h, 4), "mine")
	c.Queue(wire.PacketLen(h.Opcode, 4))
	c.Flush()
}

func awaitCount(t *testing.T, host *testenv.Host, name string, want uint64) {
	t.Helper()
	xrocetest.Eventually(t, fmt.Sprintf("%d of %s", want, name), func() bool { return counters(t, host)[name] == want })
}

func TestChannelGivesAMemberNoMoreThanTheWire(t *testing.T) {
	t.Parallel()
	pair := attachHooks(t, "--group "+memberGroup)
	host := pair.B
	device := xrocetest.Open(t, host)
	remote, overWire := connect(t, xrocetest.Open(t, pair.A), device, patient)
	neighbour, overLoopback := connect(t, xrocetest.Open(t, host), device, patient)
	m := rig.Must(tryMember(t, host))
	c := m.meet(t, host, overWire.Number())
	// connected returns a QP whose peer is in the member's context.
	connected := func() *end {
		e, offer := mustEnd(t, device, verbs.QPConfig{}), neighbour.offer()
		offer.QPN = verbs.QPN(int(m.Slot)*maps.MaxQPs + 5)
		check(t, e.connect(offer, patient))
		return e
	}

	c.write(overWire, func(*wire.Header) {})
	c.write(overLoopback, func(*wire.Header) {})
	awaitCount(t, host, "drop_wrong_peer", 2)

	for i, spoil := range []func(*wire.Header){
		func(h *wire.Header) { h.Key ^= 1 },
		func(h *wire.Header) { h.Address -= 2 },
	} {
		e := connected()
		c.write(e, spoil)
		awaitCount(t, host, "nak_remote_access", uint64(i+1))
		if rig.Must(e.Query()); e.mr.Bytes()[0] != 0 {
			t.Error("a WRITE that was refused has landed")
		}
	}

	e := connected()
	c.write(e, func(*wire.Header) {})
	xrocetest.Eventually(t, "a WRITE with every right", func() bool {
		rig.Must(e.Query())
		return string(e.mr.Bytes()[:4]) == "mine"
	})

	// Once its context has closed, what the member holds on to reaches nobody.
	_, _, err := protocol.CloseContext.CallForFiles(t.Context(), m.Conn, ipc.None{})
	check(t, err)
	xrocetest.Eventually(t, "the end of the channel", func() bool {
		c.Answer()
		c.Receive(ignore{})
		return !c.Reaches(e.Number(), false)
	})
	check(t, errors.Join(remote.count(), neighbour.count())) // from 0, so nothing was written
}

func TestMemberScribblesOnItsChannel(t *testing.T) {
	t.Parallel()
	pair := attachHooks(t, "--group "+memberGroup)
	host := pair.B
	neighbour, victim := connect(t, xrocetest.Open(t, host), xrocetest.Open(t, host), patient)
	traffic := startTraffic(t, neighbour.count)
	m, random := rig.Must(tryMember(t, host)), rand.New(rand.NewPCG(3, 4))
	for range 20 {
		c := m.meet(t, host, victim.Number())
		words := unsafe.Slice((*atomic.Uint32)(unsafe.Pointer(&c.memory[0])), len(c.memory)/4)
		dropped := counters(t, host)["drop_wrong_peer"]
		c.write(victim, func(*wire.Header) {})
		xrocetest.Eventually(t, "the channel's first packet", func() bool { return counters(t, host)["drop_wrong_peer"] > dropped })
		for range 100 {
			c.write(victim, func(*wire.Header) {})
			for range 4 {
				// The start of either ring, where the victim is reading.
				words[random.IntN(2)*len(words)/2+random.IntN(2048)].Store(random.Uint32())
			}
			_ = unix.Send(c.bell, []byte{0}, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL) // it may be full
		}
	}
	traffic.flows(t)
	check(t, traffic.stop())
}

func TestStoppedProcessIsServedWithinItsHost(t *testing.T) {
	t.Parallel()
	host := attachHooks(t, "").B
	server, e := startServer(t, host, xrocetest.Open(t, host))
	// The hook answers until the two have met, and the library from then on.
	xrocetest.Eventually(t, "a channel", func() bool {
		check(t, e.count())
		return counters(t, host)["placed_by_library"] > 0
	})
	await := func(state string) {
		xrocetest.Eventually(t, "the server's state "+state, func() bool { return xrocetest.InState(server.Pid, state) })
	}
	for _, stop := range []bool{true, false, true} {
		if stop { // In the middle of a packet, it would keep the QP locked.
			await("S")
			check(t, server.Signal(unix.SIGSTOP))
			await("T")
		} else {
			check(t, server.Signal(unix.SIGCONT))
		}
		for range 100 {
			check(t, e.count())
		}
	}
}

type ignore struct{}

func (ignore) Deliver(*driver.Train) {}
func (ignore) Corrupt()              {}
