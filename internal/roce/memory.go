package roce

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/provider"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/rdma/arena"
	"github.com/xroce/xroce/internal/rdma/memory"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/maps"
)

const (
	cacheLine = 64
	pageAlign = 4096
	// The kernel allocates a segment whole, and frees none that is partly in use. So a
	// new one is only this share of the total, which still lets the segments hold any amount.
	growthShare = 4
	// keepUnused is how long an empty segment waits to be used again. Making one takes
	// tens of milliseconds.
	keepUnused = 250 * time.Millisecond
)

// deviceMemory is the memory that the responder can reach. It has its own locks, because
// growing takes far too long to stop the data path for.
type deviceMemory struct {
	control driver.Control
	// intake has to reach the receive rings.
	intake *intake

	// resizing is held while segments come or go, and is taken before mu.
	resizing sync.Mutex
	mu       sync.Mutex
	segments [maps.MaxSegments]*segment
}

type segment struct {
	number maps.Segment
	bytes  []byte
	arena  *arena.Arena
	blocks []*allocation // by offset
	// untouched is where the bytes start that are still the kernel's zeros.
	untouched int
	// expiry gives the segment back if it stays unused.
	expiry *time.Timer
}

// allocation is a receive ring, or the memory of one or more MRs.
type allocation struct {
	segment      *segment
	offset, size int
	users        int
}

// block is one user's part of an allocation.
type block struct {
	memory       *deviceMemory
	of           *allocation
	offset, size int
}

func (b *block) Bytes() []byte { return b.of.segment.bytes[b.offset:][:b.size:b.size] }

func (b *block) Address() rdma.DeviceAddress {
	return rdma.DeviceAddress(b.of.segment.number.At(b.offset))
}

func (b *block) Release() { b.memory.release(b.of) }

// reserved is the size in the arena. No two allocations share a cache line.
func reserved(size int) int { return roundUp(max(size, 1), cacheLine) }

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

func newDeviceMemory(control driver.Control, intake *intake, first []byte) *deviceMemory {
	m := &deviceMemory{control: control, intake: intake}
	m.segments[0] = &segment{bytes: first, arena: arena.New(maps.FrameAreaSize, len(first))}
	return m
}

// alloc returns zeroed memory, page-aligned if it is a page or more.
func (m *deviceMemory) alloc(size int) (provider.Block, error) {
	m.resizing.Lock()
	defer m.resizing.Unlock()
	if m.segments[0] == nil {
		return nil, rdma.ErrClosed
	}
	a := m.fit(size)
	if a == nil {
		if err := m.grow(reserved(size)); err != nil {
			return nil, err
		}
		a = m.fit(size)
	}
	b, s := &block{m, a, a.offset, size}, a.segment
	clear(b.Bytes()[:min(max(s.untouched-a.offset, 0), size)])
	s.untouched = max(s.untouched, a.offset+size)
	return b, nil
}

func (m *deviceMemory) fit(size int) *allocation {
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
			a := &allocation{segment: s, offset: offset, size: size, users: 1}
			i, _ := s.find(offset)
			s.blocks = slices.Insert(s.blocks, i, a)
			return a
		}
	}
	return nil
}

func (s *segment) find(offset int) (int, bool) {
	return slices.BinarySearchFunc(s.blocks, offset, func(a *allocation, offset int) int {
		return cmp.Compare(a.offset, offset)
	})
}

// grow adds a segment, in place of those that are unused and have proved too small.
func (m *deviceMemory) grow(need int) error {
	total := 0
	for _, s := range m.segments {
		if s == nil {
			continue
		}
		if removed, err := m.removeIfUnused(s); err != nil {
			return err
		} else if !removed {
			total += len(s.bytes)
		}
	}
	free := slices.Index(m.segments[:], nil)
	if free < 0 {
		return rdma.Errorf(rdma.ErrLimit, "device memory has reached the limit of %d segments; register ordinary memory instead: %w", maps.MaxSegments, unix.ENOMEM)
	}
	// Near a limit there may be room for what is needed, and not for more.
	for want := min(total/growthShare, maps.MaxSegmentSize); ; want /= 2 {
		err := m.add(maps.Segment(free), roundUp(max(need, want), maps.PageSize))
		if !errors.Is(err, unix.ENOMEM) {
			return err
		}
		if want <= roundUp(need, maps.PageSize) {
			return rdma.Errorf(rdma.ErrLimit, "%w", err)
		}
	}
}

func (m *deviceMemory) add(number maps.Segment, size int) error {
	file, err := m.control.AddSegment(number, size)
	if err != nil {
		return fmt.Errorf("grow device memory by %d bytes: %w", size, err)
	}
	defer file.Close()
	bytes, err := maps.MapSegment(file, size)
	if err != nil {
		return errors.Join(fmt.Errorf("map %d bytes of device memory: %w", size, err), m.control.RemoveSegment(number))
	}
	m.intake.setSegment(number, bytes)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.segments[number] = &segment{number: number, bytes: bytes, arena: arena.New(0, size)}
	return nil
}

// removeIfUnused needs m.resizing.
func (m *deviceMemory) removeIfUnused(s *segment) (removed bool, err error) {
	m.mu.Lock()
	removed = s.number > 0 && m.segments[s.number] == s && s.arena.Unused()
	if removed {
		m.segments[s.number] = nil
	}
	m.mu.Unlock()
	if !removed {
		return false, nil
	}
	m.intake.setSegment(s.number, nil)
	if err := errors.Join(unix.Munmap(s.bytes), m.control.RemoveSegment(s.number)); err != nil {
		return true, fmt.Errorf("free device memory: %w", err)
	}
	return true, nil
}

// share returns nil for ordinary memory.
func (m *deviceMemory) share(mem []byte) (provider.Block, error) {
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
		if i < 0 || offset+len(mem) > s.blocks[i].offset+s.blocks[i].size {
			return nil, rdma.Errorf(rdma.ErrInvalid, "the bytes are device memory that is not allocated")
		}
		s.blocks[i].users++
		return &block{m, s.blocks[i], offset, len(mem)}, nil
	}
	return nil, nil
}

func (m *deviceMemory) release(a *allocation) {
	m.mu.Lock()
	defer m.mu.Unlock()
	a.users--
	if a.users > 0 {
		return
	}
	s := a.segment
	i, _ := s.find(a.offset)
	s.blocks = slices.Delete(s.blocks, i, i+1)
	s.arena.Free(a.offset, reserved(a.size))
	switch {
	case s.number == 0 || !s.arena.Unused():
	case s.expiry == nil:
		s.expiry = time.AfterFunc(keepUnused, func() { m.expire(s) })
	default:
		s.expiry.Reset(keepUnused)
	}
}

func (m *deviceMemory) expire(s *segment) {
	m.resizing.Lock()
	defer m.resizing.Unlock()
	_, _ = m.removeIfUnused(s) // an agent that has not heard frees it with the context
}

func (m *deviceMemory) close() (err error) {
	m.resizing.Lock()
	defer m.resizing.Unlock()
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
