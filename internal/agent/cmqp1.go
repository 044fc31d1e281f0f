package agent

import (
	"context"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce"
	"github.com/xroce/xroce/internal/roce/cmcore"
	"github.com/xroce/xroce/internal/roce/mad"
	"github.com/xroce/xroce/internal/roce/wire"
)

const (
	// Each neighbour is looked for on a goroutine of its own, while its messages wait.
	// Answers to unknown peers, whose addresses may be forged, get only a part of the room.
	maxSearches            = 768
	maxLowPrioritySearches = 256
	maxWaiting             = 64
	// A destination is kept for between one and two sweeps after its last message.
	maxDestinations = 4096
	sweepInterval   = 10 * time.Second
)

// qp1 sends and receives the connection manager's messages. Sending never waits,
// and loses what it has no room for. It is safe for concurrent use.
type qp1 struct {
	log     *zap.Logger
	gsi     *gsi
	stop    context.CancelFunc
	workers sync.WaitGroup

	mu           sync.Mutex
	destinations map[cmcore.Route]*destination
	searches     int
}

type destination struct {
	ah      rdma.Address // nil while the neighbour is looked for
	waiting [][mad.Size]byte
	used    bool
}

func newQP1(gsi *gsi, log *zap.Logger) *qp1 {
	return &qp1{log: log, gsi: gsi, destinations: map[cmcore.Route]*destination{}}
}

// serve hands each message to deliver, in the background. That must not keep it.
func (q *qp1) serve(deliver func(cmcore.Route, []byte)) {
	ctx, stop := context.WithCancel(context.Background())
	q.stop = stop
	q.workers.Go(func() { q.listen(ctx, deliver) })
	q.workers.Go(func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-time.After(sweepInterval):
				q.sweep()
			}
		}
	})
}

func (q *qp1) listen(ctx context.Context, deliver func(cmcore.Route, []byte)) {
	batch := make([]datagram, 0, 64)
	for ctx.Err() == nil {
		batch = q.gsi.receive(batch[:0])
		for i := range batch {
			if back, ok := roce.ReplyPath(batch[i][:]); ok && back.Local.IsValid() {
				deliver(cmcore.Route{Local: back.Local, Peer: back.Peer}, batch[i][wire.GRHLen:])
			}
		}
		if len(batch) < cap(batch) {
			select {
			case <-ctx.Done():
			case <-q.gsi.completed:
			}
		}
	}
}

func (q *qp1) send(route cmcore.Route, message [mad.Size]byte, lowPriority bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	d := q.destinations[route]
	if d == nil {
		if q.searches >= maxSearches || lowPriority && q.searches >= maxLowPrioritySearches {
			return
		}
		q.makeRoom()
		d = &destination{}
		q.destinations[route] = d
		q.searches++
		go q.search(route, d)
	}
	d.used = true
	if d.ah != nil {
		q.gsi.send(d.ah, message[:])
	} else if len(d.waiting) < maxWaiting {
		d.waiting = append(d.waiting, message)
	}
}

func (q *qp1) search(route cmcore.Route, d *destination) {
	ah, err := q.gsi.resolve(rdma.Path{Local: route.Local, Peer: route.Peer, TrafficClass: route.TrafficClass})
	q.mu.Lock()
	defer q.mu.Unlock()
	q.searches--
	if err != nil {
		q.log.Debug("cannot send a connection manager's message", zap.Error(err))
		delete(q.destinations, route)
		return
	}
	for i := range d.waiting {
		q.gsi.send(ah, d.waiting[i][:])
	}
	d.ah, d.waiting = ah, nil
}

// makeRoom needs q.mu.
func (q *qp1) makeRoom() {
	for route, d := range q.destinations {
		if len(q.destinations) < maxDestinations {
			return
		}
		q.forget(route, d)
	}
}

func (q *qp1) forget(route cmcore.Route, d *destination) {
	if d.ah != nil {
		q.gsi.release(d.ah)
		delete(q.destinations, route)
	}
}

func (q *qp1) sweep() {
	q.mu.Lock()
	defer q.mu.Unlock()
	for route, d := range q.destinations {
		if !d.used {
			q.forget(route, d)
		}
		d.used = false
	}
}

// close stops receiving. The searches end when the device closes.
func (q *qp1) close() {
	q.stop()
	q.workers.Wait()
}
