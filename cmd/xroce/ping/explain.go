package ping

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/cmd/xroce/rawport"
	"github.com/xroce/xroce/internal/hostnet/pathmtu"
	"github.com/xroce/xroce/internal/roce/wire"
)

// patience is how long an echo may take.
const patience = 1200 * time.Millisecond

func echo(route rawport.Route) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	return route.Way().Echo(ctx)
}

func refuses(route rawport.Route) bool {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	return route.Way().Refuses(ctx)
}

func (r *Result) conclude(verdict Verdict, format string, args ...any) {
	r.Verdict, r.Detail = verdict, fmt.Sprintf(format, args...)
}

// explainSilence goes up the layers until it finds one that does not work.
func (r *Result) explainSilence(route rawport.Route, unresolved error) error {
	echoErr := echo(route)
	switch hop, known := nextHop(route); {
	case !known && echoErr != nil:
		r.conclude(NoNeighbour, "%s does not answer ARP or neighbour discovery on %s; check the address, the cable and the VLAN, and that the peer is up", hop, route.Link.Name)
	case unresolved != nil:
		return unresolved
	case errors.Is(echoErr, unix.ENETUNREACH):
		r.conclude(NoRoute, "a router on the way has none to %s; check the address, and the routes of %s and beyond", route.Peer, hop)
	case errors.Is(echoErr, unix.EHOSTUNREACH) && !hop.Equal(route.Peer.AsSlice()):
		r.conclude(NoNeighbour, "a router on the way cannot reach %s; check the address, and that the peer is up", route.Peer)
	case refuses(route):
		r.conclude(Closed, "%s is up, but refuses UDP port %d; give it a RoCEv2 device (there, `xroce attach IFACE`), or open the port in its firewall", route.Peer, wire.UDPPort)
	case echoErr == nil:
		r.conclude(Filtered, "%s is up, but RoCE does not get there and back; open UDP port %d both ways, in each firewall on the path. A device with no connection manager looks the same",
			route.Peer, wire.UDPPort)
	case errors.Is(echoErr, pathmtu.ErrSilent):
		r.conclude(Silent, "%s answers neither RoCE nor an echo; check that it is up, that it has a route back, and that UDP port %d is open both ways", route.Peer, wire.UDPPort)
	default:
		return echoErr
	}
	return nil
}

// nextHop returns the neighbour that leads to the peer, and false if it has been looked for in vain.
func nextHop(route rawport.Route) (hop net.IP, known bool) {
	hop = route.Peer.AsSlice()
	ways, err := netlink.RouteGetWithOptions(hop, &netlink.RouteGetOptions{SrcAddr: route.Local.AsSlice()})
	if err != nil || len(ways) == 0 {
		return hop, true
	}
	if ways[0].Gw != nil {
		hop = ways[0].Gw
	}
	neighbours, _ := netlink.NeighList(ways[0].LinkIndex, netlink.FAMILY_ALL) // a partial list will do
	return hop, !slices.ContainsFunc(neighbours, func(n netlink.Neigh) bool {
		return n.IP.Equal(hop) && n.State&(netlink.NUD_INCOMPLETE|netlink.NUD_FAILED) != 0
	})
}

func (r *Result) measureMTU(route rawport.Route, wanted wire.MTU) error {
	r.Verdict = OK
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	if mtu, answered := route.Way().Measure(ctx, wanted); answered {
		r.MTU = mtu
	} else if err := echo(route); err != nil {
		r.Detail = fmt.Sprintf("the path MTU is unknown, since echoes measure it: %v", err)
		return nil
	}
	if r.MTU == wanted {
		return nil
	}
	remedy := fmt.Sprintf("give every link up to the peer's own an MTU of %d", int(wanted)+wire.MaxOverhead)
	if r.MTU != 0 {
		remedy = fmt.Sprintf("use path MTU %d, or %s", r.MTU, remedy)
	}
	r.conclude(MTUHole, "short packets get to %s and back, but not those of path MTU %d; %s", route.Peer, wanted, remedy)
	return nil
}
