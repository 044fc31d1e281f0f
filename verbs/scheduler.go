package verbs

import (
	"sync/atomic"
	"time"

	"github.com/xroce/xroce/internal/driver"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/wire"
)

const (
	// quantum is how many packets a QP sends before the next has its turn.
	quantum = 16
	// passLimit bounds how long one pass holds the lock and neglects the inbox.
	passLimit = 128
	// A batch goes to the kernel at whichever of these comes first.
	batchFrames, batchBytes = 32, 48 << 10
	// flightBudget stops new turns. With the turn that crosses it, all that the
	// context has in flight fits a veth's ring of 256 and the peer's inbox.
	flightBudget = 160
	// Packets unanswered for this long are in no ring, and stop counting against
	// the budget, so that a dead peer cannot hold up the other QPs.
	flightExpiry = 10 * time.Millisecond
	// linkRetry is how soon a link that had no room is tried again.
	linkRetry = 50 * time.Microsecond
)

// scheduler shares the links among a context's QPs, round robin. Answers go first.
type scheduler struct {
	wire, local driver.Link

	answering, requesting qpQueue
	// retiring QPs have sent every answer, if only the links take them.
	retiring qpQueue

	inFlight     int
	flightEpoch  uint64
	blockedSince mono.Time // 0 unless the budget is spent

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
	due := mono.Never
	for sent := 0; due == mono.Never; {
		requests := !d.requesting.empty() && d.withinBudget(now)
		switch {
		case d.answering.empty() && !requests:
			if !d.requesting.empty() {
				due = d.blockedSince.Add(flightExpiry)
			}
			d.finishTransmit(now, due)
			return
		case sent >= passLimit:
			due = now
		case !d.makeRoom():
			due = now.Add(linkRetry)
		default:
			// They alternate, so that a long READ response starves no request.
			if !d.answering.empty() {
				sent += d.answering.pop().sendAnswers()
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

func (d *Device) withinBudget(now mono.Time) bool {
	switch {
	case d.inFlight < flightBudget:
	case d.blockedSince == 0:
		d.blockedSince = now
		return false
	case now.Sub(d.blockedSince) < flightExpiry:
		return false
	default:
		d.inFlight = 0
		d.flightEpoch++
	}
	d.blockedSince = 0
	return true
}

// charge brings the QP's share of the flight budget up to date.
func (qp *QP) charge() {
	d := qp.dev
	if qp.flightEpoch != d.flightEpoch {
		qp.flightEpoch, qp.charged = d.flightEpoch, 0
	}
	inFlight := qp.requester.InFlight()
	d.inFlight += inFlight - qp.charged
	qp.charged = inFlight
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
	d.batchedFrames, d.batchedBytes = 0, 0
	if d.unflushed {
		wireDone, localDone := d.wire.Flush(), d.local.Flush()
		if d.unflushed = !wireDone || !localDone; d.unflushed {
			return false
		}
	}
	for !d.retiring.empty() {
		if qp := d.retiring.pop(); qp.answers.Len() == 0 && qp.responding() {
			atomic.StoreUint32(&qp.shared.Retired, qp.executed)
		}
	}
	return true
}

// outgoing is a frame that is being built.
type outgoing struct {
	path           *path
	link           driver.Link
	frame, payload []byte
}

// begin starts a frame with room for length bytes of payload. If send is not
// called, the next frame takes its place.
func (d *Device) begin(p *path, h *wire.Header, length uint32) outgoing {
	link := d.wire
	if p.route.Loopback {
		link = d.local
	}
	frame := link.Frame()
	return outgoing{p, link, frame, p.template.Begin(frame, h, int(length))}
}

func (d *Device) send(o *outgoing) {
	n := o.path.template.Seal(o.frame, len(o.payload))
	if o.path.multicast && o.link != d.local {
		// No network sends a frame back to where it came from.
		d.local.Queue(copy(d.local.Frame(), o.frame[:n]))
	}
	o.link.Queue(n)
	d.unflushed = true
	d.batchedFrames++
	d.batchedBytes += n
	d.counters.TxPackets++
	d.counters.TxBytes += uint64(n)
}
