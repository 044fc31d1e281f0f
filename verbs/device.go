package verbs

import (
	"errors"
	"net"
	"net/netip"
	"slices"

	"github.com/xroce/xroce/internal/engine"
	"github.com/xroce/xroce/internal/notify"
	"github.com/xroce/xroce/internal/provider"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/verbs/congestion"
)

// Device is one program's context on an interface.
type Device struct {
	provider   provider.Device
	limits     Limits
	extensions Extensions
	events     Events
	// closed is closed with the device.
	closed chan struct{}

	// The engine's lock guards the rest, and every object made from the device.
	engine     *engine.Engine
	keys       *rdma.Keys
	lastDomain rdma.DomainID
	lastCQ     engine.CQID
	retained   int
	// slots is scratch space for postReceives.
	slots [64]rdma.RecvSlot
}

// newDevice owns the provider even if it fails.
func newDevice(p provider.Device) (_ *Device, err error) {
	d := &Device{
		provider: p, limits: Limits(p.Limits()), extensions: Extensions(p.Extensions()),
		closed: make(chan struct{}), engine: p.Engine(), keys: p.Keys(),
	}
	if d.events.queue, err = notify.New[Event](); err != nil {
		return nil, errors.Join(err, p.Close())
	}
	if err := p.Start(func(t rdma.EventType) { d.events.queue.Add(Event{Type: EventType(t)}) }); err != nil {
		return nil, errors.Join(err, d.events.queue.Close(), p.Close())
	}
	return d, nil
}

// Close destroys everything that was made from the device. The bytes of MRs
// from PD.Alloc must not be touched afterwards.
func (d *Device) Close() error {
	if !d.engine.Enter() {
		return nil
	}
	if d.retained > 0 {
		d.engine.Unlock()
		return nil
	}
	d.provider.Stop()
	d.keys.Space.Close()
	close(d.closed)
	return errors.Join(d.engine.Close(), d.events.queue.Close(), d.provider.Close())
}

// Retain is for an owner that lends the device to others. Close does nothing until
// the owner calls release, once, which closes the device.
func (d *Device) Retain() (release func() error) {
	add := func(n int) {
		d.engine.Lock()
		defer d.engine.Unlock()
		d.retained += n
	}
	add(1)
	return func() error {
		add(-1)
		return d.Close()
	}
}

// enter takes the lock, unless the device is closed, or the object if one is given.
func (d *Device) enter(closed *bool) error {
	if !d.engine.Enter() {
		return ErrClosed
	}
	if closed != nil && *closed {
		d.engine.Unlock()
		return ErrClosed
	}
	return nil
}

// Name returns the name of the interface.
func (d *Device) Name() string { return d.provider.Name() }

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
	IWARP     bool
}

// Port returns the present state of the interface.
func (d *Device) Port() Port {
	d.engine.Lock()
	defer d.engine.Unlock()
	port := Port(d.provider.Port())
	port.MAC = slices.Clone(port.MAC)
	port.Addresses = slices.Clone(port.Addresses)
	port.PKeys = slices.Clone(port.PKeys)
	return port
}

// Rate is in bits per second of Ethernet frames on the standard wire, from the
// destination address to the ICRC. 0 means no limit.
type Rate = congestion.Rate

// SetRateLimit limits all of the device's QPs together. They share it equally.
func (d *Device) SetRateLimit(limit Rate) error {
	if err := d.enter(nil); err != nil {
		return err
	}
	defer d.engine.Leave()
	d.provider.SetRateLimit(limit)
	return nil
}

// SetCongestion chooses the congestion control of the QPs that are connected, and
// the AHs that are made, from now on. nil is the default, that of xroce attach --cc.
func (d *Device) SetCongestion(algorithm congestion.Algorithm) {
	d.engine.Lock()
	defer d.engine.Unlock()
	d.provider.SetCongestion(algorithm)
}

// Progress does what XDP has left for the library, once, without blocking. No
// program has to call it. One that spins on registered memory, or serves READs
// with a core to spare, saves the background goroutine's wake-up by doing so.
func (d *Device) Progress() {
	if e := d.engine; e.Enter() {
		e.EndPoll(e.BeginPoll(true), false)
		e.Unlock()
	}
}

// Spin does the device's work for up to 200 µs, or until the channel has an event.
// Before a wait on the channel, it saves two wake-ups if the event comes that soon.
func (d *Device) Spin(channel *Channel) {
	if e := d.engine; channel != nil && e.Enter() {
		e.Spin(channel.events().Ready)
		e.Rest()
		e.Unlock()
	}
}
