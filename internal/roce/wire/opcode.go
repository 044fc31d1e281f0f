package wire

import (
	"fmt"

	"github.com/xroce/xroce/bpf/abi"
)

// Service is a transport service: the top three bits of an opcode.
type Service uint8

// The services that RoCEv2 devices offer, and the space of congestion notices.
const (
	RC         Service = abi.SERVICE_RC
	UC         Service = abi.SERVICE_UC
	UD         Service = abi.SERVICE_UD
	Congestion Service = 4
	XRC        Service = abi.SERVICE_XRC
)

func (s Service) String() string {
	return [8]string{"RC", "UC", "RD", "UD", "CNP", "XRC", "vendor", "vendor"}[s&7]
}

// Reliable reports whether the service acknowledges and resends.
func (s Service) Reliable() bool { return s == RC || s == XRC }

// Operation is what a message does, whichever of its packets is at hand.
type Operation uint8

// The operations. Those from ReadResponse to CNP travel to the requester.
const (
	Undefined Operation = iota
	Send
	Write
	Read
	CompareSwap
	FetchAdd
	Flush
	AtomicWrite
	ReadResponse
	Acknowledge
	AtomicAcknowledge
	CNP
	// The rest are xroce's own, and pass only between its ends.
	SelectiveAck
	RequestBundle
	ResponseBundle
	Offer
)

// Trait is a set of properties of a packet: its place in the message and the
// headers that it has.
type Trait uint16

// The traits. Headers are listed in their order on the wire.
const (
	First Trait = 1 << iota
	Last
	HasPayload
	HasXRCETH
	HasDETH
	HasFETH
	HasRETH
	HasAtomicETH
	HasAETH
	HasAtomicAckETH
	HasImm
	HasIETH
	hasCNPReserved

	Only = First | Last
)

// Opcode is the first byte of the BTH (IBA 9.2).
type Opcode uint8

// Layout is a row of the opcode table. Offsets count from the start of the BTH,
// so 0 means that the header is absent. The loader gives XDP the same rows.
type Layout struct {
	Operation Operation
	Traits    Trait

	XRCETH, DETH, FETH, RETH, AtomicETH, AETH, AtomicAckETH, Imm, IETH uint8
	// Payload is also the length of all transport headers.
	Payload uint8
}

// Has reports whether the packet has every one of the traits.
func (l *Layout) Has(traits Trait) bool { return l.Traits&traits == traits }

// Layout returns the opcode's row. An unassigned opcode is Undefined.
func (o Opcode) Layout() *Layout { return &layouts[o] }

// Service returns the service that the opcode belongs to.
func (o Opcode) Service() Service { return Service(o >> 5) }

func (o Opcode) String() string {
	switch o.Layout().Operation {
	case Undefined:
		return fmt.Sprintf("opcode %#02x", uint8(o))
	case CNP:
		return "CNP"
	case SelectiveAck:
		return "xroce Selective Acknowledge"
	case RequestBundle:
		return "xroce Request Bundle"
	case ResponseBundle:
		return "xroce Response Bundle"
	case Offer:
		return "xroce Offer"
	default:
		return o.Service().String() + " " + rows[o&0x1f].name
	}
}

// OpcodeFor finds the opcode of an operation's packet. Of traits, only First,
// Last, HasImm and HasIETH count. The service may not define the result.
func OpcodeFor(service Service, operation Operation, traits Trait) Opcode {
	switch operation {
	case SelectiveAck:
		return OpcodeSelectiveAck
	case Offer:
		return OpcodeOffer
	default:
		return Opcode(service)<<5 | rowIndex[operation][variant(traits)]
	}
}

// OpcodeCNP is the congestion notification packet (RoCEv2 A17.9.3).
const OpcodeCNP Opcode = 0x81

// rows describes the low five bits of an opcode, which all services share.
var rows = [32]struct {
	name      string
	operation Operation
	traits    Trait
}{
	0x00: {"SEND First", Send, First | HasPayload},
	0x01: {"SEND Middle", Send, HasPayload},
	0x02: {"SEND Last", Send, Last | HasPayload},
	0x03: {"SEND Last with Immediate", Send, Last | HasImm | HasPayload},
	0x04: {"SEND Only", Send, Only | HasPayload},
	0x05: {"SEND Only with Immediate", Send, Only | HasImm | HasPayload},
	0x06: {"WRITE First", Write, First | HasRETH | HasPayload},
	0x07: {"WRITE Middle", Write, HasPayload},
	0x08: {"WRITE Last", Write, Last | HasPayload},
	0x09: {"WRITE Last with Immediate", Write, Last | HasImm | HasPayload},
	0x0a: {"WRITE Only", Write, Only | HasRETH | HasPayload},
	0x0b: {"WRITE Only with Immediate", Write, Only | HasRETH | HasImm | HasPayload},
	0x0c: {"READ Request", Read, Only | HasRETH},
	0x0d: {"READ Response First", ReadResponse, First | HasAETH | HasPayload},
	0x0e: {"READ Response Middle", ReadResponse, HasPayload},
	0x0f: {"READ Response Last", ReadResponse, Last | HasAETH | HasPayload},

	abi.OPCODE_READ_RESPONSE_ONLY: {"READ Response Only", ReadResponse, Only | HasAETH | HasPayload},
	abi.OPCODE_ACKNOWLEDGE:        {"Acknowledge", Acknowledge, Only | HasAETH},
	abi.OPCODE_ATOMIC_ACKNOWLEDGE: {"Atomic Acknowledge", AtomicAcknowledge, Only | HasAETH | HasAtomicAckETH},

	0x13: {"Compare-and-Swap", CompareSwap, Only | HasAtomicETH},
	0x14: {"Fetch-and-Add", FetchAdd, Only | HasAtomicETH},
	0x16: {"SEND Last with Invalidate", Send, Last | HasIETH | HasPayload},
	0x17: {"SEND Only with Invalidate", Send, Only | HasIETH | HasPayload},
	0x1c: {"FLUSH", Flush, Only | HasFETH | HasRETH},
	0x1d: {"ATOMIC WRITE", AtomicWrite, Only | HasRETH | HasPayload},
}

// variant packs the traits that tell one operation's opcodes apart.
func variant(t Trait) uint8 { return uint8(t&Only | t&(HasImm|HasIETH)/HasImm<<2) }

var rowIndex = func() (index [CNP][16]Opcode) {
	const reserved = 0x15
	for operation := range index {
		for v := range index[operation] {
			index[operation][v] = reserved
		}
	}
	for code, row := range rows {
		if row.operation != Undefined {
			index[row.operation][variant(row.traits)] = Opcode(code)
		}
	}
	return index
}()

var layouts = func() (table [256]Layout) {
	for code := range table {
		table[code] = layOut(describe(Opcode(code)))
	}
	return table
}()

// describe narrows a shared row to one service.
func describe(o Opcode) (Operation, Trait) {
	operation, traits := rows[o&0x1f].operation, rows[o&0x1f].traits
	plain := (operation == Send || operation == Write) && traits&HasIETH == 0
	switch service := o.Service(); {
	case o == OpcodeCNP:
		return CNP, Only | hasCNPReserved
	case o == OpcodeSelectiveAck:
		return SelectiveAck, Only | HasAETH | HasAtomicAckETH
	case o == OpcodeRequestBundle:
		return RequestBundle, Only | HasPayload
	case o == OpcodeResponseBundle:
		return ResponseBundle, Only | HasPayload
	case o == OpcodeOffer:
		return Offer, Only
	case operation == Undefined:
	case service == RC, service == UC && plain, service == XRC && operation >= ReadResponse:
		return operation, traits
	case service == XRC:
		return operation, traits | HasXRCETH
	case service == UD && plain && operation == Send && traits&Only == Only:
		return operation, traits | HasDETH
	}
	return Undefined, 0
}

func layOut(operation Operation, traits Trait) Layout {
	l := Layout{Operation: operation, Traits: traits, Payload: BTHLen}
	place := func(header Trait, size uint8) (offset uint8) {
		if traits&header != 0 {
			offset = l.Payload
			l.Payload += size
		}
		return offset
	}
	l.XRCETH = place(HasXRCETH, xrcethLen)
	l.DETH = place(HasDETH, dethLen)
	l.FETH = place(HasFETH, fethLen)
	l.RETH = place(HasRETH, rethLen)
	l.AtomicETH = place(HasAtomicETH, atomicETHLen)
	l.AETH = place(HasAETH, aethLen)
	l.AtomicAckETH = place(HasAtomicAckETH, atomicAckETHLen)
	l.Imm = place(HasImm, immLen)
	l.IETH = place(HasIETH, iethLen)
	place(hasCNPReserved, cnpReservedLen)
	return l
}
