package cm

import (
	"cmp"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/iwarp"
	"github.com/xroce/xroce/internal/roce/cmcore"
	"github.com/xroce/xroce/internal/roce/mad"
	"github.com/xroce/xroce/verbs"
)

// Params is what an end says when it connects or accepts: rdma_conn_param.
type Params struct {
	// PrivateData holds up to 56 bytes in Connect and 196 in Accept; for UD, 180 and
	// 136. It arrives padded with zeros to that length.
	PrivateData []byte
	// The READs and atomics that this end serves and issues at once, or MaxDepth.
	ResponderResources, InitiatorDepth uint8
	// Retries serves both ends, and Accept ignores it. RNRRetries is for the peer's
	// QP. Both go up to 7, which for RNRRetries means for ever.
	Retries, RNRRetries uint8
	FlowControl         bool
	// SRQ and QPN describe the QP if the ID has none. It must be this process's.
	SRQ bool
	QPN verbs.QPN
	// QKey is that of a UD QP, with 0 for the constant QKey.
	QKey verbs.QKey
}

// MaxDepth asks for as many READs and atomics as the two ends allow.
const MaxDepth = 0xff

const (
	maxReads   = uint8(min(verbs.MaxReads, MaxDepth))
	maxRetries = 7
)

// defaultParams stands for nil Params.
var defaultParams = Params{
	ResponderResources: MaxDepth, InitiatorDepth: MaxDepth, Retries: maxRetries, RNRRetries: maxRetries, FlowControl: true,
}

func paramsOf(offer mad.Offer, private []byte) Params {
	return Params{
		PrivateData: private, ResponderResources: offer.InitiatorDepth, InitiatorDepth: offer.ResponderResources,
		Retries: offer.Retries, RNRRetries: offer.RNRRetries, FlowControl: offer.FlowControl,
		SRQ: offer.SRQ, QPN: offer.QPN, QKey: offer.QKey,
	}
}

func (id *ID) datagram() bool { return id.qpType == verbs.UD }

// checkPrivate checks private data against the message that will carry it.
func (id *ID) checkPrivate(connection, datagram mad.Kind, private []byte) error {
	if id.host.iwarp != nil {
		return checkMPAPrivate(private)
	}
	if id.datagram() {
		connection = datagram
	}
	if err := cmcore.CheckPrivate(connection, private); err != nil {
		return err
	}
	return nil
}

// makeOffer fills in id.ours, whose depths so far are the most that they can be.
func (id *ID) makeOffer(p *Params) error {
	for _, depth := range []uint8{p.ResponderResources, p.InitiatorDepth} {
		if depth > maxReads && depth != MaxDepth {
			return fail(unix.EINVAL, "a READ depth of %d is more than the device's %d", depth, maxReads)
		}
	}
	o := &id.ours
	o.QPN, o.SRQ = p.QPN, p.SRQ
	if id.qp != nil {
		o.QPN, o.SRQ = id.qp.Number(), id.qp.Config().SRQ != nil
	}
	if p.ResponderResources != MaxDepth {
		o.ResponderResources = p.ResponderResources
	}
	o.InitiatorDepth = min(o.InitiatorDepth, p.InitiatorDepth)
	o.RNRRetries, o.FlowControl = min(p.RNRRetries, maxRetries), p.FlowControl
	o.ECE = id.offeredECE()
	if id.datagram() {
		o.QKey = cmp.Or(p.QKey, QKey)
	}
	if id.host.iwarp != nil {
		o.TrafficClass = id.options.trafficClass.value
		return iwarp.CheckIdle(o.QPN)
	}
	return nil
}

// Connect asks the peer for a connection; nil asks for the most of everything.
// It ends in EventEstablished (EventConnectResponse if the ID has no QP),
// EventRejected, EventUnreachable or EventConnectError. For UD it only looks up
// the peer's QP, and ends in EventEstablished or EventUnreachable.
func (id *ID) Connect(params *Params) error {
	params = cmp.Or(params, &defaultParams)
	id.mu.Lock()
	defer id.mu.Unlock()
	if err := cmp.Or(id.expect("connect", routeResolved), id.checkPrivate(mad.REQ, mad.SIDRREQ, params.PrivateData)); err != nil {
		return err
	}
	o := &id.ours
	o.ResponderResources, o.InitiatorDepth = maxReads, maxReads
	if err := id.makeOffer(params); err != nil {
		return err
	}
	o.Transport, o.Retries = transports[id.qpType], min(params.Retries, maxRetries)
	o.ACKTimeout, o.TrafficClass, o.HopLimit = id.options.ackTimeout.or(defaultACKTimeout), id.options.trafficClass.value, hopLimit
	id.state = connecting
	return id.tell(cmcore.Command{Op: cmcore.Connect, Local: id.local.Addr(), Peer: id.peer, Offer: *o, Private: params.PrivateData})
}

func (id *ID) tell(command cmcore.Command) error {
	command.ID = id.handle
	return id.device.tell(command)
}

// takeReply acts on a REP or SIDR_REP, and turns its event into the outcome.
func (id *ID) takeReply(e *Event) {
	if id.state == failed { // the agent has stopped since
		e.Type, e.Err = EventConnectError, id.device.lostError()
		return
	}
	id.theirs, id.heard, id.state = e.news.Offer, true, replied
	if id.datagram() {
		id.state, e.Type, e.Path = connected, EventEstablished, id.path()
		return
	}
	id.ours.MTU = id.theirs.MTU // the agent lowers it for a peer that asks
	id.ours.InitiatorDepth = min(id.ours.InitiatorDepth, id.theirs.ResponderResources)
	id.ours.ResponderResources = min(id.theirs.InitiatorDepth, maxReads)
	if id.qp == nil {
		return
	}
	if e.Err = id.startQP(); e.Err != nil {
		id.state, e.Type = failed, EventConnectError
		id.stopQP()
		_ = id.tell(cmcore.Command{Op: cmcore.Reject}) // the first error says more
		return
	}
	id.state, e.Type = connected, EventEstablished
	if e.Err = id.tell(cmcore.Command{Op: cmcore.Establish}); e.Err != nil {
		e.Type = EventConnectError
	}
}

// Accept answers a request; nil grants what it asks for. The ID's QP is ready to
// send on return, and EventEstablished follows when the peer confirms. For UD no
// event follows.
func (id *ID) Accept(params *Params) error {
	params = cmp.Or(params, &defaultParams)
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.state == replied { // as programs did before librdmacm had rdma_establish
		return id.establish()
	}
	if err := cmp.Or(id.expect("accept", requested), id.checkPrivate(mad.REP, mad.SIDRREP, params.PrivateData)); err != nil {
		return err
	}
	if err := id.makeOffer(params); err != nil {
		return err
	}
	if id.qp != nil && !id.datagram() && id.host.iwarp == nil {
		if err := id.startQP(); err != nil {
			return err
		}
	}
	id.state = accepted
	return id.tell(cmcore.Command{Op: cmcore.Accept, Offer: id.ours, Private: params.PrivateData})
}

// Reject refuses a request, or the reply in an EventConnectResponse, with up to 148
// bytes of private data (136 for UD). The reason is ByApplication or VendorOptionDenied.
func (id *ID) Reject(reason Reason, privateData []byte) error {
	id.mu.Lock()
	defer id.mu.Unlock()
	if err := cmp.Or(id.expect("reject", requested, replied), id.checkPrivate(mad.REJ, mad.SIDRREP, privateData)); err != nil {
		return err
	}
	id.state = failed
	return id.tell(cmcore.Command{Op: cmcore.Reject, Reason: reason, Private: privateData})
}

// Establish confirms an EventConnectResponse, once the program has made its own QP
// ready. No event follows at this end.
func (id *ID) Establish() error {
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.host.iwarp != nil && id.state == connected { // MPA has nothing to confirm
		return nil
	}
	if err := id.expect("establish", replied); err != nil {
		return err
	}
	return id.establish()
}

func (id *ID) establish() error {
	id.state = connected
	return id.tell(cmcore.Command{Op: cmcore.Establish})
}

// Notify says that data has arrived on an accepted connection, which stands in for
// the peer's confirmation (IBA 12.9.7): rdma_notify. An ID with a QP finds that out by itself.
func (id *ID) Notify() error {
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.state == connected {
		return fail(unix.EISCONN, "the connection is already established")
	}
	if err := id.expect("notify", accepted); err != nil {
		return err
	}
	return id.tell(cmcore.Command{Op: cmcore.Establish})
}

func (id *ID) confirmByData() {
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.state != accepted || id.qp == nil {
		return
	}
	if info, err := id.qp.Query(); err == nil && info.Requests > 0 {
		_ = id.tell(cmcore.Command{Op: cmcore.Establish}) // a lost agent makes an event of its own
	}
}

// Disconnect moves the QP to Error, which flushes its work, and tells the peer.
// Each end gets EventDisconnected, and the one that is told answers with a
// Disconnect or Close of its own. EventTimeWaitExit comes last.
func (id *ID) Disconnect() error {
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.datagram() {
		return fail(unix.EINVAL, "a UD ID has no connection to end; close it")
	}
	if err := id.expect("disconnect", replied, accepted, connected, failed); err != nil {
		return err
	}
	id.stopQP()
	id.disconnecting = true
	if id.tell(cmcore.Command{Op: cmcore.Disconnect}) != nil {
		id.disconnectAlone()
	}
	return nil
}
