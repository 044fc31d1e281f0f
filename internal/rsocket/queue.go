package rsocket

import (
	"context"
	"sync"

	"github.com/xroce/xroce/verbs"
)

// A queue is a CQ that a device's connections share, so that one poll serves them all.
// Whichever call needs news takes it for every socket. It is guarded by its Stack's mu.
type queue struct {
	stack  *Stack
	device *verbs.Device
	cq     *verbs.CQ
	// armed is where the CQ will announce its next completion, if anywhere.
	armed *verbs.Channel
	// Of the CQ's depth, so much is promised to QPs.
	depth, reserved int
	conns           map[verbs.QPN]*conn

	// polling keeps completions in order: it is held from taking some, into done, until
	// they are handled. A caller that holds mu may only try it, and leaves the work to
	// its holder, who sees to the sleepers after letting go.
	polling sync.Mutex
	done    [64]verbs.Completion
}

func newQueue(stack *Stack, device *verbs.Device, depth int) (*queue, error) {
	cq, err := device.NewCQ(depth)
	if err != nil {
		return nil, err
	}
	return &queue{stack: stack, device: device, cq: cq, depth: depth, conns: map[verbs.QPN]*conn{}}, nil
}

// reserve makes room for so many more completions, if a CQ can be that deep.
func (q *queue) reserve(n int) bool {
	if needed := q.reserved + n; needed > q.depth {
		depth := min(2*needed, q.device.Limits().MaxCQDepth)
		if depth < needed || q.cq.Resize(depth) != nil {
			return false
		}
		q.depth = depth
	}
	q.reserved += n
	return true
}

// attach takes mu itself. It waits for any completions of an earlier QP with the same number.
func (q *queue) attach(c *conn) {
	q.polling.Lock()
	q.stack.mu.Lock()
	defer q.stack.mu.Unlock()
	q.conns[c.queues.QP.Number()] = c
	q.polling.Unlock()
	q.progress()
}

// progress handles what has completed, and sees that sleepers hear of what completes next.
func (q *queue) progress() {
	if !q.polling.TryLock() {
		return
	}
	defer q.polling.Unlock()
	q.drain()
	if channel := q.stack.sleepers.channel(); channel != nil && channel != q.armed {
		q.armed = channel
		_ = q.cq.Notify(channel, false) // drain meets the same error
		q.drain()
	}
}

func (q *queue) drain() {
	for {
		n, err := q.cq.Poll(q.done[:])
		if err != nil {
			for _, c := range q.conns {
				c.fail(err)
			}
		}
		q.dispatch(q.done[:n])
		if n < len(q.done) {
			return
		}
	}
}

func (q *queue) dispatch(done []verbs.Completion) {
	for len(done) > 0 {
		qpn := done[0].QPN
		c := q.conns[qpn] // nil once its socket has closed
		for ; len(done) > 0 && done[0].QPN == qpn; done = done[1:] {
			if c != nil {
				c.complete(&done[0])
			}
		}
		if c != nil {
			c.settle()
		}
	}
}

// noSleep has CQ.Wait spin for as long as the device sees fit, and then return.
var noSleep = func() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}()

// spin polls for a while without mu, and reports whether anything completed.
func (q *queue) spin() bool {
	if !q.polling.TryLock() {
		return false
	}
	q.stack.mu.Unlock()
	n, _ := q.cq.Wait(noSleep, q.done[:]) // progress meets any error again
	q.stack.mu.Lock()
	q.dispatch(q.done[:n])
	q.polling.Unlock()
	if q.stack.sleepers.channel() != nil {
		q.progress()
	}
	return n > 0
}
