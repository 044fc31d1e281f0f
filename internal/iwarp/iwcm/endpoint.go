// Package iwcm is iWARP's connection manager. It sets up a TCP connection, runs MPA's
// start-up on it, and hands it to a QP. It lives in the program, and needs no agent.
package iwcm

import (
	"cmp"
	"net/netip"
	"sync"
	"time"

	"github.com/xroce/xroce/internal/iwarp"
	"github.com/xroce/xroce/internal/iwarp/wire"
	"github.com/xroce/xroce/internal/namespace"
)

// defaultPatience outlasts several of TCP's retransmissions.
const defaultPatience = 30 * time.Second

// Manager is what a program's endpoints share.
type Manager struct {
	Namespace *namespace.Handle
	// NoCRC leaves it to the peer to ask for the CRC.
	NoCRC bool
	// Patience, if set, is how long a peer that owes something may be silent.
	Patience time.Duration

	workers   sync.WaitGroup
	listeners listeners
}

func (m *Manager) patience() time.Duration { return cmp.Or(m.Patience, defaultPatience) }

// Wait returns when nothing runs any more for endpoints, which must all have been closed.
func (m *Manager) Wait() {
	m.listeners.releaseAll()
	m.workers.Wait()
}

// EventType is the kind of an Event.
type EventType uint8

// The events. An endpoint has Established and then Disconnected, or one of the others.
const (
	Established EventType = iota
	Disconnected
	Rejected
	// Refused says that nothing listens, and Unreachable that nothing answers.
	Refused
	Unreachable
	Failed
)

// Event is news of an Endpoint.
type Event struct {
	Type EventType
	// Peer is what a responder has said, in Established or Rejected.
	Peer Offer
	Err  error
}

// Binding is a claim to a TCP port.
type Binding struct {
	Addr netip.AddrPort
	// Scope is the index of the interface that has a link-local address.
	Scope  int
	V6Only bool
}

// Endpoint is a port, a listener, or one end of a connection. It is safe for concurrent use.
type Endpoint struct {
	manager *Manager
	// Notify gets the events, in order. Set it before Connect or Accept. It must not call back.
	Notify  func(Event)
	binding Binding
	// anyPort says that the kernel chose the port, and unparked that the socket listens already.
	anyPort, unparked bool

	// mu guards the rest.
	mu     sync.Mutex
	closed bool
	// socket is closed once the QP has the connection, which disconnect then ends.
	socket     socket
	disconnect func()
	// request is set until it is answered, and admitted then frees its place in the backlog.
	request  *wire.Startup
	peer     netip.AddrPort
	admitted func()
	// stopListening is set for a listener.
	stopListening func()
}

// Bind returns an endpoint with a port.
func (m *Manager) Bind(b Binding) (*Endpoint, error) {
	e := &Endpoint{manager: m, binding: b, anyPort: b.Addr.Port() == 0}
	if e.socket, e.unparked = m.listeners.unpark(b); e.unparked {
		return e, nil
	}
	if err := e.bind(); err != nil {
		return nil, err
	}
	e.binding.Addr = netip.AddrPortFrom(b.Addr.Addr(), e.socket.localAddr().Port())
	return e, nil
}

func (e *Endpoint) bind() error {
	return e.manager.Namespace.Do(func() (err error) {
		e.socket, err = bindSocket(e.binding)
		return err
	})
}

// LocalAddr returns the endpoint's address and port.
func (e *Endpoint) LocalAddr() netip.AddrPort { return e.binding.Addr }

// handOver gives the connection to its QP, and needs e.mu.
func (e *Endpoint) handOver(ours, theirs Offer, terms iwarp.Terms, reply []byte) error {
	terms.Patience = e.manager.patience()
	h := iwarp.Handover{Local: e.socket.localAddr(), Peer: e.peer, Terms: terms, Reply: reply}
	listener := h.Peer
	if !terms.Initiator {
		listener = ownPort(h.Local)
	}
	h.Ended = func() {
		e.manager.listeners.count(listener, -1)
		go e.report(Event{Type: Disconnected})
	}
	var err error
	if h.Socket, err = e.socket.detach(); err != nil {
		return err
	}
	if e.disconnect, err = iwarp.Connect(ours.QPN, h); err == nil {
		e.manager.listeners.count(listener, 1)
		e.Notify(Event{Type: Established, Peer: theirs})
	}
	return err
}

func (e *Endpoint) report(event Event) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.closed {
		e.Notify(event)
	}
}

// Disconnect ends the connection, if there is one, and fails its QP.
func (e *Endpoint) Disconnect() {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.disconnect != nil {
		e.disconnect()
	}
}

// Close rejects, disconnects or gives up whatever is under way. No event follows.
func (e *Endpoint) Close() {
	e.Reject(nil)
	e.mu.Lock()
	defer e.mu.Unlock()
	e.closed = true
	if e.stopListening != nil && !e.anyPort {
		e.manager.listeners.park(e.socket, e.binding)
	}
	if e.socket.File != nil {
		e.socket.hangUp()
	}
	for _, end := range []func(){e.disconnect, e.stopListening} {
		if end != nil {
			end()
		}
	}
}
