package requester_test

import (
	"slices"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/requester"
	"github.com/xroce/xroce/internal/roce/wire"
)

const (
	mtu   = wire.MinMTU
	first = wire.MaxPSN - 2
	now   = mono.Time(time.Second)
)

func start(work ...requester.Work) *requester.Requester {
	r := requester.New(len(work))
	r.Configure(requester.Config{Reliable: true, MTU: mtu, Timeout: time.Millisecond, Retries: 1, MaxReads: requester.MaxReads})
	r.Start(first)
	for _, w := range work {
		r.Post(w)
	}
	return &r
}

func message(operation wire.Operation, packets uint32) requester.Work {
	return requester.Work{Operation: operation, Length: packets * uint32(mtu)}
}

// wantSent takes what is ready, which must be the packets from one count up to another.
func wantSent(t *testing.T, r *requester.Requester, from, to uint32) {
	t.Helper()
	var got, want []wire.PSN
	for r.Ready() {
		var p requester.Packet
		r.Next(&p, now)
		got = append(got, p.PSN)
	}
	if len(got) > 0 {
		r.EndBurst(now, false)
	}
	for n := from; n < to; n++ {
		want = append(want, first.Add(n))
	}
	if !slices.Equal(got, want) {
		t.Fatalf("sent %x, want %x", got, want)
	}
}

func answer(r *requester.Requester, syndrome wire.Syndrome, packet uint32) {
	r.Handle(&requester.Response{Operation: wire.Acknowledge, Syndrome: syndrome, PSN: first.Add(packet), ArrivedAt: now}, now)
}

func timeOut(r *requester.Requester) { r.Expire(now.Add(time.Hour)) }

func TestWindowSlides(t *testing.T) {
	r := start(message(wire.Write, 1000))
	wantSent(t, r, 0, requester.Window)
	answer(r, wire.Ack, 9)
	wantSent(t, r, requester.Window, requester.Window+10)
}

func TestGoesBackOnceForALoss(t *testing.T) {
	r := start(message(wire.Write, 2), message(wire.Send, 6))
	wantSent(t, r, 0, 8)
	answer(r, wire.NakSequence, 4)
	if slot, failure, ok := r.Retire(); !ok || slot != 0 || failure != requester.None {
		t.Errorf("the NAK did not complete the work before it: %d, %d, %t", slot, failure, ok)
	}
	wantSent(t, r, 4, 8)
	answer(r, wire.NakSequence, 4)
	wantSent(t, r, 0, 0)
}

func TestProgressReloadsRetries(t *testing.T) {
	r := start(message(wire.Write, 3))
	wantSent(t, r, 0, 3)
	for packet := range uint32(2) {
		timeOut(r)
		wantSent(t, r, packet, packet+1)
		answer(r, wire.Ack, packet)
		wantSent(t, r, packet+1, 3)
	}
	timeOut(r)
	wantSent(t, r, 2, 3)
	timeOut(r)
	if _, failure, _ := r.Retire(); failure != requester.RetriesExceeded {
		t.Errorf("failure %d", failure)
	}
}

func TestALongREADStaysWithinTheWindow(t *testing.T) {
	r, asked := start(message(wire.Read, 1000)), uint32(0)
	for r.Ready() {
		var p requester.Packet
		if r.Next(&p, now); p.Offset != asked || p.PSN != first.Add(asked/uint32(mtu)) {
			t.Fatalf("after %d bytes came %+v", asked, p)
		}
		asked += p.Length
	}
	if asked != requester.Window*uint32(mtu) {
		t.Errorf("asked for %d bytes", asked)
	}
}

func TestAnAckThatWasNotAskedForCostsNoRetry(t *testing.T) {
	r := requester.New(64)
	r.Configure(requester.Config{Reliable: true, MTU: mtu, Timeout: 10 * time.Millisecond})
	r.Extend(requester.Extensions{LazyAcks: true})
	r.Start(first)
	var p requester.Packet
	send := func(crowded bool) (asked bool) {
		r.Post(requester.Work{Operation: wire.Write, Unsignaled: true})
		r.Next(&p, now)
		return r.EndBurst(now, crowded)
	}
	if lone, crowded, inRun := send(false), send(true), send(false); !lone || !crowded || inRun {
		t.Fatalf("asked for an ACK: alone %t, when crowded %t, in a run %t", lone, crowded, inRun)
	}
	answer(&r, wire.Ack, 1)

	timeOut(&r) // the process comes back long after both deadlines
	if r.OutOfRetries() || !r.Ready() {
		t.Fatal("the QP gave up on an ACK that it never asked for")
	}
	if r.Next(&p, now); !p.OnlyAsks || p.PSN != first.Add(1) {
		t.Errorf("sent %+v, want an empty duplicate", p)
	}
}

func TestALargeWindowOutgrowsTheFirstRing(t *testing.T) {
	const window = 8 * requester.Span
	r := start(message(wire.Write, 2*window))
	r.Limit(window, 1)
	wantSent(t, r, 0, window)
	answer(r, wire.NakSequence, 10)
	wantSent(t, r, 10, window+10)
}

// A responder keeps only so much beyond a hole, and says nothing of the rest.
func TestResendsWhatCameTooFarAheadOfAHole(t *testing.T) {
	const window, hole = 2 * requester.Span, 5
	r := start(message(wire.Write, window))
	r.Configure(requester.Config{Reliable: true, MTU: mtu})
	r.Extend(requester.Extensions{Selective: true})
	r.Limit(window, 1)
	wantSent(t, r, 0, window)
	kept := wire.Kept(uint64(1<<24|first.Add(hole+1))<<32 | 1)
	r.Handle(&requester.Response{Operation: wire.SelectiveAck, Syndrome: wire.Ack, PSN: first.Add(hole - 1), Kept: kept, ArrivedAt: now}, now)
	var p requester.Packet
	if r.Next(&p, now); p.PSN != first.Add(hole) {
		t.Fatalf("first came %+v", p)
	}
	wantSent(t, r, hole+requester.Span, window)
}

func TestANAKThatOvertakesAREADStillFailsItsWork(t *testing.T) {
	r := start(message(wire.Read, 1), message(wire.Write, 1), message(wire.Write, 2))
	r.Extend(requester.Extensions{Selective: true})
	r.Limit(8, 1)
	wantSent(t, r, 0, 4)
	answer(r, wire.NakAccess, 2)
	r.Handle(&requester.Response{Operation: wire.ReadResponse, Length: uint32(mtu), Syndrome: wire.Ack, PSN: first, ArrivedAt: now}, now)
	for i, want := range []requester.Failure{requester.None, requester.None, requester.RemoteAccess} {
		if _, failure, ok := r.Retire(); !ok || failure != want {
			t.Fatalf("work %d: retired %v with %v, want %v", i, ok, failure, want)
		}
	}
}
