package perf

import (
	"context"
	"fmt"

	"github.com/xroce/xroce/internal/mono"
)

// A round is a stretch of messages that nothing interrupts. An unverified test
// has one round at each size.
type round struct {
	size int
	// first numbers the round's first message on each lane, and count says how
	// many there are, unless deadline ends the round sooner.
	first, count int
	deadline     mono.Time
}

// tally is what one end did at one size.
type tally struct {
	samples samples
	// sent and arrived count the messages of all lanes.
	sent, arrived int
}

// measure runs one size.
func (s *session) measure(ctx context.Context, size int) (Result, error) {
	var t tally
	if s.Test.Latency {
		t.samples = newSamples()
	}
	s.sender.meter, s.receiver.meter = meter{}, meter{}
	defer s.watch.close()
	if err := s.readCounters(ctx); err != nil {
		return Result{}, err
	}
	if err := s.limitRate(size); err != nil {
		return Result{}, err
	}
	if s.out.Progress != nil && !s.passive() {
		defer s.progress.show(s.out.Progress, s.Options, size)()
	}
	total, end := s.Iterations, mono.Never
	if s.Duration > 0 {
		total, end = unlimited, mono.Now().Add(s.Duration)
	}
	for first, last := 0, false; !last; {
		r := round{size: size, first: first, count: total, deadline: end}
		if s.verifies {
			r.count, r.deadline = min(s.slots(size), total-first), mono.Never
		}
		var err error
		if last, err = s.runRound(ctx, r, end, &t); err != nil {
			return Result{}, err
		}
		first += r.count
		last = last || first == total
	}
	return s.summarise(ctx, size, t)
}

// runRound reports whether either end found the time up when the round was over.
func (s *session) runRound(ctx context.Context, r round, end mono.Time, t *tally) (timeUp bool, err error) {
	s.sender.begin(s, r)
	s.receiver.begin(r)
	s.firstOfRound = r.first
	s.noteProgress()
	if err := s.prepare(r); err != nil {
		return false, err
	}
	if s.peer.Xroce() {
		if _, err := s.peer.Swap(ctx, 0); err != nil {
			return false, err
		}
	}
	// Each end says when it has posted and completed its last request.
	done := func() error {
		if timeUp = mono.Now() >= end; !s.peer.Xroce() {
			return nil
		}
		return s.peer.Tell(map[bool]uint64{true: 1}[timeUp])
	}
	switch {
	case s.passive():
		err = done()
	case !s.Test.Latency:
		err = s.stream(ctx, r, done)
	default:
		if err = s.takeTurns(ctx, r, t.samples); err == nil {
			err = done()
		}
	}
	if err != nil {
		return false, err
	}
	if s.peer.Xroce() {
		if err := s.serve(ctx); err != nil {
			return false, err
		}
		theirs, err := s.peer.Hear(ctx)
		if err != nil {
			return false, err
		}
		timeUp = timeUp || theirs != 0
	}
	for _, l := range s.sender.lanes {
		t.sent += l.posted
	}
	arrived, err := s.check(r)
	t.arrived += arrived
	return timeUp, err
}

// serve waits for the peer's next message. Where the peer's requests need the
// library, it spins to answer them sooner than the background thread could.
func (s *session) serve(ctx context.Context) error {
	if s.serves() && !s.Events && (s.Memory == HeapMemory || s.Test.Verb == Read) {
		for !s.peer.Spoke() {
			s.dev.Progress()
			if s.watch.spin() && (ctx.Err() != nil || s.peer.Err() != nil) {
				break
			}
		}
	}
	return s.peer.Await(ctx)
}

func (s *session) summarise(ctx context.Context, size int, t tally) (Result, error) {
	result := s.newResult(size)
	switch {
	case s.Test.Latency && t.samples.TotalCount() > 0:
		legs := 1.0
		if s.Test.pingPong() {
			legs = 2
		}
		result.Iterations, result.Latency = uint64(t.sent), t.samples.latency(legs)
		if s.Histogram {
			result.Histogram = t.samples.histogram(legs)
		}
	case s.Test.Latency:
	case s.posts():
		result.Iterations, result.Bandwidth = s.sender.meter.messages, s.sender.meter.bandwidth(size)
	case s.receives():
		result.Iterations, result.Bandwidth = s.receiver.meter.messages, s.receiver.meter.bandwidth(size)
	}
	var err error
	result.Lost, err = s.countLoss(ctx, t)
	return result, err
}

// countLoss returns how many messages were lost in both directions, or nil where
// none can be or nobody can tell. Between xroce ends it also holds each back
// until the other has checked its last round.
func (s *session) countLoss(ctx context.Context, t tally) (*uint64, error) {
	sent, arrived := uint64(t.sent), uint64(t.arrived)
	known := !s.Connection.reliable() && !s.Test.Latency && (s.Test.Verb == Send || s.verifies)
	if s.peer.Xroce() {
		for _, count := range []*uint64{&sent, &arrived} {
			theirs, err := s.peer.Swap(ctx, *count)
			if err != nil {
				return nil, err
			}
			*count += theirs
		}
	} else {
		sent, known = uint64(s.Iterations*s.lanes), known && s.receives() && s.Duration == 0
	}
	if !known {
		return nil, nil
	}
	if arrived == 0 {
		return nil, fmt.Errorf("all %d messages were lost: check that UDP port 4791 and packets of the path MTU (-m) get through", sent)
	}
	return new(sent - min(sent, arrived)), nil
}
