package verbs

import "github.com/xroce/xroce/internal/roce/wire"

// Op is what a work request does.
type Op uint8

// The operations.
const (
	Send Op = iota
	SendImm
	// SendInvalidate also invalidates the peer's type 2 window Remote.Key.
	SendInvalidate
	Write
	WriteImm
	Read
	// CompareSwap stores Operand at Remote if Compare is there. Like FetchAdd, it
	// puts the old value in the 8 bytes of Local, in this machine's byte order.
	CompareSwap
	FetchAdd
	// AtomicWrite is a Write of 8 aligned bytes that land at once.
	AtomicWrite
	// Flush completes once earlier writes to FlushLen bytes at Remote have got as
	// far as FlushScope says.
	Flush
	// Bind binds a Window, as SendWR.Bind says.
	Bind
	// Invalidate revokes the local type 2 window Remote.Key, after all earlier work.
	Invalidate

	// Recv and RecvWriteImm appear only in completions.
	Recv
	RecvWriteImm
)

// qpTypes is a set of QPTypes.
type qpTypes uint8

const (
	reliableTypes  qpTypes = 1<<RC | 1<<XRCInitiator
	connectedTypes         = reliableTypes | 1<<UC
	sendingTypes           = connectedTypes | 1<<UD
)

// ops describes each Op.
var ops = [...]struct {
	name       string
	operation  wire.Operation
	lastTraits wire.Trait
	types      qpTypes
	// carriesData means that the buffers are sent; otherwise they take a response.
	carriesData, needsReceive bool
}{
	Send:           {"SEND", wire.Send, 0, sendingTypes, true, true},
	SendImm:        {"SEND with immediate", wire.Send, wire.HasImm, sendingTypes, true, true},
	SendInvalidate: {"SEND with invalidate", wire.Send, wire.HasIETH, reliableTypes, true, true},
	Write:          {"WRITE", wire.Write, 0, connectedTypes, true, false},
	WriteImm:       {"WRITE with immediate", wire.Write, wire.HasImm, connectedTypes, true, true},
	Read:           {"READ", wire.Read, 0, reliableTypes, false, false},
	CompareSwap:    {"compare-and-swap", wire.CompareSwap, 0, reliableTypes, false, false},
	FetchAdd:       {"fetch-and-add", wire.FetchAdd, 0, reliableTypes, false, false},
	AtomicWrite:    {"ATOMIC WRITE", wire.AtomicWrite, 0, reliableTypes, true, false},
	Flush:          {"FLUSH", wire.Flush, 0, reliableTypes, false, false},
	Bind:           {"bind", wire.Undefined, 0, connectedTypes, false, false},
	Invalidate:     {"local invalidate", wire.Undefined, 0, connectedTypes, false, false},
	Recv:           {name: "receive"},
	RecvWriteImm:   {name: "receive of a WRITE with immediate"},
}

func (op Op) String() string {
	if int(op) >= len(ops) {
		return "unknown operation"
	}
	return ops[op].name
}

// SendFlags adjust a SendWR.
type SendFlags uint8

const (
	// Unsignaled work makes no completion unless it fails.
	Unsignaled SendFlags = 1 << iota
	// Solicited messages wake a receiver that asked to hear only of those.
	Solicited
	// Fence makes the work wait for all earlier READs and atomics.
	Fence
)

// FlushScope says how far a Flush must get, and what it covers.
type FlushScope = wire.FlushScope

// The scopes. FlushWholeRegion goes with either or both of the others.
const (
	FlushGlobal      = wire.FlushGlobal
	FlushPersistent  = wire.FlushPersistent
	FlushWholeRegion = wire.FlushWholeRegion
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
