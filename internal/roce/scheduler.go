package roce

import (
	"time"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/pacer"
)

const (
	// passLimit bounds the frames of one pass, which holds the lock and neglects the inbox.
	passLimit = 128
	// linkRetry is how soon a link that had no room, or had not drained, is tried again.
	linkRetry = 50 * time.Microsecond
)

// scheduler shares the links among a context's QPs, round robin. Answers go first.
type scheduler struct {
	dev                   *Device
	answering, requesting turnQueue
	// retiring QPs have sent every answer, if only the links take them.
	retiring turnQueue

	// limit paces the whole context.
	limit pacer.Pacer
	// requestsFirst is set if READ responses spent its last allowance, or an ACK is to end
	// the train of a request.
	requestsFirst bool
	posted        posted
}

// posted is the work that has come since the last pass.
type posted struct{ requests, bytes int }

func (p *posted) add(length uint32) {
	p.requests++
	p.bytes += int(length)
}

func (p *posted) fillsTrain() bool { return p.requests >= 2*batchFrames || p.bytes >= batchBytes }

// turnQueue is a FIFO that holds each turn at most once, and never allocates.
type turnQueue struct{ first, last *turn }

// turn is a QP's place in one turnQueue.
type turn struct {
	qp     *QP
	next   *turn
	queued bool
}

func (q *turnQueue) empty() bool { return q.first == nil }

func (q *turnQueue) push(t *turn) {
	switch {
	case t.queued:
		return
	case q.empty():
		q.first = t
	default:
		q.last.next = t
	}
	q.last = t
	t.queued = true
}

func (q *turnQueue) pop() *QP {
	t := q.first
	q.first = t.next
	t.next, t.queued = nil, false
	return t.qp
}

func (s *scheduler) idle() bool { return s.answering.empty() && s.requesting.empty() }

// owesOnlyAck reports whether all that is ready is one ACK, of a whole message, which
// could end a train.
func (s *scheduler) owesOnlyAck() bool {
	if !s.requesting.empty() || s.answering.empty() || s.answering.first != s.answering.last || len(s.dev.failing) > 0 {
		return false
	}
	qp := s.answering.first.qp
	return qp.answerer.mayFollowReply() && !qp.record.InMessage() && s.dev.out.gathers(qp.paths.current())
}

// transmit sends what is ready, and returns when it is next needed.
func (s *scheduler) transmit(now mono.Time) (due mono.Time) {
	d := s.dev
	s.posted = posted{}
	if s.idle() && s.retiring.empty() && !d.out.unflushed && len(d.failing) == 0 {
		return mono.Never
	}
	d.flushFailed()
	d.keys.Space.Recheck()
	due = s.takeTurns(now)
	if len(d.failing) > 0 {
		d.flushFailed()
		due = now
	}
	if !s.flush() {
		due = min(due, d.engine.Latest().Add(linkRetry))
	}
	return due
}

func (s *scheduler) takeTurns(now mono.Time) (due mono.Time) {
	for sent := 0; ; {
		if sent > 0 && !s.requesting.empty() {
			now = s.dev.engine.Now() // for the packets' send times
		}
		blockedUntil := s.requestsBlocked(now)
		requests := blockedUntil == 0
		switch {
		case s.answering.empty() && !requests:
			return blockedUntil
		case sent >= passLimit:
			return now
		case !s.makeRoom():
			return now.Add(linkRetry)
		case requests && s.requestsFirst:
			s.requestsFirst = false
			sent += s.requesting.pop().sender.send(now)
		default:
			// They alternate, so that a long READ response starves no request.
			if !s.answering.empty() {
				sent += s.answering.pop().answerer.send(now)
			}
			if requests && s.makeRoom() {
				sent += s.requesting.pop().sender.send(now)
			}
		}
	}
}

// requestsBlocked returns until when no QP can send a request, or 0 if one can.
// They wait here, in line, so that they take turns when the wait is over.
func (s *scheduler) requestsBlocked(now mono.Time) mono.Time {
	if s.requesting.empty() {
		return mono.Never
	}
	_, at := s.limit.Allowance(now, limitCatchUp)
	return at
}

// spend pays for a QP's burst. more says whether that QP has packets left.
func (s *scheduler) spend(bytes int, more bool) { s.limit.Spend(bytes, more || !s.requesting.empty()) }

func (s *scheduler) responsesSent() { s.requestsFirst = s.limit.Rate != 0 }

// makeRoom reports whether the links can take a whole burst.
func (s *scheduler) makeRoom() bool {
	out := &s.dev.out
	if !out.batchFull() && out.fitsBurst() {
		return true
	}
	s.flush()
	return out.fitsBurst()
}

// flush hands the batch to the kernel and retires the answers in it, and reports
// whether all that is done.
func (s *scheduler) flush() bool {
	d := s.dev
	frames, done := d.out.flush()
	if !done {
		return false
	}
	if frames > 1 {
		d.engine.Now() // so that the time spent here is not taken for the caller's absence
	}
	for !s.retiring.empty() {
		if !s.retiring.first.qp.answerer.retire(d.engine.Latest()) {
			return false
		}
		s.retiring.pop()
	}
	return true
}
