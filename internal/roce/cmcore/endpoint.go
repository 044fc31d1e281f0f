package cmcore

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/mad"
	"github.com/xroce/xroce/internal/roce/wire"
)

type state uint8

const (
	bound state = iota
	listening
	// early is a request, kept in last, that waits for a listener.
	early
	requestSent
	replyReceived
	requestReceived
	replySent
	established
	disconnectSent
	disconnectReceived
	timeWait
	finished
)

// An endpoint is an ID. It outlives its client's Close while it still has
// something to say to the peer.
type endpoint struct {
	client *Client // nil once closed
	handle Handle
	user   uint32
	// counted is set while it counts against its user's limit.
	counted bool
	state   state

	binding Binding // zero for a request
	// A listener's pending are its requests that are not yet established.
	backlog, pending int
	listener         *endpoint

	route       Route
	datagram    bool
	id, peerID  mad.CommID
	peerKnown   bool
	request     requestKey
	peerQP      peerQP
	qpn         wire.QPN
	terms       mad.Terms
	service     mad.Service
	transaction uint64
	peerPort    peerPort
	// opened is set once there has been a connection whose time-wait is news.
	opened bool
	// redials counts the REQs that were rejected for a reason that can be put right.
	redials int

	// last is what a timer or a duplicate has sent again.
	last *mad.Message
	timer
}

// timer is an endpoint's place among the deadlines.
type timer struct {
	due, giveUp mono.Time
	resends     int
	// extended is set once an MRA has put giveUp off.
	extended bool
	position int // in the heap, counting from 1
}

func (m *Manager) newEndpoint(c *Client, handle Handle) (*endpoint, *Error) {
	if m.users[c.User] >= MaxUserIDs {
		return nil, Errorf(unix.ENOMEM, "user %d has %d connections and ports on the device, which is the limit; close some", c.User, MaxUserIDs)
	}
	if c.ids == nil {
		c.ids = map[Handle]*endpoint{}
	}
	e := &endpoint{client: c, handle: handle, user: c.User, counted: true}
	c.ids[handle] = e
	m.users[c.User]++
	return e, nil
}

func (m *Manager) uncount(e *endpoint) {
	if !e.counted {
		return
	}
	e.counted = false
	if m.users[e.user]--; m.users[e.user] == 0 {
		delete(m.users, e.user)
	}
}

// register gives an endpoint a fresh communication ID.
func (m *Manager) register(e *endpoint) {
	if m.byID[e.id] == e {
		delete(m.byID, e.id)
	}
	for e.id = 0; e.id == 0 || m.byID[e.id] != nil; {
		e.id = mad.CommID(m.random.Uint32())
	}
	m.byID[e.id] = e
}

func (e *endpoint) notify(event Event) {
	if e.client != nil {
		event.ID = e.handle
		e.client.Notify(event)
	}
}

func (e *endpoint) leaveBacklog() {
	if e.listener != nil {
		e.listener.pending--
		e.listener = nil
	}
}

func (c *Client) checkQP(qpn wire.QPN) *Error {
	if !c.OwnsQP(qpn) {
		return Errorf(unix.EPERM, "QP %#x is not in a context that this process has on the device; make the QP there", uint32(qpn))
	}
	return nil
}

// send addresses a message to the endpoint's peer and sends it.
func (m *Manager) send(e *endpoint, message *mad.Message) {
	m.device.Send(e.route, e.address(message), false)
}

func (e *endpoint) address(message *mad.Message) *mad.Message {
	message.Transaction, message.LocalID, message.RemoteID = e.transaction, e.id, e.peerID
	if message.Kind == mad.SIDRREP {
		message.LocalID, message.Service = e.peerID, e.service
	}
	return message
}

// repeat answers a duplicate, if the rate allows.
func (m *Manager) repeat(e *endpoint, message *mad.Message) {
	if m.mayAnswer() {
		m.send(e, message)
	}
}

// claimPeerQP records the peer's QP, unless an older connection has it. The peer
// has then forgotten that one, so it is ended as stale (IBA 12.9.8.3.1) and the QP is
// free for a new attempt.
func (m *Manager) claimPeerQP(e *endpoint, qp peerQP) bool {
	if m.endStale(qp) {
		return false
	}
	e.peerQP, m.byPeerQP[qp] = qp, e
	return true
}

func (m *Manager) endStale(qp peerQP) bool {
	old := m.byPeerQP[qp]
	if old == nil {
		return false
	}
	m.releasePeerQP(old)
	switch old.state {
	case established:
		m.disconnect(old)
	case requestReceived, replySent, replyReceived:
		m.abandon(old, mad.Stale, nil, Event{Type: Rejected, Reason: mad.Stale})
	default:
	}
	return true
}

func (m *Manager) releasePeerQP(e *endpoint) {
	if m.byPeerQP[e.peerQP] == e {
		delete(m.byPeerQP, e.peerQP)
	}
}

func (m *Manager) close(e *endpoint) {
	delete(e.client.ids, e.handle)
	e.client = nil
	e.leaveBacklog()
	m.unbind(e)
	switch e.state {
	case requestSent:
		m.abandon(e, mad.TimedOut, nil, Event{})
	case requestReceived, replySent, replyReceived:
		m.abandon(e, mad.ByApplication, nil, Event{})
	case established, disconnectReceived:
		m.disconnect(e)
	case disconnectSent:
	default:
		m.uncount(e)
	}
}

// covers reports whether a binding takes requests to an address.
func (b Binding) covers(addr netip.Addr) bool {
	own := b.Addr.Addr()
	if !b.wild() {
		return own == addr
	}
	return own.Is4() == addr.Is4() || own == netip.IPv6Unspecified() && !b.V6Only
}

func (b Binding) wild() bool { return b.Addr.Addr().IsUnspecified() || b.Addr.Addr().IsLoopback() }
