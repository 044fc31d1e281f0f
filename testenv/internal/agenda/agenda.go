// Package agenda keeps things to do in order of time.
package agenda

import (
	"math"
	"time"
)

// Never is later than every other time.
const Never time.Duration = math.MaxInt64

// An Agenda is a priority queue. Items due at the same time keep the order in
// which they were added. Unlike container/heap it does not allocate per item.
// The zero value is empty. It is not safe for concurrent use.
type Agenda[Item any] struct {
	heap   []entry[Item]
	serial uint64
}

type entry[Item any] struct {
	at     time.Duration
	serial uint64
	item   Item
}

func (e *entry[Item]) before(other *entry[Item]) bool {
	return e.at < other.at || e.at == other.at && e.serial < other.serial
}

// Due returns the time of the first item, or Never.
func (a *Agenda[Item]) Due() time.Duration {
	if len(a.heap) == 0 {
		return Never
	}
	return a.heap[0].at
}

// Add puts an item on the agenda.
func (a *Agenda[Item]) Add(at time.Duration, item Item) {
	a.serial++
	added := entry[Item]{at, a.serial, item}
	a.heap = append(a.heap, added)
	i := len(a.heap) - 1
	for ; i > 0 && added.before(&a.heap[(i-1)/2]); i = (i - 1) / 2 {
		a.heap[i] = a.heap[(i-1)/2]
	}
	a.heap[i] = added
}

// Take removes the first item, of which there must be one.
func (a *Agenda[Item]) Take() (time.Duration, Item) {
	n := len(a.heap) - 1
	first, last := a.heap[0], a.heap[n]
	i := 0
	for child := 1; child < n; child = 2*i + 1 {
		if child+1 < n && a.heap[child+1].before(&a.heap[child]) {
			child++
		}
		if !a.heap[child].before(&last) {
			break
		}
		a.heap[i], i = a.heap[child], child
	}
	a.heap[i] = last
	a.heap[n] = entry[Item]{}
	a.heap = a.heap[:n]
	return first.at, first.item
}
