// Package loader puts the XDP program into the kernel, attaches it, and writes
// the maps that only the agent may write.
package loader

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"sync"

	"github.com/cilium/ebpf"

	"github.com/xroce/xroce/bpf"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// Device is one instance of the XDP program with its maps. It is safe for
// concurrent use.
type Device struct {
	// Receive is the program for an interface. Local is the one that applications
	// run to reach the device's own addresses.
	Receive, Local *ebpf.Program

	objects bpf.XDPObjects
	specs   bpf.XDPMapSpecs

	mu       sync.Mutex
	settings bpf.XDPDevice
	contexts map[maps.Slot]*Context
}

// Load loads the program, which answers by XDP_TX until SetReplies says not to.
func Load() (*Device, error) {
	d, err := load(nil)
	if err != nil {
		return nil, err
	}
	d.settings.LayoutVersion, d.settings.LinkSpeed = uint32(maps.LayoutVersion), defaultLinkSpeed
	d.settings.AddressesVersion = 1
	// Every context maps the pauses, and only XDP may write them.
	if err := errors.Join(d.objects.XrPauses.Freeze(), d.SetReplies(true)); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

// load makes the maps that state lacks.
func load(state stateMaps) (*Device, error) {
	if cpus, err := ebpf.PossibleCPU(); err != nil {
		return nil, fmt.Errorf("count CPUs: %w", err)
	} else if cpus > maps.MaxCPUs {
		return nil, fmt.Errorf("the kernel allows for %d CPUs and xroce for %d; boot with nr_cpus=%[2]d", cpus, maps.MaxCPUs)
	}
	spec, err := bpf.LoadXDP()
	if err != nil {
		return nil, err
	}
	d := &Device{contexts: map[maps.Slot]*Context{}}
	err = errors.Join(
		spec.Assign(&d.specs),
		spec.Variables[bpf.XDPVarOpcodes].Set(opcodeTable()),
		spec.Variables[bpf.XDPVarCrcTables].Set(crcTables()),
		spec.Variables[bpf.XDPVarStoresAreOrdered].Set(flag(runtime.GOARCH == "amd64")),
	)
	if err != nil {
		return nil, fmt.Errorf("prepare the XDP program: %w", err)
	}
	for name := range state {
		if spec.Maps[name] == nil {
			return nil, &LayoutError{"it has a map called " + name}
		}
	}
	if err := spec.LoadAndAssign(&d.objects, &ebpf.CollectionOptions{MapReplacements: state}); err != nil {
		return nil, fmt.Errorf("load the XDP program: %w", err)
	}
	d.Receive, d.Local = d.objects.XroceReceive, d.objects.XroceLocal
	// The program does not use this map, which must outlive the agent all the same.
	if err := d.Receive.BindMap(d.objects.XrEnded); err != nil {
		return nil, errors.Join(fmt.Errorf("tie the counters to the XDP program: %w", err), d.Close())
	}
	return d, nil
}

// Close drops this process's references. An attached program lives on, with the
// contexts that have not been closed.
func (d *Device) Close() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	errs := []error{d.objects.Close()}
	for _, c := range d.contexts {
		errs = append(errs, c.closeMaps())
	}
	return errors.Join(errs...)
}

// SetReplies says whether XDP_TX works on the interface. While it does not, XDP
// leaves every packet that needs an answer to the library.
func (d *Device) SetReplies(work bool) error {
	return d.change(func(s *bpf.XDPDevice) { s.Replies = uint32(flag(work)) })
}

// defaultLinkSpeed is what a veth reports.
const defaultLinkSpeed = 10_000

// SetLinkSpeed gives XDP the link's speed in Mbit/s, by which it times pause
// frames, or 0 if that is not known.
func (d *Device) SetLinkSpeed(speed uint32) error {
	return d.change(func(s *bpf.XDPDevice) { s.LinkSpeed = cmp.Or(speed, defaultLinkSpeed) })
}

// FreezeClock makes XDP stamp packets with now, for a simulated network.
func (d *Device) FreezeClock(now mono.Time) error {
	return d.change(func(s *bpf.XDPDevice) { s.FrozenClock = uint64(now) })
}

func (d *Device) change(edit func(*bpf.XDPDevice)) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	edit(&d.settings)
	if err := d.objects.XrDevice.Put(uint32(0), &d.settings); err != nil {
		return fmt.Errorf("write the device's settings: %w", err)
	}
	return nil
}

// AddAddress makes XDP take RoCE packets for an address, on a VLAN or on none.
func (d *Device) AddAddress(addr netip.Addr, vlan wire.VLAN) error {
	if err := d.objects.XrAddresses.Put(gid(addr), bpf.XDPAddress{Vlan: uint32(vlan)}); err != nil {
		return fmt.Errorf("add address %s (the limit is %d): %w", addr, maps.MaxAddresses, err)
	}
	return d.addressesChanged()
}

// RemoveAddress undoes AddAddress.
func (d *Device) RemoveAddress(addr netip.Addr) error {
	return errors.Join(remove(d.objects.XrAddresses, addr), d.addressesChanged())
}

// addressesChanged makes each CPU forget the address that it last looked up.
func (d *Device) addressesChanged() error {
	return d.change(func(s *bpf.XDPDevice) { s.AddressesVersion++ })
}

// SetGroup replaces the QPs that receive a multicast group. With none, XDP
// leaves the group's packets to the kernel.
func (d *Device) SetGroup(group netip.Addr, members []wire.QPN) error {
	if len(members) == 0 {
		return remove(d.objects.XrGroups, group)
	}
	if len(members) > maps.MaxGroupMembers {
		return fmt.Errorf("group %s has reached the limit of %d QPs", group, maps.MaxGroupMembers)
	}
	record := bpf.XDPGroup{Count: uint32(len(members))}
	for i, qpn := range members {
		record.Qpns[i] = uint32(qpn)
	}
	if err := d.objects.XrGroups.Put(gid(group), &record); err != nil {
		return fmt.Errorf("join group %s (the limit is %d groups): %w", group, maps.MaxGroups, err)
	}
	return nil
}

func gid(addr netip.Addr) bpf.XDPGid { return bpf.XDPGid{Bytes: addr.As16()} }

func remove(m *ebpf.Map, addr netip.Addr) error {
	if err := m.Delete(gid(addr)); err != nil && !errors.Is(err, ebpf.ErrKeyNotExist) {
		return fmt.Errorf("remove %s: %w", addr, err)
	}
	return nil
}
