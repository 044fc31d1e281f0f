package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/rdma/arena"
	"github.com/xroce/xroce/internal/rdma/memory"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/maps"
)

const (
	cacheLine = 64
	pageAlign = 4096
	// Growth doubles the total up to this step. The kernel allocates a segment whole.
	maxGrowthStep = 256 << 20
)

// deviceMemory is the memory that XDP can reach. It has its own locks, because
// growing takes far too long to stop the data path for.
type deviceMemory struct {
	control driver.Control

	// growing is held for all of alloc and close, and is taken before mu.
	growing  sync.Mutex
	mu       sync.Mutex
	segments [maps.MaxSegments]*segment
}

type segment struct {
	number maps.Segment
	bytes  []byte
	arena  *arena.Arena
	blocks []*block // by offset
	// untouched is where the bytes start that are still the kernel's zeros.
	untouched int
}

// block is an allocation: a receive ring, or the memory of one or more MRs.
type block struct {
	segment *segment
	offset  int
	bytes   []byte
	users   int
}

func (b *block) address() maps.Address { return b.segment.number.At(b.offset) }

// reserved is the size in the arena. No two blocks share a cache line.
func reserved(size int) int { return roundUp(max(size, 1), cacheLine) }

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

func (m *deviceMemory) init(control driver.Control, first []byte) {
	m.control = control
	m.segments[0] = &segment{bytes: first, arena: arena.New(maps.FrameAreaSize, len(first))}
}

// alloc returns zeroed memory, page-aligned if it is a page or more.
func (m *deviceMemory) alloc(size int) (*block, error) {
	m.growing.Lock()
	defer m.growing.Unlock()
	if m.segments[0] == nil {
		return nil, ErrClosed
	}
	b := m.fit(size)
	if b == nil {
		if err := m.grow(reserved(size)); err != nil {
			return nil, err
		}
		b = m.fit(size)
	}
	s := b.segment
	clear(b.bytes[:min(max(s.untouched-b.offset, 0), size)])
	s.untouched = max(s.untouched, b.offset+size)
	return b, nil
}

func (m *deviceMemory) fit(size int) *block {
	align := cacheLine
	if size >= pageAlign {
		align = pageAlign
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, s := range m.segments {
		if s == nil {
			continue
		}
		if offset, ok := s.arena.Alloc(reserved(size), align); ok {
			b := &block{segment: s, offset: offset, bytes: s.bytes[offset : offset+size : offset+size], users: 1}
			i, _ := s.find(offset)
			s.blocks = slices.Insert(s.blocks, i, b)
			return b
		}
	}
	return nil
}

func (s *segment) find(offset int) (int, bool) {
	return slices.BinarySearchFunc(s.blocks, offset, func(b *block, offset int) int {
		return cmp.Compare(b.offset, offset)
	})
}

// grow adds a segment, in place of those that are unused and have proved too small.
func (m *deviceMemory) grow(need int) error {
	total := 0
	for _, s := range m.segments {
		if s == nil {
			continue
		}
		m.mu.Lock()
		unused := s.number > 0 && s.arena.Unused()
		if unused {
			m.segments[s.number] = nil
		}
		m.mu.Unlock()
		if !unused {
			total += len(s.bytes)
		} else if err := errors.Join(unix.Munmap(s.bytes), m.control.RemoveSegment(s.number)); err != nil {
			return fmt.Errorf("free device memory: %w", err)
		}
	}
	free := slices.Index(m.segments[:], nil)
	if free < 0 {
		return errorf(ErrLimit, "device memory has reached the limit of %d segments; register ordinary memory instead", maps.MaxSegments)
	}
	number, size := maps.Segment(free), roundUp(max(need, min(total, maxGrowthStep)), maps.PageSize)
	file, err := m.control.AddSegment(number, size)
	if err != nil {
		return fmt.Errorf("grow device memory by %d bytes: %w", size, err)
	}
	defer file.Close()
	bytes, err := maps.MapSegment(file, size)
	if err != nil {
		return errors.Join(fmt.Errorf("map %d bytes of device memory: %w", size, err), m.control.RemoveSegment(number))
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.segments[free] = &segment{number: number, bytes: bytes, arena: arena.New(0, size)}
	return nil
}

// share returns the block that holds span, with one more user, and where in
// device memory the span is. For ordinary memory the block is nil.
func (m *deviceMemory) share(mem []byte) (*block, maps.Address, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, s := range m.segments {
		if s == nil {
			continue
		}
		distance := memory.Address(mem) - memory.Address(s.bytes)
		if distance >= uintptr(len(s.bytes)) {
			continue
		}
		offset := int(distance)
		i, exact := s.find(offset)
		if !exact {
			i--
		}
		if i < 0 || offset+len(mem) > s.blocks[i].offset+len(s.blocks[i].bytes) {
			return nil, 0, errorf(ErrInvalid, "the bytes are device memory that is not allocated")
		}
		s.blocks[i].users++
		return s.blocks[i], s.number.At(offset), nil
	}
	return nil, 0, nil
}

// release drops one user of a block, which may be nil.
func (m *deviceMemory) release(b *block) {
	if b == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if b.users--; b.users == 0 {
		s := b.segment
		i, _ := s.find(b.offset)
		s.blocks = slices.Delete(s.blocks, i, i+1)
		s.arena.Free(b.offset, reserved(len(b.bytes)))
	}
}

func (m *deviceMemory) close() (err error) {
	m.growing.Lock()
	defer m.growing.Unlock()
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, s := range m.segments[1:] {
		if s != nil {
			err = errors.Join(err, unix.Munmap(s.bytes))
		}
	}
	clear(m.segments[:])
	return err
}
