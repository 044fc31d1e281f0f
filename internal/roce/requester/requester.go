// Package requester is the sending half of a queue pair: it numbers packets,
// judges responses, and decides what to resend and when. It has no sockets,
// goroutines, clock or payloads. Work, responses and the time go in; packets,
// completions and a deadline come out.
package requester

import (
	"math"
	"math/bits"
	"time"

	"github.com/xroce/xroce/bpf/abi"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/verbs/congestion"
)

const (
	// Window is how many packets may be in flight until Limit is called.
	Window = abi.REQUESTER_WINDOW
	// Span is how far beyond a hole a responder keeps packets. So many PSNs may be
	// unacknowledged under any window, or two windows if that is more.
	Span = abi.MAX_EARLY
	// MaxReads is the most that Config.MaxReads may be.
	MaxReads = abi.MAX_READS
	// EndlessRNR is the RNR retry count that never runs out (IBA 9.7.5.2.8).
	EndlessRNR = 7
)

// seq is a PSN that never wraps: it counts from the connection's first packet.
type seq int64

// count numbers work requests in the order of posting.
type count uint64

const unlimited count = math.MaxUint64

// Slot is where a work request is in the queue. The caller keeps the rest of
// the request, such as its buffers, at the same index.
type Slot int

// Config holds what the connection has agreed on.
type Config struct {
	Reliable bool
	MTU      wire.MTU
	// Timeout is how long to wait for an ACK, or 0 to wait for ever.
	Timeout             time.Duration
	Retries, RNRRetries uint8
	MaxReads            int
}

// Extensions say what the peer allows beyond the standard.
type Extensions struct {
	// Selective resends only what is missing, in place of going back N.
	Selective bool
	// LazyAcks lets a run of messages end without AckReq.
	LazyAcks bool
	// Lanes is how many to spray packets over. More than one needs Selective.
	Lanes int
}

// Order says which earlier work a request waits for.
type Order uint8

// The orders.
const (
	Unordered Order = iota
	AfterReads
	AfterAll
)

// Work is what sequencing needs to know of a work request.
type Work struct {
	// Operation is wire.Undefined for local work, which sends nothing.
	Operation    wire.Operation
	Order        Order
	NeedsReceive bool
	// Unsignaled is set if nobody waits to hear of its success.
	Unsignaled bool
	Length     uint32
}

// fetches reports whether only its own response can complete the work.
func (w *Work) fetches() bool { return w.Operation >= wire.Read }

type entry struct {
	Work
	first, end seq
	// after is how far the ACKs must have got before it starts.
	after seq
	// receives counts the earlier work that needs a receive.
	receives count
}

// Requester is not safe for concurrent use.
type Requester struct {
	Config
	// Controller, if set, hears of ACKs and losses.
	Controller congestion.Controller
	firstPSN   wire.PSN

	queue []entry
	// head <= acked <= cursor <= started <= tail. Work before acked is finished,
	// and work before started has been sent at least in part.
	head, acked, cursor, started, tail count
	// unacked <= next <= sent <= posted. A resend moves next back to unacked.
	unacked, next, sent, posted seq

	lastFetchEnd seq
	receives     count
	creditLimit  count
	// reads holds the ends of the READs and atomics from unacked to next.
	reads                  [MaxReads]seq
	oldestRead, newestRead uint

	window, readChunk int
	// deadline is the ACK timeout or the end of an RNR wait.
	deadline             mono.Time
	retriesLeft, rnrLeft uint8
	rnrWait              time.Duration
	waitingRNR           bool
	recovering           bool // has gone back once for the present loss
	stopAndWait          bool // sends one packet, until it is answered
	paused               bool
	outOfRetries         bool
	failedAt             count
	failure              Failure

	extensions Extensions
	history
	asking
	lanes lanes
}

// New returns a requester with room for at least depth work requests.
func New(depth int) Requester {
	r := Requester{queue: make([]entry, 1<<bits.Len(uint(max(depth, 1)-1)))}
	r.ring = newRing(Span)
	r.Reset()
	return r
}

// Reset forgets all work.
func (r *Requester) Reset() {
	*r = Requester{
		queue: r.queue, history: history{ring: ring{sentAt: r.sentAt, marks: r.marks, mask: r.mask}, probeAt: mono.Never},
		deadline: mono.Never, creditLimit: unlimited, failedAt: unlimited,
	}
	r.Limit(Window, Window)
}

// Start sets the first PSN. It comes before any work is posted.
func (r *Requester) Start(first wire.PSN) { r.firstPSN = first }

// Configure sets the parameters. The MTU must not change while work is queued.
func (r *Requester) Configure(config Config) {
	r.Config, r.retriesLeft, r.rnrLeft = config, config.Retries, config.RNRRetries
}

// Extend starts to use extensions, at any time. It takes none back.
func (r *Requester) Extend(e Extensions) {
	if e.Selective && e.Lanes > 1 && !r.spraying() {
		r.lanes.open(e.Lanes)
		r.laneOf = make([]uint8, len(r.marks))
	}
	r.extensions = e
}

// InFlight returns how many packets are thought to be on their way, either way.
func (r *Requester) InFlight() int { return int(r.next-r.unacked) - r.arrived - r.lost }

// Outstanding returns how many packets may be waiting for the responder's process.
func (r *Requester) Outstanding() int {
	if notReady, _ := r.Waiting(); notReady {
		return r.InFlight()
	}
	return int(r.sent-r.unacked) - r.arrived
}

// Limit sets how many packets may be in flight, and how many may leave at once.
// Nothing paces a response, so a long READ goes as several requests within both.
func (r *Requester) Limit(window, burst int) {
	r.window = max(1, window)
	r.readChunk = max(1, min(r.window/2, burst, Span/2))
}

// Backlogged reports whether any work has packets still to send.
func (r *Requester) Backlogged() bool { return r.next < r.posted }

// UnackedPSN returns the oldest PSN that has not been acknowledged.
func (r *Requester) UnackedPSN() wire.PSN { return r.psn(r.unacked) }

// Waiting reports whether the peer last said that it has no receive, and how many
// retries have gone by without progress.
func (r *Requester) Waiting() (notReady bool, retriesUsed uint8) {
	return r.waitingRNR || r.stopAndWait && r.retriesLeft == r.Retries, r.Retries - r.retriesLeft
}

// NextPSN returns the PSN that the next work to be posted will start with.
func (r *Requester) NextPSN() wire.PSN { return r.psn(r.posted) }

// RoundTrip returns the smoothed time from a packet to its answer, or 0.
func (r *Requester) RoundTrip() time.Duration { return r.roundTrip }

// MinRoundTrip returns the least such time, or 0.
func (r *Requester) MinRoundTrip() time.Duration { return r.minRoundTrip }

// Deadline returns when Expire is next due.
func (r *Requester) Deadline() mono.Time { return min(r.deadline, r.probeAt) }

// Pause stops new messages from starting, or lets them again.
func (r *Requester) Pause(paused bool) { r.paused = paused }

// Drained reports whether every message that has started is retired.
func (r *Requester) Drained() bool { return r.head == r.started }

func (r *Requester) slot(n count) Slot  { return Slot(n) & Slot(len(r.queue)-1) }
func (r *Requester) at(n count) *entry  { return &r.queue[r.slot(n)] }
func (r *Requester) psn(s seq) wire.PSN { return r.firstPSN.Add(uint32(s)) }

// Post queues work. It takes the next slot, which must be free.
func (r *Requester) Post(w Work) {
	e := r.at(r.tail)
	// Field by field: a whole struct would be copied by wide loads of narrow stores, which stall.
	e.Operation, e.Order, e.NeedsReceive, e.Unsignaled, e.Length = w.Operation, w.Order, w.NeedsReceive, w.Unsignaled, w.Length
	e.first, e.after, e.receives = r.posted, 0, r.receives
	switch w.Order {
	case AfterReads:
		e.after = r.lastFetchEnd
	case AfterAll:
		e.after = r.posted
	case Unordered:
	}
	if w.Operation != wire.Undefined {
		r.posted += seq(r.MTU.Packets(w.Length))
	}
	e.end = r.posted
	if e.fetches() {
		r.lastFetchEnd = e.end
	}
	if !w.Unsignaled || e.fetches() || w.Order != Unordered {
		r.awaited = e.end
	}
	if w.NeedsReceive {
		r.receives++
	}
	r.tail++
}

// Failure is why work did not complete (IBA 9.9.2).
type Failure uint8

// The failures.
const (
	None Failure = iota
	// Local is a failure that the caller reported, by Fail.
	Local
	RetriesExceeded
	RNRRetriesExceeded
	RemoteInvalidRequest
	RemoteAccess
	RemoteOperation
	RemoteInvalidXRC
	BadResponse
	BadResponseLength
)

// Fail marks queued work as failed. Earlier work completes first, and no later
// work is sent.
func (r *Requester) Fail(slot Slot) {
	n := r.head + count(r.slot(count(slot)-r.head))
	r.fail(n, Local)
	if n < r.started && n > r.acked {
		// The packets before it may have counted on a later one to ask for the ACK.
		r.rewind()
	}
}

func (r *Requester) fail(n count, why Failure) {
	if n < r.failedAt {
		r.failedAt, r.failure = n, why
	}
}

// Retire removes the oldest work if it has completed or failed. After a failure,
// only Restart and Reset are of use.
func (r *Requester) Retire() (slot Slot, failure Failure, ok bool) {
	switch {
	case r.head == r.failedAt:
		failure = r.failure
	case r.head == r.acked && r.outOfRetries:
		r.failedAt, failure = r.head, RetriesExceeded
	case r.head >= r.acked || r.head > r.failedAt:
		return 0, None, false
	}
	r.head++
	return r.slot(r.head - 1), failure, true
}

// Restart drops all work, whatever its state. New work starts at slot 0, and goes on
// from the next unused PSN, as after an unreliable QP's error.
func (r *Requester) Restart() {
	config, controller, next := r.Config, r.Controller, r.psn(r.sent)
	r.Reset()
	r.Controller = controller
	r.Configure(config)
	r.Start(next)
}
