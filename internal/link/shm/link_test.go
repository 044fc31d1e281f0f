package shm

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

const (
	slotA, slotB maps.Slot = 1, 2

	toA, toB, toNobody = wire.QPN(maps.MaxQPs), wire.QPN(2 * maps.MaxQPs), wire.QPN(3 * maps.MaxQPs)
)

var envelopes = []wire.Envelope{
	{Source: netip.MustParseAddr("10.0.0.1"), Dest: netip.MustParseAddr("10.0.0.2"), HopLimit: 64},
	{Source: netip.MustParseAddr("fd00::1"), Dest: netip.MustParseAddr("fd00::2"), TrafficClass: 8, FlowLabel: 5, HopLimit: 1},
}

type packet struct {
	envelope wire.Envelope
	bytes    string
}

type collector struct {
	packets []packet
	callers map[maps.Slot]bool
	corrupt int
}

func newCollector() *collector { return &collector{callers: map[maps.Slot]bool{}} }

func (c *collector) Corrupt() { c.corrupt++ }

func (c *collector) Deliver(t *driver.Train) {
	c.callers[t.Caller] = t.Local
	for p := range slices.Chunk(t.Bytes, t.Stride) {
		c.packets = append(c.packets, packet{t.Envelope(), string(p[:len(p)-t.Trailer])})
	}
}

// pair returns two links that have met.
func pair(t *testing.T) (a, b *Link) {
	t.Helper()
	first, second, err := NewEnds()
	if err != nil {
		t.Fatal(err)
	}
	open := func(own, other maps.Slot, end End) *Link {
		ends := make(chan End, 1)
		ends <- end
		l, err := New(own, func(_ context.Context, peer maps.Slot) (End, error) {
			if peer != other || len(ends) == 0 {
				return End{}, errors.New("no such context")
			}
			return <-ends, nil
		})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = l.Close() })
		l.Invited(other)
		awaitBell(t, l, newCollector())
		return l
	}
	return open(slotA, slotB, first), open(slotB, slotA, second)
}

func rung(l *Link, wait time.Duration) bool {
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(l.FD()), Events: unix.POLLIN}}, int(wait.Milliseconds()))
		if !errors.Is(err, unix.EINTR) {
			return n > 0
		}
	}
}

func awaitBell(t *testing.T, l *Link, to driver.Receiver) {
	t.Helper()
	if !rung(l, time.Minute) {
		t.Fatal("the doorbell has not rung")
	}
	l.Answer()
	l.Receive(to)
}

func send(l *Link, dest wire.QPN, e wire.Envelope, size int, fill byte) packet {
	template := e.Template()
	body := bytes.Repeat([]byte{fill}, size)
	l.Queue(copy(l.Next(&template, dest), body))
	return packet{e, string(body)}
}

func TestBurstsArriveWholeAndInOrder(t *testing.T) {
	a, b := pair(t)
	rapid.Check(t, func(t *rapid.T) {
		got := newCollector()
		var want []packet
		words := rapid.OneOf(rapid.IntRange(3, 20), rapid.Just(259), rapid.Just(1027), rapid.IntRange(3, link.MaxFrame/4))
		for range rapid.IntRange(1, 40).Draw(t, "bursts") {
			for a.PausedUntil(toB, 1) != 0 {
				a.Flush()
				b.Receive(got)
			}
			size, e := 0, envelopes[0]
			for n, total := 0, 0; n < burstPackets && total < burstPayload; n++ {
				if n == 0 || rapid.IntRange(0, 9).Draw(t, "change") == 9 {
					size, e = 4*words.Draw(t, "words"), rapid.SampledFrom(envelopes).Draw(t, "envelope")
				}
				want = append(want, send(a, toB, e, size, byte(len(want)+1)))
				total += size
			}
			if rapid.Bool().Draw(t, "flush") {
				a.Flush()
			}
		}
		a.Flush()
		for b.Pending() {
			b.Receive(got)
		}
		if !slices.Equal(got.packets, want) || got.corrupt != 0 || !got.callers[slotA] || !a.Drained() {
			t.Fatalf("%d of %d packets have arrived, %d records were corrupt, and the callers are %v", len(got.packets), len(want), got.corrupt, got.callers)
		}
	})
}

func TestBellRingsOnlyIfArmed(t *testing.T) {
	a, b := pair(t)
	got := newCollector()
	for _, armed := range []bool{false, true, true, false} {
		b.Arm(armed)
		send(a, toB, envelopes[0], 12, 1)
		a.Flush()
		if rung(b, 0) != armed {
			t.Fatalf("armed is %t, and the doorbell is not", armed)
		}
		b.Answer()
		b.Receive(got)
	}
	if len(got.packets) != 4 {
		t.Errorf("%d packets have arrived", len(got.packets))
	}
}

func TestStoppedPeerPausesOnlyForAWhile(t *testing.T) {
	a, b := pair(t)
	now, sent := mono.Time(1), 0
	for ; a.PausedUntil(toB, now) == 0; sent++ {
		send(a, toB, envelopes[0], 1024, 1)
	}
	a.Flush()
	looks := 0
	for until := a.PausedUntil(toB, now); until != 0; until = a.PausedUntil(toB, now) {
		now = until
		looks++
		if looks > 1000 {
			break
		}
		b.channels[0].in.ring.consumed.Add(1) // which makes no room
	}
	if waited := time.Duration(now); waited < maxPause || waited > 2*maxPause || looks > 100 {
		t.Errorf("it waited %v, and looked %d times", waited, looks)
	}
	for range 1000 {
		send(a, toB, envelopes[0], 1024, 2)
	}
	a.Flush()
	a.Suspect(toB)
	if a.Reaches(toB, true) || !a.Reaches(toB, false) {
		t.Error("the wrong services leave a suspect peer")
	}
	got := newCollector()
	for b.Pending() {
		b.Receive(got)
	}
	if n := len(got.packets); n < sent || n >= sent+1000 || got.packets[sent-1].bytes[0] != 1 || !a.Reaches(toB, true) {
		t.Errorf("%d packets have arrived, where %d fitted", n, sent)
	}
}

func TestAbsentPeerPausesUntilRefused(t *testing.T) {
	a, _ := pair(t)
	asked := mono.Now()
	if a.PausedUntil(toNobody, asked) == 0 {
		t.Fatal("it does not wait for a channel")
	}
	if !rung(a, time.Minute) || !a.Pending() {
		t.Fatal("nothing says that the answer has come")
	}
	a.Receive(newCollector())
	if a.PausedUntil(toNobody, asked) != 0 || a.Reaches(toNobody, false) {
		t.Error("it waits for, or reaches, a context that does not exist")
	}
	if a.PausedUntil(toNobody, mono.Now().Add(meetAgain)) == 0 {
		t.Error("it never asks again")
	}
}

func TestChannelEndsWithItsContext(t *testing.T) {
	for name, end := range map[string]func(a, b *Link){
		"closed": func(a, _ *Link) { _ = unix.Shutdown(a.channels[0].bellFD, unix.SHUT_RDWR) },
		"left":   func(_, b *Link) { b.Left(slotA) },
		"missed": func(_, b *Link) { b.Forget() },
	} {
		t.Run(name, func(t *testing.T) {
			a, b := pair(t)
			last, got := send(a, toB, envelopes[0], 12, 1), newCollector()
			a.Flush()
			end(a, b)
			awaitBell(t, b, got)
			send(a, toB, envelopes[0], 12, 2)
			a.Flush()
			b.Receive(got)
			if !slices.Equal(got.packets, []packet{last}) || b.Reaches(toA, false) {
				t.Errorf("it has had %v, and still reaches the slot: %t", got.packets, b.Reaches(toA, false))
			}
		})
	}
}

func TestMemoryKeepsItsSize(t *testing.T) {
	first, second, err := NewEnds()
	if err != nil {
		t.Fatal(err)
	}
	defer first.Close()
	defer second.Close()
	if first.Memory.Truncate(0) == nil || second.Memory.Truncate(1<<30) == nil {
		t.Error("an end can resize the memory")
	}
}

// bounded requires that a train lies within the ring.
type bounded struct {
	*collector
	t    *testing.T
	ring *ring
}

func (b bounded) Deliver(train *driver.Train) {
	offset := uintptr(unsafe.Pointer(&train.Bytes[0])) - uintptr(unsafe.Pointer(&b.ring.bytes))
	if offset+uintptr(len(train.Bytes)) > ringSize || train.Stride < train.Trailer || train.Caller != slotA || !train.Local {
		b.t.Fatalf("a train of %d bytes at %d, %d apart, from %d", len(train.Bytes), offset, train.Stride, train.Caller)
	}
	b.collector.Deliver(train)
}

func TestScribblingPeer(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	corrupt, delivered := 0, 0
	for range 100 {
		a, b := pair(t)
		theirs := a.channels[0]
		got := bounded{newCollector(), t, b.channels[0].in.ring}
		for range 200 {
			at := theirs.out.at
			send(a, toB, envelopes[random.IntN(2)], 12+4*random.IntN(1024), byte(random.Int()))
			a.Flush()
			switch random.IntN(20) {
			case 0:
				theirs.out.ring.bytes[at.offset+random.IntN(cacheLine)] = byte(random.Int())
			case 1:
				theirs.out.ring.headAt(at.offset).Store(random.Uint32())
			case 2:
				theirs.in.ring.consumed.Store(random.Uint64() >> random.IntN(64))
			}
			b.Receive(got)
			b.PausedUntil(toA, 1)
			send(b, toA, envelopes[0], 4096, 1)
			b.Flush()
		}
		corrupt += got.corrupt
		delivered += len(got.packets)
	}
	if corrupt == 0 || delivered == 0 {
		t.Errorf("%d records were corrupt, and %d packets were delivered", corrupt, delivered)
	}
}

type discard struct{}

func (discard) Deliver(*driver.Train) {}
func (discard) Corrupt()              {}

func TestDataPathDoesNotAllocate(t *testing.T) {
	a, b := pair(t)
	template := envelopes[0].Template()
	if n := testing.AllocsPerRun(1000, func() {
		b.Arm(true)
		a.PausedUntil(toB, 1)
		a.Next(&template, toB)
		a.Queue(1036)
		a.Flush()
		b.Answer()
		if !b.Pending() || !b.Receive(discard{}) {
			t.Fatal("nothing has arrived")
		}
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}
