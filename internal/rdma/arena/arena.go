// Package arena hands out ranges of a span of memory that it never touches.
package arena

import (
	"cmp"
	"slices"
)

type extent struct{ start, end int }

// Arena is a first-fit allocator. It is not safe for concurrent use.
type Arena struct {
	whole extent
	free  []extent // in order, and never adjacent
}

// New returns an arena of the offsets from start to end.
func New(start, end int) *Arena {
	return &Arena{whole: extent{start, end}, free: []extent{{start, end}}}
}

// Unused reports whether nothing is allocated.
func (a *Arena) Unused() bool { return len(a.free) == 1 && a.free[0] == a.whole }

// Alloc finds size bytes, more than 0, at a multiple of align, a power of two.
func (a *Arena) Alloc(size, align int) (offset int, ok bool) {
	// From the top, where the large extent is, past any gaps that alignment left.
	for i, e := range slices.Backward(a.free) {
		start := (e.start + align - 1) &^ (align - 1)
		if size > e.end-start {
			continue
		}
		rest := make([]extent, 0, 2)
		if start > e.start {
			rest = append(rest, extent{e.start, start})
		}
		if start+size < e.end {
			rest = append(rest, extent{start + size, e.end})
		}
		a.free = slices.Replace(a.free, i, i+1, rest...)
		return start, true
	}
	return 0, false
}

// Free gives back what Alloc returned.
func (a *Arena) Free(offset, size int) {
	freed := extent{offset, offset + size}
	from, _ := slices.BinarySearchFunc(a.free, offset, func(e extent, offset int) int {
		return cmp.Compare(e.start, offset)
	})
	to := from
	if from > 0 && a.free[from-1].end == freed.start {
		from--
		freed.start = a.free[from].start
	}
	if to < len(a.free) && a.free[to].start == freed.end {
		freed.end = a.free[to].end
		to++
	}
	a.free = slices.Replace(a.free, from, to, freed)
}
