package memory

import (
	"cmp"
	"slices"
)

// coverage counts the regions that hold each address, as a step function.
type coverage struct {
	steps []step
	// stretches counts the runs of covered addresses, each of which ends in a step to 0.
	stretches int
}

// A step is the count from its address up to the next step's. Neighbours differ.
type step struct {
	at      uintptr
	regions int
}

// find returns the index of the first step that is not before an address.
func (c *coverage) find(at uintptr) (int, bool) {
	return slices.BinarySearchFunc(c.steps, at, func(s step, at uintptr) int { return cmp.Compare(s.at, at) })
}

func (c *coverage) before(i int) int {
	if i == 0 {
		return 0
	}
	return c.steps[i-1].regions
}

func (c *coverage) overlaps(e extent) bool {
	i, exact := c.find(e.start)
	if exact {
		i++
	}
	return c.before(i) > 0 || i < len(c.steps) && c.steps[i].at < e.end
}

// bridge widens e over the gaps to its covered neighbours, if they are no longer than gap.
func (c *coverage) bridge(e extent, gap uintptr) extent {
	if i, _ := c.find(e.start); i > 0 && c.before(i) == 0 && e.start-c.steps[i-1].at <= gap {
		e.start = c.steps[i-1].at
	}
	if i, _ := c.find(e.end); i < len(c.steps) && c.before(i) == 0 && c.steps[i].at-e.end <= gap {
		e.end = c.steps[i].at
	}
	return e
}

// cut returns the index of a step at the address, which it adds if need be.
func (c *coverage) cut(at uintptr) int {
	i, exact := c.find(at)
	if !exact {
		c.steps = slices.Insert(c.steps, i, step{at, c.before(i)})
	}
	return i
}

// ends counts the stretches that end at the steps from first up to end.
func (c *coverage) ends(first, end int) (n int) {
	for i := first; i < end; i++ {
		if c.steps[i].regions == 0 && c.before(i) != 0 {
			n++
		}
	}
	return n
}

// change replaces the count of each part of e.
func (c *coverage) change(e extent, count func(part extent, regions int) int) {
	first := c.cut(e.start)
	last := c.cut(e.end)
	c.stretches -= c.ends(first, last+1)
	for i := first; i < last; i++ {
		c.steps[i].regions = count(extent{c.steps[i].at, c.steps[i+1].at}, c.steps[i].regions)
	}
	c.stretches += c.ends(first, last+1)
	kept := first
	for _, s := range c.steps[first : last+1] {
		if s.regions != c.before(kept) {
			c.steps[kept] = s
			kept++
		}
	}
	c.steps = slices.Delete(c.steps, kept, last+1)
}
