package testenv

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"testing"

	"github.com/vishvananda/netlink"
)

// MaxRoutes limits a Routed network.
const MaxRoutes = 16

// Routed is two hosts, each behind a Linux router. Parallel links join the routers, and
// ECMP chooses among them by addresses and ports. It needs an MTU that IPv6 allows.
type Routed struct {
	network
	A, B *Host
	// Routers has A's and then B's.
	Routers [pairHosts]*Namespace
	// Routes names the links between them, alike at both ends.
	Routes []string
}

// NewRouted builds a Routed network that carries traffic on return. The caller closes it.
func NewRouted(routes int, opts Options) (*Routed, error) {
	if routes < 1 || routes > MaxRoutes {
		return nil, fmt.Errorf("%d routes are out of range: use 1 to %d", routes, MaxRoutes)
	}
	r := new(Routed)
	for i := range routes {
		r.Routes = append(r.Routes, fmt.Sprint("route", i+1))
	}
	if err := r.build(pairHosts, opts, r.wire); err != nil {
		return nil, err
	}
	if err := r.addRoutes(); err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return r, nil
}

// StartRouted builds a Routed network that lasts as long as a test, or fails the test.
func StartRouted(tb testing.TB, routes int, opts Options) *Routed {
	tb.Helper()
	r, err := NewRouted(routes, opts)
	return closeAfter(tb, r, err)
}

func prepareRouter() error {
	return errors.Join(prepareHost(), setSysctls("1",
		"ipv4/ip_forward", "ipv6/conf/all/forwarding", "ipv4/fib_multipath_hash_policy", "ipv6/fib_multipath_hash_policy"))
}

func (r *Routed) wire() (err error) {
	r.A, r.B = r.Hosts[0], r.Hosts[1]
	for i, host := range r.Hosts {
		if r.Routers[i], err = r.addNamespace(prepareRouter); err != nil {
			return err
		}
		host.Port = portName(i)
		if err := host.connect(r.Routers[i], host.Port, r.opts); err != nil {
			return err
		}
		if err := r.Routers[i].raiseWith(host.Port, gatewayNumber); err != nil {
			return err
		}
	}
	for i, name := range r.Routes {
		end := Host{Namespace: r.Routers[0], Interface: name}
		if err := end.connect(r.Routers[1], name, r.opts); err != nil {
			return err
		}
		for side, router := range r.Routers {
			if err := router.raiseWith(name, routeNumber(i, side)); err != nil {
				return err
			}
		}
	}
	return nil
}

// The routers' addresses are of the hosts' kind, with these numbers, and stand alone.
const gatewayNumber = 254

func routeNumber(route, side int) int { return 200 + 2*route + side }

func addressesOf(number int) [2]netip.Addr {
	v4, v6 := prefixes(number)
	return [2]netip.Addr{v4.Addr(), v6.Addr()}
}

func (ns *Namespace) raiseWith(name string, number int) error {
	return ns.Do(func() error {
		link, err := raise(name)
		for _, addr := range addressesOf(number) {
			if err == nil {
				err = addAddress(link, netip.PrefixFrom(addr, addr.BitLen()))
			}
		}
		return err
	})
}

// A hop is a neighbour, by its number, on a link.
type hop struct {
	link   string
	number int
}

func (r *Routed) addRoutes() (err error) {
	for side, router := range r.Routers {
		own, far := r.Hosts[side], r.Hosts[1-side]
		var across []hop
		for i, name := range r.Routes {
			across = append(across, hop{name, routeNumber(i, 1-side)})
		}
		err = errors.Join(err, router.route(far.Number, across...), router.route(own.Number, hop{own.Port, own.Number}),
			own.route(far.Number, hop{own.Interface, gatewayNumber}))
	}
	return err
}

// route reaches a station by some hops, over IPv4 and IPv6.
func (ns *Namespace) route(station int, hops ...hop) error {
	for _, h := range hops {
		if err := ns.awaitLink(h.link, true); err != nil {
			return err
		}
	}
	return ns.Do(func() error {
		for family, dest := range addressesOf(station) {
			route := netlink.Route{Dst: &net.IPNet{IP: dest.AsSlice(), Mask: net.CIDRMask(dest.BitLen(), dest.BitLen())}}
			for _, h := range hops {
				link, err := netlink.LinkByName(h.link)
				if err != nil {
					return err
				}
				route.MultiPath = append(route.MultiPath, &netlink.NexthopInfo{
					LinkIndex: link.Attrs().Index, Gw: addressesOf(h.number)[family].AsSlice(), Flags: int(netlink.FLAG_ONLINK),
				})
			}
			if err := netlink.RouteAdd(&route); err != nil {
				return fmt.Errorf("add a route to %s: %w", dest, err)
			}
		}
		return nil
	})
}
