package iwarp

import (
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/rdma"
)

// A QP number is its device's slot and then its index. It is unique in the process,
// because a program may name a QP to the CM by number alone. Slot 0 is not used.
const maxDevices = int(rdma.MaxQPN) / MaxQPs

var devices = registry{table: rdma.NewTable[Device](maxDevices, rdma.Random(), "of open iWARP devices")}

// registry is safe for concurrent use.
type registry struct {
	mu    sync.Mutex
	table rdma.Table[Device]
}

func (r *registry) add(d *Device) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	index, err := r.table.Add(d)
	if err == nil {
		d.slot = index + 1
	}
	return err
}

func (r *registry) remove(d *Device) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if d.slot > 0 {
		r.table.Remove(d.slot - 1)
	}
}

func (r *registry) all() []*Device {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(r.table.All)
}

func (r *registry) at(slot int) *Device {
	r.mu.Lock()
	defer r.mu.Unlock()
	if slot < 1 || slot > maxDevices {
		return nil
	}
	return r.table.At(slot - 1)
}

// withIdleQP runs use, under its device's lock, on a QP that is yet to be connected.
func withIdleQP(qpn rdma.QPN, use func(*QP) error) error {
	d := devices.at(int(qpn) / MaxQPs)
	if d == nil || !d.engine.Enter() {
		return noSuchQP(qpn)
	}
	defer d.engine.Leave()
	switch qp := d.qps.At(int(qpn) % MaxQPs); {
	case qp == nil:
		return noSuchQP(qpn)
	case d.removed:
		return rdma.ErrRemoved
	case qp.State > rdma.Init:
		return rdma.Errorf(unix.EINVAL, "QP %#x is in %s; use a new one, or reset it", uint32(qpn), qp.State)
	default:
		return use(qp)
	}
}

func noSuchQP(qpn rdma.QPN) error {
	return rdma.Errorf(unix.EINVAL, "this process has no iWARP QP %#x; give the ID its QP, or that QP's number, before connecting", uint32(qpn))
}
