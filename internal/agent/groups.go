package agent

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"sync"

	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

type group struct {
	members    []wire.QPN
	membership io.Closer
}

// A groupTable keeps XDP's multicast groups and the kernel's in step. It is
// safe for concurrent use.
type groupTable struct {
	agent  *Agent
	mu     sync.Mutex
	groups map[netip.Addr]*group
}

func newGroupTable(a *Agent) *groupTable {
	return &groupTable{agent: a, groups: map[netip.Addr]*group{}}
}

func (t *groupTable) join(addr netip.Addr, qpn wire.QPN) error {
	if !addr.IsMulticast() {
		return fmt.Errorf("%s is not a multicast group; use an address in 224.0.0.0/4 or ff00::/8", addr)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	g, err := t.find(addr)
	if err != nil || slices.Contains(g.members, qpn) {
		return err
	}
	full := len(g.members) >= maps.MaxGroupMembers || len(t.groups) > maps.MaxGroups
	err = t.setMembers(addr, g, append(slices.Clone(g.members), qpn))
	if err != nil && full {
		return ipc.NoMemory("%v", err)
	}
	return err
}

// find makes the group if need be. It needs t.mu.
func (t *groupTable) find(addr netip.Addr) (*group, error) {
	if g := t.groups[addr]; g != nil {
		return g, nil
	}
	g := &group{}
	if err := t.agent.namespace.Do(func() (err error) {
		g.membership, err = t.agent.network.Join(addr)
		return err
	}); err != nil {
		return nil, err
	}
	t.groups[addr] = g
	return g, nil
}

func (t *groupTable) leave(addr netip.Addr, qpn wire.QPN) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	g := t.groups[addr]
	if g == nil || !slices.Contains(g.members, qpn) {
		return fmt.Errorf("QP %#x has not joined %s", uint32(qpn), addr)
	}
	return t.remove(addr, g, func(member wire.QPN) bool { return member == qpn })
}

// leaveAll takes a context's QPs out of every group.
func (t *groupTable) leaveAll(slot maps.Slot) (err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	inSlot := func(member wire.QPN) bool { return maps.SlotOf(member) == slot }
	for addr, g := range t.groups {
		if slices.ContainsFunc(g.members, inSlot) {
			err = errors.Join(err, t.remove(addr, g, inSlot))
		}
	}
	return err
}

func (t *groupTable) remove(addr netip.Addr, g *group, leaving func(wire.QPN) bool) error {
	return t.setMembers(addr, g, slices.DeleteFunc(slices.Clone(g.members), leaving))
}

// setMembers also drops a group that is left with none.
func (t *groupTable) setMembers(addr netip.Addr, g *group, members []wire.QPN) error {
	err := t.agent.backend.setGroup(addr, members)
	if err == nil {
		g.members = members
	}
	if len(g.members) == 0 {
		delete(t.groups, addr)
		err = errors.Join(err, g.membership.Close())
	}
	return err
}

// memberships returns the places of a context's QPs.
func (t *groupTable) memberships(slot maps.Slot) (found []protocol.Membership) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for addr, g := range t.groups {
		for _, member := range g.members {
			if maps.SlotOf(member) == slot {
				found = append(found, protocol.Membership{Group: addr, QPN: member})
			}
		}
	}
	return found
}

// restore takes over a group that XDP has already.
func (t *groupTable) restore(addr netip.Addr, members []wire.QPN) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	g, err := t.find(addr)
	if err != nil {
		return err
	}
	return t.setMembers(addr, g, members)
}

// close ends the interface's memberships, and leaves XDP's groups alone.
func (t *groupTable) close() {
	for _, g := range t.groups {
		_ = g.membership.Close() // only a socket
	}
}
