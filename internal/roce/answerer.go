package roce

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/xroce/xroce/internal/engine"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce/answer"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// keepAnswering is how long the library goes on sending all of a QP's answers after the
// last that only it could. It is long beside any queue, so that the hook's next follows them.
const keepAnswering = 100 * time.Millisecond

// answerer sends the ACKs and responses that the responder has left to the library.
//
// Those leave by another queue than the hook's own, and an answer that overtakes a
// READ's or an atomic's is an implied NAK (IBA 9.7.5.1.2). So one side answers at a time.
// The hook waits until the library's answers have left. The library cannot tell when the
// hook's have, so it keeps all the answers of a QP that mixes the two kinds.
type answerer struct {
	qp             *QP
	queue          answer.Queue
	turn, retiring turn
	packing        packing

	// owesNAK keeps the answers of a failed responder, which end in its NAK.
	owesNAK bool
	// spentAllowance is set if READ responses spent the last allowance of a pacer.
	spentAllowance bool
	// sentData is set while an answer that must not be overtaken may be in the link's queue.
	sentData bool
	// ofReceive is set if the newest answer is to a message that took a receive.
	ofReceive bool
	// hookFetches is the responder's count when the library last looked.
	hookFetches uint16
	// keepUntil is 0 unless the library has asked for all the answers.
	keepUntil mono.Time
}

// reset leaves the turns, which may still be queued.
func (a *answerer) reset() {
	*a = answerer{qp: a.qp, queue: a.queue, turn: a.turn, retiring: a.retiring}
}

func (a *answerer) book() { a.qp.dev.scheduler.answering.push(&a.turn) }

func (a *answerer) bookIfAny() {
	if a.queue.Len() > 0 {
		a.book()
	}
}

func (a *answerer) add(record *maps.Record, now mono.Time) {
	qp := a.qp
	queued := record.Flags&maps.FlagDeferred == 0
	if queued || record.Flags&maps.FlagCompletes != 0 {
		a.keep(now)
	} else if a.keepUntil == 0 && qp.record.AnswersLeftToLibrary() {
		a.keepFrom(now) // A fetch has come by way of the firewall, where no hook could answer it.
	}
	// Only queued fetches count against the peer's limit. A peer that sends too many of
	// the others has to ask again.
	if !queued && a.queue.Len() > 2*MaxReads {
		return
	}
	a.ofReceive = record.Flags&maps.FlagCompletes != 0
	psn := rdma.PSN(record.Psn)
	next := answer.Answer{
		Operation: wire.Acknowledge, Syndrome: wire.Syndrome(record.Syndrome), Lane: wire.Lane(record.Lane),
		PSN: psn, End: psn.Add(qp.mtu.Packets(record.ReadLength)), MSN: record.Msn,
		HoldsReadSlot: queued && record.Flags&maps.FlagTakesReadSlot != 0,
	}
	switch record.Reply {
	case maps.ReplySelective:
		next.Operation, next.Original = wire.SelectiveAck, record.Operand
	case maps.ReplyAtomic:
		next.Operation, next.Original = wire.AtomicAcknowledge, qp.record.ReplayResults[record.ReplaySlot]
	case maps.ReplyRead:
		next.Operation = wire.ReadResponse
		next.Key, next.Generation = rdma.Key(record.Key), record.KeyGeneration
		next.Address, next.Length = record.Address, record.ReadLength
		next.Syncing = record.Action == maps.ActionSync
	}
	if record.Flags&maps.FlagDuplicate != 0 && (next.Operation != wire.Acknowledge || !next.Syndrome.IsAck()) {
		a.queue.Repeat(&next)
		a.packing.resent(qp, psn, uint32(next.End.Sub(psn)), mono.Time(record.ArrivedAt))
	} else {
		a.queue.Add(&next)
	}
	a.book()
	if next.Syncing {
		a.sync(record)
	}
}

// mayFollowReply reports whether the one answer is an ACK that can come after the program's
// reply. Programs with one CQ for sends and receives often count on the other order.
func (a *answerer) mayFollowReply() bool {
	// A peer's ACK timeout is likely to be this end's.
	if timeout := a.qp.sender.Timeout; timeout != 0 && timeout < 8*engine.MaxAckDelay {
		return false
	}
	answers := a.queue.All()
	return len(answers) == 1 && answers[0].Operation == wire.Acknowledge && answers[0].Syndrome.IsAck() &&
		(!a.ofReceive || a.qp.SendCQ != a.qp.RecvCQ)
}

// keep follows an answer that only the library could send.
func (a *answerer) keep(now mono.Time) {
	fetches := a.qp.record.FetchesAnswered()
	if fetches != a.hookFetches {
		a.hookFetches = fetches
		a.qp.record.SetLibraryAnswers(true)
	} else if a.keepUntil == 0 {
		return
	}
	a.keepFrom(now)
}

func (a *answerer) keepFrom(now mono.Time) {
	a.keepUntil = now.Add(keepAnswering)
	a.qp.wakeAt(a.keepUntil)
}

func (a *answerer) deadline() mono.Time { return cmp.Or(a.keepUntil, mono.Never) }

// expire hands the answers back while the QP is idle, since its process may next be stopped.
func (a *answerer) expire(now mono.Time) {
	if deadline := a.deadline(); now < deadline {
		a.qp.wakeAt(deadline)
	} else {
		a.qp.dev.scheduler.retiring.push(&a.retiring)
	}
}

// retire lets the hook answer again, and reports whether nothing is left to wait for.
// It follows a flush of the links.
func (a *answerer) retire(now mono.Time) bool {
	qp := a.qp
	if a.queue.Len() > 0 || !qp.State.Responding() {
		return true // its next turn books another
	}
	if a.sentData && !qp.dev.out.drained() {
		return false
	}
	a.sentData = false
	qp.record.Retire(qp.executor.executed)
	if a.keepUntil != 0 && now >= a.keepUntil {
		a.keepUntil = 0
		qp.record.SetLibraryAnswers(false)
	}
	return true
}

// refuse answers a request that could not be executed.
func (a *answerer) refuse(record *maps.Record, syndrome wire.Syndrome) {
	a.queue.Add(&answer.Answer{
		Operation: wire.Acknowledge, Syndrome: syndrome, Lane: wire.Lane(record.Lane), PSN: rdma.PSN(record.Psn), MSN: record.Msn,
	})
	a.book()
}

// sync writes a FLUSH's range back to its file, and then lets the answer go.
func (a *answerer) sync(record *maps.Record) {
	qp, g := a.qp, a.qp.dev.grant(record)
	span, psn, generation := g.Memory.Slice(record.Address-g.IOVA, record.Operand), rdma.PSN(record.Psn), qp.generation
	qp.dev.engine.Offload(span.Sync, func(err error) {
		i := slices.IndexFunc(a.queue.All(), func(x answer.Answer) bool { return x.Syncing && x.PSN == psn })
		if i < 0 || qp.generation != generation {
			return
		}
		a.queue.All()[i].Syncing = false
		a.book()
		if err != nil {
			a.queue.Refuse(i, wire.NakOperation)
			a.owesNAK = true
			qp.executor.stop()
			qp.fail(fmt.Errorf("write memory back to its file for a FLUSH: %w", err))
			qp.Raise(rdma.EventQPFatal)
		}
	})
}

// yield follows the start of the sender's turn, which the answers may have been waiting for.
func (a *answerer) yield() {
	a.spentAllowance = false
	a.bookIfAny()
}

// send takes the QP's turn as a responder, and returns how many frames it used.
func (a *answerer) send(now mono.Time) (frames int) {
	qp, d := a.qp, a.qp.dev
	b, how := d.out.startBurst(), bundling{opcode: wire.OpcodeResponseBundle}
	allowed, paced := allowance{bytes: math.MaxInt, payload: burstBytes}, false
	d.keys.Space.BeginRun()
	for a.queue.Len() > 0 && !a.queue.All()[0].Syncing {
		next := &a.queue.All()[0]
		// Only data is paced: holding an ACK back would slow the peer's flow.
		if next.Length > 0 && !paced {
			if a.spentAllowance && qp.sender.booked() {
				break // yield books the next turn
			}
			allowed, paced = qp.flow.allow(qp.paths.current(), qp.Attr.PeerQPN, responses, now), true
			if allowed.bytes == 0 {
				break
			}
		}
		if b.over(&allowed) {
			a.book()
			break
		}
		how.room, how.lane = 0, next.Lane
		how.more = a.queue.Len() > 1 || next.Length > uint32(qp.mtu)
		again := next.Length > 0 && (!next.HoldsReadSlot || next.Rewound)
		how.apart = again || a.packing.trains.rests(now)
		if next.Operation != wire.SelectiveAck && !again {
			how.room = a.packing.room(qp, now)
		}
		if !a.sendPacket(b, next, how) {
			continue
		}
		if next.HoldsReadSlot {
			qp.record.RetireRead()
		}
		a.queue.Pop()
	}
	d.keys.Space.EndRun()
	b.close()
	if paced && allowed.bytes > 0 {
		qp.flow.spend(b, &allowed, a.queue.Len() > 0, now)
		a.spentAllowance = allowed.bytes != math.MaxInt
		d.scheduler.responsesSent()
	}
	if a.queue.Len() == 0 {
		d.scheduler.retiring.push(&a.retiring)
	}
	return b.frames
}

// sendPacket sends an answer's next packet, and reports whether it was the last.
func (a *answerer) sendPacket(b *burst, next *answer.Answer, how bundling) (done bool) {
	qp := a.qp
	length, position := min(next.Length, uint32(qp.mtu)), wire.Only
	if next.Operation == wire.ReadResponse && next.Begun {
		position &^= wire.First
	}
	if length < next.Length {
		position &^= wire.Last
	}
	var h wire.Header
	qp.address(&h, next.Operation, position, next.PSN)
	h.Syndrome, h.MSN, h.Original = next.Syndrome, next.MSN, next.Original
	payload := b.reserve(qp.paths.current(), &h, int(length), how)
	if length > 0 {
		g := qp.dev.keys.Current(next.Key, rdma.Generation(next.Generation))
		if g == nil || !g.Memory.Read(payload, next.Address-g.IOVA) {
			if a.queue.Refuse(0, wire.NakAccess) {
				qp.executor.stop()
				_ = qp.failResponder(maps.FaultUnknownKey, next.Key, false)
			}
			return false
		}
	}
	b.commit(h.Opcode, len(payload))
	if length > 0 && !next.Rewound && next.HoldsReadSlot {
		a.packing.sent(next.PSN, b, qp.mtu)
	}
	a.sentData = a.sentData || next.Operation == wire.ReadResponse || next.Operation == wire.AtomicAcknowledge
	next.PSN = next.PSN.Add(1)
	next.Begun = true
	next.Address += uint64(length)
	next.Length -= length
	return next.Length == 0
}

// sendLast acknowledges what the program has been told was received, as far as one
// turn allows, and drops the rest.
func (a *answerer) sendLast() {
	if d := a.qp.dev; a.queue.Len() > 0 && d.scheduler.makeRoom() {
		d.keys.Space.Recheck()
		a.send(d.engine.Now())
	}
	a.queue.Clear()
}
