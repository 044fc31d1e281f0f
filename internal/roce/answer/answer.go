// Package answer orders the responses that XDP has left to the library. Even a
// NAK acknowledges what came before it, so they must leave in PSN order (IBA 9.7.2).
package answer

import (
	"slices"

	"github.com/xroce/xroce/bpf/abi"
	"github.com/xroce/xroce/internal/roce/wire"
)

// limit is the most answers that a queue holds: every READ and atomic that a
// peer may have outstanding, a duplicate of each, and an ACK between any two.
const limit = 4*abi.MAX_READS + 1

// Answer is one response. That of a READ is any number of packets.
type Answer struct {
	// Operation is Acknowledge, SelectiveAck, AtomicAcknowledge or ReadResponse.
	Operation wire.Operation
	Syndrome  wire.Syndrome
	// Lane is that of the request.
	Lane wire.Lane
	// HoldsReadSlot marks the first answer to a READ or atomic.
	HoldsReadSlot bool
	// Begun is set once the first packet of a READ's response has gone.
	Begun bool
	// Rewound is set once a duplicate has made it go back.
	Rewound bool
	// Syncing holds back a FLUSH's answer, and so all later ones.
	Syncing bool
	// PSN is that of the next packet, and End the one after the last.
	PSN, End wire.PSN
	MSN      uint32

	// What a READ has still to send.
	Key        wire.Key
	Generation uint32
	Length     uint32
	Address    uint64

	// Original is an atomic's result, or what a selective ACK says is kept.
	Original uint64
}

// Queue is not safe for concurrent use. Its zero value is empty.
type Queue struct {
	answers []Answer
}

// Len returns how many answers wait.
func (q *Queue) Len() int { return len(q.answers) }

// All returns the waiting answers, oldest first, until the queue next changes.
func (q *Queue) All() []Answer { return q.answers }

// Pop removes the oldest answer.
func (q *Queue) Pop() { q.answers = slices.Delete(q.answers, 0, 1) }

// Clear removes all answers.
func (q *Queue) Clear() { q.answers = q.answers[:0] }

// Add queues the answer to a new request, or an ACK or NAK. It replaces an ACK
// before it, which says less (IBA 9.7.5.1.2). A NAK gives way only to news of later
// packets.
func (q *Queue) Add(a *Answer) {
	if a.Operation == wire.SelectiveAck {
		q.addSelective(a)
		return
	}
	if n := len(q.answers); n > 0 && q.answers[n-1].Operation == wire.Acknowledge {
		last := &q.answers[n-1]
		if last.Syndrome.IsAck() || a.PSN.Sub(last.PSN) >= 0 {
			*last = *a
			return
		}
		if a.Operation == wire.Acknowledge {
			return
		}
	}
	q.answers = append(q.answers, *a)
}

// addSelective replaces a selective ACK whose run this one extends. Another will
// follow, so one that finds the queue full is dropped.
func (q *Queue) addSelective(a *Answer) {
	if n := len(q.answers); n > 0 && q.answers[n-1].Operation == wire.SelectiveAck {
		before, _, _ := wire.Kept(q.answers[n-1].Original).Run()
		if last, length, _ := wire.Kept(a.Original).Run(); uint32(last.Sub(before)) < length {
			q.answers[n-1] = *a
			return
		}
	}
	if len(q.answers) < limit {
		q.answers = append(q.answers, *a)
	}
}

// Repeat queues the answer to a duplicate READ or atomic, in its place. If that
// answer is already waiting it only goes back to the packet asked for: what it
// would send next is of no use to a requester that has missed one.
func (q *Queue) Repeat(a *Answer) {
	at := len(q.answers)
	for i := range q.answers {
		waiting := &q.answers[i]
		if waiting.Operation == a.Operation && waiting.End == a.End {
			if a.PSN.Sub(waiting.PSN) < 0 {
				holds := waiting.HoldsReadSlot
				*waiting = *a
				waiting.HoldsReadSlot, waiting.Rewound = holds, true
			}
			waiting.Begun = waiting.Begun && a.PSN != waiting.PSN
			waiting.Lane = a.Lane
			return
		}
		if at == len(q.answers) && waiting.PSN.Sub(a.PSN) >= 0 {
			at = i
		}
	}
	if len(q.answers) < limit {
		q.answers = slices.Insert(q.answers, at, *a)
	}
}

// Refuse turns an answer that cannot be given into a NAK, and reports whether
// that ends the connection. If so, no later answer may follow it. The NAK of a
// duplicate ends nothing: the requester may have had its answer long ago.
func (q *Queue) Refuse(i int, syndrome wire.Syndrome) (fatal bool) {
	a := &q.answers[i]
	a.Operation, a.Syndrome, a.Length = wire.Acknowledge, syndrome, 0
	if a.HoldsReadSlot {
		q.answers = q.answers[:i+1]
	}
	return a.HoldsReadSlot
}
