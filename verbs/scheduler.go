package verbs

import (
	"sync/atomic"
	"time"

	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/pacer"
)

const (
	// A QP's turn ends at this many frames, or this much payload.
	quantum, quantumBytes = 16, 64 << 10
	// Past this round trip the window is what limits a QP, and bundles must not
	// make its ACKs scarce.
	longRoundTrip = 300 * time.Microsecond
	// passLimit bounds the frames of one pass, which holds the lock and neglects the inbox.
	passLimit = 128
	// A batch goes to the kernel at whichever of these comes first.
	batchFrames, batchBytes = 32, 48 << 10
	// linkRetry is how soon a link that had no room is tried again.
	linkRetry = 50 * time.Microsecond
)

// scheduler shares the links among a context's QPs, round robin. Answers go first.
type scheduler struct {
	wire, local link.Link

	answering, requesting qpQueue
	// retiring QPs have sent every answer, if only the links take them.
	retiring qpQueue

	budget

	// limit paces the whole context.
	limit pacer.Pacer
	// requestsFirst is set if READ responses spent its last allowance.
	requestsFirst bool

	turn                        turn
	batchedFrames, batchedBytes int
	unflushed                   bool
	transmitDue                 mono.Time
}

// qpQueue is a FIFO that holds each QP at most once, and never allocates.
type qpQueue struct{ first, last *queueLink }

type queueLink struct {
	qp     *QP
	next   *queueLink
	queued bool
}

func (q *qpQueue) empty() bool { return q.first == nil }

func (q *qpQueue) push(link *queueLink) {
	switch {
	case link.queued:
		return
	case q.empty():
		q.first = link
	default:
		q.last.next = link
	}
	q.last, link.queued = link, true
}

func (q *qpQueue) pop() *QP {
	link := q.first
	q.first, link.next, link.queued = link.next, nil, false
	return link.qp
}

// transmit sends what is ready, and notes when it is next needed.
func (d *Device) transmit(now mono.Time) {
	if d.answering.empty() && d.requesting.empty() && !d.unflushed && len(d.failing) == 0 {
		d.transmitDue = mono.Never
		return
	}
	d.flushFailed()
	d.space.Recheck()
	due := mono.Never
	for sent := 0; due == mono.Never; {
		if sent > 0 && !d.requesting.empty() {
			now = d.now() // for the packets' send times
		}
		blockedUntil := d.requestsBlocked(now)
		requests := blockedUntil == 0
		switch {
		case d.answering.empty() && !requests:
			d.finishTransmit(now, blockedUntil)
			return
		case sent >= passLimit:
			due = now
		case !d.makeRoom():
			due = now.Add(linkRetry)
		case requests && d.requestsFirst:
			d.requestsFirst = false
			sent += d.requesting.pop().sendRequests(now)
		default:
			// They alternate, so that a long READ response starves no request.
			if !d.answering.empty() {
				sent += d.answering.pop().sendAnswers(now)
			}
			if requests && d.makeRoom() {
				sent += d.requesting.pop().sendRequests(now)
			}
		}
	}
	d.finishTransmit(now, due)
}

func (d *Device) finishTransmit(now, due mono.Time) {
	if len(d.failing) > 0 {
		d.flushFailed()
		due = now
	}
	if !d.flush() {
		due = min(due, now.Add(linkRetry))
	}
	d.transmitDue = due
}

// requestsBlocked returns until when no QP can send a request, or 0 if one can.
// They wait here, in line, so that they take turns when the wait is over.
func (d *Device) requestsBlocked(now mono.Time) mono.Time {
	if d.requesting.empty() {
		return mono.Never
	}
	if !d.withinBudget(now) {
		return d.blockedSince.Add(flightExpiry)
	}
	_, at := d.limit.Allowance(now, limitCatchUp)
	return at
}

// makeRoom reports whether the links can take a whole turn.
func (d *Device) makeRoom() bool {
	fits := func() bool { return d.wire.Room() >= quantum && d.local.Room() >= quantum }
	if d.batchedFrames < batchFrames && d.batchedBytes < batchBytes && fits() {
		return true
	}
	d.flush()
	return fits()
}

// flush hands the batch to the kernel. Only then may XDP answer again for the
// QPs that had answers waiting, or its answer could overtake theirs.
func (d *Device) flush() bool {
	frames := d.batchedFrames
	d.batchedFrames, d.batchedBytes = 0, 0
	if d.unflushed {
		// Local first, so that a capture shows a request before the ACK that it draws.
		localDone, wireDone := d.local.Flush(), d.wire.Flush()
		if d.unflushed = !wireDone || !localDone; d.unflushed {
			return false
		}
		if frames > 1 {
			d.now() // so that the time spent here is not taken for the caller's absence
		}
	}
	for !d.retiring.empty() {
		if qp := d.retiring.pop(); qp.answers.Len() == 0 && qp.responding() {
			atomic.StoreUint32(&qp.shared.Retired, qp.executed)
		}
	}
	return true
}
