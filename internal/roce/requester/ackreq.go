package requester

import (
	"time"

	"github.com/xroce/xroce/internal/mono"
)

// An ACK costs as much as the packet that it answers. So a run of unsignalled
// messages, posted in quick succession, asks for one only now and then. If the run
// stops, an empty duplicate asks, since without AckReq the responder need never
// answer (IBA 9.7.5.1.6). The standard has no such packet, so this takes LazyAcks.
const (
	maxBurstGap = askDelay / 2
	maxUnasked  = 16 // or a quarter of the window, but at most a quarter of the queue
	askDelay    = time.Millisecond
	// With a shorter ACK timeout, the wait to ask could use it up.
	minLazyTimeout = 8 * askDelay
)

type asking struct {
	// asked is how far the ACKs that were asked for reach, and awaited the end of
	// the newest work whose completion someone waits for.
	asked, awaited seq
	burstEnd       seq
	lastBurst      mono.Time
	mustAsk        bool
	resent         bool
}

// EndBurst follows the last of some calls to Next, and reports whether that
// packet must have AckReq set. No other need have. crowded says that the caller
// needs the packets in flight to be acknowledged soon.
func (r *Requester) EndBurst(now mono.Time, crowded bool) (ask bool) {
	if !r.Reliable {
		return false
	}
	wasAsking := r.asked > r.unacked
	ask = !r.extensions.LazyAcks || r.spraying() || crowded || r.resent || r.awaited > r.asked || r.Backlogged() && (r.window < Window || !r.Ready()) ||
		now.Sub(r.lastBurst) > maxBurstGap || r.Timeout > 0 && r.Timeout < minLazyTimeout ||
		int(r.next-r.asked) >= min(max(maxUnasked, r.window/4), r.window, len(r.queue)/4)
	// A hole's ACK says nothing of the newest packets, unless it was one of them.
	if ask && r.burstEnd > r.asked {
		r.asked = r.burstEnd
	}
	r.lastBurst, r.resent = now, false
	if !wasAsking {
		r.restartProbe(now)
	}
	return ask
}

// unasked reports whether packets are in flight, and no ACK is due for any.
func (r *Requester) unasked() bool { return r.next > r.unacked && r.asked <= r.unacked }

// ask has Next ask for an ACK. The timeout runs from now, since none was due before.
func (r *Requester) ask(now mono.Time) {
	r.mustAsk, r.asked = true, r.next
	r.restartTimer(now)
}
