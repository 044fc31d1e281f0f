package agent

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/xroce/xroce/internal/hostnet/pathmtu"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
)

const (
	// safeMTU fits the least link that IPv6 allows, and so is never probed for a connection.
	safeMTU wire.MTU = 1024
	// measureTime leaves most of the 2 s that programs usually give rdma_resolve_addr.
	measureTime = 300 * time.Millisecond
	// A measurement serves new connections for keptMeasurement, and a QP that has stalled for less.
	keptMeasurement, staleMeasurement = 30 * time.Second, time.Second
	// maxMeasuring bounds the sockets, and maxMeasurements the memory.
	maxMeasuring, maxMeasurements = 64, 4096
)

// pathMTUs has the recent measurements of paths. It is safe for concurrent use.
type pathMTUs struct {
	mu        sync.Mutex
	byEnds    map[driver.Ends]*measurement
	measuring int
}

type measurement struct {
	at   time.Time
	most wire.MTU
	done chan struct{}
	measured
}

type measured struct {
	mtu      wire.MTU
	answered bool
}

// chooseMTU returns the path MTU for a new connection.
func (a *Agent) chooseMTU(ctx context.Context, route driver.Route) wire.MTU {
	most := a.cm.MTU()
	if route.Loopback {
		return most
	}
	if route.MTU != 0 {
		most = min(most, cmp.Or(wire.MTUForLink(route.MTU), wire.MinMTU))
	}
	if most <= safeMTU || route.Peer.IsMulticast() {
		return most
	}
	return a.cm.paths.measure(ctx, a, route.Ends, most, keptMeasurement).mtu
}

// measure takes a measurement of up to some age, or else makes one.
func (p *pathMTUs) measure(ctx context.Context, a *Agent, ends driver.Ends, most wire.MTU, age time.Duration) measured {
	if m := p.start(a, ends, most, age); m != nil {
		select {
		case <-m.done:
			return m.measured
		case <-ctx.Done():
		}
	}
	return measured{mtu: most}
}

// start returns nil if too many are under way.
func (p *pathMTUs) start(a *Agent, ends driver.Ends, most wire.MTU, age time.Duration) *measurement {
	p.mu.Lock()
	defer p.mu.Unlock()
	if m := p.byEnds[ends]; m != nil && m.most == most && time.Since(m.at) < age {
		return m
	}
	if p.measuring == maxMeasuring {
		return nil
	}
	if len(p.byEnds)%maxMeasurements == 0 {
		p.byEnds = map[driver.Ends]*measurement{}
	}
	m := &measurement{at: time.Now(), most: most, done: make(chan struct{}), measured: measured{mtu: most}}
	p.byEnds[ends] = m
	p.measuring++
	go func() {
		defer close(m.done)
		ctx, cancel := context.WithTimeout(context.Background(), measureTime)
		defer cancel()
		way := pathmtu.Way{Local: ends.Local, Peer: ends.Peer, Link: a.network.LinkOf(ends.Local), Learnt: true}
		_ = a.namespace.Do(func() error { // without it, the path is as good as silent
			m.mtu, m.answered = way.Measure(ctx, most)
			return nil
		})
		p.mu.Lock()
		defer p.mu.Unlock()
		p.measuring--
	}()
	return m
}
