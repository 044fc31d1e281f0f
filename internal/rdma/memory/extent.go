package memory

import (
	"cmp"
	"math"
	"os"

	"golang.org/x/sys/unix"
)

var pageSize = uintptr(os.Getpagesize())

// An extent is a range of addresses, from start up to end.
type extent struct{ start, end uintptr }

var everything = extent{0, math.MaxUint64}

func extentOf(b []byte) extent { return extent{Address(b), Address(b) + uintptr(len(b))} }

func (e extent) contains(other extent) bool { return e.start <= other.start && other.end <= e.end }
func (e extent) overlaps(other extent) bool { return e.start < other.end && other.start < e.end }

func (e extent) compare(other extent) int { return cmp.Compare(e.start, other.start) }
func (e extent) size() uintptr            { return max(e.end, e.start) - e.start }
func (e extent) firstPage() extent        { return extent{e.start, e.start + pageSize} }

func (e extent) intersect(other extent) extent {
	return extent{max(e.start, other.start), min(e.end, other.end)}
}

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
