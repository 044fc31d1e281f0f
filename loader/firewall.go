package loader

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/xroce/xroce/bpf"
	"github.com/xroce/xroce/maps"
)

// NewAllowedFilter returns the socket filter that delivers what the hook has passed to the
// kernel, once netfilter has let it in.
func (d *Device) NewAllowedFilter() (*Relay, error) {
	program, err := d.programs.get(bpf.XDPProgXroceAllowed)
	if err != nil {
		return nil, err
	}
	return newRelay(program)
}

// StartEpoch makes the hook put each peer to the firewall again or, unless filtering is
// set, serve them all. listening says whether that filter is in place on every link.
func (d *Device) StartEpoch(filtering, listening bool) error {
	return d.changeFirewall(func(f *bpf.XDPFirewall) {
		f.Epoch = max(f.Epoch+1, 1)
		f.Filtering = filtering
		f.Listening = listening
	})
}

func (d *Device) changeFirewall(edit func(*bpf.XDPFirewall)) error {
	var record bpf.XDPFirewall
	err := d.objects.XrFirewall.Lookup(uint32(0), &record)
	if err == nil {
		edit(&record)
		err = d.objects.XrFirewall.Put(uint32(0), &record)
	}
	if err != nil {
		return fmt.Errorf("tell the hook of the firewall: %w", err)
	}
	return nil
}

// SetSiblings names the addresses of the host's other interfaces. The kernel would take
// their packets for forgeries, so the hook serves them without asking.
func (d *Device) SetSiblings(addrs []netip.Addr) error {
	addrs = addrs[:min(len(addrs), maps.MaxAddresses)]
	var stale []bpf.XDPGid
	var key bpf.XDPGid
	var unused uint32
	entries := d.objects.XrSiblings.Iterate()
	for entries.Next(&key, &unused) {
		if !slices.Contains(addrs, netip.AddrFrom16(key.Bytes).Unmap()) {
			stale = append(stale, key)
		}
	}
	err := entries.Err()
	for _, key := range stale {
		err = errors.Join(err, d.objects.XrSiblings.Delete(key))
	}
	for _, addr := range addrs {
		err = errors.Join(err, d.objects.XrSiblings.Put(bpf.XDPGid{Bytes: addr.As16()}, unused))
	}
	if err != nil {
		return fmt.Errorf("record the host's other addresses: %w", err)
	}
	return nil
}

// FirewallCounts returns how many packets the hook has passed to the kernel, and how
// many of those have not come through.
func (d *Device) FirewallCounts() (passed, dropped uint64, err error) {
	var perCPU []bpf.XDPFirewallCounters
	if err := d.objects.XrFwCounters.Lookup(uint32(0), &perCPU); err != nil {
		return 0, 0, fmt.Errorf("read the firewall's counters: %w", err)
	}
	var allowed uint64
	for _, counts := range perCPU {
		passed += counts.Passed
		allowed += counts.Allowed
	}
	return passed, passed - min(allowed, passed), nil
}
