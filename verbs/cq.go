package verbs

import (
	"context"
	"slices"

	"github.com/xroce/xroce/internal/engine"
	"github.com/xroce/xroce/internal/notify"
	"github.com/xroce/xroce/internal/rdma"
)

// CQ is a completion queue.
type CQ struct {
	dev    *Device
	id     engine.CQID
	queue  rdma.CQ
	users  int
	closed bool

	arming  notify.Arming[*CQ]
	waiters int
	wake    chan struct{}
}

func (d *Device) checkCQDepth(depth int) error {
	if depth == 0 {
		return rdma.Errorf(ErrInvalid, "a CQ's depth must be at least 1")
	}
	return within("a CQ depth", depth, "MaxCQDepth", d.limits.MaxCQDepth)
}

// NewCQ returns a CQ with room for depth completions.
func (d *Device) NewCQ(depth int) (*CQ, error) {
	if err := d.checkCQDepth(depth); err != nil {
		return nil, err
	}
	cq := &CQ{dev: d, wake: make(chan struct{}, 1)}
	cq.queue = rdma.NewCQ(depth, (*cqListener)(cq))
	if err := d.enter(nil); err != nil {
		return nil, err
	}
	defer d.engine.Unlock()
	d.lastCQ++
	cq.id = d.lastCQ
	cq.arming = notify.NewArming(cq, cq.id, d.engine)
	return cq, nil
}

// Resize changes the depth, and keeps the completions that wait.
func (cq *CQ) Resize(depth int) error {
	d := cq.dev
	if err := d.checkCQDepth(depth); err != nil {
		return err
	}
	resized := rdma.NewCQ(depth, nil)
	if err := d.enter(&cq.closed); err != nil {
		return err
	}
	defer d.engine.Leave()
	// What has arrived has completed, as far as the program can tell.
	d.engine.SendWaiting()
	d.engine.Receive()
	if n := cq.queue.Len(); n > depth {
		return rdma.Errorf(ErrInvalid, "the CQ holds %d completions, so it cannot shrink to %d", n, depth)
	}
	cq.queue.MoveTo(&resized)
	return nil
}

// Close destroys the CQ, which no QP or SRQ may still use.
func (cq *CQ) Close() error {
	d := cq.dev
	if d.enter(&cq.closed) != nil {
		return nil
	}
	defer d.engine.Leave()
	if cq.users > 0 {
		return rdma.Errorf(ErrBusy, "%d queues still complete on the CQ", cq.users)
	}
	cq.closed = true
	cq.arming.Withdraw()
	cq.wakeWaiter()
	d.events.queue.Remove(Event{Type: EventCQOverflow, CQ: cq})
	return nil
}

// Poll moves waiting completions to out, without blocking, and returns how many.
func (cq *CQ) Poll(out []Completion) (int, error) {
	d := cq.dev
	if err := d.enter(&cq.closed); err != nil {
		return 0, err
	}
	n, err := cq.poll(out)
	switch {
	case !cq.arming.Used():
	case n == 0 && cq.queue.Len() == 0:
		cq.arming.Drained()
	case slices.ContainsFunc(out[:n], func(c Completion) bool { return c.Op == Recv || c.Op == RecvWriteImm }):
		d.engine.TookMessage()
	}
	d.engine.Unlock()
	return n, err
}

func (cq *CQ) poll(out []Completion) (n int, err error) {
	e, q := cq.dev.engine, &cq.queue
	began := e.BeginPoll(q.Len() == 0)
	if q.Len() > 0 && !e.Policy.Holds(cq.id, q.EndsWork() && !cq.arming.Used(), e.Latest()) {
		n = min(len(out), q.Len())
	}
	for i := range n {
		out[i].set(q.Pop())
	}
	e.EndPoll(began, n > 0)
	if n == 0 && q.Overflowed() {
		return 0, ErrOverflow
	}
	return n, nil
}

var errNoRoom = rdma.Errorf(ErrInvalid, "there is no room for a completion")

// Wait is Poll that blocks until there is a completion or ctx ends.
func (cq *CQ) Wait(ctx context.Context, out []Completion) (int, error) {
	if len(out) == 0 {
		return 0, errNoRoom
	}
	e := cq.dev.engine
	if err := cq.dev.enter(&cq.closed); err != nil {
		return 0, err
	}
	defer e.Unlock()
	if cq.queue.Len() == 0 {
		e.Spin(func() bool { return cq.queue.Len() > 0 || cq.closed })
	}
	if cq.queue.Len() > 0 && !cq.closed && !e.Closed() {
		if n, err := cq.poll(out); n > 0 {
			return n, err
		}
	}
	cq.addWaiters(1)
	defer cq.wakeWaiter() // this one may have taken the signal meant for another
	defer cq.addWaiters(-1)
	for !e.Closed() && !cq.closed {
		if n, err := cq.poll(out); n > 0 || err != nil {
			return n, err
		}
		if err := ctx.Err(); err != nil {
			return 0, err
		}
		e.Park()
		e.Unlock()
		select {
		case <-cq.wake:
		case <-cq.dev.closed:
		case <-ctx.Done():
		}
		e.Lock()
	}
	return 0, ErrClosed
}

func (cq *CQ) addWaiters(n int) {
	cq.waiters += n
	cq.dev.engine.Policy.AddSleepers(n)
}

func (cq *CQ) wakeWaiter() {
	if cq.waiters > 0 {
		select {
		case cq.wake <- struct{}{}:
		default:
		}
	}
}

// cqListener is the CQ as an rdma.CQListener.
type cqListener CQ

func (l *cqListener) Added(solicited bool) {
	cq := (*CQ)(l)
	cq.arming.Announce(solicited)
	cq.wakeWaiter()
}

func (l *cqListener) Overflowed() { l.dev.events.queue.Add(Event{Type: EventCQOverflow, CQ: (*CQ)(l)}) }
