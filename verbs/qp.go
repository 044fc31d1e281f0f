package verbs

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"sync"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/answer"
	"github.com/xroce/xroce/internal/roce/requester"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// QPType is a QP's transport service.
type QPType uint8

const (
	// RC is a reliable connection, with every operation.
	RC QPType = iota
	// UC is a connection with SEND and WRITE, where a lost packet loses its message.
	UC
	// UD sends and receives single packets, to and from anyone.
	UD
	// XRCInitiator is the sending half of a reliable connection that can reach
	// many SRQs.
	XRCInitiator
	// XRCTarget is the receiving half.
	XRCTarget
)

var qpTypeTable = [...]struct {
	name            string
	service         wire.Service
	sends, receives bool
	accepts         uint32
}{
	RC:           {"RC", wire.RC, true, true, maps.AcceptsRequests | maps.AcceptsResponses},
	UC:           {"UC", wire.UC, true, true, maps.AcceptsRequests},
	UD:           {"UD", wire.UD, true, true, maps.AcceptsRequests},
	XRCInitiator: {"XRC initiator", wire.XRC, true, false, maps.AcceptsResponses},
	XRCTarget:    {"XRC target", wire.XRC, false, false, maps.AcceptsRequests},
}

func (t QPType) String() string {
	if int(t) >= len(qpTypeTable) {
		return "unknown type"
	}
	return qpTypeTable[t].name
}

const (
	defaultDepth   = 128
	defaultBuffers = 4
	defaultInline  = 64
)

// QPConfig describes a QP. What its type has no use for is ignored.
type QPConfig struct {
	Type           QPType
	SendCQ, RecvCQ *CQ
	// SRQ, if set, takes the place of the QP's own receive queue.
	SRQ *SRQ
	// Domain is for an XRCTarget.
	Domain *XRCDomain
	// SendDepth and RecvDepth default to 128, MaxBuffers to 4 and MaxInline to 64.
	SendDepth, RecvDepth, MaxBuffers, MaxInline int
	// Local is the address for Endpoint and Connect. It defaults to the device's first.
	Local netip.Addr
	// Standard offers the peer no Extensions, in Endpoint or through package cm.
	Standard bool
	// QKey is for Init and Activate on a UD QP.
	QKey QKey
}

// QP is a queue pair.
type QP struct {
	dev     *Device
	pd      *PD
	config  QPConfig
	service wire.Service
	index   int
	number  QPN
	// firstPSN is the one that Endpoint announces.
	firstPSN PSN
	// changing is held, before the device's lock, by calls that wait for the agent.
	changing sync.Mutex

	shared     *maps.QP
	generation uint32
	closed     bool
	attr       Attr
	pkey       PKey
	err        error
	resets     int
	paths      [2]*path
	current    uint32
	groups     []netip.Addr
	windows    int

	requester     requester.Requester
	storage       *storage
	sends         []send
	bindings      []Binding
	unpolled      int
	lastAnswer    mono.Time
	notifyDrained bool
	kept          []keptResponse

	pacing
	requestFrames, responseFrames largeFrames

	recv      *recvQueue
	answers   answer.Queue
	recentAck recentAck
	// executed counts the queued operations that have been taken from the inbox.
	executed uint32
	// broken stops later operations after one could not be executed. owesNAK keeps
	// the answers of a failed responder, which end in its NAK.
	broken, owesNAK   bool
	messageLost       bool
	congestionReports uint64

	requestLink, answerLink, retireLink queueLink
	peer                                *peerLoad
	owed                                int
	charged                             int
	flightEpoch                         uint64
	timerAt                             mono.Time
	timerIndex                          int
}

// normalize fills in defaults, and drops what the type has no use for.
func (c *QPConfig) normalize() error {
	if int(c.Type) >= len(qpTypeTable) {
		return errorf(ErrInvalid, "there is no QP type %d", c.Type)
	}
	c.SendDepth, c.RecvDepth = cmp.Or(c.SendDepth, defaultDepth), cmp.Or(c.RecvDepth, defaultDepth)
	c.MaxBuffers, c.MaxInline = cmp.Or(c.MaxBuffers, defaultBuffers), cmp.Or(c.MaxInline, defaultInline)
	c.Local = c.Local.Unmap().WithZone("")
	kind := &qpTypeTable[c.Type]
	if !kind.sends {
		c.SendCQ, c.SendDepth = nil, 0
	}
	if !kind.receives {
		c.RecvCQ, c.SRQ = nil, nil
	}
	if !kind.receives || c.SRQ != nil {
		c.RecvDepth = 0
	}
	if c.Type != XRCTarget {
		c.Domain = nil
	}
	return cmp.Or(
		within("a send depth", c.SendDepth, "MaxQueueDepth", MaxQueueDepth),
		within("a receive depth", c.RecvDepth, "MaxQueueDepth", MaxQueueDepth),
		within("a buffer count", c.MaxBuffers, "MaxBuffers", MaxBuffers),
		within("an inline size", c.MaxInline, "MaxInline", MaxInline),
	)
}

// check runs under the lock.
func (c *QPConfig) check(d *Device) error {
	kind := &qpTypeTable[c.Type]
	switch {
	case d.removed:
		return errRemoved
	case c.Type == XRCTarget && c.Domain == nil:
		return errorf(ErrInvalid, "an XRC target needs a Domain")
	case c.Type == XRCTarget:
		return c.Domain.check(d)
	case c.SRQ != nil && (c.SRQ.dev != d || c.SRQ.closed || c.SRQ.domain != nil):
		return errorf(ErrInvalid, "the SRQ must be an open one of this device, and not an XRC SRQ")
	case kind.receives:
		return cmp.Or(c.SendCQ.check(d, "SendCQ"), c.RecvCQ.check(d, "RecvCQ"))
	default:
		return c.SendCQ.check(d, "SendCQ")
	}
}

func (cq *CQ) check(d *Device, role string) error {
	if cq == nil || cq.dev != d || cq.closed {
		return errorf(ErrInvalid, "%s must be an open CQ of this device", role)
	}
	return nil
}

// NewQP returns a QP in the Reset state.
func (pd *PD) NewQP(config QPConfig) (*QP, error) {
	if err := config.normalize(); err != nil {
		return nil, err
	}
	d := pd.dev
	qp := &QP{
		dev: d, pd: pd, config: config, service: qpTypeTable[config.Type].service,
		firstPSN: PSN(random()) & wire.MaxPSN, requester: requester.New(config.SendDepth), timerAt: mono.Never,
	}
	qp.requestLink.qp, qp.answerLink.qp, qp.retireLink.qp = qp, qp, qp
	qp.storage = d.newStorage(shape{qp.requester.Slots(), config.RecvDepth, config.MaxBuffers, config.MaxInline})
	qp.sends = qp.storage.sends
	var ring *block
	if config.RecvDepth > 0 {
		var err error
		if ring, err = d.allocRing(config.RecvDepth); err != nil {
			return nil, err
		}
	}
	if err := qp.install(ring); err != nil {
		d.memory.release(ring)
		return nil, err
	}
	return qp, nil
}

// install gives the QP its number and its shared records.
func (qp *QP) install(ring *block) (err error) {
	d := qp.dev
	if err := d.enterOpen(&qp.pd.closed); err != nil {
		return err
	}
	defer d.mu.Unlock()
	if err := qp.config.check(d); err != nil {
		return err
	}
	if qp.index, err = d.qps.add(qp); err != nil {
		return err
	}
	qp.number, qp.shared = d.state.Slot.QPN(qp.index), &d.state.QPs[qp.index]
	d.timers = slices.Grow(d.timers, d.qps.used-len(d.timers))
	if ring != nil {
		qp.recv = &recvQueue{pd: qp.pd, shared: &d.state.RecvQueues[qp.index], maxBuffers: qp.config.MaxBuffers}
		*qp.recv.shared = maps.RecvQueue{Pd: qp.pd.id}
		qp.recv.addSlots(qp.storage.receives)
		qp.recv.resize(ring, qp.config.RecvDepth)
	}
	qp.newGeneration()
	qp.shared.Report = maps.Report{Exists: 1, Type: uint8(qp.config.Type)}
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

// newGeneration disowns whatever the inbox may yet say of this index.
func (qp *QP) newGeneration() {
	qp.shared.Generation++
	qp.generation = qp.shared.Generation
}

// Close destroys the QP and drops its work, with no completions. It leaves any
// multicast groups.
func (qp *QP) Close() error {
	qp.changing.Lock()
	defer qp.changing.Unlock()
	d := qp.dev
	if d.enterOpen(&qp.closed) != nil {
		return nil
	}
	qp.reset()
	d.timers.remove(qp)
	d.qps.remove(qp.index)
	if qp.recv != nil {
		d.memory.release(qp.recv.block)
	}
	qp.releaseStorage()
	for t := range eventNames {
		d.events.queue.Remove(Event{Type: t, QP: qp})
	}
	qp.hold(-1)
	qp.shared.Report.Exists = 0
	qp.closed = true
	d.leave()

	var err error
	for _, group := range qp.groups {
		err = errors.Join(err, d.control.Leave(group, qp.number))
	}
	return err
}

// Number returns the QP's number.
func (qp *QP) Number() QPN { return qp.number }

// PD returns the QP's protection domain.
func (qp *QP) PD() *PD { return qp.pd }

// Config returns what the QP was made with, defaults filled in.
func (qp *QP) Config() QPConfig { return qp.config }

// sending reports whether the requester runs.
func (qp *QP) sending() bool { return qp.attr.State == ReadyToSend || qp.attr.State == SendQueueDrain }

// responding reports whether XDP may be taking requests.
func (qp *QP) responding() bool { return qp.attr.State >= ReadyToReceive && qp.attr.State != Error }
