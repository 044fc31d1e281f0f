package agent

import (
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"github.com/xroce/xroce/internal/bpfvm"
	"github.com/xroce/xroce/internal/roce/setup"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/maps"
)

// memfdMaps are the contextMaps of a context whose responder runs in its own process.
// The agent keeps them only to look inside. That process pays for each page it touches.
type memfdMaps struct {
	device *memfdDevice
	files  maps.Files
	state  *maps.State

	mu       sync.Mutex
	segments map[maps.Segment]loader.Block
}

// A memfdDevice holds what a device's memfdMaps have in common. It is safe for concurrent use.
type memfdDevice struct {
	mu        sync.Mutex
	contexts  map[*memfdMaps]struct{}
	capturing uint32
	ended     counts
}

// counts are the counters of any number of contexts.
type counts struct {
	responder setup.ResponderCounts
	library   setup.LibraryCounts
}

func (sum *counts) add(state *maps.State) {
	sum.library.Add(&state.Context.Counters)
	sum.responder.Add(state.Received)
}

func (sum *counts) byName() (map[string]uint64, error) {
	specs, err := setup.MapSpecs()
	if err != nil {
		return nil, err
	}
	return setup.NameCounters(specs, []setup.ResponderCounts{sum.responder}, &sum.library), nil
}

func newMemfd(slot maps.Slot, spec maps.FileSpec) (*os.File, error) {
	return bpfvm.NewFile(fmt.Sprintf("xr%d_%s", slot, spec.Name), spec.Size)
}

func (d *memfdDevice) newContext(slot maps.Slot) (*memfdMaps, error) {
	files, err := maps.MakeFiles(func(_ int, spec maps.FileSpec) (*os.File, error) { return newMemfd(slot, spec) })
	if err != nil {
		return nil, err
	}
	c := &memfdMaps{device: d, files: files, segments: map[maps.Segment]loader.Block{}}
	if c.state, err = maps.Open(slot, files); err != nil {
		return nil, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	c.state.Context.Capturing = d.capturing
	d.contexts[c] = struct{}{}
	return c, nil
}

func (d *memfdDevice) counters() (map[string]uint64, error) {
	d.mu.Lock()
	sum := d.ended
	for c := range d.contexts {
		sum.add(c.state)
	}
	d.mu.Unlock()
	return sum.byName()
}

func (d *memfdDevice) setCapturing(on bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.capturing = 0; on {
		d.capturing = 1
	}
	for c := range d.contexts {
		atomic.StoreUint32(&c.state.Context.Capturing, d.capturing)
	}
}

func memfdCost() (cost int) {
	for _, spec := range maps.FileSpecs() {
		cost += spec.Size
	}
	return cost
}

func (c *memfdMaps) Files() (maps.Files, error) {
	own := c.files.List()
	return maps.MakeFiles(func(i int, _ maps.FileSpec) (*os.File, error) { return loader.Duplicate(int(own[i].Fd())) })
}

func (c *memfdMaps) AddSegmentBy(_ loader.MapMaker, segment maps.Segment, size int) (*os.File, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, taken := c.segments[segment]; taken || segment == 0 || int(segment) >= maps.MaxSegments {
		return nil, fmt.Errorf("segment %d of device memory is not free", segment)
	}
	file, err := newMemfd(c.state.Slot, maps.FileSpec{Name: fmt.Sprint("mem", segment), Size: size})
	if err == nil {
		c.segments[segment] = loader.Block{Size: size, Cost: loader.SegmentCost(size)}
	}
	return file, err
}

func (c *memfdMaps) RemoveSegment(segment maps.Segment) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, exists := c.segments[segment]; !exists {
		return fmt.Errorf("there is no segment %d of device memory", segment)
	}
	delete(c.segments, segment)
	return nil
}

func (c *memfdMaps) Segments() map[maps.Segment]loader.Block {
	c.mu.Lock()
	defer c.mu.Unlock()
	segments := make(map[maps.Segment]loader.Block, len(c.segments))
	for segment, block := range c.segments {
		segments[segment] = block
	}
	return segments
}

func (c *memfdMaps) Base() (loader.Block, error) {
	return loader.Block{Size: maps.FirstSegmentSize, Cost: memfdCost()}, nil
}

// Disable has nothing to do, since the responder goes with its process.
func (c *memfdMaps) Disable() error { return nil }

func (c *memfdMaps) Close() error {
	d := c.device
	d.mu.Lock()
	defer d.mu.Unlock()
	d.ended.add(c.state)
	delete(d.contexts, c)
	return c.state.Close()
}
