package client

import (
	"sync"
	"time"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/driver"
)

const (
	// maxProbes is how many questions are open at once.
	maxProbes = 16
	// A peer is asked again if it has not answered after probeInterval.
	probeInterval = 100 * time.Millisecond
	// maxProbed is how many peers' answers are kept.
	maxProbed = 4096
	// A host that ignores maxGreetings is not xroce. For later connections a verdict
	// lapses, since an address can pass to another device.
	maxGreetings, verdictLife = 4, 10 * time.Second
)

// prober is the driver.Prober of a context that an agent serves.
type prober struct {
	control *control
	wanted  chan question
	running chan struct{}

	mu    sync.Mutex
	peers map[driver.Ends]*probed
}

type question struct {
	ends  driver.Ends
	greet bool
}

type probed struct {
	driver.Findings
	askedAt mono.Time

	peer                 driver.Peer
	greetedAt, verdictAt mono.Time
	greetings, ignored   int
}

func newProber(c *control) *prober {
	p := &prober{control: c, wanted: make(chan question, 64), running: make(chan struct{}, maxProbes), peers: map[driver.Ends]*probed{}}
	go p.serve()
	return p
}

func (p *prober) want(q question) {
	select {
	case p.wanted <- q:
	default: // the QP will ask again
	}
}

func (p *prober) Probe(ends driver.Ends) { p.want(question{ends: ends}) }

func (p *prober) Findings(ends driver.Ends) driver.Findings {
	p.mu.Lock()
	defer p.mu.Unlock()
	if peer := p.peers[ends]; peer != nil {
		return peer.Findings
	}
	return driver.Findings{}
}

func (p *prober) Identify(ends driver.Ends, since mono.Time) driver.Peer {
	p.mu.Lock()
	defer p.mu.Unlock()
	if peer := p.peers[ends]; peer != nil && peer.identified(since) {
		return peer.peer
	}
	p.want(question{ends, true})
	return driver.Unidentified
}

func (peer *probed) identified(now mono.Time) bool {
	return peer.verdictAt != 0 && now.Sub(peer.verdictAt) < verdictLife
}

func (p *prober) serve() {
	for {
		select {
		case <-p.control.alive.Done():
			return
		case q := <-p.wanted:
			switch peer := p.due(q); {
			case peer == nil:
			case q.greet:
				p.run(p.greet, q.ends, peer)
			default:
				p.run(p.ping, q.ends, peer)
				p.run(p.measure, q.ends, peer)
			}
		}
	}
}

func (p *prober) run(ask func(driver.Ends, *probed), ends driver.Ends, peer *probed) {
	p.running <- struct{}{}
	go func() {
		ask(ends, peer)
		<-p.running
	}()
}

// due returns nil if the peer has just been asked, so that many QPs cost one question.
func (p *prober) due(q question) *probed {
	p.mu.Lock()
	defer p.mu.Unlock()
	peer, now := p.peers[q.ends], mono.Now()
	if peer == nil {
		if len(p.peers) >= maxProbed {
			clear(p.peers)
		}
		peer = &probed{}
		p.peers[q.ends] = peer
	}
	switch {
	case !q.greet && (peer.AnsweredAt >= peer.askedAt || now.Sub(peer.askedAt) >= probeInterval):
		peer.askedAt, peer.Asked = now, true
	case q.greet && !peer.identified(now) && peer.greetings < maxGreetings && now.Sub(peer.greetedAt) >= probeInterval:
		peer.greetedAt = now
		peer.greetings++
	default:
		return nil
	}
	return peer
}

func (p *prober) ping(ends driver.Ends, peer *probed) {
	roundTrip, err := protocol.Ping.Call(p.control.alive, p.control.current().Conn, ends)
	p.mu.Lock()
	defer p.mu.Unlock()
	peer.Asked = err == nil
	if roundTrip > 0 {
		peer.AnsweredAt = mono.Now()
	}
}

func (p *prober) measure(ends driver.Ends, peer *probed) {
	mtu, _ := protocol.MeasureMTU.Call(p.control.alive, p.control.current().Conn, ends) // it is then not known
	p.mu.Lock()
	defer p.mu.Unlock()
	peer.MTU = mtu
}

func (p *prober) greet(ends driver.Ends, peer *probed) {
	verdict, err := protocol.Identify.Call(p.control.alive, p.control.current().Conn, ends)
	p.mu.Lock()
	defer p.mu.Unlock()
	peer.greeted(verdict, err, mono.Now())
}

func (peer *probed) greeted(verdict driver.Peer, err error, now mono.Time) {
	switch {
	case peer.identified(now): // by another greeting
		return
	case err != nil: // which is not the peer's
		peer.greetings--
		return
	case verdict == driver.Unidentified:
		if peer.ignored++; peer.ignored < maxGreetings {
			return
		}
		verdict = driver.Foreign
	}
	peer.peer, peer.verdictAt, peer.greetings, peer.ignored = verdict, now, 0, 0
}
