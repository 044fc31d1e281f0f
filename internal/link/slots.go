package link

const (
	// chunkSize is the most that one descriptor covers. For a zero-copy driver, none
	// may span two chunks.
	chunkSize = 4096
	slotSize  = 3 * chunkSize
	slotCount = 256

	// FrameArea is how many bytes at the start of the UMEM hold frames.
	FrameArea = slotCount * slotSize

	// Frames start at different offsets in their slots, or every header would
	// compete for one cache set. At the largest offset, a frame of path MTU 2048
	// still needs only one descriptor.
	colours    = 16
	colourStep = 128
)

// slots tracks which parts of the frame area are free. The slot freed last is
// reused first, while it is still in the cache.
type slots struct {
	free  [slotCount]uint8 // A stack.
	count int
	// held counts each slot's descriptors that the kernel has yet to complete.
	held [slotCount]uint8
}

func (s *slots) reset() {
	*s = slots{count: slotCount}
	for i := range s.free {
		s.free[i] = uint8(slotCount - 1 - i)
	}
}

// next returns the UMEM address for the next frame.
func (s *slots) next() int {
	slot := int(s.free[s.count-1])
	return slot*slotSize + slot%colours*colourStep
}

// take uses up the slot of next until each of its descriptors is released.
func (s *slots) take(descriptors uint8) {
	s.count--
	s.held[s.free[s.count]] = descriptors
}

// release gives back the descriptor that had the given address.
func (s *slots) release(address uint64) {
	slot := uint8(address / slotSize)
	if s.held[slot] == 0 {
		return // A completion from before a reset.
	}
	if s.held[slot]--; s.held[slot] > 0 {
		return
	}
	// The slot goes under the top one, in which a frame may be half built.
	under := max(s.count-1, 0)
	s.free[s.count] = s.free[under]
	s.free[under] = slot
	s.count++
}
