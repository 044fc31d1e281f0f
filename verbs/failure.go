package verbs

import (
	"errors"
	"sync/atomic"

	"github.com/xroce/xroce/maps"
)

// faults says how each reason for which a responder stops is reported: in the
// completion of the receive if one was in use, and otherwise by an event.
var faults = [...]struct {
	status Status
	event  EventType
}{
	maps.FaultOpcode:        {ErrRemoteInvalidRequest, EventInvalidRequest},
	maps.FaultDisabled:      {ErrRemoteInvalidRequest, EventInvalidRequest},
	maps.FaultLength:        {ErrRemoteInvalidRequest, EventAccessError},
	maps.FaultMisaligned:    {ErrRemoteInvalidRequest, EventAccessError},
	maps.FaultTooManyReads:  {ErrRemoteInvalidRequest, EventAccessError},
	maps.FaultSendTooLong:   {ErrLocalLength, EventAccessError},
	maps.FaultUnknownKey:    {ErrLocalAccess, EventAccessError},
	maps.FaultRights:        {ErrLocalAccess, EventAccessError},
	maps.FaultRange:         {ErrLocalAccess, EventAccessError},
	maps.FaultBadReceive:    {ErrLocalProtection, EventQPFatal},
	maps.FaultBadInvalidate: {ErrLocalAccess, EventAccessError},
	maps.FaultBadSRQ:        {ErrRemoteInvalidRequest, EventInvalidRequest},
}

// failResponder stops the QP, and returns the status for its receive.
func (qp *QP) failResponder(fault uint8, key Key, inReceive bool) Status {
	f := &faults[fault]
	if !inReceive {
		qp.raise(f.event)
	}
	qp.owesNAK = true
	if qp.attr.State != Error {
		qp.shared.Report.FailedFault, qp.shared.Report.FailedKey = fault, uint32(key)
	}
	qp.fail(errors.New(maps.DescribeFault(fault, key)))
	return f.status
}

// failRequester follows a send's failure. An unreliable QP goes on receiving.
func (qp *QP) failRequester(status Status) {
	qp.shared.Report.FailedStatus = uint8(status)
	if qp.service.Reliable() {
		qp.fail(status)
	} else if qp.sending() {
		qp.attr.State, qp.err = SendQueueError, status
	}
	qp.report()
	qp.flushSends()
}

// fail moves the QP to the error state. Its queues are flushed by flushFailed,
// before the lock is dropped: the caller may be in the middle of the inbox.
func (qp *QP) fail(cause error) {
	if qp.attr.State == Error || qp.attr.State == Reset {
		return
	}
	if qp.err = cause; cause != nil {
		qp.dev.counters.QpErrors++
	}
	qp.attr.State, qp.shared.Report.State = Error, uint8(Error)
	qp.stopAccepting()
	qp.dev.failing = append(qp.dev.failing, qp)
}

func (qp *QP) stopAccepting() { atomic.StoreUint32(&qp.shared.Accepts, 0) }

func (d *Device) flushFailed() {
	// The fence may make more QPs fail, and they need another.
	for done := 0; done < len(d.failing); {
		fenced := len(d.failing)
		d.fence()
		for ; done < fenced; done++ {
			d.failing[done].flush()
		}
	}
	clear(d.failing)
	d.failing = d.failing[:0]
}

// flush completes all work of a QP that XDP has let go of.
func (qp *QP) flush() {
	qp.flushSends()
	qp.flushReceives()
	if qp.config.SRQ != nil {
		qp.raise(EventLastReceive)
	}
	if !qp.owesNAK {
		qp.sendLastAnswers()
	}
}

// sendLastAnswers acknowledges what the program has been told was received, as
// far as one turn allows, and drops the rest.
func (qp *QP) sendLastAnswers() {
	if qp.answers.Len() > 0 && qp.dev.makeRoom() {
		qp.sendAnswers(qp.dev.now())
	}
	qp.answers.Clear()
}

func (qp *QP) flushSends() {
	for slot, ok := qp.requester.Discard(); ok; slot, ok = qp.requester.Discard() {
		qp.completeSend(slot, ErrFlushed)
	}
	qp.charge()
}

// flushReceives leaves an SRQ's receives to its other QPs, but for one that a
// message had begun to fill.
func (qp *QP) flushReceives() {
	if held := &qp.shared.Responder; held.HoldsReceive != 0 {
		held.HoldsReceive = 0
		qp.finishReceive(qp.dev.recvQueue(held.ReceiveQueue), held.Receive.Slot, ErrFlushed, false)
	}
	if q := qp.recv; q != nil {
		for slot, ok := q.takeUnclaimed(); ok; slot, ok = q.takeUnclaimed() {
			qp.finishReceive(q, slot, ErrFlushed, false)
		}
	}
}
