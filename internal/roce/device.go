// Package roce is the provider of RoCEv2. The responder's checks are in bpf/. This
// is the rest: it sends requests and answers, and carries out what the responder
// leaves in the inbox.
//
// Unless its comment says otherwise, every type is guarded by the engine's lock.
package roce

import (
	"errors"
	"net/netip"

	"github.com/xroce/xroce/internal/engine"
	"github.com/xroce/xroce/internal/provider"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
	"github.com/xroce/xroce/verbs/congestion"
)

// The limits of one Device.
const (
	MaxInline       = rdma.MaxInline
	MaxBuffers      = rdma.MaxBuffers
	MaxQueueDepth   = rdma.MaxQueueDepth
	MaxCQDepth      = rdma.MaxCQDepth
	MaxQPs          = maps.MaxQPs
	MaxSRQs         = maps.MaxSRQs
	MaxKeys         = maps.MaxKeys
	MaxReads        = maps.MaxReads
	MaxAlloc        = maps.MaxSegmentSize
	MaxGroups       = maps.MaxGroups
	MaxGroupMembers = maps.MaxGroupMembers
	MaxPaths        = wire.MaxLanes
)

// Device is a provider.Device on one context.
type Device struct {
	name     string
	control  driver.Control
	prober   driver.Prober
	state    *maps.State
	counters *maps.Counters
	engine   *engine.Engine
	keys     *rdma.Keys
	memory   *deviceMemory
	raise    func(rdma.EventType)

	port      port
	algorithm congestion.Algorithm
	qps       rdma.Table[QP]
	srqs      rdma.Table[SRQ]
	// failing QPs have yet to be flushed.
	failing []*QP
	// expectsEvents is set once a message's ACK must come before the program's reply.
	expectsEvents bool

	paths     pathTable
	intake    intake
	out       transmitter
	scheduler scheduler
	budgets   budgets
	spares    sparePayloads
}

// New returns a device that owns the context.
func New(c driver.Context) *Device {
	d := &Device{
		name: c.Name, control: c.Control, prober: c.Prober, state: c.State, counters: &c.State.Context.Counters,
		srqs:    rdma.NewTable[SRQ](MaxSRQs, rdma.Random(), "MaxSRQs"),
		paths:   newPathTable(c.Control),
		budgets: budgets{},
	}
	d.intake = newIntake(d, &c)
	d.memory = newDeviceMemory(c.Control, &d.intake, c.State.FirstSegment())
	firstQP := rdma.Random()
	if c.State.Slot == maps.AgentSlot {
		firstQP = uint32(wire.ManagementQPN)
	}
	d.qps = rdma.NewTable[QP](MaxQPs, firstQP, "MaxQPs")
	d.engine = engine.New((*source)(d), c.Clock)
	d.engine.Policy.MixedTrains = c.Sockets != nil
	d.keys = rdma.NewKeys((*keyChecker)(d))
	d.out = newTransmitter(&c)
	d.scheduler = scheduler{dev: d}
	return d
}

// Start implements provider.Device.
func (d *Device) Start(raise func(rdma.EventType)) (err error) {
	d.raise = raise
	if err := d.intake.start(); err != nil {
		return err
	}
	d.setPort(d.control.Port())
	if d.port.algorithm, err = congestion.Named(d.port.Congestion); err != nil {
		return err
	}
	if err := d.engine.Start(d.intake.doorbells(), &d.counters.Wakeups); err != nil {
		return err
	}
	d.control.Watch((*watcher)(d))
	d.engine.Lock()
	d.engine.Leave()
	return nil
}

// Stop implements provider.Device.
func (d *Device) Stop() {
	d.engine.SendWaiting()
	for qp := range d.qps.All {
		qp.record.Stop()
	}
	d.state.Quiesce()
	d.engine.Pass(d.engine.Now())
}

// Close implements provider.Device.
func (d *Device) Close() error {
	return errors.Join(d.out.close(), d.memory.close(), d.intake.close(), d.state.Close(), d.control.Close())
}

// Name implements provider.Device.
func (d *Device) Name() string { return d.name }

// Engine implements provider.Device.
func (d *Device) Engine() *engine.Engine { return d.engine }

// Keys implements provider.Device.
func (d *Device) Keys() *rdma.Keys { return d.keys }

// Limits implements provider.Device.
func (d *Device) Limits() provider.Limits {
	return provider.Limits{
		MaxQPs: MaxQPs, MaxSRQs: MaxSRQs, MaxKeys: MaxKeys, MaxQueueDepth: MaxQueueDepth, MaxCQDepth: MaxCQDepth,
		MaxBuffers: MaxBuffers, MaxInline: MaxInline, MaxMessage: rdma.MaxMessage, MaxAlloc: MaxAlloc, MaxReads: MaxReads,
		MaxGroups: MaxGroups, MaxGroupMembers: MaxGroupMembers,
	}
}

// Extensions implements provider.Device.
func (d *Device) Extensions() rdma.Extensions { return Selective | Bundles }

// Port implements provider.Device.
func (d *Device) Port() rdma.Port {
	p := &d.port
	return rdma.Port{
		Index: p.Index, MAC: p.MAC[:], Up: p.Up && !p.removed,
		MTU: p.mtu, LinkMTU: p.LinkMTU, Addresses: p.Addresses, PKeys: p.PKeys,
	}
}

// Removed implements provider.Device.
func (d *Device) Removed() bool { return d.port.removed }

// CheckMTU implements provider.Device.
func (d *Device) CheckMTU(mtu rdma.MTU) error {
	if mtu <= d.port.mtu {
		return nil
	}
	return rdma.Errorf(rdma.ErrInvalid, "path MTU %d does not fit the link MTU of %d on %s; use %d, or raise the link MTU to %d",
		mtu, d.port.LinkMTU, d.name, d.port.mtu, int(mtu)+wire.MaxOverhead)
}

// SetCongestion implements provider.Device.
func (d *Device) SetCongestion(algorithm congestion.Algorithm) { d.algorithm = algorithm }

// SetRateLimit implements provider.Device.
func (d *Device) SetRateLimit(limit congestion.Rate) {
	d.scheduler.limit.SetRate(limit, d.engine.Now())
}

// ExpectEvents implements provider.Device. An ACK from the hook leaves only after the
// doorbell has rung, so the program's reply could overtake it.
func (d *Device) ExpectEvents() {
	d.expectsEvents = true
	d.state.Inbox.AcknowledgeReceives()
}

// Alloc implements provider.Device.
func (d *Device) Alloc(size int) (provider.Block, error) { return d.memory.alloc(size) }

// Share implements provider.Device.
func (d *Device) Share(mem []byte) (provider.Block, error) { return d.memory.share(mem) }

// NewRing implements provider.Device.
func (d *Device) NewRing(depth int) (provider.Block, error) { return d.Alloc(maps.RingSize(depth)) }

// Join implements provider.Device.
func (d *Device) Join(group netip.Addr, qpn rdma.QPN) error {
	if err := d.control.Join(group, qpn); err != nil {
		return err
	}
	return d.intake.setMember(group, qpn, true)
}

// Leave implements provider.Device.
func (d *Device) Leave(group netip.Addr, qpn rdma.QPN) error {
	return errors.Join(d.intake.setMember(group, qpn, false), d.control.Leave(group, qpn))
}

// port is the interface, as last heard of.
type port struct {
	driver.Port
	mtu       rdma.MTU
	algorithm congestion.Algorithm
	removed   bool
}

func (d *Device) setPort(state driver.Port) {
	d.intake.changeAddresses(d.port.Addresses, state.Addresses)
	d.port.Port = state
	d.port.mtu = wire.MTUForLink(state.LinkMTU)
}

// watcher is the Device as a driver.Watcher.
type watcher Device

func (w *watcher) PortChanged(state driver.Port) {
	if !w.engine.Enter() {
		return
	}
	defer w.engine.Leave()
	d := (*Device)(w)
	was := d.Port()
	d.setPort(state)
	d.Port().Announce(was, d.raise)
}

func (w *watcher) RouteChanged(route driver.Route) {
	if w.engine.Enter() {
		w.paths.refresh(route.Ends)
		w.engine.Leave()
	}
}

func (w *watcher) Removed() {
	if !w.engine.Enter() {
		return
	}
	defer w.engine.Leave()
	w.port.removed = true
	w.raise(rdma.EventDeviceRemoved)
	for qp := range w.qps.All {
		qp.fail(rdma.ErrRemoved)
	}
}
