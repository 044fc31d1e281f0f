package loader

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/maps"
)

// A Block is device memory that was handed to a process. The kernel frees it only
// once that process lets go too, whatever the agent does.
type Block struct {
	Size int
	ids  []ebpf.MapID
}

func blockOf(m *ebpf.Map, size int) (Block, error) {
	info, err := m.Info()
	if err != nil {
		return Block{}, fmt.Errorf("inspect a context's map: %w", err)
	}
	id, _ := info.ID()
	return Block{size, []ebpf.MapID{id}}, nil
}

// Held reports whether any of the block's maps still exists. Without
// CAP_SYS_ADMIN the kernel does not say, and the answer is no.
func (b Block) Held() bool {
	return slices.ContainsFunc(b.ids, func(id ebpf.MapID) bool {
		next, err := ebpf.MapGetNextID(id - 1)
		return err == nil && next == id
	})
}

// Base returns the maps that the context started with, as one Block that has the
// size of segment 0.
func (c *Context) Base() (Block, error) {
	base := Block{Size: maps.FirstSegmentSize}
	for _, m := range c.inner {
		b, err := blockOf(m, 0)
		if err != nil {
			return base, err
		}
		base.ids = append(base.ids, b.ids...)
	}
	return base, nil
}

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
