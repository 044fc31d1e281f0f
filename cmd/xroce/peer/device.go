package peer

import (
	"errors"
	"net/netip"
	"os"

	"github.com/xroce/xroce/internal/bpfvm"
	"github.com/xroce/xroce/internal/provider"
	"github.com/xroce/xroce/internal/roce"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
	"github.com/xroce/xroce/verbs"
)

// slot may be any but the agent's, since no QP number of the device reaches the wire.
const slot = maps.AgentSlot + 1

// openDevice returns a device that belongs to no agent, and its state. It owns the link.
func openDevice(l *link) (*verbs.Device, *maps.State, error) {
	files, err := maps.MakeFiles(func(_ int, spec maps.FileSpec) (*os.File, error) { return bpfvm.NewFile(spec.Name, spec.Size) })
	if err != nil {
		return nil, nil, errors.Join(err, l.Close())
	}
	state, err := maps.Open(slot, files)
	if err != nil {
		return nil, nil, errors.Join(err, l.Close())
	}
	route := &l.port.Route
	control := fixedControl{
		ends: driver.Ends{Local: route.Local, Peer: route.Peer},
		port: driver.Port{
			Index: route.Link.Index, Up: true, LinkMTU: route.Link.MTU, Congestion: l.chosen.Congestion,
			Addresses: []netip.Addr{route.Local}, PKeys: []wire.PKey{l.chosen.PKey},
		},
	}
	device, err := provider.Front(roce.New(driver.Context{Name: route.Link.Name, State: state, Sockets: l, Prober: l, Control: control}))
	if err != nil {
		return nil, nil, err
	}
	return device.(*verbs.Device), state, nil
}

// fixedControl is the driver.Control of a device with one address and one peer.
type fixedControl struct {
	port driver.Port
	ends driver.Ends
}

func (c fixedControl) Port() driver.Port                           { return c.port }
func (c fixedControl) Resolve(e driver.Ends) (driver.Route, error) { return c.Route(e), nil }
func (c fixedControl) Route(driver.Ends) driver.Route              { return driver.Route{Ends: c.ends} }
func (fixedControl) Forget(driver.Ends)                            {}
func (fixedControl) Suspect(driver.Ends)                           {}
func (fixedControl) RemoveSegment(maps.Segment) error              { return nil }
func (fixedControl) Join(netip.Addr, wire.QPN) error               { return errors.ErrUnsupported }
func (fixedControl) Leave(netip.Addr, wire.QPN) error              { return errors.ErrUnsupported }
func (fixedControl) Watch(driver.Watcher)                          {}
func (fixedControl) Close() error                                  { return nil }

func (fixedControl) AddSegment(_ maps.Segment, size int) (*os.File, error) {
	return bpfvm.NewFile("memory", size)
}
