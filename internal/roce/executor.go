package roce

import (
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// executor carries out the requests that the responder has accepted for a QP and
// could not finish, and completes their receives.
type executor struct {
	qp *QP
	// executed counts the queued operations that have been taken from the inbox.
	executed uint32
	// broken stops later operations after one could not be executed.
	broken bool
	// messageLost is set for the rest of a UC WRITE that has met a hole in memory.
	messageLost bool
}

func (e *executor) reset() { *e = executor{qp: e.qp} }

func (e *executor) handle(record *maps.Record, layout *wire.Layout, payload []byte, now mono.Time) {
	status := rdma.ErrFlushed
	if !e.broken {
		status = e.execute(record, layout, payload, now)
	}
	if record.Flags&maps.FlagCompletes != 0 {
		e.complete(record, layout, payload, status)
	} else if record.Action == maps.ActionWrite && layout.Has(wire.Last) {
		e.qp.dev.engine.Placed(now)
	}
	if record.Flags&maps.FlagQueued != 0 {
		e.executed++
		e.qp.answerer.book()
	}
}

// execute acts, queues the answer, and returns the status of the receive, if the record has one.
func (e *executor) execute(record *maps.Record, layout *wire.Layout, payload []byte, now mono.Time) rdma.Status {
	qp := e.qp
	if qp.Type == rdma.UC && record.Action == maps.ActionWrite {
		return e.writeUnreliably(record, layout, payload)
	}
	if !e.act(record, layout, payload) {
		return e.fail(record)
	}
	if record.Action != maps.ActionNone {
		qp.dev.counters.PlacedByLibrary++
	}
	if record.Reply != maps.ReplyNone {
		qp.answerer.add(record, now)
	}
	if record.Fault != maps.FaultNone {
		return qp.failResponder(record.Fault, rdma.Key(record.Key), record.Flags&maps.FlagCompletes != 0)
	}
	return rdma.Success
}

// writeUnreliably loses a UC WRITE that meets a hole in memory, and keeps the QP up.
func (e *executor) writeUnreliably(record *maps.Record, layout *wire.Layout, payload []byte) rdma.Status {
	if layout.Has(wire.First) {
		e.messageLost = false
	}
	if e.messageLost || !e.act(record, layout, payload) {
		e.messageLost = true
		return rdma.ErrLocalAccess
	}
	e.qp.dev.counters.PlacedByLibrary++
	return rdma.Success
}

// grant returns that of the record's key, unless it has been revoked since it was checked.
func (d *Device) grant(record *maps.Record) *rdma.Grant {
	return d.keys.Current(rdma.Key(record.Key), rdma.Generation(record.KeyGeneration))
}

// act reports false if the memory has gone.
func (e *executor) act(record *maps.Record, layout *wire.Layout, payload []byte) (ok bool) {
	d := e.qp.dev
	switch record.Action {
	case maps.ActionNone:
		return true
	case maps.ActionReceive:
		q := d.recvQueue(maps.RecvQueueIndex(record.RecvQueue))
		return d.keys.Scatter(q.PD, q.At(rdma.RecvSlot(record.RecvSlot)).Buffers, uint32(record.Address), payload)
	}
	g := d.grant(record)
	if g == nil {
		return false
	}
	offset := record.Address - g.IOVA
	switch result := &e.qp.record.ReplayResults[record.ReplaySlot]; {
	case record.Action == maps.ActionWrite:
		ok = g.Memory.Write(offset, payload, layout.Has(wire.Last))
	case record.Action == maps.ActionSync:
		ok = g.Memory.Slice(offset, record.Operand).Intact()
	case layout.Operation == wire.FetchAdd:
		*result, ok = g.Memory.FetchAdd(offset, record.Operand)
	default:
		*result, ok = g.Memory.CompareSwap(offset, record.Compare, record.Operand)
	}
	return ok
}

// fail handles memory that is no longer there. The responder has moved the PSN on,
// so the QP cannot continue.
func (e *executor) fail(record *maps.Record) rdma.Status {
	qp := e.qp
	fault, syndrome, inReceive := maps.FaultUnknownKey, wire.NakAccess, record.Flags&maps.FlagCompletes != 0
	if record.Action == maps.ActionReceive {
		fault, syndrome, inReceive = maps.FaultBadReceive, wire.NakOperation, true
		qp.dev.recvQueue(maps.RecvQueueIndex(record.RecvQueue)).At(rdma.RecvSlot(record.RecvSlot)).Status = rdma.ErrLocalProtection
	}
	if qp.Type.Reliable() {
		qp.answerer.refuse(record, syndrome)
	}
	e.stop()
	return qp.failResponder(fault, rdma.Key(record.Key), inReceive)
}

func (e *executor) stop() { e.broken = true }

func (e *executor) complete(record *maps.Record, layout *wire.Layout, payload []byte, status rdma.Status) {
	qp, d := e.qp, e.qp.dev
	invalidated := status == rdma.Success && layout.Has(wire.HasIETH)
	if invalidated {
		d.keys.Invalidated(rdma.Key(record.Immediate))
	}
	q := d.recvQueue(maps.RecvQueueIndex(record.RecvQueue))
	c := qp.CompleteReceive(q.RecvQueue, rdma.RecvSlot(record.RecvSlot), status, record.Flags&maps.FlagSolicited != 0)
	if c == nil || c.Status != rdma.Success {
		return
	}
	c.Len = int(record.MessageLength)
	c.Time = mono.Time(record.ArrivedAt)
	c.SourceQPN = qp.Attr.PeerQPN
	if layout.Operation == wire.Write {
		c.Op = rdma.RecvWriteImm
	}
	if layout.Has(wire.HasDETH) {
		c.Flags = rdma.HasGRH
		c.SourceQPN = rdma.QPN(record.SourceQpn)
		if payload[0] == 0 {
			c.Flags |= rdma.OverIPv4
		}
	}
	if layout.Has(wire.HasImm) {
		c.Flags |= rdma.HasImm
		c.Imm = record.Immediate
	}
	if invalidated {
		c.Flags = rdma.HasInvalidated
		c.Invalidated = rdma.Key(record.Immediate)
	}
}
