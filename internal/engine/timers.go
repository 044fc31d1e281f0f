package engine

import (
	"container/heap"
	"slices"

	"github.com/xroce/xroce/internal/mono"
)

// A Timed object has a deadline that may move at any time.
type Timed interface {
	// Deadline returns mono.Never if there is none.
	Deadline() mono.Time
	// Expire is called no later than the deadline, and perhaps before.
	Expire(now mono.Time)
}

// A Timer is a Timed object's place among the Timers.
type Timer struct {
	owner Timed
	at    mono.Time // mono.Never unless it is in the heap
	index int
}

// Timers is a heap. A timer's place is no later than its deadline, and is put right
// only when it comes up, so that a deadline that recedes costs nothing.
type Timers struct {
	heap  timerHeap
	count int
}

// Add makes t the owner's timer, and room for it, so that Ensure never allocates.
func (ts *Timers) Add(t *Timer, owner Timed) {
	*t = Timer{owner: owner, at: mono.Never}
	ts.count++
	ts.heap = slices.Grow(ts.heap, ts.count-len(ts.heap))
}

// Remove undoes Add.
func (ts *Timers) Remove(t *Timer) {
	ts.stop(t)
	ts.count--
}

// Ensure has the timer expire no later than the deadline.
func (ts *Timers) Ensure(t *Timer, deadline mono.Time) {
	if deadline < t.at {
		ts.advance(t, deadline)
	}
}

func (ts *Timers) advance(t *Timer, deadline mono.Time) {
	running := t.at != mono.Never
	t.at = deadline
	if running {
		heap.Fix(&ts.heap, t.index)
	} else {
		heap.Push(&ts.heap, t)
	}
}

func (ts *Timers) stop(t *Timer) {
	if t.at != mono.Never {
		heap.Remove(&ts.heap, t.index)
		t.at = mono.Never
	}
}

func (ts *Timers) next() mono.Time {
	if len(ts.heap) == 0 {
		return mono.Never
	}
	return ts.heap[0].at
}

func (ts *Timers) expire(now mono.Time) {
	for ts.next() <= now {
		t := ts.heap[0]
		ts.stop(t)
		t.owner.Expire(now)
	}
}

// correct puts the first timer right, so that nobody is woken for a deadline that has moved.
func (ts *Timers) correct() {
	for len(ts.heap) > 0 {
		t := ts.heap[0]
		deadline := t.owner.Deadline()
		if deadline <= t.at {
			return
		}
		ts.stop(t)
		ts.Ensure(t, deadline)
	}
}

type timerHeap []*Timer

func (h timerHeap) Len() int           { return len(h) }
func (h timerHeap) Less(i, j int) bool { return h[i].at < h[j].at }

func (h timerHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i, j
}

func (h *timerHeap) Push(x any) {
	t, _ := x.(*Timer)
	t.index = len(*h)
	*h = append(*h, t)
}

func (h *timerHeap) Pop() any {
	last := len(*h) - 1
	t := (*h)[last]
	(*h)[last] = nil
	*h = (*h)[:last]
	return t
}
