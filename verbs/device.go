package verbs

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/notify"
	"github.com/xroce/xroce/internal/rdma/memory"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
	"github.com/xroce/xroce/verbs/congestion"
)

// Device is one program's context on an interface.
type Device struct {
	name         string
	control      driver.Control
	clock        driver.Clock // nil for the real one
	events       Events
	memory       deviceMemory
	space        memory.Space
	spareStorage chan *storage

	// mu guards the rest, and every object made from the device.
	mu       sync.Mutex
	closed   bool
	removed  bool
	state    *maps.State
	counters *maps.Counters
	port     driver.Port
	portMTU  MTU
	// latest is the newest reading of the clock.
	latest mono.Time

	qps        table[QP]
	srqs       table[SRQ]
	keys       table[grant]
	lastDomain domainID
	routes     routeCache
	algorithm  congestion.Algorithm
	// cnpPath is made afresh for each CNP.
	cnpPath        path
	spareResponses [][]byte

	scheduler
	intake  intake
	timers  timers
	failing []*QP
	background
}

// domainID is what XDP compares to tell PDs, or XRC domains, apart.
type domainID = uint32

// NewDevice makes a Device of a context that did not come from Open, such as the
// agent's own or one on a simulated network. It owns the context even if it fails.
func NewDevice(c driver.Context) (*Device, error) {
	d := &Device{
		name: c.Name, control: c.Control, clock: c.Clock,
		state: c.State, counters: &c.State.Context.Counters,
		spareStorage: make(chan *storage, maxSpareStorage),
		qps:          newTable[QP](MaxQPs, "MaxQPs"),
		srqs:         newTable[SRQ](MaxSRQs, "MaxSRQs"),
		keys:         newTable[grant](MaxKeys, "MaxKeys"),
	}
	if c.State.Slot == maps.AgentSlot {
		d.qps.next = int(wire.ManagementQPN)
	}
	d.wire, d.local, d.intake.poller = c.Wire, c.Local, c.Poller
	d.memory.init(c.Control, c.State.FirstSegment())
	d.routes.init()

	d.cnpPath.route, d.peers = &route{}, map[peerContext]*peerLoad{}

	var err error
	if d.algorithm, err = congestion.Named(c.Control.Port().Congestion); err != nil {
		return nil, errors.Join(err, d.release())
	}
	if d.events.queue, err = notify.New[Event](); err != nil {
		return nil, errors.Join(err, d.release())
	}
	if err := d.startBackground(); err != nil {
		return nil, errors.Join(err, d.events.queue.Close(), d.release())
	}
	d.control.Watch(watcher{d})
	d.mu.Lock()
	d.setPort(d.control.Port())
	d.leave()
	return d, nil
}

// Close destroys everything that was made from the device. The bytes of MRs
// from PD.Alloc must not be touched afterwards.
func (d *Device) Close() error {
	if d.enter() != nil {
		return nil //nolint:nilerr // closing twice is harmless
	}
	for qp := range d.qps.all {
		qp.stopAccepting()
	}
	// What XDP has accepted is still executed and acknowledged.
	d.state.Quiesce()
	d.pass(d.now())
	d.closed = true
	for g := range d.keys.all {
		if g.pages != nil {
			g.pages.Close()
		}
	}
	d.wakeSleepers()
	d.mu.Unlock()
	return errors.Join(d.stopBackground(), d.events.queue.Close(), d.release())
}

func (d *Device) release() (err error) {
	if d.intake.poller != nil {
		err = d.intake.poller.Close()
	}
	return errors.Join(err, d.wire.Close(), d.local.Close(), d.memory.close(), d.state.Close(), d.control.Close())
}

// enter takes the lock, unless the device is closed.
func (d *Device) enter() error {
	if !d.mu.TryLock() {
		d.lock()
	}
	if d.closed {
		d.mu.Unlock()
		return ErrClosed
	}
	return nil
}

// enterOpen is enter for an object that may itself be closed.
func (d *Device) enterOpen(closed *bool) error {
	if err := d.enter(); err != nil {
		return err
	}
	if *closed {
		d.mu.Unlock()
		return ErrClosed
	}
	return nil
}

// leave finishes whatever a change has set going, and drops the lock.
func (d *Device) leave() {
	now := d.now()
	d.pass(now)
	d.rest(now)
	d.mu.Unlock()
}

func (d *Device) now() mono.Time {
	if d.clock != nil {
		d.latest = d.clock.Now()
	} else {
		d.latest = mono.Now()
	}
	return d.latest
}

// Name returns the name of the interface.
func (d *Device) Name() string { return d.name }

// Events returns the device's asynchronous events.
func (d *Device) Events() *Events { return &d.events }

// Port describes the interface as an RDMA port.
type Port struct {
	// Index is the interface's.
	Index int
	MAC   net.HardwareAddr
	Up    bool
	// MTU is the largest path MTU that fits LinkMTU.
	MTU     MTU
	LinkMTU int
	// Addresses is the GID table. An address that has gone leaves a zero Addr.
	Addresses []netip.Addr
	PKeys     []PKey
}

// Port returns the present state of the interface.
func (d *Device) Port() Port {
	d.mu.Lock()
	defer d.mu.Unlock()
	return Port{
		Index: d.port.Index, MAC: slices.Clone(d.port.MAC[:]), Up: d.port.Up && !d.removed,
		MTU: d.portMTU, LinkMTU: d.port.LinkMTU,
		Addresses: slices.Clone(d.port.Addresses), PKeys: slices.Clone(d.port.PKeys),
	}
}

func (d *Device) setPort(port driver.Port) {
	d.port, d.portMTU = port, wire.MTUForLink(port.LinkMTU)
}

// firstAddress returns the first entry of the GID table that is in use.
func (d *Device) firstAddress() netip.Addr {
	if i := slices.IndexFunc(d.port.Addresses, netip.Addr.IsValid); i >= 0 {
		return d.port.Addresses[i]
	}
	return netip.Addr{}
}
