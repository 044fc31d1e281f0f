package verbs

import (
	"context"

	"github.com/xroce/xroce/internal/notify"
)

// CQ is a completion queue.
type CQ struct {
	dev         *Device
	ring        []cqEntry
	head, count int
	overflowed  bool
	closed      bool
	users       int

	// channel gets one event, for the next completion that qualifies, if armed.
	channel       *Channel
	armed         bool
	solicitedOnly bool
	waiters       int
	wake          chan struct{}
}

type cqEntry struct {
	Completion
	// sender has a place in its send queue taken until this is polled.
	sender *QP
	// receiver is set if the receive was from the QP's own queue.
	receiver *QP
}

func checkCQDepth(depth int) error {
	if depth == 0 {
		return errorf(ErrInvalid, "a CQ's depth must be at least 1")
	}
	return within("a CQ depth", depth, "MaxCQDepth", MaxCQDepth)
}

// NewCQ returns a CQ with room for depth completions.
func (d *Device) NewCQ(depth int) (*CQ, error) {
	if err := checkCQDepth(depth); err != nil {
		return nil, err
	}
	if err := d.enter(); err != nil {
		return nil, err
	}
	d.mu.Unlock()
	return &CQ{dev: d, ring: make([]cqEntry, depth), wake: make(chan struct{}, 1)}, nil
}

// Resize changes the depth, and keeps the completions that wait.
func (cq *CQ) Resize(depth int) error {
	if err := checkCQDepth(depth); err != nil {
		return err
	}
	ring := make([]cqEntry, depth)
	if err := cq.dev.enterOpen(&cq.closed); err != nil {
		return err
	}
	defer cq.dev.leave()
	// What is still in the inbox has completed, as far as the program can tell.
	cq.dev.drain(cq.dev.now())
	if cq.count > depth {
		return errorf(ErrInvalid, "the CQ holds %d completions, so it cannot shrink to %d", cq.count, depth)
	}
	for i := range cq.count {
		ring[i] = cq.ring[cq.index(i)]
	}
	cq.ring, cq.head = ring, 0
	return nil
}

// Close destroys the CQ, which no QP or SRQ may still use.
func (cq *CQ) Close() error {
	d := cq.dev
	if d.enterOpen(&cq.closed) != nil {
		return nil
	}
	defer d.leave()
	if cq.users > 0 {
		return errorf(ErrBusy, "%d queues still complete on the CQ", cq.users)
	}
	cq.closed, cq.armed = true, false
	cq.noteSleepers()
	cq.wakeWaiter()
	if cq.channel != nil {
		cq.channel.queue.Remove(cq)
	}
	d.events.queue.Remove(Event{Type: EventCQOverflow, CQ: cq})
	return nil
}

// Poll moves waiting completions to out, without blocking, and returns how many.
func (cq *CQ) Poll(out []Completion) (int, error) {
	d := cq.dev
	if err := d.enterOpen(&cq.closed); err != nil {
		return 0, err
	}
	n, err := cq.poll(out)
	d.mu.Unlock()
	return n, err
}

func (cq *CQ) poll(out []Completion) (n int, err error) {
	d := cq.dev
	now := d.now()
	if cq.count == 0 {
		d.pull()
	}
	d.pass(now)
	if cq.count > 0 && !cq.holdsBack(now) {
		n = min(len(out), cq.count)
	}
	for i := range n {
		entry := &cq.ring[cq.index(i)]
		out[i] = entry.Completion
		if entry.sender != nil {
			entry.sender.unpolled--
		}
		entry.sender, entry.receiver = nil, nil
	}
	cq.head, cq.count = cq.index(n), cq.count-n
	d.notePoll(now, n == 0)
	d.rest(now)
	if n == 0 && cq.overflowed {
		return 0, ErrOverflow
	}
	return n, nil
}

// Wait is Poll that blocks until there is a completion or ctx ends.
func (cq *CQ) Wait(ctx context.Context, out []Completion) (int, error) {
	if len(out) == 0 {
		return 0, errNoRoom
	}
	d := cq.dev
	if err := d.enterOpen(&cq.closed); err != nil {
		return 0, err
	}
	defer d.mu.Unlock()
	if cq.count == 0 {
		d.spin(func() bool { return cq.count > 0 || cq.closed })
	}
	if cq.count > 0 && !cq.closed && !d.closed {
		if n, err := cq.poll(out); n > 0 {
			return n, err
		}
	}
	cq.waiters++
	cq.noteSleepers()
	defer func() {
		cq.waiters--
		cq.noteSleepers()
		cq.wakeWaiter() // this one may have taken the signal meant for another
	}()
	for !d.closed && !cq.closed {
		if n, err := cq.poll(out); n > 0 || err != nil {
			return n, err
		}
		if err := ctx.Err(); err != nil {
			return 0, err
		}
		d.mu.Unlock()
		select {
		case <-cq.wake:
		case <-ctx.Done():
		}
		d.mu.Lock()
	}
	return 0, ErrClosed
}

var errNoRoom = errorf(ErrInvalid, "there is no room for a completion")

// index returns where the completion i places after the oldest is.
func (cq *CQ) index(i int) int {
	if i += cq.head; i >= len(cq.ring) {
		return i - len(cq.ring)
	}
	return i
}

// add returns an entry of the QP for the caller to fill, or nil if there is no room,
// which is fatal to the QP. Errors count as solicited.
func (cq *CQ) add(qp *QP, solicited bool) *cqEntry {
	if cq.armed && (solicited || !cq.solicitedOnly) {
		cq.armed = false
		cq.noteSleepers()
		cq.channel.queue.Add(cq)
	}
	cq.wakeWaiter()
	if cq.count < len(cq.ring) && !cq.overflowed {
		cq.count++
		entry := &cq.ring[cq.index(cq.count-1)]
		entry.Completion = Completion{}
		entry.QPN = qp.number
		return entry
	}
	if !cq.overflowed {
		cq.overflowed = true
		cq.dev.events.queue.Add(Event{Type: EventCQOverflow, CQ: cq})
	}
	if qp.attr.State != Error {
		qp.raise(EventQPFatal)
		qp.fail(ErrOverflow)
	}
	return nil
}

// purge removes the completions of a QP's own work. cq may be nil.
func (cq *CQ) purge(qp *QP) {
	if cq == nil {
		return
	}
	kept := 0
	for i := range cq.count {
		entry := cq.ring[cq.index(i)]
		cq.ring[cq.index(i)] = cqEntry{}
		if entry.sender != qp && entry.receiver != qp {
			cq.ring[cq.index(kept)] = entry
			kept++
		}
	}
	cq.count = kept
}

func (cq *CQ) wakeWaiter() {
	if cq.waiters > 0 {
		select {
		case cq.wake <- struct{}{}:
		default:
		}
	}
}

func (cq *CQ) noteSleepers() {
	if cq.armed || cq.waiters > 0 {
		cq.dev.sleepers[cq] = struct{}{}
	} else {
		delete(cq.dev.sleepers, cq)
	}
}

func (d *Device) wakeSleepers() {
	for cq := range d.sleepers {
		cq.wakeWaiter()
	}
}

// Channel tells which of several CQs has a completion, on a descriptor that an
// event loop can watch. To block on one CQ, CQ.Wait is simpler.
type Channel struct{ feed[*CQ] }

// NewChannel returns a Channel for the CQs of any Device.
func NewChannel() (*Channel, error) {
	queue, err := notify.New[*CQ]()
	if err != nil {
		return nil, err
	}
	return &Channel{feed[*CQ]{queue}}, nil
}

// Close closes the descriptor and ends all waits.
func (c *Channel) Close() error { return c.queue.Close() }

// Notify puts the CQ on the channel, once, when it next gains a completion; with
// solicitedOnly, one for a Solicited message or for an error. Completions that
// already wait do not count, so Poll after Notify.
func (cq *CQ) Notify(channel *Channel, solicitedOnly bool) error {
	d := cq.dev
	if err := d.enterOpen(&cq.closed); err != nil {
		return err
	}
	defer d.leave()
	cq.solicitedOnly = solicitedOnly && (!cq.armed || cq.solicitedOnly)
	cq.channel, cq.armed = channel, true
	cq.noteSleepers()
	return nil
}
