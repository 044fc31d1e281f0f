package hostnet

import (
	"cmp"
	"errors"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
)

var errGone = errors.New("the interface was deleted or moved to another namespace")

// A link is the interface or one of its VLANs.
type link struct {
	index int
	name  string
	mac   wire.MAC
	mtu   int
	up    bool
	vlan  wire.VLAN
}

type address struct {
	netip.Addr
	link *link
}

// A view is one reading of the namespace's links and addresses.
type view struct {
	links     []*link   // the interface comes first
	addresses []address // IPv4 first, link-local last
	// siblings has the MAC behind each address of the namespace's other interfaces.
	siblings map[netip.Addr]wire.MAC
}

func readView(handle *netlink.Handle, index int) (*view, error) {
	links, err := wholeDump(handle.LinkList)
	if err != nil {
		return nil, err
	}
	addresses, err := wholeDump(func() ([]netlink.Addr, error) { return handle.AddrList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, err
	}
	return newView(index, links, addresses)
}

// wholeDump repeats a dump that a concurrent change has made inconsistent.
func wholeDump[T any](dump func() ([]T, error)) (items []T, err error) {
	for range 10 {
		if items, err = dump(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return items, err
}

func newView(index int, links []netlink.Link, addresses []netlink.Addr) (*view, error) {
	v := &view{links: []*link{nil}, siblings: map[netip.Addr]wire.MAC{}}
	others := map[int]wire.MAC{}
	for _, l := range links {
		attrs := l.Attrs()
		mac, ok := macFrom(attrs.HardwareAddr)
		if !ok || attrs.EncapType != "ether" {
			continue
		}
		// IFF_RUNNING can lag the carrier by a second.
		found := &link{index: attrs.Index, name: attrs.Name, mac: mac, mtu: attrs.MTU, up: attrs.RawFlags&unix.IFF_LOWER_UP != 0}
		switch found.vlan = servedVLAN(l, index); {
		case attrs.Index == index:
			v.links[0] = found
		case found.vlan != 0:
			v.links = append(v.links, found)
		default:
			others[attrs.Index] = mac
		}
	}
	if v.links[0] == nil {
		return nil, errGone
	}
	for _, a := range addresses {
		addr := addrFrom(a.IP)
		if !addr.IsValid() || addr.IsMulticast() || a.Flags&(unix.IFA_F_TENTATIVE|unix.IFA_F_DADFAILED) != 0 {
			continue
		}
		if l := v.link(a.LinkIndex); l != nil {
			v.addresses = append(v.addresses, address{addr, l})
		} else if mac, ok := others[a.LinkIndex]; ok && !addr.IsLinkLocalUnicast() {
			v.siblings[addr] = mac
		}
	}
	v.sortAddresses()
	return v, nil
}

// servedVLAN returns l's tag if l is an 802.1Q VLAN of parent, and 0 otherwise.
// A VLAN with an XDP program of its own is left to that program.
func servedVLAN(l netlink.Link, parent int) wire.VLAN {
	vlan, ok := l.(*netlink.Vlan)
	if !ok || vlan.ParentIndex != parent || vlan.NetNsID >= 0 || vlan.VlanProtocol != netlink.VLAN_PROTOCOL_8021Q ||
		vlan.Xdp != nil && vlan.Xdp.Attached {
		return 0
	}
	return wire.VLAN(vlan.VlanId)
}

// sortAddresses orders the addresses and drops repeats: a VLAN shares its
// parent's MAC, and so its link-local address.
func (v *view) sortAddresses() {
	rank := func(a address) int {
		switch {
		case a.Is4():
			return 0
		case a.IsLinkLocalUnicast():
			return 2
		}
		return 1
	}
	slices.SortStableFunc(v.addresses, func(a, b address) int {
		return cmp.Or(cmp.Compare(rank(a), rank(b)), cmp.Compare(a.link.vlan, b.link.vlan))
	})
	seen := map[netip.Addr]bool{}
	v.addresses = slices.DeleteFunc(v.addresses, func(a address) bool {
		repeat := seen[a.Addr]
		seen[a.Addr] = true
		return repeat
	})
}

func (v *view) link(index int) *link {
	for _, l := range v.links {
		if l.index == index {
			return l
		}
	}
	return nil
}

// owner returns the link that has addr, or nil.
func (v *view) owner(addr netip.Addr) *link {
	for _, a := range v.addresses {
		if a.Addr == addr {
			return a.link
		}
	}
	return nil
}

// firstAddress returns the best address in the family of like, on one link or,
// if on is nil, on any.
func (v *view) firstAddress(like netip.Addr, on *link) (address, bool) {
	for _, a := range v.addresses {
		if a.Is4() == like.Is4() && (on == nil || a.link == on) {
			return a, true
		}
	}
	return address{}, false
}

func (v *view) state() State {
	main := v.links[0]
	s := State{
		Name:  main.name,
		Port:  driver.Port{Index: main.index, MAC: main.mac, Up: main.up, LinkMTU: main.mtu},
		VLANs: map[netip.Addr]wire.VLAN{},
	}
	for _, a := range v.addresses {
		s.Port.Addresses = append(s.Port.Addresses, a.Addr)
		s.VLANs[a.Addr] = a.link.vlan
		s.Port.LinkMTU = min(s.Port.LinkMTU, a.link.mtu)
	}
	return s
}

func addrFrom(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}

func macFrom(addr net.HardwareAddr) (mac wire.MAC, ok bool) {
	if len(addr) != len(mac) {
		return mac, false
	}
	return wire.MAC(addr), true
}
