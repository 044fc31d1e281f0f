package cm

import (
	"context"
	"errors"
	"os"
	"slices"

	"github.com/xroce/xroce/internal/notify"
)

// Channel holds the events of any number of IDs, behind a descriptor that an
// event loop can watch.
type Channel struct{ queue *notify.Queue[*Event] }

// NewChannel returns an empty Channel.
func NewChannel() (*Channel, error) {
	queue, err := notify.New[*Event]()
	if err != nil {
		return nil, err
	}
	return &Channel{queue}, nil
}

// FD returns an eventfd that is readable while events wait. A caller may make it
// non-blocking, and may wait by reading from it if Next follows each read.
func (c *Channel) FD() int { return c.queue.FD() }

// Next removes the oldest event, if there is one.
func (c *Channel) Next() (*Event, bool) {
	for {
		event, ok := c.queue.Next()
		if !ok {
			return nil, false
		}
		if event.claim(c) {
			return event.settle(), true
		}
	}
}

// Wait is Next that blocks. It returns net.ErrClosed once the channel is closed.
func (c *Channel) Wait(ctx context.Context) (*Event, error) {
	for {
		event, err := c.queue.Wait(ctx)
		if errors.Is(err, os.ErrClosed) {
			return nil, errClosed
		}
		if err != nil {
			return nil, err
		}
		if event.claim(c) {
			return event.settle(), nil
		}
	}
}

// Close closes the descriptor and ends all waits. Close or migrate its IDs first.
func (c *Channel) Close() error { return c.queue.Close() }

// A mailbox is where an ID's events wait. It is guarded by the host's mu.
type mailbox struct {
	unread []*Event
	// An ID with no channel has its events read by ID.Wait.
	channel *Channel
	arrived chan struct{}
	// hook, if set, is started for each event in place of either.
	hook func(*Event)
	shut bool
}

// owner returns the ID in whose mailbox the event waits.
func (e *Event) owner() *ID {
	if e.Listener != nil {
		return e.Listener
	}
	return e.ID
}

// post needs the host's mu.
func (id *ID) post(e *Event) {
	box := &id.mailbox
	switch {
	case box.shut:
	case box.hook != nil:
		go box.hook(e)
	default:
		box.unread = append(box.unread, e)
		id.announce(e)
	}
}

// announce needs the host's mu.
func (id *ID) announce(e *Event) {
	if box := &id.mailbox; box.channel != nil {
		box.channel.queue.Add(e)
		return
	}
	select {
	case id.mailbox.arrived <- struct{}{}:
	default:
	}
}

func (id *ID) raise(e *Event) {
	id.host.mu.Lock()
	defer id.host.mu.Unlock()
	e.ID = id
	id.post(e)
}

// claim takes an event that came off a channel out of its mailbox, unless its ID
// has closed or migrated in between.
func (e *Event) claim(from *Channel) bool {
	owner := e.owner()
	owner.host.mu.Lock()
	defer owner.host.mu.Unlock()
	i := slices.Index(owner.mailbox.unread, e)
	if i < 0 || owner.mailbox.channel != from {
		return false
	}
	owner.takeUnread(i)
	return true
}

// takeUnread needs the host's mu.
func (id *ID) takeUnread(i int) *Event {
	box := &id.mailbox
	e := box.unread[i]
	box.unread = slices.Delete(box.unread, i, i+1)
	if e.Listener != nil {
		// A request's own events have been held back, so as not to overtake it.
		e.ID.moveTo(box.channel)
	}
	return e
}

// moveTo needs the host's mu.
func (id *ID) moveTo(channel *Channel) {
	box := &id.mailbox
	if box.channel != nil {
		box.channel.queue.Remove(box.unread...)
	}
	box.channel = channel
	for _, e := range box.unread {
		id.announce(e)
	}
}

// Migrate moves the ID and its unread events to another channel, or to none.
func (id *ID) Migrate(channel *Channel) {
	id.host.mu.Lock()
	defer id.host.mu.Unlock()
	id.moveTo(channel)
}

// Wait returns the next event of an ID that has no channel.
func (id *ID) Wait(ctx context.Context) (*Event, error) {
	for {
		e, err := id.nextUnread()
		if err != nil {
			return nil, err
		}
		if e != nil {
			return e.settle(), nil
		}
		select {
		case <-id.mailbox.arrived:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (id *ID) nextUnread() (*Event, error) {
	id.host.mu.Lock()
	defer id.host.mu.Unlock()
	box := &id.mailbox
	switch {
	case box.shut:
		return nil, errClosed
	case box.channel != nil:
		return nil, errHasChannel
	case len(box.unread) == 0:
		return nil, nil
	}
	e := id.takeUnread(0)
	if len(box.unread) > 0 {
		id.announce(box.unread[0]) // for another waiter
	}
	return e, nil
}

// setHook hands the unread events, and all later ones, to hook.
func (id *ID) setHook(hook func(*Event)) {
	id.host.mu.Lock()
	defer id.host.mu.Unlock()
	unread := id.mailbox.unread
	id.mailbox.unread, id.mailbox.hook = nil, hook
	for _, e := range unread {
		id.post(e)
	}
}

// shutMailbox withdraws the unread events, and returns them.
func (id *ID) shutMailbox() []*Event {
	id.host.mu.Lock()
	defer id.host.mu.Unlock()
	box := &id.mailbox
	unread := box.unread
	if box.channel != nil {
		box.channel.queue.Remove(unread...)
	}
	box.unread, box.channel, box.shut = nil, nil, true
	close(box.arrived)
	return unread
}
