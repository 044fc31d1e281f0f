package loader

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/maps"
)

// A Block is maps that were handed to a process. The kernel frees them only once
// that process lets go too, whatever the agent does.
type Block struct {
	// Size is the device memory in it, and Cost all that the kernel holds for it.
	Size, Cost int
	ids        []ebpf.MapID
}

// mapCost bounds what the kernel allocates for a map with that much data: the
// pages, a pointer and a page table entry for each, its header and its BTF.
func mapCost(data int) int {
	const perPage, btf = 16, 16 << 10
	page := os.Getpagesize()
	pages := (data+page-1)/page + 3 // a ring buffer's header is the longest
	return pages*(page+perPage) + btf
}

// SegmentCost returns what the kernel holds for a segment of device memory.
func SegmentCost(size int) int { return mapCost(size) }

// ContextCost returns what the kernel holds for the maps that a context starts with.
func (d *Device) ContextCost() (cost int) {
	for _, p := range (&Context{device: d}).places() {
		entry := 1 // of a ring buffer
		if p.spec.Type == ebpf.Array {
			entry = int(p.spec.ValueSize+7) &^ 7
		}
		cost += mapCost(entry * int(p.spec.MaxEntries))
	}
	return cost
}

func segmentBlock(m *ebpf.Map) (Block, error) {
	size := int(m.MaxEntries()) * maps.PageSize
	block := Block{Size: size, Cost: SegmentCost(size)}
	err := block.track(m)
	return block, err
}

// Base returns the maps that the context started with. It is for a context that
// is about to close.
func (c *Context) Base() (Block, error) {
	base := Block{Size: maps.FirstSegmentSize, Cost: c.device.ContextCost()}
	for _, m := range c.inner {
		if err := base.track(m); err != nil {
			return base, err
		}
	}
	return base, nil
}

// mapWatch returns nil if this process may ask which maps exist, which takes
// CAP_SYS_ADMIN. Otherwise it returns an epoll instance to serve as a set of weak
// references: a file leaves that with its last descriptor or mapping.
var mapWatch = sync.OnceValues(func() (*os.File, error) {
	if _, err := ebpf.MapGetNextID(0); !errors.Is(err, unix.EPERM) {
		return nil, nil
	}
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	return os.NewFile(uintptr(fd), "epoll"), nil
})

func (b *Block) track(m *ebpf.Map) error {
	info, err := m.Info()
	if err != nil {
		return fmt.Errorf("inspect a context's map: %w", err)
	}
	id, _ := info.ID()
	b.ids = append(b.ids, id)
	watch, err := mapWatch()
	if watch != nil {
		err = unix.EpollCtl(int(watch.Fd()), unix.EPOLL_CTL_ADD, m.FD(), &unix.EpollEvent{Fd: int32(id)})
	}
	if err != nil {
		return fmt.Errorf("watch a context's map: %w", err)
	}
	return nil
}

// HeldBlocks returns a test for whether any of a block's maps still exists.
func HeldBlocks() func(Block) bool {
	exists := func(id ebpf.MapID) bool {
		next, err := ebpf.MapGetNextID(id - 1)
		return err == nil && next == id
	}
	if watch, _ := mapWatch(); watch != nil { // track has reported any failure
		watched, err := watchedMaps(watch)
		exists = func(id ebpf.MapID) bool { return err != nil || watched[id] }
	}
	return func(b Block) bool { return slices.ContainsFunc(b.ids, exists) }
}

func watchedMaps(watch *os.File) (map[ebpf.MapID]bool, error) {
	text, err := os.ReadFile(fmt.Sprint("/proc/self/fdinfo/", watch.Fd()))
	watched := map[ebpf.MapID]bool{}
	for line := range strings.Lines(string(text)) {
		var fd, events int
		var id ebpf.MapID
		if _, err := fmt.Sscanf(line, "tfd: %d events: %x data: %x", &fd, &events, &id); err == nil {
			watched[id] = true
		}
	}
	return watched, err
}

// Tracked reports whether the block has maps for HeldBlocks to look for.
func (b Block) Tracked() bool { return len(b.ids) > 0 }

// Segments returns the context's device memory after segment 0.
func (c *Context) Segments() map[maps.Segment]Block {
	c.mu.Lock()
	defer c.mu.Unlock()
	segments := make(map[maps.Segment]Block, len(c.segments))
	for segment, block := range c.segments {
		segments[segment] = block
	}
	return segments
}

// InUse reports whether any process has the context mapped. It tells a context
// that was closed while there was no agent from one whose process is only stopped.
// Once it has said no, the context is good only for Close.
func (c *Context) InUse() bool { return mapped(c.inner[0]) }

// mapped asks in the only way there is: a map cannot be frozen while it has a
// writable mapping.
func mapped(m *ebpf.Map) bool { return errors.Is(m.Freeze(), unix.EBUSY) }
