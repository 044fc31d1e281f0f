package engine

import (
	"testing"
	"time"
)

const never = time.Hour

// A rally is a round in which the program posts, polls for the completion, spins on
// memory for a reply, and then thinks.
type rally struct {
	cq                   CQID
	notLone              bool
	replyAfter, thinking time.Duration
}

var pingPong = rally{cq: 1, replyAfter: 5 * µs}

// play returns how long the completion was held, and whether the reply needed a wake-up.
func (p *program) play(r rally) (held time.Duration, woke bool) {
	const wakeUp = 30 * µs
	posted := p.now
	for p.Posted(p.now); p.Holds(r.cq, !r.notLone, p.now); {
		p.pass(µs)
		held += µs
		if held >= r.replyAfter {
			p.Placed(p.now, false)
		}
	}
	woke = r.replyAfter != never && held < r.replyAfter
	if woke {
		p.now = posted.Add(r.replyAfter + wakeUp)
		p.Placed(p.now, true)
	}
	p.pass(r.thinking + µs)
	return held, woke
}

// repeat plays the rallies in turn, and counts the rounds that were held and that woke.
func (p *program) repeat(rounds int, rallies ...rally) (held, woke int) {
	for i := range rounds {
		delay, didWake := p.play(rallies[i%len(rallies)])
		if delay > 0 {
			held++
		}
		if didWake {
			woke++
		}
	}
	return held, woke
}

func TestPingPongOnMemorySoonNeedsNoWakeUps(t *testing.T) {
	p := newProgram()
	if _, woke := p.repeat(1000, pingPong); woke != 2 {
		t.Errorf("%d rounds needed a wake-up", woke)
	}
	unanswered := rally{cq: 1, replyAfter: never}
	if held, _ := p.play(unanswered); held == 0 || held > 200*µs {
		t.Errorf("the last completion was held for %v", held)
	}
	if held, _ := p.play(unanswered); held != 0 {
		t.Errorf("a completion after the last was held for %v", held)
	}
}

func TestNothingIsHeldWithASpareCore(t *testing.T) {
	p := newProgram()
	p.spare = true
	if held, _ := p.repeat(5000, pingPong); held != 0 {
		t.Errorf("%d were held", held)
	}
}

func TestOneLateReplyDoesNotEndTheHolding(t *testing.T) {
	p := newProgram()
	p.repeat(10, pingPong)
	if _, woke := p.play(rally{cq: 1, replyAfter: time.Millisecond}); !woke {
		t.Fatal("the reply was not late")
	}
	if _, woke := p.repeat(10, pingPong); woke != 0 {
		t.Errorf("%d later rounds needed a wake-up", woke)
	}
}

func TestHoldingEndsWhenACoreComesFree(t *testing.T) {
	p := newProgram()
	if held, _ := p.repeat(10, pingPong); held == 0 {
		t.Fatal("the holding has not started")
	}
	p.spare = true
	if held, _ := p.repeat(3*holdRounds, pingPong); held > holdRounds {
		t.Errorf("%d were held", held)
	}
}

func TestOnlyThePingPongsOwnCompletionIsHeld(t *testing.T) {
	for name, next := range map[string]func(*program) rally{
		"another CQ":      func(*program) rally { return rally{cq: 2, replyAfter: never} },
		"not a lone one":  func(*program) rally { return rally{cq: 1, notLone: true, replyAfter: never} },
		"a thread sleeps": func(p *program) rally { p.AddSleepers(1); return pingPong },
	} {
		p := newProgram()
		if held, _ := p.repeat(10, pingPong); held == 0 {
			t.Fatal("the holding has not started")
		}
		if held, _ := p.play(next(p)); held != 0 {
			t.Errorf("%s: held for %v", name, held)
		}
	}
}

func TestOtherProgramsAreSeldomHeld(t *testing.T) {
	for name, c := range map[string]struct {
		rallies  []rally
		mostHeld int
	}{
		"no replies":              {[]rally{{cq: 1, replyAfter: never}}, 0},
		"work between rounds":     {[]rally{{cq: 1, replyAfter: 5 * µs, thinking: time.Millisecond}}, 30},
		"replies to two in three": {[]rally{pingPong, pingPong, {cq: 1, replyAfter: never}}, 15},
	} {
		if held, _ := newProgram().repeat(5000, c.rallies...); held > c.mostHeld {
			t.Errorf("%s: %d completions were held", name, held)
		}
	}
}

func TestHoldIsBounded(t *testing.T) {
	p := newProgram()
	p.repeat(2, rally{cq: 1, replyAfter: time.Second})
	if held, _ := p.play(rally{cq: 1, replyAfter: never}); held == 0 || held > maxHold {
		t.Errorf("held for %v", held)
	}
}
