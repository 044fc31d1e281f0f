package verbs

import (
	"net/netip"

	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce"
)

// Path says where packets go and how they are marked: an address vector.
type Path struct {
	// Local is one of the device's addresses. If it is zero, routing picks one.
	Local, Peer netip.Addr
	// FlowLabel has 20 bits. It also sets the UDP source port.
	FlowLabel uint32
	// TrafficClass holds the DSCP in its top six bits. The ECN bits are ignored.
	TrafficClass uint8
	// HopLimit is 64 if it is 0.
	HopLimit uint8
	// ServiceLevel becomes the priority in the VLAN tag, by its low three bits.
	ServiceLevel uint8
}

// resolve checks the path and has a provider find its way, which may drop the lock for seconds.
func (p Path) resolve(find func(rdma.Path) (rdma.Address, error)) (rdma.Address, error) {
	p.Local, p.Peer = p.Local.Unmap().WithZone(""), p.Peer.Unmap().WithZone("")
	if err := (*rdma.Path)(&p).Check(); err != nil {
		return nil, err
	}
	return find(rdma.Path(p))
}

// AH is an address handle: where a UD message goes.
type AH struct {
	pd      *PD
	address rdma.Address
	closed  bool
}

// NewAH returns a handle for a unicast address or a multicast group. It blocks
// while the neighbour is found.
func (pd *PD) NewAH(to Path) (*AH, error) {
	d := pd.dev
	if err := d.enter(&pd.closed); err != nil {
		return nil, err
	}
	defer d.engine.Unlock()
	pd.users++ // first, since the lock may be dropped
	address, err := to.resolve(d.provider.NewAH)
	if err != nil {
		pd.users--
		return nil, err
	}
	return &AH{pd: pd, address: address}, nil
}

// Path returns the handle's path, with Local filled in.
func (ah *AH) Path() Path { return Path(ah.address.Path()) }

// Close destroys the handle. Work that was posted with it is still sent.
func (ah *AH) Close() error {
	d := ah.pd.dev
	if d.enter(&ah.closed) != nil {
		return nil
	}
	defer d.engine.Unlock()
	ah.address.Release()
	ah.pd.users--
	ah.closed = true
	return nil
}

// ReplyPath returns the way back to the sender of a UD message, given the first
// GRHLen bytes of its receive.
func ReplyPath(grh []byte) (Path, error) {
	back, ok := roce.ReplyPath(grh)
	if !ok {
		return Path{}, rdma.Errorf(ErrInvalid, "the buffer does not start with the header of a UD message")
	}
	return Path(back), nil
}
