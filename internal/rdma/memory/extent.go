package memory

import (
	"cmp"
	"math"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

var pageSize = uintptr(os.Getpagesize())

// An extent is a range of addresses, from start up to end.
type extent struct{ start, end uintptr }

var everything = extent{0, math.MaxUint64}

func extentOf(b []byte) extent { return extent{Address(b), Address(b) + uintptr(len(b))} }

func (e extent) contains(other extent) bool { return e.start <= other.start && other.end <= e.end }
func (e extent) overlaps(other extent) bool { return e.start < other.end && other.start < e.end }

// roundOut widens the extent to whole units, whose size is a power of two.
func (e extent) roundOut(unit uintptr) extent {
	return extent{e.start &^ (unit - 1), (e.end + unit - 1) &^ (unit - 1)}
}

// call makes a system call that takes an address, a length and flags.
func (e extent) call(number, flags uintptr) error {
	if _, _, errno := unix.Syscall(number, e.start, e.end-e.start, flags); errno != 0 {
		return errno
	}
	return nil
}

// without returns what is left of the extents once hole is cut out of them.
func without(extents []extent, hole extent) (left []extent) {
	for _, e := range extents {
		if e.start < hole.start {
			left = append(left, extent{e.start, min(e.end, hole.start)})
		}
		if e.end > hole.end {
			left = append(left, extent{max(e.start, hole.end), e.end})
		}
	}
	return left
}

// coverage counts the regions that hold each address, as a step function.
type coverage []step

// A step is the count from its address up to the next step's. Neighbours differ.
type step struct {
	at      uintptr
	regions int
}

// find returns the index of the first step that is not before an address.
func (c coverage) find(at uintptr) (int, bool) {
	return slices.BinarySearchFunc(c, at, func(s step, at uintptr) int { return cmp.Compare(s.at, at) })
}

func (c coverage) before(i int) int {
	if i == 0 {
		return 0
	}
	return c[i-1].regions
}

func (c coverage) overlaps(e extent) bool {
	i, exact := c.find(e.start)
	if exact {
		i++
	}
	return c.before(i) > 0 || i < len(c) && c[i].at < e.end
}

// cut returns the index of a step at the address, which it adds if need be.
func (c *coverage) cut(at uintptr) int {
	i, exact := c.find(at)
	if !exact {
		*c = slices.Insert(*c, i, step{at, c.before(i)})
	}
	return i
}

// change replaces the count of each stretch within e.
func (c *coverage) change(e extent, count func(stretch extent, regions int) int) {
	first := c.cut(e.start)
	last := c.cut(e.end)
	steps := *c
	for i := first; i < last; i++ {
		steps[i].regions = count(extent{steps[i].at, steps[i+1].at}, steps[i].regions)
	}
	kept := first
	for _, s := range steps[first : last+1] {
		if s.regions != steps.before(kept) {
			steps[kept] = s
			kept++
		}
	}
	*c = slices.Delete(steps, kept, last+1)
}
