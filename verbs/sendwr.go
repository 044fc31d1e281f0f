package verbs

import "github.com/xroce/xroce/internal/rdma"

// Op is what a work request does.
type Op uint8

// The operations.
const (
	Send    = Op(rdma.Send)
	SendImm = Op(rdma.SendImm)
	// SendInvalidate also invalidates the peer's type 2 window Remote.Key.
	SendInvalidate = Op(rdma.SendInvalidate)
	Write          = Op(rdma.Write)
	WriteImm       = Op(rdma.WriteImm)
	Read           = Op(rdma.Read)
	// CompareSwap stores Operand at Remote if Compare is there. Like FetchAdd, it
	// puts the old value in the 8 bytes of Local, in this machine's byte order.
	CompareSwap = Op(rdma.CompareSwap)
	FetchAdd    = Op(rdma.FetchAdd)
	// AtomicWrite is a Write of 8 aligned bytes that land at once.
	AtomicWrite = Op(rdma.AtomicWrite)
	// Flush completes once earlier writes to FlushLen bytes at Remote have got as
	// far as FlushScope says.
	Flush = Op(rdma.Flush)
	// Bind binds a Window, as SendWR.Bind says.
	Bind = Op(rdma.Bind)
	// Invalidate revokes the local type 2 window Remote.Key, after all earlier work.
	Invalidate = Op(rdma.Invalidate)

	// Recv and RecvWriteImm appear only in completions.
	Recv         = Op(rdma.Recv)
	RecvWriteImm = Op(rdma.RecvWriteImm)
)

func (op Op) String() string { return rdma.Op(op).String() }

// SendFlags adjust a SendWR.
type SendFlags uint8

const (
	// Unsignaled work makes no completion unless it fails.
	Unsignaled = SendFlags(rdma.Unsignaled)
	// Solicited messages wake a receiver that asked to hear only of those.
	Solicited = SendFlags(rdma.Solicited)
	// Fence makes the work wait for all earlier READs and atomics.
	Fence = SendFlags(rdma.Fence)
)

// FlushScope says how far a Flush must get, and what it covers.
type FlushScope uint8

// The scopes. FlushWholeRegion goes with either or both of the others.
const (
	FlushGlobal      = FlushScope(rdma.FlushGlobal)
	FlushPersistent  = FlushScope(rdma.FlushPersistent)
	FlushWholeRegion = FlushScope(rdma.FlushWholeRegion)
)

// Destination is where a UD message goes.
type Destination struct {
	AH *AH
	// QPN is ignored for a multicast group.
	QPN QPN
	// A QKey with its top bit set stands for the sending QP's own.
	QKey QKey
}

// SendWR is a work request for the send queue. PostSend copies it.
type SendWR struct {
	// ID comes back in the completion.
	ID         uint64
	Op         Op
	Flags      SendFlags
	FlushScope FlushScope
	Imm        uint32

	// The message is Local and then More. They must not change until it completes.
	Local Buffer
	More  []Buffer
	// Inline, in their place, is copied at once and need not be registered.
	Inline []byte

	Remote           Remote
	Compare, Operand uint64
	FlushLen         uint32

	// SRQ is for XRC, To for UD, and Bind for the Op of that name.
	SRQ  SRQN
	To   Destination
	Bind *Binding
}
