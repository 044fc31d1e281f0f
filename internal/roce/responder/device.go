package responder

import (
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"github.com/cilium/ebpf"

	"github.com/xroce/xroce/bpf"
	"github.com/xroce/xroce/internal/bpfvm"
	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/roce/setup"
	"github.com/xroce/xroce/maps"
)

// Device is one instance of the responder with its maps, as loader.Device is in the
// kernel. It is safe for concurrent use.
type Device struct {
	*setup.Settings

	machine *bpfvm.Machine
	specs   bpf.XDPMapSpecs
	cpus    int

	mu       sync.Mutex
	contexts map[maps.Slot]*Context
	ended    setup.LibraryCounts
	// endedReceived is what their own responders had counted.
	endedReceived []setup.ResponderCounts
}

// New returns a device with no addresses, which replies until SetReplies says not to.
func New() (*Device, error) {
	// State.Quiesce waits for the phases of this many CPUs.
	cpus, err := ebpf.PossibleCPU()
	if err != nil {
		return nil, fmt.Errorf("count CPUs: %w", err)
	}
	return newDevice(min(cpus, maps.MaxCPUs))
}

func newDevice(cpus int) (*Device, error) {
	spec, err := setup.SharedSpec()
	if err != nil {
		return nil, err
	}
	d := &Device{cpus: cpus, contexts: map[maps.Slot]*Context{}}
	if err := spec.Assign(&d.specs); err != nil {
		return nil, err
	}
	if d.machine, err = bpfvm.New(spec, mapNames, d.cpus); err != nil {
		return nil, err
	}
	d.Settings = setup.NewSettings(d.machine.Map(bpf.XDPMapXrDevice), d.machine.Map(bpf.XDPMapXrAddresses), d.machine.Map(bpf.XDPMapXrGroups))
	if err := d.Reset(); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

// Receive handles a frame from the network, and leaves it as it is. It copies the
// frame that results to out, as far as it fits, and returns that frame's length. It
// does not allocate.
func (d *Device) Receive(frame, out []byte) (link.Verdict, int, error) {
	verdict, n, err := d.machine.Run(bpf_xroce_receive, frame, out)
	return link.Verdict(verdict), n, err
}

// Counters returns the counters of the responder and of all contexts, open or ended.
func (d *Device) Counters() (map[string]uint64, error) {
	var perCPU []setup.ResponderCounts
	for cpu := range d.cpus {
		perCPU = append(perCPU, *(*setup.ResponderCounts)(unsafe.Pointer(&d.machine.Map(bpf.XDPMapXrCounters).Element(cpu, 0)[0])))
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	library := d.ended
	for _, c := range d.contexts {
		library.Add(&c.shared.Counters)
		perCPU = append(perCPU, c.received())
	}
	perCPU = append(perCPU, d.endedReceived...)
	return setup.NameCounters(&d.specs, perCPU, &library), nil
}

// Close frees the maps. Each Context must have been closed, and no other call may be
// running.
func (d *Device) Close() error { return d.machine.Close() }
