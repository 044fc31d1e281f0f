// Package driver is the contract between the RoCE provider and whatever gives
// it a context: the agent, or a simulated network in tests.
package driver

import (
	"errors"
	"net/netip"
	"os"

	"github.com/xroce/xroce/internal/engine"
	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// Context is one application's share of a device. The library takes ownership
// of every part, and closes the links, then State, then Control.
type Context struct {
	// Name is the name of the network interface.
	Name  string
	State *maps.State
	// Wire reaches the network and Local reaches the device's own addresses.
	Wire, Local link.Link
	// Trains, if not nil, takes the place of Wire for packets that can leave as trains.
	// Steered, if not nil, has those that arrive so.
	Trains  *link.Trains
	Steered Inlet
	// Sockets takes the place of Wire where no hook is attached. Without Local and
	// Shared, it reaches the device's own addresses too.
	Sockets PacketLink
	// Shared, if not nil, reaches the device's own addresses. Local then serves only the
	// contexts that it does not reach.
	Shared SharedLink
	// Capture, if not nil, is shown the frames of those two while State.Captured.
	Capture func(frame []byte, outgoing bool)
	Control Control
	// Prober may be nil.
	Prober Prober
	// Clock, if not nil, replaces the real clock. The library then starts no
	// background thread, and makes progress only when it is called.
	Clock engine.Clock
}

// A Prober finds out about the host at the end of a resolved route. It never blocks or
// allocates, and is safe for concurrent use.
type Prober interface {
	// Probe asks the host's connection manager for a sign of life, and measures the path.
	Probe(ends Ends)
	// Findings returns what has come of that so far.
	Findings(ends Ends) Findings
	// Identify says what the host is that a QP has been connected to since then. If that
	// is not known, it has the host asked.
	Identify(ends Ends, since mono.Time) Peer
}

// Findings are what probes have shown.
type Findings struct {
	Asked bool
	// AnsweredAt is when the last sign of life came, or 0.
	AnsweredAt mono.Time
	// MTU is the largest that gets there, or 0 if that is not known.
	MTU wire.MTU
}

// Peer is what kind of device a host has.
type Peer uint8

// The kinds. Only Xroce may be sent what the standard does not describe.
const (
	Unidentified Peer = iota
	Foreign
	Xroce
)

// Control is the slow path. Its methods are safe for concurrent use.
type Control interface {
	// Port returns the newest known state of the interface without blocking.
	Port() Port
	// Resolve finds the next hop between two addresses and follows it until
	// Forget. It may block for the few seconds that neighbour discovery takes.
	// If ends.Local is the zero Addr it picks one, and follows the Ends that it
	// returns. Calls are counted: each success needs its own Forget.
	Resolve(ends Ends) (Route, error)
	// Route returns the newest version of a route that is resolved, without blocking.
	Route(ends Ends) Route
	// Forget undoes one Resolve. It does not block.
	Forget(ends Ends)
	// Suspect reports that packets on a resolved route go unanswered, so that
	// its neighbour is probed again. It does not block or allocate.
	Suspect(ends Ends)
	// AddSegment creates a further array of device memory, of size bytes, a
	// multiple of maps.PageSize. XDP can reach it on return.
	AddSegment(segment maps.Segment, size int) (*os.File, error)
	// RemoveSegment undoes AddSegment.
	RemoveSegment(segment maps.Segment) error
	// Join delivers a multicast group to one of the context's QPs, and keeps
	// the interface a member of it. Joining twice is the same as joining once.
	Join(group netip.Addr, qpn wire.QPN) error
	// Leave undoes Join.
	Leave(group netip.Addr, qpn wire.QPN) error
	// Watch registers the receiver of changes. Calls to it come one at a time,
	// and it may block on a lock that is held during any other method here.
	Watch(w Watcher)
	// Close gives the context back.
	Close() error
}

// A Watcher hears of changes to the device.
type Watcher interface {
	// PortChanged follows any change to what Control.Port returns.
	PortChanged(port Port)
	// RouteChanged follows any change to what Control.Route returns.
	RouteChanged(route Route)
	// Removed says that the device is gone for good.
	Removed()
}

// Port describes the interface.
type Port struct {
	Index int
	MAC   wire.MAC
	Up    bool
	// LinkMTU is the largest IP packet that the device can send and receive.
	LinkMTU int
	// Addresses is the GID table: IPv4 addresses first, then IPv6 ones, link-local
	// last, with no zones. An address keeps its index while it exists, so a
	// removed one leaves a zero Addr behind.
	Addresses []netip.Addr
	// PKeys is the P_Key table. Entry 0 is wire.DefaultPKey unless configured.
	PKeys []wire.PKey
	// Congestion names the default algorithm, for congestion.Named.
	Congestion string
	// Paths is the default number of source ports of a QP.
	Paths int
}

// Ends names a route. IPv4 addresses are unmapped and zones are stripped.
type Ends struct{ Local, Peer netip.Addr }

// Route says how frames get from one end to the other.
type Route struct {
	Ends
	// Loopback is set when the peer is one of this device's own addresses.
	Loopback           bool
	SourceMAC, NextHop wire.MAC
	// VLAN is the tag that frames need, or 0 for none.
	VLAN wire.VLAN
	// MTU is the route's own, or one that the kernel has learnt. It is 0 for the link's.
	MTU int
	// Blocked is set while the host's firewall drops what is sent this way.
	Blocked bool
}

// ErrBlocked is why a Blocked route takes no new user.
var ErrBlocked = errors.New("this host's firewall drops UDP port 4791 on the way out; open the port (`sudo xroce doctor` names the rule)")
