package rawport

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/hostnet/pathmtu"
	"github.com/xroce/xroce/internal/roce/wire"
)

// ErrNoRoute matches the error of Locate for a peer that the routing table does not lead to.
var ErrNoRoute = errors.New("no route")

// A Route is the kernel's way to one peer. The addresses have no zones.
type Route struct {
	Local, Peer netip.Addr
	// Link is the interface that has Local.
	Link net.Interface
	// Agent describes the xroce device that has Local, if one is running.
	Agent *protocol.Status
}

// Locate finds the way to a host, given by name or address. local may be the zero Addr.
// It sends nothing to the host.
func Locate(ctx context.Context, host string, local netip.Addr) (Route, error) {
	peer, err := lookUp(ctx, host, local)
	if err != nil {
		return Route{}, err
	}
	if local.IsLinkLocalUnicast() && local.Zone() == "" {
		local = local.WithZone(peer.Zone())
	}
	var from *net.UDPAddr
	if local.IsValid() {
		from = net.UDPAddrFromAddrPort(netip.AddrPortFrom(local, 0))
	}
	conn, err := net.DialUDP("udp", from, net.UDPAddrFromAddrPort(netip.AddrPortFrom(peer, wire.UDPPort)))
	switch {
	case err != nil && peer.Is6() && peer.IsLinkLocalUnicast() && peer.Zone() == "":
		return Route{}, fmt.Errorf("%s is link-local; name its interface, as in %[1]s%%eth0", peer)
	case errors.Is(err, unix.EADDRNOTAVAIL) && local.IsValid():
		return Route{}, fmt.Errorf("%s is not an address of this host; see `ip address`", local)
	case err != nil:
		return Route{}, fmt.Errorf("%w to %s (%w); check the address, or add one with `ip route add`", ErrNoRoute, peer, innermost(err))
	}
	defer conn.Close()
	local = conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()
	r := Route{Local: local.WithZone(""), Peer: peer.WithZone("")}
	if r.Link, err = linkWith(local); err != nil {
		return Route{}, err
	}
	r.Agent, err = agentWith(r.Local, r.Link.Name)
	return r, err
}

func innermost(err error) error {
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		return errno
	}
	return err
}

func lookUp(ctx context.Context, host string, local netip.Addr) (netip.Addr, error) {
	peer, err := netip.ParseAddr(host)
	if err != nil {
		found, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		if err != nil {
			return peer, fmt.Errorf("%q is neither an address nor a known host: %w", host, err)
		}
		suits := func(a netip.Addr) bool { return a.Unmap().Is4() != local.Is6() }
		peer = found[max(0, slices.IndexFunc(found, suits))]
	}
	switch peer = peer.Unmap(); {
	case peer.IsMulticast() || peer.IsUnspecified() || peer == netip.AddrFrom4([4]byte{255, 255, 255, 255}):
		return peer, fmt.Errorf("%s is not the address of one host", peer)
	case local.IsValid() && local.Is4() != peer.Is4():
		return peer, fmt.Errorf("%s cannot reach %s; use the same IP version at both ends", local, peer)
	}
	return peer, nil
}

func linkWith(local netip.Addr) (net.Interface, error) {
	links, err := net.Interfaces()
	if err != nil {
		return net.Interface{}, fmt.Errorf("list network interfaces: %w", err)
	}
	for _, link := range links {
		addresses, _ := link.Addrs() // it may have just gone
		has := func(a net.Addr) bool {
			prefix, ok := a.(*net.IPNet)
			return ok && prefix.IP.Equal(local.AsSlice())
		}
		if local.IsLoopback() && link.Flags&net.FlagLoopback != 0 ||
			slices.ContainsFunc(addresses, has) && (local.Zone() == "" || local.Zone() == link.Name) {
			return link, nil
		}
	}
	return net.Interface{}, fmt.Errorf("no interface has the address %s; see `ip address`", local)
}

// agentWith looks beyond the link, which may be a VLAN of the device's interface.
func agentWith(local netip.Addr, link string) (*protocol.Status, error) {
	status, err := client.Ask(link, protocol.GetStatus)
	if err == nil {
		return &status, nil
	}
	if !errors.Is(err, client.ErrNoAgent) && !errors.Is(err, client.ErrImpostor) {
		return nil, err
	}
	names, err := client.List()
	for _, name := range names {
		status, err := client.Ask(name, protocol.GetStatus)
		if err == nil && hasAddress(&status, local) {
			return &status, nil
		}
	}
	return nil, err
}

func hasAddress(device *protocol.Status, addr netip.Addr) bool {
	return slices.ContainsFunc(device.Addresses, func(a protocol.AddressStatus) bool { return a.Address == addr })
}

// Device returns the name of the xroce device that serves the route, or would.
func (r *Route) Device() string {
	if r.Agent != nil {
		return r.Agent.Interface
	}
	return r.Link.Name
}

// Way returns the route for probes.
func (r *Route) Way() pathmtu.Way {
	return pathmtu.Way{Local: r.Local, Peer: r.Peer, Link: r.Link.Index}
}

// Zoned returns one of the route's addresses as a socket needs it.
func (r *Route) Zoned(addr netip.Addr) netip.Addr {
	if addr.Is6() && addr.IsLinkLocalUnicast() {
		return addr.WithZone(r.Link.Name)
	}
	return addr
}

// CheckMTU says why a path MTU does not fit the link, if it does not.
func (r *Route) CheckMTU(mtu wire.MTU) error {
	if mtu <= wire.MTUForLink(r.Link.MTU) {
		return nil
	}
	return fmt.Errorf("path MTU %d does not fit the link MTU of %s, %d; give a smaller --mtu, or raise the link MTU to %d",
		mtu, r.Link.Name, r.Link.MTU, int(mtu)+wire.MaxOverhead)
}
