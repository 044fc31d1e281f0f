package verbs

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/xroce/xroce/internal/rdma"
)

// Join makes a UD QP receive a multicast group's messages, and the interface a
// member of the group. Joining again changes nothing.
func (qp *QP) Join(group netip.Addr) error {
	return qp.changeGroup(group, func(group netip.Addr) error {
		if slices.Contains(qp.groups, group) {
			return nil
		}
		if err := qp.dev.provider.Join(group, qp.Number()); err != nil {
			return fmt.Errorf("join group %s: %w", group, err)
		}
		qp.groups = append(qp.groups, group)
		return nil
	})
}

// Leave undoes Join.
func (qp *QP) Leave(group netip.Addr) error {
	return qp.changeGroup(group, func(group netip.Addr) error {
		i := slices.Index(qp.groups, group)
		if i < 0 {
			return rdma.Errorf(ErrInvalid, "the QP has not joined group %s", group)
		}
		qp.groups = slices.Delete(qp.groups, i, i+1)
		return qp.dev.provider.Leave(group, qp.Number())
	})
}

func (qp *QP) changeGroup(group netip.Addr, change func(netip.Addr) error) error {
	qp.changing.Lock()
	defer qp.changing.Unlock()
	group = group.Unmap().WithZone("")
	switch {
	case qp.closed:
		return ErrClosed
	case qp.config.Type != UD:
		return rdma.Errorf(ErrInvalid, "only a UD QP can join a multicast group")
	case !group.IsMulticast():
		return rdma.Errorf(ErrInvalid, "%s is not a multicast address", group)
	default:
		return change(group)
	}
}
