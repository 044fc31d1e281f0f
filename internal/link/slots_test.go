package link

import (
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestSlotsSurviveCompletionsInAnyOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var s slots
		s.reset()
		var outstanding []int // The address of each descriptor that is not complete.
		busy := func(address int) bool {
			return slices.ContainsFunc(outstanding, func(a int) bool { return a/slotSize == address/slotSize })
		}
		release := func(i int) {
			s.release(uint64(outstanding[i]))
			outstanding = slices.Delete(outstanding, i, i+1)
		}
		for range rapid.IntRange(1, 10).Draw(t, "rounds") {
			for range rapid.IntRange(0, s.count).Draw(t, "frames") {
				address, descriptors := s.next(), rapid.IntRange(1, 3).Draw(t, "descriptors")
				if busy(address) || address%slotSize+MaxFrame > slotSize {
					t.Fatalf("address %d is in use or too late in its slot", address)
				}
				s.take(uint8(descriptors))
				for i := range descriptors {
					outstanding = append(outstanding, address+i*chunkSize)
				}
				if s.count > 0 && rapid.Bool().Draw(t, "complete one") {
					building := s.next()
					release(rapid.IntRange(0, len(outstanding)-1).Draw(t, "which"))
					if s.next() != building {
						t.Fatal("a completion moved the frame being built")
					}
				}
			}
		}
		for len(outstanding) > 0 {
			release(0)
		}
		if s.count != slotCount {
			t.Fatalf("%d slots are free at the end", s.count)
		}
	})
}
