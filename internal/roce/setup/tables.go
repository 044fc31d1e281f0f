// Package setup is what a responder must be told, the same in the kernel and in a
// process: its constants, settings, addresses and groups. It also names its counters.
package setup

import (
	"errors"
	"fmt"
	"hash/crc32"
	"runtime"

	"github.com/cilium/ebpf"

	"github.com/xroce/xroce/bpf"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// Spec returns the program with its constants filled in.
func Spec() (*ebpf.CollectionSpec, error) {
	spec, err := bpf.LoadXDP()
	if err != nil {
		return nil, err
	}
	err = errors.Join(
		spec.Variables[bpf.XDPVarOpcodes].Set(opcodeTable()),
		spec.Variables[bpf.XDPVarCrcTables].Set(crcTables()),
		spec.Variables[bpf.XDPVarStoresAreOrdered].Set(flag(runtime.GOARCH == "amd64")),
	)
	if err != nil {
		return nil, fmt.Errorf("prepare the XDP program: %w", err)
	}
	return spec, nil
}

// roles says what XDP makes of each operation. A FLUSH's rights depend on its FETH.
var roles = map[wire.Operation]struct {
	operation bpf.XDPOperation
	rights    uint32
}{
	wire.Send:              {bpf.XDPOperationOP_SEND, 0},
	wire.Write:             {bpf.XDPOperationOP_WRITE, maps.AccessRemoteWrite},
	wire.Read:              {bpf.XDPOperationOP_READ, maps.AccessRemoteRead},
	wire.CompareSwap:       {bpf.XDPOperationOP_COMPARE_SWAP, maps.AccessRemoteAtomic},
	wire.FetchAdd:          {bpf.XDPOperationOP_FETCH_ADD, maps.AccessRemoteAtomic},
	wire.Flush:             {bpf.XDPOperationOP_FLUSH, 0},
	wire.AtomicWrite:       {bpf.XDPOperationOP_ATOMIC_WRITE, maps.AccessRemoteWrite},
	wire.ReadResponse:      {bpf.XDPOperationOP_RESPONSE, 0},
	wire.Acknowledge:       {bpf.XDPOperationOP_RESPONSE, 0},
	wire.AtomicAcknowledge: {bpf.XDPOperationOP_RESPONSE, 0},
	wire.SelectiveAck:      {bpf.XDPOperationOP_SELECTIVE_ACK, 0},
	wire.RequestBundle:     {bpf.XDPOperationOP_REQUEST_BUNDLE, 0},
	wire.ResponseBundle:    {bpf.XDPOperationOP_RESPONSE_BUNDLE, 0},
	wire.Offer:             {bpf.XDPOperationOP_OFFER, 0},
	wire.CNP:               {bpf.XDPOperationOP_CNP, 0},
}

func opcodeTable() (table [256]bpf.XDPOpcode) {
	for code := range table {
		l := wire.Opcode(code).Layout()
		table[code] = bpf.XDPOpcode{
			Operation:  uint8(roles[l.Operation].operation),
			Rights:     uint16(roles[l.Operation].rights),
			First:      flag(l.Has(wire.First)),
			Last:       flag(l.Has(wire.Last)),
			HasPayload: flag(l.Has(wire.HasPayload)),

			Xrceth: l.XRCETH, Deth: l.DETH, Feth: l.FETH, Reth: l.RETH, Atomiceth: l.AtomicETH,
			Aeth: l.AETH, Atomicacketh: l.AtomicAckETH, Imm: l.Imm, Ieth: l.IETH, Payload: l.Payload,
		}
	}
	return table
}

func flag(set bool) uint8 {
	if set {
		return 1
	}
	return 0
}

// crcTables returns the CRC of each byte followed by 0 to 7 zeros.
func crcTables() (tables [8]crc32.Table) {
	tables[0] = *crc32.IEEETable
	for zeros := 1; zeros < len(tables); zeros++ {
		for b, crc := range &tables[zeros-1] {
			tables[zeros][b] = tables[0][byte(crc)] ^ crc>>8
		}
	}
	return tables
}
