package loader

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"unsafe"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/maps"
)

const captureRingSize = 32 << 20

// StartCapture returns a ring buffer to which XDP copies the device's RoCE frames,
// in both directions, until StopCapture. The counter capture_missed says how many
// found it full. The caller closes the ring, and runs one capture at a time.
func (d *Device) StartCapture() (*ebpf.Map, error) {
	spec := d.specs.XrCapture.InnerMap.Copy()
	spec.Name, spec.MaxEntries = "xr_captured", captureRingSize
	ring, err := place{outer: d.objects.XrCapture, spec: spec}.fill()
	if err != nil {
		return nil, err
	}
	if err := d.setCapturing(true); err != nil {
		return nil, errors.Join(err, d.StopCapture(), ring.Close())
	}
	return ring, nil
}

// StopCapture undoes StartCapture.
func (d *Device) StopCapture() error {
	return errors.Join(d.setCapturing(false), place{outer: d.objects.XrCapture, spec: d.specs.XrCapture}.empty())
}

func (d *Device) setCapturing(on bool) error {
	err := d.SetCapturing(on)
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, c := range d.contexts {
		if c.inner[0] != nil {
			// This fails if the owner has frozen the map, which must not stop the capture.
			_ = c.setCapturing(on)
		}
	}
	return err
}

// setCapturing has the library show XDP what it sends, which XDP cannot see.
func (c *Context) setCapturing(on bool) error {
	page, err := unix.Mmap(c.inner[0].FD(), 0, os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return fmt.Errorf("map context %d: %w", c.Slot, err)
	}
	var word uint32
	if on {
		word = 1
	}
	atomic.StoreUint32((*uint32)(unsafe.Pointer(&page[unsafe.Offsetof(maps.Context{}.Capturing)])), word)
	return unix.Munmap(page)
}
