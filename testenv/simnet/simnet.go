// Package simnet joins real verbs Devices and real XDP programs by a simulated
// link, on a clock that the test moves. The link drops, duplicates, reorders and
// corrupts frames from a seed, so that a run can be repeated exactly.
//
// It needs root, to load the program, but no interface: frames enter by test
// runs. Nothing happens between calls, and a Network is not safe for concurrent use.
package simnet

import (
	"container/heap"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/wire"
)

// Faults are the chances, from 0 to 1, of each thing befalling a frame.
type Faults struct {
	Loss, Duplicate, Reorder, Corrupt float64
}

// Network is hosts on one Ethernet.
type Network struct {
	// Delay is how long a frame takes. It starts at 5 µs.
	Delay time.Duration
	// Tap, if set, sees each frame as it is sent, and may change it or, by
	// returning false, drop it.
	Tap func(from *Host, frame []byte) bool

	tb     testing.TB
	now    mono.Time
	hosts  []*Host
	faults Faults
	random *rand.Rand
	events events
	serial uint64
}

// New returns a network with no hosts and no faults, which ends with the test.
func New(tb testing.TB) *Network {
	n := &Network{Delay: 5 * time.Microsecond, tb: tb, now: mono.Time(time.Second)}
	n.SetFaults(0, Faults{})
	return n
}

// SetFaults changes what the link does, and restarts its random numbers.
func (n *Network) SetFaults(seed uint64, faults Faults) {
	n.faults, n.random = faults, rand.New(rand.NewPCG(seed, 0))
}

// Now returns the simulated time, as it appears in completions.
func (n *Network) Now() time.Duration { return time.Duration(n.now) }

// After calls f once delay has passed.
func (n *Network) After(delay time.Duration, f func()) {
	n.serial++
	heap.Push(&n.events, event{n.now.Add(delay), n.serial, f})
}

// RunUntil moves the clock from event to event until done reports true, and
// reports false if limit passes first.
func (n *Network) RunUntil(limit time.Duration, done func() bool) bool {
	end := n.now.Add(limit)
	for !done() {
		if len(n.events) == 0 || n.events[0].at > end {
			n.now = end
			return done()
		}
		next, _ := heap.Pop(&n.events).(event)
		n.now = max(n.now, next.at)
		next.run()
	}
	return true
}

// Run lets d pass.
func (n *Network) Run(d time.Duration) { n.RunUntil(d, func() bool { return false }) }

func (n *Network) chance(p float64) bool { return p > 0 && n.random.Float64() < p }

// carry takes a frame, which it may keep, to whoever it is addressed to.
func (n *Network) carry(from *Host, frame []byte) {
	if n.Tap != nil && !n.Tap(from, frame) {
		return
	}
	dest := wire.MAC(frame)
	for _, to := range n.hosts {
		if multicast := dest[0]&1 != 0; to != from && (multicast || dest == to.MAC) {
			n.impair(to, frame)
			if n.chance(n.faults.Duplicate) {
				n.impair(to, frame)
			}
		}
	}
}

func (n *Network) impair(to *Host, frame []byte) {
	if n.chance(n.faults.Loss) {
		return
	}
	if n.chance(n.faults.Corrupt) {
		frame = slices.Clone(frame)
		frame[n.random.IntN(len(frame))] ^= 1 << n.random.IntN(8)
	}
	delay := n.Delay
	if n.chance(n.faults.Reorder) {
		delay += time.Duration(n.random.Int64N(int64(8*n.Delay) + 1))
	}
	n.After(delay, func() { to.receive(frame) })
}

type event struct {
	at     mono.Time
	serial uint64
	run    func()
}

// events is a heap, in order of time and then of scheduling.
type events []event

func (e events) Len() int      { return len(e) }
func (e events) Swap(i, j int) { e[i], e[j] = e[j], e[i] }

func (e events) Less(i, j int) bool {
	return e[i].at < e[j].at || e[i].at == e[j].at && e[i].serial < e[j].serial
}

func (e *events) Push(x any) {
	next, _ := x.(event)
	*e = append(*e, next)
}

func (e *events) Pop() any {
	last := (*e)[len(*e)-1]
	*e = (*e)[:len(*e)-1]
	return last
}
