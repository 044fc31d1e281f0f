package verbs

import (
	"context"

	"github.com/xroce/xroce/internal/notify"
	"github.com/xroce/xroce/internal/rdma"
)

// Channel tells which of several CQs has a completion, on a descriptor that an
// event loop can watch. To block on one CQ, CQ.Wait is simpler.
type Channel notify.Channel[*CQ]

// NewChannel returns a Channel for the CQs of any Device.
func NewChannel() (*Channel, error) {
	c, err := notify.NewChannel[*CQ]()
	return (*Channel)(c), err
}

func (c *Channel) events() *notify.Channel[*CQ] { return (*notify.Channel[*CQ])(c) }

// FD returns an eventfd that is readable while events wait. A caller may make it
// non-blocking, and may wait by reading from it if Next follows each read.
func (c *Channel) FD() int { return c.events().FD() }

// PollFD returns a faster descriptor, for poll and epoll only. While the program is busy
// with events, a packet's arrival itself makes it readable, so Next may then find none.
func (c *Channel) PollFD() (int, error) {
	fd, err := c.events().PollFD()
	return fd, ownClosed(err)
}

// Next removes the oldest event, if there is one.
func (c *Channel) Next() (*CQ, bool) { return c.events().Next() }

// Wait is Next that blocks.
func (c *Channel) Wait(ctx context.Context) (*CQ, error) {
	cq, err := c.events().Wait(ctx)
	return cq, ownClosed(err)
}

// Close closes the descriptors and ends all waits.
func (c *Channel) Close() error { return c.events().Close() }

// Notify puts the CQ on the channel, once, when it next gains a completion; with
// solicitedOnly, one for a Solicited message or for an error. Completions that
// already wait do not count, so Poll after Notify.
func (cq *CQ) Notify(channel *Channel, solicitedOnly bool) error {
	if channel == nil {
		return rdma.Errorf(ErrInvalid, "Notify needs a Channel")
	}
	d := cq.dev
	if err := d.enter(&cq.closed); err != nil {
		return err
	}
	defer d.engine.Unlock()
	if !cq.arming.Used() {
		d.provider.ExpectEvents()
	}
	cq.arming.Arm(channel.events(), solicitedOnly)
	return nil
}
