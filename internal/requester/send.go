package requester

import (
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/wire"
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
	AckReq         bool
	Resend         bool
}

// Ready reports whether there is a packet to send, or local work to do.
func (r *Requester) Ready() bool {
	if r.cursor == r.tail || r.cursor >= r.failedAt || r.waitingRNR || r.outOfRetries {
		return false
	}
	e := r.at(r.cursor)
	if r.paused && r.cursor == r.started || r.unacked < e.after {
		return false
	}
	if r.next == r.unacked {
		return true
	}
	// Work past the peer's credits goes alone, to draw an ACK with fresh ones.
	if r.probing || e.NeedsReceive && r.next == e.first && e.receives >= r.creditLimit {
		return false
	}
	if e.fetches() && int(r.newestRead-r.oldestRead) >= r.MaxReads {
		return false
	}
	return r.next+r.span(e)-r.unacked <= Window
}

// span returns how many PSNs the next packet of e takes. Chunks are fixed, so
// that a resent READ is always the tail of one that was sent before.
func (r *Requester) span(e *entry) seq {
	if e.Operation != wire.Read {
		return 1
	}
	return min(ReadChunk-(r.next-e.first)%ReadChunk, e.end-r.next)
}

// LocalWork reports whether what is Ready is local work. The caller does it and
// calls LocalDone or Fail.
func (r *Requester) LocalWork() (Slot, bool) {
	return r.slot(r.cursor), r.at(r.cursor).Operation == wire.Undefined
}

// LocalDone moves past the work that LocalWork returned.
func (r *Requester) LocalDone() {
	r.started++
	r.settle()
}

// Next fills p with the packet that is Ready. *quota is how many more PSNs the
// QP may use in this turn; Next lowers it, to 0 if no packet can follow. Only
// the last packet of a turn asks for an ACK.
func (r *Requester) Next(p *Packet, now mono.Time, quota *int) {
	e := r.at(r.cursor)
	span := r.span(e)
	offset := uint32(r.next-e.first) * uint32(r.MTU)
	*p = Packet{
		Slot:   r.slot(r.cursor),
		PSN:    r.psn(r.next),
		Offset: offset,
		Length: min(e.Length-offset, uint32(span)*uint32(r.MTU)),
		Resend: r.next < r.sent,
	}
	if r.next == e.first || e.fetches() {
		p.Position = wire.First
	}
	for range span {
		r.sentAt[r.next%Window] = now
		r.next++
	}
	if r.next == e.end || e.fetches() {
		p.Position |= wire.Last
	}
	if e.fetches() {
		r.reads[r.newestRead%MaxReads] = r.next
		r.newestRead++
	}
	r.sent = max(r.sent, r.next)
	r.started = max(r.started, r.cursor+1)
	if !r.Reliable {
		r.unacked = r.next
	} else if r.deadline == mono.Never {
		r.restartTimer(now)
	}
	r.settle()

	*quota -= int(span)
	if *quota <= 0 || !r.Ready() || r.at(r.cursor).Operation == wire.Undefined {
		*quota = 0
	}
	p.AckReq = r.Reliable && (*quota == 0 || e.fetches())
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

// SentAt returns when the packet with a PSN in flight last left.
func (r *Requester) SentAt(psn wire.PSN) mono.Time { return r.sentAt[r.unwrap(psn)&(Window-1)] }

func (r *Requester) restartTimer(now mono.Time) {
	r.deadline = mono.Never
	if r.next > r.unacked && r.Timeout > 0 {
		// The standard allows up to four times the timeout. Backing off that far
		// rides out a peer whose process has lost its CPU for a while.
		r.deadline = now.Add(r.Timeout << min(r.Retries-r.retriesLeft, 2))
	}
}

// rewind goes back to the first unacknowledged packet.
func (r *Requester) rewind() {
	r.next, r.cursor = r.unacked, r.acked
	r.oldestRead = r.newestRead
	r.resentBelow = r.sent
	if !r.waitingRNR {
		r.deadline = mono.Never
	}
}

// Expire acts on a deadline that has passed, and reports whether it was the ACK
// timeout.
func (r *Requester) Expire(now mono.Time) (timedOut bool) {
	if now < r.deadline {
		return false
	}
	r.deadline = mono.Never
	if r.waitingRNR {
		r.waitingRNR = false
		return false
	}
	r.probing = true
	r.resend()
	return true
}

// resend spends a retry on going back.
func (r *Requester) resend() {
	if r.retriesLeft == 0 {
		r.outOfRetries = true
		return
	}
	r.retriesLeft--
	r.recovering = true
	r.rewind()
}

// Migrate starts afresh on another path: it resends what is unanswered, with a
// full count of retries, even if they had just run out.
func (r *Requester) Migrate() {
	r.outOfRetries, r.retriesLeft = false, r.Retries
	r.rewind()
}

// OutOfRetries reports whether the oldest work is about to fail for want of an answer.
func (r *Requester) OutOfRetries() bool { return r.outOfRetries }
