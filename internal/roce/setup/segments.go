package setup

import (
	"fmt"

	"github.com/xroce/xroce/maps"
)

// SegmentIndex returns a segment's place in xr_memory.
func SegmentIndex(slot maps.Slot, segment maps.Segment) uint32 {
	return uint32(slot)*uint32(maps.MaxSegments) + uint32(segment)
}

// CheckSegmentSize refuses a size that no array of device memory can have.
func CheckSegmentSize(size int) error {
	if size <= 0 || size > maps.MaxSegmentSize || size%maps.PageSize != 0 {
		return fmt.Errorf("a segment of device memory cannot be %d bytes", size)
	}
	return nil
}
