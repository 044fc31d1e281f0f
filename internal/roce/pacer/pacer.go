// Package pacer spreads bytes over time. It is handed the time and reports a deadline.
package pacer

import (
	"math"
	"time"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/verbs/congestion"
)

// burst is how much time's worth of bytes may leave together. It is about what
// waking up for them costs.
const burst = 25 * time.Microsecond

// Pacer is not safe for concurrent use. Its zero value limits nothing.
type Pacer struct {
	Rate congestion.Rate
	// next is when the bytes sent so far will have been paid for.
	next    mono.Time
	waiting bool
}

// Allowance returns how many bytes may start to leave now. If none may, it
// returns when. A sender that was waiting, and has been served late, may make up
// for as much as catchUp.
func (p *Pacer) Allowance(now mono.Time, catchUp time.Duration) (bytes int, at mono.Time) {
	switch {
	case p.Rate == 0:
		return math.MaxInt, 0
	case p.next > now:
		p.waiting = true
		return 0, p.next
	case !p.waiting:
		catchUp = 0
	}
	p.next = max(p.next, now.Add(-catchUp))
	return 1 + int((now.Sub(p.next)+burst).Seconds()*float64(p.Rate)/8), 0
}

// Spend pays for bytes that have left, and notes whether more are waiting.
func (p *Pacer) Spend(bytes int, waiting bool) {
	if p.Rate != 0 {
		p.next = p.next.Add(time.Duration(float64(bytes) * 8e9 / float64(p.Rate)))
		p.waiting = waiting
	}
}

// Idle says that the sender is held up by something else, so has nothing to make up for.
func (p *Pacer) Idle() { p.waiting = false }

// SetRate changes the rate, also for what is still owed at the old one.
func (p *Pacer) SetRate(rate congestion.Rate, now mono.Time) {
	if rate == p.Rate {
		return
	}
	if p.next > now && rate != 0 {
		p.next = now.Add(time.Duration(float64(p.next-now) * float64(p.Rate) / float64(rate)))
	}
	p.Rate = rate
}
