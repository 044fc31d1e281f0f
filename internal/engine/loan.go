package engine

import "github.com/xroce/xroce/internal/mono"

const (
	// promptEvents in a row, each within minWatchdog of the last, earn a program the doorbells.
	promptEvents = 4
	// A wake-up that brings no event on any channel weighs as much as idleWeight events,
	// and maxIdle of that weight ends a loan.
	idleWeight, maxIdle = 4, 16
	// lingerTime outlasts a peer's wake-up. It is well under spinTime, since the program
	// may have other descriptors to serve.
	lingerTime = 3 * wakeCost
)

// ChannelID tells completion channels apart.
type ChannelID uint64

// loan is the part of the Policy for a program that keeps coming for events. The doorbells
// are then lent to whatever it sleeps on, so that a packet wakes the program itself, and not
// the background goroutine first. They are silent while the program is sure to be back: an
// event waits for it, or it has yet to drain and arm the CQ of the last. A watchdog takes
// them back if it stops coming.
type loan struct {
	// lastCall is when the program last took an event, or a goroutine went to sleep.
	lastCall mono.Time
	// prompt counts the events in a row that came promptly, and run those from one channel.
	prompt, run int
	last        ChannelID
	// owesReply is set from the poll of a message to the next post.
	owesReply          bool
	backoff, lingering backoff
	term
}

// A term is what is known of one loan.
type term struct {
	// relayed is set if the loan is to goroutines, which take no events.
	active, relayed bool
	// hidden is set while the doorbells are in a set that only a blocked caller sleeps on.
	hidden bool
	// taken and untaken count events.
	taken, untaken int
	job            job
	// sleeper is the channel on which a caller is blocked, or 0.
	sleeper ChannelID
	// mayLinger is set from an event until the program has lingered once.
	mayLinger bool
	// announced is set if there has been an event since the last wake-up.
	announced bool
	idle      int
	// neglected is set if the background goroutine has found arrivals since lastCall, and
	// shared once several threads are seen to wait, of which one would hold up the others.
	neglected, shared bool
}

// A job lasts from an event until its CQ has been both drained and armed.
type job struct {
	channel ChannelID
	cq      CQID
	done    step
}

type step uint8

const (
	drained step = 1 << iota
	armed
)

func (l *loan) call(now mono.Time) {
	l.prompt++
	if now.Sub(l.lastCall) >= minWatchdog {
		l.prompt = 0
	}
	l.lastCall = now
	l.neglected = false
}

// grants reports whether the doorbells are to be lent now, or still.
func (l *loan) grants(now mono.Time) bool {
	if !l.active && l.prompt >= promptEvents && now < l.deadline() {
		l.term = term{active: l.backoff.allows()}
		l.prompt = promptEvents - 1 // so that backoff counts events
	}
	return l.active
}

// announce follows each event that is added to a channel.
func (l *loan) announce() {
	l.untaken++
	l.announced = true
}

// arrived follows a pass that has found something.
func (l *loan) arrived(inBackground bool) { l.neglected = l.neglected || inBackground }

// woke follows a ring of the doorbells that the program has seen.
func (l *loan) woke() {
	if !l.announced {
		l.idle += idleWeight
	}
	l.announced = false
}

// take follows an event. An empty one is only the end of a wake-up that was for no CQ of its channel.
func (l *loan) take(channel ChannelID, cq CQID, empty bool, now mono.Time) {
	l.call(now)
	l.shared = l.shared || l.sleeper != 0 || l.job.channel != 0 && l.job.channel != channel
	l.job = job{channel: channel, cq: cq}
	l.mayLinger = true
	if empty {
		return
	}
	l.taken++
	l.untaken = max(l.untaken-1, 0)
	l.idle = max(l.idle-1, 0)
	if l.run++; channel != l.last {
		l.last, l.run = channel, 1
	}
}

// advance follows a step towards the end of a CQ's job.
func (l *loan) advance(cq CQID, done step) {
	if cq != l.job.cq {
		return
	}
	if l.job.done |= done; l.job.done == drained|armed {
		l.job = job{}
	}
}

// block comes before a caller sleeps on a channel, and unblock after.
func (l *loan) block(channel ChannelID) {
	l.shared = l.shared || l.sleeper != 0
	l.sleeper, l.hidden = channel, true
	l.job = job{}
}

func (l *loan) unblock(channel ChannelID) {
	if l.sleeper == channel {
		l.sleeper = 0
	}
}

// park comes before a goroutine sleeps.
func (l *loan) park(now mono.Time) {
	l.call(now)
	l.shared = l.shared || !l.relayed
	if l.relayed {
		l.taken++
	}
}

// asleep reports whether the program may be waiting for a doorbell.
func (l *loan) asleep() bool { return l.sleeper != 0 || l.untaken == 0 && l.job.channel == 0 }

// maySleep reports whether the program can sleep on the doorbells before its next call.
func (l *loan) maySleep() bool { return l.sleeper != 0 || !l.hidden }

// eventsWait reports whether the program is about to take another event.
func (l *loan) eventsWait() bool { return l.active && !l.relayed && l.untaken > 0 && l.sleeper == 0 }

// lingers reports whether a caller that has drained its last CQ should poll on for a while,
// since it is about to sleep, and has lately had its next event sooner than it could wake.
func (l *loan) lingers() bool {
	if !l.mayLinger || l.owesReply || !l.asleep() {
		return false
	}
	l.mayLinger = false
	return l.lingering.allows()
}

func (l *loan) deadline() mono.Time { return l.lastCall.Add(minWatchdog) }

// over reports whether the doorbells should go back.
func (l *loan) over(now mono.Time) bool { return now >= l.deadline() || l.shared || l.idle > maxIdle }

// end follows their return.
func (l *loan) end() {
	harmless := l.asleep() && !l.neglected && !l.shared && l.idle <= maxIdle
	l.backoff.note(harmless || l.taken >= maxBackoff)
	l.prompt = 0
	l.term = term{}
}

// refused follows a loan that the kernel would not have.
func (l *loan) refused() {
	l.neglected = true
	l.end()
}
