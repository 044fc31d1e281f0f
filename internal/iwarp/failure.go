package iwarp

import (
	"errors"
	"fmt"
	"io"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/iwarp/wire"
	"github.com/xroce/xroce/internal/rdma"
)

var errCutShort = rdma.Errorf(unix.ECONNRESET, "the peer closed it in the middle of an FPDU")

// fail moves the QP to the error state. Its queues are flushed by flushFailed, before
// the lock is dropped: the caller may be in the middle of them.
func (qp *QP) fail(cause error) {
	if qp.State == rdma.Error || qp.State == rdma.Reset {
		return
	}
	qp.State, qp.Err = rdma.Error, cause
	if cause != nil {
		qp.dev.counters.QPErrors++
	}
	qp.dev.scheduler.failing = append(qp.dev.scheduler.failing, qp)
}

// terminate is fail that also tells the peer. The segment at fault may be nil.
func (qp *QP) terminate(cause wire.Cause, segment []byte, err error) {
	if qp.State.Sending() {
		qp.farewell, qp.quoted = new(cause), slices.Clone(segment)
		qp.fail(err)
	}
}

// refuse ends the connection over what the peer has sent. The program hears of it by a
// completion if one of its work requests has failed too, and otherwise by an event.
func (qp *QP) refuse(err error, segment []byte) {
	cause, _ := errors.AsType[wire.Cause](err)
	inReceive := qp.receiver.filling && qp.Recvs.At(qp.receiver.slot).Status != rdma.Success
	switch {
	case inReceive || cause.Local():
	case cause == wire.BadCRC:
		qp.dev.counters.BadCRCs++
		qp.Raise(rdma.EventQPFatal)
	case cause.Protection():
		qp.Raise(rdma.EventAccessError)
	default:
		qp.Raise(rdma.EventInvalidRequest)
	}
	qp.terminate(cause, segment, fmt.Errorf("refused the peer's message: %w", cause))
}

// terminated follows the peer's Terminate. A SEND or a WRITE that it refuses has
// already completed, so only a READ or an atomic can carry the news.
func (qp *QP) terminated(body []byte) {
	qp.dev.counters.TerminatesReceived++
	t, ok := wire.ParseTerminate(body)
	if !ok {
		t.Cause = wire.LocalFailure
	}
	status := rdma.ErrRemoteInvalidRequest
	if t.Cause.Protection() {
		status = rdma.ErrRemoteAccess
	} else if t.Cause.Local() {
		status = rdma.ErrRemoteOperation
	}
	aboutFetch := t.Quotes && (t.Opcode == wire.ReadRequest || t.Opcode == wire.AtomicRequest)
	oldest := qp.sender.fetches.len() > 0 && (t.MSN == 0 || t.MSN == qp.sender.fetches.first().msn)
	if !aboutFetch || !oldest || !qp.sender.blameFetch(status) {
		qp.Raise(rdma.EventQPFatal)
	}
	qp.fail(fmt.Errorf("the peer terminated the connection: %w", t.Cause))
}

// lose follows the end of the TCP connection. An orderly one is no error.
func (qp *QP) lose(cause error) {
	if errors.Is(cause, io.EOF) {
		qp.peerClosed = true
		qp.fail(nil)
		return
	}
	if errors.Is(cause, unix.EPIPE) { // what a write gets after the peer's close
		cause = unix.ECONNRESET
	}
	qp.fail(fmt.Errorf("lost the connection: %w", cause))
}

// abandon resets the connection of a peer that has been silent for too long.
func (qp *QP) abandon() {
	s := qp.stream
	_ = unix.SetsockoptLinger(s.fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}) // or it only closes more slowly
	s.giveUp(unix.ETIMEDOUT)
	if !qp.sender.blameFetch(rdma.ErrRetryExceeded) {
		qp.Raise(rdma.EventQPFatal)
	}
	qp.fail(rdma.Errorf(unix.ETIMEDOUT, "the peer has made no progress for %s; check that it is running", qp.terms.Patience))
}

// flush completes all work of a QP that has failed, and ends its connection.
func (qp *QP) flush() {
	now := qp.dev.engine.Latest()
	if qp.stream != nil {
		qp.sender.retire(now)
	}
	qp.FlushSends(now)
	qp.flushReceives()
	if qp.Recvs.Shared() {
		qp.Raise(rdma.EventLastReceive)
	}
	qp.hangUp(now)
}
