package verbs

import (
	"cmp"
	"errors"

	"github.com/xroce/xroce/internal/provider"
	"github.com/xroce/xroce/internal/rdma"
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
	dev      *Device
	pd       *PD
	domain   *XRCDomain
	cq       *CQ
	queue    *rdma.RecvQueue
	provider provider.SRQ
	limit    int
	users    int
	closed   bool
}

// NewSRQ returns an empty SRQ whose receives use the PD's memory.
func (pd *PD) NewSRQ(config SRQConfig) (_ *SRQ, err error) {
	d := pd.dev
	config.Depth, config.MaxBuffers = cmp.Or(config.Depth, defaultDepth), cmp.Or(config.MaxBuffers, defaultBuffers)
	if err := cmp.Or(
		within("an SRQ depth", config.Depth, "MaxQueueDepth", d.limits.MaxQueueDepth),
		within("a buffer count", config.MaxBuffers, "MaxBuffers", d.limits.MaxBuffers),
	); err != nil {
		return nil, err
	}
	if (config.Domain == nil) != (config.CQ == nil) {
		return nil, rdma.Errorf(ErrInvalid, "an XRC SRQ needs both a Domain and a CQ, and any other SRQ neither")
	}
	srq := &SRQ{dev: d, pd: pd, domain: config.Domain, cq: config.CQ, queue: rdma.NewRecvQueue(pd.id, config.Depth, config.MaxBuffers)}
	srq.queue.Completed = srq.checkLimit
	ring, err := d.provider.NewRing(config.Depth)
	if err != nil {
		return nil, err
	}
	defer releaseOnError(ring, &err)
	if err := d.enter(&pd.closed); err != nil {
		return nil, err
	}
	defer d.engine.Unlock()
	if srq.domain != nil {
		if err := errors.Join(srq.domain.check(d), srq.cq.check(d, "CQ")); err != nil {
			return nil, err
		}
		srq.queue.XRC, srq.queue.CQ = srq.domain.id, &srq.cq.queue
	}
	if srq.provider, err = d.provider.NewSRQ(srq.queue, ring); err != nil {
		return nil, err
	}
	srq.hold(1)
	return srq, nil
}

// hold counts the SRQ as a user of what it was made from, or no longer.
func (srq *SRQ) hold(n int) {
	srq.pd.users += n
	if srq.domain != nil {
		srq.domain.users += n
		srq.cq.users += n
	}
}

// Number returns what an XRC initiator puts in SendWR.SRQ to reach this SRQ.
func (srq *SRQ) Number() SRQN { return srq.provider.Number() }

// PostRecv is like QP.PostRecv.
func (srq *SRQ) PostRecv(wrs ...RecvWR) (int, error) {
	if err := srq.dev.enter(&srq.closed); err != nil {
		return 0, err
	}
	defer srq.dev.engine.Unlock()
	return srq.dev.postReceives(srq.queue, srq.provider, wrs)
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
	if err := d.enter(&srq.closed); err != nil {
		return SRQInfo{}, err
	}
	defer d.engine.Leave()
	d.engine.Receive()
	return SRQInfo{Depth: srq.queue.Depth(), MaxBuffers: srq.queue.MaxBuffers(), Limit: srq.limit}, nil
}

// SetLimit asks for one EventSRQLimit, when a message leaves fewer than limit
// receives posted. A limit of 0 cancels that.
func (srq *SRQ) SetLimit(limit int) error {
	if err := srq.dev.enter(&srq.closed); err != nil {
		return err
	}
	defer srq.dev.engine.Unlock()
	if limit < 0 || limit > srq.queue.Depth() {
		return rdma.Errorf(ErrInvalid, "a limit of %d does not fit an SRQ of depth %d", limit, srq.queue.Depth())
	}
	srq.limit = limit
	return nil
}

func (srq *SRQ) checkLimit() {
	if srq.limit > 0 && srq.provider.Unclaimed() < srq.limit {
		srq.limit = 0
		srq.dev.events.queue.Add(Event{Type: EventSRQLimit, SRQ: srq})
	}
}

// Resize changes the depth, while messages go on arriving.
func (srq *SRQ) Resize(depth int) (err error) {
	d := srq.dev
	if depth == 0 {
		return rdma.Errorf(ErrInvalid, "an SRQ's depth must be at least 1")
	}
	if err := within("an SRQ depth", depth, "MaxQueueDepth", d.limits.MaxQueueDepth); err != nil {
		return err
	}
	ring, err := d.provider.NewRing(depth)
	if err != nil {
		return err
	}
	defer releaseOnError(ring, &err)
	if err := d.enter(&srq.closed); err != nil {
		return err
	}
	defer d.engine.Leave()
	d.engine.Receive()
	if need := max(srq.queue.Outstanding(), srq.limit); depth < need {
		return rdma.Errorf(ErrInvalid, "the SRQ's receives and limit need a depth of %d, so it cannot shrink to %d", need, depth)
	}
	srq.queue.Resize(depth)
	srq.provider.Resize(ring)
	return nil
}

// Close destroys the SRQ and drops its receives. No QP may still use it; an XRC
// target that is in the middle of a message to it fails.
func (srq *SRQ) Close() error {
	d := srq.dev
	if d.enter(&srq.closed) != nil {
		return nil
	}
	defer d.engine.Leave()
	if srq.users > 0 {
		return rdma.Errorf(ErrBusy, "%d QPs still use the SRQ", srq.users)
	}
	srq.provider.Close()
	d.events.queue.Remove(Event{Type: EventSRQLimit, SRQ: srq})
	srq.hold(-1)
	srq.closed = true
	return nil
}
