package loader

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"sync"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/bpf"
	"github.com/xroce/xroce/internal/roce/setup"
	"github.com/xroce/xroce/maps"
)

// Owner is who holds a context. It is recorded where a later agent can read it.
type Owner struct {
	PID, UID int
	// Queue is the one that the context's AF_XDP socket holds, or -1.
	Queue int
	// Port is that of the UDP socket to which its trains are steered, or 0.
	Port uint16
	// Process is a number that no later process has.
	Process uint64
}

func ownerFrom(record bpf.XDPOwner) Owner {
	return Owner{PID: int(record.Pid), UID: int(record.Uid), Queue: int(record.Queue), Port: record.Port, Process: record.Process}
}

// Context is one application's maps. It is safe for concurrent use.
type Context struct {
	Slot   maps.Slot
	Secret maps.Secret

	device *Device
	inner  [ownMaps]*ebpf.Map // in the order of maps.Files

	mu       sync.Mutex
	owner    bpf.XDPOwner
	segments map[maps.Segment]Block // those after the first
}

// ownMaps counts all of maps.Files but the last, which is the device's.
const ownMaps = maps.FileCount - 1

// NewContext creates the maps of a free slot and lets packets reach them.
func (d *Device) NewContext(slot maps.Slot, owner Owner) (*Context, error) {
	return d.NewContextBy(nil, slot, owner)
}

// NewContextBy is NewContext with maps from a MapMaker, unless that is nil.
func (d *Device) NewContextBy(maker MapMaker, slot maps.Slot, owner Owner) (*Context, error) {
	var secret [8]byte
	_, _ = rand.Read(secret[:]) // never fails
	c := &Context{
		Slot: slot, Secret: maps.Secret(binary.NativeEndian.Uint64(secret[:])),
		device: d, segments: map[maps.Segment]Block{},
	}
	d.mu.Lock()
	free := d.contexts[slot] == nil && int(slot) < maps.MaxContexts
	if free {
		d.contexts[slot] = c
	}
	d.mu.Unlock()
	if !free {
		return nil, fmt.Errorf("context slot %d is not free", slot)
	}

	inner, err := fill(c.places(), maker)
	d.mu.Lock()
	copy(c.inner[:], inner)
	if err == nil && d.Capturing() {
		err = c.setCapturing(true)
	}
	d.mu.Unlock()
	if err == nil {
		err = c.setOwner(func(o *bpf.XDPOwner) {
			o.Live, o.Secret, o.Process = 1, uint64(c.Secret), owner.Process
			o.Pid, o.Uid, o.Queue = uint32(owner.PID), uint32(owner.UID), int16(owner.Queue)
			o.Port = owner.Port
		})
	}
	if err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

func (c *Context) setOwner(edit func(*bpf.XDPOwner)) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	edit(&c.owner)
	if err := c.device.objects.XrOwners.Put(uint32(c.Slot), &c.owner); err != nil {
		return fmt.Errorf("record the owner of context %d: %w", c.Slot, err)
	}
	return nil
}

// Owner returns who holds the context.
func (c *Context) Owner() Owner {
	c.mu.Lock()
	defer c.mu.Unlock()
	return ownerFrom(c.owner)
}

// SetQueue records which queue the context's AF_XDP socket holds, or -1.
func (c *Context) SetQueue(queue int) error {
	return c.setOwner(func(o *bpf.XDPOwner) { o.Queue = int16(queue) })
}

// Disable makes XDP drop the context's packets, at once.
func (c *Context) Disable() error {
	return c.setOwner(func(o *bpf.XDPOwner) { o.Live = 0 })
}

// Files returns new descriptors of the context's maps.
func (c *Context) Files() (maps.Files, error) {
	var files []*os.File
	for _, m := range append(c.inner[:], c.device.objects.XrPauses) {
		file, err := Duplicate(m.FD())
		if err != nil {
			return maps.Files{}, errors.Join(err, closeFiles(files))
		}
		files = append(files, file)
	}
	return maps.FilesFrom(files)
}

// Duplicate returns a new descriptor of a map or program, to hand to a context.
func Duplicate(fd int) (*os.File, error) {
	duplicate, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("duplicate a BPF descriptor: %w", err)
	}
	return os.NewFile(uintptr(duplicate), "bpf"), nil
}

// AddSegment creates a further array of device memory.
func (c *Context) AddSegment(segment maps.Segment, size int) (*os.File, error) {
	return c.AddSegmentBy(nil, segment, size)
}

// AddSegmentBy is AddSegment with a map from a MapMaker, unless that is nil.
func (c *Context) AddSegmentBy(maker MapMaker, segment maps.Segment, size int) (*os.File, error) {
	if err := setup.CheckSegmentSize(size); err != nil {
		return nil, err
	}
	c.mu.Lock()
	_, taken := c.segments[segment]
	free := c.segments != nil && segment > 0 && int(segment) < maps.MaxSegments && !taken
	if free {
		c.segments[segment] = Block{}
	}
	c.mu.Unlock()
	if !free {
		return nil, fmt.Errorf("segment %d of device memory is not free", segment)
	}
	// Making gigabytes takes seconds, during which Disable must not wait.
	made, err := fill([]place{c.segmentPlace(segment, size)}, maker)
	m := made[0]
	defer m.Close()
	if err != nil {
		return nil, errors.Join(err, c.RemoveSegment(segment))
	}
	block, err := segmentBlock(m)
	var file *os.File
	if err == nil {
		file, err = Duplicate(m.FD())
	}
	if err != nil {
		return nil, errors.Join(err, c.RemoveSegment(segment))
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.segments[segment] = block
	return file, nil
}

// RemoveSegment undoes AddSegment.
func (c *Context) RemoveSegment(segment maps.Segment) error {
	c.mu.Lock()
	_, exists := c.segments[segment]
	delete(c.segments, segment)
	c.mu.Unlock()
	if !exists {
		return fmt.Errorf("there is no segment %d of device memory", segment)
	}
	return c.segmentPlace(segment, 0).empty()
}

// Close disables the context, adds its counters to the device's, and frees its
// slot. No other call on the context may be running.
func (c *Context) Close() error {
	errs := []error{c.setOwner(func(o *bpf.XDPOwner) { *o = bpf.XDPOwner{} })}
	places := c.places()
	c.mu.Lock()
	for segment := range c.segments {
		places = append(places, c.segmentPlace(segment, 0))
	}
	c.segments = nil
	c.mu.Unlock()
	errs = append(errs, together(places, func(_ int, p place) error { return p.empty() }))
	return errors.Join(append(errs, c.device.retire(c), c.closeMaps())...)
}

func (c *Context) closeMaps() error {
	var errs []error
	for _, m := range c.inner {
		errs = append(errs, m.Close())
	}
	return errors.Join(errs...)
}
