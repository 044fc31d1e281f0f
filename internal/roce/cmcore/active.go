package cmcore

import (
	"encoding/binary"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/roce/mad"
	"github.com/xroce/xroce/internal/roce/wire"
)

const (
	maxRedials = 8
	// staleDelay gives the peer time to end the connection that it found stale.
	staleDelay = 5 * time.Millisecond
)

func (m *Manager) connect(e *endpoint, c *Command) *Error {
	request := &mad.Message{
		Kind: mad.REQ, Service: e.binding.Space.Service(c.Peer.Port()), GUID: m.guid, Offer: c.Offer,
		LocalGID: c.Local, RemoteGID: c.Peer.Addr(),
		LocalTimeout: responseTimeout, RemoteTimeout: responseTimeout, MaxResends: maxResends,
	}
	datagram := c.Offer.Transport == mad.UD
	if datagram {
		request.Kind = mad.SIDRREQ
	}
	switch peer := c.Peer.Addr(); {
	case e.state != bound:
		return Errorf(unix.EINVAL, "the ID is already in use")
	case !m.device.Owns(c.Local) || !e.binding.wild() && !e.binding.covers(c.Local):
		return Errorf(unix.EADDRNOTAVAIL, "the ID is not bound to %s", c.Local)
	case !peer.IsValid() || peer.IsMulticast() || peer.Is4() != c.Local.Is4() || peer != peer.Unmap().WithZone(""):
		return Errorf(unix.EINVAL, "%s cannot connect to %s; give a host's address of the same IP version", c.Local, peer)
	case !datagram && !c.Offer.MTU.Valid():
		return Errorf(unix.EINVAL, "%d is not a path MTU; check the link's MTU", c.Offer.MTU)
	}
	if err := CheckPrivate(request.Kind, c.Private); err != nil {
		return err
	}
	if err := e.client.checkQP(c.Offer.QPN); err != nil && !datagram { // a lookup names no QP
		return err
	}
	header := mad.IPHeader{Source: netip.AddrPortFrom(c.Local, e.binding.Addr.Port()), Dest: c.Peer.Addr()}
	request.Private = header.Prepend(c.Private)
	e.route = Route{Local: c.Local, Peer: c.Peer.Addr(), TrafficClass: c.Offer.TrafficClass}
	e.state, e.datagram, e.qpn, e.terms = requestSent, datagram, c.Offer.QPN, c.Offer.Terms
	m.register(e)
	e.transaction = m.random.Uint64()
	m.sendWithRetries(e, request)
	return nil
}

func (m *Manager) onREP(e *endpoint, reply *mad.Message) {
	switch e.state {
	case requestSent:
	case replyReceived:
		m.sendMRA(e, mad.AboutREP)
		return
	case established, timeWait:
		if e.last != nil && (e.last.Kind == mad.RTU || e.last.Kind == mad.REJ) {
			m.repeat(e, e.last)
		}
		return
	default:
		return
	}
	offer := reply.Offer
	if offer.Terms = e.terms; e.terms.Transport == mad.XRC {
		offer.QPN = reply.EECN
	}
	e.state, e.peerID, e.peerKnown = replyReceived, reply.LocalID, true
	if !m.claimPeerQP(e, peerQP{e.route.Peer, reply.GUID, offer.QPN}) {
		// The peer has reused a QP of a connection that it never ended.
		m.send(e, &mad.Message{Kind: mad.REJ, Subject: mad.AboutREP, Reason: mad.Stale})
		if !m.redial(e, mad.Stale) {
			m.finish(e, Event{Type: Rejected, Reason: mad.Stale})
		}
		return
	}
	m.awaitClient(e)
	e.notify(Event{Type: Replied, Offer: offer, Private: reply.Private, Memo: e.memo()})
}

func (m *Manager) onSIDRREP(e *endpoint, reply *mad.Message) {
	if e.state != requestSent {
		return
	}
	event := Event{Type: Rejected, Status: reply.Status, Private: reply.Private}
	switch reply.Status {
	case mad.SIDRSuccess:
		event.Type, event.Offer = Replied, reply.Offer
	case mad.SIDRNoListener:
		event.Reason = mad.NoListener
	case mad.SIDRRejected:
		event.Reason = mad.ByApplication
	default:
		event.Reason = mad.Unsupported
	}
	m.finish(e, event)
}

func (m *Manager) onREJ(from Route, rejection *mad.Message) {
	e := m.byID[rejection.RemoteID]
	// A peer that gives up before any answer has only its own ID and GUID to go by.
	if rejection.Reason == mad.TimedOut && e == nil && len(rejection.Info) >= 8 {
		e = m.byRequest[requestKey{peer: from.Peer, guid: mad.GUID(binary.BigEndian.Uint64(rejection.Info)), id: rejection.LocalID}]
	}
	if e == nil || e.datagram || e.route.Peer != from.Peer || e.peerKnown && rejection.LocalID != 0 && rejection.LocalID != e.peerID {
		return
	}
	switch e.state {
	case requestSent, replyReceived, requestReceived, replySent:
		if e.state != requestSent || !m.redial(e, rejection.Reason) {
			m.finish(e, Event{Type: Rejected, Reason: rejection.Reason, Private: rejection.Private})
		}
	case early:
		m.dropEarly(e)
	case established, disconnectSent:
		// The peer never saw the RTU, and has given up.
		m.finish(e, Event{Type: Disconnected})
	default:
	}
}

// redial asks again as a new connection (IBA 12.9.8.7), if that can cure the reason
// for a rejection.
func (m *Manager) redial(e *endpoint, reason mad.Reason) bool {
	request := *e.last
	var delay time.Duration
	switch {
	case e.redials == maxRedials:
		return false
	case reason == mad.Stale:
		delay = staleDelay << e.redials
	case reason == mad.BadMTU && request.MTU > wire.MinMTU:
		request.MTU /= 2
	case reason == mad.VendorOptionDenied && request.ECE != mad.ECE{}:
		request.ECE = mad.ECE{}
	default:
		return false
	}
	e.redials++
	e.state, e.terms, e.peerID, e.peerKnown, e.transaction = requestSent, request.Terms, 0, false, m.random.Uint64()
	m.register(e)
	m.sendWithRetriesAfter(e, &request, delay)
	return true
}
