package rdma

// Op is what a work request does.
type Op uint8

// The operations. The last two appear only in completions.
const (
	Send Op = iota
	SendImm
	SendInvalidate
	Write
	WriteImm
	Read
	CompareSwap
	FetchAdd
	AtomicWrite
	Flush
	Bind
	Invalidate
	Recv
	RecvWriteImm
)

// OpSet has the bit 1<<op for each of its operations.
type OpSet uint16

// qpTypes is a set of QPTypes.
type qpTypes uint8

const (
	reliableTypes  qpTypes = 1<<RC | 1<<XRCInitiator
	connectedTypes         = reliableTypes | 1<<UC
	sendingTypes           = connectedTypes | 1<<UD
)

// ops gives each Op its name, and the types of QP that have it.
var ops = [...]struct {
	name  string
	types qpTypes
}{
	Send:           {"SEND", sendingTypes},
	SendImm:        {"SEND with immediate", sendingTypes},
	SendInvalidate: {"SEND with invalidate", reliableTypes},
	Write:          {"WRITE", connectedTypes},
	WriteImm:       {"WRITE with immediate", connectedTypes},
	Read:           {"READ", reliableTypes},
	CompareSwap:    {"compare-and-swap", reliableTypes},
	FetchAdd:       {"fetch-and-add", reliableTypes},
	AtomicWrite:    {"ATOMIC WRITE", reliableTypes},
	Flush:          {"FLUSH", reliableTypes},
	Bind:           {"bind", connectedTypes},
	Invalidate:     {"local invalidate", connectedTypes},
	Recv:           {"receive", 0},
	RecvWriteImm:   {"receive of a WRITE with immediate", 0},
}

func (op Op) String() string {
	if int(op) >= len(ops) {
		return "unknown operation"
	}
	return ops[op].name
}

// Has reports whether a type of QP can post the operation.
func (t QPType) Has(op Op) bool { return int(op) < len(ops) && ops[op].types&(1<<t) != 0 }

// CarriesData reports whether the buffers are sent. Otherwise they take a response.
func (op Op) CarriesData() bool { return op <= WriteImm || op == AtomicWrite }

// NeedsReceive reports whether the operation takes one of the peer's receives.
func (op Op) NeedsReceive() bool { return op <= SendInvalidate || op == WriteImm }

// Fetches reports whether the operation counts against MaxReads.
func (op Op) Fetches() bool { return op >= Read && op <= Flush }

// SendFlags adjust a work request.
type SendFlags uint8

// The flags.
const (
	Unsignaled SendFlags = 1 << iota
	Solicited
	Fence
)

// FlushScope says what a FLUSH covers and how far it must get. The values are those of the FETH.
type FlushScope uint8

// The bits of a FlushScope.
const (
	FlushGlobal      FlushScope = 0x01
	FlushPersistent  FlushScope = 0x02
	FlushWholeRegion FlushScope = 0x10
)
