package roce

import (
	"cmp"
	"fmt"
	"net/netip"

	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
)

const (
	defaultHopLimit = 64
	ecnBits         = 3
	ecnCapable      = 2
)

// path is an rdma.Address. Its template follows the route.
type path struct {
	table     *pathTable
	vector    rdma.Path
	route     driver.Route
	multicast bool
	template  wire.Template
	// qp, if set, has the template in its shared record too.
	qp *QP
	// ecn is set if whoever sends on the path slows down for CNPs.
	ecn        bool
	sourcePort uint16
}

// pathTable finds the paths that a change of route affects. The routes themselves
// are cached by the driver.
type pathTable struct {
	control driver.Control
	byEnds  map[driver.Ends]map[*path]struct{}
}

func newPathTable(control driver.Control) pathTable {
	return pathTable{control, map[driver.Ends]map[*path]struct{}{}}
}

// add takes over a successful Resolve of the ends. It reads the route afresh, since
// news of a change that came meanwhile found no path.
func (t *pathTable) add(vector rdma.Path, ends driver.Ends) *path {
	vector.Local = ends.Local
	p := &path{table: t, vector: vector, route: t.control.Route(ends), multicast: vector.Peer.IsMulticast()}
	if t.byEnds[ends] == nil {
		t.byEnds[ends] = map[*path]struct{}{}
	}
	t.byEnds[ends][p] = struct{}{}
	return p
}

func (t *pathTable) remove(p *path) {
	ends := p.route.Ends
	delete(t.byEnds[ends], p)
	if len(t.byEnds[ends]) == 0 {
		delete(t.byEnds, ends)
	}
	t.control.Forget(ends)
}

func (t *pathTable) refresh(ends driver.Ends) {
	for p := range t.byEnds[ends] {
		p.route = t.control.Route(ends)
		p.build()
	}
}

func (d *Device) resolve(vector rdma.Path) (*path, error) {
	d.engine.Leave()
	route, err := d.control.Resolve(driver.Ends{Local: vector.Local, Peer: vector.Peer})
	d.engine.Lock()
	if d.engine.Closed() {
		return nil, rdma.ErrClosed
	}
	if err == nil && route.Blocked {
		d.control.Forget(route.Ends)
		err = driver.ErrBlocked
	}
	if err != nil {
		return nil, fmt.Errorf("reach %s from %s: %w", vector.Peer, d.name, err)
	}
	return d.paths.add(vector, route.Ends), nil
}

// Resolve implements provider.Device.
func (d *Device) Resolve(vector rdma.Path) (rdma.Address, error) {
	p, err := d.resolve(vector)
	if err != nil {
		return nil, err
	}
	return p, nil
}

// NewAH implements provider.Device.
func (d *Device) NewAH(vector rdma.Path) (rdma.Address, error) {
	p, err := d.resolve(vector)
	if err != nil {
		return nil, err
	}
	p.sourcePort = wire.SourcePort(vector.FlowLabel, rdma.QPN(rdma.Random()), 1)
	p.ecn = !p.multicast && d.newController(0, p) != nil
	p.build()
	return p, nil
}

// pathOf returns nil for nil.
func pathOf(a rdma.Address) *path {
	p, _ := a.(*path)
	return p
}

func (p *path) Path() rdma.Path { return p.vector }
func (p *path) Release()        { p.table.remove(p) }

func (p *path) envelope() wire.Envelope {
	v := &p.vector
	e := wire.Envelope{
		SourceMAC: p.route.SourceMAC, DestMAC: p.route.NextHop, VLAN: p.route.VLAN, Priority: v.ServiceLevel,
		Source: v.Local, Dest: v.Peer, FlowLabel: v.FlowLabel, SourcePort: p.sourcePort,
		TrafficClass: v.TrafficClass &^ ecnBits, HopLimit: cmp.Or(v.HopLimit, defaultHopLimit),
	}
	if p.ecn {
		e.TrafficClass |= ecnCapable
	}
	return e
}

func (p *path) build() {
	envelope := p.envelope()
	p.template = envelope.Template()
	if p.qp != nil {
		p.qp.paths.share(p)
	}
}

// overhead returns what a frame adds to a packet.
func (p *path) overhead() int { return p.template.BTHOffset() + wire.ICRCLen }

// priority returns the class that a switch puts the packets in: by the VLAN tag,
// or else by the top bits of the DSCP.
func (p *path) priority() uint8 {
	if p.route.VLAN != 0 {
		return p.vector.ServiceLevel & 7
	}
	return p.vector.TrafficClass >> 5
}

// pausesWith reports whether a pause frame that stops one of the paths stops both.
func (p *path) pausesWith(other *path) bool {
	return p == other || p.priority() == other.priority() && p.route.Loopback == other.route.Loopback
}

// ReplyPath returns the way back to the sender of a UD message, given the start of its receive.
func ReplyPath(grh []byte) (rdma.Path, bool) {
	e, ok := wire.ParseGRH(grh)
	back := rdma.Path{Local: e.Dest, Peer: e.Source, FlowLabel: e.FlowLabel, TrafficClass: e.TrafficClass &^ ecnBits}
	if e.Dest.IsMulticast() {
		back.Local = netip.Addr{}
	}
	return back, ok
}
