package verbs

import (
	"cmp"
	"errors"
	"sync/atomic"

	"github.com/xroce/xroce/maps"
)

// SRQConfig describes an SRQ. Zero sizes mean the same defaults as in QPConfig.
type SRQConfig struct {
	Depth, MaxBuffers int
	// Domain and CQ, together, make it an XRC SRQ.
	Domain *XRCDomain
	CQ     *CQ
}

// SRQ is a receive queue that several QPs share.
type SRQ struct {
	dev    *Device
	index  int
	domain *XRCDomain
	queue  recvQueue
	limit  int
	users  int
	closed bool
}

// NewSRQ returns an empty SRQ whose receives use the PD's memory.
func (pd *PD) NewSRQ(config SRQConfig) (_ *SRQ, err error) {
	d := pd.dev
	config.Depth, config.MaxBuffers = cmp.Or(config.Depth, defaultDepth), cmp.Or(config.MaxBuffers, defaultBuffers)
	if err := cmp.Or(
		within("an SRQ depth", config.Depth, "MaxQueueDepth", MaxQueueDepth),
		within("a buffer count", config.MaxBuffers, "MaxBuffers", MaxBuffers),
	); err != nil {
		return nil, err
	}
	if (config.Domain == nil) != (config.CQ == nil) {
		return nil, errorf(ErrInvalid, "an XRC SRQ needs both a Domain and a CQ, and any other SRQ neither")
	}
	ring, err := d.allocRing(config.Depth)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			d.memory.release(ring)
		}
	}()
	if err := d.enterOpen(&pd.closed); err != nil {
		return nil, err
	}
	defer d.mu.Unlock()

	srq := &SRQ{dev: d, domain: config.Domain}
	record := maps.RecvQueue{Shared: 1, Pd: pd.id}
	if config.Domain != nil {
		if err := errors.Join(config.Domain.check(d), config.CQ.check(d, "CQ")); err != nil {
			return nil, err
		}
		record.XrcDomain = config.Domain.id
	}
	if srq.index, err = d.srqs.add(srq); err != nil {
		return nil, err
	}
	srq.queue = recvQueue{pd: pd, cq: config.CQ, srq: srq, shared: &d.state.RecvQueues[srq.Number()], maxBuffers: config.MaxBuffers}
	*srq.queue.shared = record
	srq.queue.resize(ring, config.Depth)
	srq.hold(1)
	return srq, nil
}

// hold counts the SRQ as a user of what it was made from, or no longer.
func (srq *SRQ) hold(n int) {
	srq.queue.pd.users += n
	if srq.domain != nil {
		srq.domain.users += n
		srq.queue.cq.users += n
	}
}

// Number returns what an XRC initiator puts in SendWR.SRQ to reach this SRQ.
func (srq *SRQ) Number() SRQN { return SRQN(MaxQPs + srq.index) }

// PostRecv is like QP.PostRecv.
func (srq *SRQ) PostRecv(wrs ...RecvWR) (int, error) {
	if err := srq.dev.enterOpen(&srq.closed); err != nil {
		return 0, err
	}
	defer srq.dev.mu.Unlock()
	return srq.queue.post(wrs)
}

// SRQInfo is the state of an SRQ.
type SRQInfo struct {
	Depth, MaxBuffers int
	// Limit is what SetLimit set, or 0 once the event has been raised.
	Limit int
}

// Query returns the state of the SRQ.
func (srq *SRQ) Query() (SRQInfo, error) {
	d := srq.dev
	if err := d.enterOpen(&srq.closed); err != nil {
		return SRQInfo{}, err
	}
	defer d.leave()
	d.drain(d.now())
	return SRQInfo{Depth: srq.queue.depth, MaxBuffers: srq.queue.maxBuffers, Limit: srq.limit}, nil
}

// SetLimit asks for one EventSRQLimit, when a message leaves fewer than limit
// receives posted. A limit of 0 cancels that.
func (srq *SRQ) SetLimit(limit int) error {
	if err := srq.dev.enterOpen(&srq.closed); err != nil {
		return err
	}
	defer srq.dev.mu.Unlock()
	if limit < 0 || limit > srq.queue.depth {
		return errorf(ErrInvalid, "a limit of %d does not fit an SRQ of depth %d", limit, srq.queue.depth)
	}
	srq.limit = limit
	return nil
}

func (srq *SRQ) checkLimit() {
	if q := &srq.queue; srq.limit > 0 && int(q.posted-atomic.LoadUint32(&q.shared.Claimed)) < srq.limit {
		srq.limit = 0
		srq.dev.events.queue.Add(Event{Type: EventSRQLimit, SRQ: srq})
	}
}

// Resize changes the depth, while messages go on arriving.
func (srq *SRQ) Resize(depth int) error {
	d := srq.dev
	if depth == 0 {
		return errorf(ErrInvalid, "an SRQ's depth must be at least 1")
	}
	if err := within("an SRQ depth", depth, "MaxQueueDepth", MaxQueueDepth); err != nil {
		return err
	}
	unused, err := d.allocRing(depth)
	if err != nil {
		return err
	}
	defer func() { d.memory.release(unused) }()
	if err := d.enterOpen(&srq.closed); err != nil {
		return err
	}
	defer d.leave()
	d.drain(d.now())
	if need := max(srq.queue.outstanding(), srq.limit); depth < need {
		return errorf(ErrInvalid, "the SRQ's receives and limit need a depth of %d, so it cannot shrink to %d", need, depth)
	}
	unused = srq.queue.resize(unused, depth)
	d.fence()
	return nil
}

// Close destroys the SRQ and drops its receives. No QP may still use it; an XRC
// target that is in the middle of a message to it fails.
func (srq *SRQ) Close() error {
	d := srq.dev
	if d.enterOpen(&srq.closed) != nil {
		return nil
	}
	defer d.leave()
	if srq.users > 0 {
		return errorf(ErrBusy, "%d QPs still use the SRQ", srq.users)
	}
	atomic.StoreUint64(&srq.queue.shared.Ring, 0)
	d.fence()
	if srq.domain != nil {
		for qp := range d.qps.all {
			// With the ring gone, XDP takes nothing more from it.
			if r := &qp.shared.Responder; r.HoldsReceive != 0 && SRQN(r.ReceiveQueue) == srq.Number() {
				qp.raise(EventQPFatal)
				qp.fail(errorf(ErrClosed, "the SRQ was closed in the middle of a message"))
			}
		}
	}
	d.fence() // for a message that XDP has failed since the first
	d.flushFailed()
	d.srqs.remove(srq.index)
	d.memory.release(srq.queue.block)
	d.events.queue.Remove(Event{Type: EventSRQLimit, SRQ: srq})
	srq.hold(-1)
	srq.closed = true
	return nil
}
