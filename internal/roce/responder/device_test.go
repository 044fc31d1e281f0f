package responder_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/roce/responder"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

const (
	slot maps.Slot = 2
	key  wire.Key  = 0x100
)

var ours, theirs = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Error(err)
	}
}

// A host has one context, whose key opens the start of segment 0 to every QP.
type host struct {
	*responder.Device
	*maps.State
	context *responder.Context
}

func newHost(t *testing.T) *host {
	h := &host{Device: must(responder.New())}
	context, files, err := h.NewContext(slot, func() {})
	h.context, h.State = context, must(maps.Open(slot, must(files, err)))
	t.Cleanup(func() { check(t, errors.Join(h.State.Close(), context.Close(), h.Device.Close())) })
	check(t, h.AddAddress(ours, 0))
	h.Keys[maps.KeyIndex(key)] = maps.Key{Access: maps.AccessLive | maps.AccessDeviceMemory | maps.AccessRemoteAtomic, Key: uint32(key), Length: 8}
	return h
}

// adder connects a QP, and returns a function that has its peer add 1 to the key's
// word and reports whether that was answered.
func (h *host) adder(index int) func() bool {
	back, forth := (&wire.Envelope{Source: ours, Dest: theirs}).Template(), (&wire.Envelope{Source: theirs, Dest: ours}).Template()
	h.QPs[index] = maps.QP{
		Accepts: maps.AcceptsRequests, Access: maps.AccessRemoteAtomic, Pkey: uint16(wire.DefaultPKey), Mtu: 1024, MaxReads: 1,
		Paths: [2]maps.Path{maps.NewPath(&back, false, false)},
	}
	request := wire.Header{Opcode: 0x14, PKey: wire.DefaultPKey, DestQPN: slot.QPN(index), Key: key, Operand: 1}
	frame := make([]byte, link.MaxFrame)
	return func() bool {
		forth.Begin(frame, &request, 0)
		verdict, _, _ := h.Receive(frame[:forth.Seal(frame, 0)], nil)
		request.PSN++
		return verdict == link.Reply
	}
}

func TestReceiveDoesNotAllocate(t *testing.T) {
	add := newHost(t).adder(0)
	allocations := testing.AllocsPerRun(100, func() {
		if !add() {
			t.Fatal("an atomic went unanswered")
		}
	})
	if allocations != 0 {
		t.Errorf("%v allocations for each frame", allocations)
	}
}

func TestCallsMayRunAtOnce(t *testing.T) {
	const callers, adds = 8, 20_000
	h := newHost(t)
	var wg sync.WaitGroup
	for index := range callers {
		add := h.adder(index)
		wg.Go(func() {
			for i := range adds {
				if !add() {
					t.Errorf("atomic %d of QP %d went unanswered", i, index)
					return
				}
			}
		})
	}
	// Each change makes every caller look its address up again.
	for range 200 {
		check(t, errors.Join(h.AddAddress(ours, 0), h.AddAddress(theirs, 0), h.RemoveAddress(theirs)))
	}
	wg.Wait()
	sum, placed := binary.NativeEndian.Uint64(h.FirstSegment()), must(h.Counters())["placed_in_xdp"]
	if sum != callers*adds || placed != sum {
		t.Errorf("%d atomics have added %d, and %d were counted", callers*adds, sum, placed)
	}
}

// A run that still used the memory would crash the test.
func TestASegmentMayBeRemovedUnderARun(t *testing.T) {
	const segment maps.Segment = 1
	h := newHost(t)
	h.Keys[maps.KeyIndex(key)].Base = uint64(segment.At(0))
	var stop atomic.Bool
	var answers atomic.Uint64
	var wg sync.WaitGroup
	wg.Go(func() {
		for !stop.Load() {
			if h.adder(0)() {
				answers.Add(1)
			}
		}
	})
	for range 100 {
		check(t, must(h.context.AddSegment(segment, maps.PageSize)).Close())
		for before := answers.Load(); answers.Load() < before+2; {
			runtime.Gosched()
		}
		check(t, h.context.RemoveSegment(segment))
	}
	stop.Store(true)
	wg.Wait()
}

func TestBadRequestsAreRefused(t *testing.T) {
	h := newHost(t)
	newContext := func(slot maps.Slot) error {
		_, _, err := h.NewContext(slot, func() {})
		return err
	}
	addSegment := func(segment maps.Segment, size int) error {
		_, err := h.context.AddSegment(segment, size)
		return err
	}
	receive := func(length int) error {
		_, _, err := h.Receive(make([]byte, length), nil)
		return err
	}
	file := must(h.context.AddSegment(1, maps.PageSize))
	defer file.Close()
	for what, err := range map[string]error{
		"a slot in use":            newContext(slot),
		"a slot past the last":     newContext(maps.Slot(maps.MaxContexts)),
		"a segment in use":         addSegment(1, maps.PageSize),
		"another context's number": addSegment(maps.Segment(maps.MaxSegments), maps.PageSize),
		"part of a page":           addSegment(2, 4096),
		"removing segment 0":       h.context.RemoveSegment(0),
		"removing no segment":      h.context.RemoveSegment(2),
		"cutting a segment short":  file.Truncate(0),
		"a runt frame":             receive(13),
		"a frame past 64 KiB":      receive(64<<10 + 1),
	} {
		if err == nil {
			t.Errorf("%s was accepted", what)
		}
	}
}

func TestCloseLeavesOnlyCounters(t *testing.T) {
	mapped := func() int { return bytes.Count(must(os.ReadFile("/proc/self/maps")), []byte("/memfd:")) }
	open := func() int { return len(must(os.ReadDir("/proc/self/fd"))) }
	check(t, must(responder.New()).Close()) // The runtime opens its poller once.
	wasMapped, wereOpen := mapped(), open()

	device := must(responder.New())
	for range 2 {
		context, files, err := device.NewContext(slot, func() {})
		state := must(maps.Open(slot, must(files, err)))
		state.Context.Counters.Retransmits += 5
		check(t, errors.Join(must(context.AddSegment(1, maps.PageSize)).Close(), state.Close(), context.Close()))
	}
	if got := must(device.Counters())["retransmits"]; got != 10 {
		t.Errorf("two contexts have left %d retransmits, want 10", got)
	}
	check(t, device.Close())
	if mapped() != wasMapped || open() != wereOpen {
		t.Errorf("%d mappings and %d descriptors are left", mapped()-wasMapped, open()-wereOpen)
	}
}
