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
	err    error
}{
	maps.FaultOpcode: {ErrRemoteInvalidRequest, EventInvalidRequest,
		errors.New("the peer sent an unknown opcode, or one out of order")},
	maps.FaultDisabled: {ErrRemoteInvalidRequest, EventInvalidRequest,
		errors.New("the peer used an operation that the QP's access flags do not allow")},
	maps.FaultLength: {ErrRemoteInvalidRequest, EventAccessError,
		errors.New("the peer sent a payload of the wrong length; the two ends' path MTUs may differ")},
	maps.FaultMisaligned: {ErrRemoteInvalidRequest, EventAccessError,
		errors.New("the peer's atomic was not aligned to 8 bytes")},
	maps.FaultTooManyReads: {ErrRemoteInvalidRequest, EventAccessError,
		errors.New("the peer has more READs and atomics outstanding than the QP's MaxPeerReads")},
	maps.FaultSendTooLong: {ErrLocalLength, EventAccessError,
		errors.New("the peer's SEND was longer than the receive")},
	maps.FaultUnknownKey: {ErrLocalAccess, EventAccessError,
		errors.New("the peer's R_Key names no memory that this QP can reach")},
	maps.FaultRights: {ErrLocalAccess, EventAccessError,
		errors.New("the peer's R_Key does not allow the operation")},
	maps.FaultRange: {ErrLocalAccess, EventAccessError,
		errors.New("the peer's request lay outside the range of its R_Key")},
	maps.FaultBadReceive: {ErrLocalProtection, EventQPFatal,
		errors.New("a receive named memory that is not registered for local writes")},
	maps.FaultBadInvalidate: {ErrLocalAccess, EventAccessError,
		errors.New("the peer tried to invalidate a key that is not a type 2 window of this QP")},
	maps.FaultBadSRQ: {ErrRemoteInvalidRequest, EventInvalidRequest,
		errors.New("the peer named an SRQ that is not in the QP's XRC domain")},
}

// failResponder stops the QP, and returns the status for its receive.
func (qp *QP) failResponder(fault uint8, inReceive bool) Status {
	f := &faults[fault]
	if !inReceive {
		qp.raise(f.event)
	}
	qp.owesNAK = true
	qp.fail(f.err)
	return f.status
}

// failRequester follows a send's failure. An unreliable QP goes on receiving.
func (qp *QP) failRequester(status Status) {
	if qp.service.Reliable() {
		qp.fail(status)
	} else if qp.sending() {
		qp.attr.State, qp.err = SendQueueError, status
	}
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
	qp.attr.State = Error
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
		qp.sendAnswers()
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
