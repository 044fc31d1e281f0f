package engine

import (
	"time"

	"github.com/xroce/xroce/internal/mono"
)

// CQID tells a device's completion queues apart.
type CQID uint64

const (
	// holdFactor times what the reply last took is how long a completion may be held.
	holdFactor = 4
	maxHold    = holdFactor * minWatchdog
	// After holdRounds one round is not held, and shows whether a core has come free.
	holdRounds = 16 * maxBackoff
)

// hold is the part of the Policy for a program that posts, polls for the completion,
// and then spins on ordinary memory for the peer's WRITE. Only the library can place
// that WRITE, and with no spare core its thread must first displace the program. So
// once that has happened twice in a row, the completion is held until the WRITE has
// come, and the program's own polls place it. A round lasts from one post to the next.
type hold struct {
	// cq is the first to return a completion in a round. No other is ever held.
	cq CQID
	// limit is how long after a post its completion may be held, or 0.
	limit time.Duration
	// wokeBefore says that the previous round needed the background goroutine.
	wokeBefore bool
	// rounds counts those of holding.
	rounds  int
	backoff backoff
	round   round
}

type round struct {
	// collectedAt is when a poll first returned a completion, or 0.
	collectedAt mono.Time
	// replied is set once a WRITE has been placed, and woke if the background goroutine did it.
	replied, woke bool
	// limit is set if the round has shown that holding would help.
	limit time.Duration
}

func (h *hold) endRound(now mono.Time) {
	r := h.round
	h.round = round{}
	if r.collectedAt == 0 {
		return
	}
	if h.limit == 0 {
		h.limit = r.limit
		h.wokeBefore = r.woke
		return
	}
	// A program that is slow to post again could have done that work meanwhile.
	paid := r.replied && !r.woke && now.Sub(r.collectedAt) <= spinTime
	// One late reply would otherwise end the peer's holding too, and both are slow to resume.
	excused := r.replied && h.backoff.length == 0
	h.backoff.note(paid)
	h.rounds++
	if !paid && !excused || h.rounds%holdRounds == 0 {
		h.limit = 0
		h.wokeBefore = paid
	}
}

// Placed follows the end of a peer's WRITE that the library has placed.
func (p *Policy) Placed(now mono.Time, inBackground bool) {
	h, r := &p.hold, &p.hold.round
	if r.replied {
		return
	}
	r.replied = true
	r.woke = inBackground && r.collectedAt != 0
	if !r.woke || !h.wokeBefore || !h.backoff.allows() {
		return
	}
	if p.SpareCore() {
		h.backoff.note(false)
	} else {
		r.limit = min(holdFactor*now.Sub(p.lastPost), maxHold)
	}
}

// Holds reports whether a poll should leave a CQ's completions where they are. lone
// says that there is just one, with no other work under way and no event to announce it.
func (p *Policy) Holds(cq CQID, lone bool, now mono.Time) bool {
	h := &p.hold
	switch {
	case h.round.collectedAt != 0:
		return false
	case cq != h.cq:
		*h = hold{cq: cq, backoff: h.backoff}
	case lone && p.sleepers == 0 && !h.round.replied && now.Sub(p.lastPost) < h.limit:
		return true
	}
	h.round.collectedAt = now
	return false
}
