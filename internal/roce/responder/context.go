package responder

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"unsafe"

	"github.com/cilium/ebpf"

	"github.com/xroce/xroce/bpf"
	"github.com/xroce/xroce/internal/bpfvm"
	"github.com/xroce/xroce/internal/roce/setup"
	"github.com/xroce/xroce/maps"
)

// Context is one application's maps. It is safe for concurrent use.
type Context struct {
	device *Device
	slot   maps.Slot
	secret maps.Secret
	shared *maps.Context
	// places are those that hold one of its maps. The device's lock guards them.
	places map[place]bool
}

// place is an entry of one of the arrays of maps.
type place struct {
	outer string
	index uint32
}

// NewContext creates the maps of a free slot, lets packets reach them, and returns
// their files for maps.Open.
//
// Epoll cannot wait for a file in memory, so ring takes the doorbell's place. It is
// called from within Receive, on the terms of Inbox.SetWake, and must not block.
func (d *Device) NewContext(slot maps.Slot, ring func()) (*Context, maps.Files, error) {
	var secret [8]byte
	_, _ = rand.Read(secret[:]) // never fails
	c := &Context{device: d, slot: slot, secret: maps.Secret(binary.NativeEndian.Uint64(secret[:])), places: map[place]bool{}}

	d.mu.Lock()
	defer d.mu.Unlock()
	if d.contexts[slot] != nil || int(slot) >= maps.MaxContexts {
		return nil, maps.Files{}, fmt.Errorf("context slot %d is not free", slot)
	}
	files, err := c.makeMaps(ring)
	if err == nil {
		err = c.setOwner(bpf.XDPOwner{Live: 1, Queue: -1, Secret: uint64(c.secret)})
	}
	if err != nil {
		_ = files.Close() // It complains of those that were never made.
		return nil, maps.Files{}, errors.Join(err, c.emptyPlaces())
	}
	d.contexts[slot] = c
	return c, files, nil
}

func (c *Context) makeMaps(ring func()) (files maps.Files, err error) {
	specs, index := &c.device.specs, uint32(c.slot)
	for _, array := range []struct {
		file  **os.File
		outer *ebpf.MapSpec
	}{
		{&files.Context, specs.XrContexts},
		{&files.QPs, specs.XrQps},
		{&files.Keys, specs.XrKeys},
		{&files.RecvQueues, specs.XrRecvQueues},
		{&files.Inbox, specs.XrInboxes},
	} {
		var made *bpfvm.Map
		if made, *array.file, err = c.addArray(place{array.outer.Name, index}, array.outer.InnerMap); err != nil {
			return files, err
		}
		if array.outer == specs.XrContexts {
			c.shared = (*maps.Context)(unsafe.Pointer(&made.Element(0, 0)[0]))
		}
	}
	if files.Memory, err = c.addSegment(0, maps.FirstSegmentSize); err != nil {
		return files, err
	}
	if files.Pauses, err = c.device.machine.Map(bpf.XDPMapXrPauses).File(); err != nil {
		return files, err
	}
	// A ring buffer's positions have a page each. These never move.
	if files.Doorbell, err = bpfvm.NewFile("doorbell", 2*os.Getpagesize()); err != nil {
		return files, err
	}
	return files, c.fill(place{bpf.XDPMapXrDoorbells, index}, bpfvm.NewRing(func([]byte) bool {
		ring()
		return true
	}))
}

func (c *Context) addArray(p place, spec *ebpf.MapSpec) (*bpfvm.Map, *os.File, error) {
	array, file, err := bpfvm.NewArray(spec)
	if err != nil {
		return nil, nil, fmt.Errorf("create a map for %s: %w", p.outer, err)
	}
	if err := c.fill(p, array); err != nil {
		return nil, nil, errors.Join(err, file.Close())
	}
	return array, file, nil
}

// fill puts a map in a place, or with nil empties it.
func (c *Context) fill(p place, inner *bpfvm.Map) error {
	c.places[p] = inner != nil
	return c.device.machine.Map(p.outer).SetInner(p.index, inner)
}

func (c *Context) emptyPlaces() error {
	var errs []error
	for p := range c.places {
		errs = append(errs, c.fill(p, nil))
	}
	return errors.Join(errs...)
}

func (c *Context) setOwner(owner bpf.XDPOwner) error {
	return c.device.machine.Map(bpf.XDPMapXrOwners).Put(uint32(c.slot), &owner)
}

func (c *Context) segmentPlace(segment maps.Segment) place {
	return place{bpf.XDPMapXrMemory, setup.SegmentIndex(c.slot, segment)}
}

func (c *Context) addSegment(segment maps.Segment, size int) (*os.File, error) {
	spec := *c.device.specs.XrMemory.InnerMap
	spec.MaxEntries = uint32(size / maps.PageSize)
	_, file, err := c.addArray(c.segmentPlace(segment), &spec)
	return file, err
}

// AddSegment creates a further array of device memory.
func (c *Context) AddSegment(segment maps.Segment, size int) (*os.File, error) {
	if err := setup.CheckSegmentSize(size); err != nil {
		return nil, err
	}
	c.device.mu.Lock()
	defer c.device.mu.Unlock()
	if int(segment) >= maps.MaxSegments || c.places[c.segmentPlace(segment)] {
		return nil, fmt.Errorf("segment %d of device memory is not free", segment)
	}
	return c.addSegment(segment, size)
}

// RemoveSegment undoes AddSegment.
func (c *Context) RemoveSegment(segment maps.Segment) error {
	c.device.mu.Lock()
	defer c.device.mu.Unlock()
	if segment == 0 || !c.places[c.segmentPlace(segment)] {
		return fmt.Errorf("there is no segment %d of device memory", segment)
	}
	return c.fill(c.segmentPlace(segment), nil)
}

func (c *Context) received() setup.ResponderCounts {
	return *(*setup.ResponderCounts)(unsafe.Pointer(c.shared.Received()))
}

// Close disables the context, adds its counters to the device's, and frees its
// slot. No other call on the context may follow.
func (c *Context) Close() error {
	d := c.device
	d.mu.Lock()
	defer d.mu.Unlock()
	d.ended.Add(&c.shared.Counters)
	if received := c.received(); received != (setup.ResponderCounts{}) {
		d.endedReceived = append(d.endedReceived, received)
	}
	delete(d.contexts, c.slot)
	return errors.Join(c.setOwner(bpf.XDPOwner{}), c.emptyPlaces())
}
