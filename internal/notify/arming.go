package notify

import (
	"slices"

	"github.com/xroce/xroce/internal/engine"
)

// Arming is a CQ's request for one event. Its engine's lock guards it.
type Arming[CQ any] struct {
	cq     CQ
	id     engine.CQID
	engine *engine.Engine
	// channel is the newest of all the channels that it has been armed on.
	channel              *Channel[CQ]
	channels             []*Channel[CQ]
	armed, solicitedOnly bool
}

// NewArming returns that of a new CQ.
func NewArming[CQ any](cq CQ, id engine.CQID, e *engine.Engine) Arming[CQ] {
	return Arming[CQ]{cq: cq, id: id, engine: e}
}

// Used reports whether the CQ has ever been armed.
func (a *Arming[CQ]) Used() bool { return a.channel != nil }

func (a *Arming[CQ]) atHome() bool { return a.channel.home.Load() == a.engine }

// Arm asks for an event on the channel.
func (a *Arming[CQ]) Arm(channel *Channel[CQ], solicitedOnly bool) {
	a.solicitedOnly = solicitedOnly && (!a.armed || a.solicitedOnly)
	if a.channel != channel || a.solicitedOnly {
		a.stopLeading()
	}
	if a.channel != channel {
		a.channel = channel
		channel.home.CompareAndSwap(nil, a.engine)
		channel.queue.Reserve(a)
		if !slices.Contains(a.channels, channel) {
			a.channels = append(a.channels, channel)
		}
	}
	if !a.armed {
		a.armed = true
		a.engine.Policy.AddSleepers(1)
	}
	a.engine.Armed(a.id)
}

func (a *Arming[CQ]) stopLeading() {
	if c := a.channel; c != nil && a.atHome() && c.lead == a {
		c.lead = nil
		a.engine.Recall(c.polled.Load())
	}
}

func (a *Arming[CQ]) disarm() {
	if a.armed {
		a.armed = false
		a.engine.Policy.AddSleepers(-1)
	}
}

// Announce follows each completion.
func (a *Arming[CQ]) Announce(solicited bool) {
	if !a.armed || a.solicitedOnly && !solicited {
		return
	}
	a.disarm()
	if a.channel.queue.Add(a) && a.atHome() {
		a.engine.Announced()
	}
}

// Drained follows a poll that has found the CQ empty, and may let go of the lock meanwhile.
// Only a program that polls an armed CQ until it is empty is known to bear empty events.
func (a *Arming[CQ]) Drained() {
	if !a.atHome() {
		return
	}
	var b *engine.Borrower
	if c := a.channel; a.armed && !a.solicitedOnly && c.blocks == 0 {
		c.lead = a
		b = c.polled.Load()
	}
	a.engine.Drained(a.id, b)
}

// Withdraw ends the events of a CQ that is closing. The engine must rest afterwards.
func (a *Arming[CQ]) Withdraw() {
	a.disarm()
	a.stopLeading()
	for _, channel := range a.channels {
		channel.queue.Remove(a)
	}
}
