package verbs

import (
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

type (
	// PSN is a 24-bit packet sequence number.
	PSN = wire.PSN
	// QPN is the 24-bit number of a QP.
	QPN = wire.QPN
	// SRQN is the number by which an XRC initiator names an SRQ.
	SRQN = wire.SRQN
	// Key grants access to an MR or a Window. An MR's L_Key and R_Key are the same.
	Key = wire.Key
	// QKey guards a UD QP.
	QKey = wire.QKey
	// PKey names a partition.
	PKey = wire.PKey
	// MTU is a path MTU in bytes: 256, 512, 1024, 2048 or 4096.
	MTU = wire.MTU
)

// The limits of one Device.
const (
	MaxMessage    = wire.MaxMessage
	MaxInline     = 1024
	MaxBuffers    = 32
	MaxQueueDepth = 1 << 16
	MaxCQDepth    = 1 << 22
	MaxQPs        = maps.MaxQPs
	MaxSRQs       = maps.MaxSRQs
	// MaxKeys counts MRs and Windows together.
	MaxKeys = maps.MaxKeys
	// MaxReads is how many READs and atomics a QP may have outstanding, each way.
	MaxReads = maps.MaxReads
	// MaxAlloc is the size of the largest MR in device memory.
	MaxAlloc = maps.MaxSegmentSize
	// MaxGroups and MaxGroupMembers limit multicast for the whole interface.
	MaxGroups       = maps.MaxGroups
	MaxGroupMembers = maps.MaxGroupMembers
)

// GRHLen is the room for the IP header at the start of each UD receive.
const GRHLen = wire.GRHLen

// Access is a set of rights to memory. The values are those of libibverbs.
type Access uint32

// The rights. Local reading needs none.
const (
	LocalWrite   = Access(maps.AccessLocalWrite)
	RemoteWrite  = Access(maps.AccessRemoteWrite)
	RemoteRead   = Access(maps.AccessRemoteRead)
	RemoteAtomic = Access(maps.AccessRemoteAtomic)
	// BindWindows lets Windows be bound to an MR.
	BindWindows Access = 1 << 4
	// ZeroBased makes the address of the first byte 0.
	ZeroBased Access = 1 << 5
	// OnDemand registers memory that may be unmapped, now or later. Work that
	// meets a hole fails; without OnDemand the process would crash.
	OnDemand = Access(maps.AccessOnDemand)
	// RemoteFlushGlobal allows a FLUSH for global visibility.
	RemoteFlushGlobal = Access(maps.AccessFlushGlobal)
	// RemoteFlushPersistent allows a FLUSH for persistence. The memory must be a
	// shared mapping of a file.
	RemoteFlushPersistent = Access(maps.AccessFlushPersistent)

	remoteAccess = RemoteWrite | RemoteRead | RemoteAtomic | RemoteFlushGlobal | RemoteFlushPersistent
	anyAccess    = remoteAccess | LocalWrite | BindWindows | ZeroBased | OnDemand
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
