// Package engine runs a device: it has the lock, the timers and the waiting policy.
//
// Whoever posts also transmits, and whoever polls also receives and runs the timers.
// A background goroutine does all that while nobody polls.
package engine

import (
	"runtime"
	"time"

	"github.com/xroce/xroce/internal/mono"
)

// A Source is the provider whose work an Engine drives. The engine holds the lock
// for every call but those of the Doorbell.
type Source interface {
	// Pending reports whether anything has arrived for Receive.
	Pending() bool
	// Receive handles what has arrived so far, and reports whether there was anything.
	Receive(now mono.Time) bool
	// Transmit sends what is ready, and returns when it is next needed.
	Transmit(now mono.Time) (due mono.Time)
	// Arm says which arrivals should ring the doorbell, and reports whether that is a
	// change. It holds for every arrival that Pending does not see afterwards.
	Arm(Wake) (changed bool)
}

// A Doorbell wakes the background goroutine, or a Borrower.
type Doorbell interface {
	// FD returns a descriptor that epoll reports once the doorbell has rung.
	FD() int
	// Answer forgets that it has rung.
	Answer()
}

// Clock is the time of a simulated network, which then plays the background goroutine.
type Clock interface {
	Now() mono.Time
	// WakeAt says when the next pass is needed, if no packet comes first.
	WakeAt(deadline mono.Time)
}

// Engine drives one Source. Unless a method says otherwise, its caller holds the lock.
type Engine struct {
	lock
	Timers Timers
	Policy Policy

	source Source
	clock  Clock // nil for the real one
	// alarm wakes the background goroutine, and is nil on a simulated clock.
	alarm *alarm
	// latest is the newest reading of the clock.
	latest      mono.Time
	transmitDue mono.Time
	// armed is the last that the source was told. Ringing the doorbell may have disarmed it.
	armed Wake
	// holder has the doorbells, unless it is nil. exposed is set if they have been armed
	// since it last answered them.
	holder  *Borrower
	exposed bool
	relay   relay
	// mayWait is set from MayWait to EndPost, and owesAck by OwesAck.
	mayWait, owesAck bool
}

// New returns an engine that is yet to Start. clock is nil for the real one.
func New(source Source, clock Clock) *Engine {
	return &Engine{
		// On a simulated clock, nothing happens while a caller spins.
		Policy: Policy{OneCPU: runtime.NumCPU() == 1 || clock != nil, SpareCore: spareCore},
		source: source, clock: clock, transmitDue: mono.Never,
	}
}

// Now reads the clock.
func (e *Engine) Now() mono.Time {
	if e.clock != nil {
		e.latest = e.clock.Now()
	} else {
		e.latest = mono.Now()
	}
	return e.latest
}

// Latest returns the newest reading of the clock.
func (e *Engine) Latest() mono.Time { return e.latest }

// Receive brings the queues up to date with what has arrived.
func (e *Engine) Receive() { e.receive(e.Now()) }

func (e *Engine) receive(now mono.Time) (arrived bool) {
	arrived = e.source.Receive(now)
	if arrived && e.holder != nil {
		e.holder.shown = e.holder.shown || e.exposed
		e.Policy.loan.arrived(e.serving.Load())
	}
	return arrived
}

// Leave finishes whatever a change has set going, and drops the lock.
func (e *Engine) Leave() {
	if !e.closed {
		now := e.Now()
		e.Pass(now)
		e.rest(now)
	}
	e.Unlock()
}

// Pass is one turn of the engine, and reports whether anything had arrived. That comes
// before the timers, so that an ACK that has arrived never counts as late.
func (e *Engine) Pass(now mono.Time) (arrived bool) {
	arrived = e.receive(now)
	e.Timers.expire(now)
	e.transmit(now)
	return arrived
}

func (e *Engine) transmit(now mono.Time) {
	e.Policy.burst.sent(now, e.serving.Load())
	e.Policy.reply.sent()
	e.transmitDue = e.source.Transmit(now)
}

// putOffTransmit leaves what is ready to the next pass, which the timer makes sure of.
func (e *Engine) putOffTransmit(now mono.Time, limit time.Duration) {
	e.transmitDue = min(e.transmitDue, e.Policy.putOff(now, limit))
}

// SendWaiting sends the posts that wait for company. It comes before whatever they would
// not survive, or that should see their completions.
func (e *Engine) SendWaiting() {
	if e.Policy.burst.waitingSince != 0 {
		e.transmit(e.Now())
	}
}

// Offload runs slow work without the lock, and then finish with it, unless the
// engine has closed. On a simulated clock it does both at once.
func (e *Engine) Offload(work func() error, finish func(error)) {
	if e.clock != nil {
		finish(work())
		return
	}
	go func() {
		err := work()
		if e.Enter() {
			finish(err)
			e.Leave()
		}
	}()
}

// BeginPost comes before work is put on a send queue, and returns the time.
func (e *Engine) BeginPost() mono.Time {
	now := e.latest
	if e.Policy.burst.needsClock() {
		now = e.Now()
	}
	e.Policy.Posted(now)
	return now
}

// MayWait says that the work of the post under way, with any that is waiting already, could
// share its system call with more.
func (e *Engine) MayWait() { e.mayWait = true }

// EndPost sends that work, or leaves it for the next pass if it is part of a burst.
func (e *Engine) EndPost(now mono.Time) {
	burst, mayWait := &e.Policy.burst, e.mayWait
	e.mayWait = false
	first := burst.waitingSince == 0
	if !mayWait || e.AckWaits() || !burst.waits(now, e.Policy.MixedTrains && e.Policy.loan.eventsWait()) {
		if !first {
			now = e.Now()
		}
		e.sendPost(now)
		if burst.posts > 0 {
			burst.lastEnded = e.Now()
		}
	} else if first {
		e.putOffTransmit(now, maxWait)
		e.rest(now)
	}
}

func (e *Engine) sendPost(now mono.Time) {
	e.disarm()
	e.transmit(now)
	if e.Policy.pollMode {
		// A run of posts between two polls is no absence.
		e.Pass(now)
		e.Policy.Polled(now, e.latest, e.Policy.returning)
	}
	e.rest(now)
}

// BeginPoll does the work that may fill a CQ, and returns the time. idle says that
// the caller has nothing to collect so far.
func (e *Engine) BeginPoll(idle bool) mono.Time {
	now := e.Now()
	if !idle && e.Policy.reply.due(now) || e.Policy.gathersReplies(now, idle) {
		return now // the caller is collecting what it will reply to
	}
	e.owesAck = false
	e.receive(now)
	e.Timers.expire(now)
	if e.owesAck && e.Policy.reply.received(e.latest) {
		e.putOffTransmit(now, MaxAckDelay)
	} else {
		e.transmit(now)
	}
	return now
}

// OwesAck says, at the end of Source.Receive, that all there is to send is the ACK of a
// whole message, and that it could share a system call with the program's reply.
func (e *Engine) OwesAck() { e.owesAck = true }

// AckWaits reports whether such an ACK is waiting.
func (e *Engine) AckWaits() bool { return e.Policy.reply.awaited }

// EndPoll follows BeginPoll, once the caller has taken what it found.
func (e *Engine) EndPoll(began mono.Time, found bool) {
	e.Policy.burst.end()
	e.Policy.Polled(began, e.latest, !found)
	e.rest(began)
}

// Spin polls until ready reports true, or the policy has the caller block instead.
// It lets go of the lock between passes, so the engine may be closed afterwards.
func (e *Engine) Spin(ready func() bool) {
	spin := e.Policy.StartSpin(e.Now())
	e.Policy.EndSpin(spin, e.pollUntil(spin.Until, ready))
}

func (e *Engine) pollUntil(deadline mono.Time, ready func() bool) (found bool) {
	for !e.closed {
		now := e.BeginPoll(true)
		e.EndPoll(now, false)
		if found = ready(); found || now >= deadline {
			break
		}
		e.Unlock()
		e.Lock()
	}
	return found
}

// Rest follows a Spin after which the caller does not poll, or a change to what it waits for.
func (e *Engine) Rest() {
	if !e.closed {
		e.rest(e.latest)
	}
}

// Placed follows the end of a peer's WRITE that the library has placed.
func (e *Engine) Placed(now mono.Time) { e.Policy.Placed(now, e.serving.Load()) }

// disarm keeps the ACKs that the holder of the lock is about to draw from waking anyone.
// On a veth they arrive before sending returns, and rest finds them.
func (e *Engine) disarm() {
	if e.armed == WakeOnAny {
		e.arm(WakeNever)
	}
}

func (e *Engine) arm(wake Wake) (changed bool) {
	e.armed = wake
	e.exposed = e.exposed || wake != WakeNever && e.holder != nil
	return e.source.Arm(wake)
}

func (e *Engine) nextDue() mono.Time { return min(e.Timers.next(), e.transmitDue) }

// rest arranges for the next pass to happen, whatever the caller does next.
func (e *Engine) rest(now mono.Time) {
	if e.clock != nil {
		e.clock.WakeAt(e.nextDue())
		return
	}
	if e.dismissBackground() {
		e.alarm.forget() // it may have fired
	}
	if e.holder != nil && e.Policy.loan.over(now) {
		e.Recall(e.holder)
	}
	wake, watchdog := e.Policy.Plan()
	// With no watchdog, nothing else would find what a dismissed goroutine was woken for.
	if changed := e.arm(wake); (changed && wake != WakeNever || wake == WakeOnAny) && e.source.Pending() {
		e.Pass(now)
		e.arm(wake)             // the source may have gained a link
		if e.source.Pending() { // more than a batch, for which no doorbell will ring
			e.transmitDue = now
		}
	}
	switch {
	case watchdog == mono.Never:
		e.Timers.correct()
		e.alarm.ensure(e.nextDue())
	case e.holder != nil:
		_, due := e.Policy.timer(now, watchdog)
		due = min(due, e.transmitDue)
		if e.Policy.loan.maySleep() { // Then no timer can be left to its next call.
			e.Timers.correct()
			due = min(due, e.Timers.next())
		}
		// One that keeps receding is moved only when it is near, since that is a system call.
		e.alarm.putOff(due, now.Add(min(due.Sub(now)/3, maxWait)))
	default:
		earliest, latest := e.Policy.timer(now, watchdog)
		e.alarm.putOff(latest, earliest)
	}
}
