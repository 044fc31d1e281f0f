package agent

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/cmcore"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/mad"
	"github.com/xroce/xroce/internal/roce/wire"
)

// pings are the probes and greetings that await their answers. It is safe for concurrent use.
type pings struct {
	mu      sync.Mutex
	waiting map[ping]chan pong
}

type ping struct {
	route       cmcore.Route
	transaction uint64
}

type pong struct {
	at   time.Time
	peer driver.Peer
}

func (p *pings) add(key ping) <-chan pong {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.waiting == nil {
		p.waiting = map[ping]chan pong{}
	}
	p.waiting[key] = make(chan pong, 1)
	return p.waiting[key]
}

func (p *pings) remove(key ping) chan<- pong {
	p.mu.Lock()
	defer p.mu.Unlock()
	defer delete(p.waiting, key)
	return p.waiting[key]
}

// answer reports whether there was such a ping.
func (p *pings) answer(key ping, peer driver.Peer) bool {
	answered := p.remove(key)
	if answered != nil {
		answered <- pong{time.Now(), peer}
	}
	return answered != nil
}

func (m *manager) greeted(from cmcore.Route, g mad.Greeting) {
	switch key := (ping{from, g.Transaction}); {
	case g.Refuses:
		m.pings.answer(key, driver.Foreign)
	case g.Answers:
		m.pings.answer(key, driver.Xroce)
	default:
		m.run(func(now mono.Time) {
			if g.Answers = true; m.core.MayAnswer(now) {
				m.qp1.send(from, g.Encode(), true)
			}
		})
	}
}

func (a *Agent) checkProbe(ends driver.Ends) error {
	if a.cm == nil || !a.cm.Owns(ends.Local) || ends.Peer.IsMulticast() {
		return fmt.Errorf("a probe goes from an address of %s to one host", a.name())
	}
	return nil
}

// ask sends a message, and returns the round trip to its answer or, if there is none, 0.
func (a *Agent) ask(ctx context.Context, ends driver.Ends, encode func(transaction uint64) [mad.Size]byte) (time.Duration, driver.Peer, error) {
	if err := a.checkProbe(ends); err != nil {
		return 0, 0, err
	}
	m, key := a.cm, ping{cmcore.Route{Local: ends.Local, Peer: ends.Peer}, rand.Uint64()}
	answered := m.pings.add(key)
	defer m.pings.remove(key)
	sent := time.Now()
	m.qp1.send(key.route, encode(key.transaction), true)
	select {
	case answer := <-answered:
		return answer.at.Sub(sent), answer.peer, nil
	case <-time.After(protocol.PingTimeout):
		return 0, driver.Unidentified, nil
	case <-ctx.Done():
		return 0, 0, ctx.Err()
	}
}

func (a *Agent) serveProbes(p *peer) {
	protocol.Ping.Handle(p.conn, func(ctx context.Context, ends driver.Ends) (time.Duration, error) {
		roundTrip, _, err := a.ask(ctx, ends, func(id uint64) [mad.Size]byte { return mad.Probe(id).Encode() })
		return roundTrip, err
	})
	protocol.Identify.Handle(p.conn, func(ctx context.Context, ends driver.Ends) (driver.Peer, error) {
		_, peer, err := a.ask(ctx, ends, func(id uint64) [mad.Size]byte { return mad.Greeting{Transaction: id}.Encode() })
		return peer, err
	})
	protocol.MeasureMTU.Handle(p.conn, func(ctx context.Context, ends driver.Ends) (wire.MTU, error) {
		if err := a.checkProbe(ends); err != nil {
			return 0, err
		}
		if m := a.cm.paths.measure(ctx, a, ends, a.cm.MTU(), staleMeasurement); m.answered {
			return m.mtu, nil
		}
		return 0, nil
	})
}
