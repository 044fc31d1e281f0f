package memory

import (
	"testing"

	"pgregory.net/rapid"
)

func checkShape(t *rapid.T, c *coverage, counts []int) {
	stretches := 0
	for at, n := range counts {
		if n > 0 && (at == 0 || counts[at-1] == 0) {
			stretches++
		}
	}
	if c.stretches != stretches {
		t.Fatalf("%v has %d stretches", c, stretches)
	}
	for i, s := range c.steps {
		if s.regions == c.before(i) {
			t.Fatalf("step %d of %v changes nothing", i, c)
		}
	}
}

func TestCoverageCountsEachAddress(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var c coverage
		var counts [16]int
		for range 30 {
			start := rapid.IntRange(0, len(counts)-1).Draw(t, "start")
			end := rapid.IntRange(start+1, len(counts)).Draw(t, "end")
			e, delta := extent{uintptr(start), uintptr(end)}, rapid.IntRange(-2, 1).Draw(t, "delta")
			covered := false
			for _, n := range counts[start:end] {
				covered = covered || n > 0
			}
			if c.overlaps(e) != covered {
				t.Fatalf("%v overlaps %v: %t", c, e, !covered)
			}
			c.change(e, func(stretch extent, regions int) int {
				for at := stretch.start; at < stretch.end; at++ {
					if counts[at] != regions {
						t.Fatalf("address %d has %d, want %d", at, regions, counts[at])
					}
					counts[at] = max(regions+delta, 0)
				}
				return max(regions+delta, 0)
			})
			checkShape(t, &c, counts[:])
		}
	})
}
