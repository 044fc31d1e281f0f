package perf

import (
	"context"
	"time"

	"github.com/xroce/xroce/cmd/xroce/perf/handshake"
)

// This file has the order of perftest's exchanges, which differs from test to
// test. A stock peer knows no other.

// lingerLimit is how long QPs stay after a test that has no closing exchange, to
// acknowledge what the peer may send again.
const lingerLimit = 2 * time.Second

// barrier returns once the peer has reached the same point.
func (s *session) barrier(ctx context.Context) error { return s.barrierIf(ctx, true) }

func (s *session) barrierIf(ctx context.Context, needed bool) error {
	if !needed {
		return nil
	}
	_, err := s.peer.Keys(ctx, s.keys[0])
	return err
}

func (s *session) exchangeKeys(ctx context.Context, how rendezvous) ([]handshake.Key, error) {
	send := s.Test.Verb == Send
	if err := s.barrierIf(ctx, s.Test.Latency && !send); err != nil {
		return nil, err
	}
	theirs, err := s.peer.Keys(ctx, s.keys...)
	if err != nil {
		return nil, err
	}
	if err := how.connectLate(s, theirs); err != nil {
		return nil, err
	}
	if err := s.barrierIf(ctx, send); err != nil {
		return nil, err
	}
	if _, err := s.peer.Keys(ctx, s.keys...); err != nil {
		return nil, err
	}
	return theirs, s.barrierIf(ctx, !send)
}

// script runs every size and takes leave.
func (s *session) script(ctx context.Context) error {
	// A stock client tells a passive server nothing until it has run every size.
	if s.passive() && !s.peer.Xroce() {
		if err := s.serve(ctx); err != nil {
			return err
		}
	} else {
		for _, size := range s.sizes {
			if err := s.step(ctx, size); err != nil {
				return err
			}
		}
	}
	if !s.Test.Latency && s.Test.Verb != Send && !s.Bidirectional {
		if err := s.shareLastRow(ctx); err != nil {
			return err
		}
	}
	if s.Test == (Test{Write, true}) && !s.peer.Xroce() {
		s.peer.Linger(ctx, lingerLimit)
		return nil
	}
	return s.peer.Finish(ctx, s.keys[0])
}

// passive reports whether this end posts nothing at all.
func (s *session) passive() bool { return !s.posts() && !s.receives() }

// step runs and prints one size.
func (s *session) step(ctx context.Context, size int) error {
	send := s.Test.Verb == Send
	if err := s.receiver.stock(); err != nil {
		return err
	}
	if err := s.barrierIf(ctx, send || s.Bidirectional); err != nil {
		return err
	}
	result, err := s.measure(ctx, size)
	if err != nil {
		return err
	}
	if err := s.barrierIf(ctx, s.AllSizes && s.Bidirectional && !send); err != nil {
		return err
	}
	switch {
	case s.Bidirectional && send && s.Duration > 0:
		result.add(s.receiver.meter.bandwidth(size))
	case s.Bidirectional:
		theirs, err := s.peer.Reports(ctx, s.reportUnit().report(result))
		if err != nil {
			return err
		}
		result.add(s.reportUnit().bandwidth(theirs))
	}
	if err := s.barrierIf(ctx, s.AllSizes && s.Test == Test{Verb: Send}); err != nil {
		return err
	}
	if result.Latency == nil && result.Bandwidth == nil {
		return nil
	}
	return s.print(result)
}

// shareLastRow gives the passive server of a bandwidth test a row to print.
func (s *session) shareLastRow(ctx context.Context) error {
	if err := s.barrier(ctx); err != nil {
		return err
	}
	var mine handshake.Report
	if s.client() {
		mine = s.reportUnit().report(s.results[len(s.results)-1])
	}
	theirs, err := s.peer.Reports(ctx, mine)
	if err != nil || s.client() {
		return err
	}
	result := s.newResult(int(theirs.Size))
	result.Iterations, result.Bandwidth = theirs.Iterations, s.reportUnit().bandwidth(theirs)
	return s.print(result)
}

// reportUnit is the unit of exchanged rows. A stock tool uses the one that it
// prints, and takes it that its peer does too.
func (s *session) reportUnit() unit {
	if s.peer.Xroce() {
		return gigabits
	}
	return s.out.unit
}

func (s *session) newResult(size int) Result {
	return Result{
		Test: s.Test.String(), Connection: s.Connection, Memory: s.Memory,
		MTU: int(s.terms.MTU), Extensions: s.extensions != 0, Size: size, Verified: s.verifies,
	}
}

func (s *session) print(result Result) error {
	s.results = append(s.results, result)
	return s.out.row(result)
}
