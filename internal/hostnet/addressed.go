package hostnet

import (
	"cmp"
	"fmt"
	"net"
	"slices"

	"github.com/vishvananda/netlink"
)

// Addressed returns the interfaces of the calling thread's network namespace that are
// up and have an address: the default route's first, and the loopback last.
func Addressed() ([]string, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, fmt.Errorf("list network interfaces: %w", err)
	}
	addresses, err := (&viewReader{handle: &netlink.Handle{}}).usableAddresses()
	if err != nil {
		return nil, fmt.Errorf("list network addresses: %w", err)
	}
	addressed := map[int]bool{}
	for _, a := range addresses {
		addressed[a.LinkIndex] = true
	}
	interfaces = slices.DeleteFunc(interfaces, func(iface net.Interface) bool {
		return iface.Flags&net.FlagUp == 0 || !addressed[iface.Index]
	})
	preferred := cmp.Or(defaultLink(netlink.FAMILY_V4), defaultLink(netlink.FAMILY_V6))
	rank := func(iface net.Interface) int {
		switch {
		case iface.Flags&net.FlagLoopback != 0:
			return 3
		case iface.Index == preferred:
			return 0
		case iface.Flags&net.FlagRunning != 0:
			return 1
		}
		return 2
	}
	slices.SortFunc(interfaces, func(a, b net.Interface) int { return cmp.Or(rank(a)-rank(b), a.Index-b.Index) })
	var names []string
	for _, iface := range interfaces {
		names = append(names, iface.Name)
	}
	return names, nil
}

// defaultLink returns the index of the link that the best default route takes, or 0.
func defaultLink(family int) (index int) {
	// Routes of one prefix come in the order of their metrics. With no answer, there is no preference.
	_ = netlink.RouteListFilteredIter(family, &netlink.Route{}, netlink.RT_FILTER_DST, func(route netlink.Route) bool {
		if index = route.LinkIndex; len(route.MultiPath) > 0 {
			index = route.MultiPath[0].LinkIndex
		}
		return index == 0
	})
	return index
}
