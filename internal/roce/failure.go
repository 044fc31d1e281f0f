package roce

import (
	"errors"
	"net/netip"
	"time"

	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/maps"
)

// faults says how each reason for which a responder stops is reported: in the
// completion of the receive if one was in use, and otherwise by an event (IBA 9.9.3).
var faults = [...]struct {
	status rdma.Status
	event  rdma.EventType
}{
	maps.FaultOpcode:        {rdma.ErrRemoteInvalidRequest, rdma.EventInvalidRequest},
	maps.FaultDisabled:      {rdma.ErrRemoteInvalidRequest, rdma.EventInvalidRequest},
	maps.FaultLength:        {rdma.ErrRemoteInvalidRequest, rdma.EventAccessError},
	maps.FaultMisaligned:    {rdma.ErrRemoteInvalidRequest, rdma.EventAccessError},
	maps.FaultTooManyReads:  {rdma.ErrRemoteInvalidRequest, rdma.EventAccessError},
	maps.FaultSendTooLong:   {rdma.ErrLocalLength, rdma.EventAccessError},
	maps.FaultUnknownKey:    {rdma.ErrLocalAccess, rdma.EventAccessError},
	maps.FaultRights:        {rdma.ErrLocalAccess, rdma.EventAccessError},
	maps.FaultRange:         {rdma.ErrLocalAccess, rdma.EventAccessError},
	maps.FaultBadReceive:    {rdma.ErrLocalProtection, rdma.EventQPFatal},
	maps.FaultBadInvalidate: {rdma.ErrLocalAccess, rdma.EventAccessError},
	maps.FaultBadSRQ:        {rdma.ErrRemoteInvalidRequest, rdma.EventInvalidRequest},
}

// failResponder stops the QP, and returns the status for its receive.
func (qp *QP) failResponder(fault uint8, key rdma.Key, inReceive bool) rdma.Status {
	f := &faults[fault]
	if !inReceive {
		qp.Raise(f.event)
	}
	qp.answerer.owesNAK = true
	if qp.State != rdma.Error {
		qp.record.Report.FailedFault = fault
		qp.record.Report.FailedKey = uint32(key)
	}
	qp.fail(errors.New(maps.DescribeFault(fault, key)))
	return f.status
}

// failRequester follows a send's failure. An unreliable QP goes on receiving.
func (qp *QP) failRequester(status rdma.Status) {
	qp.record.Report.FailedStatus = uint8(status)
	qp.record.Report.UnackedPsn = uint32(qp.sender.UnackedPSN())
	if qp.Type.Reliable() {
		qp.fail(qp.explain(status))
	} else if qp.State.Sending() {
		qp.State, qp.Err = rdma.SendQueueError, status
		qp.keepFailure()
	}
	qp.report()
	qp.sender.flush()
}

// explain adds to a status what the QP has found out.
func (qp *QP) explain(status rdma.Status) error {
	if failure := qp.failure(); status == rdma.ErrRetryExceeded {
		return rdma.Errorf(status, "%s", failure.Describe())
	}
	return status
}

func (qp *QP) failure() *maps.Failure {
	var peer netip.Addr
	if p := qp.paths.current(); p != nil {
		peer = p.vector.Peer
	}
	return qp.record.Trouble(peer)
}

// keepFailure leaves the reason where the agent finds it after the program has gone.
func (qp *QP) keepFailure() {
	qp.record.KeepFailure(qp.failure(), time.Now())
	qp.dev.counters.QpErrors++
}

// fail moves the QP to the error state. Its queues are flushed by flushFailed,
// before the lock is dropped: the caller may be in the middle of the inbox.
func (qp *QP) fail(cause error) {
	if qp.State == rdma.Error || qp.State == rdma.Reset {
		return
	}
	qp.State, qp.Err = rdma.Error, cause
	if cause != nil {
		qp.keepFailure()
	}
	qp.record.Report.State = uint8(rdma.Error)
	qp.record.Stop()
	qp.dev.failing = append(qp.dev.failing, qp)
}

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

// flush completes all work of a QP that the responder has let go of.
func (qp *QP) flush() {
	qp.sender.flush()
	qp.flushReceives()
	if qp.srq != nil {
		qp.Raise(rdma.EventLastReceive)
	}
	if !qp.answerer.owesNAK {
		qp.answerer.sendLast()
	}
}
