package verbs

import "github.com/xroce/xroce/internal/rdma"

var (
	errNotReady     = rdma.Errorf(ErrInvalid, "the QP is not ready to send; connect it first")
	errOp           = rdma.Errorf(ErrInvalid, "this type of QP, or its transport, does not have the operation")
	errBufferCount  = rdma.Errorf(ErrLimit, "the work request has more buffers than the queue's MaxBuffers")
	errNegative     = rdma.Errorf(ErrInvalid, "a buffer has a negative length")
	errTooLong      = rdma.Errorf(ErrLimit, "the message is past the limit MaxMessage of 2 GiB")
	errInlineLength = rdma.Errorf(ErrLimit, "the inline data is longer than the QP's MaxInline")
	errInlineUse    = rdma.Errorf(ErrInvalid, "inline data goes in place of buffers, and only with a SEND or a WRITE")
	errWordLength   = rdma.Errorf(ErrInvalid, "an atomic takes exactly 8 bytes")
	errNoData       = rdma.Errorf(ErrInvalid, "the operation takes no buffers")
	errNoReads      = rdma.Errorf(ErrInvalid, "the QP's MaxReads is 0, so it cannot wait for a response with data")
	errFlushScope   = rdma.Errorf(ErrInvalid, "a Flush needs FlushGlobal or FlushPersistent")
	errNoAH         = rdma.Errorf(ErrInvalid, "a UD message needs an open AH of the QP's PD, and a 24-bit QPN")
	errNoWindow     = rdma.Errorf(ErrInvalid, "a Bind needs a Binding with a Window")
)

// PostSend queues work and sends what the window allows. It returns how many
// requests it took; if that is not all, the error says why the next was refused.
// A request holds its place in the queue until it is acknowledged and, if it
// makes a completion, until that is polled.
func (qp *QP) PostSend(wrs ...SendWR) (n int, err error) {
	e := qp.dev.engine
	if err := qp.dev.enter(&qp.closed); err != nil {
		return 0, err
	}
	now := e.BeginPost()
	if len(wrs) > qp.common.Sends.Room() {
		e.Receive()
	}
	for ; n < len(wrs); n++ {
		if err = qp.prepare(&wrs[n]); err != nil {
			break
		}
		qp.common.Sends.Push()
	}
	if n > 0 {
		qp.provider.PostedSends()
	}
	e.EndPost(now)
	e.Unlock()
	return n, err
}

// SendRoom returns how many requests the send queue can take now.
func (qp *QP) SendRoom() int {
	d := qp.dev
	if d.enter(&qp.closed) != nil {
		return 0
	}
	defer d.engine.Leave()
	d.engine.Receive()
	return qp.common.Sends.Room()
}

// CheckSend posts nothing, and says why PostSend would refuse any one of the requests.
// With SendRoom, it lets a caller post a list whole or not at all.
func (qp *QP) CheckSend(wrs ...SendWR) (err error) {
	if err := qp.dev.enter(&qp.closed); err != nil {
		return err
	}
	defer qp.dev.engine.Unlock()
	for i := 0; i < len(wrs) && err == nil; i++ {
		err = qp.prepare(&wrs[i])
	}
	return err
}

// prepare checks a request and copies it into the next place of the send queue.
func (qp *QP) prepare(wr *SendWR) error {
	queue := &qp.common.Sends
	switch {
	case qp.common.State < rdma.ReadyToSend:
		return errNotReady
	case !qp.common.Has(rdma.Op(wr.Op)):
		return errOp
	case queue.Room() <= 0:
		return ErrQueueFull
	}
	r := queue.Next()
	r.ID, r.Op, r.Flags = wr.ID, rdma.Op(wr.Op), rdma.SendFlags(wr.Flags)
	if err := takeData(r, wr); err != nil {
		return err
	}
	r.Remote, r.RemoteLength = rdma.Remote(wr.Remote), r.Length
	r.Compare, r.Operand = wr.Compare, wr.Operand
	r.Imm = wr.Imm
	r.SRQ = wr.SRQ
	if err := qp.takeParticulars(r, wr); err != nil {
		return err
	}
	need := rdma.LocalWrite
	if r.Op.CarriesData() {
		need = 0
	}
	r.Status = rdma.Success
	if !qp.dev.keys.Usable(qp.common.PD, r.Buffers, need) {
		r.Status = rdma.ErrLocalProtection
	}
	return nil
}

func takeData(r *rdma.Request, wr *SendWR) (err error) {
	r.Inline = r.Inline[:0]
	if r.Length, err = collect(&r.Buffers, wr.Local, wr.More); err != nil || len(wr.Inline) == 0 {
		return err
	}
	switch {
	case r.Length > 0 || !r.Op.CarriesData():
		return errInlineUse
	case len(wr.Inline) > cap(r.Inline):
		return errInlineLength
	}
	r.Inline = append(r.Inline, wr.Inline...)
	r.Length = uint32(len(r.Inline))
	return nil
}

// collect copies the buffers that are not empty into *list, within its capacity,
// and returns their total length.
func collect(list *[]rdma.Buffer, first Buffer, more []Buffer) (uint32, error) {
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
			*list = append(*list, rdma.Buffer(b))
			total += b.Len
		}
		if i == len(more) {
			return uint32(total), nil
		}
	}
}

// takeParticulars checks and copies what only some operations and services have.
func (qp *QP) takeParticulars(r *rdma.Request, wr *SendWR) error {
	if qp.config.Type == UD {
		return qp.takeDestination(r, &wr.To)
	}
	if r.Op.Fetches() && qp.common.Attr.MaxReads == 0 && qp.common.State.Sending() {
		return errNoReads
	}
	switch wr.Op {
	case CompareSwap, FetchAdd, AtomicWrite:
		if r.Length != 8 {
			return errWordLength
		}
		if wr.Op == FetchAdd {
			r.Compare = 0
		}
	case Flush, Bind, Invalidate:
		if r.Length != 0 {
			return errNoData
		}
	default:
	}
	if wr.Op == Flush {
		const depths = FlushGlobal | FlushPersistent
		if wr.FlushScope&depths == 0 || wr.FlushScope&^(depths|FlushWholeRegion) != 0 {
			return errFlushScope
		}
		r.Scope, r.RemoteLength = rdma.FlushScope(wr.FlushScope), wr.FlushLen
	}
	if wr.Op == Bind {
		if wr.Bind == nil || wr.Bind.Window == nil {
			return errNoWindow
		}
		qp.common.Sends.SetBinding(wr.Bind.common())
	}
	return nil
}

func (qp *QP) takeDestination(r *rdma.Request, to *Destination) error {
	if to.AH == nil || to.AH.pd != qp.pd || to.AH.closed || to.QPN > rdma.MaxQPN {
		return errNoAH
	}
	r.To, r.DestQPN, r.QKey = to.AH.address, to.QPN, to.QKey
	if r.QKey>>31 != 0 {
		r.QKey = qp.attr.QKey
	}
	return nil
}
