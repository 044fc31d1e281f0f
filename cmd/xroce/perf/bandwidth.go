package perf

import (
	"context"
	"fmt"
	"time"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/verbs"
)

const (
	// stragglers is how long a message may take to arrive after its sender has
	// said, over another path, that it is done.
	stragglers = 100 * time.Millisecond
	// lossLimit is how long an unreliable test waits for a message that nobody
	// has said was the last.
	lossLimit = 3 * time.Second
)

// stream is the loop of the bandwidth tests. It calls sent once all of this
// end's requests have completed, and goes on until the peer's messages are in.
func (s *session) stream(ctx context.Context, r round, sent func() error) error {
	x, w := &s.sender, &s.watch
	now := w.begin(ctx, s, r.size*s.lanes*s.SendDepth)
	x.meter.resume(now)
	s.receiver.meter.resume(now)
	for i := range x.lanes {
		if err := x.fill(i); err != nil {
			return err
		}
	}
	for x.busy > 0 {
		if _, err := s.streamOnce(&r); err != nil {
			return err
		}
	}
	if err := sent(); err != nil {
		return err
	}
	for stopped := false; s.receives() && s.receiver.count/s.lanes < r.count; {
		quiet, err := s.streamOnce(&r)
		if err != nil {
			return err
		}
		if quiet <= stragglers || !s.peerHasStopped(quiet) {
			continue
		}
		if !stopped { // The last message may have come since the poll, while this thread had no CPU.
			stopped = true
			continue
		}
		if r.count != unlimited && s.Connection.reliable() {
			return fmt.Errorf("the peer stopped after %d of %d messages: give both ends the same -n", s.receiver.count, r.count*s.lanes)
		}
		break
	}
	return nil
}

// streamOnce handles a batch of completions, or returns what watch.idle does.
func (s *session) streamOnce(r *round) (quiet time.Duration, err error) {
	x, w := &s.sender, &s.watch
	done, err := w.poll()
	if err != nil {
		return 0, err
	}
	if len(done) == 0 {
		return w.idle()
	}
	now, err := w.advance()
	if err != nil {
		return 0, err
	}
	if now >= r.deadline {
		x.windDown()
		r.deadline = mono.Never
	}
	sent, received, err := s.reap(done)
	if err != nil {
		return 0, err
	}
	x.meter.add(uint64(sent), now)
	s.receiver.meter.add(uint64(received), now)
	if err := s.receiver.restock(); err != nil {
		return 0, err
	}
	for i := range done {
		if id := done[i].ID; id&receiveID == 0 {
			if err := x.fill(int(id & laneMask)); err != nil {
				return 0, err
			}
		}
	}
	return 0, nil
}

// reap gives each completion to its owner, and counts the messages.
func (s *session) reap(done []verbs.Completion) (sent, received int, err error) {
	for i := range done {
		if c := &done[i]; c.ID&receiveID == 0 {
			sent += s.sender.complete(c.ID)
		} else if err := s.receiver.complete(c); err != nil {
			return 0, 0, err
		} else {
			received++
		}
	}
	return sent, received, nil
}

// peerHasStopped reports whether a receiver that has been quiet for a while, and
// is short of its count, should expect no more.
func (s *session) peerHasStopped(quiet time.Duration) bool {
	// A stock server never speaks first.
	unsaid := !s.peer.Xroce() && s.client() && (s.Duration > 0 || !s.Connection.reliable())
	return s.peer.Spoke() || unsaid && quiet > lossLimit
}
