package perf

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/xroce/xroce/internal/mono"
)

// errTimeUp ends a timed ping-pong whose other player has stopped.
var errTimeUp = errors.New("time is up")

// takeTurns is the loop of the latency tests. A sample is the time from one post
// to the next, so each turn reads the clock once.
func (s *session) takeTurns(ctx context.Context, r round, samples samples) error {
	// A stock write_lat expects the server to begin.
	leads := s.client()
	if s.Test.Verb == Write && !s.peer.Xroce() {
		leads = !leads
	}
	err := s.turns(ctx, r, samples, leads)
	if err != nil && !errors.Is(err, errTimeUp) {
		return err
	}
	// A timed test may end on unsignalled requests.
	return s.awaitSends(s.sender.signalEvery - s.sender.lanes[0].untilSignal)
}

func (s *session) turns(ctx context.Context, r round, samples samples, leads bool) error {
	x, w := &s.sender, &s.watch
	last := w.begin(ctx, s, 2*r.size)
	lead := 0
	if leads {
		lead = 1
	}
	for turn := range r.count {
		if err := s.awaitAnswer(r, turn-lead); err != nil {
			return err
		}
		now, err := w.advance()
		if err != nil {
			return err
		}
		if now < r.deadline {
			if err := s.postTurn(r, turn); err != nil {
				return err
			}
		}
		// The bookkeeping overlaps with the message's flight.
		if turn > 0 {
			samples.add(now.Sub(last))
		}
		if last = now; now >= r.deadline {
			return nil
		}
		if err := s.receiver.restock(); err != nil {
			return err
		}
		if err := s.awaitSends(len(x.requests) - 1); err != nil {
			return err
		}
	}
	if !leads {
		return nil
	}
	if err := s.awaitAnswer(r, r.count-1); err != nil {
		return err
	}
	samples.add(mono.Now().Sub(last))
	return s.receiver.restock()
}

func (s *session) postTurn(r round, turn int) error {
	if s.Test.Verb == Write && !s.verifies {
		poke(&s.source.Bytes()[r.size-1], byte(turn+1)) // as a stock peer expects
	}
	return s.sender.post(0, 1)
}

// awaitAnswer waits for what ends a turn: the peer's message of that number, or
// the completion of a READ or an atomic.
func (s *session) awaitAnswer(r round, turn int) error {
	switch {
	case turn < 0:
	case s.Test.fetches():
		return s.awaitSends(0)
	case s.Test.Verb == Send:
		for s.receiver.count <= turn {
			if err := s.awaitPeer(r, turn); err != nil {
				return err
			}
		}
	default:
		// A verified message lands in a cleared slot, and has no zero in it.
		marker, before := &s.sink.Bytes()[s.offset(0, turn, r.size)+r.size-1], byte(turn)
		if s.verifies {
			before = 0
		}
		for peek(marker) == before {
			if err := s.awaitPeer(r, turn); err != nil {
				return err
			}
		}
	}
	return nil
}

// peek reads a byte that XDP or the library's background thread writes.
//
//go:norace
//go:noinline
func peek(b *byte) byte { return *b }

// poke changes a byte of a message that the library may still resend. The peer
// has answered that message, so it would discard the copy.
//
//go:norace
//go:noinline
func poke(b *byte, value byte) { *b = value }

// awaitPeer is one pass of a wait for the peer's message.
func (s *session) awaitPeer(r round, turn int) error {
	quiet, err := s.reapOnce()
	switch {
	case err != nil || quiet == 0:
		return err
	case r.deadline != mono.Never && (s.peer.Spoke() || s.watch.looked >= r.deadline):
		return errTimeUp
	case !s.Connection.reliable() && quiet > s.watch.limit-stallTimeout+lossLimit:
		return fmt.Errorf("message %d or its answer was lost, and %s does not resend: use -c RC on a link that loses packets",
			r.first+turn+1, s.Connection)
	}
	return nil
}

// awaitSends waits until at most so many requests are outstanding.
func (s *session) awaitSends(most int) error {
	for l := &s.sender.lanes[0]; l.posted-l.completed > most; {
		if _, err := s.reapOnce(); err != nil {
			return err
		}
	}
	return nil
}

// reapOnce handles a batch of completions, or returns what watch.idle does.
// Polling also makes the progress that heap memory needs.
func (s *session) reapOnce() (quiet time.Duration, err error) {
	done, err := s.watch.poll()
	if err != nil {
		return 0, err
	}
	if len(done) == 0 {
		return s.watch.idle()
	}
	_, _, err = s.reap(done)
	return 0, err
}
