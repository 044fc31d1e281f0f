package verbs

import (
	"testing"
	"time"

	"github.com/xroce/xroce/internal/mono"
)

// A player posts, polls for the completion, and spins on memory for a reply.
type player struct {
	cq  *CQ
	now mono.Time
}

func (p *player) Now() mono.Time   { return p.now }
func (p *player) WakeAt(mono.Time) {}

func newPlayer() *player {
	p := &player{now: mono.Time(time.Hour)}
	p.cq = &CQ{dev: &Device{clock: p}, ring: []cqEntry{{sender: &QP{}}}, count: 1}
	return p
}

const never = time.Hour

// round returns how long the completion was held, and whether the reply needed a wake-up.
func (p *player) round(replyAfter, thinking time.Duration) (held time.Duration, woken bool) {
	const step, wakeUp = time.Microsecond, 30 * time.Microsecond
	d := p.cq.dev
	d.lastPost = p.now
	d.anticipation.endRound(p.now)
	for ; p.cq.holdsBack(p.now); p.now = p.now.Add(step) {
		if held += step; held >= replyAfter {
			d.anticipation.noteWrite(held, 0, false)
		}
	}
	if woken = replyAfter != never && held < replyAfter; woken {
		p.now = d.lastPost.Add(replyAfter + wakeUp)
		d.anticipation.noteWrite(replyAfter+wakeUp, wakeUp, true)
	}
	p.now = p.now.Add(thinking)
	return held, woken
}

// play returns how many of so many rounds were held, and how many woken.
func (p *player) play(rounds int, replyAfter func(round int) time.Duration, thinking time.Duration) (held, woken int) {
	for i := range rounds {
		delay, woke := p.round(replyAfter(i), thinking)
		if delay > 0 {
			held++
		}
		if woke {
			woken++
		}
	}
	return held, woken
}

func promptly(int) time.Duration { return 5 * time.Microsecond }

func TestPingPongOnMemorySoonNeedsNoWakeUps(t *testing.T) {
	p := newPlayer()
	if _, woken := p.play(1000, promptly, 0); woken != fewestRounds {
		t.Errorf("%d rounds needed a wake-up", woken)
	}
	if held, _ := p.round(never, 0); held == 0 || held > 200*time.Microsecond {
		t.Errorf("the last completion was held for %v", held)
	}
	if held, _ := p.round(never, 0); held != 0 {
		t.Errorf("a completion after the last was held for %v", held)
	}
}

func TestOtherProgramsAreSeldomHeld(t *testing.T) {
	for name, c := range map[string]struct {
		replyAfter func(int) time.Duration
		thinking   time.Duration
		mostHeld   int
	}{
		"no replies":          {func(int) time.Duration { return never }, 0, 0},
		"work between rounds": {promptly, time.Millisecond, 60},
		"replies to two in three": {func(i int) time.Duration {
			return [...]time.Duration{time.Microsecond, time.Microsecond, never}[i%3]
		}, 0, 1},
	} {
		if held, _ := newPlayer().play(5000, c.replyAfter, c.thinking); held > c.mostHeld {
			t.Errorf("%s: %d completions were held", name, held)
		}
	}
}

func TestFailuresAreNeverHeld(t *testing.T) {
	p := newPlayer()
	p.play(10, promptly, 0)
	p.cq.ring[0].Status = ErrRemoteAccess
	if held, _ := p.round(never, 0); held != 0 {
		t.Errorf("held for %v", held)
	}
}

func TestAnnouncedCompletionsAreNeverHeld(t *testing.T) {
	p := newPlayer()
	p.cq.channel = &Channel{}
	if held, _ := p.play(10, promptly, 0); held != 0 {
		t.Errorf("%d were held", held)
	}
}
