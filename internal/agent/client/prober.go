package client

import (
	"sync"
	"time"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/driver"
)

const (
	// maxProbes is how many peers are probed at once.
	maxProbes = 16
	// A peer is asked again if it has not answered after probeInterval.
	probeInterval = 100 * time.Millisecond
	// maxProbed is how many peers' answers are kept.
	maxProbed = 4096
)

// prober is the driver.Prober of a context that an agent serves.
type prober struct {
	control *control
	wanted  chan driver.Ends
	running chan struct{}

	mu    sync.Mutex
	peers map[driver.Ends]*probed
}

type probed struct {
	asked, answered mono.Time
	// failed is set if the agent could not ask.
	failed bool
}

func newProber(c *control) *prober {
	p := &prober{control: c, wanted: make(chan driver.Ends, 64), running: make(chan struct{}, maxProbes), peers: map[driver.Ends]*probed{}}
	go p.serve()
	return p
}

func (p *prober) Probe(ends driver.Ends) {
	select {
	case p.wanted <- ends:
	default: // the next timeout will ask again
	}
}

func (p *prober) Answered(ends driver.Ends) (at mono.Time, asked bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if peer := p.peers[ends]; peer != nil {
		return peer.answered, !peer.failed
	}
	return 0, false
}

func (p *prober) serve() {
	for {
		select {
		case <-p.control.alive.Done():
			return
		case ends := <-p.wanted:
			if peer := p.due(ends); peer != nil {
				p.running <- struct{}{}
				go p.ping(ends, peer)
			}
		}
	}
}

// due returns nil if the peer has just been asked, so that many QPs cost one probe.
func (p *prober) due(ends driver.Ends) *probed {
	p.mu.Lock()
	defer p.mu.Unlock()
	peer, now := p.peers[ends], mono.Now()
	switch {
	case peer == nil:
		if len(p.peers) >= maxProbed {
			clear(p.peers)
		}
		peer = &probed{}
		p.peers[ends] = peer
	case peer.answered < peer.asked && now.Sub(peer.asked) < probeInterval:
		return nil
	}
	peer.asked = now
	return peer
}

func (p *prober) ping(ends driver.Ends, peer *probed) {
	defer func() { <-p.running }()
	roundTrip, err := protocol.Ping.Call(p.control.alive, p.control.current().Conn, ends)
	p.mu.Lock()
	defer p.mu.Unlock()
	peer.failed = err != nil
	if roundTrip > 0 {
		peer.answered = mono.Now()
	}
}
