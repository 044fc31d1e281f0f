package notify

import (
	"context"
	"errors"
	"os"
	"sync"
	"sync/atomic"

	"github.com/xroce/xroce/internal/engine"
)

// blockMemory is for how many events a program that has blocked is expected to again.
const blockMemory = 4

var lastChannel atomic.Uint64

// Channel is a completion channel. It is safe for concurrent use.
type Channel[CQ any] struct {
	id    engine.ChannelID
	queue *Queue[*Arming[CQ]]
	// home is the engine of the first CQ that was armed. No other lends the channel its doorbells.
	home atomic.Pointer[engine.Engine]
	// The program watches polled, and Block's callers sleep on blocked. Each is made when
	// it is first needed, under mu.
	polled, blocked atomic.Pointer[engine.Borrower]
	mu              sync.Mutex
	closed          atomic.Bool

	// home's lock guards the rest. lead is the CQ that an empty event names.
	lead *Arming[CQ]
	// blocks counts down from blockMemory.
	blocks int
}

// NewChannel returns a channel with no events.
func NewChannel[CQ any]() (*Channel[CQ], error) {
	queue, err := New[*Arming[CQ]]()
	if err != nil {
		return nil, err
	}
	return &Channel[CQ]{id: engine.ChannelID(lastChannel.Add(1)), queue: queue}, nil
}

// FD is that of a Queue.
func (c *Channel[CQ]) FD() int { return c.queue.FD() }

// Ready reports whether an event waits.
func (c *Channel[CQ]) Ready() bool { return c.queue.Ready() }

// PollFD returns a descriptor that is readable while events wait, and may be when packets do.
func (c *Channel[CQ]) PollFD() (int, error) {
	b, err := c.borrower(&c.polled)
	if err != nil {
		return -1, err
	}
	return b.FD(), nil
}

func (c *Channel[CQ]) borrower(made *atomic.Pointer[engine.Borrower]) (*engine.Borrower, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed.Load() {
		return nil, os.ErrClosed
	}
	if made.Load() == nil {
		b, err := engine.NewBorrower(c.id, c.queue.fd)
		if err != nil {
			return nil, err
		}
		made.Store(b)
	}
	return made.Load(), nil
}

// enter returns the home engine with its lock taken, or nil.
func (c *Channel[CQ]) enter() *engine.Engine {
	if e := c.home.Load(); e != nil && e.Enter() {
		return e
	}
	return nil
}

// Next removes the oldest event, if there is one.
func (c *Channel[CQ]) Next() (cq CQ, ok bool) {
	cq, _, ok = c.Take(false)
	return cq, ok
}

// Take is Next. With orEmpty it never fails a caller that has seen PollFD readable, but
// gives it an empty event, which has no completion behind it.
func (c *Channel[CQ]) Take(orEmpty bool) (cq CQ, empty, ok bool) {
	e := c.enter()
	if e != nil {
		defer e.Unlock()
		defer e.Rest()
		e.Collect(c.id, c.Ready())
		empty = c.polled.Load().Shown() && orEmpty && c.lead != nil
	}
	a, ok := c.queue.Next()
	if empty = empty && !ok; empty {
		a = c.lead
		a.disarm()
	} else if !ok {
		return cq, false, false
	}
	if e != nil && a.engine == e {
		e.Took(c.id, a.id, empty)
		c.blocks = max(c.blocks-1, 0)
	}
	return a.cq, empty, true
}

// Wait is Next that blocks. It returns os.ErrClosed once the channel is closed.
func (c *Channel[CQ]) Wait(ctx context.Context) (CQ, error) {
	for {
		cq, ok := c.Next()
		if ok {
			return cq, nil
		}
		if err := c.queue.await(ctx); err != nil {
			return cq, err
		}
	}
}

// Block is for a thread that has found no event, and means to sleep in poll(2). It spins
// first if asked to, and returns the descriptor to sleep on, or -1 if there is no need.
// Next must follow.
func (c *Channel[CQ]) Block(spin bool) (fd int) {
	e := c.enter()
	if e == nil {
		return c.queue.fd
	}
	defer e.Unlock()
	c.blocks = blockMemory
	if spin {
		e.Spin(c.Ready)
	}
	if c.Ready() || e.Closed() {
		e.Rest()
		return -1
	}
	b := e.Block(c.id, func() *engine.Borrower {
		b, _ := c.borrower(&c.blocked) // without one, waking is only slower
		return b
	})
	if b == nil {
		return c.queue.fd
	}
	return b.FD()
}

// Close closes the descriptors and ends all waits.
func (c *Channel[CQ]) Close() (err error) {
	c.mu.Lock()
	again := c.closed.Swap(true)
	c.mu.Unlock()
	if again {
		return nil
	}
	e := c.enter()
	for _, made := range []*atomic.Pointer[engine.Borrower]{&c.polled, &c.blocked} {
		if b := made.Swap(nil); b != nil {
			if e != nil {
				e.Recall(b)
			}
			err = errors.Join(err, b.Close())
		}
	}
	if e != nil {
		e.Leave()
	}
	return errors.Join(err, c.queue.Close())
}
