package loader

import (
	"fmt"

	"github.com/xroce/xroce/internal/roce/setup"
	"github.com/xroce/xroce/maps"
)

// Counters returns the counters of XDP and of all contexts, open or ended, by
// the names of their fields in bpf/core/counters.h.
func (d *Device) Counters() (map[string]uint64, error) {
	var perCPU []setup.ResponderCounts
	if err := d.objects.XrCounters.Lookup(uint32(0), &perCPU); err != nil {
		return nil, fmt.Errorf("read XDP's counters: %w", err)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	library, err := d.ended()
	if err != nil {
		return nil, err
	}
	received := d.received
	for _, c := range d.contexts {
		if err := c.addCounters(&library, &received); err != nil {
			return nil, err
		}
	}
	return setup.NameCounters(&d.specs, append(perCPU, received), &library), nil
}

func (d *Device) ended() (counts setup.LibraryCounts, err error) {
	if err := d.objects.XrEnded.Lookup(uint32(0), &counts); err != nil {
		return counts, fmt.Errorf("read the counters of ended contexts: %w", err)
	}
	return counts, nil
}

// addCounters runs under the device's lock.
func (c *Context) addCounters(sum *setup.LibraryCounts, received *setup.ResponderCounts) error {
	if c.inner[0] == nil {
		return nil // still being made
	}
	library, responder, err := maps.ReadCounters(c.inner[0].FD())
	if err != nil {
		return fmt.Errorf("read the counters of context %d: %w", c.Slot, err)
	}
	sum.Add(&library)
	received.Add(&responder)
	return nil
}

// retire frees a context's slot and keeps its counters, in one step.
func (d *Device) retire(c *Context) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.contexts, c.Slot)
	sum, err := d.ended()
	if err == nil {
		err = c.addCounters(&sum, &d.received)
	}
	if err != nil {
		return err
	}
	return d.objects.XrEnded.Put(uint32(0), &sum)
}
