package engine

import "github.com/xroce/xroce/internal/mono"

const (
	// replyRounds is how many messages in a row a program must have replied to at once.
	replyRounds = 4
	// MaxAckDelay is how long an ACK waits for a reply that does not come. Any shorter, and
	// putting off the timer would cost what waiting saves.
	MaxAckDelay = minWatchdog
)

// reply is the part of the Policy for a program that answers each message with one of its
// own. Sending the ACK first would put a system call between the two. So, as in TCP
// (RFC 9293, 3.8.6.3), the ACK waits to go with the reply, for at most MaxAckDelay.
type reply struct {
	// receivedAt is when a poll took a message that has had no reply, or 0.
	receivedAt mono.Time
	rounds     int
	// awaited is set while the ACK waits.
	awaited bool
}

// received follows a poll that leaves only an ACK to send, and reports whether that should wait.
func (r *reply) received(now mono.Time) (wait bool) {
	if r.receivedAt != 0 {
		r.rounds = 0
	}
	r.receivedAt = now
	r.awaited = r.rounds >= replyRounds
	return r.awaited
}

// due reports whether an ACK is waiting, and the reply is not yet late.
func (r *reply) due(now mono.Time) bool { return r.awaited && now.Sub(r.receivedAt) <= wakeCost }

// posted follows each post.
func (r *reply) posted(now mono.Time) {
	switch {
	case r.receivedAt == 0:
	case now.Sub(r.receivedAt) <= wakeCost:
		r.rounds = min(r.rounds+1, replyRounds)
	default:
		r.rounds = 0
	}
	r.receivedAt = 0
}

// sent follows each chance that the ACK had to leave.
func (r *reply) sent() {
	if r.awaited && r.receivedAt != 0 {
		r.rounds = 0
	}
	r.awaited = false
}
