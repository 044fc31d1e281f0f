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
	"github.com/xroce/xroce/maps"
)

// Owner is who holds a context. It is recorded where a later agent can read it.
type Owner struct {
	PID, UID int
	// Queue is the one that the context's AF_XDP socket holds, or -1.
	Queue int
	// Process is the inode number of a pidfd, which no later process has.
	Process uint64
}

func ownerFrom(record bpf.XDPOwner) Owner {
	return Owner{PID: int(record.Pid), UID: int(record.Uid), Queue: int(record.Queue), Process: record.Process}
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

// place is an entry of one of the arrays of maps, and what goes there.
type place struct {
	outer *ebpf.Map
	index uint32
	spec  *ebpf.MapSpec
}

// places lists where the context's maps go, in the order of maps.Files.
func (c *Context) places() []place {
	o, s := &c.device.objects, &c.device.specs
	at := func(outer *ebpf.Map, spec *ebpf.MapSpec, name string) place {
		inner := spec.InnerMap.Copy()
		inner.Name = fmt.Sprintf("xr%d_%s", c.Slot, name)
		return place{outer, uint32(c.Slot), inner}
	}
	return []place{
		at(o.XrContexts, s.XrContexts, "context"),
		at(o.XrQps, s.XrQps, "qps"),
		at(o.XrKeys, s.XrKeys, "keys"),
		at(o.XrRecvQueues, s.XrRecvQueues, "recvqs"),
		c.segmentPlace(0, maps.FirstSegmentSize),
		at(o.XrInboxes, s.XrInboxes, "inbox"),
		at(o.XrDoorbells, s.XrDoorbells, "bell"),
	}
}

func (c *Context) segmentPlace(segment maps.Segment, size int) place {
	spec := c.device.specs.XrMemory.InnerMap.Copy()
	spec.Name = fmt.Sprintf("xr%d_mem%d", c.Slot, segment)
	spec.MaxEntries = uint32(size / maps.PageSize)
	return place{c.device.objects.XrMemory, segmentIndex(c.Slot, segment), spec}
}

func segmentIndex(slot maps.Slot, segment maps.Segment) uint32 {
	return uint32(slot)*uint32(maps.MaxSegments) + uint32(segment)
}

func (p place) fill() (*ebpf.Map, error) {
	m, err := ebpf.NewMap(p.spec)
	if err != nil {
		return nil, fmt.Errorf("create map %s: %w", p.spec.Name, err)
	}
	if err := p.outer.Put(p.index, m); err != nil {
		return nil, errors.Join(fmt.Errorf("give map %s to XDP: %w", p.spec.Name, err), m.Close())
	}
	return m, nil
}

func (p place) empty() error {
	if err := p.outer.Delete(p.index); err != nil && !errors.Is(err, ebpf.ErrKeyNotExist) {
		return fmt.Errorf("take map %s from XDP: %w", p.spec.Name, err)
	}
	return nil
}

// together visits places concurrently. Each change to an array of maps waits for
// an RCU grace period, and this way they share one.
func together(places []place, visit func(int, place) error) error {
	errs := make([]error, len(places))
	var wg sync.WaitGroup
	for i, p := range places {
		wg.Go(func() { errs[i] = visit(i, p) })
	}
	wg.Wait()
	for _, err := range errs {
		if err != nil {
			return err
		}
	}
	return nil
}

// NewContext creates the maps of a free slot and lets packets reach them.
func (d *Device) NewContext(slot maps.Slot, owner Owner) (*Context, error) {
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

	var inner [ownMaps]*ebpf.Map
	err := together(c.places(), func(i int, p place) (err error) {
		inner[i], err = p.fill()
		return err
	})
	d.mu.Lock()
	if c.inner = inner; err == nil && d.Capturing() {
		err = c.setCapturing(true)
	}
	d.mu.Unlock()
	if err == nil {
		err = c.setOwner(func(o *bpf.XDPOwner) {
			o.Live, o.Secret, o.Process = 1, uint64(c.Secret), owner.Process
			o.Pid, o.Uid, o.Queue = uint32(owner.PID), uint32(owner.UID), int32(owner.Queue)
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
	return c.setOwner(func(o *bpf.XDPOwner) { o.Queue = int32(queue) })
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
			for _, file := range files {
				err = errors.Join(err, file.Close())
			}
			return maps.Files{}, err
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
	if size <= 0 || size > maps.MaxSegmentSize || size%maps.PageSize != 0 {
		return nil, fmt.Errorf("a segment of device memory cannot be %d bytes", size)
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
	p := c.segmentPlace(segment, size)
	m, err := p.fill()
	if err != nil {
		return nil, errors.Join(err, c.RemoveSegment(segment))
	}
	defer m.Close()
	block, err := blockOf(m, size)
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
	for segment := range c.segments {
		places = append(places, c.segmentPlace(segment, 0))
	}
	c.segments = nil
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
