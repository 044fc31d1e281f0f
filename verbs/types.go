package verbs

import "github.com/xroce/xroce/internal/rdma"

type (
	// PSN is a 24-bit packet sequence number.
	PSN = rdma.PSN
	// QPN is the 24-bit number of a QP.
	QPN = rdma.QPN
	// SRQN is the number by which an XRC initiator names an SRQ.
	SRQN = rdma.SRQN
	// Key grants access to an MR or a Window. An MR's L_Key and R_Key are the same.
	Key = rdma.Key
	// QKey guards a UD QP.
	QKey = rdma.QKey
	// PKey names a partition.
	PKey = rdma.PKey
	// MTU is a path MTU in bytes: 256, 512, 1024, 2048 or 4096.
	MTU = rdma.MTU
)

// GRHLen is the room for the IP header at the start of each UD receive.
const GRHLen = rdma.GRHLen

// Access is a set of rights to memory. The values are those of libibverbs.
type Access uint32

// The rights. Local reading needs none.
const (
	LocalWrite   = Access(rdma.LocalWrite)
	RemoteWrite  = Access(rdma.RemoteWrite)
	RemoteRead   = Access(rdma.RemoteRead)
	RemoteAtomic = Access(rdma.RemoteAtomic)
	// BindWindows lets Windows be bound to an MR.
	BindWindows = Access(rdma.BindWindows)
	// ZeroBased makes the address of the first byte 0.
	ZeroBased = Access(rdma.ZeroBased)
	// OnDemand registers addresses, and not the pages that are there now: the MR
	// reaches whatever is mapped at them later. Work that meets a hole fails.
	OnDemand = Access(rdma.OnDemand)
	// RemoteFlushGlobal allows a FLUSH for global visibility.
	RemoteFlushGlobal = Access(rdma.RemoteFlushGlobal)
	// RemoteFlushPersistent allows a FLUSH for persistence. The memory must be a
	// shared mapping of a file.
	RemoteFlushPersistent = Access(rdma.RemoteFlushPersistent)

	remoteAccess = Access(rdma.RemoteAccess)
	anyAccess    = Access(rdma.AnyAccess)
)

// Buffer is a range of local memory, as MR.Slice returns it.
type Buffer struct {
	Addr uint64
	Len  int
	Key  Key
}

// Region describes an MR or a Window to a peer.
type Region struct {
	Addr, Len uint64
	Key       Key
}

// At returns the place offset bytes into the region.
func (r Region) At(offset int) Remote { return Remote{Addr: r.Addr + uint64(offset), Key: r.Key} }

// Remote is a place in a peer's memory.
type Remote struct {
	Addr uint64
	Key  Key
}
