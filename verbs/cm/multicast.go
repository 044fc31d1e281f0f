package cm

import (
	"errors"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/verbs"
)

type membership struct {
	sendOnly bool
	// qp is set once it receives the group.
	qp *verbs.QP
}

// JoinMulticast ends in EventMulticastJoin, which says how to send to the group,
// or in EventMulticastError. Unless sendOnly is set, the QP that the ID has when
// the event is read then receives the group. The ID must be UD and have a device.
func (id *ID) JoinMulticast(group netip.Addr, sendOnly bool) error {
	group = group.Unmap().WithZone("")
	id.mu.Lock()
	defer id.mu.Unlock()
	_, joined := id.groups[group]
	switch {
	case id.state == closed:
		return errClosed
	case !id.datagram() || id.device == nil:
		return fail(unix.EINVAL, "only a UD ID that is bound or resolved to a device can join a group")
	case !group.IsMulticast():
		return fail(unix.EINVAL, "%s is not a multicast address", group)
	case joined:
		return fail(unix.EADDRINUSE, "the ID has already joined %s", group)
	case id.groups == nil:
		id.groups = map[netip.Addr]membership{}
	}
	id.groups[group] = membership{sendOnly: sendOnly}
	path := id.path()
	if path.Peer = group; path.Local.Is4() != group.Is4() {
		path.Local = netip.Addr{}
	}
	id.raise(&Event{Type: EventMulticastJoin, Path: path, Params: Params{QPN: wire.MulticastQPN, QKey: QKey}})
	return nil
}

func (id *ID) attachGroup(e *Event) {
	group := e.Path.Peer
	if m, joined := id.groups[group]; !joined || m.sendOnly || id.qp == nil {
		return
	}
	if e.Err = id.qp.Join(group); e.Err != nil {
		e.Type = EventMulticastError
		delete(id.groups, group)
		return
	}
	id.groups[group] = membership{qp: id.qp}
}

// LeaveMulticast undoes JoinMulticast.
func (id *ID) LeaveMulticast(group netip.Addr) error {
	id.mu.Lock()
	defer id.mu.Unlock()
	return id.leave(group.Unmap().WithZone(""))
}

func (id *ID) leave(group netip.Addr) error {
	m, joined := id.groups[group]
	if !joined {
		return fail(unix.EADDRNOTAVAIL, "the ID has not joined %s", group)
	}
	delete(id.groups, group)
	if m.qp == nil || m.qp != id.qp {
		return nil
	}
	if err := m.qp.Leave(group); !errors.Is(err, verbs.ErrClosed) {
		return err
	}
	return nil
}
