package verbs

import (
	"cmp"
	"fmt"
	"net/netip"

	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
)

// Path says where packets go and how they are marked: an address vector.
type Path struct {
	// Local is one of the device's addresses. If it is zero, routing picks one.
	Local, Peer netip.Addr
	// FlowLabel has 20 bits. It also sets the UDP source port.
	FlowLabel uint32
	// TrafficClass holds the DSCP in its top six bits. The ECN bits are ignored.
	TrafficClass uint8
	// HopLimit is 64 if it is 0.
	HopLimit uint8
	// ServiceLevel becomes the priority in the VLAN tag, by its low three bits.
	ServiceLevel uint8
}

const (
	defaultHopLimit = 64
	ecnBits         = 3
	ecnCapable      = 2
)

// path is a Path with its route found. Its template follows the route.
type path struct {
	Path
	route     *route
	multicast bool
	template  wire.Template
	// qp, if set, has the template in its shared record too.
	qp *QP
	// ecn is set if whoever sends on the path slows down for CNPs.
	ecn        bool
	sourcePort uint16
}

type route struct {
	driver.Route
	paths map[*path]struct{}
}

// routeCache lets any number of QPs and AHs share one route from the agent.
type routeCache struct {
	known map[driver.Ends]*route
	// early holds changes that overtook the answers to the resolving calls.
	early     map[driver.Ends]driver.Route
	resolving int
}

func (c *routeCache) init() {
	c.known, c.early = map[driver.Ends]*route{}, map[driver.Ends]driver.Route{}
}

func (c *routeCache) update(changed driver.Route) {
	r := c.known[changed.Ends]
	if r == nil {
		if c.resolving > 0 {
			c.early[changed.Ends] = changed
		}
		return
	}
	r.Route = changed
	for p := range r.paths {
		p.build()
	}
}

func (p *Path) check() error {
	switch {
	case !p.Peer.IsValid() || p.Peer.IsUnspecified():
		return errorf(ErrInvalid, "the path has no peer address")
	case p.Local.IsValid() && p.Local.Is4() != p.Peer.Is4():
		return errorf(ErrInvalid, "addresses %s and %s are of different IP versions", p.Local, p.Peer)
	case p.FlowLabel >= 1<<20:
		return errorf(ErrInvalid, "flow label %#x has more than 20 bits", p.FlowLabel)
	case p.ServiceLevel > 15:
		return errorf(ErrInvalid, "service level %d is more than 15", p.ServiceLevel)
	default:
		return nil
	}
}

// newPath may drop the lock for seconds, while the neighbour is found.
func (d *Device) newPath(want Path) (*path, error) {
	want.Local, want.Peer = want.Local.Unmap().WithZone(""), want.Peer.Unmap().WithZone("")
	if err := want.check(); err != nil {
		return nil, err
	}
	ends := driver.Ends{Local: want.Local, Peer: want.Peer}
	r := d.routes.known[ends]
	if r == nil {
		var err error
		if r, err = d.resolve(ends); err != nil {
			return nil, err
		}
	}
	want.Local = r.Local
	p := &path{Path: want, route: r, multicast: want.Peer.IsMulticast()}
	r.paths[p] = struct{}{}
	return p, nil
}

func (d *Device) resolve(ends driver.Ends) (*route, error) {
	c := &d.routes
	c.resolving++
	d.mu.Unlock()
	found, err := d.control.Resolve(ends)
	d.mu.Lock()
	if changed, ok := c.early[found.Ends]; ok {
		found = changed
	}
	if c.resolving--; c.resolving == 0 {
		clear(c.early)
	}
	switch {
	case d.closed:
		return nil, ErrClosed
	case err != nil:
		return nil, fmt.Errorf("reach %s from %s: %w", ends.Peer, d.name, err)
	case c.known[found.Ends] != nil:
		d.control.Forget(found.Ends)
	default:
		c.known[found.Ends] = &route{Route: found, paths: map[*path]struct{}{}}
	}
	return c.known[found.Ends], nil
}

// dropPath undoes newPath. The template stays usable for work already posted.
func (d *Device) dropPath(p *path) {
	if p == nil {
		return
	}
	delete(p.route.paths, p)
	if len(p.route.paths) == 0 && !d.closed {
		delete(d.routes.known, p.route.Ends)
		d.control.Forget(p.route.Ends)
	}
}

func (p *path) envelope() wire.Envelope {
	e := wire.Envelope{
		SourceMAC: p.route.SourceMAC, DestMAC: p.route.NextHop, VLAN: p.route.VLAN, Priority: p.ServiceLevel,
		Source: p.Local, Dest: p.Peer, FlowLabel: p.FlowLabel, SourcePort: p.sourcePort,
		TrafficClass: p.TrafficClass &^ ecnBits, HopLimit: cmp.Or(p.HopLimit, defaultHopLimit),
	}
	if p.ecn {
		e.TrafficClass |= ecnCapable
	}
	return e
}

// overhead returns what a frame adds to a packet.
func (p *path) overhead() int { return p.template.BTHOffset() + wire.ICRCLen }

// priority returns the class that a switch puts the packets in: by the VLAN tag,
// or else by the top bits of the DSCP.
func (p *path) priority() uint8 {
	if p.route.VLAN != 0 {
		return p.ServiceLevel & 7
	}
	return p.TrafficClass >> 5
}

func (p *path) build() {
	envelope := p.envelope()
	p.template = envelope.Template()
	if p.qp != nil {
		p.qp.sharePath(p)
	}
}

// AH is an address handle: where a UD message goes.
type AH struct {
	pd     *PD
	path   *path
	closed bool
}

// NewAH returns a handle for a unicast address or a multicast group. It blocks
// while the neighbour is found.
func (pd *PD) NewAH(to Path) (*AH, error) {
	d := pd.dev
	if err := d.enterOpen(&pd.closed); err != nil {
		return nil, err
	}
	defer d.mu.Unlock()
	pd.users++ // first, since the lock may be dropped
	p, err := d.newPath(to)
	if err != nil {
		pd.users--
		return nil, err
	}
	p.sourcePort, p.ecn = wire.SourcePort(to.FlowLabel, QPN(random()), 1), !p.multicast && d.newController(0, p) != nil
	p.build()
	return &AH{pd: pd, path: p}, nil
}

// Path returns the handle's path, with Local filled in.
func (ah *AH) Path() Path { return ah.path.Path }

// Close destroys the handle. Work that was posted with it is still sent.
func (ah *AH) Close() error {
	d := ah.pd.dev
	if d.enterOpen(&ah.closed) != nil {
		return nil
	}
	defer d.mu.Unlock()
	d.dropPath(ah.path)
	ah.pd.users--
	ah.closed = true
	return nil
}

// ReplyPath returns the way back to the sender of a UD message, given the first
// GRHLen bytes of its receive.
func ReplyPath(grh []byte) (Path, error) {
	e, ok := wire.ParseGRH(grh)
	if !ok {
		return Path{}, errorf(ErrInvalid, "the buffer does not start with the header of a UD message")
	}
	back := Path{Local: e.Dest, Peer: e.Source, FlowLabel: e.FlowLabel, TrafficClass: e.TrafficClass &^ ecnBits}
	if e.Dest.IsMulticast() {
		back.Local = netip.Addr{}
	}
	return back, nil
}
