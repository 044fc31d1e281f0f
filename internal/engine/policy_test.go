package engine

import (
	"testing"
	"time"

	"github.com/xroce/xroce/internal/mono"
)

const µs = time.Microsecond

// program drives a Policy as an Engine would, on a clock of its own.
type program struct {
	Policy
	now   mono.Time
	spare bool
}

func newProgram() *program {
	p := &program{now: mono.Time(time.Hour)}
	p.SpareCore = func() bool { return p.spare }
	return p
}

func (p *program) pass(d time.Duration) { p.now = p.now.Add(d) }

func (p *program) poll(found bool) {
	p.pass(µs)
	p.Polled(p.now, p.now, !found)
}

func (p *program) wantPlan(t *testing.T, wantWake Wake, wantWatchdog time.Duration) {
	t.Helper()
	want := mono.Never
	if wantWatchdog != 0 {
		want = p.lastPoll.Add(wantWatchdog)
	}
	if wake, watchdog := p.Plan(); wake != wantWake || watchdog != want {
		t.Errorf("the plan is %d and %d, want %d and %d", wake, watchdog, wantWake, want)
	}
}

func TestPollingInALoopSilencesTheDoorbell(t *testing.T) {
	p := newProgram()
	for range 3 {
		p.pass(time.Millisecond)
		p.poll(false)
		p.wantPlan(t, WakeOnAny, 0)
	}
	p.poll(false)
	p.wantPlan(t, WakeNever, minWatchdog)
	p.poll(true)
	p.wantPlan(t, WakeOnWork, minWatchdog)
	for range 200_000 {
		p.poll(false)
	}
	p.wantPlan(t, WakeNever, maxWatchdog)

	p.Woken(p.now.Add(100 * µs))
	p.wantPlan(t, WakeNever, maxWatchdog)
	p.Woken(p.now.Add(maxWatchdog))
	p.wantPlan(t, WakeOnAny, 0)
}

func TestSleeperIsWokenUnlessSomeoneSpins(t *testing.T) {
	p := newProgram()
	p.poll(false)
	p.poll(false)
	p.AddSleepers(1)
	p.wantPlan(t, WakeOnAny, 0)
	spin := p.StartSpin(p.now)
	p.wantPlan(t, WakeNever, minWatchdog)
	p.EndSpin(spin, false)
	p.wantPlan(t, WakeOnAny, 0)
	p.AddSleepers(-1)
	p.wantPlan(t, WakeOnWork, minWatchdog)
}

// wait returns how long it spun for something that takes so long to come.
func (p *program) wait(takes time.Duration) time.Duration {
	spin := p.StartSpin(p.now)
	spun := min(spin.Until.Sub(p.now), takes)
	p.EndSpin(spin, spun == takes)
	p.pass(takes)
	return spun
}

func TestSpinningInVainBacksOff(t *testing.T) {
	p := newProgram()
	const waits = 10_000
	var spun time.Duration
	for range waits {
		spun += p.wait(time.Second)
	}
	if mean := spun / waits; mean > wakeCost*11/10 {
		t.Errorf("a long wait spins for %v", mean)
	}
	for range maxBackoff {
		p.wait(100 * µs)
	}
	if spun := p.wait(100 * µs); spun != 100*µs {
		t.Errorf("a short wait still blocks after %v", spun)
	}
	p.OneCPU = true
	if spun := p.wait(100 * µs); spun != 0 {
		t.Errorf("with one CPU, a wait spins for %v", spun)
	}
}

// serve returns how long the background goroutine spins after one request.
func (p *program) serve() time.Duration {
	began := p.now
	for found := true; p.Served(p.now, found); found = false {
		p.pass(µs)
	}
	return p.now.Sub(began)
}

func TestBackgroundSpinsOnlyForAProgramThatMakesNoCalls(t *testing.T) {
	p := newProgram()
	for i, want := range []time.Duration{spinTime, wakeCost, spinTime, wakeCost, wakeCost} {
		if spun := p.serve(); spun != want {
			t.Errorf("after lone request %d it spins for %v, want %v", i, spun, want)
		}
	}
	p.Posted(p.now)
	if spun := p.serve(); spun != 0 {
		t.Errorf("beside a program that posts, it spins for %v", spun)
	}
}
