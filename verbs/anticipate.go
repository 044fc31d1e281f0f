package verbs

import (
	"time"

	"github.com/xroce/xroce/internal/mono"
)

const (
	// So many rounds in a row start the holding, and twice as many after a hold that
	// ended within steadyRounds.
	fewestRounds, mostRounds, steadyRounds = 2, 1024, 64
	// A completion is held for at most so many times what the last reply took.
	holdFactor, maxHold = 4, 4 * time.Millisecond
	// Holding saves a wake-up, which is taken to be within these bounds.
	leastSaving, mostSaving = 20 * time.Microsecond, 200 * time.Microsecond
	// A bad round adds its weight to the doubt, and a good one takes 1 off.
	badRoundWeight, mostDoubt = 8, 24
)

// anticipation serves a program that posts, polls for the completion, and then
// spins on ordinary memory for the peer's WRITE. Only the library can place that
// WRITE, and waking its thread takes longer than the whole exchange. So once that
// has kept happening, the completion is held back until the WRITE has come, and the
// program's own polls place it. A round is the time from one post to the next.
type anticipation struct {
	// collectedAt is when a poll first returned a completion in this round, or 0.
	collectedAt mono.Time
	// replied is set once a WRITE has been placed in this round, and wokenAfter is how
	// long after the post that was, if the background goroutine had to do it.
	replied    bool
	wokenAfter time.Duration

	// patience is how long after a post its completion may be held, or 0.
	patience time.Duration
	// A program that takes longer than saving to post again might have done that work meanwhile.
	saving time.Duration
	// rounds counts those that needed a wake-up or, while holding, all.
	rounds, roundsNeeded, doubt int
}

// endRound comes before each post.
func (a *anticipation) endRound(now mono.Time) {
	switch {
	case a.collectedAt == 0:
		a.replied = false
		return
	case a.patience > 0:
		a.judgeHold(now)
	case a.wokenAfter == 0:
		a.rounds = 0
	default:
		if a.rounds++; a.rounds >= max(a.roundsNeeded, fewestRounds) {
			a.patience, a.rounds, a.doubt = min(holdFactor*a.wokenAfter, maxHold), 0, 0
		}
	}
	a.collectedAt, a.replied, a.wokenAfter = 0, false, 0
}

func (a *anticipation) judgeHold(now mono.Time) {
	a.rounds++
	if a.doubt = max(a.doubt-1, 0); a.wokenAfter > 0 || now.Sub(a.collectedAt) > a.saving {
		a.doubt += badRoundWeight
	}
	if a.replied && a.doubt <= mostDoubt {
		return
	}
	if a.roundsNeeded = min(2*max(a.roundsNeeded, fewestRounds), mostRounds); a.rounds >= steadyRounds {
		a.roundsNeeded = fewestRounds
	}
	a.patience, a.rounds = 0, 0
}

// noteWrite follows the end of a peer's WRITE to ordinary memory.
func (a *anticipation) noteWrite(sincePost, sinceArrival time.Duration, inBackground bool) {
	if !a.replied && inBackground && a.collectedAt != 0 {
		a.wokenAfter, a.saving = max(sincePost, 1), min(max(sinceArrival, leastSaving), mostSaving)
	}
	a.replied = true
}

// holdsBack reports whether a poll should leave the CQ's completions where they are.
// Only a lone one is held, of a request that succeeded, with nothing else under way,
// and never one that an event may have announced.
func (cq *CQ) holdsBack(now mono.Time) bool {
	d, next := cq.dev, &cq.ring[cq.head]
	a := &d.anticipation
	switch {
	case a.collectedAt != 0:
	case a.patience == 0:
		a.collectedAt = now
	case !a.replied && now.Sub(d.lastPost) < a.patience &&
		cq.count == 1 && next.sender != nil && next.Status == Success && d.inFlight == 0 &&
		len(d.sleepers) == 0 && cq.channel == nil:
		return true
	default:
		a.collectedAt = d.now() // the time spent on the reply's ACK is not the program's
	}
	return false
}
