package rsocket

import (
	"fmt"
	"math"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/verbs"
)

// iomap has the memory that each end lets the other WRITE to directly.
type iomap struct {
	// theirs is a copy of the table that the peer fills.
	theirs []mapping
	// ours is what the peer's table should hold, and unsent indexes the entries that it lacks.
	ours   []registration
	unsent []int
	// private is memory that was mapped without the right to write.
	private []registration
}

// A registration with no MR is a free entry.
type registration struct {
	offset uint64
	mr     *verbs.MR
}

func (r registration) free() bool { return r.mr == nil }

func (m *iomap) pending() bool { return len(m.unsent) > 0 }

func (m *iomap) set(index int, r registration) {
	m.ours[index] = r
	if !slices.Contains(m.unsent, index) {
		m.unsent = append(m.unsent, index)
	}
}

// find returns the peer's memory from an offset to the end of its mapping.
func (m *iomap) find(offset uint64) (verbs.Region, bool) {
	for _, entry := range m.theirs {
		if skip := offset - entry.offset; skip < entry.Len {
			return verbs.Region{Addr: entry.Addr + skip, Len: entry.Len - skip, Key: entry.Key}, true
		}
	}
	return verbs.Region{}, false
}

func (m *iomap) close() {
	for _, r := range slices.Concat(m.ours, m.private) {
		if !r.free() {
			_ = r.mr.Close() // only a window could keep it
		}
	}
}

// Map registers memory and, if it is writable, lets the peer's WriteAt reach it from an
// offset on. The peer knows of it before any bytes that are sent later.
func (s *Socket) Map(memory []byte, offset uint64, writable bool) error {
	s.stack.mu.Lock()
	defer s.stack.mu.Unlock()
	c, err := s.connection()
	if err != nil {
		return err
	}
	if len(memory) == 0 || len(memory) > math.MaxUint32 {
		return unix.EINVAL
	}
	m, pd := &c.iomap, c.queues.QP.PD()
	if !writable {
		mr, err := pd.Register(memory, 0)
		if err == nil {
			m.private = append(m.private, registration{offset, mr})
		}
		return err
	}
	index := slices.IndexFunc(m.ours, registration.free)
	if index < 0 && len(m.ours) == c.peer.mappings {
		return fmt.Errorf("the peer has room for %d mappings; raise its RDMA_IOMAPSIZE: %w", c.peer.mappings, unix.ENOMEM)
	}
	mr, err := pd.Register(memory, verbs.LocalWrite|verbs.RemoteWrite)
	if err != nil {
		return err
	}
	if index < 0 {
		index = len(m.ours)
		m.ours = append(m.ours, registration{})
	}
	m.set(index, registration{offset, mr})
	c.sendMappings()
	return nil
}

// Unmap undoes the Map of exactly this memory.
func (s *Socket) Unmap(memory []byte) error {
	s.stack.mu.Lock()
	defer s.stack.mu.Unlock()
	c, err := s.connection()
	if err != nil {
		return err
	}
	matches := func(r registration) bool {
		return !r.free() && unsafe.SliceData(r.mr.Bytes()) == unsafe.SliceData(memory) && len(r.mr.Bytes()) == len(memory)
	}
	m := &c.iomap
	if i := slices.IndexFunc(m.ours, matches); i >= 0 {
		mr := m.ours[i].mr
		m.set(i, registration{})
		c.sendMappings()
		return mr.Close()
	}
	if i := slices.IndexFunc(m.private, matches); i >= 0 {
		mr := m.private[i].mr
		m.private = slices.Delete(m.private, i, i+1)
		return mr.Close()
	}
	return unix.EINVAL
}

// sendMappings spends no credit, since rdma-core gives none back for these messages.
func (c *conn) sendMappings() {
	m := &c.iomap
	for m.pending() && c.alive() && c.ring.hasControlRoom() {
		index := m.unsent[0]
		m.unsent = slices.Delete(m.unsent, 0, 1)
		var entry mapping
		if r := m.ours[index]; !r.free() {
			entry = mapping{r.offset, r.mr.Region()}
		}
		putMapping(c.entry[:], c.peer.order, entry)
		c.post(&verbs.SendWR{
			Op: verbs.WriteImm, Imm: uint32(iomapMessage | message(index)), Inline: c.entry[:],
			Remote: c.peer.sgl.At(int(c.peer.sgl.Len)*sgeSize + index*mappingSize),
		}, false)
	}
}

func (c *conn) receiveMapping(index int) bool {
	if index >= len(c.iomap.theirs) {
		return false
	}
	c.iomap.theirs[index] = parseMapping(c.tables()[sglEntries*sgeSize+index*mappingSize:], ownOrder)
	return true
}

// findMapping polls only if it must. A poll that finds nothing tells the device that
// another will follow, and a caller of WriteAt may spin on its memory instead.
func (c *conn) findMapping(offset uint64) (verbs.Region, bool) {
	if to, mapped := c.iomap.find(offset); mapped {
		return to, true
	}
	c.queue.progress()
	return c.iomap.find(offset)
}

// WriteAt is Send to the memory that the peer has mapped at an offset, in order with
// the stream. It stops with no error at the first offset that is not mapped.
func (s *Socket) WriteAt(p []byte, offset uint64) (n int, err error) {
	s.stack.mu.Lock()
	defer s.stack.mu.Unlock()
	c, err := s.connection()
	if err != nil {
		return 0, err
	}
	c.flush()
	for n < len(p) {
		to, mapped := c.findMapping(offset + uint64(n))
		if !mapped {
			break
		}
		room, err := c.makeRoom(c.ring.room)
		if err != nil {
			return n, err
		}
		size := min(len(p)-n, room, maxMessage, int(to.Len))
		n += copy(c.queues.Outbound.Bytes()[c.ring.head:][:size], p[n:])
		c.post(&verbs.SendWR{Op: verbs.Write, Local: c.queues.Outbound.Slice(c.ring.head, size), Remote: to.At(0)}, false)
	}
	return n, c.sendError()
}
