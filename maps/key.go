package maps

import (
	"sync/atomic"

	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/rdma/memory"
)

// Publish lets the responder use a grant whose record is not live.
func (s *State) Publish(g *rdma.Grant) rdma.Generation {
	k := &s.Keys[g.Key().Index()]
	record := Key{
		Key: uint32(g.Key()), Generation: k.Generation + 1, Pd: uint32(g.PD),
		Iova: g.IOVA, Length: uint64(len(g.Memory.Bytes)), Base: uint64(memory.Address(g.Memory.Bytes)),
	}
	access := uint32(g.Access) | AccessLive
	if g.Base != 0 {
		access |= AccessDeviceMemory
		record.Base = uint64(g.Base)
	}
	if w := g.Window(); w != nil {
		record.Parent = uint32(w.Parent().Key())
		if qp := w.QP(); qp != nil {
			access |= AccessOneQP
			record.Qp = uint32(IndexOf(qp.Number))
		}
	}
	*k = record
	atomic.StoreUint32(&k.Access, access)
	return rdma.Generation(record.Generation)
}

// Revoke returns once the responder has no more use of a key. The inbox may still
// hold operations that it had accepted.
func (s *State) Revoke(key rdma.Key) {
	atomic.StoreUint32(&s.Keys[key.Index()].Access, 0)
	s.Quiesce()
}
