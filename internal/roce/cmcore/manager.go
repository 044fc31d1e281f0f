package cmcore

import (
	"math/rand/v2"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/mad"
	"github.com/xroce/xroce/internal/roce/wire"
)

// Route is the way that a message came or goes, as this end sees it.
type Route struct {
	Local, Peer  netip.Addr
	TrafficClass uint8
}

// Device is what a Manager needs of its surroundings. No method may block or
// call the Manager.
type Device interface {
	// Send transmits a message, or loses it. One that is lowPriority answers a stray message,
	// and is the first to be dropped.
	Send(route Route, message *mad.Message, lowPriority bool)
	// Owns reports whether an address is the device's.
	Owns(addr netip.Addr) bool
	// MTU returns the largest path MTU.
	MTU() wire.MTU
}

// Client is one session of an application. Its functions follow the rules of Device.
type Client struct {
	// User 0 may bind the ports below 1024.
	User   uint32
	OwnsQP func(wire.QPN) bool
	Notify func(Event)

	ids         map[Handle]*endpoint
	lastRequest Handle
}

// Stats counts what a Manager holds, and what it has refused.
type Stats struct {
	// IDs counts those of clients, and those that are still disconnecting.
	IDs, Ports, Connections, TimeWait int
	// Resent counts messages sent again for want of an answer, Throttled those that
	// went unanswered to bound the rate, and Deferred the requests that found no room.
	Resent, Throttled, Deferred uint64
}

// MaxUserIDs is how many IDs a user may have on one device.
const MaxUserIDs = 1 << 17

// Manager is the connection manager of one device. It is not safe for concurrent use.
type Manager struct {
	device Device
	guid   mad.GUID
	random *rand.Rand
	now    mono.Time

	ports map[mad.Service][]*endpoint
	users map[uint32]int
	// A connection is found by this end's ID and, for duplicates and stale ones, by
	// the ID of the peer's request and by the peer's QP.
	byID      map[mad.CommID]*endpoint
	byRequest map[requestKey]*endpoint
	byPeerQP  map[peerQP]*endpoint
	timers    timers
	peerPorts map[peerPort]int
	early     []*endpoint

	answers, admissions bucket
	stats               Stats
}

// The keys hold the peer's address, so that one host cannot speak for another's GUID.
type (
	requestKey struct {
		peer     netip.Addr
		guid     mad.GUID
		id       mad.CommID
		datagram bool
	}
	peerQP struct {
		peer netip.Addr
		guid mad.GUID
		qpn  wire.QPN
	}
)

// New returns a Manager with no clients. Peers must not be able to predict random.
func New(device Device, guid mad.GUID, random rand.Source) *Manager {
	return &Manager{
		device: device, guid: guid, random: rand.New(random),
		ports: map[mad.Service][]*endpoint{}, users: map[uint32]int{}, peerPorts: map[peerPort]int{},
		byID: map[mad.CommID]*endpoint{}, byRequest: map[requestKey]*endpoint{}, byPeerQP: map[peerQP]*endpoint{},
		answers:    bucket{rate: answerRate, burst: answerBurst},
		admissions: bucket{rate: admissionRate, burst: maxBacklog},
	}
}

// Stats returns the present counts.
func (m *Manager) Stats() Stats {
	stats := m.stats
	stats.Ports, stats.Connections = len(m.ports), len(m.byID)-stats.TimeWait
	for _, count := range m.users {
		stats.IDs += count
	}
	return stats
}

// Do runs a client's command. For Bind it returns the port.
func (m *Manager) Do(now mono.Time, c *Client, command Command) (uint16, *Error) {
	m.now = now
	e := c.ids[command.ID]
	switch {
	case command.Op == Bind:
		return m.bind(c, command.ID, command.Binding)
	case command.Op == Restore:
		return 0, m.restore(c, &command)
	case e == nil && (command.Op == Disconnect || command.Op == Close):
		return 0, nil // it ended under an earlier Manager
	case e == nil:
		return 0, Errorf(unix.EINVAL, "there is no ID %d", command.ID)
	}
	var err *Error
	switch command.Op {
	case Listen:
		err = m.listen(e, command.Backlog)
	case Connect:
		err = m.connect(e, &command)
	case Accept:
		err = m.accept(e, &command)
	case Reject:
		err = m.reject(e, command.Reason, command.Private)
	case Establish:
		m.establish(e)
	case Disconnect:
		m.disconnect(e)
	case Close:
		m.close(e)
	default:
		err = Errorf(unix.EOPNOTSUPP, "there is no operation %d", command.Op)
	}
	return 0, err
}

// Drop closes every ID of a client that has gone.
func (m *Manager) Drop(now mono.Time, c *Client) {
	m.now = now
	for _, e := range c.ids {
		m.close(e)
	}
}

// Receive handles a message from the network.
func (m *Manager) Receive(now mono.Time, from Route, message *mad.Message) {
	m.now = now
	switch message.Kind {
	case mad.REQ, mad.SIDRREQ:
		m.onRequest(from, message)
		return
	case mad.REJ:
		m.onREJ(from, message)
		return
	case mad.SIDRREP:
		message.RemoteID = message.LocalID // it echoes the ID of this end's request
	default:
	}
	e := m.find(from, message)
	if e == nil {
		m.onStray(from, message)
		return
	}
	switch message.Kind {
	case mad.REP:
		m.onREP(e, message)
	case mad.SIDRREP:
		m.onSIDRREP(e, message)
	case mad.MRA:
		m.onMRA(e, message)
	case mad.RTU:
		if e.state == replySent {
			m.establish(e)
		}
	case mad.DREQ:
		m.onDREQ(e, message)
	case mad.DREP:
		if e.state == disconnectSent {
			m.finish(e, Event{Type: Disconnected})
		}
	case mad.LAP:
		m.answer(from, message, &mad.Message{Kind: mad.APR, Status: mad.APRUnsupported})
	default:
	}
}

// find returns the connection that a message belongs to.
func (m *Manager) find(from Route, message *mad.Message) *endpoint {
	e := m.byID[message.RemoteID]
	if e == nil || e.route.Peer != from.Peer || e.datagram != (message.Kind == mad.SIDRREP) {
		return nil
	}
	if e.peerKnown && e.peerID != message.LocalID {
		return nil
	}
	return e
}

// onStray answers a message for a connection that does not exist.
func (m *Manager) onStray(from Route, message *mad.Message) {
	switch message.Kind {
	case mad.DREQ:
		m.answer(from, message, &mad.Message{Kind: mad.DREP})
	case mad.REP:
		m.answer(from, message, &mad.Message{Kind: mad.REJ, Subject: mad.AboutREP, Reason: mad.BadCommID})
	default:
	}
}

// answer replies to a message that changed no state, if the rate allows.
func (m *Manager) answer(from Route, to, reply *mad.Message) {
	reply.Transaction, reply.LocalID, reply.RemoteID = to.Transaction, to.RemoteID, to.LocalID
	if reply.Kind == mad.SIDRREP {
		reply.LocalID, reply.Service = to.LocalID, to.Service
	}
	if m.mayAnswer() {
		m.device.Send(from, reply, true)
	}
}

// MayAnswer counts an answer of the caller's own against the rate of those to strangers.
func (m *Manager) MayAnswer(now mono.Time) bool {
	m.now = now
	return m.mayAnswer()
}

func (m *Manager) mayAnswer() bool {
	if m.answers.take(m.now) {
		return true
	}
	m.stats.Throttled++
	return false
}
