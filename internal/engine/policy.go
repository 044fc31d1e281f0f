package engine

import (
	"time"

	"github.com/xroce/xroce/internal/mono"
)

const (
	// wakeCost is about what it takes to wake a sleeping thread: ten small messages.
	wakeCost = 20 * time.Microsecond
	// spinTime outlasts a peer's wake-up, or two ends that answer each other would both
	// keep falling asleep. A caller that polls again within it is polling in a loop.
	spinTime = 10 * wakeCost
	// Putting off the watchdog costs up to wakeCost in a virtual machine, so it grows
	// between these bounds, as this share of the time spent in poll mode.
	minWatchdog, maxWatchdog, watchdogShare = time.Millisecond, 16 * time.Millisecond, 8
	// maxBackoff bounds a backoff.
	maxBackoff = 256
	// workMemory is how long one-sided work makes more of it likely.
	workMemory = time.Second
)

// Wake says which arrivals should wake the background goroutine.
type Wake uint8

// The levels.
const (
	WakeNever Wake = iota
	// WakeOnWork is for one-sided work, which the program would not poll for.
	WakeOnWork
	// WakeOnLikelyWork is that too, while peers are sending some. A source that cannot
	// tell work from other arrivals wakes for all from this level on, and for none below.
	WakeOnLikelyWork
	WakeOnAny
)

// Policy decides who waits for packets, and how: by polling, by spinning for a while,
// or asleep. It is handed every event and the time, and has no threads and no clock.
// It is not safe for concurrent use.
//
// In event mode, arrivals and timers wake the background goroutine. Two polls in
// quick succession start poll mode, in which the caller does all the work and keeps
// putting off a watchdog. When that fires, event mode is back.
type Policy struct {
	// OneCPU says that nothing else can run while a caller spins.
	OneCPU bool
	// MixedTrains says that packets of different QPs can share a train.
	MixedTrains bool
	// SpareCore reports whether, just now, some CPU has nothing to run.
	SpareCore func() bool

	pollMode           bool
	pollModeSince      mono.Time
	lastPoll, lastPost mono.Time
	// waited is the newest.
	waited wait
	// workLikelyUntil follows from UnsortedWork.
	workLikelyUntil mono.Time
	// returning says that the last poll found nothing, so that its caller is sure to be back.
	returning bool
	// sleepers counts the CQs that are armed or waited on, and spinners the callers that spin.
	sleepers, spinners int

	callers, background backoff
	// backgroundSpin is the background goroutine's present spin, if it has one.
	backgroundSpin Spin
	hold           hold
	burst          burst
	reply          reply
	loan           loan
}

// backoff passes up ever more chances at something that keeps being in vain.
type backoff struct{ length, skip int }

func (b *backoff) allows() bool {
	if b.skip == 0 {
		return true
	}
	b.skip--
	return false
}

func (b *backoff) note(paid bool) {
	if paid {
		b.length /= 2
		return
	}
	b.length = min(2*b.length+1, maxBackoff)
	b.skip = b.length
}

// A Spin is a wait by polling.
type Spin struct {
	Until mono.Time
	// full is false if backoff has cut it short, and its outcome then teaches nothing.
	full bool
}

func (b *backoff) startSpin(now mono.Time) Spin {
	if b.allows() {
		return Spin{now.Add(spinTime), true}
	}
	return Spin{now.Add(wakeCost), false}
}

func (b *backoff) endSpin(s Spin, found bool) {
	if s.full {
		b.note(found)
	}
}

// Posted comes before each post to a send queue.
func (p *Policy) Posted(now mono.Time) {
	p.lastPost = now
	p.hold.endRound(now)
	p.reply.posted(now)
	p.loan.owesReply = false
}

// Polled follows a poll, or a post in poll mode, and says whether its caller is sure to be back.
func (p *Policy) Polled(began, ended mono.Time, returning bool) {
	if !p.pollMode && began.Sub(p.lastPoll) < spinTime {
		p.pollMode = true
		p.pollModeSince = began
	}
	p.lastPoll = ended
	p.returning = returning
}

// AddSleepers follows CQs being armed or waited on, or no longer.
func (p *Policy) AddSleepers(n int) { p.sleepers += n }

// StartSpin returns how long a caller that is about to block should poll first.
func (p *Policy) StartSpin(now mono.Time) Spin {
	p.spinners++
	if p.OneCPU {
		return Spin{Until: now}
	}
	return p.callers.startSpin(now)
}

// EndSpin follows each StartSpin.
func (p *Policy) EndSpin(s Spin, found bool) {
	p.spinners--
	p.callers.endSpin(s, found)
	p.returning = false
}

// Woken comes before each pass of the background goroutine.
func (p *Policy) Woken(now mono.Time) {
	if now.Sub(p.lastPoll) >= minWatchdog/2 {
		p.pollMode = false
	}
}

// Served follows that pass, and reports whether the goroutine should make another at
// once. It spins only for a program that makes no calls, which leaves it a core.
func (p *Policy) Served(now mono.Time, found bool) (spin bool) {
	if now.Sub(max(p.lastPoll, p.lastPost)) <= maxWatchdog {
		p.backgroundSpin = Spin{}
		return false
	}
	if found || now >= p.backgroundSpin.Until {
		p.background.endSpin(p.backgroundSpin, found)
		p.backgroundSpin = Spin{}
	}
	if found {
		p.backgroundSpin = p.background.startSpin(now)
	}
	return now < p.backgroundSpin.Until
}

// Plan returns what should ring the doorbells, and the watchdog. That is mono.Never but
// in poll mode and during a loan.
func (p *Policy) Plan() (wake Wake, watchdog mono.Time) {
	switch l := &p.loan; {
	case !l.active:
		return p.planByMode()
	case l.relayed:
		wake, _ = p.planByMode()
	case l.asleep() && l.maySleep() && p.spinners == 0:
		wake = WakeOnAny
	}
	return wake, p.loan.deadline()
}

func (p *Policy) planByMode() (wake Wake, watchdog mono.Time) {
	if !p.pollMode || p.sleepers > 0 && p.spinners == 0 {
		return WakeOnAny, mono.Never
	}
	watchdog = p.lastPoll.Add(min(max(p.lastPoll.Sub(p.pollModeSince)/watchdogShare, minWatchdog), maxWatchdog))
	if p.returning {
		return WakeNever, watchdog
	}
	if p.lastPoll < p.workLikelyUntil {
		return WakeOnLikelyWork, watchdog
	}
	return WakeOnWork, watchdog
}

// UnsortedWork follows one-sided work from a source that cannot tell it from other
// arrivals before it is received.
func (p *Policy) UnsortedWork(now mono.Time) { p.workLikelyUntil = now.Add(workMemory) }

// putOff follows the start of a wait to send, which may last until the time that it returns.
func (p *Policy) putOff(now mono.Time, limit time.Duration) (deadline mono.Time) {
	p.waited = wait{now, limit}
	return now.Add(limit)
}

// A wait is one of packets for company.
type wait struct {
	since mono.Time
	limit time.Duration
}

// timer returns between which times the timer should fire in poll mode. It stays near from
// one wait to the next, since moving it is a system call.
func (p *Policy) timer(now, watchdog mono.Time) (earliest, latest mono.Time) {
	switch w := p.waited; {
	case p.burst.waitingSince != 0 || p.reply.awaited:
		return w.since.Add(w.limit / 3), w.since.Add(w.limit)
	case now.Sub(w.since) < w.limit:
		return now.Add(w.limit / 3), now.Add(w.limit)
	default:
		return p.lastPoll.Add(minWatchdog / 2), watchdog
	}
}
