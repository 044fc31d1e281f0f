package cm

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/roce/cmcore"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/verbs"
)

// bindAttempts bounds the search for a port that is free on every device.
const bindAttempts = 64

func plain(addr netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(addr.Addr().Unmap().WithZone(""), addr.Port())
}

// specific reports whether an address belongs to one device.
func specific(addr netip.Addr) bool {
	return addr.IsValid() && !addr.IsUnspecified() && !addr.IsLoopback()
}

// Bind gives the ID an address and a port; port 0 picks a free one. An unspecified
// address binds on every device, and [::] takes IPv4 too. So does a loopback
// address, but only for peers on this host.
func (id *ID) Bind(addr netip.AddrPort) error {
	id.mu.Lock()
	defer id.mu.Unlock()
	if err := id.expect("bind", idle); err != nil {
		return err
	}
	return id.bind(plain(addr))
}

func (id *ID) bind(addr netip.AddrPort) error {
	links, err := id.host.linksFor(addr.Addr())
	if err != nil {
		return err
	}
	id.claimed = true
	if specific(addr.Addr()) {
		for _, l := range links {
			if err = id.bindOn([]*link{l}, addr); !errors.Is(err, unix.EADDRNOTAVAIL) {
				break
			}
		}
	} else {
		for range bindAttempts {
			if err = id.bindOn(links, addr); addr.Port() != 0 || !errors.Is(err, unix.EADDRINUSE) {
				break
			}
		}
	}
	if err == nil {
		id.state = bound
	}
	return err
}

// linksFor returns the links that may have an address.
func (h *Host) linksFor(addr netip.Addr) ([]*link, error) {
	switch {
	case h.iwarp == nil:
		return h.liveLinks()
	case !addr.IsValid():
		return nil, fail(unix.EINVAL, "the address is missing")
	case !specific(addr):
		return []*link{h.iwarp.link("")}, nil
	default:
		l, _, err := h.iwarp.linkAt(addr)
		return []*link{l}, err
	}
}

// bindOn takes the same port on all the links, or on none.
func (id *ID) bindOn(links []*link, addr netip.AddrPort) error {
	binding := cmcore.Binding{Space: id.space, Addr: addr, V6Only: id.options.v6Only, Reuse: id.options.reuse, Datagram: id.datagram()}
	for i, l := range links {
		port, err := l.call(cmcore.Command{Op: cmcore.Bind, ID: id.handle, Binding: binding})
		if err != nil {
			id.release(links[:i])
			return err
		}
		l.enrol(id.handle, id)
		binding.Addr = netip.AddrPortFrom(addr.Addr(), port)
	}
	id.links, id.binding, id.local = links, binding, binding.Addr
	if specific(addr.Addr()) {
		id.device = links[0]
	}
	return nil
}

// Listen has requests to the ID's port arrive as events. An ID that is not bound
// gets a free port on 0.0.0.0. The backlog, from 128 to 4,096 with 0 for 1,024,
// limits the requests that are not yet established; further ones wait at the peer.
func (id *ID) Listen(backlog int) error {
	id.mu.Lock()
	defer id.mu.Unlock()
	if err := id.expect("listen on", idle, bound, listening); err != nil {
		return err
	}
	if id.state == idle {
		if err := id.bind(netip.AddrPortFrom(netip.IPv4Unspecified(), 0)); err != nil {
			return err
		}
	}
	// Requests read the options without id.mu, and this orders that after any change.
	for _, l := range id.links {
		l.enrol(id.handle, id)
	}
	for _, l := range id.links {
		if _, err := l.call(cmcore.Command{Op: cmcore.Listen, ID: id.handle, Backlog: backlog}); err != nil {
			return err
		}
		id.state, id.backlog = listening, backlog
	}
	return nil
}

// ResolveAddr finds the device and the neighbour that lead to dst, and ends in
// EventAddrResolved or EventAddrError. If src is valid and the ID is not bound, it
// is bound to that first. A timeout of 0 leaves only the neighbour's own, 3 s.
func (id *ID) ResolveAddr(src, dst netip.AddrPort, timeout time.Duration) error {
	id.mu.Lock()
	defer id.mu.Unlock()
	if err := id.expect("resolve", idle, bound); err != nil {
		return err
	}
	if !dst.IsValid() {
		return fail(unix.EINVAL, "the peer's address is missing")
	}
	if id.state == idle && src.IsValid() {
		if err := id.bind(plain(src)); err != nil {
			return err
		}
	}
	ctx, cancel := context.WithCancel(context.Background())
	before, links, local := id.state, id.links, id.local.Addr()
	id.state, id.cancelResolve = resolving, cancel
	go func() {
		defer cancel()
		if timeout > 0 {
			var stop context.CancelFunc
			ctx, stop = context.WithTimeout(ctx, timeout)
			defer stop()
		}
		l, route, err := id.host.route(ctx, links, local, dst.Addr())
		id.mu.Lock()
		defer id.mu.Unlock()
		if id.state == closed {
			return
		}
		if err == nil {
			err = id.takeRoute(l, route, dst.Port())
		}
		if err != nil {
			id.state = before
			id.raise(&Event{Type: EventAddrError, Err: err})
			return
		}
		id.state = addrResolved
		id.raise(&Event{Type: EventAddrResolved})
	}()
	return nil
}

// takeRoute ties the ID to the device and the local address of a route.
func (id *ID) takeRoute(l *link, route protocol.CMRoute, port uint16) error {
	if id.links == nil {
		if err := id.bindOn([]*link{l}, netip.AddrPortFrom(route.Local, 0)); err != nil {
			return err
		}
	}
	id.device, id.ours.Terms = l, route.Terms
	id.local, id.peer = netip.AddrPortFrom(route.Local, id.local.Port()), netip.AddrPortFrom(route.Peer, port)
	id.ours.FlowLabel = flowLabel(id.local.Port(), port)
	return nil
}

// flowLabel spreads connections over the paths of a network by their ports.
func flowLabel(local, peer uint16) uint32 {
	const golden = 0x9e3779b1
	return (uint32(local)<<16 | uint32(peer)) * golden >> 12
}

// ResolveRoute ends in EventRouteResolved. RoCE has nothing left to look up.
func (id *ID) ResolveRoute() error {
	id.mu.Lock()
	defer id.mu.Unlock()
	if err := id.expect("find a route for", addrResolved); err != nil {
		return err
	}
	id.state = routeResolved
	id.raise(&Event{Type: EventRouteResolved})
	return nil
}

// PathMTU returns the MTU that a connection to peer would get. For verbs.ConnectOptions,
// tell it to the peer, since both ends must use the same.
func (h *Host) PathMTU(ctx context.Context, peer netip.Addr) (verbs.MTU, error) {
	_, route, err := h.route(ctx, nil, netip.Addr{}, peer)
	return route.Terms.MTU, err
}

// route finds the first of some links, or of all if they are nil, that reaches a peer.
func (h *Host) route(ctx context.Context, links []*link, local, peer netip.Addr) (_ *link, route protocol.CMRoute, err error) {
	if h.iwarp != nil {
		return h.iwarp.route(local, peer)
	}
	if links == nil {
		if links, err = h.liveLinks(); err != nil {
			return nil, route, err
		}
	}
	ends := driver.Ends{Peer: peer.Unmap().WithZone("")}
	if specific(local) {
		ends.Local = local
	}
	if len(links) > 1 {
		links = h.byPreference(links, peer)
	}
	var first error
	for _, l := range links {
		if route, err = l.resolve(ctx, ends); err == nil {
			return l, route, nil
		}
		first = cmp.Or(first, err)
	}
	return nil, route, first
}

func (l *link) resolve(ctx context.Context, ends driver.Ends) (protocol.CMRoute, error) {
	route, err := protocol.CMResolve.Call(ctx, l.current().Conn, ends)
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		err = fail(unix.ETIMEDOUT, "%s did not answer in time on %s; check the address", ends.Peer, l.name)
	case err != nil && l.lost():
		err = l.lostError()
	case err == nil && route.Err != nil:
		err = route.Err
	}
	return route, err
}

// byPreference puts first the link by which the kernel would reach a peer.
func (h *Host) byPreference(links []*link, peer netip.Addr) []*link {
	links = slices.Clone(links)
	// If the kernel has no route, the agents will say so.
	_ = h.namespace.Do(func() error {
		probe, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(peer, 9))) // sends nothing
		if err != nil {
			return err
		}
		defer probe.Close()
		source := plain(probe.LocalAddr().(*net.UDPAddr).AddrPort()).Addr()
		for i, l := range links {
			// Only the device that has an address can reach it from itself.
			if _, err := l.resolve(context.Background(), driver.Ends{Local: source, Peer: source}); err == nil {
				links[0], links[i] = links[i], links[0]
				break
			}
		}
		return nil
	})
	return links
}
