package loader

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/roce/wire"
)

// Our filter's handle, and its priority where that comes first. This is ahead of the
// priorities that the kernel hands out, and leaves free the low ones that people choose.
const filterHandle, filterPriority = wire.UDPPort, wire.UDPPort

// clsact is an interface's index. Its program is a direct-action filter of that qdisc.
type clsact int

func (c clsact) filters() ([]netlink.Filter, error) {
	return netlink.FilterList(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: int(c)}}, netlink.HANDLE_MIN_INGRESS)
}

func (c clsact) programs() (ids []ebpf.ProgramID, err error) {
	filters, err := c.filters()
	for _, filter := range filters {
		if filter, ok := filter.(*netlink.BpfFilter); ok && filter.Id != 0 {
			ids = append(ids, ebpf.ProgramID(filter.Id))
		}
	}
	return ids, err
}

func (c clsact) filter(priority uint16, program *ebpf.Program) *netlink.BpfFilter {
	return &netlink.BpfFilter{
		FilterAttrs: netlink.FilterAttrs{
			LinkIndex: int(c), Parent: netlink.HANDLE_MIN_INGRESS, Protocol: unix.ETH_P_ALL,
			Handle: filterHandle, Priority: priority,
		},
		Fd: program.FD(), Name: programPrefix, DirectAction: true,
	}
}

// add makes the qdisc if there is none. It stays, since others may come to use it.
func (c clsact) add(next *ebpf.Program) error {
	qdisc := &netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{
		LinkIndex: int(c), Parent: netlink.HANDLE_CLSACT, Handle: netlink.MakeHandle(0xffff, 0),
	}}
	if err := netlink.QdiscAdd(qdisc); err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("add a clsact qdisc, which takes the module sch_ingress: %w", err)
	}
	filters, err := c.filters()
	if err != nil {
		return err
	}
	if err := netlink.FilterAdd(c.filter(firstPriority(filters), next)); err != nil {
		return fmt.Errorf("add a filter, which takes the module cls_bpf: %w", err)
	}
	return nil
}

// firstPriority returns one that runs ahead of the filters or, failing that, as early as
// can be. Only filters of one kind and protocol may share a priority, the newest first.
func firstPriority(filters []netlink.Filter) uint16 {
	priority := uint16(filterPriority)
	for _, filter := range filters {
		priority = min(priority, max(filter.Attrs().Priority, 2)-1)
	}
	for slices.ContainsFunc(filters, func(f netlink.Filter) bool {
		return f.Attrs().Priority == priority && (f.Type() != "bpf" || f.Attrs().Protocol != unix.ETH_P_ALL)
	}) {
		priority++
	}
	return priority
}

func (c clsact) priorityOf(program *ebpf.Program) (uint16, error) {
	id, err := programID(program)
	if err != nil {
		return 0, err
	}
	filters, err := c.filters()
	if err != nil {
		return 0, err
	}
	for _, filter := range filters {
		if filter, ok := filter.(*netlink.BpfFilter); ok && ebpf.ProgramID(filter.Id) == id {
			return filter.Priority, nil
		}
	}
	return 0, unix.ENOENT
}

func (c clsact) replace(old, next *ebpf.Program) error {
	priority, err := c.priorityOf(old)
	if err != nil {
		return err
	}
	return netlink.FilterReplace(c.filter(priority, next))
}

func (c clsact) remove(old *ebpf.Program) error {
	priority, err := c.priorityOf(old)
	if err != nil {
		return err
	}
	return netlink.FilterDel(c.filter(priority, old))
}
