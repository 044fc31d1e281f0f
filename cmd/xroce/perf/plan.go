package perf

import (
	"cmp"
	"fmt"

	"github.com/xroce/xroce/cmd/xroce/perf/handshake"
	"github.com/xroce/xroce/verbs"
)

const (
	// slotAlign keeps messages on cache lines of their own.
	slotAlign = 64

	// A verified round has at most so many bytes and messages in one direction,
	// over all QPs, but at least one message on each.
	roundBytes    = 8 << 20
	roundMessages = 4096

	// maxArea bounds the buffers of one direction.
	maxArea = verbs.MaxAlloc

	// The default receive depths. Nothing holds an unreliable sender back, and a
	// message that finds no receive is lost.
	reliableDepth, unreliableDepth = 512, 16384
)

// plan is the layout of a test's memory and queues.
//
// Without verification, all of a QP's messages use one buffer. With it, each
// message of a round has a slot of its own, which is filled before the round and
// checked after it. The timed loops are the same either way.
type plan struct {
	sizes    []int
	verifies bool
	lanes    int
	// headroom precedes each received message.
	headroom int
	// minSlot keeps the layout the same at every size, where receives that a
	// lost message left posted outlast the size that they were posted for.
	minSlot int
	// laneSize is the room that each QP has in one direction.
	laneSize int
	// recvDepth is the number of receives for each QP.
	recvDepth int
}

func newPlan(o Options, terms handshake.Terms, xrocePeer bool) (plan, error) {
	sizes, err := o.sizesFor(terms.MTU)
	if err != nil {
		return plan{}, err
	}
	p := plan{sizes: sizes, lanes: o.QPCount, laneSize: terms.Page}
	p.verifies = o.Verify && (xrocePeer || o.Test.Verb == Atomic && o.posts())
	if o.Connection == UD {
		p.headroom = verbs.GRHLen
	}
	if o.Test.Verb == Send && !o.Connection.reliable() {
		p.minSlot = p.largest()
	}
	for _, size := range sizes {
		p.laneSize = max(p.laneSize, p.slots(size)*p.slotSize(size))
	}
	if area := p.laneSize * p.lanes; area > maxArea {
		return plan{}, fmt.Errorf("the buffers would take %d MiB, and the limit is %d: give a smaller -s or -q", area>>20, maxArea>>20)
	}
	p.recvDepth = p.receiveDepth(o)
	return p, nil
}

func (p plan) receiveDepth(o Options) int {
	if p.verifies {
		return p.slots(p.sizes[0])
	}
	queues := p.lanes
	if o.sharesReceives() {
		queues = 1
	}
	depth := reliableDepth
	if !o.Connection.reliable() && !o.Test.Latency {
		depth = max(depth, unreliableDepth/queues)
	}
	depth = max(1, cmp.Or(o.RecvDepth, depth)*queues/p.lanes)
	return min(depth, max(1, verbs.MaxCQDepth/2/p.lanes))
}

func (p plan) largest() int { return p.sizes[len(p.sizes)-1] }

func (p plan) slotSize(size int) int {
	return (p.headroom + max(size, p.minSlot, 1) + slotAlign - 1) / slotAlign * slotAlign
}

// slots returns how many buffers each QP has.
func (p plan) slots(size int) int {
	if !p.verifies {
		return 1
	}
	return max(1, min(roundMessages, roundBytes/p.slotSize(size))/p.lanes)
}

// stride returns how far the buffer of each message is from that of the last.
func (p plan) stride(size int) int {
	if !p.verifies {
		return 0
	}
	return p.slotSize(size)
}

// offset locates a slot, in the source or the sink.
func (p plan) offset(lane, slot, size int) int { return lane*p.laneSize + slot*p.stride(size) }
