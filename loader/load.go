// Package loader puts the responder into the kernel, attaches it, and writes
// the maps that only the agent may write.
package loader

import (
	"errors"
	"fmt"
	"sync"

	"github.com/cilium/ebpf"

	"github.com/xroce/xroce/bpf"
	"github.com/xroce/xroce/internal/roce/setup"
	"github.com/xroce/xroce/maps"
)

// Device is one instance of the responder with its maps. It is safe for
// concurrent use.
type Device struct {
	// Local is the program that applications run to reach the device's own addresses.
	Local *ebpf.Program

	*setup.Settings

	objects  bpf.XDPMaps
	programs *programs
	specs    bpf.XDPMapSpecs

	mu       sync.Mutex
	contexts map[maps.Slot]*Context
	// received is what the responders in the processes of ended contexts counted.
	received setup.ResponderCounts
}

// Load makes a Device, whose hooks reply until SetReplies says not to. Meanwhile it has
// the kernel verify the programs of the modes, other than Auto, that are likely to be needed.
func Load(likely ...Mode) (*Device, error) {
	d, err := load(nil, likely...)
	if err != nil {
		return nil, err
	}
	// Every context maps the pauses, and only XDP may write them.
	if err := errors.Join(d.objects.XrPauses.Freeze(), d.Reset()); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

// load makes the maps that state lacks.
func load(state stateMaps, likely ...Mode) (*Device, error) {
	if cpus, err := ebpf.PossibleCPU(); err != nil {
		return nil, fmt.Errorf("count CPUs: %w; mount /sys", err)
	} else if cpus > maps.MaxCPUs {
		return nil, fmt.Errorf("the kernel allows for %d CPUs and xroce for %d; boot with nr_cpus=%[2]d", cpus, maps.MaxCPUs)
	}
	spec, err := setup.Spec()
	if err != nil {
		return nil, err
	}
	d := &Device{contexts: map[maps.Slot]*Context{}}
	if err := spec.Assign(&d.specs); err != nil {
		return nil, fmt.Errorf("prepare the XDP program: %w", err)
	}
	for name := range state {
		if spec.Maps[name] == nil {
			return nil, &LayoutError{"it has a map called " + name}
		}
	}
	collection, err := loadOnly(spec, state)
	if err != nil {
		return nil, err
	}
	defer collection.Close()
	d.programs = newPrograms(spec, collection.Maps)
	if err := collection.Assign(&d.objects); err != nil {
		return nil, fmt.Errorf("load the responder: %w", err)
	}
	for _, mode := range likely {
		d.programs.preload(programName(mode))
	}
	if d.Local, err = d.programs.get(bpf.XDPProgXroceLocal); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	d.Settings = setup.NewSettings(d.objects.XrDevice, d.objects.XrAddresses, d.objects.XrGroups)
	return d, nil
}

// Close drops this process's references. An attached program lives on, with the
// contexts that have not been closed.
func (d *Device) Close() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	errs := []error{d.programs.close(), d.objects.Close()}
	for _, c := range d.contexts {
		errs = append(errs, c.closeMaps())
	}
	return errors.Join(errs...)
}
