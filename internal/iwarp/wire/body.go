package wire

import (
	"encoding/binary"

	"github.com/xroce/xroce/internal/rdma"
)

// The lengths of the messages that have only one. Header.Parse has checked them.
const (
	ReadLen         = 28
	ImmediateLen    = 8
	AtomicLen       = 52
	AtomicResultLen = 12
)

func appendRemote(b []byte, r rdma.Remote) []byte {
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint32(b, uint32(r.Key)), r.Addr)
}

func parseRemote(b []byte) rdma.Remote {
	return rdma.Remote{Key: rdma.Key(binary.BigEndian.Uint32(b)), Addr: binary.BigEndian.Uint64(b[4:])}
}

// Read is the body of a READ Request (RFC 5040 section 4.4).
type Read struct {
	Sink   rdma.Remote
	Length uint32
	Source rdma.Remote
}

// Append encodes the body.
func (r *Read) Append(b []byte) []byte {
	return appendRemote(binary.BigEndian.AppendUint32(appendRemote(b, r.Sink), r.Length), r.Source)
}

// ParseRead decodes one.
func ParseRead(b []byte) Read {
	return Read{Sink: parseRemote(b), Length: binary.BigEndian.Uint32(b[12:]), Source: parseRemote(b[16:])}
}

// AppendImmediate encodes Immediate Data. Verbs has only its low 32 bits.
func AppendImmediate(b []byte, data uint64) []byte { return binary.BigEndian.AppendUint64(b, data) }

// ParseImmediate decodes it.
func ParseImmediate(b []byte) uint64 { return binary.BigEndian.Uint64(b) }

// AtomicOp is what an Atomic Request does.
type AtomicOp uint8

// The operations.
const (
	FetchAdd    AtomicOp = 0
	CompareSwap AtomicOp = 2
)

// Atomic is the body of an Atomic Request (RFC 7306 section 5.2.1).
type Atomic struct {
	Op     AtomicOp
	ID     uint32
	Target rdma.Remote
	// Operand is added or swapped in. For an add, each bit of its mask is the highest
	// of a field, out of which nothing carries.
	Operand, OperandMask uint64
	Compare, CompareMask uint64
}

// NewFetchAdd returns a request on the whole word.
func NewFetchAdd(id uint32, target rdma.Remote, addend uint64) Atomic {
	return Atomic{Op: FetchAdd, ID: id, Target: target, Operand: addend, CompareMask: ^uint64(0)}
}

// NewCompareSwap returns a request on the whole word.
func NewCompareSwap(id uint32, target rdma.Remote, compare, swap uint64) Atomic {
	return Atomic{Op: CompareSwap, ID: id, Target: target, Operand: swap, OperandMask: ^uint64(0), Compare: compare, CompareMask: ^uint64(0)}
}

// Append encodes the body.
func (a *Atomic) Append(b []byte) []byte {
	b = binary.BigEndian.AppendUint32(b, uint32(a.Op))
	b = binary.BigEndian.AppendUint32(b, a.ID)
	b = appendRemote(b, a.Target)
	for _, word := range [...]uint64{a.Operand, a.OperandMask, a.Compare, a.CompareMask} {
		b = binary.BigEndian.AppendUint64(b, word)
	}
	return b
}

// ParseAtomic decodes one. Its Op may be unknown.
func ParseAtomic(b []byte) Atomic {
	return Atomic{
		Op: AtomicOp(b[3] & opcodeMask), ID: binary.BigEndian.Uint32(b[4:]), Target: parseRemote(b[8:]),
		Operand: binary.BigEndian.Uint64(b[20:]), OperandMask: binary.BigEndian.Uint64(b[28:]),
		Compare: binary.BigEndian.Uint64(b[36:]), CompareMask: binary.BigEndian.Uint64(b[44:]),
	}
}

// Apply returns what the operation makes of a word (RFC 7306 section 5.1).
func (a *Atomic) Apply(word uint64) uint64 {
	mask := a.OperandMask
	switch {
	case a.Op == FetchAdd:
		return (word&^mask + a.Operand&^mask) ^ (word^a.Operand)&mask
	case (word^a.Compare)&a.CompareMask == 0:
		return word&^mask | a.Operand&mask
	default:
		return word
	}
}

// AtomicResult is the body of an Atomic Response.
type AtomicResult struct {
	ID       uint32
	Original uint64
}

// Append encodes the body.
func (r AtomicResult) Append(b []byte) []byte {
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint32(b, r.ID), r.Original)
}

// ParseAtomicResult decodes one.
func ParseAtomicResult(b []byte) AtomicResult {
	return AtomicResult{binary.BigEndian.Uint32(b), binary.BigEndian.Uint64(b[4:])}
}
