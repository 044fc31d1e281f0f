package testenv

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	// hostInterface is a name that no real machine uses, so that a command run
	// outside its namespace by mistake finds nothing.
	hostInterface = "xr0"
	minIPv6MTU    = 1280
	linkTimeout   = 10 * time.Second
)

// A Host is a namespace with loopback and one end of a veth pair, both up.
type Host struct {
	*Namespace
	// Number is the host's place in its network, from 1.
	Number int
	// Interface, Index and MAC identify the veth end.
	Interface string
	Index     int
	MAC       net.HardwareAddr
	// IPv4 is 192.0.2.N/24 and IPv6 is 2001:db8::N/64, where N is Number.
	// Below an MTU of 1280 there is no IPv6.
	IPv4, IPv6 netip.Addr
	// Port names the other end of the veth pair on a Bridge or a Switch.
	Port string
}

// prefixes returns the addresses of the n'th station on a network.
func prefixes(n int) (v4, v6 netip.Prefix) {
	return netip.MustParsePrefix(fmt.Sprintf("192.0.2.%d/24", n)),
		netip.MustParsePrefix(fmt.Sprintf("2001:db8::%d/64", n))
}

// prepareHost runs in a host's namespace before it has an interface. Without
// duplicate address detection, IPv6 works at once.
func prepareHost() error {
	if err := setSysctls("0", "ipv6/conf/all/accept_dad", "ipv6/conf/default/accept_dad"); err != nil {
		return err
	}
	_, err := raise("lo")
	return err
}

// connect makes the host's veth pair, with its other end in another namespace.
func (h *Host) connect(other *Namespace, otherName string, opts Options) error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU = h.Interface, opts.MTU
	attrs.NumTxQueues, attrs.NumRxQueues = opts.Queues, opts.Queues
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerNamespace = otherName, netlink.NsFd(other.file.Fd())
	if err := h.Do(func() error { return netlink.LinkAdd(veth) }); err != nil {
		return fmt.Errorf("create a veth pair: %w", err)
	}
	return nil
}

// configure brings the interface up with the n'th addresses.
func (h *Host) configure(n int) error {
	return h.Do(func() error {
		link, err := raise(h.Interface)
		if err != nil {
			return err
		}
		h.describe(n, link)
		v4, v6 := prefixes(n)
		if err := addAddress(link, v4); err != nil || !h.IPv6.IsValid() {
			return err
		}
		return addAddress(link, v6)
	})
}

func (h *Host) describe(n int, link netlink.Link) {
	v4, v6 := prefixes(n)
	h.Number = n
	h.Index, h.MAC, h.IPv4 = link.Attrs().Index, link.Attrs().HardwareAddr, v4.Addr()
	if link.Attrs().MTU >= minIPv6MTU {
		h.IPv6 = v6.Addr()
	}
}

func addAddress(link netlink.Link, prefix netip.Prefix) error {
	addr := prefix.Addr()
	network := net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(prefix.Bits(), addr.BitLen())}
	if err := netlink.AddrAdd(link, &netlink.Addr{IPNet: &network}); err != nil {
		return fmt.Errorf("add address %s: %w", prefix, err)
	}
	return nil
}

// raise brings up an interface of the calling thread's namespace.
func raise(name string) (netlink.Link, error) {
	link, err := netlink.LinkByName(name)
	if err == nil {
		err = netlink.LinkSetUp(link)
	}
	if err != nil {
		return nil, fmt.Errorf("bring %s up: %w", name, err)
	}
	return link, nil
}

// awaitLink waits until an interface carries traffic and, if it has IPv6, until
// those addresses are usable. The kernel finishes both in the background.
func (ns *Namespace) awaitLink(name string, hasIPv6 bool) error {
	return ns.Do(func() error {
		for deadline := time.Now().Add(linkTimeout); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
			link, err := netlink.LinkByName(name)
			if err != nil {
				return err
			}
			addresses, err := netlink.AddrList(link, netlink.FAMILY_V6)
			if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
				return err
			}
			if err == nil && link.Attrs().OperState == netlink.OperUp && (!hasIPv6 || settled(addresses)) {
				return nil
			}
		}
		return fmt.Errorf("%s is not up after %v", name, linkTimeout)
	})
}

func settled(addresses []netlink.Addr) bool {
	linkLocal := func(a netlink.Addr) bool { return a.IP.IsLinkLocalUnicast() }
	tentative := func(a netlink.Addr) bool { return a.Flags&unix.IFA_F_TENTATIVE != 0 }
	return slices.ContainsFunc(addresses, linkLocal) && !slices.ContainsFunc(addresses, tentative)
}
