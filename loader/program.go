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

	mu     sync.Mutex
	loaded map[string]*ebpf.Program
}

// loadOnly loads one of a collection's programs, and makes the maps that it is not given.
func loadOnly(spec *ebpf.CollectionSpec, name string, given map[string]*ebpf.Map) (*ebpf.Collection, error) {
	one := *spec
	one.Programs = map[string]*ebpf.ProgramSpec{name: spec.Programs[name]}
	collection, err := ebpf.NewCollectionWithOptions(&one, ebpf.CollectionOptions{MapReplacements: given})
	if err != nil {
		return nil, fmt.Errorf("load the responder: %w", explainRefusal(err))
	}
	return collection, nil
}

func newPrograms(spec *ebpf.CollectionSpec, made map[string]*ebpf.Map) *programs {
	p := &programs{spec: spec, maps: maps.Clone(made), loaded: map[string]*ebpf.Program{}}
	maps.DeleteFunc(p.maps, func(name string, _ *ebpf.Map) bool { return !strings.HasPrefix(name, mapPrefix) })
	return p
}

func (p *programs) get(name string) (*ebpf.Program, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if program := p.loaded[name]; program != nil {
		return program, nil
	}
	collection, err := loadOnly(p.spec, name, p.maps)
	if err != nil {
		return nil, err
	}
	defer collection.Close()
	// The program does not use this map, which must outlive the agent all the same.
	if err := collection.Programs[name].BindMap(p.maps[bpf.XDPMapXrEnded]); err != nil {
		return nil, fmt.Errorf("tie the counters to the responder: %w", err)
	}
	p.loaded[name] = collection.DetachProgram(name)
	return p.loaded[name], nil
}

func (p *programs) close() (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, program := range p.loaded {
		err = errors.Join(err, program.Close())
	}
	return err
}

// Program returns the program that an interface runs in a mode other than Auto. It
// lasts as long as the Device.
func (d *Device) Program(mode Mode) (*ebpf.Program, error) {
	if mode == TC {
		return d.programs.get(bpf.XDPProgXroceIngress)
	}
	return d.programs.get(bpf.XDPProgXroceReceive)
}
