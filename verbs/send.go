package verbs

import (
	"github.com/xroce/xroce/internal/roce/requester"
	"github.com/xroce/xroce/internal/roce/wire"
)

// send is a posted SendWR.
type send struct {
	id      uint64
	buffers []Buffer
	inline  []byte
	remote  Remote
	// span is the length in the RETH.
	length, span     uint32
	compare, operand uint64
	imm              uint32
	srq              SRQN

	path    *path
	destQPN QPN
	qkey    QKey

	op     Op
	flags  SendFlags
	scope  FlushScope
	status Status // of a local failure
}

var (
	errNotReady     = errorf(ErrInvalid, "the QP is not ready to send; connect it first")
	errOp           = errorf(ErrInvalid, "this type of QP does not have the operation")
	errBufferCount  = errorf(ErrLimit, "the work request has more buffers than the queue's MaxBuffers")
	errNegative     = errorf(ErrInvalid, "a buffer has a negative length")
	errTooLong      = errorf(ErrLimit, "the message is past the limit MaxMessage of 2 GiB")
	errInlineLength = errorf(ErrLimit, "the inline data is longer than the QP's MaxInline")
	errInlineUse    = errorf(ErrInvalid, "inline data goes in place of buffers, and only with a SEND or a WRITE")
	errWordLength   = errorf(ErrInvalid, "an atomic takes exactly 8 bytes")
	errNoData       = errorf(ErrInvalid, "the operation takes no buffers")
	errNoReads      = errorf(ErrInvalid, "the QP's MaxReads is 0, so it cannot wait for a response with data")
	errFlushScope   = errorf(ErrInvalid, "a Flush needs FlushGlobal or FlushPersistent")
	errNoAH         = errorf(ErrInvalid, "a UD message needs an open AH of the QP's PD, and a 24-bit QPN")
	errNoWindow     = errorf(ErrInvalid, "a Bind needs a Binding with a Window")
)

// PostSend queues work and sends what the window allows. It returns how many
// requests it took; if that is not all, the error says why the next was refused.
// A request holds its place in the queue until it is acknowledged and, if it
// makes a completion, until that is polled.
func (qp *QP) PostSend(wrs ...SendWR) (n int, err error) {
	d := qp.dev
	if err := d.enterOpen(&qp.closed); err != nil {
		return 0, err
	}
	now := d.now()
	d.lastPost = now
	d.anticipation.endRound(now)
	d.intake.notePost()
	if len(wrs) > qp.sendRoom() {
		d.drain(now)
		d.flushFailed()
	}
	for ; n < len(wrs); n++ {
		if err = qp.post(&wrs[n]); err != nil {
			break
		}
	}
	if qp.sending() {
		qp.advance()
	} else if n > 0 {
		qp.flushSends()
	}
	qp.repeatAck(now)
	d.hush()
	d.transmit(now)
	if d.attended {
		// A run of posts between two polls is no absence.
		d.pass(now)
		d.lastPoll = d.latest
	}
	d.rest(now)
	d.mu.Unlock()
	return n, err
}

// SendRoom returns how many requests the send queue can take now.
func (qp *QP) SendRoom() int {
	d := qp.dev
	if d.enterOpen(&qp.closed) != nil {
		return 0
	}
	defer d.leave()
	d.drain(d.now())
	return qp.sendRoom()
}

func (qp *QP) sendRoom() int { return qp.config.SendDepth - qp.requester.Queued() - qp.unpolled }

func (qp *QP) post(wr *SendWR) error {
	switch {
	case qp.attr.State < ReadyToSend:
		return errNotReady
	case int(wr.Op) >= len(ops) || ops[wr.Op].types&(1<<qp.config.Type) == 0:
		return errOp
	case qp.sendRoom() <= 0:
		return ErrQueueFull
	}
	slot, kind := qp.requester.NextSlot(), &ops[wr.Op]
	s := &qp.sends[slot]
	if err := s.takeData(wr); err != nil {
		return err
	}
	s.id, s.op, s.flags, s.remote, s.span = wr.ID, wr.Op, wr.Flags, wr.Remote, s.length
	s.imm, s.compare, s.operand, s.srq = wr.Imm, wr.Compare, wr.Operand, wr.SRQ
	if err := qp.takeParticulars(slot, wr); err != nil {
		return err
	}

	work := requester.Work{Operation: kind.operation, NeedsReceive: kind.needsReceive, Unsignaled: wr.Flags&Unsignaled != 0, Length: s.length}
	if wr.Op == Invalidate {
		work.Order = requester.AfterAll
	} else if wr.Flags&Fence != 0 {
		work.Order = requester.AfterReads
	}
	qp.requester.Post(work)

	need := LocalWrite
	if kind.carriesData {
		need = 0
	}
	if !qp.pd.usable(s.buffers, need) {
		qp.failSend(slot, ErrLocalProtection)
	} else if qp.config.Type == UD && s.length > uint32(qp.dev.portMTU) {
		qp.failSend(slot, ErrLocalLength)
	}
	return nil
}

func (s *send) takeData(wr *SendWR) (err error) {
	s.inline = s.inline[:0]
	if s.length, err = collect(&s.buffers, wr.Local, wr.More); err != nil || len(wr.Inline) == 0 {
		return err
	}
	switch {
	case s.length > 0 || !ops[wr.Op].carriesData:
		return errInlineUse
	case len(wr.Inline) > cap(s.inline):
		return errInlineLength
	}
	s.inline = append(s.inline, wr.Inline...)
	s.length = uint32(len(s.inline))
	return nil
}

// collect copies the buffers that are not empty into *list, within its capacity,
// and returns their total length.
func collect(list *[]Buffer, first Buffer, more []Buffer) (uint32, error) {
	*list = (*list)[:0]
	total := 0
	for i, b := 0, first; ; i, b = i+1, more[i] {
		switch {
		case b.Len < 0:
			return 0, errNegative
		case b.Len > MaxMessage-total:
			return 0, errTooLong
		case b.Len > 0 && len(*list) == cap(*list):
			return 0, errBufferCount
		case b.Len > 0:
			*list = append(*list, b)
			total += b.Len
		}
		if i == len(more) {
			return uint32(total), nil
		}
	}
}

// takeParticulars checks and copies what only some operations and services have.
func (qp *QP) takeParticulars(slot requester.Slot, wr *SendWR) error {
	s := &qp.sends[slot]
	if qp.config.Type == UD {
		return qp.takeDestination(s, &wr.To)
	}
	if ops[wr.Op].operation >= wire.Read && qp.attr.MaxReads == 0 && qp.sending() {
		return errNoReads
	}
	switch wr.Op {
	case CompareSwap, FetchAdd, AtomicWrite:
		if s.length != 8 {
			return errWordLength
		}
		if wr.Op == FetchAdd {
			s.compare = 0
		}
	case Flush, Bind, Invalidate:
		if s.length != 0 {
			return errNoData
		}
	default:
	}
	if wr.Op == Flush {
		const depths = FlushGlobal | FlushPersistent
		if wr.FlushScope&depths == 0 || wr.FlushScope&^(depths|FlushWholeRegion) != 0 {
			return errFlushScope
		}
		s.scope, s.span = wr.FlushScope, wr.FlushLen
	}
	if wr.Op == Bind {
		if wr.Bind == nil || wr.Bind.Window == nil {
			return errNoWindow
		}
		if qp.bindings == nil { // few QPs ever bind
			qp.bindings = make([]Binding, len(qp.sends))
		}
		qp.bindings[slot] = *wr.Bind
	}
	return nil
}

func (qp *QP) takeDestination(s *send, to *Destination) error {
	if to.AH == nil || to.AH.pd != qp.pd || to.AH.closed || to.QPN > wire.MulticastQPN {
		return errNoAH
	}
	s.path, s.destQPN, s.qkey = to.AH.path, to.QPN, to.QKey
	if s.path.multicast {
		s.destQPN = wire.MulticastQPN
	}
	if s.qkey>>31 != 0 {
		s.qkey = qp.attr.QKey
	}
	return nil
}
