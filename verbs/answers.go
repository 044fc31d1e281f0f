package verbs

import (
	"fmt"
	"math"
	"slices"
	"sync/atomic"
	"time"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/answer"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

func (qp *QP) queueAnswer(record *maps.Record) {
	a := answer.Answer{
		Operation: wire.Acknowledge, Syndrome: wire.Syndrome(record.Syndrome),
		PSN: PSN(record.Psn), End: PSN(record.Psn).Add(qp.attr.MTU.Packets(record.ReadLength)), MSN: record.Msn,
		HoldsReadSlot: record.Flags&maps.FlagTakesReadSlot != 0,
	}
	switch record.Reply {
	case maps.ReplySelective:
		a.Operation, a.Original = wire.SelectiveAck, record.Operand
	case maps.ReplyAtomic:
		a.Operation, a.Original = wire.AtomicAcknowledge, qp.shared.ReplayResults[record.ReplaySlot]
	case maps.ReplyRead:
		a.Operation, a.Key, a.Generation = wire.ReadResponse, Key(record.Key), record.KeyGeneration
		a.Address, a.Length = record.Address, record.ReadLength
		a.Syncing = record.Action == maps.ActionSync
	}
	if record.Flags&maps.FlagDuplicate != 0 && (a.Operation != wire.Acknowledge || !a.Syndrome.IsAck()) {
		qp.answers.Repeat(&a)
		qp.responseFrames.resent(a.PSN, uint32(a.End.Sub(a.PSN)), qp.dev, mono.Time(record.ArrivedAt))
	} else {
		qp.answers.Add(&a)
	}
	if a.Syncing {
		qp.startSync(record)
	}
}

// A recentAck is one that XDP has given, and that may not have left until then.
type recentAck struct {
	psn   PSN
	msn   uint32
	until mono.Time
}

const ackUnderWay = 4 * time.Millisecond

// repeatAck keeps a program's reply to a message behind that message's ACK. XDP's
// own leaves only after the doorbell has rung, which takes longer than a reply, and
// programs that wait for events count on the order that hardware gives them.
func (qp *QP) repeatAck(now mono.Time) {
	if r := qp.recentAck; now < r.until && qp.answers.Len() == 0 && qp.sending() {
		qp.answers.Add(&answer.Answer{Operation: wire.Acknowledge, Syndrome: wire.Ack, PSN: r.psn, End: r.psn.Add(1), MSN: r.msn})
		qp.dev.answering.push(&qp.answerLink)
	}
	qp.recentAck.until = 0
}

// startSync writes a FLUSH's range back to its file, and then lets the answer go.
// Disks are slow, so it does not hold the lock meanwhile.
func (qp *QP) startSync(record *maps.Record) {
	d, g := qp.dev, qp.dev.current(Key(record.Key), record.KeyGeneration)
	span, psn, resets := g.memory.Slice(record.Address-g.iova, record.Operand), PSN(record.Psn), qp.resets
	finish := func(err error) {
		i := slices.IndexFunc(qp.answers.All(), func(a answer.Answer) bool { return a.Syncing && a.PSN == psn })
		if i < 0 || qp.resets != resets {
			return
		}
		qp.answers.All()[i].Syncing = false
		d.answering.push(&qp.answerLink)
		if err != nil {
			qp.answers.Refuse(i, wire.NakOperation)
			qp.broken, qp.owesNAK = true, true
			qp.fail(fmt.Errorf("write memory back to its file for a FLUSH: %w", err))
			qp.raise(EventQPFatal)
		}
	}
	if d.clock != nil {
		finish(span.Sync())
		return
	}
	go func() {
		err := span.Sync()
		if d.enter() == nil {
			finish(err)
			d.leave()
		}
	}()
}

// sendAnswers takes the QP's turn as a responder, and returns how many frames it used.
func (qp *QP) sendAnswers(now mono.Time) (frames int) {
	d := qp.dev
	t, b := d.startTurn(), bundling{opcode: wire.OpcodeResponseBundle}
	allowance, paced := math.MaxInt, false
	for qp.answers.Len() > 0 && !qp.answers.All()[0].Syncing {
		a := &qp.answers.All()[0]
		// Only data is paced: holding an ACK back would slow the peer's flow.
		if a.Length > 0 && !paced {
			if qp.answersHadTurn && qp.requestLink.queued {
				break // sendRequests books the next turn
			}
			if allowance, paced = qp.allowance(qp.path(), true, now), true; allowance == 0 {
				break
			}
		}
		if t.over(allowance) {
			d.answering.push(&qp.answerLink)
			break
		}
		b.room, b.more = 0, qp.answers.Len() > 1 || a.Length > uint32(qp.attr.MTU)
		if a.HoldsReadSlot && !a.Rewound || a.Length == 0 {
			b.room = qp.bundleRoom(&qp.responseFrames, now)
		}
		if !qp.sendAnswer(t, a, b) {
			continue
		}
		if a.HoldsReadSlot {
			// Before the packet leaves, as the peer may send its next READ at once.
			atomic.AddUint32(&qp.shared.ReadsRetired, 1)
		}
		qp.answers.Pop()
	}
	t.close()
	if paced && allowance > 0 {
		qp.spend(t, qp.answers.Len() > 0, now)
		qp.answersHadTurn, d.requestsFirst = allowance != math.MaxInt, d.limit.Rate != 0
	}
	if qp.answers.Len() == 0 {
		d.retiring.push(&qp.retireLink)
	}
	return t.frames
}

// sendAnswer sends an answer's next packet, and reports whether it was the last.
func (qp *QP) sendAnswer(t *turn, a *answer.Answer, b bundling) (done bool) {
	length, position := min(a.Length, uint32(qp.attr.MTU)), wire.Only
	if a.Operation == wire.ReadResponse && a.Begun {
		position &^= wire.First
	}
	if length < a.Length {
		position &^= wire.Last
	}
	var h wire.Header
	qp.address(&h, a.Operation, position, a.PSN)
	h.Syndrome, h.MSN, h.Original = a.Syndrome, a.MSN, a.Original
	if a.Operation == wire.SelectiveAck {
		b.room = 0
	}
	payload := t.reserve(qp.path(), &h, int(length), b)
	if length > 0 {
		// Looking the key up for each packet is what cancels a READ when it is revoked.
		if g := qp.dev.current(a.Key, a.Generation); g == nil || !g.memory.Read(payload, a.Address-g.iova) {
			if qp.answers.Refuse(0, wire.NakAccess) {
				qp.broken = true
				_ = qp.failResponder(maps.FaultUnknownKey, a.Key, false)
			}
			return false
		}
	}
	t.commit(h.Opcode, len(payload))
	if b.room > 0 && length > 0 {
		qp.responseFrames.sent(a.PSN, t, qp.attr.MTU)
	}
	a.PSN, a.Begun = a.PSN.Add(1), true
	a.Address += uint64(length)
	a.Length -= length
	return a.Length == 0
}
