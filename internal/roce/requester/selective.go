package requester

import (
	"time"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/wire"
)

const (
	// A probe waits at least this long, since waking a peer's process can.
	minProbeDelay = 250 * time.Microsecond
	// firstProbeDelay serves until a round trip has been measured.
	firstProbeDelay = 10 * time.Millisecond
	maxProbeBackoff = 16
	// A requester that sprays tries so many lanes for each doubling, since any may be dead.
	lanesPerBackoff = 4
)

func (r *Requester) setStatus(s seq, status mark) {
	if status != held {
		r.leaveLane(s)
	}
	m := &r.marks[s&r.mask]
	r.tally(*m, -1)
	*m = *m&^statuses | status
	r.tally(*m, 1)
}

func (r *Requester) tally(m mark, n int) {
	if m&lost != 0 {
		r.lost += n
	} else if m&arrived != 0 {
		r.arrived += n
	}
}

// noteKept takes a selective ACK's run of early packets.
func (r *Requester) noteKept(response *Response, now mono.Time) {
	psn, length, ok := response.Kept.Run()
	last := r.unwrap(psn)
	if !ok || last <= r.unacked || last >= r.next {
		return
	}
	first := max(last-seq(length)+1, r.unacked, r.executed)
	news := 0
	for s := first; s <= last; s++ {
		if r.marks[s&r.mask]&(arrived|fetch) == 0 {
			news++
		}
	}
	if r.marks[last&r.mask]&(arrived|held) == 0 {
		r.delivered(last, news, response, now)
		r.restartProbe(now)
	}
	for s := first; s <= last; s++ {
		if m := &r.marks[s&r.mask]; *m&fetch == 0 {
			r.setStatus(s, arrived)
		} else if *m&arrived == 0 {
			r.setStatus(s, held)
			*m |= untimed
		}
	}
	r.findLosses(last, response, now)
}

// noteExecuted takes a cumulative ACK that reaches past a missing response.
func (r *Requester) noteExecuted(end seq) {
	for s := max(r.unacked, r.executed); s < min(end, r.next); s++ {
		if m := r.marks[s&r.mask]; m&fetch == 0 {
			r.setStatus(s, arrived)
		} else if m&held != 0 {
			r.setStatus(s, 0) // its response is now due like any other
			r.rejoinLane(s)
		}
	}
	r.executed = max(r.executed, end)
}

// findLosses judges by the arrival of s. Packets are executed and answered in order, so
// any before it that also left before it are lost, unless they may be on a slower lane.
func (r *Requester) findLosses(s seq, response *Response, now mono.Time) {
	sent := r.sentAt[s&r.mask]
	if r.marks[s&r.mask]&untimed != 0 && response.ArrivedAt.Sub(sent) < r.minRoundTrip/2 {
		return // too soon to be the answer to the latest copy
	}
	hole := r.next
	for earlier := r.unacked; earlier < min(s, r.next); earlier++ {
		if r.marks[earlier&r.mask]&statuses != 0 || !r.overtaken(earlier, s) || r.sameUnseenRequest(earlier, s) {
			continue
		}
		congestion := r.lostOnLane(earlier, s, now)
		r.setStatus(earlier, lost)
		if earlier >= r.executed {
			hole = min(hole, earlier)
		}
		// A READ request that never arrived is one loss, however much it asked for.
		if congestion && (earlier < r.executed || r.marks[earlier&r.mask]&endsRequest != 0) {
			r.reportLoss(now, false)
		}
	}
	// The responder drops, in silence, what comes further ahead than it can keep.
	if hole+Span < r.next {
		r.goBack(r.requestStart(hole + Span))
	}
}

// sameUnseenRequest reports whether two PSNs are of one READ that has not been
// executed. Its request has just arrived, so none of it is lost.
func (r *Requester) sameUnseenRequest(earlier, s seq) bool {
	return earlier >= r.executed && r.marks[earlier&r.mask]&fetch != 0 && r.requestEnd(earlier) > s
}

// nextLost fills p with the oldest packet that is to be resent.
func (r *Requester) nextLost(p *Packet, now mono.Time) {
	from := r.unacked
	for r.marks[from&r.mask]&lost == 0 {
		from++
	}
	// A READ that may not have been executed must be asked for again whole.
	end := from + 1
	for whole := r.requestEnd(from); end < whole && (from >= r.executed || r.marks[end&r.mask]&lost != 0); {
		end++
	}
	n := r.acked
	for r.at(n).end <= from {
		n++
	}
	r.describe(p, n, from, end-from)
	at := r.stamp(now)
	for s := from; s < end; s++ {
		r.setStatus(s, 0)
		r.sentAt[s&r.mask] = at
		r.marks[s&r.mask] |= untimed
	}
	r.enterLane(from, end)
	r.probing = r.probing && r.lost > 0
}

// NextKept returns the PSN of a response that Handle had the caller Keep, and
// whose turn has come. The caller gives it to Handle again.
func (r *Requester) NextKept() (wire.PSN, bool) {
	const kept = fetch | arrived
	return r.psn(r.unacked), r.arrived > 0 && r.marks[r.unacked&r.mask]&kept == kept && r.acked < r.failedAt && !r.outOfRetries
}

// Keeping reports whether any response that the caller has kept may still be needed.
func (r *Requester) Keeping() bool { return r.arrived > 0 }

func (r *Requester) restartProbe(now mono.Time) {
	r.probeAt = mono.Never
	if r.unasked() {
		r.probeAt = max(now, r.lastBurst.Add(askDelay))
		return
	}
	if !r.extensions.Selective || r.next == r.unacked {
		return
	}
	delay := firstProbeDelay
	if r.roundTrip > 0 {
		delay = max(r.roundTrip+max(r.roundTrip, 4*r.deviation), minProbeDelay)
	}
	r.probeAt = now.Add(max(delay, r.lanes.longestWait()) << (r.probes / r.probesPerBackoff()))
}

func (r *Requester) probesPerBackoff() uint8 {
	return uint8(min(max(len(r.lanes.all), 1), lanesPerBackoff))
}

// probe resends the first and the last request, since with nothing sent after a
// loss nothing else reveals it. It costs no retry: the ACK timeout still runs.
func (r *Requester) probe(now mono.Time) {
	last := r.next - 1
	for last > r.unacked && r.marks[last&r.mask]&(arrived|held) != 0 {
		last--
	}
	first := last
	for first > r.unacked && r.marks[(first-1)&r.mask]&(endsRequest|arrived) == 0 {
		first--
	}
	r.laneAt(last).silent(now)
	r.laneAt(r.unacked).silent(now)
	for s := first; s <= last; s++ {
		r.setStatus(s, lost)
	}
	// Even if it was kept, for the responder may have had to let it go.
	r.setStatus(r.unacked, lost)
	r.probing, r.retransmittedAt = true, r.stamp(now)
	r.probes = min(r.probes+1, maxProbeBackoff*r.probesPerBackoff())
	r.restartProbe(now)
}
