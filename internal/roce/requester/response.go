package requester

import (
	"time"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/wire"
)

// Response is a packet from the responder.
type Response struct {
	Operation wire.Operation
	Syndrome  wire.Syndrome
	PSN       wire.PSN
	// Length is the length of the payload.
	Length uint32
	// Kept is for a selective ACK.
	Kept wire.Kept
	// ArrivedAt is when XDP saw it, which may be well before now.
	ArrivedAt mono.Time
}

// Outcome says what became of a response.
type Outcome uint8

// The outcomes.
const (
	// Stale responses repeat what is known, or answer nothing that was sent.
	Stale Outcome = iota
	Noted
	// Deliver asks the caller to copy the response's data into the work's buffers.
	Deliver
	// Keep asks the caller to keep a response that is early, until NextKept.
	Keep
)

// unwrap returns the sequence number nearest to the window that has this PSN.
func (r *Requester) unwrap(psn wire.PSN) seq { return r.unacked + seq(psn.Sub(r.psn(r.unacked))) }

// Handle judges a response (IBA 9.7.6.1). With Deliver it says where the data goes.
func (r *Requester) Handle(response *Response, now mono.Time) (_ Outcome, _ Slot, offset uint32) {
	s, syndrome := r.unwrap(response.PSN), response.Syndrome
	if response.Operation == wire.SelectiveAck {
		return r.handleSelective(s+1, response, now), 0, 0
	}
	isAck := response.Operation == wire.Acknowledge
	if s == r.unacked-1 && isAck && syndrome.IsAck() {
		r.noteCredits(syndrome)
	}
	known := syndrome.IsAck() || isAck && (syndrome.IsRNR() || syndrome == wire.NakSequence || fatal(syndrome) != None)
	if s < r.unacked || s >= r.sent || !known || r.acked >= r.failedAt || r.outOfRetries {
		return Stale, 0, 0
	}

	// Every response acknowledges the packets before its own (IBA 9.7.5.1.2).
	covered := s
	if isAck && syndrome.IsAck() {
		covered++
	}
	if !r.acknowledge(covered, response, now) {
		return r.skipped(covered, response, now), 0, 0
	}
	switch {
	case !isAck:
		return r.fetched(response, now)
	case syndrome.IsAck():
		r.noteCredits(syndrome)
	case syndrome.IsRNR():
		r.notReady(syndrome, now)
	case syndrome == wire.NakSequence:
		r.loss(now)
	default:
		r.fail(r.acked, fatal(syndrome))
	}
	return Noted, 0, 0
}

func (r *Requester) handleSelective(covered seq, response *Response, now mono.Time) Outcome {
	if covered > r.sent || !response.Syndrome.IsAck() || r.acked >= r.failedAt || r.outOfRetries {
		return Stale
	}
	if covered > r.unacked && !r.acknowledge(covered, response, now) {
		r.noteExecuted(covered)
	}
	r.noteKept(response, now)
	return Noted
}

// skipped handles a response that has overtaken that of a READ or atomic. On the
// standard wire it is an implied NAK (IBA 9.7.5.1.2).
func (r *Requester) skipped(covered seq, response *Response, now mono.Time) Outcome {
	s := r.unwrap(response.PSN)
	if !r.extensions.Selective {
		r.loss(now)
		return Noted
	}
	if why := fatal(response.Syndrome); why != None { // It comes only once.
		n := r.acked
		for r.at(n).end <= s {
			n++
		}
		r.fail(n, why)
	}
	if s >= r.next {
		return Stale // it will be asked for again
	}
	const wanted = fetch | arrived
	keep := response.Operation != wire.Acknowledge && r.marks[s&r.mask]&wanted == fetch
	if keep {
		covered = r.requestEnd(s)
		r.delivered(s, 1, response, now)
		r.restartProbe(now)
	}
	r.noteExecuted(covered)
	r.findLosses(s, response, now)
	if !keep {
		return Noted
	}
	r.setStatus(s, arrived)
	return Keep
}

// fatal returns the failure that a NAK reports, if no retry can cure it (IBA 9.9.2.2).
func fatal(syndrome wire.Syndrome) Failure {
	switch syndrome {
	case wire.NakInvalidRequest:
		return RemoteInvalidRequest
	case wire.NakAccess:
		return RemoteAccess
	case wire.NakOperation:
		return RemoteOperation
	case wire.NakInvalidXRC:
		return RemoteInvalidXRC
	default:
		return None
	}
}

// acknowledge accepts the packets before end. It reports false if it had to stop
// at a READ or atomic, whose response must then have been lost: an implied NAK.
func (r *Requester) acknowledge(end seq, response *Response, now mono.Time) bool {
	reached := r.unacked
	for n := r.acked; reached < end && !r.at(n).fetches(); n++ {
		reached = min(r.at(n).end, end)
	}
	if reached > r.unacked {
		r.advance(reached, response, now)
	}
	return reached == end
}

func (r *Requester) advance(to seq, response *Response, now mono.Time) {
	packets := int(to - r.unacked)
	for s := r.unacked; r.arrived > 0 && s < to; s++ {
		if r.marks[s&r.mask]&arrived != 0 {
			packets--
		}
	}
	// The packet that has drawn the ACK is the one that the later ones were waiting for.
	drawnBy := to - 1
	for drawnBy > r.unacked && r.marks[drawnBy&r.mask]&arrived != 0 {
		drawnBy--
	}
	r.delivered(drawnBy, packets, response, now)
	for s := r.unacked; (r.arrived+r.lost > 0 || r.spraying()) && s < to; s++ {
		r.setStatus(s, 0)
	}
	r.unacked, r.next = to, max(r.next, to)
	for r.oldestRead != r.newestRead && r.reads[r.oldestRead%MaxReads] <= to {
		r.oldestRead++
	}
	r.settle()
	r.retriesLeft, r.rnrLeft = r.Retries, r.RNRRetries
	r.recovering, r.stopAndWait, r.waitingRNR = false, false, false
	r.rnrWait = 0
	r.restartTimer(now)
}

// fetched takes the response for the first unacknowledged PSN.
func (r *Requester) fetched(response *Response, now mono.Time) (_ Outcome, _ Slot, offset uint32) {
	n := r.acked
	e := r.at(n)
	expected, length := wire.ReadResponse, uint32(0)
	switch e.Operation {
	case wire.Read:
		offset = uint32(r.unacked-e.first) * uint32(r.MTU)
		length = min(e.Length-offset, uint32(r.MTU))
	case wire.CompareSwap, wire.FetchAdd:
		expected = wire.AtomicAcknowledge
	default:
	}
	switch {
	case !e.fetches() || response.Operation != expected:
		r.fail(n, BadResponse)
	case response.Length != length:
		r.fail(n, BadResponseLength)
	default:
		if r.extensions.Selective {
			r.noteExecuted(r.requestEnd(r.unacked))
		}
		r.advance(r.unacked+1, response, now)
		r.acknowledge(r.executed, response, now)
		return Deliver, r.slot(n), offset
	}
	return Noted, 0, 0
}

// loss goes back once (IBA 9.7.6.1.2). Further signs of the same loss are already on their way.
func (r *Requester) loss(now mono.Time) {
	if !r.recovering {
		r.resend(now, false)
	}
}

const maxRNRBackoff = time.Millisecond

// notReady waits out an RNR NAK, and then retransmits (IBA 9.7.5.2.8).
func (r *Requester) notReady(syndrome wire.Syndrome, now mono.Time) {
	if r.waitingRNR {
		return
	}
	if r.RNRRetries != EndlessRNR {
		if r.rnrLeft == 0 {
			r.fail(r.acked, RNRRetriesExceeded)
			return
		}
		r.rnrLeft--
	}
	r.rewind()
	r.retriesLeft = r.Retries // the peer is there
	r.waitingRNR, r.recovering, r.stopAndWait = true, true, true
	// The peer names only the least wait. Keeping to a short one would take the CPU
	// that a slow receiver needs.
	r.rnrWait = max(syndrome.RNRDelay(), min(2*r.rnrWait, maxRNRBackoff))
	r.deadline = now.Add(r.rnrWait)
}

// noteCredits takes the count of receives that the peer has beyond those that
// acknowledged work has used (IBA 9.7.7.2).
func (r *Requester) noteCredits(syndrome wire.Syndrome) {
	credits, known := syndrome.Credits()
	switch {
	case !known:
		r.creditLimit = unlimited
	case r.acked == r.tail:
		r.creditLimit = r.receives + count(credits)
	default:
		r.creditLimit = r.at(r.acked).receives + count(credits)
	}
}
