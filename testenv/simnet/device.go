package simnet

import (
	"errors"
	"fmt"
	"net/netip"
	"os"

	"github.com/cilium/ebpf"

	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/responder"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/maps"
)

// A device is the XDP program with its maps, in this process or in the kernel.
type device interface {
	AddAddress(netip.Addr, wire.VLAN) error
	SetGroup(netip.Addr, []wire.QPN) error
	SetReplies(bool) error
	FreezeClock(mono.Time) error
	Counters() (map[string]uint64, error)
	Receive(frame, out []byte) (Verdict, int, error)
	// open returns a new context, its maps, and its link to the device's own addresses.
	open(maps.Slot) (context, maps.Files, link.Link, error)
	Close() error
}

type context interface {
	AddSegment(segment maps.Segment, size int) (*os.File, error)
	RemoveSegment(maps.Segment) error
	Close() error
}

func newDevice(inKernel bool) (device, error) {
	if !inKernel {
		d, err := responder.New()
		return processDevice{d}, err
	}
	d, err := loader.Load()
	if err != nil {
		return nil, fmt.Errorf("a simulated network needs root for InKernel: %w", err)
	}
	program, err := d.Program(loader.Native)
	if err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return kernelDevice{d, program}, nil
}

type processDevice struct{ *responder.Device }

func (d processDevice) open(slot maps.Slot) (context, maps.Files, link.Link, error) {
	// The host looks at the inboxes after every frame, and so needs no doorbell.
	c, files, err := d.NewContext(slot, func() {})
	if err != nil {
		return nil, files, nil, err
	}
	return c, files, c.Local(), nil
}

type kernelDevice struct {
	*loader.Device
	program *ebpf.Program
}

func (d kernelDevice) Receive(frame, out []byte) (Verdict, int, error) {
	return link.TestRun(d.program.FD(), frame, out)
}

func (d kernelDevice) open(slot maps.Slot) (context, maps.Files, link.Link, error) {
	c, err := d.NewContext(slot, loader.Owner{Queue: -1})
	if err != nil {
		return nil, maps.Files{}, nil, err
	}
	files, filesErr := c.Files()
	program, programErr := loader.Duplicate(d.Local.FD())
	if err := errors.Join(filesErr, programErr); err != nil {
		return nil, maps.Files{}, nil, err
	}
	return c, files, link.NewLocal(program, maps.NewTicket(slot, c.Secret)), nil
}
