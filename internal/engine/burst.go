package engine

import (
	"time"

	"github.com/xroce/xroce/internal/mono"
)

const (
	// maxWait is how long a post may wait for company, if the program never calls again.
	maxWait = 100 * time.Microsecond
	// burstGap is the most that a program pauses within a burst.
	burstGap = wakeCost
	// Waiting gains nothing in a burst shorter than this.
	longBurst = 3
	// Reading the clock is a tenth of a post that waits, so only one in so many does.
	postsPerReading = 8
	// With more replies in one system call, the peer would stand idle meanwhile.
	maxReplies = 3
)

// burst is the part of the Policy that has the posts of a burst share a system call. A
// burst is posts in quick succession, with no poll between them. Its first never waits.
// A program that has more events to take is in a burst too, if its connections share trains.
type burst struct {
	// posts counts the present burst's, and wasLong says what the last one came to.
	posts   int
	wasLong bool
	// lastEnded is when the newest post returned.
	lastEnded mono.Time
	// waitingSince is 0 unless posts are waiting.
	waitingSince mono.Time
	// replies counts them if they wait for the replies to other events, and so past polls.
	replies int
	// backoff follows bursts whose end only the timer noticed.
	backoff backoff
	// declined is set for the rest of a burst that backoff has passed up.
	declined bool
}

// end follows a poll.
func (b *burst) end() {
	if b.posts > 0 {
		b.wasLong = b.posts >= longBurst
		b.posts = 0
		b.declined = false
	}
}

// needsClock reports whether the next post does. The timer bounds a wait whatever the posts see.
func (b *burst) needsClock() bool {
	return b.waitingSince == 0 || b.replies > 0 || b.posts%postsPerReading == 0
}

// waits reports whether a post that could use company should wait for it.
// eventsWait says that the program is about to take another event.
func (b *burst) waits(now mono.Time, eventsWait bool) bool {
	if now.Sub(b.lastEnded) > burstGap {
		b.end()
	}
	b.posts++
	b.lastEnded = now
	switch {
	case b.replies > 0:
		b.replies++
		return eventsWait && b.young(now) && b.replies < maxReplies
	case b.waitingSince != 0:
		// Sending by then keeps the timer from firing on a program that is still posting.
		if now.Sub(b.waitingSince) >= maxWait/3 {
			return false
		}
	case !eventsWait && (b.posts == 1 || b.posts < longBurst && !b.wasLong), b.declined:
		return false
	case !b.backoff.allows():
		b.declined = true
		return false
	default:
		b.waitingSince = now
		if eventsWait {
			b.replies = 1
		}
	}
	return true
}

func (b *burst) young(now mono.Time) bool { return now.Sub(b.waitingSince) < wakeCost }

// gathersReplies reports whether a poll should leave the posts that wait alone. idle says
// that it has nothing to collect.
func (p *Policy) gathersReplies(now mono.Time, idle bool) bool {
	b := &p.burst
	return b.replies > 0 && b.young(now) && (!idle || p.loan.eventsWait())
}

// sent follows each chance that waiting posts had to leave.
func (b *burst) sent(now mono.Time, inBackground bool) {
	if b.waitingSince != 0 {
		b.backoff.note(!inBackground && now.Sub(b.waitingSince) < maxWait)
		b.waitingSince, b.replies = 0, 0
	}
}
