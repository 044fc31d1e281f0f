package verbs

import (
	"errors"
	"net/netip"
	"sync"

	"github.com/xroce/xroce/internal/provider"
	"github.com/xroce/xroce/internal/rdma"
)

// QP is a queue pair.
type QP struct {
	dev      *Device
	pd       *PD
	config   QPConfig
	common   rdma.QP
	provider provider.QP
	closed   bool
	// attr is what Modify has set.
	attr Attr
	// firstPSN is the one that Endpoint announces.
	firstPSN PSN

	// changing is held, before the device's lock, by calls that may wait for the network.
	// It guards groups.
	changing sync.Mutex
	groups   []netip.Addr
}

func randomPSN() PSN { return PSN(rdma.Random()) & rdma.MaxPSN }

// NewQP returns a QP in the Reset state.
func (pd *PD) NewQP(config QPConfig) (_ *QP, err error) {
	d := pd.dev
	if err := config.normalize(&d.limits); err != nil {
		return nil, err
	}
	qp := &QP{dev: d, pd: pd, config: config, firstPSN: randomPSN()}
	qp.common = rdma.QP{
		Type: rdma.QPType(config.Type), PD: pd.id, Standard: config.Standard, Paths: config.Paths,
		Sends: rdma.NewSendQueue(config.SendDepth, config.MaxBuffers, config.MaxInline),
		Raise: func(t rdma.EventType) { d.events.queue.Add(Event{Type: EventType(t), QP: qp}) },
	}
	var ring provider.Block
	if config.RecvDepth > 0 {
		qp.common.Recvs = rdma.NewRecvQueue(pd.id, config.RecvDepth, config.MaxBuffers)
		if ring, err = d.provider.NewRing(config.RecvDepth); err != nil {
			return nil, err
		}
		defer releaseOnError(ring, &err)
	}
	if err := qp.install(ring); err != nil {
		return nil, err
	}
	return qp, nil
}

func releaseOnError(block provider.Block, err *error) {
	if *err != nil {
		block.Release()
	}
}

// install ties the QP to the objects of its config, and gives it to the provider.
func (qp *QP) install(ring provider.Block) (err error) {
	d, c := qp.dev, &qp.config
	if err := d.enter(&qp.pd.closed); err != nil {
		return err
	}
	defer d.engine.Unlock()
	if err := c.check(d); err != nil {
		return err
	}
	if c.SendCQ != nil {
		qp.common.SendCQ = &c.SendCQ.queue
	}
	if c.RecvCQ != nil {
		qp.common.RecvCQ = &c.RecvCQ.queue
	}
	if c.Domain != nil {
		qp.common.XRC = c.Domain.id
	}
	var srq provider.SRQ
	if c.SRQ != nil {
		qp.common.Recvs, srq = c.SRQ.queue, c.SRQ.provider
	}
	if qp.provider, err = d.provider.NewQP(&qp.common, ring, srq); err != nil {
		return err
	}
	qp.hold(1)
	return nil
}

// hold counts the QP as a user of what it was made from, or no longer.
func (qp *QP) hold(n int) {
	c := &qp.config
	qp.pd.users += n
	for _, cq := range []*CQ{c.SendCQ, c.RecvCQ} {
		if cq != nil {
			cq.users += n
		}
	}
	if c.SRQ != nil {
		c.SRQ.users += n
	}
	if c.Domain != nil {
		c.Domain.users += n
	}
}

// Close destroys the QP and drops its work, with no completions. It leaves any
// multicast groups.
func (qp *QP) Close() error {
	qp.changing.Lock()
	defer qp.changing.Unlock()
	d := qp.dev
	if d.enter(&qp.closed) != nil {
		return nil
	}
	qp.reset()
	qp.provider.Close()
	for t := range rdma.EventTypes {
		d.events.queue.Remove(Event{Type: EventType(t), QP: qp})
	}
	qp.hold(-1)
	qp.closed = true
	d.engine.Leave()

	var err error
	for _, group := range qp.groups {
		err = errors.Join(err, d.provider.Leave(group, qp.Number()))
	}
	return err
}

// Number returns the QP's number.
func (qp *QP) Number() QPN { return qp.common.Number }

// PD returns the QP's protection domain.
func (qp *QP) PD() *PD { return qp.pd }

// Config returns what the QP was made with, defaults filled in.
func (qp *QP) Config() QPConfig { return qp.config }

// SetRateLimit limits what the QP sends, and what it fetches by READs.
func (qp *QP) SetRateLimit(limit Rate) error {
	if err := qp.dev.enter(&qp.closed); err != nil {
		return err
	}
	defer qp.dev.engine.Leave()
	qp.provider.SetRateLimit(limit)
	return nil
}
