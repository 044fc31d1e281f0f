package agent

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/xroce/xroce/internal/roce/cmcore"
	"github.com/xroce/xroce/internal/roce/mad"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/verbs"
)

const (
	qp1Depth   = 2048
	qp1SlotLen = verbs.GRHLen + mad.Size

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
	log      *zap.Logger
	qp       *verbs.QP
	cq       *verbs.CQ
	receives *verbs.MR
	stop     context.CancelFunc
	workers  sync.WaitGroup

	mu           sync.Mutex
	destinations map[cmcore.Route]*destination
	searches     int
}

type destination struct {
	ah      *verbs.AH // nil while the neighbour is looked for
	waiting [][mad.Size]byte
	used    bool
}

// openQP1 must make the device's first QP. Closing the device frees what it makes.
func openQP1(device *verbs.Device, log *zap.Logger) (*qp1, error) {
	q := &qp1{log: log, destinations: map[cmcore.Route]*destination{}}
	pd, err := device.NewPD()
	if err != nil {
		return nil, err
	}
	if q.receives, err = pd.Alloc(qp1Depth*qp1SlotLen, verbs.LocalWrite); err != nil {
		return nil, err
	}
	if q.cq, err = device.NewCQ(2 * qp1Depth); err != nil {
		return nil, err
	}
	q.qp, err = pd.NewQP(verbs.QPConfig{
		Type: verbs.UD, SendCQ: q.cq, RecvCQ: q.cq, SendDepth: qp1Depth, RecvDepth: qp1Depth, MaxBuffers: 1, MaxInline: mad.Size, QKey: mad.QKey,
	})
	if err != nil {
		return nil, err
	}
	if q.qp.Number() != wire.ManagementQPN {
		return nil, fmt.Errorf("the agent's first QP is %d, not 1", q.qp.Number())
	}
	return q, q.activate()
}

func (q *qp1) activate() error {
	err := q.qp.Activate()
	for slot := uint64(0); err == nil && slot < qp1Depth; slot++ {
		_, err = q.qp.PostRecv(q.receive(slot))
	}
	return err
}

func (q *qp1) receive(slot uint64) verbs.RecvWR {
	return verbs.RecvWR{ID: slot, Local: q.receives.Slice(int(slot)*qp1SlotLen, qp1SlotLen)}
}

// serve hands each message to deliver, in the background.
func (q *qp1) serve(deliver func(cmcore.Route, *mad.Message)) {
	ctx, stop := context.WithCancel(context.Background())
	q.stop = stop
	q.workers.Go(func() {
		if err := q.listen(ctx, deliver); ctx.Err() == nil {
			q.log.Error("the connection manager has stopped; detach and attach again", zap.Error(err))
		}
	})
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

func (q *qp1) listen(ctx context.Context, deliver func(cmcore.Route, *mad.Message)) error {
	// Unlike CQ.Wait, a channel does not spin, which would take a core from the applications.
	channel, err := verbs.NewChannel()
	if err != nil {
		return err
	}
	defer channel.Close()
	var done [64]verbs.Completion
	for ctx.Err() == nil {
		if err := q.cq.Notify(channel, false); err != nil {
			return err
		}
		n, err := q.cq.Poll(done[:])
		switch {
		case err != nil:
		case n > 0:
			err = q.handle(done[:n], deliver)
		default:
			_, err = channel.Wait(ctx)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// sendID marks the completions of sends, which come only if they fail.
const sendID = qp1Depth

func (q *qp1) handle(done []verbs.Completion, deliver func(cmcore.Route, *mad.Message)) error {
	for _, c := range done {
		if c.Status != verbs.Success {
			return q.restart()
		}
		buffer := q.receives.Bytes()[c.ID*qp1SlotLen:][:c.Len]
		back, pathErr := verbs.ReplyPath(buffer)
		message, err := mad.Parse(buffer[verbs.GRHLen:])
		if errors.Join(pathErr, err) == nil && c.SourceQPN == wire.ManagementQPN && back.Local.IsValid() {
			deliver(cmcore.Route{Local: back.Local, Peer: back.Peer}, message)
		}
		if _, err := q.qp.PostRecv(q.receive(c.ID)); err != nil {
			return err
		}
	}
	return nil
}

// restart brings the QP back from a failure, which no packet may make final.
func (q *qp1) restart() error {
	if err := q.qp.Modify(verbs.Attr{State: verbs.Reset}, verbs.AttrState); err != nil {
		return err
	}
	for stale := make([]verbs.Completion, 2*qp1Depth); ; {
		if n, err := q.cq.Poll(stale); n == 0 {
			return errors.Join(err, q.activate())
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
		q.post(d.ah, message[:])
	} else if len(d.waiting) < maxWaiting {
		d.waiting = append(d.waiting, message)
	}
}

func (q *qp1) post(ah *verbs.AH, message []byte) {
	// If the queue is full the message is lost, and one end or the other resends.
	_, _ = q.qp.PostSend(verbs.SendWR{
		ID: sendID, Flags: verbs.Unsignaled, Inline: message,
		To: verbs.Destination{AH: ah, QPN: wire.ManagementQPN, QKey: mad.QKey},
	})
}

func (q *qp1) search(route cmcore.Route, d *destination) {
	ah, err := q.qp.PD().NewAH(verbs.Path{Local: route.Local, Peer: route.Peer, TrafficClass: route.TrafficClass})
	q.mu.Lock()
	defer q.mu.Unlock()
	q.searches--
	if err != nil {
		q.log.Debug("cannot send a connection manager's message", zap.Error(err))
		delete(q.destinations, route)
		return
	}
	for i := range d.waiting {
		q.post(ah, d.waiting[i][:])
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
		_ = d.ah.Close() // it never fails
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
