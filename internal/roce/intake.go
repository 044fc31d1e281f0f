package roce

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"github.com/xroce/xroce/internal/engine"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/responder"
	"github.com/xroce/xroce/maps"
)

// intake runs the responder in this process, on what its packet links receive.
// Without such links it does nothing.
type intake struct {
	dev   *Device
	links []driver.PacketLink
	// steered is nil if no hook steers trains to this process.
	steered driver.Inlet
	// hooked is set if a responder in the kernel serves the context as well.
	hooked    bool
	responder *responder.Own
	tap       *tap

	// Joining is slow, and goes on without the engine's lock.
	groupsMu sync.Mutex
	groups   map[netip.Addr][]rdma.QPN
}

func newIntake(d *Device, c *driver.Context) intake {
	links := slices.DeleteFunc([]driver.PacketLink{c.Sockets, c.Shared}, func(l driver.PacketLink) bool { return l == nil })
	return intake{dev: d, links: links, steered: c.Steered, hooked: c.Sockets == nil, tap: newTap(c), groups: map[netip.Addr][]rdma.QPN{}}
}

func (in *intake) start() (err error) {
	if len(in.links) == 0 && in.steered == nil {
		return nil
	}
	if in.responder, err = responder.NewOwn(in.dev.state); err != nil {
		return fmt.Errorf("start the responder: %w", err)
	}
	return nil
}

func (in *intake) doorbells() (all []engine.Doorbell) {
	if in.hooked {
		all = append(all, &in.dev.state.Doorbell)
	}
	for _, l := range in.links {
		all = append(all, l)
	}
	return all
}

func (in *intake) receive(now mono.Time) bool {
	arrived := in.steered != nil && in.steered.Receive(in, now)
	for _, l := range in.links {
		arrived = l.Receive(in) || arrived
	}
	return arrived
}

// Deliver implements driver.Receiver.
func (in *intake) Deliver(train *driver.Train) {
	now := in.dev.engine.Now()
	if in.tap.open() {
		in.tap.received(train)
	}
	in.responder.Receive(train, now)
	in.dev.readInbox(train, now)
}

// Corrupt implements driver.Receiver.
func (in *intake) Corrupt() {
	in.dev.state.Received.RxPackets++
	in.dev.state.Received.DropBadIcrc++
}

func (in *intake) pending() bool {
	return in.steered != nil && in.steered.Pending() || slices.ContainsFunc(in.links, driver.PacketLink.Pending)
}

func (in *intake) arm(on bool) (changed bool) {
	for _, l := range in.links {
		changed = l.Arm(on) || changed
	}
	return changed
}

// setSegment may run without the engine's lock.
func (in *intake) setSegment(segment maps.Segment, memory []byte) {
	if in.responder != nil {
		in.responder.SetSegment(segment, memory)
	}
}

// changeAddresses cannot fail, since no GID table is longer than the responder's.
func (in *intake) changeAddresses(old, now []netip.Addr) {
	if in.responder == nil {
		return
	}
	for _, addr := range old {
		if addr.IsValid() && !slices.Contains(now, addr) {
			_ = in.responder.RemoveAddress(addr)
		}
	}
	for _, addr := range now {
		if addr.IsValid() && !slices.Contains(old, addr) {
			_ = in.responder.AddAddress(addr, 0)
		}
	}
}

// setMember adds a QP to a group or removes it, where no hook does the delivering.
func (in *intake) setMember(group netip.Addr, qpn rdma.QPN, member bool) error {
	if in.hooked {
		return nil
	}
	in.groupsMu.Lock()
	defer in.groupsMu.Unlock()
	if in.groups == nil {
		return rdma.ErrClosed
	}
	members := slices.DeleteFunc(slices.Clone(in.groups[group]), func(n rdma.QPN) bool { return n == qpn })
	if member {
		members = append(members, qpn)
	}
	if err := in.responder.SetGroup(group, members); err != nil {
		return err
	}
	in.groups[group] = members
	if len(members) == 0 {
		delete(in.groups, group)
	}
	return in.links[0].SetMulticast(len(in.groups) > 0)
}

// close leaves the links to the transmitter.
func (in *intake) close() (err error) {
	in.groupsMu.Lock()
	defer in.groupsMu.Unlock()
	in.groups = nil
	if in.steered != nil {
		err = in.steered.Close()
	}
	if in.responder == nil {
		return err
	}
	return errors.Join(err, in.responder.Close())
}
