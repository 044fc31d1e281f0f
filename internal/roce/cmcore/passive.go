package cmcore

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/roce/mad"
)

// ackDelay is how long this end may take to acknowledge, as Soft-RoCE also says: 134 ms
// (IBA 12.7.33).
const ackDelay = 15

// onRequest handles a REQ or a SIDR_REQ.
func (m *Manager) onRequest(from Route, request *mad.Message) {
	datagram := request.Kind == mad.SIDRREQ
	key := requestKey{from.Peer, request.GUID, request.LocalID, datagram}
	if e := m.byRequest[key]; e != nil {
		m.onDuplicate(e)
		return
	}
	listener := m.findListener(request.Service, from, datagram)
	header, private, valid := mad.CutIPHeader(request.Private)
	qp := peerQP{from.Peer, request.GUID, request.QPN}
	var reason mad.Reason
	switch {
	case listener == nil && valid && m.holdEarly(from, key, request):
		return
	case listener == nil || !valid:
		reason = mad.NoListener
	case datagram:
		request.Transport = mad.UD
	case request.LocalGID != from.Peer || request.RemoteGID != from.Local:
		reason = mad.BadGID
	case request.Transport == mad.RD:
		reason = mad.BadTransport
	case request.MTU == 0 || request.MTU > m.device.MTU():
		reason = mad.BadMTU
	case m.endStale(qp):
		reason = mad.Stale
	}
	if reason != 0 {
		m.answer(from, request, refusal(datagram, mad.AboutREQ, reason))
		return
	}
	e := m.admit(listener)
	if e == nil {
		m.stats.Deferred++ // the peer sends it again
		return
	}
	from.TrafficClass = request.TrafficClass
	e.route, e.datagram, e.terms, e.service = from, datagram, request.Terms, request.Service
	e.peerID, e.peerKnown, e.transaction = request.LocalID, true, request.Transaction
	e.request, m.byRequest[key] = key, e
	if !datagram {
		m.claimPeerQP(e, qp)
	}
	m.register(e)
	m.awaitClient(e)
	e.notify(Event{
		Type: Requested, Listener: listener.handle, Offer: request.Offer, Private: private, Memo: e.memo(),
		Local: netip.AddrPortFrom(from.Local, request.Service.Port()), Peer: netip.AddrPortFrom(from.Peer, header.Source.Port()),
	})
}

// admit returns an endpoint for a new request, if there is room for one.
func (m *Manager) admit(listener *endpoint) *endpoint {
	if listener.pending >= listener.backlog || !m.admissions.take(m.now) {
		return nil
	}
	c := listener.client
	// The clock keeps it apart from the handles that an earlier Manager gave out.
	c.lastRequest = max(c.lastRequest, 2*Handle(m.now)) + 2
	if c.ids[c.lastRequest] != nil {
		return nil
	}
	e, err := m.newEndpoint(c, c.lastRequest)
	if err == nil {
		e.state, e.listener = requestReceived, listener
		listener.pending++
	}
	return e
}

func (m *Manager) onDuplicate(e *endpoint) {
	switch {
	case e.state == requestReceived && !e.datagram:
		m.sendMRA(e, mad.AboutREQ)
	case e.last != nil && (e.last.Kind == mad.REP || e.last.Kind == mad.REJ || e.last.Kind == mad.SIDRREP):
		m.repeat(e, e.last)
	}
}

func refusal(datagram bool, subject mad.Subject, reason mad.Reason) *mad.Message {
	switch {
	case !datagram:
		return &mad.Message{Kind: mad.REJ, Subject: subject, Reason: reason}
	case reason == mad.NoListener:
		return &mad.Message{Kind: mad.SIDRREP, Status: mad.SIDRNoListener}
	default:
		return &mad.Message{Kind: mad.SIDRREP, Status: mad.SIDRRejected}
	}
}

func (m *Manager) accept(e *endpoint, c *Command) *Error {
	if e.state >= timeWait {
		return nil // the peer gave up first, and the client is about to hear of it
	}
	if e.state != requestReceived {
		return Errorf(unix.EINVAL, "the ID has no request to accept")
	}
	reply := &mad.Message{Kind: mad.REP, GUID: m.guid, Offer: c.Offer, ACKDelay: ackDelay, Private: c.Private}
	if e.datagram {
		reply.Kind = mad.SIDRREP
	}
	if err := CheckPrivate(reply.Kind, c.Private); err != nil {
		return err
	}
	if err := e.client.checkQP(c.Offer.QPN); err != nil {
		return err
	}
	if e.datagram {
		m.finishWith(e, reply, Event{})
		return nil
	}
	if e.terms.Transport == mad.XRC {
		reply.QPN, reply.EECN, reply.SRQ = 0, reply.QPN, true
	}
	e.state, e.qpn = replySent, c.Offer.QPN
	m.addPeerPort(e)
	m.sendWithRetries(e, reply)
	return nil
}

func (m *Manager) reject(e *endpoint, reason mad.Reason, private []byte) *Error {
	if e.state >= timeWait {
		return nil
	}
	if e.state != requestReceived && e.state != replyReceived {
		return Errorf(unix.EINVAL, "the ID has no request or reply to reject")
	}
	if reason != mad.VendorOptionDenied {
		reason = mad.ByApplication
	}
	if err := CheckPrivate(refusal(e.datagram, 0, reason).Kind, private); err != nil {
		return err
	}
	m.abandon(e, reason, private, Event{})
	return nil
}

// establish completes a handshake. If the connection has moved on, an event has said so.
func (m *Manager) establish(e *endpoint) {
	switch e.state {
	case replyReceived:
		e.last = &mad.Message{Kind: mad.RTU}
		m.send(e, e.last)
	case replySent:
		e.last = nil
		e.notify(Event{Type: Established})
	default:
		return
	}
	e.state, e.opened = established, true
	e.leaveBacklog()
	m.timers.cancel(e)
}
