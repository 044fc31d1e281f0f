package engine

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// A Borrower is an epoll set on which a program sleeps for the events of a channel. An
// engine may lend it the doorbells, and that engine's lock then guards it.
type Borrower struct {
	epoll   int
	channel ChannelID
	// shown is set if the set may have been readable for a doorbell.
	shown bool
}

// NewBorrower returns a set that is readable whenever the descriptor events is.
func NewBorrower(channel ChannelID, events int) (*Borrower, error) {
	epoll, err := newEpoll()
	if err != nil {
		return nil, err
	}
	if err := unix.EpollCtl(epoll, unix.EPOLL_CTL_ADD, events, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: notDoorbell}); err != nil {
		return nil, errors.Join(fmt.Errorf("watch an event descriptor: %w", err), unix.Close(epoll))
	}
	return &Borrower{epoll: epoll, channel: channel}, nil
}

// FD returns the set's descriptor, and needs no lock.
func (b *Borrower) FD() int { return b.epoll }

// Close follows Recall, and needs no lock.
func (b *Borrower) Close() error { return unix.Close(b.epoll) }

// Shown reports whether the set may have been readable with no event, since the last call.
func (b *Borrower) Shown() (shown bool) {
	if b != nil {
		shown, b.shown = b.shown, false
	}
	return shown
}

// lend moves the doorbells to b. The kernel refuses if the program has nested it too deeply.
func (e *Engine) lend(b *Borrower) {
	if e.holder == b {
		return
	}
	e.takeBack()
	e.Policy.loan.relayed = b == &e.relay.Borrower
	if e.alarm.lend(b.epoll) {
		e.holder = b
		e.exposed = e.armed != WakeNever
	} else {
		e.Policy.loan.refused()
	}
}

func (e *Engine) takeBack() {
	if b := e.holder; b != nil {
		// Whether a doorbell has rung can no longer be told.
		b.shown = true
		e.alarm.takeBack(b.epoll)
		e.holder, e.exposed = nil, false
	}
}

// Recall ends the loan, if it is to b. The engine must Rest afterwards.
func (e *Engine) Recall(b *Borrower) {
	if b != nil && e.holder == b {
		e.takeBack()
		e.Policy.loan.end()
	}
}

// Announced follows each event that is added to a channel.
func (e *Engine) Announced() { e.Policy.loan.announce() }

// Collect comes before a caller looks for an event of a channel, and does the work that
// its borrowers may have been woken for. ready says that an event waits already.
func (e *Engine) Collect(channel ChannelID, ready bool) {
	slept := e.Policy.loan.maySleep()
	e.Policy.loan.unblock(channel)
	now, b := e.Now(), e.holder
	if b == nil || b.channel != channel || !e.exposed && (ready || !slept) {
		return
	}
	rung := e.alarm.answer(b.epoll)
	b.shown = b.shown || rung
	e.Pass(now)
	e.exposed = false
	if rung {
		e.Policy.loan.woke()
	}
}

// Took follows Collect, if the caller has an event.
func (e *Engine) Took(channel ChannelID, cq CQID, empty bool) {
	e.Policy.loan.take(channel, cq, empty, e.latest)
}

// Armed follows the arming of a CQ.
func (e *Engine) Armed(cq CQID) {
	e.Policy.loan.advance(cq, armed)
	if e.holder == nil {
		e.Pass(e.Now())
	}
	e.Rest()
}

// TookMessage follows a poll that has returned a receive, of a CQ that has a channel.
func (e *Engine) TookMessage() { e.Policy.loan.owesReply = true }

// Drained follows a poll that has found such a CQ empty. b is the set that its program is
// likely to sleep on next, if that may have the doorbells. It may let go of the lock meanwhile.
func (e *Engine) Drained(cq CQID, b *Borrower) {
	l := &e.Policy.loan
	ended := l.job.cq == cq
	l.advance(cq, drained)
	if b != nil && e.alarm != nil && !l.relayed && l.grants(e.latest) {
		if e.holder == nil || l.last == b.channel && l.run >= promptEvents {
			l.hidden = false
			e.lend(b)
			ended = true
		}
		if l.lingers() {
			e.linger()
			ended = true
		}
	}
	if ended && l.active {
		e.Rest()
	}
}

// linger leaves the event that it waits for to the program's event loop, which has other work too.
func (e *Engine) linger() {
	l := &e.Policy.loan
	e.Policy.spinners++
	found := e.pollUntil(e.latest.Add(lingerTime), func() bool { return !l.asleep() })
	e.Policy.spinners--
	l.lingering.note(found)
}

// Block comes before a caller sleeps on a channel, and returns the set to sleep on, or nil
// if the channel's own descriptor will do. borrower makes that set, or fails with nil.
func (e *Engine) Block(channel ChannelID, borrower func() *Borrower) (b *Borrower) {
	l := &e.Policy.loan
	if e.alarm != nil && !l.relayed && l.grants(e.Now()) {
		l.block(channel)
		if b = borrower(); b == nil {
			e.takeBack()
			l.refused()
		} else {
			e.lend(b)
		}
	}
	e.Rest()
	return b
}
