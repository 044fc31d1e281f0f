package hostnet

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
)

// maxWays bounds the routes that are remembered for the next connection.
const maxWays = 1024

// A hop names a neighbour.
type hop struct {
	link int
	addr netip.Addr
}

// A way is a route whose NextHop, if hop is set, is still to be learned.
type way struct {
	driver.Route
	hop hop
}

func wayFrom(local address, peer netip.Addr) way {
	return way{Route: driver.Route{
		Ends:      driver.Ends{Local: local.Addr, Peer: peer},
		SourceMAC: local.link.mac,
		VLAN:      local.link.vlan,
	}}
}

// findWay decides how frames get from ends.Local, which it picks if that is
// zero, to ends.Peer.
func (n *Network) findWay(ends driver.Ends) (way, error) {
	local, err := n.view.source(ends)
	if err != nil {
		return way{}, err
	}
	w := wayFrom(local, ends.Peer)
	if l := n.view.owner(ends.Peer); l != nil {
		w.Loopback, w.NextHop = true, l.mac
		return w, nil
	}
	if ends.Peer.IsMulticast() {
		w.NextHop = wire.MulticastMAC(ends.Peer)
		return w, nil
	}
	// The kernel would loop this back and ignores ARP from itself, but xroce
	// can reach a second interface of the same host over the wire.
	if mac, ok := n.view.siblings[ends.Peer]; ok {
		w.NextHop = mac
		return w, nil
	}
	if n.waysOutdated.Swap(false) || len(n.ways) >= maxWays {
		clear(n.ways)
	}
	if w, ok := n.ways[ends]; ok {
		return w, nil
	}
	if w, err = n.routedWay(ends); err == nil {
		n.ways[ends] = w
	}
	return w, err
}

// source checks the ends, and returns the local address to use if routing has no say.
func (v *view) source(ends driver.Ends) (address, error) {
	name := v.links[0].name
	if !ends.Peer.IsValid() || ends.Peer.IsUnspecified() {
		return address{}, fmt.Errorf("the peer's address is missing or unspecified; give the address of a host that %s can reach", name)
	}
	if ends.Local.IsValid() {
		l := v.owner(ends.Local)
		if l == nil {
			return address{}, fmt.Errorf("%s is not an address of %s; see `xroce status %[2]s`", ends.Local, name)
		}
		if ends.Local.Is4() != ends.Peer.Is4() {
			return address{}, fmt.Errorf("%s cannot reach %s; use the same IP version at both ends", ends.Local, ends.Peer)
		}
		return address{ends.Local, l}, nil
	}
	if l := v.owner(ends.Peer); l != nil {
		return address{ends.Peer, l}, nil
	}
	local, ok := v.firstAddress(ends.Peer, nil)
	if !ok {
		return address{}, fmt.Errorf("%s is unreachable: %s has no usable address of that IP version; add one with `ip address add`", ends.Peer, name)
	}
	return local, nil
}

func (n *Network) routedWay(ends driver.Ends) (way, error) {
	options := netlink.RouteGetOptions{SrcAddr: ends.Local.AsSlice()}
	if w, ok := n.lookUp(ends, options); ok {
		return w, nil
	}
	// The kernel prefers another interface, but may have a route through ours too.
	for _, l := range n.view.links {
		// Given an interface, IPv4 invents a route unless asked for the matching entry.
		options.OifIndex, options.FIBMatch = l.index, true
		if _, err := n.netlink.RouteGetWithOptions(ends.Peer.AsSlice(), &options); err != nil {
			continue
		}
		options.FIBMatch = false
		if w, ok := n.lookUp(ends, options); ok {
			return w, nil
		}
	}
	main := n.view.links[0]
	if !main.up {
		return way{}, fmt.Errorf("%s is unreachable: %s is down; check its cable or peer, and `ip link set %[2]s up`", ends.Peer, main.name)
	}
	return way{}, fmt.Errorf("%s is unreachable: no route leads there through %s; check the address, or add one with `ip route add`", ends.Peer, main.name)
}

// lookUp asks the kernel for a route, and accepts one that leaves by the link
// that has the local address.
func (n *Network) lookUp(ends driver.Ends, options netlink.RouteGetOptions) (way, bool) {
	routes, err := n.netlink.RouteGetWithOptions(ends.Peer.AsSlice(), &options)
	if err != nil || len(routes) == 0 || routes[0].Type != unix.RTN_UNICAST {
		return way{}, false
	}
	route := &routes[0]
	l := n.view.link(route.LinkIndex)
	if l == nil {
		return way{}, false
	}
	local := ends.Local
	if !local.IsValid() {
		if local = addrFrom(route.Src); n.view.owner(local) != l {
			first, _ := n.view.firstAddress(ends.Peer, l)
			local = first.Addr
		}
	}
	if n.view.owner(local) != l {
		return way{}, false
	}
	w := wayFrom(address{local, l}, ends.Peer)
	w.MTU = route.MTU
	if n.reader.sockets {
		return w, true
	}
	w.hop = hop{l.index, ends.Peer}
	if via, ok := route.Via.(*netlink.Via); ok {
		w.hop.addr = addrFrom(via.Addr)
	} else if route.Gw != nil {
		w.hop.addr = addrFrom(route.Gw)
	}
	return w, true
}
