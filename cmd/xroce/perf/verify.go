package perf

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/verbs"
)

// stockLimits says what --verify cannot do with a stock peer.
func (s *session) stockLimits() string {
	if s.verifies {
		return "the peer is stock perftest: the results of this end's atomics are checked, but not the peer's memory"
	}
	return "no data can be checked: the peer is stock perftest, which neither sends known bytes nor checks any"
}

// seed names the contents of a message that the client or the server gives.
func (r round) seed(fromClient bool, lane, message int) pattern.Seed {
	seed := uint64(r.first+message)<<(laneBits+1) | uint64(lane)<<1
	if fromClient {
		seed |= 1
	}
	return pattern.Seed(seed ^ uint64(r.size)<<32)
}

// message returns the bytes in a slot.
func (s *session) message(area *verbs.MR, lane, slot, size int) []byte {
	offset := s.offset(lane, slot, size)
	if area == s.sink {
		offset += s.headroom
	}
	return area.Bytes()[offset:][:size]
}

// readCounters learns what the targets of this end's atomics hold, by adding
// zero to each. A stock peer's start with random values.
func (s *session) readCounters(ctx context.Context) error {
	if s.Test.Verb != Atomic || !s.verifies {
		return nil
	}
	s.watch.begin(ctx, s, atomicSize)
	for i := range s.sender.lanes {
		l := &s.sender.lanes[i]
		l.posted = 1
		if _, err := l.qp.PostSend(verbs.SendWR{
			ID: uint64(1<<laneBits | i), Op: verbs.FetchAdd, Local: s.sink.Slice(i*s.laneSize, atomicSize), Remote: l.remote, SRQ: l.srq,
		}); err != nil {
			return err
		}
		for l.completed == 0 {
			if _, err := s.reapOnce(); err != nil {
				return err
			}
		}
		l.posted, l.counter = 0, binary.NativeEndian.Uint64(s.message(s.sink, i, 0, atomicSize))
	}
	return nil
}

// prepare fills the slots that a round's data leaves from, and clears those that it arrives in.
func (s *session) prepare(r round) error {
	if !s.verifies {
		return nil
	}
	defer s.meetLibrary()
	for lane := range s.lanes {
		for slot := range r.count {
			switch {
			case s.Test.Verb == Atomic && s.sink != nil:
				wrong := ^(s.sender.lanes[lane].counter + uint64(slot))
				binary.NativeEndian.PutUint64(s.message(s.sink, lane, slot, r.size), wrong)
			case s.Test.Verb != Send && s.sink != nil:
				clear(s.message(s.sink, lane, slot, r.size))
			}
			if s.Test.Verb != Atomic && s.source != nil {
				r.seed(s.client(), lane, slot).Fill(s.message(s.source, lane, slot, r.size))
			}
		}
	}
	if s.receives() {
		return s.receiver.stockRound(r)
	}
	return nil
}

// meetLibrary orders this goroutine's use of the buffers with that of the library's
// background goroutine. A sleeping target has nothing else that does.
func (s *session) meetLibrary() { s.dev.Progress() }

// check looks at everything that arrived in a round, and counts the whole messages.
func (s *session) check(r round) (arrived int, err error) {
	s.meetLibrary()
	switch {
	case !s.verifies:
		return s.receiver.count, nil
	case s.Test.Verb == Atomic:
		err = s.checkAtomics(r)
	case s.sink == nil:
	case s.Test.Verb == Send:
		arrived, err = s.receiver.count, s.checkReceives(r)
	default:
		arrived, err = s.checkSlots(r)
		if err == nil && arrived < r.count*s.lanes {
			time.Sleep(stragglers)
			s.meetLibrary()
			arrived, err = s.checkSlots(r)
		}
	}
	if err != nil {
		return 0, fmt.Errorf("verification failed: %w", err)
	}
	return arrived, nil
}

func (r round) wrong(lane, message int, err error) error {
	return fmt.Errorf("message %d on QP %d: %w", r.first+message+1, lane+1, err)
}

// checkSlots checks WRITEs and READs. UC may lose all or the end of a WRITE.
func (s *session) checkSlots(r round) (whole int, err error) {
	for lane := range s.lanes {
		for slot := range r.count {
			seed, got := r.seed(!s.client(), lane, slot), s.message(s.sink, lane, slot, r.size)
			if err = seed.Check(got); err == nil {
				whole++
			} else if !s.Connection.reliable() {
				err = seed.CheckPart(got)
			}
			if err != nil {
				return 0, r.wrong(lane, slot, err)
			}
		}
	}
	return whole, nil
}

// checkReceives checks SENDs. A reliable service gives each QP every message in
// order. An unreliable one may leave some out, but gives none twice.
func (s *session) checkReceives(r round) error {
	laneOf := make(map[verbs.QPN]int, s.lanes)
	for lane, qp := range s.qps[s.firstTarget():] {
		laneOf[qp.Number()] = lane
	}
	next, seen := make([]int, s.lanes), make([]bool, s.lanes*r.count)
	for _, a := range s.receiver.spent {
		lane, known := laneOf[a.qpn]
		if !known {
			return fmt.Errorf("a completion names QPN %#06x, which is not the test's", uint32(a.qpn))
		}
		got, seen := s.message(s.sink, a.lane, a.slot, r.size), seen[lane*r.count:][:r.count]
		message := next[lane]
		err := r.seed(!s.client(), lane, message).Check(got)
		if err == nil && seen[message] {
			err = errors.New("it arrived twice")
		}
		for skipped := 1; err != nil && skipped < r.count && !s.Connection.reliable(); skipped++ {
			if other := (next[lane] + skipped) % r.count; !seen[other] && r.seed(!s.client(), lane, other).Check(got) == nil {
				message, err = other, nil
			}
		}
		if err != nil {
			return r.wrong(lane, message, err)
		}
		seen[message], next[lane] = true, (message+1)%r.count
	}
	return nil
}

// checkAtomics checks that each operation saw the effect of all before it, once.
// Both kinds add one.
func (s *session) checkAtomics(r round) error {
	for i, l := range s.sender.lanes {
		for slot := range r.count {
			got, want := binary.NativeEndian.Uint64(s.message(s.sink, i, slot, r.size)), l.counter+uint64(slot)
			if got != want {
				return r.wrong(i, slot, fmt.Errorf("the atomic returned %d and should have returned %d", got, want))
			}
		}
	}
	if s.source == nil || !s.peer.Xroce() {
		return nil
	}
	for lane := range s.lanes {
		if got, want := binary.NativeEndian.Uint64(s.message(s.source, lane, 0, r.size)), uint64(r.first+r.count); got != want {
			return fmt.Errorf("the counter of QP %d is %d after %d atomics", lane+1, got, want)
		}
	}
	return nil
}
