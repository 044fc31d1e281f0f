// Package maps gives typed views of the state that one context shares with the
// XDP program. It needs no privilege. The records are declared in bpf/core/state.h
// and bpf/core/record.h, which say who writes each field. The library changes them
// only through the methods here, which keep the order that the responder counts on.
package maps

import (
	"encoding/binary"

	"github.com/xroce/xroce/bpf"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce/wire"
)

// The shared records.
type (
	// Context holds the CPUs' phases and the library's counters.
	Context bpf.XDPContext
	// Counters are what the library counts.
	Counters = bpf.XDPLibraryCounters
	// QP is a queue pair as XDP sees it.
	QP bpf.XDPQp
	// Responder is the part of a QP that XDP writes.
	Responder = bpf.XDPResponder
	// Report is the part of a QP that is there only to be looked at.
	Report = bpf.XDPQpReport
	// Pauses says until when each priority may not send.
	Pauses bpf.XDPPauses
	// Path is the header template of a QP.
	Path = bpf.XDPPath
	// Key is a memory region or window.
	Key bpf.XDPKey
	// RecvQueue describes a ring of Receives.
	RecvQueue = bpf.XDPRecvQueue
	// Receive is a posted receive.
	Receive = bpf.XDPReceive
	// Record is an entry of the inbox.
	Record = bpf.XDPRecord
	// InTrain stands for the payload of a Record with FlagInTrain.
	InTrain = bpf.XDPInTrain
	// ResponderCounters are what a responder counts.
	ResponderCounters = bpf.XDPCounters
)

// The limits of the layout.
const (
	LayoutVersion    = int(bpf.XDPLimitLAYOUT_VERSION)
	MaxContexts      = int(bpf.XDPLimitMAX_CONTEXTS)
	MaxQPs           = int(bpf.XDPLimitMAX_QPS)
	MaxSRQs          = int(bpf.XDPLimitMAX_SRQS)
	MaxKeys          = int(bpf.XDPLimitMAX_KEYS)
	MaxReads         = int(bpf.XDPLimitMAX_READS)
	MaxEarly         = int(bpf.XDPLimitMAX_EARLY)
	MaxBundlePackets = int(bpf.XDPLimitMAX_BUNDLE_PACKETS)
	MaxCPUs          = int(bpf.XDPLimitMAX_CPUS)
	MaxSegments      = int(bpf.XDPLimitMAX_SEGMENTS)
	MaxAddresses     = int(bpf.XDPLimitMAX_ADDRESSES)
	MaxGroups        = int(bpf.XDPLimitMAX_GROUPS)
	MaxGroupMembers  = int(bpf.XDPLimitMAX_GROUP_MEMBERS)
	InboxSize        = int(bpf.XDPLimitINBOX_BYTES)

	// PageSize is the unit in which device memory is made.
	PageSize = int(bpf.XDPLimitPAGE_BYTES)
	// MaxSegmentSize is the size of the largest array of device memory.
	MaxSegmentSize = 1<<32 - PageSize
	// FirstSegmentSize is the size of segment 0, which is the UMEM.
	FirstSegmentSize = 3 * PageSize
	// FrameAreaSize is how much of segment 0, from its start, holds frames to send.
	FrameAreaSize = 3 << 20
)

// Slot is the number of a context.
type Slot uint32

// AgentSlot is the agent's own context, which holds QP 1.
const AgentSlot = Slot(bpf.XDPLimitAGENT_SLOT)

// QPN returns the number of one of the context's QPs.
func (s Slot) QPN(index int) wire.QPN {
	return wire.QPN(s)<<bpf.XDPLimitQP_INDEX_BITS | wire.QPN(index)
}

// SlotOf returns the context that a QP number belongs to.
func SlotOf(qpn wire.QPN) Slot { return Slot(qpn >> bpf.XDPLimitQP_INDEX_BITS) }

// KeyIndex returns the index of the record that a key names.
func KeyIndex(key wire.Key) int { return key.Index() }

// The key table and its records must be of one size.
var _ [MaxKeys]struct{} = [rdma.KeyIndexes]struct{}{}

// IndexOf returns the index of a QP's record.
func IndexOf(qpn wire.QPN) int { return int(qpn) % MaxQPs }

// Segment is the number of one of a context's arrays of device memory.
type Segment uint32

// Address is a place in a context's device memory.
type Address uint64

// At returns the address of a byte of the segment.
func (s Segment) At(offset int) Address { return Address(s)<<32 | Address(offset) }

// Secret proves that a caller of the local program holds a context.
type Secret uint64

// Ticket precedes each frame that is given to the local program.
type Ticket [16]byte

// NewTicket returns a context's ticket.
func NewTicket(slot Slot, secret Secret) (t Ticket) {
	// The record's size is fixed, and is the ticket's.
	_, _ = binary.Encode(t[:], binary.NativeEndian, bpf.XDPTicket{Slot: uint64(slot), Secret: uint64(secret)})
	return t
}

// NewPath gives XDP a template for its replies.
func NewPath(t *wire.Template, tagged, loopback bool) (p Path) {
	copy(p.Link[:], t.Link())
	copy(p.Network[:], t.Network())
	if tagged {
		p.Tagged = 1
	}
	if loopback {
		p.Loopback = 1
	}
	return p
}
