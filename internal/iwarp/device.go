// Package iwarp is the provider of iWARP. A QP is one of the kernel's TCP connections,
// which package iwcm sets up and hands over. Every check on what arrives is made here,
// in the program.
//
// Unless its comment says otherwise, every type is guarded by the engine's lock.
package iwarp

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/engine"
	"github.com/xroce/xroce/internal/provider"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/rdma/memory"
	"github.com/xroce/xroce/verbs/congestion"
)

// The limits of one Device, besides those of package rdma. They are RoCE's, so that a
// program needs no others.
const (
	MaxQPs   = 1 << 14
	MaxSRQs  = 1 << 12
	MaxReads = 16
	MaxAlloc = 4<<30 - 2<<20

	cacheLine = 64
	pageSize  = 4096
)

var (
	errNeedsCM = rdma.Errorf(rdma.ErrInvalid, "an iWARP QP has no path to set; connect it through the CM, which perftest does with -R")
	errOnlyRC  = rdma.Errorf(rdma.ErrInvalid, "iWARP has only RC QPs, and no AHs, multicast or XRC; use a RoCE device: %w", unix.EOPNOTSUPP)
)

// Device is a provider.Device.
type Device struct {
	name   string
	slot   int
	engine *engine.Engine
	keys   *rdma.Keys
	raise  func(rdma.EventType)

	port    rdma.Port
	removed bool
	limit   congestion.Rate
	qps     rdma.Table[QP]
	srqs    rdma.Table[SRQ]

	poller    *poller
	scheduler scheduler
	batch     batch
	buffers   bufferPool
	counters  Counters
}

// New returns a device on the named interface. Its owner keeps it informed of that.
func New(name string, port rdma.Port) (_ *Device, err error) {
	d := &Device{
		name: name, port: port, keys: rdma.NewKeys(ownChecks{}), batch: newBatch(),
		qps:  rdma.NewTable[QP](MaxQPs, rdma.Random(), "MaxQPs"),
		srqs: rdma.NewTable[SRQ](MaxSRQs, 0, "MaxSRQs"),
	}
	d.engine = engine.New((*source)(d), nil)
	if d.poller, err = newPoller(); err != nil {
		return nil, err
	}
	return d, nil
}

// Start implements provider.Device.
func (d *Device) Start(raise func(rdma.EventType)) error {
	d.raise = raise
	if err := devices.add(d); err != nil {
		return err
	}
	return d.engine.Start([]engine.Doorbell{d.poller}, &d.counters.Wakeups)
}

// Stop implements provider.Device.
func (d *Device) Stop() {
	d.engine.Pass(d.engine.Now())
	for qp := range d.qps.All {
		qp.fail(nil)
	}
	d.scheduler.flushFailed()
}

// Close implements provider.Device.
func (d *Device) Close() error {
	devices.remove(d)
	return d.poller.close()
}

// SetPort follows a change to the interface, and needs no lock.
func (d *Device) SetPort(port rdma.Port) {
	if d.engine.Enter() {
		port.Announce(d.port, d.raise)
		d.port = port
		d.engine.Unlock()
	}
}

// Remove follows the end of the interface, and needs no lock.
func (d *Device) Remove() {
	if !d.engine.Enter() {
		return
	}
	defer d.engine.Leave()
	if !d.removed {
		d.raise(rdma.EventDeviceRemoved)
	}
	d.removed, d.port.Up = true, false
	for qp := range d.qps.All {
		qp.fail(rdma.ErrRemoved)
	}
}

// Name implements provider.Device.
func (d *Device) Name() string { return d.name }

// Engine implements provider.Device.
func (d *Device) Engine() *engine.Engine { return d.engine }

// Keys implements provider.Device.
func (d *Device) Keys() *rdma.Keys { return d.keys }

// Limits implements provider.Device.
func (*Device) Limits() provider.Limits {
	return provider.Limits{
		MaxQPs: MaxQPs, MaxSRQs: MaxSRQs, MaxKeys: rdma.KeyIndexes, MaxQueueDepth: rdma.MaxQueueDepth, MaxCQDepth: rdma.MaxCQDepth,
		MaxBuffers: rdma.MaxBuffers, MaxInline: rdma.MaxInline, MaxMessage: rdma.MaxMessage, MaxAlloc: MaxAlloc, MaxReads: MaxReads,
	}
}

// Extensions implements provider.Device.
func (*Device) Extensions() rdma.Extensions { return 0 }

// Port implements provider.Device.
func (d *Device) Port() rdma.Port { return d.port }

// Removed implements provider.Device.
func (d *Device) Removed() bool { return d.removed }

// CheckMTU implements provider.Device. TCP cuts the stream to fit.
func (*Device) CheckMTU(rdma.MTU) error { return nil }

// SetCongestion implements provider.Device. That is left to TCP.
func (*Device) SetCongestion(congestion.Algorithm) {}

// SetRateLimit implements provider.Device.
func (d *Device) SetRateLimit(limit congestion.Rate) {
	d.limit = limit
	d.shareLimit()
}

// shareLimit gives each connection an equal part of the device's limit.
func (d *Device) shareLimit() {
	for _, s := range d.poller.streams {
		if s.qp != nil {
			s.qp.pace()
		}
	}
}

// ExpectEvents implements provider.Device. A message completes before its reply anyway.
func (*Device) ExpectEvents() {}

// Alloc implements provider.Device. All memory is alike here, so it comes from the heap.
func (*Device) Alloc(size int) (provider.Block, error) {
	align := cacheLine
	if size >= pageSize {
		align = pageSize
	}
	mem := make([]byte, size+align)
	return block(mem[-int(memory.Address(mem))&(align-1):][:size:size]), nil
}

// Share implements provider.Device.
func (*Device) Share([]byte) (provider.Block, error) { return nil, nil }

// NewRing implements provider.Device.
func (*Device) NewRing(int) (provider.Block, error) { return block(nil), nil }

// Resolve implements provider.Device.
func (*Device) Resolve(rdma.Path) (rdma.Address, error) { return nil, errNeedsCM }

// NewAH implements provider.Device.
func (*Device) NewAH(rdma.Path) (rdma.Address, error) { return nil, errOnlyRC }

// Join implements provider.Device.
func (*Device) Join(netip.Addr, rdma.QPN) error { return errOnlyRC }

// Leave implements provider.Device.
func (*Device) Leave(netip.Addr, rdma.QPN) error { return errOnlyRC }

type block []byte

func (b block) Bytes() []byte               { return b }
func (b block) Address() rdma.DeviceAddress { return rdma.DeviceAddress(memory.Address(b)) }
func (block) Release()                      {}

// ownChecks is an rdma.KeyChecker with nothing to do: each segment looks its key up in
// the table itself, under the lock.
type ownChecks struct{}

func (ownChecks) Publish(*rdma.Grant) rdma.Generation { return 0 }
func (ownChecks) Revoke(*rdma.Grant)                  {}
func (ownChecks) Settle()                             {}
