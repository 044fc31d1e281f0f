package verbs

import (
	"sync/atomic"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/answer"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// handle takes one record from the inbox. XDP has made every check on it.
func (qp *QP) handle(record *maps.Record, payload []byte, now mono.Time) {
	if record.Notices != 0 {
		qp.handleNotices(record.Notices)
	}
	if record.Flags&maps.FlagCongested != 0 {
		qp.handleMark(record, payload, now)
	}
	if record.Action == maps.ActionResponse {
		qp.handleResponse(record, payload, now)
		return
	}

	status := ErrFlushed
	if !qp.broken {
		status = qp.execute(record, payload)
	}
	if record.Flags&maps.FlagCompletes != 0 {
		qp.completeReceive(record, payload, status)
	} else if record.Action == maps.ActionWrite && wire.Opcode(record.Opcode).Layout().Has(wire.Last) {
		d := qp.dev
		d.anticipation.noteWrite(now.Sub(d.lastPost), now.Sub(mono.Time(record.ArrivedAt)), d.serving.Load())
	}
	if record.Flags&maps.FlagQueued != 0 {
		qp.executed++
		qp.dev.answering.push(&qp.answerLink)
	}
}

func (qp *QP) handleNotices(notices uint8) {
	atomic.AndUint32(&qp.shared.Notices, ^uint32(notices)) // XDP does so only for requests
	if notices&maps.NoticeFirstRequest != 0 && qp.attr.State == ReadyToReceive {
		qp.raise(EventEstablished)
	}
	if notices&maps.NoticePeerRearmed != 0 && qp.attr.Migration == Rearm {
		qp.attr.Migration = Armed
	}
	if notices&maps.NoticePeerMigrated != 0 && qp.attr.Migration != Migrated {
		qp.migrate()
		qp.advance()
	}
}

// execute does what XDP could not, queues the answer, and returns the status of
// the receive, if the record has one.
func (qp *QP) execute(record *maps.Record, payload []byte) Status {
	if qp.service == wire.UC && record.Action == maps.ActionWrite {
		return qp.writeUnreliably(record, payload)
	}
	if !qp.act(record, payload) {
		return qp.failExecution(record)
	}
	if record.Action != maps.ActionNone {
		qp.dev.counters.PlacedByLibrary++
	}
	if record.Reply != maps.ReplyNone {
		qp.queueAnswer(record)
	}
	if record.Fault != maps.FaultNone {
		return qp.failResponder(record.Fault, Key(record.Key), record.Flags&maps.FlagCompletes != 0)
	}
	return Success
}

// writeUnreliably loses a UC WRITE that meets a hole in memory, and keeps the QP up.
func (qp *QP) writeUnreliably(record *maps.Record, payload []byte) Status {
	if wire.Opcode(record.Opcode).Layout().Has(wire.First) {
		qp.messageLost = false
	}
	if qp.messageLost = qp.messageLost || !qp.act(record, payload); qp.messageLost {
		return ErrLocalAccess
	}
	qp.dev.counters.PlacedByLibrary++
	return Success
}

// act reports false if the memory has gone since XDP checked its key.
func (qp *QP) act(record *maps.Record, payload []byte) bool {
	d := qp.dev
	switch record.Action {
	case maps.ActionReceive:
		queue := d.recvQueue(record.RecvQueue)
		return queue.pd.scatter(queue.slots[record.RecvSlot].buffers, uint32(record.Address), payload)
	case maps.ActionWrite:
		g := d.current(Key(record.Key), record.KeyGeneration)
		last := wire.Opcode(record.Opcode).Layout().Has(wire.Last)
		return g != nil && g.memory.Write(record.Address-g.iova, payload, last)
	case maps.ActionAtomic:
		g := d.current(Key(record.Key), record.KeyGeneration)
		if g == nil {
			return false
		}
		var ok bool
		result := &qp.shared.ReplayResults[record.ReplaySlot]
		if wire.Opcode(record.Opcode).Layout().Operation == wire.FetchAdd {
			*result, ok = g.memory.FetchAdd(record.Address-g.iova, record.Operand)
		} else {
			*result, ok = g.memory.CompareSwap(record.Address-g.iova, record.Compare, record.Operand)
		}
		return ok
	case maps.ActionSync:
		return d.current(Key(record.Key), record.KeyGeneration) != nil
	default:
		return true
	}
}

// failExecution handles memory that is no longer there. XDP has moved the PSN
// on, so the QP cannot continue.
func (qp *QP) failExecution(record *maps.Record) Status {
	fault, syndrome := maps.FaultUnknownKey, wire.NakAccess
	if record.Action == maps.ActionReceive {
		fault, syndrome = maps.FaultBadReceive, wire.NakOperation
		qp.dev.recvQueue(record.RecvQueue).slots[record.RecvSlot].status = ErrLocalProtection
	}
	completes := record.Flags&maps.FlagCompletes != 0
	if qp.service.Reliable() {
		qp.answers.Add(&answer.Answer{Operation: wire.Acknowledge, Syndrome: syndrome, PSN: PSN(record.Psn), MSN: record.Msn})
	}
	qp.broken = true
	return qp.failResponder(fault, Key(record.Key), completes || record.Action == maps.ActionReceive)
}
