package hostnet

import (
	"cmp"
	"encoding/binary"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/hostnet/rtlink"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
)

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
	links     []*link   // the interface, and then its VLANs that have an address
	addresses []address // IPv4 first, link-local last
	// siblings has the MAC behind each address of the namespace's other interfaces.
	siblings map[netip.Addr]wire.MAC
	// hooked has those IPv4 ones whose interface may run xroce, and so send over the link.
	hooked []netip.Addr
}

// DeviceMAC returns an interface's MAC, from which its device's GUID is made. One that
// has none gets a local one, made of its index.
func DeviceMAC(index int, hardware net.HardwareAddr) wire.MAC {
	if mac, _ := macFrom(hardware); mac != (wire.MAC{}) {
		return mac
	}
	return wire.MAC(binary.BigEndian.AppendUint32([]byte{2, 0}, uint32(index)))
}

// linkFrom reports whether the link is Ethernet.
func linkFrom(l netlink.Link) (*link, bool) {
	attrs := l.Attrs()
	mac, ok := DeviceMAC(attrs.Index, attrs.HardwareAddr), len(attrs.HardwareAddr) == len(wire.MAC{}) && attrs.EncapType == "ether"
	// IFF_RUNNING can lag the carrier by a second.
	return &link{index: attrs.Index, name: attrs.Name, mac: mac, mtu: attrs.MTU, up: attrs.RawFlags&unix.IFF_LOWER_UP != 0}, ok
}

// addOther takes an address of a link that is not among the view's yet.
func (v *view) addOther(addr netip.Addr, other netlink.Link) {
	l, ok := linkFrom(other)
	if !ok {
		return
	}
	l.vlan = servedVLAN(other, v.links[0].index)
	if l.vlan != 0 {
		v.links = append(v.links, l)
		v.addresses = append(v.addresses, address{addr, l})
	} else if !addr.IsLinkLocalUnicast() {
		v.siblings[addr] = l.mac
		if addr.Is4() && rtlink.Hooked(other) {
			v.hooked = append(v.hooked, addr)
		}
	}
}

// addSibling takes an address of another link, to which the kernel loops packets back.
// The loopback's device and the others cannot answer each other.
func (v *view) addSibling(addr netip.Addr, own netlink.Link) {
	if own.Attrs().Flags&net.FlagLoopback == 0 && !addr.IsLoopback() && !addr.IsLinkLocalUnicast() {
		v.siblings[addr] = wire.MAC{}
	}
}

func isVLANOf(l netlink.Link, parent int) bool {
	vlan, ok := l.(*netlink.Vlan)
	return ok && vlan.ParentIndex == parent && vlan.NetNsID < 0 && vlan.VlanProtocol == netlink.VLAN_PROTOCOL_8021Q
}

// servedVLAN returns l's tag if l is an 802.1Q VLAN of parent, and 0 otherwise.
// A VLAN with a program of its own is left to that program.
func servedVLAN(l netlink.Link, parent int) wire.VLAN {
	if !isVLANOf(l, parent) || rtlink.Hooked(l) {
		return 0
	}
	return wire.VLAN(l.(*netlink.Vlan).VlanId)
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
	for _, l := range v.links {
		s.Links = append(s.Links, l.index)
	}
	s.Siblings = slices.SortedFunc(slices.Values(v.hooked), netip.Addr.Compare)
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
