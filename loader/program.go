package loader

import (
	"errors"
	"fmt"
	"maps"
	"strings"
	"sync"

	"github.com/cilium/ebpf"

	"github.com/xroce/xroce/bpf"
)

// programs loads each hook's program when it is first needed, since verifying one
// takes most of the time of an attach. It is safe for concurrent use.
type programs struct {
	spec *ebpf.CollectionSpec
	// maps are the Device's, by name.
	maps map[string]*ebpf.Map

	// slots has one for each of the spec's programs, so that several can load at once.
	slots     map[string]*programSlot
	preloader sync.WaitGroup
}

type programSlot struct {
	mu      sync.Mutex
	program *ebpf.Program
}

// loadOnly loads some of a collection's programs, and makes the maps that it is not given.
func loadOnly(spec *ebpf.CollectionSpec, given map[string]*ebpf.Map, names ...string) (*ebpf.Collection, error) {
	part := *spec
	part.Programs = map[string]*ebpf.ProgramSpec{}
	for _, name := range names {
		part.Programs[name] = spec.Programs[name]
	}
	collection, err := ebpf.NewCollectionWithOptions(&part, ebpf.CollectionOptions{MapReplacements: given})
	if err != nil {
		return nil, fmt.Errorf("load the responder: %w", explainRefusal(err))
	}
	return collection, nil
}

func newPrograms(spec *ebpf.CollectionSpec, made map[string]*ebpf.Map) *programs {
	p := &programs{spec: spec, maps: maps.Clone(made), slots: map[string]*programSlot{}}
	for name := range spec.Programs {
		p.slots[name] = &programSlot{}
	}
	maps.DeleteFunc(p.maps, func(name string, _ *ebpf.Map) bool { return !strings.HasPrefix(name, mapPrefix) })
	return p
}

// preload starts loading a program. If that fails, get tries again and says why.
func (p *programs) preload(name string) { p.preloader.Go(func() { _, _ = p.get(name) }) }

func (p *programs) get(name string) (*ebpf.Program, error) {
	slot := p.slots[name]
	slot.mu.Lock()
	defer slot.mu.Unlock()
	if slot.program != nil {
		return slot.program, nil
	}
	collection, err := loadOnly(p.spec, p.maps, name)
	if err != nil {
		return nil, err
	}
	defer collection.Close()
	// The program does not use this map, which must outlive the agent all the same.
	if err := collection.Programs[name].BindMap(p.maps[bpf.XDPMapXrEnded]); err != nil {
		return nil, fmt.Errorf("tie the counters to the responder: %w", err)
	}
	slot.program = collection.DetachProgram(name)
	return slot.program, nil
}

func (p *programs) close() (err error) {
	p.preloader.Wait()
	for _, slot := range p.slots {
		slot.mu.Lock()
		err = errors.Join(err, slot.program.Close()) // nil is allowed
		slot.mu.Unlock()
	}
	return err
}

// Program returns the program that an interface runs in a mode other than Auto. It
// lasts as long as the Device.
func (d *Device) Program(mode Mode) (*ebpf.Program, error) {
	return d.programs.get(programName(mode))
}

func programName(mode Mode) string {
	if mode == TC {
		return bpf.XDPProgXroceIngress
	}
	return bpf.XDPProgXroceReceive
}
