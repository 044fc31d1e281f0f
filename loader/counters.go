package loader

import (
	"fmt"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"

	"github.com/xroce/xroce/bpf"
	"github.com/xroce/xroce/maps"
)

// The two records of counters, as the vectors that they are.
type (
	xdpCounts     [unsafe.Sizeof(bpf.XDPCounters{}) / 8]uint64
	libraryCounts [unsafe.Sizeof(maps.Counters{}) / 8]uint64
)

// Counters returns the counters of XDP and of all contexts, open or ended, by
// the names of their fields in bpf/counters.h.
func (d *Device) Counters() (map[string]uint64, error) {
	var perCPU []xdpCounts
	if err := d.objects.XrCounters.Lookup(uint32(0), &perCPU); err != nil {
		return nil, fmt.Errorf("read XDP's counters: %w", err)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	library, err := d.ended()
	if err != nil {
		return nil, err
	}
	for _, c := range d.contexts {
		if err := c.addCounters(&library); err != nil {
			return nil, err
		}
	}

	counters := map[string]uint64{}
	addByName(counters, d.specs.XrEnded, library[:])
	for i := range perCPU {
		addByName(counters, d.specs.XrCounters, perCPU[i][:])
	}
	return counters, nil
}

func addByName(counters map[string]uint64, spec *ebpf.MapSpec, counts []uint64) {
	record, _ := btf.As[*btf.Struct](spec.Value)
	for i, field := range record.Members {
		counters[field.Name] += counts[i]
	}
}

func (d *Device) ended() (counts libraryCounts, err error) {
	if err := d.objects.XrEnded.Lookup(uint32(0), &counts); err != nil {
		return counts, fmt.Errorf("read the counters of ended contexts: %w", err)
	}
	return counts, nil
}

// addCounters runs under the device's lock.
func (c *Context) addCounters(sum *libraryCounts) error {
	if c.inner[0] == nil {
		return nil // still being made
	}
	context := new(maps.Context)
	if err := c.inner[0].Lookup(uint32(0), context); err != nil {
		return fmt.Errorf("read the counters of context %d: %w", c.Slot, err)
	}
	for i, count := range (*libraryCounts)(unsafe.Pointer(&context.Counters)) {
		sum[i] += count
	}
	return nil
}

// retire frees a context's slot and keeps its counters, in one step.
func (d *Device) retire(c *Context) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.contexts, c.Slot)
	sum, err := d.ended()
	if err == nil {
		err = c.addCounters(&sum)
	}
	if err != nil {
		return err
	}
	return d.objects.XrEnded.Put(uint32(0), &sum)
}
