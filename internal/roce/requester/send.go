package requester

import (
	"time"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/wire"
)

// Packet is a request packet to build and send.
type Packet struct {
	Slot Slot
	PSN  wire.PSN
	// Position is wire.First, wire.Last, both or neither.
	Position wire.Trait
	// Offset and Length give the part of the message that the packet carries or,
	// for a READ, asks for.
	Offset, Length uint32
	Resend         bool
	// OnlyAsks stands for no work, but for an empty duplicate that draws an ACK.
	OnlyAsks bool
}

// Ready reports whether there is a packet to send, or local work to do.
func (r *Requester) Ready() bool {
	if r.waitingRNR || r.outOfRetries {
		return false
	}
	if r.mustAsk {
		return true
	}
	if r.lost > 0 {
		return r.InFlight() < r.window || r.marks[r.unacked&r.mask]&lost != 0 || r.probing
	}
	if r.cursor == r.tail || r.cursor >= r.failedAt {
		return false
	}
	e := r.at(r.cursor)
	if r.paused && r.cursor == r.started || r.unacked < e.after {
		return false
	}
	if r.next == r.unacked {
		return true
	}
	// Work past the peer's credits goes alone, to draw an ACK with fresh ones (IBA 9.7.7.2.5).
	if r.stopAndWait || e.NeedsReceive && r.next == e.first && e.receives >= r.creditLimit {
		return false
	}
	if e.fetches() && int(r.newestRead-r.oldestRead) >= r.MaxReads {
		return false
	}
	span := r.span(e)
	return r.InFlight()+int(span) <= r.window && int(r.next+span-r.unacked) <= max(Span, 2*r.window)
}

// span returns how many PSNs the next packet of e takes. The responder accepts a
// READ again only within a request that it has had (IBA 9.4.4), so a resend ends
// where that did.
func (r *Requester) span(e *entry) seq {
	switch {
	case e.Operation != wire.Read:
		return 1
	case r.next < r.sent:
		return r.requestEnd(r.next) - r.next
	default:
		return min(seq(r.readChunk), e.end-r.next)
	}
}

// LocalWork reports whether what is Ready is local work. The caller does it and
// calls LocalDone or Fail.
func (r *Requester) LocalWork() (Slot, bool) {
	return r.slot(r.cursor), r.lost == 0 && !r.mustAsk && r.at(r.cursor).Operation == wire.Undefined
}

// LocalDone moves past the work that LocalWork returned.
func (r *Requester) LocalDone() {
	r.started++
	r.settle()
}

// Next fills p with the packet that is Ready.
func (r *Requester) Next(p *Packet, now mono.Time) {
	if r.mustAsk {
		*p, r.mustAsk = Packet{PSN: r.psn(r.unacked - 1), OnlyAsks: true}, false
		return
	}
	if r.lost > 0 {
		r.nextLost(p, now)
		return
	}
	e := r.at(r.cursor)
	from, span := r.next, r.span(e)
	r.describe(p, r.cursor, from, span)
	r.next += span
	r.started = max(r.started, r.cursor+1)
	if r.Reliable {
		r.noteSent(e, from, span, now)
	} else {
		r.unacked = r.next
	}
	r.sent = max(r.sent, r.next)
	r.settle()
}

func (r *Requester) describe(p *Packet, n count, from, span seq) {
	e := r.at(n)
	offset := uint32(from-e.first) * uint32(r.MTU)
	p.Slot, p.PSN, p.Position, p.Resend, p.OnlyAsks = r.slot(n), r.psn(from), 0, from < r.sent, false
	p.Offset, p.Length = offset, min(e.Length-offset, uint32(span)*uint32(r.MTU))
	r.burstEnd, r.resent = from+span, r.resent || p.Resend
	if from == e.first || e.fetches() {
		p.Position = wire.First
	}
	if from+span == e.end || e.fetches() {
		p.Position |= wire.Last
	}
}

func (r *Requester) noteSent(e *entry, from, span seq, now mono.Time) {
	var marks mark
	if from < r.sent {
		marks = untimed
	}
	if e.fetches() {
		marks |= fetch
		r.reads[r.newestRead%MaxReads] = from + span
		r.newestRead++
	}
	if from+span-r.unacked > r.mask+1 {
		r.extend(from + span)
	}
	at := r.stamp(now)
	for s := from; s < from+span; s++ {
		r.sentAt[s&r.mask], r.marks[s&r.mask] = at, marks
	}
	r.marks[(from+span-1)&r.mask] |= endsRequest
	r.enterLane(from, from+span)
	if from == r.unacked {
		r.restartTimer(now)
	}
}

// settle moves the counts of work up to the sequence numbers.
func (r *Requester) settle() {
	for r.cursor < r.started && r.at(r.cursor).end <= r.next {
		r.cursor++
	}
	for r.acked < r.cursor && r.at(r.acked).end <= r.unacked {
		r.acked++
	}
}

// maxBackoff keeps a long timeout from delaying the news of a dead peer further.
const maxBackoff = 300 * time.Millisecond

func (r *Requester) restartTimer(now mono.Time) {
	r.deadline = mono.Never
	if r.next > r.unacked && r.Timeout > 0 {
		// The standard allows up to four times the timeout (IBA 9.7.6.1.3). Backing
		// off that far rides out a peer whose process has lost its CPU for a while.
		r.deadline = now.Add(max(r.Timeout, min(r.Timeout<<min(r.Retries-r.retriesLeft, 2), maxBackoff)))
	}
	r.restartProbe(now)
}

// rewind goes back to the first unacknowledged packet.
func (r *Requester) rewind() {
	r.goBack(r.unacked)
	r.probeAt, r.probing = mono.Never, false
	if !r.waitingRNR {
		r.deadline = mono.Never
	}
}

// goBack has everything from a request's first PSN on sent again.
func (r *Requester) goBack(to seq) {
	for s := to; s < r.next; s++ {
		r.setStatus(s, 0)
	}
	r.next, r.cursor = to, r.acked
	r.settle()
	for r.oldestRead != r.newestRead && r.reads[(r.newestRead-1)%MaxReads] > to {
		r.newestRead--
	}
}

// Expiry is what Expire found.
type Expiry uint8

// The expiries.
const (
	NoExpiry Expiry = iota
	TailProbe
	AckTimeout
)

// Expire acts on a deadline that has passed.
func (r *Requester) Expire(now mono.Time) Expiry {
	if r.unasked() && now >= r.Deadline() {
		r.ask(now)
		return TailProbe
	}
	if now < r.deadline {
		if now < r.probeAt {
			return NoExpiry
		}
		r.probe(now)
		return TailProbe
	}
	r.deadline = mono.Never
	if r.waitingRNR {
		r.waitingRNR = false
		return NoExpiry
	}
	r.stopAndWait = true
	r.resend(now, true)
	if !r.outOfRetries {
		r.lanes.replace()
	}
	return AckTimeout
}

// resend spends a retry on going back (IBA 9.9.2.1.1).
func (r *Requester) resend(now mono.Time, timedOut bool) {
	if r.retriesLeft == 0 {
		r.outOfRetries, r.probeAt = true, mono.Never
		return
	}
	r.retriesLeft--
	r.recovering, r.retransmittedAt = true, r.stamp(now)
	r.rewind()
	r.reportLoss(now, timedOut)
}

// Migrate starts afresh on another path: it resends what is unanswered, with a
// full count of retries, even if they had just run out (IBA 9.7.6.1.3).
func (r *Requester) Migrate() {
	r.outOfRetries, r.retriesLeft = false, r.Retries
	r.rewind()
}

// OutOfRetries reports whether the oldest work is about to fail for want of an answer.
func (r *Requester) OutOfRetries() bool { return r.outOfRetries }
