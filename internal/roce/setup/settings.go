package setup

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"sync"

	"github.com/cilium/ebpf"

	"github.com/xroce/xroce/bpf"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// A Table is an *ebpf.Map or a *bpfvm.Map.
type Table interface {
	Lookup(key, value any) error
	Put(key, value any) error
	Delete(key any) error
}

// Settings writes the maps that no application may. It is safe for concurrent use.
type Settings struct {
	device, addresses, groups Table

	mu     sync.Mutex
	record bpf.XDPDevice
}

// NewSettings takes xr_device, xr_addresses and xr_groups. Reset or Resume comes next.
func NewSettings(device, addresses, groups Table) *Settings {
	return &Settings{device: device, addresses: addresses, groups: groups}
}

// Reset writes the settings of a new device, which replies.
func (s *Settings) Reset() error {
	return s.change(func(r *bpf.XDPDevice) {
		*r = bpf.XDPDevice{LayoutVersion: uint32(maps.LayoutVersion), Replies: 1, LinkSpeed: defaultLinkSpeed, AddressesVersion: 1}
	})
}

// Resume goes on from the settings that an earlier writer left.
func (s *Settings) Resume() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.device.Lookup(uint32(0), &s.record); err != nil {
		return fmt.Errorf("read the device's settings: %w", err)
	}
	return nil
}

// SetReplies says whether XDP_TX works on the interface. While it does not, XDP
// leaves every packet that needs an answer to the library.
func (s *Settings) SetReplies(work bool) error {
	return s.change(func(r *bpf.XDPDevice) { r.Replies = uint32(flag(work)) })
}

// defaultLinkSpeed is what a veth reports.
const defaultLinkSpeed = 10_000

// SetLinkSpeed gives XDP the link's speed in Mbit/s, by which it times pause
// frames, or 0 if that is not known.
func (s *Settings) SetLinkSpeed(speed uint32) error {
	return s.change(func(r *bpf.XDPDevice) { r.LinkSpeed = cmp.Or(speed, defaultLinkSpeed) })
}

// FreezeClock makes XDP stamp packets with now, for a simulated network.
func (s *Settings) FreezeClock(now mono.Time) error {
	return s.change(func(r *bpf.XDPDevice) { r.FrozenClock = uint64(now) })
}

// SetCapturing says whether xr_capture holds a ring.
func (s *Settings) SetCapturing(on bool) error {
	return s.change(func(r *bpf.XDPDevice) { r.Capturing = uint32(flag(on)) })
}

// Capturing returns what SetCapturing last said.
func (s *Settings) Capturing() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.record.Capturing != 0
}

func (s *Settings) change(edit func(*bpf.XDPDevice)) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	edit(&s.record)
	if err := s.device.Put(uint32(0), &s.record); err != nil {
		return fmt.Errorf("write the device's settings: %w", err)
	}
	return nil
}

// AddAddress makes XDP take RoCE packets for an address, on a VLAN or on none.
func (s *Settings) AddAddress(addr netip.Addr, vlan wire.VLAN) error {
	if err := s.addresses.Put(gid(addr), bpf.XDPAddress{Vlan: uint32(vlan)}); err != nil {
		return fmt.Errorf("add address %s (the limit is %d): %w", addr, maps.MaxAddresses, err)
	}
	return s.addressesChanged()
}

// RemoveAddress undoes AddAddress.
func (s *Settings) RemoveAddress(addr netip.Addr) error {
	return errors.Join(remove(s.addresses, addr), s.addressesChanged())
}

// addressesChanged makes each CPU forget the address that it last looked up.
func (s *Settings) addressesChanged() error {
	return s.change(func(r *bpf.XDPDevice) { r.AddressesVersion++ })
}

// SetGroup replaces the QPs that receive a multicast group. With none, XDP
// leaves the group's packets to the kernel.
func (s *Settings) SetGroup(group netip.Addr, members []wire.QPN) error {
	if len(members) == 0 {
		return remove(s.groups, group)
	}
	if len(members) > maps.MaxGroupMembers {
		return fmt.Errorf("group %s has reached the limit of %d QPs", group, maps.MaxGroupMembers)
	}
	record := bpf.XDPGroup{Count: uint32(len(members))}
	for i, qpn := range members {
		record.Qpns[i] = uint32(qpn)
	}
	if err := s.groups.Put(gid(group), &record); err != nil {
		return fmt.Errorf("join group %s (the limit is %d groups): %w", group, maps.MaxGroups, err)
	}
	return nil
}

func gid(addr netip.Addr) bpf.XDPGid { return bpf.XDPGid{Bytes: addr.As16()} }

func remove(m Table, addr netip.Addr) error {
	if err := m.Delete(gid(addr)); err != nil && !errors.Is(err, ebpf.ErrKeyNotExist) {
		return fmt.Errorf("remove %s: %w", addr, err)
	}
	return nil
}
