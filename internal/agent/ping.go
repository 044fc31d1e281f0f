package agent

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/roce/cmcore"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/mad"
)

// pings are the probes that await their answers. It is safe for concurrent use.
type pings struct {
	mu      sync.Mutex
	waiting map[ping]chan time.Time
}

type ping struct {
	route       cmcore.Route
	transaction uint64
}

func (p *pings) add(key ping) <-chan time.Time {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.waiting == nil {
		p.waiting = map[ping]chan time.Time{}
	}
	p.waiting[key] = make(chan time.Time, 1)
	return p.waiting[key]
}

func (p *pings) remove(key ping) chan<- time.Time {
	p.mu.Lock()
	defer p.mu.Unlock()
	defer delete(p.waiting, key)
	return p.waiting[key]
}

// take reports whether a message was the answer to a ping.
func (p *pings) take(from cmcore.Route, message *mad.Message) bool {
	if message.Kind != mad.DREP {
		return false
	}
	answered := p.remove(ping{from, message.Transaction})
	if answered != nil {
		answered <- time.Now()
	}
	return answered != nil
}

func (a *Agent) servePing(p *peer) {
	protocol.Ping.Handle(p.conn, func(ctx context.Context, ends driver.Ends) (time.Duration, error) {
		m := a.cm
		if m == nil || !m.Owns(ends.Local) || ends.Peer.IsMulticast() {
			return 0, fmt.Errorf("a ping goes from an address of %s to one host", a.name())
		}
		key := ping{cmcore.Route{Local: ends.Local, Peer: ends.Peer}, rand.Uint64()}
		answered := m.pings.add(key)
		defer m.pings.remove(key)
		sent := time.Now()
		m.Send(key.route, mad.Probe(key.transaction), true)
		select {
		case at := <-answered:
			return at.Sub(sent), nil
		case <-time.After(protocol.PingTimeout):
			return 0, nil
		case <-ctx.Done():
			return 0, ctx.Err()
		}
	})
}
