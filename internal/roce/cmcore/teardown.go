package cmcore

import (
	"encoding/binary"
	"time"

	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce/mad"
)

const (
	// Time-wait (IBA 12.9.8.4) lasts two ACK timeouts, within these bounds.
	minTimeWait = 500 * time.Millisecond
	maxTimeWait = 5 * time.Second
	// MaxTimeWait is how many connections may be in time-wait. Further ones skip it.
	MaxTimeWait = 1 << 14
)

// disconnect ends a connection from this side, or agrees to the peer's ending it.
func (m *Manager) disconnect(e *endpoint) {
	switch e.state {
	case replyReceived:
		m.abandon(e, mad.ByApplication, nil, Event{Type: Disconnected})
	case replySent, established:
		e.state, e.opened, e.transaction = disconnectSent, true, m.random.Uint64()
		e.leaveBacklog()
		// The QP may be used again before the peer has answered.
		m.releasePeerQP(e)
		m.sendWithRetries(e, &mad.Message{Kind: mad.DREQ, Offer: mad.Offer{QPN: e.peerQP.qpn}})
	case disconnectReceived:
		m.finishWith(e, &mad.Message{Kind: mad.DREP}, Event{})
	default:
	}
}

func (m *Manager) onDREQ(e *endpoint, request *mad.Message) {
	if e.state < timeWait && request.QPN != e.qpn {
		return
	}
	switch e.state {
	case replySent, replyReceived, established:
		// The peer can only disconnect what it took to be established.
		if e.state == replySent {
			m.establish(e)
		}
		e.state, e.opened, e.transaction = disconnectReceived, true, request.Transaction
		m.releasePeerQP(e)
		m.awaitClient(e)
		e.notify(Event{Type: Disconnected})
	case disconnectSent:
		e.transaction = request.Transaction
		m.finishWith(e, &mad.Message{Kind: mad.DREP}, Event{Type: Disconnected})
	case disconnectReceived:
		m.sendMRA(e, mad.AboutOther)
	case timeWait:
		m.onStray(e.route, request)
	default:
	}
}

// abandon ends a handshake, and tells the peer why.
func (m *Manager) abandon(e *endpoint, reason mad.Reason, private []byte, event Event) {
	subject := mad.AboutOther
	switch {
	case e.state == requestReceived:
		subject = mad.AboutREQ
	case e.state == replyReceived:
		subject = mad.AboutREP
	case e.datagram: // a lookup cannot be withdrawn
		m.finish(e, event)
		return
	}
	message := refusal(e.datagram, subject, reason)
	message.Private = private
	if reason == mad.TimedOut && !e.datagram {
		message.Info = binary.BigEndian.AppendUint64(nil, uint64(m.guid))
	}
	m.finishWith(e, message, event)
}

// finishWith is finish with a last message to the peer, which duplicates draw again.
func (m *Manager) finishWith(e *endpoint, message *mad.Message, event Event) {
	m.send(e, message)
	m.enterTimeWait(e, message, event)
}

// finish starts time-wait, and gives the client the event unless it is zero.
func (m *Manager) finish(e *endpoint, event Event) { m.enterTimeWait(e, nil, event) }

func (m *Manager) enterTimeWait(e *endpoint, last *mad.Message, event Event) {
	// A request that ends unanswered takes room until the client has seen to it.
	if e.state != requestReceived || event.Type == 0 {
		e.leaveBacklog()
	}
	e.state, e.last = timeWait, last
	m.removePeerPort(e)
	m.releasePeerQP(e)
	if e.client == nil {
		m.uncount(e)
	}
	if event.Type != 0 {
		e.notify(event)
	}
	if m.stats.TimeWait++; m.stats.TimeWait > MaxTimeWait {
		m.leaveTimeWait(e)
		return
	}
	m.timers.set(e, m.now.Add(min(max(2*rdma.Timeout(min(e.terms.ACKTimeout, 31)), minTimeWait), maxTimeWait)))
}

func (m *Manager) leaveTimeWait(e *endpoint) {
	m.stats.TimeWait--
	m.timers.cancel(e)
	e.state, e.last = finished, nil
	delete(m.byID, e.id)
	delete(m.byRequest, e.request)
	if e.opened {
		e.notify(Event{Type: TimeWaitOver})
	}
}
