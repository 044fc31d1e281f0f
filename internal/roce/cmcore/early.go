package cmcore

import (
	"net/netip"
	"slices"
	"time"

	"github.com/xroce/xroce/internal/roce/mad"
)

// Some servers, perftest among them, tell a connected client to go ahead and only
// then listen on the same port again. A kernel wins that race, but a listener here
// is two calls to the agent away. So a request from a peer that has a connection to
// that port number waits a moment for one. Any other is refused at once.
const (
	earlyWait = 500 * time.Millisecond
	maxEarly  = 256
)

// A peerPort is a peer and a port number, of any space, that it is connected to.
type peerPort struct {
	peer netip.Addr
	port uint16
}

// addPeerPort counts an accepted connection.
func (m *Manager) addPeerPort(e *endpoint) {
	e.peerPort = peerPort{e.route.Peer, e.service.Port()}
	m.peerPorts[e.peerPort]++
}

func (m *Manager) removePeerPort(e *endpoint) {
	if e.peerPort == (peerPort{}) {
		return
	}
	if m.peerPorts[e.peerPort]--; m.peerPorts[e.peerPort] == 0 {
		delete(m.peerPorts, e.peerPort)
	}
	e.peerPort = peerPort{}
}

// holdEarly reports whether a request that has no listener will wait for one.
func (m *Manager) holdEarly(from Route, key requestKey, request *mad.Message) bool {
	if m.peerPorts[peerPort{from.Peer, request.Service.Port()}] == 0 || len(m.early) == maxEarly {
		return false
	}
	e := &endpoint{state: early, route: from, request: key, last: request}
	m.early, m.byRequest[key] = append(m.early, e), e
	m.timers.set(e, m.now.Add(earlyWait))
	return true
}

func (m *Manager) dropEarly(e *endpoint) {
	m.early = slices.DeleteFunc(m.early, func(other *endpoint) bool { return other == e })
	delete(m.byRequest, e.request)
	m.timers.cancel(e)
}

func (m *Manager) refuseEarly(e *endpoint) {
	m.dropEarly(e)
	m.answer(e.route, e.last, refusal(e.request.datagram, mad.AboutREQ, mad.NoListener))
}

// admitEarly hands over the requests that now have a listener.
func (m *Manager) admitEarly() {
	for _, e := range slices.Clone(m.early) {
		if m.findListener(e.last.Service, e.route, e.request.datagram) != nil {
			m.dropEarly(e)
			m.onRequest(e.route, e.last)
		}
	}
}
