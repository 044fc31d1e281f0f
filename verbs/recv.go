package verbs

import (
	"github.com/xroce/xroce/internal/provider"
	"github.com/xroce/xroce/internal/rdma"
)

// RecvWR offers buffers for one message.
type RecvWR struct {
	// ID comes back in the completion.
	ID uint64
	// The message fills Local, and then More. With only Local, in device memory,
	// XDP places it.
	Local Buffer
	More  []Buffer
}

var (
	errNoRecvQueue = rdma.Errorf(ErrInvalid, "the QP has no receive queue of its own; post to its SRQ")
	errRecvInReset = rdma.Errorf(ErrInvalid, "a QP in the Reset state takes no receives; call Init or Connect first")
)

// PostRecv queues receives and returns how many it took. If that is not all, the
// error says why the next one was refused.
func (qp *QP) PostRecv(wrs ...RecvWR) (int, error) {
	d := qp.dev
	if err := d.enter(&qp.closed); err != nil {
		return 0, err
	}
	defer d.engine.Unlock()
	switch {
	case qp.config.RecvDepth == 0:
		return 0, errNoRecvQueue
	case qp.common.State == rdma.Reset:
		return 0, errRecvInReset
	}
	return d.postReceives(qp.common.Recvs, qp.provider, wrs)
}

// postReceives copies receives into a queue, and hands them to its provider in batches.
func (d *Device) postReceives(queue *rdma.RecvQueue, to provider.RecvQueue, wrs []RecvWR) (n int, err error) {
	for n < len(wrs) && err == nil {
		batch := d.slots[:0]
		for ; n < len(wrs) && len(batch) < cap(batch); n++ {
			var slot rdma.RecvSlot
			if slot, err = takeReceive(queue, &wrs[n]); err != nil {
				break
			}
			batch = append(batch, slot)
		}
		to.PostedReceives(batch)
	}
	return n, err
}

func takeReceive(queue *rdma.RecvQueue, wr *RecvWR) (slot rdma.RecvSlot, err error) {
	slot, ok := queue.Reserve()
	if !ok {
		return 0, ErrQueueFull
	}
	r := queue.At(slot)
	r.ID, r.Status = wr.ID, rdma.Success
	if r.Length, err = collect(&r.Buffers, wr.Local, wr.More); err != nil {
		queue.Free(slot)
	}
	return slot, err
}
