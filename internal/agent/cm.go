package agent

import (
	cryptorand "crypto/rand"
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"sync"
	"time"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/cmcore"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/mad"
	"github.com/xroce/xroce/internal/roce/wire"
)

// A manager runs the connection manager's state machines on QP1 and the real clock.
type manager struct {
	agent *Agent
	qp1   *qp1
	pings pings
	paths pathMTUs

	// mu guards the rest. The agent's mu is taken inside it.
	mu      sync.Mutex
	core    *cmcore.Manager
	clients map[*cmcore.Client]struct{}
	timer   *time.Timer
	timerAt mono.Time
	closed  bool
}

func startManager(a *Agent) *manager {
	m := &manager{agent: a, clients: map[*cmcore.Client]struct{}{}, timerAt: mono.Never}
	var seed [32]byte
	_, _ = cryptorand.Read(seed[:]) // it never fails
	a.mu.Lock()
	m.core = cmcore.New(m, guidOf(a.port.MAC), rand.NewChaCha8(seed))
	if len(a.tenants) > 1 { // contexts besides its own can only have been inherited
		m.core.TakeOver(mono.Now())
	}
	a.mu.Unlock()
	m.timer = time.AfterFunc(time.Hour, func() {
		m.run(func(now mono.Time) {
			m.timerAt = mono.Never
			m.core.Expire(now)
		})
	})
	m.qp1 = newQP1(a.self, a.log)
	m.qp1.serve(m.receive)
	return m
}

func (m *manager) receive(from cmcore.Route, datagram []byte) {
	if greeting, ok := mad.ParseGreeting(datagram); ok {
		m.greeted(from, greeting)
		return
	}
	message, err := mad.Parse(datagram)
	if err != nil || message.Kind == mad.DREP && m.pings.answer(ping{from, message.Transaction}, driver.Unidentified) {
		return
	}
	m.run(func(now mono.Time) { m.core.Receive(now, from, message) })
}

// guidOf returns the EUI-64 of a MAC address, as every RoCE device does.
func guidOf(mac wire.MAC) mad.GUID {
	return mad.GUID(binary.BigEndian.Uint64([]byte{mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]}))
}

// run lets step use the core, and reports whether that is still there.
func (m *manager) run(step func(now mono.Time)) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed {
		return false
	}
	now := mono.Now()
	step(now)
	if due := m.core.Deadline(); due < m.timerAt {
		m.timerAt = due
		m.timer.Reset(due.Sub(now))
	}
	return true
}

// close says goodbye to every peer, once, unless their connections are to go on.
func (m *manager) close(disconnect bool) {
	m.run(func(now mono.Time) {
		for client := range m.clients {
			if disconnect {
				m.core.Drop(now, client)
			}
		}
		m.closed = true
	})
	m.timer.Stop()
	m.qp1.close()
}

func (m *manager) Send(route cmcore.Route, message *mad.Message, lowPriority bool) {
	m.qp1.send(route, message.Encode(), lowPriority)
}

func (m *manager) Owns(addr netip.Addr) bool {
	m.agent.mu.Lock()
	defer m.agent.mu.Unlock()
	_, owned := m.agent.state.VLANs[addr]
	return owned
}

func (m *manager) MTU() wire.MTU { return m.terms().MTU }

// terms returns what the device brings to a connection.
func (m *manager) terms() mad.Terms {
	m.agent.mu.Lock()
	defer m.agent.mu.Unlock()
	return mad.Terms{MTU: wire.MTUForLink(m.agent.port.LinkMTU), PKey: m.agent.port.PKeys[0]}
}

// CMStats returns the counts of the connection manager.
func (a *Agent) CMStats() (stats cmcore.Stats) {
	a.cm.run(func(mono.Time) { stats = a.cm.core.Stats() })
	return stats
}
