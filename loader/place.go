package loader

import (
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

// A MapRequest describes one of a context's maps.
type MapRequest struct {
	// Outer names the array of maps that it is for.
	Outer   string
	Name    string
	Entries uint32
}

func (r MapRequest) spec(outer *ebpf.MapSpec) *ebpf.MapSpec {
	spec := outer.InnerMap.Copy()
	spec.Name, spec.MaxEntries = r.Name, r.Entries
	return spec
}

// A MapMaker creates maps elsewhere than in the Device's process, and returns a
// descriptor for each.
type MapMaker func([]MapRequest) ([]*os.File, error)

// NewMapMaker is for that other process, which must be of the same build.
func NewMapMaker() (MapMaker, error) {
	collection, err := bpf.LoadXDP()
	if err != nil {
		return nil, err
	}
	return func(requests []MapRequest) (files []*os.File, err error) {
		for _, r := range requests {
			m, err := newMap(r.spec(collection.Maps[r.Outer]))
			if err != nil {
				return nil, errors.Join(err, closeFiles(files))
			}
			file, err := Duplicate(m.FD())
			_ = m.Close() // only a descriptor
			if err != nil {
				return nil, errors.Join(err, closeFiles(files))
			}
			files = append(files, file)
		}
		return files, nil
	}, nil
}

func newMap(spec *ebpf.MapSpec) (*ebpf.Map, error) {
	m, err := ebpf.NewMap(spec)
	if err != nil {
		return nil, fmt.Errorf("create map %s: %w", spec.Name, err)
	}
	return m, nil
}

func mapFromFile(file *os.File) (*ebpf.Map, error) {
	fd, err := unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("duplicate a BPF descriptor: %w", err)
	}
	return ebpf.NewMapFromFD(fd)
}

func closeFiles(files []*os.File) (err error) {
	for _, file := range files {
		err = errors.Join(err, file.Close())
	}
	return err
}

// place is an entry of one of the arrays of maps, and what goes there.
type place struct {
	outer   *ebpf.Map
	index   uint32
	request MapRequest
	spec    *ebpf.MapSpec
}

// places lists where the context's maps go, in the order of maps.Files.
func (c *Context) places() []place {
	o, s := &c.device.objects, &c.device.specs
	at := func(outer *ebpf.Map, spec *ebpf.MapSpec, name string) place {
		r := MapRequest{Outer: spec.Name, Name: fmt.Sprintf("xr%d_%s", c.Slot, name), Entries: spec.InnerMap.MaxEntries}
		return place{outer, uint32(c.Slot), r, r.spec(spec)}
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
	spec := c.device.specs.XrMemory
	r := MapRequest{Outer: spec.Name, Name: fmt.Sprintf("xr%d_mem%d", c.Slot, segment), Entries: uint32(size / maps.PageSize)}
	return place{c.device.objects.XrMemory, setup.SegmentIndex(c.Slot, segment), r, r.spec(spec)}
}

// fill makes the place's map in this process.
func (p place) fill() (*ebpf.Map, error) {
	m, err := newMap(p.spec)
	if err != nil {
		return nil, err
	}
	return p.put(m)
}

// put closes the map if it fails.
func (p place) put(m *ebpf.Map) (*ebpf.Map, error) {
	if err := p.outer.Put(p.index, m); err != nil {
		return nil, errors.Join(fmt.Errorf("give map %s to XDP: %w", p.spec.Name, err), m.Close())
	}
	return m, nil
}

// fill fills each place, from maker unless that is nil. Even if it fails, the
// caller must close the maps and empty the places.
func fill(places []place, maker MapMaker) ([]*ebpf.Map, error) {
	made := make([]*ebpf.Map, len(places))
	if maker == nil {
		return made, together(places, func(i int, p place) (err error) {
			made[i], err = p.fill()
			return err
		})
	}
	var requests []MapRequest
	for _, p := range places {
		requests = append(requests, p.request)
	}
	files, err := maker(requests)
	if err != nil {
		return made, err
	}
	err = together(places, func(i int, p place) error {
		m, err := mapFromFile(files[i])
		if err == nil {
			made[i], err = p.put(m)
		}
		return err
	})
	return made, errors.Join(err, closeFiles(files))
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

// find returns nil for an empty place.
func (p place) find() (*ebpf.Map, error) {
	var m *ebpf.Map
	if err := p.outer.Lookup(p.index, &m); err != nil && !errors.Is(err, ebpf.ErrKeyNotExist) {
		return nil, fmt.Errorf("find a context's map: %w", err)
	}
	return m, nil
}
