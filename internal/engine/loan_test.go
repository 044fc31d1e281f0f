package engine

import (
	"slices"
	"testing"
	"time"
)

// Each of these channels has one CQ, of the same number.
const first, second = 1, 2

// event takes one, a little later.
func (p *program) event(channel ChannelID) {
	p.pass(10 * µs)
	p.loan.announce()
	p.loan.take(channel, CQID(channel), false, p.now)
}

// finish arms and drains a channel's CQ, and reports whether the doorbells are then lent.
func (p *program) finish(channel ChannelID) (lent bool) {
	p.loan.advance(CQID(channel), armed)
	p.loan.advance(CQID(channel), drained)
	return p.loan.grants(p.now)
}

// borrow returns how many events it took to get the doorbells.
func (p *program) borrow() (events int) {
	for lent := false; !lent; events++ {
		p.event(first)
		lent = p.finish(first)
	}
	return events
}

func (p *program) wantWake(t *testing.T, when string, want Wake) {
	t.Helper()
	if wake, watchdog := p.Plan(); wake != want || watchdog != p.loan.lastCall.Add(minWatchdog) {
		t.Errorf("%s, the plan is %d and %d, want %d and the watchdog", when, wake, watchdog, want)
	}
}

func TestOnlyPromptEventsEarnALoan(t *testing.T) {
	p := newProgram()
	for range 100 {
		p.pass(minWatchdog)
		if p.event(first); p.finish(first) {
			t.Fatal("a program with rare events has the doorbells")
		}
	}
	if events := p.borrow(); events != promptEvents {
		t.Errorf("a loan took %d prompt events", events)
	}
	if p.loan.over(p.now.Add(minWatchdog-1)) || !p.loan.over(p.now.Add(minWatchdog)) {
		t.Error("the loan does not end with the watchdog")
	}
	p.loan.end()
	p.wantPlan(t, WakeOnAny, 0)
}

func TestLentDoorbellsRingOnlyIfTheProgramMayBeAsleep(t *testing.T) {
	for _, order := range [][2]step{{armed, drained}, {drained, armed}} {
		p := newProgram()
		p.borrow()
		p.wantWake(t, "with nothing to do", WakeOnAny)
		p.loan.announce()
		p.wantWake(t, "with an event waiting", WakeNever)
		p.loan.take(first, first, false, p.now)
		p.loan.advance(first, order[0])
		p.loan.advance(second, order[1])
		p.wantWake(t, "at work on it", WakeNever)
		p.loan.advance(first, order[1])
		p.wantWake(t, "done with it", WakeOnAny)

		p.loan.announce()
		p.loan.block(second)
		p.wantWake(t, "blocked, with an event on another channel", WakeOnAny)

		p.loan.unblock(second)
		p.loan.take(second, second, false, p.now)
		p.loan.advance(second, drained|armed)
		p.wantWake(t, "done, and yet to block again", WakeNever)
		p.loan.block(second)
		p.wantWake(t, "blocked again", WakeOnAny)
	}
}

func TestHarmfulLoansBackOff(t *testing.T) {
	expire := func(p *program) { p.pass(minWatchdog) }
	for name, c := range map[string]struct {
		do      func(*program)
		harmful bool
	}{
		"traffic stops":      {expire, false},
		"an event is left":   {func(p *program) { p.loan.announce(); expire(p) }, true},
		"a CQ is left":       {func(p *program) { p.event(first); expire(p) }, true},
		"a packet is left":   {func(p *program) { p.loan.arrived(true); expire(p) }, true},
		"two threads block":  {func(p *program) { p.loan.block(first); p.loan.block(first) }, true},
		"two threads work":   {func(p *program) { p.event(first); p.event(second) }, true},
		"one works, one not": {func(p *program) { p.loan.block(first); p.event(second) }, true},
		"a goroutine sleeps": {func(p *program) { p.loan.park(p.now) }, true},
		"idle wake-ups": {func(p *program) {
			for range maxIdle/idleWeight + 1 {
				p.loan.woke()
			}
		}, true},
		"one lapse after many events": {func(p *program) {
			for range maxBackoff {
				p.borrow()
			}
			p.event(first)
			expire(p)
		}, false},
	} {
		p, events := newProgram(), 0
		for range 10 {
			events = p.borrow()
			if c.do(p); !p.loan.over(p.now) {
				t.Fatalf("%s, and the loan goes on", name)
			}
			p.loan.end()
		}
		if backedOff := events > maxBackoff; backedOff != c.harmful || !backedOff && events > promptEvents+1 {
			t.Errorf("%s, and the tenth loan takes %d events", name, events)
		}
	}
}

func TestLoanBearsAnOccasionalIdleWakeUp(t *testing.T) {
	p := newProgram()
	p.borrow()
	for i := range 1000 {
		if i%(idleWeight+1) != 0 {
			p.event(ChannelID(first + i%2))
			p.finish(ChannelID(first + i%2))
		}
		if p.loan.woke(); p.loan.over(p.now) {
			t.Fatalf("the loan ends at wake-up %d", i)
		}
	}
}

func TestLingeringIsForAProgramWithNothingElseToDo(t *testing.T) {
	p := newProgram()
	p.borrow()
	p.event(first)
	p.loan.owesReply = true
	if p.finish(first); p.loan.lingers() {
		t.Error("it lingers before its reply")
	}
	p.Posted(p.now)
	if !p.loan.lingers() || p.loan.lingers() {
		t.Error("it does not linger just once after its reply")
	}
	p.loan.announce()
	p.event(first)
	if p.finish(first); p.loan.lingers() {
		t.Error("it lingers with an event waiting")
	}

	p.loan.take(first, first, false, p.now)
	const events = 10_000
	var spun time.Duration
	for range events {
		if p.borrow(); p.loan.lingers() {
			spun += lingerTime
			p.loan.lingering.note(false)
		}
	}
	if spun == 0 || spun/events > µs {
		t.Errorf("lingering in vain costs %v an event", spun/events)
	}
}

func TestRepliesWaitOnlyWhileEventsDo(t *testing.T) {
	p := newProgram()
	p.borrow()
	// serve replies to each of so many events, and returns how many replies each system call had.
	serve := func(events int, each time.Duration) (calls []int) {
		for range events {
			p.loan.announce()
		}
		waiting := 0
		send := func() {
			if p.burst.sent(p.now, false); waiting > 0 {
				calls, waiting = append(calls, waiting), 0
			}
		}
		for range events {
			p.loan.take(first, first, false, p.now)
			if waiting++; !p.burst.waits(p.now, p.loan.eventsWait()) {
				send()
			}
			if p.pass(each); !p.gathersReplies(p.now, true) {
				send()
			}
			p.burst.end()
			p.finish(first)
		}
		return calls
	}
	for _, c := range []struct {
		events int
		each   time.Duration
		want   []int
	}{{1, µs, []int{1}}, {2, µs, []int{2}}, {7, µs, []int{3, 3, 1}}, {3, wakeCost, []int{1, 1, 1}}} {
		if calls := serve(c.events, c.each); !slices.Equal(calls, c.want) {
			t.Errorf("replies to %d events of %v each left as %v, want %v", c.events, c.each, calls, c.want)
		}
	}
}
