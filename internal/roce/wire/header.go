package wire

import (
	"encoding/binary"

	"github.com/xroce/xroce/bpf/abi"
	"github.com/xroce/xroce/internal/rdma"
)

// Lengths of the parts of a packet.
const (
	BTHLen  = abi.BTH_LEN
	ICRCLen = abi.ICRC_LEN
	// GRHLen is the room for the IP header at the start of a UD receive buffer.
	GRHLen = rdma.GRHLen

	xrcethLen       = 4
	dethLen         = 8
	fethLen         = 4
	rethLen         = 16
	atomicETHLen    = 28
	aethLen         = abi.AETH_LEN
	atomicAckETHLen = abi.ATOMIC_ACK_ETH_LEN
	immLen          = 4
	iethLen         = 4
	cnpReservedLen  = 16
)

const (
	solicitedBit = abi.BTH_SOLICITED
	migReqBit    = abi.BTH_MIGREQ
	ackReqBit    = abi.BTH_ACKREQ << 24
	becnBit      = 0x40
	low24        = 1<<24 - 1
)

// FlushScope is the FETH: what a FLUSH covers and how far it must get.
type FlushScope = rdma.FlushScope

// The bits of a FlushScope.
const (
	FlushGlobal      = rdma.FlushGlobal
	FlushPersistent  = rdma.FlushPersistent
	FlushWholeRegion = rdma.FlushWholeRegion
)

// Header holds the transport headers of one packet (IBA 9.2, 9.3). The opcode
// says which of the fields after the BTH's are on the wire.
type Header struct {
	Opcode    Opcode
	Solicited bool
	MigReq    bool
	AckReq    bool
	PKey      PKey
	Syndrome  Syndrome   // AETH
	Scope     FlushScope // FETH
	DestQPN   QPN
	PSN       PSN

	MSN       uint32 // AETH
	SRQ       SRQN   // XRCETH
	QKey      QKey   // DETH
	SourceQPN QPN    // DETH
	Key       Key    // RETH, AtomicETH, IETH
	Length    uint32 // RETH
	Imm       uint32
	Address   uint64 // RETH, AtomicETH
	Operand   uint64 // AtomicETH: the value to swap in or add
	Compare   uint64 // AtomicETH
	Original  uint64 // AtomicAckETH
}

var be = binary.BigEndian

func bit(set bool, mask uint32) uint32 {
	if set {
		return mask
	}
	return 0
}

// PutPacket writes a packet's headers and pad at the start of b, and returns where its
// payload of the given length goes.
func PutPacket(b []byte, h *Header, length int) (payload []byte) {
	l := h.Opcode.Layout()
	if length&3 != 0 {
		be.PutUint32(b[int(l.Payload)+length&^3:], 0)
	}
	h.put(b, l, -length&3)
	return b[l.Payload:][:length]
}

// put writes the headers to b, which starts at the BTH.
func (h *Header) put(b []byte, l *Layout, pad int) {
	flags := bit(h.Solicited, solicitedBit) | bit(h.MigReq, migReqBit) | uint32(pad)<<4
	be.PutUint32(b, uint32(h.Opcode)<<24|flags<<16|uint32(h.PKey))
	be.PutUint32(b[4:], uint32(h.DestQPN))
	be.PutUint32(b[8:], bit(h.AckReq, ackReqBit)|uint32(h.PSN))
	if l.Payload == BTHLen {
		return
	}
	if h.Opcode == OpcodeCNP {
		b[4] = becnBit // as ConnectX sends it
	}
	if l.XRCETH != 0 {
		be.PutUint32(b[l.XRCETH:], uint32(h.SRQ)&low24)
	}
	if l.DETH != 0 {
		be.PutUint64(b[l.DETH:], uint64(h.QKey)<<32|uint64(h.SourceQPN))
	}
	if l.FETH != 0 {
		be.PutUint32(b[l.FETH:], uint32(h.Scope))
	}
	if l.RETH != 0 {
		be.PutUint64(b[l.RETH:], h.Address)
		be.PutUint64(b[l.RETH+8:], uint64(h.Key)<<32|uint64(h.Length))
	}
	if l.AtomicETH != 0 {
		be.PutUint64(b[l.AtomicETH:], h.Address)
		be.PutUint32(b[l.AtomicETH+8:], uint32(h.Key))
		be.PutUint64(b[l.AtomicETH+12:], h.Operand)
		be.PutUint64(b[l.AtomicETH+20:], h.Compare)
	}
	if l.AETH != 0 {
		be.PutUint32(b[l.AETH:], uint32(h.Syndrome)<<24|h.MSN&low24)
	}
	if l.AtomicAckETH != 0 {
		be.PutUint64(b[l.AtomicAckETH:], h.Original)
	}
	if l.Imm != 0 {
		be.PutUint32(b[l.Imm:], h.Imm)
	}
	if l.IETH != 0 {
		be.PutUint32(b[l.IETH:], uint32(h.Key))
	}
	if l.Has(hasCNPReserved) {
		clear(b[BTHLen:l.Payload])
	}
}

// get is the inverse of put. b holds at least l.Payload bytes.
func (h *Header) get(b []byte, l *Layout) {
	*h = Header{
		Opcode:    Opcode(b[0]),
		Solicited: b[1]&solicitedBit != 0,
		MigReq:    b[1]&migReqBit != 0,
		PKey:      PKey(be.Uint16(b[2:])),
		DestQPN:   QPN(be.Uint32(b[4:]) & low24),
		AckReq:    be.Uint32(b[8:])&ackReqBit != 0,
		PSN:       PSN(be.Uint32(b[8:]) & low24),
	}
	if l.XRCETH != 0 {
		h.SRQ = SRQN(be.Uint32(b[l.XRCETH:]) & low24)
	}
	if l.DETH != 0 {
		h.QKey, h.SourceQPN = QKey(be.Uint32(b[l.DETH:])), QPN(be.Uint32(b[l.DETH+4:])&low24)
	}
	if l.FETH != 0 {
		h.Scope = FlushScope(b[l.FETH+3])
	}
	if l.RETH != 0 {
		h.Address = be.Uint64(b[l.RETH:])
		h.Key, h.Length = Key(be.Uint32(b[l.RETH+8:])), be.Uint32(b[l.RETH+12:])
	}
	if l.AtomicETH != 0 {
		h.Address, h.Key = be.Uint64(b[l.AtomicETH:]), Key(be.Uint32(b[l.AtomicETH+8:]))
		h.Operand, h.Compare = be.Uint64(b[l.AtomicETH+12:]), be.Uint64(b[l.AtomicETH+20:])
	}
	if l.AETH != 0 {
		h.Syndrome, h.MSN = Syndrome(b[l.AETH]), be.Uint32(b[l.AETH:])&low24
	}
	if l.AtomicAckETH != 0 {
		h.Original = be.Uint64(b[l.AtomicAckETH:])
	}
	if l.Imm != 0 {
		h.Imm = be.Uint32(b[l.Imm:])
	}
	if l.IETH != 0 {
		h.Key = Key(be.Uint32(b[l.IETH:]))
	}
}
